"""The runtime that needs no set-up, and the two ways to use it without naming it."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from ._checks import brief, is_generator, name_of, require_sync
from ._session.options import JobOptions, check_options
from ._work.drop_in import call_in_thread
from .runtime import Runtime

P = ParamSpec("P")
R = TypeVar("R")

_KEY = "runtime"
_default: dict[str, Runtime] = {}  # `setdefault` settles a race, with no lock for a fork to strand.


def default_runtime() -> Runtime:
    """The runtime behind `to_thread` and `offload`. It needs no loop, and starts at first use.

    Unless one has been set, it is ``Runtime(spill_after=0)``. It starts again if it is used after
    being closed, or in a forked child, and it ends at exit.
    """
    runtime = _default.get(_KEY)
    if runtime is None:
        runtime = Runtime(spill_after=0)
        runtime._session.start_on_demand(True)
        runtime = _default.setdefault(_KEY, runtime)
    return runtime


def set_default_runtime(runtime: Runtime | None, /) -> None:
    """Make ``runtime`` the default one, started or not. None goes back to the built-in settings.

    The former one is not closed: its calls go on, and it ends with its last reference.
    """
    if runtime is not None and not isinstance(runtime, Runtime):
        raise TypeError(f"{brief(runtime)} is not a Runtime. Pass aiocpu.Runtime(...), or None.")
    former = _default.get(_KEY)
    if runtime is None:
        _default.clear()
    else:
        runtime._session.start_on_demand(True)
        _default[_KEY] = runtime
    if former is not None and (runtime is None or former._session is not runtime._session):
        former._session.start_on_demand(False)


async def to_thread(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Return ``fn(*args, **kwargs)``, computed on the default runtime in the mode in force.

    As with ``asyncio.to_thread``, a cancelled await ends at once. A call that has not started then
    never runs. One that has goes on, `Worker.cancelled` tells it so, and ``asyncio.run``
    waits for it. When the loop ends, the calls that asyncio would have started run too.
    """
    runtime = _default.get(_KEY) or default_runtime()
    bound: Callable[..., R] = functools.partial(fn, **kwargs) if kwargs and callable(fn) else fn
    return await call_in_thread(runtime._session, bound, args)  # type: ignore[no-any-return]


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Callable[P, Coroutine[Any, Any, R]]: ...


@overload
def offload(
    fn: Callable[P, R], /, **options: Unpack[JobOptions]
) -> Callable[P, Coroutine[Any, Any, R]]: ...
@overload
def offload(**options: Unpack[JobOptions]) -> _Decorator: ...
def offload(fn: Any = None, /, **options: Unpack[JobOptions]) -> Any:
    """Turn a function or method into an async one that runs it on the default runtime.

    Use it bare, or with the options of `Runtime.run`. As there, a cancellation waits for a running
    call unless ``abandon_on_cancel`` is set. The original is the result's ``__wrapped__``.
    """
    check_options("offload", options)
    if fn is None:
        return functools.partial(offload, **options)
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(offload(fn.__func__, **options))
    if isinstance(fn, str):
        raise TypeError(f"offload got {fn!r} in place of a function. Pass it as mode={fn!r}.")
    require_sync(fn)
    if is_generator(fn):
        raise TypeError(
            f"fn={name_of(fn)} is a generator function, whose body would run on the loop. Return a "
            "list, or leave offload out and read it with runtime.stream."
        )

    @functools.wraps(fn)
    async def offloaded(*args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(fn, **kwargs) if kwargs else fn
        return await default_runtime().run(bound, *args, **options)

    return offloaded


def _renew_after_fork() -> None:
    """The child's is another object. One that was taken before the fork leads to the same pool."""
    if _KEY in _default:
        _default[_KEY] = copy.copy(_default[_KEY])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_after_fork)
