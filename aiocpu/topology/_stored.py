"""The stored form of a topology. A new version must keep opening every older one."""

import sys
from collections.abc import Mapping
from typing import Any

from .._checks import at_most, brief
from .._cpulist import MAX_CPU, cpu_ids
from .._errors import TopologyError
from ._model import Cpu, Topology

VERSION = 1

# Short text can name 65,536 CPUs, so the sum over all lists needs a bound of its own.
_MAX_IDS = 2_000_000
_MAX_FEATURES = 10_000

_CPU_NUMBERS = (
    *("package", "cluster", "numa_node", "capacity"),
    *("max_khz", "min_khz", "l1d", "l2", "l3"),
)


def to_dict(topology: Topology) -> dict[str, Any]:
    return {
        "version": VERSION,
        "online": list(topology.online),
        "allowed": list(topology.allowed),
        "tiers": [list(tier) for tier in topology.tiers],
        "big": list(topology.big),
        "little": list(topology.little),
        "physical_cores": topology.physical_cores,
        "quota": topology.quota,
        "memory": topology.memory,
        "soc": topology.soc,
        "evidence": topology.evidence,
        "cpus": [
            {
                "id": cpu.id,
                "online": cpu.online,
                "siblings": list(cpu.siblings),
                **{name: getattr(cpu, name) for name in _CPU_NUMBERS},
                "uarch": cpu.uarch,
                "features": sorted(cpu.features),
            }
            for cpu in topology.cpus.values()
        ],
    }


def from_dict(stored: Mapping[str, Any]) -> Topology:
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if version != VERSION:
        raise TopologyError(
            f"cannot open a stored topology of version {brief(version)}: this release knows "
            f"version {VERSION}. Pass what Topology.to_dict() returned, or upgrade aiocpu if it "
            "is newer."
        )
    try:
        topology = _from_version_1(stored)
        _check_consistent(topology)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        raise TopologyError(
            f"the stored topology is damaged: {cause.rstrip('.')}. "
            "Store it again with Topology.to_dict()."
        ) from error
    return topology


def _from_version_1(stored: Mapping[str, Any]) -> Topology:
    named = 0

    def ids(name: str, value: Any) -> tuple[int, ...]:
        nonlocal named
        found = cpu_ids(name, value)
        named += len(found)
        if named > _MAX_IDS:
            raise ValueError(f"its {name} and other lists name CPUs over {_MAX_IDS:,} times")
        return found

    cpus = [
        Cpu(
            id=ids("id", [entry["id"]])[0],
            online=bool(entry["online"]),
            siblings=ids("siblings", entry["siblings"]),
            uarch=_optional(entry, "uarch", str),
            features=frozenset(map(str, at_most(_MAX_FEATURES, "features", entry["features"]))),
            **{name: _optional(entry, name, int) for name in _CPU_NUMBERS},
        )
        for entry in at_most(MAX_CPU + 1, "cpus", stored["cpus"])
    ]
    return Topology(
        cpus={cpu.id: cpu for cpu in cpus},
        allowed=ids("allowed", stored["allowed"]),
        tiers=tuple(ids("tiers", tier) for tier in at_most(MAX_CPU + 1, "tiers", stored["tiers"])),
        little=ids("little", stored["little"]),
        quota=_optional(stored, "quota", int, float),
        memory=_optional(stored, "memory", int),
        soc=_optional(stored, "soc", str),
        evidence=str(stored["evidence"]),
    )


def _optional(entry: Mapping[str, Any], key: str, *kinds: type) -> Any:
    value = entry[key]
    if value is not None and not isinstance(value, kinds):
        raise TypeError(f"{key}={brief(value)} is not of type {kinds[0].__name__}")
    return value


def _check_consistent(topology: Topology) -> None:
    present = list(topology.cpus)
    if not present or sorted(cpu for tier in topology.tiers for cpu in tier) != present:
        raise ValueError("its tiers do not list each CPU once")
    if not set(topology.allowed) <= set(topology.online):
        raise ValueError("it allows CPUs that are not online")
    if not set(topology.little) <= set(present):
        raise ValueError("its little cores are not among its CPUs")
    if topology.quota is not None and not 0 < topology.quota <= sys.float_info.max:
        raise ValueError(f"its quota is {brief(topology.quota)}")
