"""What every system's reader decides about the kinds of core."""

from collections.abc import Collection
from typing import NamedTuple


class Kinds(NamedTuple):
    tiers: tuple[tuple[int, ...], ...]
    little: tuple[int, ...]
    evidence: str


def with_low_power_tier(kinds: Kinds, without_l3: Collection[int]) -> Kinds:
    """Put last the efficiency cores that lack the L3 which their tier's others have.

    Those are Intel's low-power cores, which neither Linux nor Windows always tells from the other
    E-cores. Where no E-core has an L3, as on Lunar Lake, they stay one tier.
    """
    candidates = set(kinds.little).intersection(without_l3)
    tiers: list[tuple[int, ...]] = []
    for tier in kinds.tiers:
        low_power = tuple(cpu for cpu in tier if cpu in candidates)
        tiers += filter(None, (tuple(cpu for cpu in tier if cpu not in candidates), low_power))
    if len(tiers) == len(kinds.tiers):
        return kinds
    evidence = f"{kinds.evidence}, and one more of low-power cores, which lack the L3"
    return Kinds(tuple(tiers), kinds.little, evidence)
