"""Take the place of anyio's thread pool, for which it has no public way.

Only the hand-over to a thread is replaced. Limiters, shields and checkpoints stay anyio's own code,
so each version keeps its own rules for them. The change is for the whole process, and passes on
the calls of loops that have no installation.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import math
from collections.abc import Callable
from contextvars import Context
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .._patches import Patches

if TYPE_CHECKING:  # so that PyInstaller bundles it
    import anyio._backends._asyncio  # noqa: F401

# Runs a function in a context. None means that anyio must do that itself.
Submit = Callable[[Callable[..., Any], tuple[Any, ...], Context], "asyncio.Future[Any] | None"]

_BACKEND = "anyio._backends._asyncio"
_SIGNATURES = {
    "AsyncIOBackend.run_sync_in_worker_thread": ["func", "args", "abandon_on_cancel", "limiter"],
    "claim_worker_thread": ["backend_class", "token"],
}
_POOL_SIGNATURE = {"WorkerThreadPool.submit": ["self", "context", "func", "args", "cancel_scope"]}
_OLDER_POOL = ("_threadpool_idle_workers", "_threadpool_workers")


def has_daemon_threads() -> bool:
    """They came with the newer pool."""
    return not all(hasattr(importlib.import_module(_BACKEND), name) for name in _OLDER_POOL)


def replace_pool(patches: Patches, submit: Submit, would_accept: Callable[[], bool]) -> None:
    """Both functions concern the running loop."""
    backend: Any = importlib.import_module(_BACKEND)
    is_older = not has_daemon_threads()
    for name, expected in (_SIGNATURES if is_older else _SIGNATURES | _POOL_SIGNATURE).items():
        if _parameters_of(backend, name) != expected:
            raise _unknown(name)
    if not hasattr(backend, "threadlocals"):
        raise _unknown("threadlocals")
    if is_older:
        _replace_idle_workers(backend, patches, submit, would_accept)
    else:
        _replace_submit(backend, patches, submit)


def _parameters_of(backend: Any, name: str) -> list[str] | None:
    try:
        return list(
            inspect.signature(functools.reduce(getattr, name.split("."), backend)).parameters
        )
    except (AttributeError, TypeError, ValueError):
        return None


def _unknown(name: str) -> RuntimeError:
    from importlib.metadata import version

    return RuntimeError(
        f"install() cannot take over the threads of anyio {version('anyio')}, "
        f"whose {name} is not as in 4.7 to 4.17. Upgrade aiocpu, or use one of those versions."
    )


def _run_as_anyio_would(
    backend: Any, loop: object, scope: object, fn: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    """`anyio.from_thread` finds the loop and the caller's cancel scope in these thread-locals."""
    with backend.claim_worker_thread(backend.AsyncIOBackend, loop):
        backend.threadlocals.current_cancel_scope = scope
        try:
            return fn(*args)
        finally:
            del backend.threadlocals.current_cancel_scope


class _Named(functools.partial[Any]):
    """Stats, traces and diagnoses name a partial by its `func`, which should be the user's."""

    @property
    def func(self) -> Any:
        return self.args[3]


def _bound(backend: Any, scope: object, fn: Callable[..., Any], args: tuple[Any, ...]) -> _Named:
    return _Named(_run_as_anyio_would, backend, asyncio.get_running_loop(), scope, fn, args)


def _replace_submit(backend: Any, patches: Patches, submit: Submit) -> None:
    own_submit = backend.WorkerThreadPool.submit

    @functools.wraps(own_submit)
    def hand_over(pool: Any, context: Context, func: Any, args: Any, cancel_scope: Any) -> Any:
        future = submit(_bound(backend, cancel_scope, func, args), (), context)
        return own_submit(pool, context, func, args, cancel_scope) if future is None else future

    patches.replace(backend.WorkerThreadPool, "submit", hand_over)


def _replace_idle_workers(
    backend: Any, patches: Patches, submit: Submit, would_accept: Callable[[], bool]
) -> None:
    """Older versions pop an idle worker from a loop's deque, and put the call in its queue.

    So they are shown two idle workers that are ours: one to pop, and one that is too fresh to end.
    """

    def put_nowait(item: tuple[Any, ...]) -> None:
        context, fn, args, theirs, scope = item
        ours = submit(bound := _bound(backend, scope, fn, args), (), context)
        if ours is None:  # The runtime has only just closed, and it is too late to tell anyio.
            ours = asyncio.get_running_loop().run_in_executor(None, context.run, bound)
        ours.add_done_callback(functools.partial(_pass_on, theirs))
        theirs.add_done_callback(lambda _: ours.cancel())

    worker = SimpleNamespace(idle_since=math.inf, queue=SimpleNamespace(put_nowait=put_nowait))

    def replace(name: str) -> None:
        own = getattr(backend, name)
        stand_in = SimpleNamespace(
            get=lambda *default: [worker, worker] if would_accept() else own.get(*default),
            set=own.set,
        )
        patches.replace(backend, name, stand_in)

    for name in _OLDER_POOL:
        replace(name)


def _pass_on(theirs: asyncio.Future[Any], ours: asyncio.Future[Any]) -> None:
    error = None if ours.cancelled() else ours.exception()
    if not theirs.done():
        theirs.set_result(ours.result()) if error is None else theirs.set_exception(error)
