"""Tell what a suspended coroutine is doing from the frames that it waits in."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType


def _frames(coroutine: object) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)


def is_unstarted(coroutine: object) -> bool:
    return inspect.iscoroutine(coroutine) and (
        inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED
    )


def runs_an_app(coroutine: object) -> bool:
    return any(
        {"scope", "receive", "send"} <= set(frame.f_code.co_varnames + frame.f_code.co_cellvars)
        for frame in _frames(coroutine)
    )


def may_be_cleaning_up(coroutine: object) -> bool:
    """Whether it waits in a ``finally`` block, or at either end of an ``async with``."""
    frames = list(_frames(coroutine))
    return any(
        _waits_in_repeated_code(frame)
        for frame, callee in zip(frames, [*frames[1:], None], strict=False)
        # The end of a task group is where its work gets done.
        if callee is None or not callee.f_code.co_qualname.endswith("TaskGroup.__aexit__")
    )


def _waits_in_repeated_code(frame: FrameType) -> bool:
    """The compiler emits clean-up code once for each way out of its block."""
    code = frame.f_code
    instructions = list(zip(code.co_code[::2], code.co_positions(), strict=False))
    return instructions.count(instructions[frame.f_lasti // 2]) > 1
