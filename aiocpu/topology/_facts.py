"""What a reader returns.

`Topology`'s class methods call the readers, so no reader may import it. They return its
constructor's arguments instead.
"""

from typing import Literal, NotRequired, TypedDict

from ._cpu import Cpu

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
