"""`install`: what it changes on a loop, and how that is undone.

It overrides the loop's `run_in_executor`, and does not set a default executor. uvloop would not say
which one to put back, and a second future for each call would cost more than the call.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import inspect
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import Context
from typing import Any, Self

from .._checks import brief
from .._default import default_runtime
from .._exports import export, loading
from .._loop.abandoned import ASYNCIOS_THREADS
from .._patches import Patches
from .._session.session import Session
from .._work.executor import RuntimeExecutor
from ..runtime import Runtime
from . import anyio_pool
from .calls import Calls, ExecutorCalls

_POLL_SECONDS = 0.005

_anyio_patches = Patches()
# By the loop's id. The loop keeps its own alive, through the methods that are overridden.
_hooks: weakref.WeakValueDictionary[int, _Hooks] = weakref.WeakValueDictionary()


@export
class Installation:
    """What `install` returns. Close it, or use it as a ``with`` block."""

    def _open(self, hooks: _Hooks, runtime: Runtime | None) -> Self:
        self._hooks, self._runtime = hooks, runtime
        return self

    def close(self) -> None:
        """Send later calls where they went before. Those under way go on. It may be repeated."""
        self._hooks.remove(self)

    def __enter__(self) -> Self:
        """It is in force already. Leaving the block closes it."""
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        """The same as ``with``."""
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()


@export
def install(runtime: Runtime | None = None) -> Installation:
    """Run the running loop's offloaded calls on ``runtime``, or else on the default runtime.

    That is ``asyncio.to_thread``, ``run_in_executor(None, ...)`` and anyio's
    ``to_thread.run_sync``, and so FastAPI's ``def`` handlers. Each runs in its caller's mode, keeps
    its own rules for cancellation and limits, and gets a thread if its own pool would have one.
    """
    if runtime is not None and not isinstance(runtime, Runtime):
        raise TypeError(f"{brief(runtime)} is not a Runtime. Pass aiocpu.Runtime(...), or nothing.")
    if (loop := asyncio._get_running_loop()) is None:
        raise RuntimeError(
            "install() changes the running asyncio loop, and there is none. Call it in a "
            "coroutine: your main one, or an app's lifespan."
        )
    session = (runtime or default_runtime())._session
    session.wake()
    if not session.outbox().scheduler.may_add_threads:
        raise ValueError(
            "install() gives a call a thread whenever asyncio or anyio would, which "
            "spill_after=math.inf forbids. Install a runtime without that setting."
        )
    with loading:  # since `replace_pool` imports. It also keeps other loops' threads out.
        if not _anyio_patches:
            anyio_pool.replace_pool(_anyio_patches, _submit_for_anyio, _would_accept)
        hooks = _hooks[id(loop)] = _hooks.get(id(loop)) or _Hooks(loop)
        installation = Installation()._open(hooks, runtime)
        hooks.installations += (installation,)
    return installation


def _submit_for_anyio(
    fn: Callable[..., Any], args: tuple[Any, ...], context: Context
) -> asyncio.Future[Any] | None:
    hooks = _hooks.get(id(asyncio.get_running_loop()))
    if hooks is None or (session := hooks.session()) is None:
        return None
    return hooks.anyio_calls.submit(session, fn, args, context)


def _would_accept() -> bool:
    hooks = _hooks.get(id(asyncio.get_running_loop()))
    if hooks is None or (session := hooks.session()) is None:
        return False
    scheduler = session.modes.scheduler
    return session.needs_start or (scheduler is not None and scheduler.refusal is None)


class _Hooks:
    """One loop's. The newest of its installations is in force."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.installations: tuple[Installation, ...] = ()
        self._loop, self._patches = loop, Patches()
        own = _default_executor_of(loop)
        self._executor_calls = ExecutorCalls(ASYNCIOS_THREADS if own is None else own._max_workers)
        # Its limiters have had their say by the time that a call comes here.
        self.anyio_calls = Calls(sys.maxsize, are_daemonic=anyio_pool.has_daemon_threads())
        self._keeps_executor = own is not None and _is_relied_on(own)
        self._own_run = loop.run_in_executor
        self._own_set, self._own_shutdown = (
            loop.set_default_executor,
            loop.shutdown_default_executor,
        )
        self._patches.replace(loop, "run_in_executor", self._run_in_executor)
        self._patches.replace(loop, "set_default_executor", self._set_default_executor)
        self._patches.replace(loop, "shutdown_default_executor", self._shutdown_default_executor)

    def session(self) -> Session | None:
        if not (installations := self.installations):
            return None
        return (installations[-1]._runtime or default_runtime())._session

    def _run_in_executor(
        self, executor: Executor | None, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        # The loop's own method also has the errors for a closed loop, and for a coroutine.
        if (
            executor is None
            and asyncio._get_running_loop() is self._loop
            and not (self._keeps_executor or _is_async(func))
            and (session := self.session()) is not None
            and (future := self._executor_calls.submit(session, func, args)) is not None
        ):
            return future
        return self._own_run(executor, func, *args)

    def _set_default_executor(self, executor: Any) -> None:
        """The program's later choice outranks ours."""
        self._own_set(executor)
        self._keeps_executor = True

    async def _shutdown_default_executor(self, *args: Any, **kwargs: Any) -> None:
        self.remove(*self.installations)
        await self._own_shutdown(*args, **kwargs)

    def remove(self, *leaving: Installation) -> None:
        with loading:
            former = self.installations
            self.installations = tuple(each for each in former if each not in leaving)
            if self.installations or not former:
                return
            self._patches.undo()
            _hooks.pop(id(self._loop), None)
            if not _hooks:
                _anyio_patches.undo()
        if calls := list(self._executor_calls.unfinished):
            # ``asyncio.run`` waits for the default executor's calls, so one of them waits for ours.
            with contextlib.suppress(RuntimeError):  # It is too late for that.
                self._own_run(None, _wait_for, calls)


def _wait_for(calls: list[Any]) -> None:
    """The loop may have stopped, and would then tell us nothing."""
    for call in calls:
        while not call.finished:
            time.sleep(_POLL_SECONDS)


def _is_async(fn: object) -> bool:
    return not callable(fn) or inspect.iscoroutinefunction(fn)


def _default_executor_of(loop: asyncio.AbstractEventLoop) -> ThreadPoolExecutor | None:
    """uvloop keeps it where only the garbage collector can see it."""
    held = (getattr(loop, "_default_executor", None), *gc.get_referents(loop))
    executors = (each for each in held if isinstance(each, ThreadPoolExecutor))
    return next((each for each in executors if not isinstance(each, RuntimeExecutor)), None)


def _is_relied_on(executor: ThreadPoolExecutor) -> bool:
    """Whether the program has made it to keep calls apart, or to prepare their threads."""
    if type(executor) is not ThreadPoolExecutor:
        return True
    usual = ThreadPoolExecutor()  # It starts no thread.
    # From Python 3.14 the initializer is inside what makes each worker's context.
    make_context = getattr(executor, "_create_worker_context", None)
    initializer = make_context().initializer if make_context else vars(executor).get("_initializer")
    return executor._max_workers < usual._max_workers or initializer is not None
