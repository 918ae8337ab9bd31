"""Choose which of equal cores a pool wakes first, so that the host's pools keep apart.

Within each run of equal cores, a pool makes two kinds of claim:

- On the cores that its default plan *uses*, choosing those that the fewest others use. A pool that
  uses all the machine's cores of a kind weighs on each alike, and so claims none of them.
- On the one that it wakes *first*. Those of several pools lie far apart, since a job with fewer
  threads than the plan takes the cores that follow it.

Either way it prefers a NUMA node, and then a cache, that others have left alone.
"""

from __future__ import annotations

import functools
import os
import socket
import zlib
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import NamedTuple

from ..._placement.layout import Layout
from ..._system import claims
from ...power import _ROTATING
from ...topology._groups import Groups

_BLOCK = 8  # This many neighbours take one claim between them, since each costs a descriptor.
_MAX_CLAIMS = 40  # on the cores in use of one run


class _Run(NamedTuple):
    """Workers whose cores are equal. A core is known by its lowest CPU."""

    workers: dict[int, int]  # by core
    used: int  # how many of them to claim
    blocks: dict[int, tuple[int, ...]]  # by core, for all the machine's of this kind
    are_siblings: bool  # of an earlier run's CPUs


class WakeOrder:
    """Only the control thread uses it."""

    def __init__(self) -> None:
        self._claims = claims.Claims()
        self._ranks: dict[int, int] = {}
        self._chance = int.from_bytes(os.urandom(2))

    def choose(self, layout: Layout) -> dict[int, int]:
        """Return `Router.ranks`. Other things being equal, the last choice stands."""
        runs, ranks, total = _runs(layout), dict[int, int](), len(layout.worker_cpus)
        with claims.counting_alone() if any(run.used for run in runs) else nullcontext():
            self._claims.close()
            can_claim = claims.can_claim()
            # Containers on one host cannot see each other's claims. But they seldom have the same
            # host name, so starting the search from a hash of that spreads them out.
            origin = zlib.crc32(os.fsencode(socket.gethostname())) if can_claim else self._chance
            for run in runs:
                cores = _rotated(list(run.workers), origin)
                if all(worker in self._ranks for worker in run.workers.values()):
                    cores.sort(key=lambda core: self._ranks[run.workers[core]])
                cores = self._claim(run, cores, layout.groups) if can_claim else cores
                for position, core in enumerate(cores):
                    is_claimed = can_claim and position < run.used
                    ranks[run.workers[core]] = len(ranks) - total * is_claimed
        self._ranks = ranks
        return ranks

    def _claim(self, run: _Run, cores: list[int], groups: Groups) -> list[int]:
        """Return the cores in the order of waking."""
        used = _least_used(run, cores, groups) if 0 < run.used < len(cores) else cores
        for thing in _things(run, set(used))[:_MAX_CLAIMS] if run.used else ():
            self._claims.take([thing])
        if len(run.blocks) > 1 and not run.are_siblings:
            near = self._claim_node(run, used, groups)
            starts = [near[position] for position in _far_apart(len(near))]
            first = starts[self._claims.take([f"first-{core}" for core in starts])]
            used = _rotated(used, used.index(first))
        return list(dict.fromkeys([*used, *cores]))

    def _claim_node(self, run: _Run, cores: list[int], groups: Groups) -> list[int]:
        """Return those of the cores that are on the node where the fewest others begin."""
        # A node is named by its first core of this kind, so that each kind is shared out.
        names = {groups.node_of[core]: core for core in sorted(run.blocks, reverse=True)}
        if len(names) == 1:
            return cores
        nodes = list(dict.fromkeys(groups.node_of[core] for core in cores))
        chosen = nodes[self._claims.take([f"node-{names[node]}" for node in nodes])]
        return [core for core in cores if groups.node_of[core] == chosen]

    def close(self) -> None:
        self._claims.close()


def _runs(layout: Layout) -> list[_Run]:
    """The same runs as a route has: by tier, and by which of its core's CPUs a worker has."""
    topology, plan = layout.topology, layout.plan(None, None, None, 0)
    in_use = () if plan.mode in _ROTATING else list(layout.places(plan, None))[: plan.threads]
    seen: dict[int, int] = {}
    groups: dict[tuple[int, int], dict[int, int]] = {}
    for worker, place in layout.homes().items():
        core = min(place.cpu.siblings)
        sibling = seen[core] = seen.get(core, -1) + 1
        groups.setdefault((sibling, layout.tier_of[place.cpu.id]), {})[core] = worker

    runs = []
    for (sibling, tier), workers in groups.items():
        cpus = [topology.cpus[cpu] for cpu in topology.tiers[tier]]
        kin = sorted({min(cpu.siblings) for cpu in cpus if cpu.online}.union(workers))
        blocks = [tuple(kin[at : at + _BLOCK]) for at in range(0, len(kin), _BLOCK)]
        used = len(set(in_use).intersection(workers.values()))
        # Under a quota, a few workers may float over the whole tier, and be on no core for long.
        floats = layout.pin != "core" and len(layout.staff.get(tier, ())) == layout.at_once
        block_of = {core: block for block in blocks for core in block}
        runs.append(_Run(workers, 0 if floats or used == len(kin) else used, block_of, sibling > 0))
    return runs


def _least_used(run: _Run, cores: list[int], groups: Groups) -> list[int]:
    """As close together as they can be, without sharing a core more often than they must.

    If it can be, one of them is a core that nobody else wakes first.
    """
    holders_of: Callable[[str], int] = functools.cache(claims.holders_of)
    users = {c: holders_of(f"core-{c}") + holders_of(_name_of(run.blocks[c])) for c in cores}
    users_of = {run.workers[core]: count for core, count in users.items()}  # by CPU
    # Among CPUs that are as quiet as the last one needed, those in the quietest groups come first.
    most = sorted(users.values())[run.used - 1]
    around: dict[int, list[float]] = {cpu: [] for cpu in users_of}  # the widest group first
    for group in groups.among(list(users_of)):
        crowding = sum(map(users_of.__getitem__, group)) / len(group)
        for cpu in group:
            around[cpu].insert(0, crowding)
    quiet = sorted((cpu for cpu in users_of if users_of[cpu] <= most), key=around.__getitem__)
    near = set(next(groups.among(quiet, run.used)))
    cores = [core for core in cores if run.workers[core] in near]
    lead = min(cores, key=lambda core: (users[core], holders_of(f"first-{core}")))
    core_of = {run.workers[core]: core for core in (lead, *cores)}
    together = map(core_of.__getitem__, groups.team_first(list(core_of), len(cores)))
    chosen = set(sorted(together, key=users.__getitem__)[: run.used])
    return [core for core in cores if core in chosen]


def _things(run: _Run, cores: Collection[int]) -> list[str]:
    """The fewest names that cover these cores, those of blocks first."""
    whole = {core for core in cores if all(each in cores for each in run.blocks[core])}
    names = [_name_of(run.blocks[core]) for core in sorted(whole)]
    return [*dict.fromkeys(names), *(f"core-{core}" for core in cores if core not in whole)]


def _name_of(block: tuple[int, ...]) -> str:
    return f"cores-{block[0]}"


def _rotated(cores: list[int], by: int) -> list[int]:
    by %= len(cores)
    return cores[by:] + cores[:by]


def _far_apart(count: int) -> list[int]:
    """The positions of a ring, each in the middle of the widest gap that those before it leave."""
    positions, parts = {0: None}, 2
    while len(positions) < count:
        positions |= dict.fromkeys(count * part // parts for part in range(1, parts, 2))
        parts *= 2
    return list(positions)
