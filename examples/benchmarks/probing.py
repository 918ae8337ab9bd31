"""Probe time on this machine, and on made-up servers of growing size."""

import statistics
import tempfile
from pathlib import Path
from time import perf_counter

from harness import QUICK

from aiocpu import Topology

CACHES = [
    (1, "Data", "48K"),
    (1, "Instruction", "32K"),
    (2, "Unified", "2048K"),
    (3, "Unified", "96M"),
]


def write_server(root: Path, count: int) -> None:
    cores = count // 2
    files = {"present": f"0-{count - 1}", "online": f"0-{count - 1}"}
    for cpu in range(count):
        own = {
            "topology/thread_siblings_list": f"{cpu % cores},{cpu % cores + cores}",
            "topology/physical_package_id": 0,
            "topology/cluster_id": cpu % cores,
            "cpufreq/cpuinfo_max_freq": 3_800_000,
            "cpufreq/cpuinfo_min_freq": 800_000,
            "cpufreq/related_cpus": cpu,
            "acpi_cppc/highest_perf": 38,
        }
        for index, cache in enumerate(CACHES):
            own |= {
                f"cache/index{index}/{k}": v
                for k, v in zip(("level", "type", "size"), cache, strict=True)
            }
        files |= {f"cpu{cpu}/{name}": str(value) for name, value in own.items()}
    for name, text in files.items():
        path = root / "sys/devices/system/cpu" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    flags = " ".join(f"flag{i}" for i in range(150))
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text(
        "".join(f"processor : {i}\nflags : {flags}\n\n" for i in range(count))
    )


def write_functions(root: Path, count: int) -> None:
    """Eight GPUs, among the bridges and controllers that a large server lists."""
    for number in range(count):
        folder = root / f"sys/bus/pci/devices/0000:{number // 8:02x}:00.{number % 8}"
        folder.mkdir(parents=True)
        code = 0x030200 if number < 8 else (0x088000, 0x060400)[number % 2]
        for name, text in {"class": hex(code), "vendor": "0x8086", "local_cpulist": "0-7"}.items():
            (folder / name).write_text(text)


def measure(label: str, root: str) -> None:
    times = []
    for _ in range(9):
        start = perf_counter()
        count = len(Topology.read(root).cpus)
        times.append(perf_counter() - start)
    median = statistics.median(times)
    print(
        f"probe of {label}, {count} CPUs: {median * 1e3:.1f} ms, {median / count * 1e6:.0f} µs each"
    )


if __name__ == "__main__":
    measure("this machine", "/")
    for size in [8] if QUICK else [32, 256, 2048]:
        with tempfile.TemporaryDirectory() as folder:
            write_server(Path(folder), size)
            measure("a made-up server", folder)
            if size < 2048:
                write_functions(Path(folder), 500)
                measure("the same with 500 PCI functions", folder)
