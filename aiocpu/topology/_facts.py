"""What a reader returns.

`Topology`'s class methods call the readers, so no reader may import it. They return its
constructor's arguments instead.
"""

from collections.abc import Iterable
from typing import Literal, NotRequired, TypedDict

from ._cpu import Cpu
from ._device import Device

Placement = Literal["pins", "qos", "none"]


class MachineFacts(TypedDict):
    """`Topology` documents each, and has the default for those that a system does not tell."""

    cpus: dict[int, Cpu]
    allowed: tuple[int, ...]
    tiers: tuple[tuple[int, ...], ...]
    little: tuple[int, ...]
    quota: NotRequired[float | None]
    memory: int | None
    soc: str | None
    evidence: str
    isolated: NotRequired[tuple[int, ...]]
    placement: NotRequired[Placement]
    cache_groups: NotRequired[tuple[tuple[int, ...], ...]]
    devices: NotRequired[tuple[Device, ...]]


def partition(groups: Iterable[Iterable[int]], cpus: Iterable[int]) -> tuple[tuple[int, ...], ...]:
    """Of these CPUs, by their lowest. Where groups overlap, the first one's view stands."""
    free, parts = set(cpus), []
    for group in groups:
        if part := tuple(sorted(free.intersection(group))):
            free.difference_update(part)
            parts.append(part)
    return tuple(sorted(parts))
