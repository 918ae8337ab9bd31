"""The stored form of a topology. A new version must keep opening every older one.

Keys that were added to version 1 are optional, and are written only where they differ from their
defaults. So earlier releases still open what this one writes.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from .._checks import brief
from .._errors import TopologyError
from . import _typed
from ._cpu import Cpu
from ._device import Device, DeviceKind
from ._facts import MachineFacts, Placement, partition

T = TypeVar("T")

VERSION = 1

# Short text can name 65,536 CPUs, so the sum over all lists needs a bound of its own.
_MAX_IDS = 2_000_000

_CPU_NUMBERS = (
    *("package", "cluster", "numa_node", "capacity"),
    *("max_khz", "min_khz", "l1d", "l2", "l3"),
)


def to_dict(fields: Mapping[str, Any]) -> dict[str, Any]:
    """From a topology's fields by name, the derived ones included."""
    caches = [list(group) for group in fields["cache_groups"]]
    devices = [vars(device) | {"cpus": list(device.cpus)} for device in fields["devices"]]
    return {
        "version": VERSION,
        "online": list(fields["online"]),
        "allowed": list(fields["allowed"]),
        "tiers": [list(tier) for tier in fields["tiers"]],
        "big": list(fields["big"]),
        "little": list(fields["little"]),
        "physical_cores": fields["physical_cores"],
        "quota": fields["quota"],
        "memory": fields["memory"],
        "soc": fields["soc"],
        "evidence": fields["evidence"],
        **({"isolated": list(fields["isolated"])} if fields["isolated"] else {}),
        **({"placement": fields["placement"]} if fields["placement"] != "pins" else {}),
        **({"cache_groups": caches} if caches else {}),
        **({"devices": devices} if devices else {}),
        "cpus": [
            {
                "id": cpu.id,
                "online": cpu.online,
                "siblings": list(cpu.siblings),
                **{name: getattr(cpu, name) for name in _CPU_NUMBERS},
                "uarch": cpu.uarch,
                "features": sorted(cpu.features),
                **({"l2_cores": cpu.l2_cores} if cpu.l2_cores != 1 else {}),
            }
            for cpu in fields["cpus"].values()
        ],
    }


def from_dict(stored: Mapping[str, Any]) -> MachineFacts:
    if isinstance(stored, str | bytes):
        raise TopologyError(
            f"{brief(stored)} is text, not a dict. Pass it through json.loads first."
        )
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if type(version) is not int or version != VERSION:
        raise TopologyError(
            f"cannot open a stored topology of version {brief(version)}: this release knows "
            f"version {VERSION}. Pass what Topology.to_dict() returned, or upgrade aiocpu if it "
            "is newer."
        )
    try:
        facts = _from_version_1(stored)
        _check_consistent(facts)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise TopologyError(
            f"the stored topology is damaged: {_cause(error)}. "
            "Correct that, or store it again with Topology.to_dict()."
        ) from error
    return facts


def _cause(error: Exception) -> str:
    return f"the key {error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")


