"""Sort a machine's CPUs into tiers, from the best evidence there is.

A CPU is known by up to two things: its design, and its level in the first column of speeds that
shows a real gap. CPUs that agree in both form a tier. A CPU that lacks either joins the nearest
CPU that it does not contradict, so a missing file never makes a core look slow.

A design comes from Intel's `cpu_core` and `cpu_atom` lists, or from ARM's implementer and part.
In-order designs rank last, whatever their frequency. The columns are tried in the order
`cpu_capacity`, base frequency, CPPC, maximum frequency, MediaTek's `big_cpumask` and
`scaling_max_freq`. Missing values are taken from `related_cpus`, and `soc_table.py` fills what is
still unknown.
"""

from bisect import bisect_left
from typing import NamedTuple

from .._tiers import Kinds
from .speeds import Column, Speeds
from .uarch import Design, Grade

# Two neighbouring speeds further apart than this belong to different kinds. Favoured x86 cores
# reach 14% above their peers. ARM clusters of one design differ by as little as 7%, and firmware
# jitter within a kind by 3%.
_GAP = 1.15
_ARM_GAP = 1.05
# Big cores of one design that reach this share of the fastest one's speed are not little.
_NEARLY_AS_FAST = 0.7


class _Traits(NamedTuple):
    design: Design | None
    level: int | None


def classify(
    present: tuple[int, ...], designs: dict[int, Design], speeds: Speeds, *, arm: bool
) -> Kinds:
    source, levels = _first_gap(speeds, _ARM_GAP if arm else _GAP)
    keys = {design.key for design in designs.values()}
    if len(keys) < 2 and not levels:
        seen = designs or speeds.max_khz or speeds.capacity
        why = "no difference in design or speed" if seen else "no data on design or speed"
        return Kinds((present,), (), f"one tier: {why}")

    groups = _group({cpu: _Traits(designs.get(cpu), levels.get(cpu)) for cpu in present})
    ranked = _rank(groups, by_capacity=source == "cpu_capacity")
    tiers = tuple(tuple(sorted(cpus)) for _, cpus in ranked)
    all_big = arm and len(tiers) > 1 and _are_all_big(list(groups), speeds)
    slow = 0 if all_big else _count_little([traits for traits, _ in ranked], arm=arm)
    little = tuple(sorted(cpu for tier in tiers[len(tiers) - slow :] for cpu in tier))
    reasons = [f"core designs ({', '.join(sorted(keys))})"] if len(keys) > 1 else []
    reasons += [source] if levels else []
    count = "one tier despite" if len(tiers) == 1 else f"{len(tiers)} tiers by"
    remark = "; none is of efficiency cores" if all_big else ""
    return Kinds(tiers, little, f"{count} {' and '.join(reasons)}{remark}")


def _first_gap(speeds: Speeds, gap: float) -> tuple[str, Column]:
    # A policy cap below some hardware maximum may be throttling; one above it proves a faster core.
    ceiling = max(speeds.max_khz.values(), default=0)
    policy = {cpu: khz for cpu, khz in speeds.policy_khz.items() if khz > ceiling}
    columns = {
        "cpu_capacity": speeds.capacity,
        "base frequency": speeds.base_khz,
        "CPPC highest_perf": speeds.highest_perf,
        "maximum frequency": speeds.max_khz,
        "the vendor's big_cpumask": speeds.vendor_rank,
        "scaling_max_freq": policy | speeds.max_khz,
    }
    for source, column in columns.items():
        level_of: Column = {}
        level, previous = 0, None
        for value in sorted(set(column.values())):
            level += previous is not None and value > previous * gap
            level_of[value], previous = level, value
        if level:
            return source, {cpu: level_of[value] for cpu, value in column.items()}
    return "", {}


def _group(traits: dict[int, _Traits]) -> dict[_Traits, list[int]]:
    """Group equal CPUs, then attach each partly known one to the nearest that it fits."""
    found: dict[_Traits, list[int]] = {}
    for cpu, own in traits.items():
        found.setdefault(own, []).append(cpu)

    def fits(partial: _Traits, whole: _Traits) -> bool:
        return partial.design in (None, whole.design) and partial.level in (None, whole.level)

    anchors = [a for a in found if not any(a != b and fits(a, b) for b in found)]
    groups = {anchor: list(found[anchor]) for anchor in anchors}
    for own, cpus in found.items():
        if own not in groups:
            near = sorted(cpu for anchor in anchors if fits(own, anchor) for cpu in found[anchor])
            for cpu in cpus:
                # Clusters are numbered in runs, and the first CPU of a run goes offline last.
                groups[traits[near[max(bisect_left(near, cpu) - 1, 0)]]].append(cpu)
    return groups


def _rank(
    groups: dict[_Traits, list[int]], *, by_capacity: bool
) -> list[tuple[_Traits, list[int]]]:
    """Order the groups fastest first, merging designs of one grade that are equally fast."""
    all_graded = all(_grade(traits) is not None for traits in groups)
    all_levelled = all(traits.level is not None for traits in groups)

    def strength(traits: _Traits) -> tuple[int, ...]:
        grade = _grade(traits)
        grade = Grade.BIG if grade is None else grade
        level = traits.level or 0
        if all_levelled and not all_graded:
            return (level, grade)
        # Capacity compares across designs; a frequency only within one grade.
        return (grade > Grade.IN_ORDER, level, grade) if by_capacity else (grade, level)

    tiers: dict[tuple[int, ...], tuple[_Traits, list[int]]] = {}
    for traits, cpus in groups.items():
        tiers.setdefault(strength(traits), (traits, []))[1].extend(cpus)
    return [tiers[key] for key in sorted(tiers, reverse=True)]


def _grade(traits: _Traits) -> Grade | None:
    return traits.design.grade if traits.design else None


def _are_all_big(groups: list[_Traits], speeds: Speeds) -> bool:
    """Whether the tiers are one big design at several clocks, as on a Snapdragon 8 Elite."""
    design, *others = {traits.design for traits in groups}
    # The first Kryo has one name for its big and its little form; no Oryon is little.
    if others or design is None or design.name == "kryo" or (design.grade or 0) < Grade.BIG:
        return False
    columns = [column.values() for column in (speeds.capacity, speeds.max_khz) if column]
    is_close = bool(columns) and all(min(c) >= _NEARLY_AS_FAST * max(c) for c in columns)
    return design.name == "oryon" or is_close


def _count_little(tiers: list[_Traits], *, arm: bool) -> int:
    """How many of the slowest tiers are efficiency cores."""
    if len(tiers) == 1:
        return 0
    frugal = sum((grade := _grade(tier)) is not None and grade < Grade.BIG for tier in tiers)
    if 0 < frugal < len(tiers):
        return frugal
    # The middle tier of an ARM chip holds big cores; that of an x86 chip, efficiency cores.
    return 1 if arm else len(tiers) - 1
