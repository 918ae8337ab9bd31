"""Choose the permits of a *team*: a wide chunk, a narrow job, or an "auto" chunk with its loan.

A team's threads wait for each other and share data. So it should have equal cores, within one
last-level cache, NUMA node or package. A route works its groups out once, as bits of permits, so
that choosing takes about as long on a large machine as on a small one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from .._placement.layout import Layout, Place
from ..power import _runs_of
from .permits import Permit

# A lone "auto" call starts on a node that has at least this share of the largest one's cores. If it
# had to be the largest, one reserved core would send every process on the host to the other node.
_NEARLY = 0.75
_ALIKE = 1.15


class Teams:
    def __init__(
        self, layout: Layout, places: dict[Permit, Place], ranks: Mapping[int, int]
    ) -> None:
        """``places`` is in the plan's order, and ``ranks`` is the router's."""
        self._groups = layout.groups
        self._permit_of = {place.cpu.id: permit for permit, place in places.items()}
        self._rank_of = {place.cpu.id: ranks.get(p.cpu, 0) for p, place in places.items()}
        runs = _runs_of(layout.topology, self._permit_of).values()
        self._runs = [sorted(run, key=self._rank_of.__getitem__) for run in runs]
        self._cpu_of = {permit: cpu for cpu, permit in self._permit_of.items()}
        self._around: dict[Permit, tuple[int, ...]] = {}
        self._all_groups: list[int] = []
        self.speeds = _speeds(places)  # empty if unknown
        by_speed = Counter[int]()
        self._speed_of = _rounded(
            self.speeds, {p: layout.tier_of[c] for p, c in self._cpu_of.items()}
        )
        for permit, speed in self._speed_of.items():
            by_speed[speed] += permit.bit
        self._by_speed = sorted(by_speed.items(), reverse=True) if len(by_speed) > 1 else []
        self._nodes = Counter[object]()
        for cpu, permit in self._permit_of.items():
            self._nodes[layout.groups.node_of[cpu]] += permit.bit

    def _bits_of(self, cpus: Iterable[int]) -> int:
        return sum([self._permit_of[cpu].bit for cpu in cpus])

    def _own_cores(self, run: list[int], count: int) -> list[int]:
        """Those that this runtime has claimed, if they make as good a team, and else the run.

        A team that takes all of them keeps to them in any case, since the others have their users.
        """
        claimed = [cpu for cpu in run if self._rank_of[cpu] < 0]
        if len(claimed) > count > 1:
            ours, best = (next(self._groups.among(cpus, count)) for cpus in (claimed, run))
            if self._groups.tightness(ours) < self._groups.tightness(best):
                return run
        return claimed if len(claimed) >= count else run

    def wake_order(self, count: int, *, is_auto: bool) -> tuple[Permit, ...]:
        """The fastest first, and group by group. The first ``count`` make the best team."""
        largest = max(bits.bit_count() for bits in self._nodes.values())
        if is_auto and count > largest:
            count = math.ceil(_NEARLY * largest)
        order: list[int] = []
        for run in self._runs:
            own = self._own_cores(run, wanted := count - len(order))
            order += dict.fromkeys(
                [*self._groups.team_first(own, wanted), *self._groups.team_first(run, 0)]
            )
        return tuple(map(self._permit_of.__getitem__, order))

    def homes(self, count: int) -> tuple[int, ...]:
        """The bits of the groups in which a team of that size fits, the best first."""
        if not self._groups or not 1 < count < len(self._permit_of):
            return ()
        faster: list[int] = []  # A team that needs slower cores has all of these.
        for run in self._runs:
            if len(faster) + len(run) >= count:
                break
            faster += run
        choices = (self._own_cores(run, count - len(faster)), run)
        groups = (group for cpus in choices for group in self._groups.among(faster + cpus, count))
        return tuple(dict.fromkeys(self._bits_of(g) for g in groups if set(faster) <= set(g)))

    def worth_borrowing(self, permit: Permit, bits: int, count: int) -> int:
        """Those of ``bits`` from which this permit's "auto" chunk is to take up to ``count``."""
        bits &= self._nodes[self._groups.node_of[self._cpu_of[permit]]]
        if self._by_speed:
            bits = self._fast_enough(self._speed_of[permit], bits, count)
        if self._groups and count < bits.bit_count():
            for group in self._groups_of(permit):
                if (bits & group).bit_count() >= count:
                    return bits & group
        return bits

    def _fast_enough(self, own_speed: int, bits: int, count: int) -> int:
        """Each thread gets an equal part, so a team's speed is its size times its slowest one's."""
        best, chosen, so_far = own_speed, 0, 0
        for speed, members in self._by_speed:
            so_far |= members & bits
            together = (1 + min(count, so_far.bit_count())) * min(speed, own_speed)
            if together > best or speed >= own_speed:
                best, chosen = together, so_far
        return chosen

    def _groups_of(self, permit: Permit) -> tuple[int, ...]:
        if (known := self._around.get(permit)) is None:
            self._all_groups = self._all_groups or [
                self._bits_of(group) for group in self._groups.among(list(self._permit_of))
            ]
            known = self._around[permit] = tuple(g for g in self._all_groups if g & permit.bit)
        return known


def _speeds(places: dict[Permit, Place]) -> dict[Permit, int]:
    speeds = [place.cpu.capacity or 0 for place in places.values()]
    if not all(speeds) or len(set(speeds)) == 1:
        # Clock rates understate how much faster a big core is, so a little one is left out too
        # seldom rather than too often.
        speeds = [place.cpu.max_khz or 0 for place in places.values()]
    return dict(zip(places, speeds, strict=True)) if all(speeds) else {}


def _rounded(speeds: dict[Permit, int], tier_of: dict[Permit, int]) -> dict[Permit, int]:
    """A tier's favoured cores are a little faster. That is not worth leaving a cache for."""
    tops = {tier_of[permit]: speeds[permit] for permit in sorted(speeds, key=speeds.__getitem__)}
    pairs = ((permit, speed, tops[tier_of[permit]]) for permit, speed in speeds.items())
    return {permit: top if speed * _ALIKE >= top else speed for permit, speed, top in pairs}
