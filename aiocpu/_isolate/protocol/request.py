"""What a worker asks of its companion. The function and the items follow it, as parcels."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from ..._system.quality import Quality
from ...topology import Cpu


class Style(enum.IntEnum):
    """How the function is called."""

    ITEM = enum.auto()  # fn(item), for each
    ARGUMENTS = enum.auto()  # fn(*item), for each
    BATCH = enum.auto()  # fn(items) gives the results, and the errors of some by position


class Placement(NamedTuple):
    """Where and how the worker runs, for its companion to do likewise."""

    cpu: Cpu
    cpus: tuple[int, ...]
    needs_sizing: bool
    is_pinned: bool
    unpinned: frozenset[int]
    mask: frozenset[int] | None  # None if the parent has set it
    quality: Quality


class Request(NamedTuple):
    """It travels as a plain tuple."""

    token: int  # to keep the function by; 0 if it is for this request alone
    has_function: bool
    style: int
    is_timed: bool
    slot_index: int
    slot_count: int
    forgotten: list[int]
    placement: Placement | None  # None if it is unchanged
    changes: dict[str, Any]
    is_broadcast: bool
    watches_items: bool  # for changes; `aftermath` says why
    watches_function: bool
    keeps_state: bool  # whether a change of the function matters even if it has results
    items_left: int | None  # before the companion is replaced; it begins no more than those
    globals_last: bool  # in an actor's companion
