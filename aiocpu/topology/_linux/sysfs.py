"""Which CPUs exist, how they group into cores, and their caches."""

from collections.abc import Iterable
from typing import TypeVar

from .cpuinfo import CpuInfo
from .files import Tree, to_number

CPU_DIR = "sys/devices/system/cpu"
_NODE_DIR = "sys/devices/system/node"
_NO_CLUSTER = 65535  # x86 prints its 16-bit "invalid" id unsigned.

T = TypeVar("T")


def present_cpus(tree: Tree, info: CpuInfo) -> tuple[int, ...]:
    listed = tree.cpu_list(f"{CPU_DIR}/present")
    if listed:
        return listed
    online = tree.cpu_list(f"{CPU_DIR}/online") or ()
    return tuple(sorted({*tree.numbered(CPU_DIR, "cpu"), *online} or info.per_cpu))


def online_cpus(tree: Tree, present: tuple[int, ...]) -> set[int]:
    online = set(tree.cpu_list(f"{CPU_DIR}/online") or ()).intersection(present)
    # A CPU that cannot be unplugged has no file of its own.
    online = online or {cpu for cpu in present if tree.text(f"{CPU_DIR}/cpu{cpu}/online") != "0"}
    return online or set(present)


def read_siblings(tree: Tree, info: CpuInfo, present: Iterable[int]) -> dict[int, tuple[int, ...]]:
    """Partition the CPUs into cores. Where files disagree, the lowest CPU's view stands."""
    named_cores: dict[tuple[str, str], list[int]] = {}
    core_of = {}
    for cpu, block in info.per_cpu.items():
        if "physical id" in block and "core id" in block:
            core_of[cpu] = named_cores.setdefault((block["physical id"], block["core id"]), [])
            core_of[cpu].append(cpu)

    free = set(present)
    siblings: dict[int, tuple[int, ...]] = {}
    for cpu in sorted(free):
        if cpu not in free:
            continue
        base = f"{CPU_DIR}/cpu{cpu}/topology"
        listed = (
            tree.cpu_list(f"{base}/thread_siblings_list")
            or tree.cpu_mask(f"{base}/thread_siblings")
            or tree.cpu_list(f"{base}/core_cpus_list")
            or core_of.get(cpu, ())
        )
        if cpu in listed:
            core = tuple(sorted(free.intersection(listed)))
            free.difference_update(core)
            siblings.update(dict.fromkeys(core, core))
    return siblings | {cpu: (cpu,) for cpu in free}


def read_packages(tree: Tree, info: CpuInfo, present: Iterable[int]) -> dict[int, int]:
    """Package ids. Where the kernel gives none, its groups of cores are numbered in order."""
    packages: dict[int, int] = {}
    for cpu in present:
        package = tree.number(f"{CPU_DIR}/cpu{cpu}/topology/physical_package_id", 0)
        if package is None:
            package = to_number(info.per_cpu.get(cpu, {}).get("physical id"), 0)
        if package is not None:
            packages[cpu] = package
    if not packages:
        numbers: dict[int, int] = {}
        for cpu in present:
            base = f"{CPU_DIR}/cpu{cpu}/topology/core_siblings"
            if group := tree.cpu_list(f"{base}_list") or tree.cpu_mask(base):
                packages[cpu] = numbers.setdefault(group[0], len(numbers))
    return packages


def read_cluster(tree: Tree, cpu: int) -> int | None:
    cluster = tree.number(f"{CPU_DIR}/cpu{cpu}/topology/cluster_id", 0)
    return None if cluster == _NO_CLUSTER else cluster


def read_caches(tree: Tree, cpu: int) -> dict[str, int]:
    """Sizes of the data and unified caches, under the names of `Cpu`'s fields."""
    base = f"{CPU_DIR}/cpu{cpu}"
    indexes = tree.numbered(f"{base}/cache", "index")
    sizes: dict[str, int | None] = {}
    for index in indexes:
        entry = f"{base}/cache/index{index}"
        if tree.text(f"{entry}/type") in ("Data", "Unified"):
            name = {"1": "l1d", "2": "l2", "3": "l3"}.get(tree.text(f"{entry}/level"))
            if name and not sizes.get(name):
                sizes[name] = tree.size(f"{entry}/size")
    if not indexes:  # SPARC
        sizes["l1d"] = tree.size(f"{base}/l1_dcache_size")
        sizes["l2"] = tree.size(f"{base}/l2_cache_size")
    return {name: size for name, size in sizes.items() if size}


def read_numa_nodes(tree: Tree) -> dict[int, int]:
    nodes: dict[int, int] = {}
    for node in tree.numbered(_NODE_DIR, "node"):
        base = f"{_NODE_DIR}/node{node}"
        for cpu in tree.cpu_list(f"{base}/cpulist") or tree.cpu_mask(f"{base}/cpumap") or ():
            nodes.setdefault(cpu, node)
    return nodes


def read_memory(tree: Tree) -> int | None:
    """Total memory in bytes, from /proc or else summed over the NUMA nodes."""

    def total(path: str) -> int:
        _, _, rest = tree.text(path).partition("MemTotal:")
        return (to_number(next(iter(rest.split(maxsplit=1)), None)) or 0) * 1024

    return (
        total("proc/meminfo")
        or sum(total(f"{_NODE_DIR}/node{n}/meminfo") for n in tree.numbered(_NODE_DIR, "node"))
        or None
    )


def spread(facts: dict[int, T], groups: Iterable[Iterable[int]]) -> dict[int, T]:
    """Lend a fact to the members of a group that lack it, if those that have it agree."""
    result = dict(facts)
    for group in map(tuple, groups):
        known = {facts[cpu] for cpu in group if cpu in facts}
        if len(known) == 1:
            (value,) = known
            for cpu in group:
                result.setdefault(cpu, value)
    return result
