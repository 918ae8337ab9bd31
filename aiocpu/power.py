"""Which cores a power mode means. Pure: nothing here touches the machine."""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass

from ._checks import brief, flag, optional_number, whole_number
from ._cpulist import cpu_ids, format_cpu_list
from ._system.quality import Quality
from .topology import Topology
from .topology._groups import Groups

__all__ = ["Plan", "PowerMode", "plan"]


class PowerMode(enum.StrEnum):
    """Where a request runs. Every API also takes a mode's name, in any letter case."""

    HIGH = "high"
    LOW = "low"
    FULL = "full"
    NO_BIND = "no_bind"
    RAND_HIGH = "rand_high"
    RAND_LOW = "rand_low"

    @classmethod
    def _missing_(cls, value: object) -> "PowerMode":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        names = ", ".join(repr(mode.value) for mode in cls)
        raise ValueError(f"mode={brief(value)} is not a power mode. Pass one of {names}.")


_VARIABLE_NAME = "aiocpu.power"  # of each runtime's context variable for the mode in force
_ROTATING = (PowerMode.RAND_HIGH, PowerMode.RAND_LOW)
_ON_LITTLE = (PowerMode.LOW, PowerMode.RAND_LOW)
_FALLBACK = {
    PowerMode.HIGH: PowerMode.LOW,
    PowerMode.LOW: PowerMode.HIGH,
    PowerMode.RAND_HIGH: PowerMode.RAND_LOW,
    PowerMode.RAND_LOW: PowerMode.RAND_HIGH,
}
_QOS_CLASSES = {Quality.FAST: "user-initiated", Quality.USUAL: "default", Quality.FRUGAL: "utility"}


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """What a mode comes to on one machine. ``notes`` explain whatever differs from the request."""

    requested: PowerMode
    """The mode that was asked for."""
    mode: PowerMode
    """The mode in effect. It differs if the machine lacks that kind of core."""
    cpus: tuple[int, ...]
    """The CPUs that a job may use, in order of use: the fastest first, and group by group."""
    threads: int
    """How many chunks of one job run at once."""
    pin: str
    """How workers are pinned: "core", "cluster" or "none"."""
    notes: tuple[str, ...] = ()
    """Sentences that explain any fallback or limit."""


def plan(
    topology: Topology,
    mode: PowerMode | str,
    threads: int | None = None,
    *,
    cpus: Iterable[int] | str | None = None,
    smt: bool = False,
    shift: int = 0,
) -> Plan:
    """Choose the cores for ``mode`` among the allowed ones (within ``cpus``, if given).

    Isolated CPUs are used only if ``cpus`` names them, or if no others are allowed. ``threads``
    caps one job; None or 0 means all of the mode's cores. ``smt`` adds each core's other CPUs
    after the first of every core. ``shift`` rotates the RAND modes.
    """
    requested = effective = PowerMode(mode)
    wanted = optional_number("threads", threads, 0)
    shift = whole_number("shift", shift, 0)
    usable, notes = _usable(topology, cpus)
    order = _in_order_of_use(topology, usable, flag("smt", smt))

    if requested in _FALLBACK:
        little, on_little = set(topology.little), requested in _ON_LITTLE
        if own := [cpu for cpu in order if (cpu in little) == on_little]:
            order = own
        else:
            effective = _FALLBACK[requested]
            kind = "little" if on_little else "big"
            notes.append(
                f"no {kind} cores are available, so {requested.name} runs as {effective.name}"
            )

    count = wanted or len(order)
    if count > len(order):
        notes.append(f"threads cut from {count} to {len(order)}, the number of the mode's cores")
        count = len(order)
    if topology.quota is not None and count > (limit := max(1, math.floor(topology.quota))):
        notes.append(f"threads cut from {count} to {limit} by a quota of {topology.quota:g} CPUs")
        count = limit

    groups = Groups(topology)
    order = _group_by_group(
        topology, groups, order, len(order) if effective in _ROTATING else count
    )
    if effective in _ROTATING:
        order = _rotated(topology, groups, order, shift % len(order), count)
    if topology.placement != "pins":
        notes.append(_why_unpinned(topology, requested))
    return Plan(
        requested=requested,
        mode=effective,
        cpus=tuple(order),
        threads=count,
        pin="none" if effective is PowerMode.NO_BIND else _default_pin(topology, usable),
        notes=tuple(notes),
    )


