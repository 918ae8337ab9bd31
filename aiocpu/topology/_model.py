"""The immutable description of a machine."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .._checks import brief, whole_number
from .._cpulist import cpu_ids, format_cpu_list
from ._cpu import Cpu
from ._device import Device
from ._facts import Placement


class _CpuTable(Mapping[int, Cpu]):
    """A read-only mapping that, unlike a mapping proxy, hashes and pickles."""

    def __init__(self, cpus: Iterable[Cpu]) -> None:
        self._by_id = {cpu.id: cpu for cpu in sorted(cpus, key=lambda cpu: cpu.id)}

    def __getitem__(self, cpu: int) -> Cpu:
        return self._by_id[cpu]

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_id)

    def __len__(self) -> int:
        return len(self._by_id)

    def __hash__(self) -> int:
        return hash(tuple(self._by_id.values()))

    def __repr__(self) -> str:
        return repr(self._by_id)


@dataclass(frozen=True, kw_only=True)
class Topology:
    """A machine's CPUs, their kinds, and the share of them that this process may use.

    Get one from `aiocpu.probe`, `read`, `synthetic` or `from_dict`.
    """

    cpus: Mapping[int, Cpu] = field(repr=False)
    """Every present CPU, by id."""
    allowed: tuple[int, ...]
    """The online CPUs that this process may use."""
    tiers: tuple[tuple[int, ...], ...]
    """The present CPUs by kind of core, fastest first."""
    little: tuple[int, ...]
    """The efficiency cores' CPUs. A uniform machine has none."""
    quota: float | None = None
    """How many CPUs' worth of time the process may use, if that is limited."""
    memory: int | None = None
    """The machine's total memory, in bytes."""
    soc: str | None = None
    """The name of the chip."""
    evidence: str = ""
    """One line on what decided the tiers. Its wording may change."""
    isolated: tuple[int, ...] = ()
    """The CPUs among which the kernel balances no load."""
    placement: Placement = "pins"
    """How its system lets a thread be placed: by "pins", by "qos" class (macOS), or "none"."""
    cache_groups: tuple[tuple[int, ...], ...] = ()
    """The CPUs of each last-level cache, as far as they are known."""
    devices: tuple[Device, ...] = ()
    """Its GPUs and other accelerators, in order of PCI address. Only Linux lists them."""
    online: tuple[int, ...] = field(init=False)
    """The CPUs that are online."""
    big: tuple[int, ...] = field(init=False)
    """The present CPUs that are not little."""
    physical_cores: int = field(init=False)
    """How many cores the online CPUs belong to."""
    # For a probe of the live machine, the overrides applied since: `refresh` replays them on a
    # new probe. None for any other topology.
    _replay: tuple[dict[str, Any], ...] | None = field(
        default=None, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        cpus = _CpuTable(self.cpus.values())
        online = tuple(cpu.id for cpu in cpus.values() if cpu.online)
        object.__setattr__(self, "cpus", cpus)
        object.__setattr__(self, "online", online)
        object.__setattr__(self, "big", tuple(sorted(set(cpus).difference(self.little))))
        object.__setattr__(self, "physical_cores", len({cpus[i].siblings for i in online}))

    @property
    def nodes(self) -> tuple[tuple[int, ...], ...]:
        """The CPUs of each NUMA node that has any. A machine that names no node is one."""
        members: dict[int, list[int]] = {}
        for cpu in self.cpus.values():
            if cpu.numa_node is not None:
                members.setdefault(cpu.numa_node, []).append(cpu.id)
        return tuple(tuple(members[node]) for node in sorted(members)) or (tuple(self.cpus),)

    @classmethod
    def read(cls, root: str | os.PathLike[str] = "/") -> "Topology":
        """Read this machine, or any system's snapshot: ``root`` is its archive, or its folder.

        This blocks. It raises `TopologyError` if ``root`` describes no machine, and OSError if a
        read fails, as it does when the process is out of file descriptors.
        """
        from ._reading import read_machine

        facts, is_live = read_machine(root)
        topology = Topology(**facts)
        if is_live:
            object.__setattr__(topology, "_replay", ())
        return topology

    @classmethod
    def synthetic(cls, *, big: Iterable[int] | str, little: Iterable[int] | str = ()) -> "Topology":
        """Make up a machine from CPU ids, one core each, for tests and what-ifs."""
        big_ids, little_ids = cpu_ids("big", big), cpu_ids("little", little)
        if both := sorted(set(big_ids) & set(little_ids)):
            raise ValueError(f"CPUs {both} are in both big and little. List each in one only.")
        ids = tuple(sorted(big_ids + little_ids))
        if not ids:
            raise ValueError("big and little are both empty. Name at least one CPU.")
        return cls(
            cpus={cpu: Cpu(id=cpu, siblings=(cpu,)) for cpu in ids},
            allowed=ids,
            tiers=tuple(tier for tier in (big_ids, little_ids) if tier),
            little=little_ids,
            evidence="synthetic",
        )

    def override(
        self,
        *,
        little: Iterable[int] | str | None = None,
        l1d: int | None = None,
        l2: int | None = None,
        l3: int | None = None,
        uarch: str | None = None,
    ) -> "Topology":
        """Return a copy with these facts corrected. Sizes and ``uarch`` apply to every CPU."""
        sizes = {"l1d": l1d, "l2": l2, "l3": l3}
        facts: dict[str, Any] = {k: whole_number(k, v) for k, v in sizes.items() if v is not None}
        if uarch is not None:
            if not isinstance(uarch, str):
                raise TypeError(f"uarch={brief(uarch)} is not a name. Pass one like 'cortex-a55'.")
            facts["uarch"] = uarch
        result = replace(self, cpus={i: replace(cpu, **facts) for i, cpu in self.cpus.items()})
        if little is not None:
            facts["little"] = cpu_ids("little", little)
            result = result._with_little(facts["little"])
        if self._replay is not None:
            object.__setattr__(result, "_replay", (*self._replay, facts))
        return result

    def _with_little(self, little: tuple[int, ...]) -> "Topology":
        chosen = set(little)
        if absent := sorted(chosen.difference(self.cpus)):
            raise ValueError(
                f"little names CPUs {format_cpu_list(absent)}, which this machine lacks. "
                f"Choose among {format_cpu_list(self.cpus)}."
            )
        tiers = [
            tuple(cpu for cpu in tier if (cpu in chosen) == is_little)
            for is_little in (False, True)
            for tier in (self.tiers if little else [tuple(self.cpus)])
        ]
        return replace(
            self,
            little=little,
            tiers=tuple(tier for tier in tiers if tier),
            evidence=f"overridden: little cores are {format_cpu_list(little) or 'none'}",
        )

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-ready dict that `from_dict` opens in this and every later release."""
        from ._stored import to_dict

        return to_dict({each.name: getattr(self, each.name) for each in fields(self)})

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> "Topology":
        """Rebuild what `to_dict` stored, or raise `TopologyError`."""
        from ._stored import from_dict

        return Topology(**from_dict(d))
