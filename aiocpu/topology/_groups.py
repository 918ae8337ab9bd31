"""Keep a team's cores together: in one last-level cache, NUMA node or package. Pure.

Those three usually nest in that order, but not always: a cache may span nodes, and a node packages.
So nothing here assumes an order. A *group* is a set of CPUs that agree in some of the three, and
the more of them they agree in, the *tighter* it is.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ._model import Topology

_Labels = dict[int, object]  # by CPU


class Groups:
    def __init__(self, topology: Topology) -> None:
        cpus, online = topology.cpus.values(), topology.online
        cache_of = {i: number for number, ids in enumerate(topology.cache_groups) for i in ids}
        self.node_of: _Labels = {cpu.id: cpu.numa_node for cpu in cpus}
        packages: _Labels = {cpu.id: cpu.package for cpu in cpus}
        caches: _Labels = {cpu.id: cache_of.get(cpu.id) for cpu in cpus}
        # Those that divide this machine at all, the coarsest first.
        kinds = packages, self.node_of, caches
        sizes = [(len(set(map(kind.__getitem__, online))), kind) for kind in kinds]
        self._kinds = [kind for size, kind in sorted(sizes, key=lambda pair: pair[0]) if size > 1]

    def __bool__(self) -> bool:
        """Whether some CPUs are further apart than others."""
        return bool(self._kinds)

    def among(self, cpus: Sequence[int], count: int = 1) -> Iterator[tuple[int, ...]]:
        """The groups with at least ``count`` of these, the tightest first, and last all of them.

        Groups that are equally tight, and the CPUs of each, keep the order of ``cpus``.
        """
        seen = {tuple(cpus)}
        for size in range(len(self._kinds), 0, -1):
            for kinds in itertools.combinations(reversed(self._kinds), size):
                members: dict[tuple[object, ...], list[int]] = {}
                for cpu in cpus:
                    members.setdefault(tuple([kind[cpu] for kind in kinds]), []).append(cpu)
                for labels, group in members.items():
                    if len(group) >= count and None not in labels and tuple(group) not in seen:
                        seen.add(tuple(group))
                        yield tuple(group)
        yield tuple(cpus)

    def largest_first(self, cpus: Iterable[int], after: Collection[int] = ()) -> list[int]:
        """Group by group. Those that hold one of ``after`` come first, and then the larger."""
        order = list(cpus)
        near = [{kind[cpu] for cpu in after} for kind in self._kinds]
        sizes = [Counter(map(kind.__getitem__, order)) for kind in self._kinds]
        return self._in_groups(
            order, lambda k, label: (label not in near[k], label is None, -sizes[k][label])
        )

    def team_first(self, cpus: Sequence[int], count: int) -> list[int]:
        """Group by group, beginning with the first of the tightest that have ``count`` CPUs."""
        team = dict.fromkeys(next(self.among(cpus, count)))
        order = self._in_groups(list(team | dict.fromkeys(cpus)), lambda k, label: ())
        return sorted(order, key=lambda cpu: cpu not in team)

    def _in_groups(
        self, cpus: list[int], rank: Callable[[int, object], tuple[int, ...]]
    ) -> list[int]:
        """Sort groups by ``rank(kind's number, label)``, and else keep the order."""
        ranks: list[dict[object, tuple[int, ...]]] = [{} for _ in self._kinds]
        for position, cpu in enumerate(cpus):
            for k, kind in enumerate(self._kinds):
                if kind[cpu] not in ranks[k]:
                    ranks[k][kind[cpu]] = (*rank(k, kind[cpu]), position)
        pairs = list(zip(self._kinds, ranks, strict=True))
        return sorted(cpus, key=lambda cpu: [known[kind[cpu]] for kind, known in pairs])

    def tightness(self, cpus: Collection[int]) -> int:
        return sum(len({kind[cpu] for cpu in cpus}) == 1 for kind in self._kinds)

    def around(self, team: Collection[int], cpus: Iterable[int]) -> frozenset[int]:
        """Those of ``cpus`` that are in the tightest group which holds the whole team."""
        for kind in self._kinds:
            if len(labels := {kind[cpu] for cpu in team}) == 1:
                cpus = [cpu for cpu in cpus if kind.get(cpu) in labels]
        return frozenset(cpus)

    def on_node_of(self, cpu: int, cpus: Iterable[int]) -> frozenset[int]:
        return frozenset(each for each in cpus if self.node_of.get(each) == self.node_of[cpu])