def _usable(topology: Topology, cpus: Iterable[int] | str | None) -> tuple[set[int], list[str]]:
    allowed = set(topology.allowed)
    if cpus is None and set() < (isolated := allowed.intersection(topology.isolated)) < allowed:
        left_out = format_cpu_list(sorted(isolated))
        return allowed - isolated, [f"CPUs {left_out} are isolated, and used only if named"]
    asked = allowed if cpus is None else set(cpu_ids("cpus", cpus))
    if not asked & allowed:
        raise ValueError(
            f"cpus={brief(sorted(asked))} leaves nothing to run on: this process may only use "
            f"{format_cpu_list(topology.allowed)}. Choose among those, or omit cpus=."
        )
    ignored = format_cpu_list(sorted(asked - allowed))
    return asked & allowed, [f"CPUs {ignored} are not allowed, and are left out"] if ignored else []


def _in_order_of_use(topology: Topology, usable: set[int], smt: bool) -> list[int]:
    """Fastest tier first. A core's second CPU adds less than any idle core, so it comes later."""
    runs = _runs_of(topology, (cpu for tier in topology.tiers for cpu in tier if cpu in usable))
    return [cpu for (sibling, _), run in sorted(runs.items()) if smt or not sibling for cpu in run]


def _runs_of(topology: Topology, cpus: Iterable[int]) -> dict[tuple[int, int], list[int]]:
    """The equal CPUs among these: by how many of their core's came before them, and by tier."""
    tier_of = {cpu: rank for rank, tier in enumerate(topology.tiers) for cpu in tier}
    taken: dict[tuple[int, ...], int] = {}
    runs: dict[tuple[int, int], list[int]] = {}
    for cpu in cpus:
        core = topology.cpus[cpu].siblings
        taken[core] = taken.get(core, -1) + 1
        runs.setdefault((taken[core], tier_of[cpu]), []).append(cpu)
    return runs


def _group_by_group(topology: Topology, groups: Groups, cpus: list[int], count: int) -> list[int]:
    """Reorder equal CPUs, so that the first ``count`` are as close together as they can be."""
    order: list[int] = []
    for run in _runs_of(topology, cpus).values() if groups else [cpus]:
        wanted = count - len(order)
        order += groups.team_first(groups.largest_first(run, order[:count]), wanted)
    return order


def _rotated(topology: Topology, groups: Groups, cpus: list[int], by: int, count: int) -> list[int]:
    """The CPU at that position, and the next ones that are close to it."""
    order = cpus[by:] + cpus[:by]
    # Being close is not worth taking a slower core, or a second CPU of the same one.
    runs = (
        run for run in _runs_of(topology, cpus).values() if not set(run).isdisjoint(order[:count])
    )
    order = list(filter(set().union(*runs).__contains__, order))
    return list(next(each for each in groups.among(order, count) if order[0] in each)[:count])


def _default_pin(topology: Topology, usable: set[int]) -> str:
    if topology.placement != "pins":
        return "none"
    # The kernel moves no thread among isolated CPUs, so unpinned ones would crowd on the first.
    if not usable.isdisjoint(topology.isolated):
        return "core"
    # Containers that share a host under quotas would all pin to the same first cores.
    shared = topology.quota is not None and topology.quota < len(topology.allowed)
    return "cluster" if shared else "core"


def _quality_of(requested: PowerMode) -> Quality:
    """By the mode that was asked for, even if it has had to fall back on another's cores."""
    if requested in _ON_LITTLE:
        return Quality.FRUGAL
    return Quality.FAST if requested in _FALLBACK else Quality.USUAL


def _why_unpinned(topology: Topology, requested: PowerMode) -> str:
    if topology.placement != "qos":
        return "this system cannot pin threads, so CPU numbers are only labels"
    return (
        f"this system cannot pin threads: {requested.name} maps to the "
        f"{_QOS_CLASSES[_quality_of(requested)]} QoS class, and CPU numbers are only labels"
    )
