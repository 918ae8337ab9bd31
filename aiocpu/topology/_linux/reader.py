"""Assemble a machine's facts from its files, in one blocking pass."""

import contextlib
import os
import sys
from collections.abc import Collection
from typing import Any

from ..._checks import brief
from ..._cpulist import parse_cpu_list
from ..._errors import TopologyError
from ..._system import CAN_PIN
from ..._system.masks import process_mask
from .._cpu import Cpu
from .._facts import MachineFacts
from .._tiers import Kinds, with_low_power_tier
from . import sysfs
from .cgroups import Cgroups
from .cpuinfo import CpuInfo, parse_cpuinfo, with_real_numbers
from .features import hwcap_features, listed_features, with_portable_names
from .files import Tree
from .kinds import classify
from .pci import read_devices
from .socs import KnownSoc, chip_descriptions, look_up, name_soc
from .speeds import Speeds, read_speeds
from .uarch import (
    Design,
    Grade,
    block_design,
    named_design,
    other_name,
    read_arm_designs,
    read_intel_designs,
)


def read_tree(tree: Tree, affinity: Collection[int] | None = None) -> MachineFacts:
    info = parse_cpuinfo(tree.text("proc/cpuinfo"))
    if not tree.live:
        affinity = _recorded_affinity(tree)
    elif affinity is None:
        affinity = process_mask()  # not the probing thread's, which may be pinned
    present = sysfs.present_cpus(tree, info) or _cpus_without_files(tree, info, affinity)
    if tree.live:  # The kernel grants no CPU that is not there, whatever the files show.
        present = tuple(sorted({*present, *(affinity or ())}))
    online = sysfs.online_cpus(tree, present, affinity)
    cgroups = Cgroups(tree)
    cpuset = cgroups.cpuset()
    info = with_real_numbers(info, online.intersection(cpuset or affinity or ()))
    cache_folders = {cpu: sysfs.find_caches(tree, cpu) for cpu in present}
    siblings = sysfs.read_siblings(tree, info, cache_folders)
    cores = list(set(siblings.values()))
    speeds = read_speeds(tree, present, cores)
    descriptions = chip_descriptions(tree, info)
    known = look_up(descriptions, present)

    arm_designs = read_arm_designs(tree, info, present)
    arm = bool(arm_designs) or _looks_like_arm(tree, info)
    designs = sysfs.spread(
        sysfs.spread(arm_designs or read_intel_designs(tree), speeds.domains), cores
    )
    designs = {cpu: designs[cpu] for cpu in present if cpu in designs}
    kinds = classify(present, designs, speeds, arm=arm)
    if known and known.little and not kinds.little and _leaves_room(known, designs, speeds):
        kinds = Kinds((known.big, known.little), known.little, f"2 tiers by table ({known.name})")
    if not arm:  # An offline CPU shows no caches, whichever it has.
        with_l3 = {cpu for cpu, folders in cache_folders.items() if "l3" in folders}
        if not with_l3.isdisjoint(kinds.little):
            kinds = with_low_power_tier(kinds, online - with_l3)

    names = _arm_names(info, designs, kinds, known) if arm or known else {}
    features = _features(tree, info, present, known, arm=arm)
    caches = sysfs.read_caches(tree, cache_folders, siblings)
    packages = sysfs.spread(sysfs.read_packages(tree, info, present), speeds.domains)
    nodes = sysfs.read_numa_nodes(tree)
    little = set(kinds.little)
    cpus = {
        cpu: Cpu(
            id=cpu,
            online=cpu in online,
            siblings=siblings[cpu],
            package=packages.get(cpu),
            cluster=sysfs.read_cluster(tree, cpu),
            numa_node=nodes.get(cpu),
            capacity=speeds.capacity.get(cpu),
            max_khz=speeds.max_khz.get(cpu) or speeds.policy_khz.get(cpu),
            min_khz=speeds.min_khz.get(cpu),
            uarch=names.get(cpu) or other_name(info, cpu, cpu in little),
            features=features[cpu],
            **(_table_caches(known, cpu) | caches[cpu]),
        )
        for cpu in present
    }

    allowed = online
    for limit in (affinity, cpuset):
        # The process does run somewhere, so a limit that leaves nothing is stale or garbled.
        allowed = allowed.intersection(limit or ()) or allowed
    isolated = set(tree.cpu_list(f"{sysfs.CPU_DIR}/isolated") or ())
    if cgroups.is_isolated():
        isolated.update(cpuset or allowed)
    return MachineFacts(
        cpus=cpus,
        allowed=tuple(sorted(allowed)),
        tiers=kinds.tiers,
        little=kinds.little,
        quota=cgroups.quota(),
        memory=sysfs.read_memory(tree) or (_live_memory() if tree.live else None),
        soc=name_soc(descriptions) or (known.name if known else None),
        evidence=kinds.evidence,
        isolated=tuple(sorted(isolated.intersection(present))),
        placement="none" if tree.live and not CAN_PIN else "pins",
        cache_groups=sysfs.read_cache_groups(tree, cache_folders),
        devices=read_devices(tree, online, allowed),
    )


