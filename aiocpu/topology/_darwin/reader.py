"""Assemble a Mac's facts from its sysctl values.

macOS counts the CPUs of each performance level, and gives none a number. They are numbered here
from the slowest level up, as an M1's are.
"""

from typing import Any, NamedTuple

from ..._cpulist import MAX_CPU
from .._cpu import Cpu
from .._facts import MachineFacts
from .keys import ARM_FEATURES, BRAND, IS_X86, MAX_LEVELS, X86_FEATURES, X86_LISTS, Values

_BIG_LEVELS = ("super", "performance", "standard")
# The keys that count a machine without levels. `cores_per_package` is a limit, and not a count.
_ALL_CORES = ("hw.physicalcpu", "hw.physicalcpu_max", "machdep.cpu.core_count")
_ALL_CPUS = ("hw.logicalcpu", "hw.logicalcpu_max", "hw.ncpu", "machdep.cpu.thread_count")


class _Level(NamedTuple):
    name: str
    cores: int
    cpus: int
    caches: dict[str, Any]  # under the names of Cpu's fields


def assemble(values: Values) -> MachineFacts:
    """Raise ValueError, with the cause, unless the values count the machine's CPUs."""
    levels, features = _levels(values), _features(values)
    if (total := sum(level.cpus for level in levels)) > MAX_CPU:
        raise ValueError(f"it counts {total:,} CPUs, and the limit is {MAX_CPU:,}")
    cores = [core for level in reversed(levels) for core in _cores(level)]
    packages = _number(values, "hw.packages")
    cpus: dict[int, Cpu] = {}
    for number, (width, level) in enumerate(cores):
        siblings = tuple(range(len(cpus), len(cpus) + width))
        package = None if packages is None else number * packages // len(cores)
        for cpu in siblings:
            cpus[cpu] = Cpu(
                id=cpu, siblings=siblings, package=package, features=features, **level.caches
            )
    tiers, end = [], total
    for level in levels:
        tiers.append(tuple(range(end - level.cpus, end)))
        end -= level.cpus
    brand = " ".join(values.get(BRAND, "").split())
    return MachineFacts(
        cpus=cpus,
        allowed=tuple(cpus),
        tiers=tuple(tiers),
        little=tuple(range(sum(level.cpus for level in _efficient(levels)))),
        memory=_number(values, "hw.memsize"),
        soc=None if brand in ("", "Apple processor") else brand,
        evidence=_evidence(levels),
        placement="qos",
    )


def _number(values: Values, *keys: str) -> int | None:
    """The first of these that is a number above 0."""
    return next(filter(None, (_to_number(values.get(key, "")) for key in keys)), None)


def _to_number(text: str) -> int:
    digits = text.replace(",", "")  # `sysctl -h` groups them.
    return int(digits) if digits.isdecimal() and len(digits) < 20 else 0


def _levels(values: Values) -> list[_Level]:
    """Fastest first."""
    prefixes = [f"hw.perflevel{number}." for number in range(MAX_LEVELS)]
    seen = [n + 1 for n, prefix in enumerate(prefixes) if any(k.startswith(prefix) for k in values)]
    count = max(_number(values, "hw.nperflevels") or 1, *seen) if seen else 1
    if count > MAX_LEVELS:
        raise ValueError(f"it has {count:,} performance levels, and the limit is {MAX_LEVELS}")
    prefixes = [p for p in prefixes[:count] if values.get(f"{p}physicalcpu") != "0"] or prefixes[:1]
    return [
        _level(values, prefix, is_only=len(prefixes) == 1, is_slowest=prefix == prefixes[-1])
        for prefix in prefixes
    ]


def _level(values: Values, prefix: str, *, is_only: bool, is_slowest: bool) -> _Level:
    def count(name: str, of_the_machine: tuple[str, ...]) -> int | None:
        own = _number(values, prefix + name, f"{prefix}{name}_max")
        return own or (_number(values, *of_the_machine) if is_only else None)

    cores, cpus = count("physicalcpu", _ALL_CORES), count("logicalcpu", _ALL_CPUS)
    if not (cores := cores or cpus):
        raise ValueError(f"it has no count under {'hw.' if is_only else prefix}physicalcpu")
    cpus = max(cpus or 0, cores)

    # The plain keys describe the slowest level.
    sources = (prefix, "hw.") if is_slowest else (prefix,)
    caches = {
        name: _number(values, *(f"{source}{name}cachesize" for source in sources))
        for name in ("l1d", "l2", "l3")
    }
    sharers = _number(values, f"{prefix}cpusperl2")
    config = values.get("hw.cacheconfig", "").split()  # the CPUs to a memory, an L1, an L2, ...
    if sharers is None and is_slowest and len(config) > 2:
        sharers = _to_number(config[2])
    caches["l2_cores"] = min(cores, max(1, (sharers or 1) * cores // cpus))
    return _Level(values.get(f"{prefix}name", ""), cores, cpus, caches)


def _cores(level: _Level) -> list[tuple[int, _Level]]:
    """Each core's number of CPUs, with its level."""
    width, wider = divmod(level.cpus, level.cores)
    return [(width + (core < wider), level) for core in range(level.cores)]


def _efficient(levels: list[_Level]) -> list[_Level]:
    """The level named Efficiency and any slower. Failing names that we know, the slowest."""
    names = [level.name.lower() for level in levels]
    if "efficiency" in names[1:]:
        return levels[names.index("efficiency", 1) :]
    return [] if names[-1] in _BIG_LEVELS else levels[1:][-1:]


def _evidence(levels: list[_Level]) -> str:
    if len(levels) == 1:
        return "one tier: macOS reports no second performance level"
    names = ", ".join(level.name or "unnamed" for level in levels)
    return f"{len(levels)} tiers by performance level ({names})"


def _features(values: Values) -> frozenset[str]:
    """Under Rosetta both sets are shown, and the process can use only x86's."""
    listed = " ".join(values.get(key, "") for key in X86_LISTS).lower().replace(".", "_").split()
    table = X86_FEATURES if _number(values, IS_X86) or listed else ARM_FEATURES

    def has(key: str) -> bool:
        if (option := f"hw.optional.{key}") in values:
            return bool(_number(values, option))
        return key in listed or table[key] in listed

    return frozenset(name for key in filter(has, table) for name in table[key].split())
