"""Topologies and plans as plain text, whose length does not grow with the number of CPUs."""

import textwrap
from collections.abc import Iterable, Sequence

from .._checks import as_text
from .._cpulist import format_cpu_list
from .._placement.layout import Layout
from .._placement.settings import Settings
from ..power import PowerMode
from ..topology import Cpu, Device, Topology

_WIDTH = 96
_LABEL_WIDTH = 10
_MAX_RANGES = 12
_MAX_DEVICES = 16
_NOTABLE_FEATURES = (
    *("neon", "fma", "fp16", "dotprod", "bf16", "i8mm", "sve", "sve2", "sme", "sse4_2", "avx"),
    *("avx2", "avx512f", "avx512_bf16", "amx_tile", "aes", "sha2", "sha_ni", "vx"),
)
_PURPOSE = {
    PowerMode.HIGH: "big cores, fastest first; high priority",
    PowerMode.LOW: "little cores; low priority",
    PowerMode.FULL: "big cores, then little",
    PowerMode.NO_BIND: "all cores, placed by the OS",
    PowerMode.RAND_HIGH: "big cores, rotating; high priority",
    PowerMode.RAND_LOW: "little cores, rotating; low priority",
}


def describe_topology(topology: Topology) -> str:
    online = [topology.cpus[i] for i in topology.online]
    counts = [
        f"{len(topology.cpus)} present ({_ids(topology.cpus)})",
        f"{len(online)} online",
        _plural(topology.physical_cores, "core"),
    ]
    for noun, values in (
        ("package", {cpu.package for cpu in online}),
        ("NUMA node", {cpu.numa_node for cpu in online}),
    ):
        if known := values - {None}:
            counts.append(_plural(len(known), noun))
    rows = [("Chip", topology.soc)] if topology.soc else []
    rows.append(("CPUs", ", ".join(counts)))
    if offline := [cpu.id for cpu in topology.cpus.values() if not cpu.online]:
        rows.append(("Offline", _ids(offline)))
    for number, tier in enumerate(topology.tiers, 1):
        big = "big" if len(topology.tiers) > 1 else "uniform"
        kind = "little" if tier[0] in topology.little else big
        rows.append((f"Tier {number}", f"{kind}: CPUs {_ids(tier)}"))
        rows += [("", line) for line in _tier_details([topology.cpus[i] for i in tier])]
    if len(topology.nodes) > 1:
        nodes = [f"node {topology.cpus[ids[0]].numa_node}: {_ids(ids)}" for ids in topology.nodes]
        rows.append(("Nodes", _some(nodes, "; ")))
    if len(topology.cache_groups) > 1:
        rows.append(("Caches", _some(list(map(_ids, topology.cache_groups)), "; ")))
    devices = _some(list(map(_device, topology.devices)), "\n", _MAX_DEVICES).splitlines()
    rows += [("" if number else "Devices", line) for number, line in enumerate(devices)]
    features = frozenset.intersection(*(cpu.features for cpu in online))
    rows += [
        ("Evidence", topology.evidence),
        ("Features", _features(features)),
        ("Allowed", _ids(topology.allowed)),
        *([("Isolated", _ids(topology.isolated))] if topology.isolated else []),
        *([("Pins", "none: CPU numbers are only labels")] if topology.placement != "pins" else []),
        ("Quota", "none" if topology.quota is None else f"{topology.quota:g} CPUs"),
        ("Memory", "unknown" if topology.memory is None else _bytes(topology.memory)),
    ]
    return _table(rows)


def describe_plans(topology: Topology, modes: list[PowerMode], threads: int | None) -> str:
    """What a runtime would do. On the live machine, the AIOCPU_ variables count too."""
    settings = Settings()
    if topology._replay is not None:
        settings = settings.updated(threads=None, cpus=None, pin=None)
    if threads is not None:
        settings = settings.updated(threads=threads)
    layout = Layout(topology, settings, None, can_pin=True)  # That is for the topology to say.
    rows = [("Tiers", topology.evidence)]
    for mode in modes:
        chosen = layout.plan(mode, None, None, 0)
        summary = (
            f"CPUs {_ids(chosen.cpus)}; {_plural(chosen.threads, 'thread')}; pin: {chosen.pin}"
        )
        rows += [(mode.name, summary), *(("", why) for why in (_PURPOSE[mode], *chosen.notes))]
    return _table(rows)


def _tier_details(cpus: list[Cpu]) -> list[str]:
    cores = {cpu.siblings for cpu in cpus}
    facts = [
        " + ".join(sorted({cpu.uarch for cpu in cpus if cpu.uarch})),
        _plural(len(cores), "core"),
    ]
    if (threads := max(map(len, cores))) > 1:
        facts.append(f"{threads} threads per core")
    if speeds := _spread(f"{k / 1e6:.2f}" for k in sorted(c.max_khz for c in cpus if c.max_khz)):
        facts.append(f"up to {speeds} GHz")
    if capacity := _spread(map(str, sorted(cpu.capacity for cpu in cpus if cpu.capacity))):
        facts.append(f"capacity {capacity}")
    caches = [
        f"{label} {sizes}"
        for label in ("L1d", "L2", "L3")
        if (
            sizes := _spread(
                map(_bytes, sorted({getattr(c, label.lower()) for c in cpus} - {None}))
            )
        )
    ]
    if sharing := _spread(map(str, sorted({cpu.l2_cores for cpu in cpus} - {1}))):
        caches.append(f"{sharing} cores to an L2")
    return [", ".join(filter(None, facts)), ", ".join(caches) or "cache sizes unknown"]


def _device(device: Device) -> str:
    node = "" if device.numa_node is None else f"node {device.numa_node}, "
    name = " ".join(filter(None, (device.address, device.vendor, device.kind)))
    return f"{as_text(name)}: {node}CPUs {_ids(device.cpus)}"


def _some(parts: list[str], separator: str, most: int = 4) -> str:
    more = [f"and {len(parts) - most} more in --json"] if len(parts) > most else []
    return separator.join(parts[:most] + more)


def _spread(ascending: Iterable[str]) -> str:
    values = list(dict.fromkeys(ascending))
    return " to ".join(values if len(values) < 3 else (values[0], values[-1]))


def _features(features: frozenset[str]) -> str:
    if not features:
        return "unknown"
    shown = [name for name in _NOTABLE_FEATURES if name in features] or sorted(features)[:12]
    more = len(features) - len(shown)
    return " ".join(shown) + (f" (and {more} more in --json)" if more else "")


def _ids(cpus: Iterable[int]) -> str:
    ids: Sequence[int] = list(cpus)
    ranges = format_cpu_list(ids).split(",")
    if len(ranges) <= _MAX_RANGES:
        return ",".join(ranges)
    return f"{','.join(ranges[:6])},...,{ranges[-1]} ({len(ids)} in all)"


def _bytes(size: int) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _table(rows: list[tuple[str, str]]) -> str:
    indent = " " * (_LABEL_WIDTH + 1)
    return "\n".join(
        textwrap.fill(
            as_text(text),
            _WIDTH,
            initial_indent=f"{label:<{_LABEL_WIDTH}} ",
            subsequent_indent=indent,
        )
        for label, text in rows
        if text
    )
