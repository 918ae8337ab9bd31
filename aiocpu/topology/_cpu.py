"""The immutable description of one CPU."""

from dataclasses import dataclass, fields
from typing import Any

# What tiling and scratch space assume where a size is unknown.
ASSUMED_L2 = 512 * 1024


@dataclass(frozen=True, kw_only=True, slots=True)
class Cpu:
    """One logical CPU. What is unknown is None; cache sizes are bytes in the whole cache."""

    id: int
    """Its number."""
    online: bool = True
    """Whether the OS can run anything on it now."""
    siblings: tuple[int, ...]
    """The CPUs of its core, itself included."""
    package: int | None = None
    """The number of its socket."""
    cluster: int | None = None
    """The number of its cluster of cores."""
    numa_node: int | None = None
    """The number of its NUMA node."""
    capacity: int | None = None
    """Its relative speed, as the kernel rates it."""
    max_khz: int | None = None
    """Its highest frequency."""
    min_khz: int | None = None
    """Its lowest frequency."""
    uarch: str | None = None
    """The name of its design, such as "cortex-a55"."""
    l1d: int | None = None
    """The size of its level 1 data cache."""
    l2: int | None = None
    """The size of its level 2 cache."""
    l3: int | None = None
    """The size of its level 3 cache."""
    features: frozenset[str] = frozenset()
    """Its instruction set extensions, such as "avx2" or "neon"."""
    l2_cores: int = 1
    """How many cores share its level 2 cache."""


def _restore_cpu(cpu: Cpu, state: list[Any]) -> None:
    """A pickle holds the fields in order, and an older one lacks the last of them."""
    for number, each in enumerate(fields(cpu)):
        object.__setattr__(cpu, each.name, state[number] if number < len(state) else each.default)


# Set from outside, since early Python 3.11 replaces one that a slotted dataclass defines.
Cpu.__setstate__ = _restore_cpu  # type: ignore[attr-defined]


def l2_share(cpu: Cpu) -> int:
    """The bytes of L2 that a core can count on while those that share it are busy too."""
    return cpu.l2 // cpu.l2_cores if cpu.l2 else ASSUMED_L2
