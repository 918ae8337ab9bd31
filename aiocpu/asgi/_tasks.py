"""Small tools for coroutines and tasks."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")


@types.coroutine
def stepped(awaitable: Awaitable[T], run_step: Callable[..., Any]) -> Generator[Any, Any, T]:
    """Await in this task, making each resumption through ``run_step(resume, argument)``."""
    steps = _awaited(awaitable)
    resume: Callable[[Any], Any] = steps.send
    argument: Any = None
    try:
        while True:
            try:
                waiter = run_step(resume, argument)
            except StopIteration as end:
                result: T = end.value
                return result
            try:
                resume, argument = steps.send, (yield waiter)
            except BaseException as error:
                resume, argument = steps.throw, error
    finally:
        argument = None  # An error's traceback holds this frame.


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


async def stop(helper: asyncio.Task[None]) -> None:
    helper.cancel()
    await asyncio.wait([helper])
