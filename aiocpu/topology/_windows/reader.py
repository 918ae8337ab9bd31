"""Assemble a machine's facts from Windows' processor records, and from what other calls tell."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._cpu import Cpu
from .._facts import MachineFacts, partition
from .._tiers import Kinds, with_low_power_tier
from .records import Core, Ids, Processors

_ENABLED, _HARD_CAP, _MIN_MAX = 0x1, 0x4, 0x10
_WHOLE_MACHINE = 10_000
_CACHE_FIELDS = {1: "l1d", 2: "l2", 3: "l3"}
# Qualcomm's own cores come in two sizes, of which neither is an efficiency core.
_ALL_BIG = re.compile(r"oryon|snapdragon\S* x", re.IGNORECASE)


class Extras(NamedTuple):
    """What other calls tell, under the names of the fields that it goes to."""

    allowed: Ids = ()
    quota: float | None = None
    memory: int | None = None
    soc: str | None = None
    features: frozenset[str] = frozenset()


def job_quota(flags: int, rate: int, cpu_count: int) -> float | None:
    """CPUs' worth of time, from a job's rate control. Weights and soft rates limit nothing."""
    if flags & _MIN_MAX:
        rate >>= 16
    if not (flags & _ENABLED and flags & (_HARD_CAP | _MIN_MAX) and 0 < rate < _WHOLE_MACHINE):
        return None
    quota = rate * cpu_count / _WHOLE_MACHINE
    # Two CPUs of twelve are stored as 1,666 parts, which must not come to one thread.
    whole = round(quota)
    return float(whole) if abs(quota - whole) < cpu_count / _WHOLE_MACHINE and whole else quota


def assemble(machine: Processors, extras: Extras) -> MachineFacts:
    siblings = {cpu: core.cpus for core in machine.cores for cpu in core.cpus}
    facts: dict[int, dict[str, Any]] = {cpu: {} for cpu in sorted(siblings)}

    def note(cpus: Iterable[int], **found: int) -> None:
        for cpu in cpus:
            facts[cpu] |= found

    for number, cpus in enumerate(machine.packages):
        note(cpus, package=number)
    for number, cpus in enumerate(machine.modules):
        note(cpus, cluster=number)
    for number, cpus in machine.nodes:
        note(cpus, numa_node=number)
    for cache in machine.caches:
        if name := _CACHE_FIELDS.get(cache.level):
            note(cache.cpus, **{name: cache.size})
        if name == "l2":
            note(cache.cpus, l2_cores=len({siblings[cpu][0] for cpu in cache.cpus}))

    without_l3 = [cpu for cpu, known in facts.items() if "l3" not in known]
    kinds = with_low_power_tier(_classify(machine.cores, extras), without_l3)
    return MachineFacts(
        cpus={
            cpu: Cpu(id=cpu, siblings=siblings[cpu], features=extras.features, **known)
            for cpu, known in facts.items()
        },
        allowed=tuple(sorted(facts.keys() & extras.allowed or facts)),
        tiers=kinds.tiers,
        little=kinds.little,
        quota=extras.quota,
        memory=extras.memory,
        soc=extras.soc,
        evidence=kinds.evidence,
        cache_groups=partition(
            (cache.cpus for level in (3, 2) for cache in machine.caches if cache.level == level),
            facts,
        ),
    )


def _classify(cores: list[Core], extras: Extras) -> Kinds:
    by_class: dict[int, list[int]] = {}
    for core in cores:
        by_class.setdefault(core.efficiency_class, []).extend(core.cpus)
    tiers = tuple(tuple(sorted(by_class[key])) for key in sorted(by_class, reverse=True))
    if len(tiers) == 1:
        return Kinds(tiers, (), "one tier: no difference in efficiency class")
    evidence = f"{len(tiers)} tiers by efficiency class"
    if _ALL_BIG.search(extras.soc or ""):
        return Kinds(tiers, (), f"{evidence}; none is of efficiency cores")
    # The middle tier of an ARM chip holds big cores; that of an x86 chip, efficiency cores.
    slow = tiers[-1:] if "neon" in extras.features else tiers[1:]
    return Kinds(tiers, tuple(sorted(cpu for tier in slow for cpu in tier)), evidence)
