"""Write made-up machines as proc/ and sys/ trees."""

from aiocpu import Topology

CPU = "sys/devices/system/cpu"
ARM = "CPU architecture: 8\n"


def write(root, files):
    for path, content in files.items():
        target = root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
    return root


def read(root, *groups):
    return Topology.read(write(root, {path: v for files in groups for path, v in files.items()}))


def present(count):
    return {f"{CPU}/present": f"0-{count - 1}", f"{CPU}/online": f"0-{count - 1}"}


def column(name, values):
    """One file per CPU; None leaves it out."""
    return {f"{CPU}/cpu{i}/{name}": v for i, v in enumerate(values) if v is not None}


def mhz(values, name="cpuinfo_max_freq"):
    return column(f"cpufreq/{name}", [v and v * 1000 for v in values])


def cache(index, level, kind, sharers):
    """A cache of 1 MiB for each CPU that has a list of ``sharers``."""
    facts = {"level": level, "type": kind, "size": "1024K"}
    files = column(f"cache/index{index}/shared_cpu_list", sharers)
    for name, value in facts.items():
        files |= column(
            f"cache/index{index}/{name}", [None if s is None else value for s in sharers]
        )
    return files


def parts(values, implementer=0x41, features="fp asimd", tail=""):
    blocks = [
        f"processor\t: {i}\nFeatures\t: {features}\nCPU implementer\t: {implementer:#x}\n"
        f"CPU part\t: {part:#05x}\n\n"
        for i, part in enumerate(values)
        if part is not None
    ]
    return {"proc/cpuinfo": "".join(blocks) + tail}
