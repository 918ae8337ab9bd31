"""Which CPUs exist, how they group into cores, and their caches."""

import functools
from collections.abc import Collection, Iterable
from typing import TypeVar

from .._facts import partition
from .cpuinfo import CpuInfo
from .files import Tree, to_number

CPU_DIR = "sys/devices/system/cpu"
_NODE_DIR = "sys/devices/system/node"
_NO_CLUSTER = 65535  # x86 prints its 16-bit "invalid" id unsigned.

T = TypeVar("T")
CacheFolders = dict[str, str]  # one CPU's, by "l1d", "l1i", "l2" and "l3"


def present_cpus(tree: Tree, info: CpuInfo) -> tuple[int, ...]:
    listed = tree.cpu_list(f"{CPU_DIR}/present")
    if listed:
        return listed
    online = tree.cpu_list(f"{CPU_DIR}/online") or ()
    return tuple(sorted({*tree.numbered(CPU_DIR, "cpu"), *online} or info.per_cpu))


def online_cpus(tree: Tree, present: tuple[int, ...], affinity: Collection[int] | None) -> set[int]:
    """A CPU's own file outranks the list, and so does the mask.

    lxcfs writes the list as 0 to n-1, whichever n CPUs the container has.
    """
    # A CPU that cannot be unplugged has no file of its own.
    own = {cpu: tree.text(f"{CPU_DIR}/cpu{cpu}/online") for cpu in present}
    listed = set(tree.cpu_list(f"{CPU_DIR}/online") or ()).intersection(present)
    unlisted = {cpu for cpu in present if cpu not in listed and own[cpu] != "0"}
    if not listed:
        listed = unlisted
    elif unlisted.intersection(affinity or ()) and (tree.live or max(listed) == len(listed) - 1):
        unlisted -= _known_offline(tree, listed, unlisted)
        if unlisted.intersection(affinity or ()):
            listed |= unlisted
    online = {cpu for cpu in present if own[cpu] == "1" or (own[cpu] != "0" and cpu in listed)}
    return online or set(present)


def _known_offline(tree: Tree, listed: set[int], unlisted: set[int]) -> set[int]:
    """A saved mask, unlike a live one, may name CPUs that are offline."""
    if tree.data(f"{CPU_DIR}/offline") is not None or tree.live:
        return set(tree.cpu_list(f"{CPU_DIR}/offline") or ())
    described = {cpu for cpu in listed | unlisted if tree.names(f"{CPU_DIR}/cpu{cpu}/topology")}
    return unlisted - described if described else set()


def read_siblings(
    tree: Tree, info: CpuInfo, caches: dict[int, CacheFolders]
) -> dict[int, tuple[int, ...]]:
    """Partition the CPUs into cores. Where files disagree, the lowest CPU's view stands."""
    named_cores: dict[tuple[str, str], list[int]] = {}
    core_of = {}
    for cpu, block in info.per_cpu.items():
        if "physical id" in block and "core id" in block:
            core_of[cpu] = named_cores.setdefault((block["physical id"], block["core id"]), [])
            core_of[cpu].append(cpu)

    is_virtual = "hypervisor" in (info.first("flags") or "").split()
    free = set(caches)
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
        if len(listed) > 1 and _is_a_whole_core(tree, cpu, caches[cpu], listed, is_virtual):
            listed = (cpu,)
        if cpu in listed:
            core = tuple(sorted(free.intersection(listed)))
            free.difference_update(core)
            siblings.update(dict.fromkeys(core, core))
    return siblings | {cpu: (cpu,) for cpu in free}


def _is_a_whole_core(
    tree: Tree, cpu: int, caches: CacheFolders, listed: Collection[int], is_virtual: bool
) -> bool:
    """Threads of one core share an L1: on AMD's Bulldozer, only that for instructions."""
    if sharers(tree, caches.get("l1d")) != (cpu,) or len(sharers(tree, caches.get("l1i"))) > 1:
        return False
    # A hypervisor may make up an L1 for each thread, and an L2 for each core.
    return not (is_virtual and set(sharers(tree, caches.get("l2"))) == set(listed))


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


def find_caches(tree: Tree, cpu: int) -> CacheFolders:
    base = f"{CPU_DIR}/cpu{cpu}/cache"
    folders: CacheFolders = {}
    for index in tree.numbered(base, "index"):
        folder = f"{base}/index{index}"
        kind, level = tree.text(f"{folder}/type"), tree.text(f"{folder}/level")
        if kind in ("Data", "Unified") and level in ("1", "2", "3"):
            folders.setdefault("l1d" if level == "1" else f"l{level}", folder)
        elif (kind, level) == ("Instruction", "1"):
            folders.setdefault("l1i", folder)
    return folders


def sharers(tree: Tree, cache: str | None) -> tuple[int, ...]:
    """The CPUs that use the cache in this folder, if that is known."""
    if cache is None:
        return ()
    listed = tree.cpu_list(f"{cache}/shared_cpu_list")
    return listed or tree.cpu_mask(f"{cache}/shared_cpu_map") or ()


def read_caches(
    tree: Tree, caches: dict[int, CacheFolders], siblings: dict[int, tuple[int, ...]]
) -> dict[int, dict[str, int]]:
    """What is known of each CPU's data and unified caches, under the names of `Cpu`'s fields."""
    cores_among = functools.cache(lambda cpus: len({siblings[i] for i in cpus if i in siblings}))
    known = {}
    for cpu, folders in caches.items():
        facts = {name: tree.size(f"{at}/size") for name, at in folders.items() if name != "l1i"}
        if not folders:  # SPARC
            facts["l1d"] = tree.size(f"{CPU_DIR}/cpu{cpu}/l1_dcache_size")
            facts["l2"] = tree.size(f"{CPU_DIR}/cpu{cpu}/l2_cache_size")
        facts["l2_cores"] = cores_among(sharers(tree, folders.get("l2")))
        known[cpu] = {name: value for name, value in facts.items() if value}
    return known


def read_cache_groups(tree: Tree, caches: dict[int, CacheFolders]) -> tuple[tuple[int, ...], ...]:
    """The CPUs of each last-level cache. Some kernels list only an L1, which says nothing."""
    shared = (sharers(tree, each.get("l3") or each.get("l2")) for each in caches.values())
    # Equal lists are one object, so each is gone through once.
    return partition({id(cpus): cpus for cpus in shared}.values(), caches)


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
