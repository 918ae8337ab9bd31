"""Which workers a pool has, and where each may run for a plan. Pure."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .._cpulist import format_cpu_list
from .._system import CAN_PIN, HAS_QUALITY
from ..power import Plan, PowerMode, plan
from ..topology import Cpu, Topology
from ..topology._groups import Groups
from .settings import Settings


class Place(NamedTuple):
    """Where a worker runs one plan's chunks."""

    cpu: Cpu
    mask: frozenset[int]
    pinned: bool


class Layout:
    def __init__(
        self,
        topology: Topology,
        settings: Settings,
        process_mask: set[int] | None,
        *,
        lenient: bool = False,
        can_pin: bool = CAN_PIN,
        has_quality: bool = HAS_QUALITY,
    ) -> None:
        """With ``lenient``, settings that the machine has outgrown give a note, not an error."""
        self.topology = topology
        if not can_pin:  # Whichever machine is described, this system runs the threads.
            topology = replace(topology, placement="qos" if has_quality else "none")
        self._machine = topology
        self.settings = settings
        self.notes = list(settings.notes.values())
        # A made-up topology may name CPUs that we were not given; no mask may include those.
        self.given = frozenset(topology.allowed if process_mask is None else process_mask)
        self.tier_of = {cpu: rank for rank, tier in enumerate(topology.tiers) for cpu in tier}
        self.groups = Groups(topology)

        cpus = settings.cpus
        if lenient and cpus and set(cpus).isdisjoint(topology.allowed):
            self.notes.append(f"none of CPUs {format_cpu_list(cpus)} is left, so all are used")
            cpus = None
        # Only its notes on the CPUs are wanted: each plan has its own on the quota and on pins.
        unlimited = replace(topology, quota=None, placement="pins")
        try:
            everything = plan(unlimited, PowerMode.FULL, cpus=cpus, smt=True)
        except ValueError as error:
            if "cpus" not in settings.notes:
                raise
            raise ValueError(f"{settings.notes['cpus']}, and {error} Or unset it.") from None
        self.notes += everything.notes
        self.unpinned = self.given.intersection(everything.cpus) or self.given
        self.usable = frozenset(everything.cpus) - self._reserved(everything.cpus, lenient)

        full = plan(topology, PowerMode.FULL, cpus=self.usable, smt=settings.smt)
        self.pin = settings.pin or full.pin if topology.placement == "pins" else "none"
        # Work that is not split may start an encoder or a pool, which needs room. But the kernel
        # moves no thread between isolated CPUs, so a wide mask would heap them all on one.
        self._loosens = settings.pin is None and self.usable.isdisjoint(topology.isolated)
        self.at_once = sys.maxsize if topology.quota is None else max(1, math.floor(topology.quota))
        # Floating workers are interchangeable within a tier, so a quota's worth of each is enough.
        by_tier: dict[int, list[int]] = {}
        for cpu in full.cpus:
            staff = by_tier.setdefault(self.tier_of[cpu], [])
            if self.pin == "core" or len(staff) < self.at_once:
                staff.append(cpu)
        self.staff = {rank: tuple(staff) for rank, staff in by_tier.items()}
        self.worker_cpus = tuple(cpu for staff in by_tier.values() for cpu in staff)

    def _reserved(self, cpus: tuple[int, ...], lenient: bool) -> set[int]:
        """The CPUs of the cores that FULL would use last."""
        cores = list(dict.fromkeys(self.topology.cpus[cpu].siblings for cpu in cpus))
        count = self.settings.reserve
        if count >= len(cores):
            if not lenient:
                raise ValueError(
                    f"reserve={count} leaves no core for the workers: there are {len(cores)}. "
                    f"Reserve at most {len(cores) - 1}."
                )
            count = len(cores) - 1
        reserved = {cpu for core in cores[len(cores) - count :] for cpu in core if cpu in cpus}
        if reserved:
            self.notes.append(f"CPUs {format_cpu_list(sorted(reserved))} are reserved")
        return reserved

    def plan(
        self, mode: PowerMode | None, threads: int | None, cpus: tuple[int, ...] | None, shift: int
    ) -> Plan:
        """The plan for a request, with the runtime's defaults for what it omits."""
        notes = self.notes
        within = self.within(cpus)
        if cpus is not None and (left_out := sorted(set(cpus) - within)):
            notes = [*notes, f"CPUs {format_cpu_list(left_out)} are not in the pool"]
        chosen = plan(
            self._machine,
            mode or self.settings.mode,
            self.settings.threads if threads is None else threads,
            cpus=within,
            smt=self.settings.smt,
            shift=shift,
        )
        pin = "none" if chosen.mode is PowerMode.NO_BIND else self.pin
        if pin != "core" and not set(chosen.cpus).isdisjoint(self.topology.isolated):
            notes = [*notes, "the kernel does not spread unpinned threads over isolated CPUs"]
        return replace(chosen, pin=pin, notes=(*notes, *chosen.notes))

    def within(self, cpus: tuple[int, ...] | None) -> frozenset[int]:
        """The pool's share of ``cpus``. Work whose CPUs have all gone runs on the rest."""
        return self.usable.intersection(cpus or ()) or self.usable

    def places(
        self, chosen: Plan, cpus: tuple[int, ...] | None, *, is_split: bool = True
    ) -> dict[int, Place]:
        """The workers for a plan, in its order, each known by the CPU that it was hired for."""
        within, is_held = (
            self.within(cpus),
            chosen.pin == "core" and (is_split or not self._loosens),
        )
        by_tier: dict[int, list[int]] = {}
        for cpu in chosen.cpus:
            by_tier.setdefault(self.tier_of[cpu], []).append(cpu)

        worker_for: dict[int, int] = {}
        masks: dict[int, frozenset[int]] = {}
        for rank, members in by_tier.items():
            # A CPU without a worker borrows one: its sibling's if there is one, or any of its kind.
            spare = dict.fromkeys(self.staff.get(rank) or self.worker_cpus)
            for cpu in members:
                siblings = (cpu, *self.topology.cpus[cpu].siblings)
                if (own := next((i for i in siblings if i in spare), None)) is not None:
                    worker_for[cpu] = own
                    del spare[own]
            worker_for.update(zip([i for i in members if i not in worker_for], spare, strict=False))
            kin = (i for cpu in members for i in self.topology.cpus[cpu].siblings)
            masks[rank] = self.given & (
                within if chosen.pin == "none" else within.intersection(kin)
            )

        places: dict[int, Place] = {}
        for cpu in filter(worker_for.__contains__, chosen.cpus):
            mask = self.given & {cpu} if is_held else masks[self.tier_of[cpu]]
            places[worker_for[cpu]] = Place(self.topology.cpus[cpu], mask, chosen.pin != "none")
        if self.settings.threads and self._may_narrow(chosen):
            self._keep_to_nodes(places, chosen.threads)
        return places

    def _may_narrow(self, chosen: Plan) -> bool:
        """Whether the masks are ours to choose, and a narrower one would keep threads closer."""
        return bool(self.groups) and self._loosens and chosen.pin == "core"

    def _keep_to_nodes(self, places: dict[int, Place], threads: int) -> None:
        """A runtime with few threads is one of several, and each stays by its own memory."""
        node_of = self.groups.node_of
        sizes = Counter(node_of[place.cpu.id] for place in places.values())
        masks: dict[object, frozenset[int]] = {}
        for worker, (cpu, mask, _) in places.items():
            if sizes[node := node_of[cpu.id]] >= threads:
                if (node, mask) not in masks:
                    masks[node, mask] = self.groups.on_node_of(cpu.id, mask) or mask
                places[worker] = places[worker]._replace(mask=masks[node, mask])

    def joined(self, chosen: Plan, team: Sequence[Place], *, is_whole: bool) -> Place:
        """The place of a call that has all these cores. The first is its own thread's.

        If its masks are loose, the kernel would spread the team as far apart as it could. So it is
        held to its group; or only to its node, if it has fewer cores than it could use.
        """
        lead, cpus = team[0], [place.cpu.id for place in team]
        mask = frozenset().union(*{place.mask for place in team})
        if len(team) > 1 and self._may_narrow(chosen):
            near = (
                self.groups.around(cpus, mask)
                if is_whole
                else self.groups.on_node_of(cpus[0], mask)
            )
            mask = near or mask
        return lead._replace(mask=mask)

    def homes(self) -> dict[int, Place]:
        """Where each worker waits for its first chunk."""
        return self.places(self.plan(PowerMode.FULL, 0, None, 0), None)
