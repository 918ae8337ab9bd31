"""The async front: each method checks its arguments, describes a job, and awaits it."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import os
import weakref
from asyncio import CancelledError, Future, get_running_loop
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from ._checks import ASYNC_FLAGS, optional_number, require_sync, whole_number
from ._errors import RuntimeClosed
from ._executor import RuntimeExecutor
from ._inputs import snapshot
from ._kernels import Kernel, WindowLike, refuse_isolate
from ._life import Life
from ._modes import NOT_STARTED, Modes, Options, PowerBlock, check_options
from ._placement.settings import Settings
from ._pool import stats
from ._pool.job import Call
from ._pool.maps import Inputs, MapJob
from ._pool.outbox import Outbox
from ._pool.pool import Pool
from ._pool.routes import Route
from ._pool.runners import Runner, make_runner
from ._pool.trace import tracing
from ._pool.waiting import drop, wait_for, wind_down
from ._schedule import KernelJob
from ._system.masks import confined
from .power import Plan, PowerMode
from .streams import Batcher, Pipeline
from .streams._limits import BatchLimits
from .streams._waiting_room import WaitingRoom
from .topology import Topology
from .window import Window

if TYPE_CHECKING:
    import concurrent.futures

    from numpy.typing import ArrayLike, NDArray

    from ._arrays import Tiling

__all__ = ["Runtime"]

T = TypeVar("T")
R = TypeVar("R")

_blank = object.__new__  # With a direct `__init__`, it takes half as long as calling the class.


class _Keep(enum.Enum):
    KEEP = enum.auto()

    def __repr__(self) -> str:
        return "..."


class Runtime:
    """A pool of pinned workers, one per core, that coroutines can await.

    Constructing starts nothing; use ``async with``, or `start` and `aclose`.

    The methods that run work share these options. ``mode``, ``threads`` and ``priority`` are as in
    `power`, for this call. ``isolate`` runs it in a companion process. With ``abandon_on_cancel``,
    a cancelled await ends at once, while calls that have begun go on and may still write.
    """

    def __init__(
        self,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        *,
        cpus: Iterable[int] | str | None = None,
        smt: bool = False,
        pin: str | None = None,
        reserve: int = 0,
        topology: Topology | None = None,
        native_threads: int | None = 1,
        initializer: Callable[[], object] | None = None,
        rotate_every: int = 10,
        max_pending: int | None = None,
    ) -> None:
        settings = Settings().updated(mode=mode, threads=threads, cpus=cpus, smt=smt, pin=pin)
        settings = replace(settings, reserve=whole_number("reserve", reserve, 0))
        if initializer is not None:
            require_sync(initializer, "initializer")
        make_pool = functools.partial(
            Pool,
            initializer,
            optional_number("native_threads", native_threads),
            optional_number("max_pending", max_pending, 0),
        )
        self._modes = Modes(whole_number("rotate_every", rotate_every))
        self._life = Life(settings, _checked_topology(topology), self._modes, make_pool)
        self._outbox: Outbox | None = None  # of the loop that called last
        weakref.finalize(self, self._life.abandon).atexit = False

    # Life

    async def start(self) -> Self:
        """Probe the machine, then start and pin the workers. Starting again does nothing.

        If it fails or is cancelled, the runtime is closed and no thread is left.
        """
        await self._life.start()
        return self

    async def aclose(self) -> None:
        """Refuse new calls, wait for the accepted ones, and stop the workers.

        If cancelled, it fails the accepted calls with `RuntimeClosed` after their running chunks.
        """
        await self._life.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._life.close(abort=isinstance(error, CancelledError | KeyboardInterrupt))

    async def reconfigure(
        self,
        mode: PowerMode | str | _Keep | None = _Keep.KEEP,
        threads: int | _Keep | None = _Keep.KEEP,
        *,
        cpus: Iterable[int] | str | _Keep | None = _Keep.KEEP,
        smt: bool | _Keep = _Keep.KEEP,
        pin: str | _Keep | None = _Keep.KEEP,
        topology: Topology | None = None,
    ) -> Plan:
        """Change settings while work is in flight, losing none, and return the new default plan.

        Omitted settings are kept; None restores a default. A cancelled change still completes.
        """
        if not isinstance(cpus, str | _Keep) and isinstance(cpus, Iterable):
            cpus = tuple(cpus)
        given = {"mode": mode, "threads": threads, "cpus": cpus, "smt": smt, "pin": pin}
        changes = {name: value for name, value in given.items() if value is not _Keep.KEEP}
        await self._life.reconfigure(changes, _checked_topology(topology))
        return self._default_plan()

    async def refresh(self) -> Plan:
        """Probe again and adapt to hotplug, a new cpuset or quota, lost pins and new BLAS."""
        await self._life.refresh()
        return self._default_plan()

    # Looking at it

    @property
    def topology(self) -> Topology:
        if self._life.topology is None:
            raise RuntimeClosed(NOT_STARTED)
        return self._life.topology

    @property
    def plan(self) -> Plan:
        """The plan in force for the calling task. Reading it never rotates a RAND mode."""
        return self._modes.plan_of(self._modes.in_force())

    def stats(self) -> stats.Stats:
        """A snapshot of each worker and each priority's queue."""
        return stats.snapshot(self._life.running_pool().scheduler)

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Record each chunk that ends in the block, and on leaving write Chrome trace JSON."""
        return tracing(self._life.running_pool().scheduler, path)

    # Power

    def power(
        self,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        *,
        cpus: Iterable[int] | str | None = None,
        priority: str | None = None,
    ) -> PowerBlock:
        """Run this task's calls, and those of the tasks it starts, in ``mode``. Yields the plan.

        Omitted arguments are inherited; ``threads=0`` means all of the mode's cores. HIGH and LOW
        (and their RAND forms) imply the priority of that name.
        """
        block = _blank(PowerBlock)
        PowerBlock.__init__(block, self._modes, check_options(mode, threads, cpus, priority))
        return block

    @contextlib.contextmanager
    def confine(self) -> Iterator[Plan]:
        """Hold the calling thread to the plan's cores, for native code that it runs or starts."""
        plan, pool = self.plan, self._life.running_pool()
        with confined(pool.scheduler.router.layout.unpinned.intersection(plan.cpus)) as failure:
            if failure is not None:
                pool.trouble.note(plan.cpus[0], failure)
            yield plan

    # Calls and maps

    async def run(
        self,
        fn: Callable[..., R],
        /,
        *args: Any,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        priority: str | None = None,
        isolate: bool = False,
        abandon_on_cancel: bool = False,
    ) -> R:
        """Return ``fn(*args)``, computed on a worker.

        If cancelled before it starts, ``fn`` never runs. A running call cannot be interrupted, so
        the cancellation waits for it; `Worker.cancelled` and `Worker.on_cancel` let it end early.
        """
        if type(fn) is not FunctionType or fn.__code__.co_flags & ASYNC_FLAGS:
            require_sync(fn)
        route = self._modes.in_force()
        if mode is not None or threads is not None or priority is not None or route.rotates:
            route = self._modes.for_job(mode, threads, priority)
        waiter: Future[None] = Future()
        outbox = self._outbox
        if outbox is None or outbox.loop is not waiter.get_loop():
            outbox = self._find_outbox()
        call = _blank(_isolated_call() if isolate else Call)
        Call.__init__(call, fn, args, route, outbox, waiter)
        route.scheduler.submit_call(call)
        # This is `waiting.wait_for`, unrolled to save the hot path a coroutine.
        try:
            await waiter
        except CancelledError:
            await wind_down(call, abandon_on_cancel)
            raise
        except GeneratorExit:
            drop(call)
            raise
        result: R = call.result
        call.forget()
        if call.error is not None:
            raise call.take_error()
        return result

    @overload
    async def parallel_map(
        self,
        fn: Callable[..., R],
        /,
        *iterables: Iterable[Any],
        chunk_size: int | None = None,
        return_exceptions: Literal[False] = False,
        progress: Callable[[int], object] | None = None,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        priority: str | None = None,
        isolate: bool = False,
        abandon_on_cancel: bool = False,
    ) -> list[R]: ...

    @overload
    async def parallel_map(
        self,
        fn: Callable[..., R],
        /,
        *iterables: Iterable[Any],
        chunk_size: int | None = None,
        return_exceptions: bool,
        progress: Callable[[int], object] | None = None,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        priority: str | None = None,
        isolate: bool = False,
        abandon_on_cancel: bool = False,
    ) -> list[R | Exception]: ...

    async def parallel_map(
        self,
        fn: Callable[..., Any],
        /,
        *iterables: Iterable[Any],
        chunk_size: int | None = None,
        return_exceptions: bool = False,
        progress: Callable[[int], object] | None = None,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        priority: str | None = None,
        isolate: bool = False,
        abandon_on_cancel: bool = False,
    ) -> list[Any]:
        """Return ``list(map(fn, *iterables))``, computed on the workers.

        Chunks size themselves unless ``chunk_size`` is given. ``progress(n)`` is called on the loop
        with the number of items newly done. The first error, like a cancellation, starts no further
        item and waits for the running ones; ``return_exceptions`` puts errors in the list instead.
        """
        require_sync(fn)
        if progress is not None:
            require_sync(progress, "progress")
        chunk_size = optional_number("chunk_size", chunk_size)
        route, outbox = self._locate(mode, threads, priority)
        runner = make_runner(fn, isolate=isolate, star=len(iterables) > 1)
        job = MapJob(
            fn,
            snapshot(iterables),
            route,
            outbox,
            runner,
            chunk_size=chunk_size,
            capture=return_exceptions,
            listener=None if progress is None else _progress_listener(progress),
        )
        return await job.run(abandon_on_cancel)

    async def broadcast(
        self,
        fn: Callable[..., R],
        /,
        *args: Any,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        priority: str | None = None,
        isolate: bool = False,
        abandon_on_cancel: bool = False,
    ) -> list[R]:
        """Call ``fn(*args)`` once on each worker of the plan, and return the results in its order.

        The calls need not overlap in time. Errors and cancellation are as for `parallel_map`.
        """
        require_sync(fn)
        route, outbox = self._locate(mode, threads, priority)
        runner = make_runner(fn, isolate=isolate, star=True)
        job = MapJob(
            fn,
            Inputs(route.plan.threads, lambda span: [args] * len(span)),
            route,
            outbox,
            runner,
            static=True,
            describe=lambda index: f"CPU {route.plan.cpus[index]}",
        )
        return await job.run(abandon_on_cancel)

    # Kernels

    async def parallel_for(
        self,
        kernel: Callable[[Window], R],
        window: WindowLike,
        *,
        axis: int = 0,
        strategy: str = "dynamic",
        chunk_size: int | None = None,
        tile: int | Sequence[int] | None = None,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        priority: str | None = None,
        isolate: bool = False,
        abandon_on_cancel: bool = False,
    ) -> list[R]:
        """Call ``kernel`` on each piece of ``window``, and return the results in window order.

        The pieces are N-D tiles, or ``chunk_size`` steps along ``axis``, or else four equal parts
        per thread. ``strategy="static"`` makes that one part, and gives piece i to the plan's core
        i. Errors and cancellation are as for `parallel_map`.
        """
        refuse_isolate(isolate, "parallel_for")
        checked = Kernel(kernel, window, axis, strategy, chunk_size, tile)
        job, _ = checked.job(*self._locate(mode, threads, priority))
        return await job.run(abandon_on_cancel)

    def schedule(
        self,
        kernel: Callable[[Window], R],
        window: WindowLike,
        *,
        axis: int = 0,
        strategy: str = "dynamic",
        chunk_size: int | None = None,
        tile: int | Sequence[int] | None = None,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        priority: str | None = None,
        isolate: bool = False,
        abandon_on_cancel: bool = False,
    ) -> KernelJob[R]:
        """`parallel_for` as an ``async with`` block, in which each chunk can be awaited.

        Leaving the block cancels the chunks that have not started, and waits for the running ones.
        """
        refuse_isolate(isolate, "schedule")
        check_options(mode, threads, None, priority)
        checked = Kernel(kernel, window, axis, strategy, chunk_size, tile)
        return KernelJob(checked, lambda: self._locate(mode, threads, priority), abandon_on_cancel)

    async def map_array(
        self,
        fn: Callable[..., NDArray[Any]],
        /,
        *arrays: ArrayLike,
        axis: int = 0,
        out: NDArray[Any] | None = None,
        chunk_size: int | None = None,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        priority: str | None = None,
        isolate: bool = False,
        abandon_on_cancel: bool = False,
    ) -> NDArray[Any]:
        """Return the concatenation along ``axis`` of ``fn`` over cache-sized slices of ``arrays``.

        ``fn`` must keep each slice's length. ``out`` may be exactly one of the inputs. After an
        error or a cancellation, some slices of ``out`` are written and nothing more will be.
        """
        refuse_isolate(isolate, "map_array")
        require_sync(fn)
        tiling = _tiling()(fn, arrays, axis, out, chunk_size)
        route, outbox = self._locate(mode, threads, priority)
        tiling.cut((place.cpu for place in route.places.values()), route.plan.threads)
        if tiling.count == 1:
            call = Call(tiling, (0,), route, outbox, outbox.loop.create_future())
            route.scheduler.submit_call(call)
            await wait_for(call, abandon_on_cancel)
            call.forget()
        else:
            turns = Inputs(tiling.count, list)
            job = MapJob(tiling, turns, route, outbox, Runner(), describe=lambda turn: None)
            await job.run(abandon_on_cancel)
        assert tiling.out is not None
        return tiling.out

    # Streams and executors

    def pipeline(self, source: Iterable[T] | AsyncIterable[T], buffer: int = 64) -> Pipeline[T]:
        """Begin a chain of stages over ``source``. ``buffer`` bounds the items each stage holds."""
        return Pipeline._over(source, whole_number("buffer", buffer), self._locate, self._modes)

    def batcher(
        self,
        fn: Callable[[list[T]], Iterable[R]],
        max_size: int = 32,
        max_wait: float = 0.002,
        *,
        max_cost: float | None = None,
        cost: Callable[[list[T]], float] | None = None,
        sort_key: Callable[[T], Any] | None = None,
        max_pending: int | None = None,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        priority: str | None = None,
        abandon_on_cancel: bool = False,
    ) -> Batcher[T, R]:
        """Gather single items from many callers into lists for ``fn``. See `Batcher`."""
        options = check_options(mode, threads, None, priority)
        waiting = WaitingRoom(BatchLimits("max_size", max_size, max_wait, max_cost, cost), sort_key)

        def locate() -> tuple[Pool, Modes, Options]:
            return self._life.running_pool(), self._modes, options

        return Batcher(fn, waiting, max_pending, abandon_on_cancel, locate)

    def executor(self, mode: PowerMode | str | None = None) -> concurrent.futures.Executor:
        """An executor whose calls run in ``mode``, or else in the mode in force at each submit."""
        check_options(mode, None, None, None)

        def find_route() -> Route:
            self._life.running_pool().refuse_own_worker()
            return self._modes.for_job(mode, None, None)

        return RuntimeExecutor(find_route)

    def _locate(
        self, mode: PowerMode | str | None, threads: int | None, priority: str | None
    ) -> tuple[Route, Outbox]:
        """Where a job may run, and how it gets back to the caller's loop."""
        return self._modes.for_job(mode, threads, priority), self._find_outbox()

    def _find_outbox(self) -> Outbox:
        outbox = self._outbox = self._life.running_pool().outbox_for(get_running_loop())
        return outbox

    def _default_plan(self) -> Plan:
        return self._modes.plan_of(self._life.running_pool().scheduler.router.default)


def _checked_topology(topology: Topology | None) -> Topology | None:
    if topology is not None and not isinstance(topology, Topology):
        raise TypeError(
            f"topology={topology!r:.60} is not a Topology. Pass the result of `await probe()`, "
            "Topology.read(), Topology.synthetic() or Topology.from_dict()."
        )
    return topology


def _progress_listener(progress: Callable[[int], object]) -> Callable[[list[range]], object]:
    context = contextvars.copy_context()
    return lambda news: news and context.run(progress, sum(map(len, news)))


# These import cloudpickle and NumPy, which most programs never need.
@functools.cache
def _isolated_call() -> type[Call]:
    from ._pool.isolated import IsolatedCall, require_support

    require_support()
    return IsolatedCall


@functools.cache
def _tiling() -> type[Tiling]:
    from ._arrays import Tiling

    return Tiling