def _live_machine() -> str:
    if sys.platform != "win32":
        return os.uname().machine
    return ""


def _live_memory() -> int | None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError, ValueError):
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def _recorded_affinity(tree: Tree) -> tuple[int, ...] | None:
    _, _, rest = tree.text("proc/self/status").partition("Cpus_allowed_list:")
    with contextlib.suppress(ValueError):
        return parse_cpu_list(rest.partition("\n")[0])
    return None


def _cpus_without_files(
    tree: Tree, info: CpuInfo, affinity: Collection[int] | None
) -> tuple[int, ...]:
    if tree.live:
        return tuple(sorted(affinity or range(os.cpu_count() or 1)))
    if "bogomips" in info.shared:  # Kernels built for one CPU do not number it.
        return (0,)
    raise TopologyError(
        f"{tree.root!r} holds no CPU information: {_why_empty(tree)}. Pass a snapshot, or the "
        "folder that it unpacks to, which contains proc/ and sys/, processors.bin or sysctl.txt."
    )


def _why_empty(tree: Tree) -> str:
    if not os.path.exists(tree.root):
        return "it does not exist"
    if not {"proc", "sys"}.intersection(names := sorted(tree.names(""))):
        return f"it contains {brief(names)}" if names else "it is empty"
    return f"neither {sysfs.CPU_DIR} nor proc/cpuinfo lists a CPU"


def _looks_like_arm(tree: Tree, info: CpuInfo) -> bool:
    if info.first("cpu implementer") or info.first("cpu architecture"):
        return True
    machine = _live_machine() if tree.live else tree.text("proc/sys/kernel/arch")
    return machine.startswith(("arm", "aarch64"))


def _leaves_room(known: KnownSoc, designs: dict[int, Design], speeds: Speeds) -> bool:
    """Whether files that show one tier might have missed the difference that the table records."""
    halves = (known.big, known.little)
    if known.fact("uarch", known.big[0]) != known.fact("uarch", known.little[0]):
        return not all(any(cpu in designs for cpu in half) for half in halves)
    return not all(any(cpu in speeds.max_khz for cpu in half) for half in halves)


def _arm_names(
    info: CpuInfo, designs: dict[int, Design], kinds: Kinds, known: KnownSoc | None
) -> dict[int, str | None]:
    designs = sysfs.spread(designs, kinds.tiers)
    unnamed = [cpu for tier in kinds.tiers for cpu in tier if cpu not in designs]
    # A lone description is of whichever CPU read the file: on a mixed chip, only its grade can
    # tell which tier that was.
    if (lone := block_design(info.shared)) and len(kinds.tiers) <= 2:
        frugal = lone.grade is not None and lone.grade < Grade.BIG
        designs = dict.fromkeys(kinds.tiers[-1 if frugal else 0], lone) | designs
    for cpu in unnamed:
        if known and (name := known.fact("uarch", cpu)):
            designs.setdefault(cpu, named_design(name))
    return {cpu: design.name for cpu, design in designs.items()}


def _features(
    tree: Tree, info: CpuInfo, present: tuple[int, ...], known: KnownSoc | None, *, arm: bool
) -> dict[int, frozenset[str]]:
    listed = {cpu: text for cpu in present if (text := listed_features(info, cpu))}
    if listed:  # An offline CPU has at least what all the others have.
        common = frozenset.intersection(*map(with_portable_names, set(listed.values())))
    else:
        fallback = (hwcap_features(tree) if arm else None) or (known and known.row.get("features"))
        common = with_portable_names(fallback or "")
    return {cpu: with_portable_names(listed[cpu]) if cpu in listed else common for cpu in present}


def _table_caches(known: KnownSoc | None, cpu: int) -> dict[str, Any]:
    sizes = {level: known.fact(level, cpu) for level in ("l1d", "l2", "l3")} if known else {}
    facts = {level: kib * 1024 for level, kib in sizes.items() if kib}
    return facts | {"l2_cores": (known and known.fact("l2_cores", cpu)) or 1}