def _from_version_1(stored: Mapping[str, Any]) -> MachineFacts:
    named = 0

    def ids(name: str, value: Any) -> tuple[int, ...]:
        nonlocal named
        found = _typed.ids(name, value)
        named += len(found)
        if named > _MAX_IDS:
            raise ValueError(f"its {name} and other lists name CPUs over {_MAX_IDS:,} times")
        return found

    def read_cpu(entry: Mapping[str, Any]) -> Cpu:
        numbers: dict[str, Any] = {k: _typed.optional_count(k, entry[k]) for k in _CPU_NUMBERS}
        return Cpu(
            id=ids("id", [entry["id"]])[0],
            online=_typed.flag("online", entry["online"]),
            siblings=ids("siblings", entry["siblings"]),
            uarch=_typed.optional_text("uarch", entry["uarch"]),
            features=_typed.features(entry["features"]),
            l2_cores=_typed.count("l2_cores", entry.get("l2_cores", 1), 1),
            **numbers,
        )

    def read_device(entry: Mapping[str, Any]) -> Device:
        if entry["kind"] not in get_args(DeviceKind):
            raise ValueError(f"kind={brief(entry['kind'])} is none of {get_args(DeviceKind)}")
        return Device(
            address=_typed.text("address", entry["address"]),
            kind=entry["kind"],
            vendor=_typed.optional_text("vendor", entry["vendor"]),
            numa_node=_typed.optional_count("numa_node", entry["numa_node"]),
            cpus=ids("cpus", entry["cpus"]),
        )

    def lists_of_ids(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
        lists = enumerate(_typed.items(name, value))
        return tuple(ids(f"{name}[{position}]", each) for position, each in lists)

    cpus: dict[int, Cpu] = {}
    for cpu in _entries("cpus", stored["cpus"], read_cpu):
        if cpus.setdefault(cpu.id, cpu) is not cpu:
            raise ValueError(f"it describes CPU {cpu.id} twice")
    # These are derived again, so an edit elsewhere may leave them stale.
    ids("online", stored.get("online", ()))
    ids("big", stored.get("big", ()))
    _typed.count("physical_cores", stored.get("physical_cores", 0))
    if (placement := stored.get("placement", "pins")) not in get_args(Placement):
        raise ValueError(f"placement={brief(placement)} is none of {get_args(Placement)}")
    # Whoever cuts CPUs out of a stored machine need not know of this key.
    caches = lists_of_ids("cache_groups", stored.get("cache_groups", ()))
    return MachineFacts(
        cpus=cpus,
        allowed=ids("allowed", stored["allowed"]),
        tiers=lists_of_ids("tiers", stored["tiers"]),
        little=ids("little", stored["little"]),
        quota=_typed.quota(stored["quota"]),
        memory=_typed.optional_count("memory", stored["memory"]),
        soc=_typed.optional_text("soc", stored["soc"]),
        evidence=_typed.text("evidence", stored["evidence"]),
        isolated=ids("isolated", stored.get("isolated", ())),
        placement=placement,
        cache_groups=partition(caches, cpus),
        devices=tuple(_entries("devices", stored.get("devices", ()), read_device)),
    )


def _entries(name: str, value: Any, read: Callable[[Mapping[str, Any]], T]) -> Iterator[T]:
    for position, each in enumerate(_typed.items(name, value)):
        try:
            yield read(_typed.mapping("the entry", each))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"in {name}[{position}], {_cause(error)}") from error


def _check_consistent(facts: MachineFacts) -> None:
    present = set(facts["cpus"])
    online = {cpu.id for cpu in facts["cpus"].values() if cpu.online}
    listed = Counter(cpu for tier in facts["tiers"] for cpu in tier)
    if not present:
        raise ValueError("its cpus are empty")
    for wrong, message in (
        (listed.keys() - present, "its tiers list CPUs {}, which are not among its cpus"),
        (present - listed.keys(), "its tiers leave out CPUs {}"),
        ({cpu for cpu in listed if listed[cpu] > 1}, "CPUs {} are in more than one of its tiers"),
        (set(facts["allowed"]) - online, "allowed has CPUs {} that are not online"),
        (set(facts["little"]) - present, "its little cores {} are not among its CPUs"),
        (set(facts["isolated"]) - present, "its isolated cores {} are not among its CPUs"),
    ):
        if wrong:
            raise ValueError(message.format(brief(sorted(wrong))))
    if not all(facts["tiers"]):
        raise ValueError("one of its tiers is empty")
    if not facts["allowed"]:
        raise ValueError("it allows no CPU")
    members = Counter(cpu.siblings for cpu in facts["cpus"].values())
    for cpu in facts["cpus"].values():
        if cpu.id not in cpu.siblings or members[cpu.siblings] != len(cpu.siblings):
            raise ValueError(
                f"the siblings of CPU {cpu.id}, {brief(list(cpu.siblings))}, are not a core "
                "whose CPUs each list all of them"
            )
