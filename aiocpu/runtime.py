"""The async front: each method checks its arguments, describes a job, and awaits it."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import weakref
from asyncio import CancelledError, Future, _get_running_loop, get_running_loop
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from sys import get_asyncgen_hooks
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, TypeVarTuple, Unpack, overload

from . import _features as features
from ._checks import (
    ASYNC_FLAGS,
    brief,
    flag,
    optional_number,
    optional_seconds,
    require_sync,
    whole_number,
)
from ._cpulist import cpu_ids
from ._errors import RuntimeClosed
from ._isolate.terms import Isolation
from ._loop.scopes import in_cancelled_scope, raise_if_cancelled
from ._loop.waiting import cancel_and_wait
from ._placement.settings import NativeThreads, Settings, check_native_threads
from ._sched import MAX_STREAMS, Call, Runner
from ._session.modes import NOT_STARTED, Modes
from ._session.options import (
    ArrayOptions,
    CompletionOptions,
    JobOptions,
    MapOptions,
    Priority,
    SplitOptions,
    StreamOptions,
    check_options,
    check_power,
    check_split_options,
)
from ._session.session import Session
from ._session.totals import Counts, counts_in
from ._system.masks import confined
from ._workers import exiting  # noqa: F401 - It registers the exit hooks, which cannot wait.
from ._workers.functions.runners import CALL_HERE
from ._workers.observing.observers import Observer
from ._workers.pool import Pool
from .power import Plan, PowerMode
from .topology import Topology
from .window import Window

if TYPE_CHECKING:
    import concurrent.futures

    from numpy.typing import ArrayLike, NDArray

    from ._work.arrays.lazy import Writable

__all__ = ["Runtime"]

T = TypeVar("T")
T2 = TypeVar("T2")
T3 = TypeVar("T3")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")
Stored = TypeVar("Stored", bound="Writable")
Arrays = TypeVar("Arrays", bound="tuple[NDArray[Any], ...]")


class _Keep(enum.Enum):
    KEEP = enum.auto()

    def __repr__(self) -> str:
        return "..."


class Runtime:
    """A pool of pinned workers, one per core, that coroutines can await.

    Constructing starts nothing; use ``async with``, ``with``, or `start` and `aclose`.

    ``max_pending``, ``max_queue_wait`` and ``max_streams`` refuse work with `Overloaded`. With
    ``spill_after``, work that has waited that many seconds behind running calls gets a thread of
    its own. Without it, only work that seems deadlocked does, and with ``math.inf`` none.
    ``diagnose`` logs the functions that hold the GIL or seem stuck. With ``watch``,
    a busy runtime notices when it needs a `refresh`, and does that itself. A companion process is
    replaced once it has run ``max_companion_items`` items.

    The methods that run work share these options. ``mode``, ``threads``, ``priority`` and
    ``native_threads`` are as in `power`, for this call; kernels and `broadcast` lack the last, as
    each piece has one core. With ``abandon_on_cancel``, a cancelled await ends at once, while calls
    that have begun go on and may still write. ``isolate`` runs it in a companion process. That is
    killed if an item outlasts ``timeout`` seconds or, with ``kill_on_cancel``, is cancelled.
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
        native_threads: NativeThreads | None = "auto",
        initializer: Callable[[], object] | None = None,
        rotate_every: int = 10,
        max_pending: int | None = None,
        spill_after: float | None = None,
        max_queue_wait: float | None = None,
        diagnose: bool = False,
        max_streams: int = MAX_STREAMS,
        watch: bool = True,
        max_companion_items: int | None = None,
    ) -> None:
        settings = Settings().updated(mode=mode, threads=threads, cpus=cpus, smt=smt, pin=pin)
        settings = settings._replace(
            reserve=whole_number("reserve", reserve, 0),
            native_threads=check_native_threads(native_threads),
            max_queue_wait=optional_seconds("max_queue_wait", max_queue_wait),
        )
        if initializer is not None:
            require_sync(initializer, "initializer")
        self._observers: list[Observer] = []
        make_pool = functools.partial(
            Pool,
            initializer,
            optional_number("max_pending", max_pending, 0),
            optional_seconds("spill_after", spill_after),
            self._observers,
            diagnose=flag("diagnose", diagnose),
            max_streams=whole_number("max_streams", max_streams, 0),
            max_companion_items=optional_number("max_companion_items", max_companion_items),
        )
        self._modes = Modes(whole_number("rotate_every", rotate_every))
        self._entered_mode = self._modes.entered.get
        self._session = Session(
            settings,
            _checked_topology(topology),
            self._modes,
            make_pool,
            watches=flag("watch", watch),
        )
        self._entered_on: Callable[[], object] = lambda: None  # a weak reference to a loop

    # Life

    async def start(self) -> Self:
        """Probe the machine, then start and pin the workers. If they run already, do nothing.

        A closed runtime starts afresh. If starting fails or is cancelled, the runtime is closed and
        no thread is left.
        """
        features.load_all()
        await self._session.start()
        return self

    async def aclose(self) -> None:
        """Refuse new calls, wait for the accepted ones, and stop the workers.

        If cancelled, it fails the accepted calls with `RuntimeClosed` after their running chunks.
        Streams that have not ended after two seconds fail the same way.
        """
        await self._session.close()

    async def __aenter__(self) -> Self:
        """Start the runtime, as `start` does. Leaving the last open block closes it."""
        features.load_all()
        await self._session.enter()
        self._entered_on = weakref.ref(get_running_loop())
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        loop = _get_running_loop()
        if not self._session.leave():
            return
        if kind is GeneratorExit and (loop is None or loop is not self._entered_on()):
            self._session.close_unattended()  # The block is being collected, with its dead loop.
        else:
            abort = isinstance(error, CancelledError | KeyboardInterrupt)
            await self._session.close(abort=abort, unless_entered=True)

    def __enter__(self) -> Self:
        """Start the runtime, blocking meanwhile. Leaving the last open block closes it."""
        features.load_all()
        self._session.enter_blocking()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._session.leave():
            abort = isinstance(error, CancelledError | KeyboardInterrupt)
            self._session.close_blocking(abort=abort, unless_entered=True)

    @property
    def blocking(self) -> features.Blocking:
        """`run`, `parallel_map`, `parallel_for`, `map_array`, `run_steps`, `iterate`: no await."""
        return features.Blocking(self._session)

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
            cpus = cpu_ids("cpus", cpus)
        given = {"mode": mode, "threads": threads, "cpus": cpus, "smt": smt, "pin": pin}
        changes = {name: value for name, value in given.items() if value is not _Keep.KEEP}
        await self._session.reconfigure(changes, _checked_topology(topology))
        return self._default_plan()

    async def refresh(self) -> Plan:
        """Probe again now, and adapt to hotplug, a new cpuset or quota, lost pins and new BLAS.

        It returns the new default plan. If the probe fails, it raises and nothing changes.
        """
        await self._session.refresh()
        return self._default_plan()

    # Looking at it

    @property
    def topology(self) -> Topology:
        """The machine that the runtime plans for: as last probed, or as it was given."""
        self._start_if_never_started()
        if self._session.topology is None:
            raise RuntimeClosed(NOT_STARTED)
        return self._session.topology

    @property
    def plan(self) -> Plan:
        """The plan in force for the calling task. Reading it never rotates a RAND mode."""
        self._start_if_never_started()
        return self._modes.plan_of(self._modes.in_force())

    def stats(self) -> features.stats.Stats:
        """A snapshot of each worker, each priority's queue, and each open batcher and actor."""
        self._start_if_never_started()
        batchers = [read() for read in self._session.batchers.copy().values()]
        return features.stats.snapshot(self._session.pool(), list(filter(None, batchers)))

    def _counts_so_far(self) -> Counts:
        """Since it was made. What is just ending may be missing, but is never counted twice."""
        counts = self._session.totals.counts.copy()
        with contextlib.suppress(RuntimeClosed):  # It has not started.
            counts.update(counts_in(self.stats()))
        return counts

    def observe(
        self, callback: Callable[[features.ChunkStats], object]
    ) -> contextlib.AbstractContextManager[None]:
        """In the block, call ``callback`` on the worker after each chunk. It must be quick.

        The block may begin before the runtime starts, and outlast restarts.
        """
        require_sync(callback, "callback")
        return features.observing(self._observers, callback)

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Record each chunk that ends in the block, and on leaving write Chrome trace JSON."""
        self._session.wake()
        return features.tracing(self._observers, self._session.pool().main_thread_names, path)

    def _start_if_never_started(self) -> None:
        """Looking at the default runtime is a use of it, but does not undo a close."""
        if self._modes.scheduler is None:
            self._session.wake()

    # Power

    def power(
        self,
        mode: PowerMode | str | None = None,
        threads: int | None = None,
        *,
        cpus: Iterable[int] | str | None = None,
        priority: Priority | None = None,
        native_threads: NativeThreads | None = None,
        max_queue_wait: float | None = None,
    ) -> features.PowerBlock:
        """Run this task's calls, and those of the tasks it starts, in ``mode``. Yields the plan.

        Omitted arguments are inherited; ``threads=0`` means all of the mode's cores. HIGH and LOW
        (and their RAND forms) imply the priority of that name. ``native_threads`` gives each call
        that many cores, which it waits for, or with "auto" those that are idle as it starts. A job
        that has not started within ``max_queue_wait`` seconds raises `Overloaded`, and never runs.
        """
        power = check_power(mode, threads, cpus, priority, native_threads, max_queue_wait)
        return features.PowerBlock(self._session, power)

    @contextlib.contextmanager
    def confine(self) -> Iterator[Plan]:
        """Hold the calling thread to the plan's cores, for native code that it runs or starts."""
        self._session.wake()
        plan, pool = self.plan, self._session.pool()
        with confined(pool.scheduler.router.layout.unpinned.intersection(plan.cpus)) as failure:
            if failure is not None:
                pool.trouble.note(plan.cpus[0], failure)
            yield plan

    # Calls and maps

    async def run(self, fn: Callable[[*Ts], R], /, *args: *Ts, **options: Unpack[JobOptions]) -> R:
        """Return ``fn(*args)``, computed on a worker.

        If cancelled before it starts, ``fn`` never runs. A running call cannot be interrupted, so
        the cancellation waits for it; `Worker.cancelled` and `Worker.on_cancel` let it end early.
        An isolated one can be killed instead, with ``kill_on_cancel``.
        """
        if type(fn) is not FunctionType or fn.__code__.co_flags & ASYNC_FLAGS:
            require_sync(fn)
        # This is `Session.locate` and `submit_and_wait`, unrolled for the common case.
        outbox = self._session.last_outbox()
        if outbox is None or outbox.run_token is not get_asyncgen_hooks()[0]:
            if self._session.needs_start:
                await self._session.start(for_a_call=True)
            outbox = self._session.outbox()
        scheduler = outbox.scheduler
        entry = self._entered_mode()
        route = scheduler.router.default if entry is None else entry.route
        runner: Runner = CALL_HERE
        if options or route is None or route.rotates or route.router is not scheduler.router:
            power, isolate, _ = check_options("run", options)
            route = self._modes.for_job(power)
            if isolate:
                runner = features.call_runner(isolate=isolate)
            if route.router is not scheduler.router:  # It may have been restarted meanwhile.
                outbox = self._session.outbox()
                scheduler = outbox.scheduler
        call = Call(fn, args, route, outbox, Future(loop=outbox.loop), runner)
        try:
            if in_cancelled_scope(outbox.loop):
                await raise_if_cancelled()
            scheduler.submit_call(call)
            await call.receipt
        except BaseException as error:
            abandon = options.get("abandon_on_cancel") or type(error) is GeneratorExit
            await cancel_and_wait(call, outbox, abandon)
            raise
        if call.error is not None:
            call.release()
            raise call.take_error()
        return call.result  # type: ignore[no-any-return]

    @overload
    async def parallel_map(
        self,
        fn: Callable[[T], R],
        a: Iterable[T],
        /,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> list[R]: ...

    @overload
    async def parallel_map(
        self,
        fn: Callable[[T], R],
        a: Iterable[T],
        /,
        *,
        return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> list[R | Exception]: ...

    @overload
    async def parallel_map(
        self,
        fn: Callable[[T, T2], R],
        a: Iterable[T],
        b: Iterable[T2],
        /,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> list[R]: ...

    @overload
    async def parallel_map(
        self,
        fn: Callable[[T, T2], R],
        a: Iterable[T],
        b: Iterable[T2],
        /,
        *,
        return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> list[R | Exception]: ...

    @overload
    async def parallel_map(
        self,
        fn: Callable[[T, T2, T3], R],
        a: Iterable[T],
        b: Iterable[T2],
        c: Iterable[T3],
        /,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> list[R]: ...

    @overload
    async def parallel_map(
        self,
        fn: Callable[[T, T2, T3], R],
        a: Iterable[T],
        b: Iterable[T2],
        c: Iterable[T3],
        /,
        *,
        return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> list[R | Exception]: ...

    @overload
    async def parallel_map(
        self,
        fn: Callable[..., R],
        a: Iterable[Any],
        b: Iterable[Any],
        c: Iterable[Any],
        d: Iterable[Any],
        /,
        *more: Iterable[Any],
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> list[R]: ...

    @overload
    async def parallel_map(
        self,
        fn: Callable[..., R],
        a: Iterable[Any],
        b: Iterable[Any],
        c: Iterable[Any],
        d: Iterable[Any],
        /,
        *more: Iterable[Any],
        return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> list[R | Exception]: ...

    async def parallel_map(
        self,
        fn: Callable[..., Any],
        /,
        *iterables: Iterable[Any],
        chunk_size: int | None = None,
        return_exceptions: bool = False,
        progress: Callable[[int], object] | None = None,
        **options: Unpack[JobOptions],
    ) -> list[Any]:
        """Return ``list(map(fn, *iterables))``, computed on the workers.

        Chunks size themselves unless ``chunk_size`` is given. ``progress(n)`` is called on the loop
        with the number of items newly done. The first error, like a cancellation, starts no further
        item and waits for the running ones; ``return_exceptions`` puts errors in the list instead.
        """
        how = check_options("parallel_map", options)
        size = features.check_map(fn, chunk_size, return_exceptions, progress)
        star = len(iterables) > 1
        if all(map(features.is_in_memory, iterables)):
            inputs = features.snapshot(iterables)
        else:
            with self._session.reading():
                inputs = await features.snapshot_without_blocking(iterables)
        if self._session.needs_start:
            await self._session.start(for_a_call=True)
        route, outbox = self._session.locate(how.power)
        job = features.map_job(
            fn, inputs, star, route, outbox, size, return_exceptions, progress, how
        )
        del inputs  # A traceback would keep the items.
        return await job.run(how.abandon)

    async def broadcast(
        self, fn: Callable[[*Ts], R], /, *args: *Ts, **options: Unpack[SplitOptions]
    ) -> list[R]:
        """Call ``fn(*args)`` once on each worker of the plan, and return the results in its order.

        The calls need not overlap in time. Errors and cancellation are as for `parallel_map`.
        """
        how = check_split_options("broadcast", options)
        if self._session.needs_start:
            await self._session.start(for_a_call=True)
        return await features.broadcast_job(self._session, fn, args, how).run(how.abandon)

    # Kernels

    async def parallel_for(
        self,
        kernel: Callable[[Window], R],
        window: features.WindowLike,
        *,
        axis: int = 0,
        strategy: str = "dynamic",
        chunk_size: int | None = None,
        tile: int | Sequence[int] | None = None,
        **options: Unpack[SplitOptions],
    ) -> list[R]:
        """Call ``kernel`` on each piece of ``window``, and return the results in window order.

        The pieces are N-D tiles, or ``chunk_size`` steps along ``axis``, or else four equal parts
        per thread. ``strategy="static"`` makes that one part, and gives piece i to the plan's core
        i. Errors and cancellation are as for `parallel_map`.
        """
        power, isolate, abandon = check_split_options("parallel_for", options)
        features.refuse_isolate(isolate, "parallel_for")
        checked = features.Kernel(kernel, window, axis, strategy, chunk_size, tile)
        if self._session.needs_start:
            await self._session.start(for_a_call=True)
        route, outbox = self._session.locate(power, is_static=checked.is_static)
        return await checked.job(route, outbox).run(abandon)

    def schedule(
        self,
        kernel: Callable[[Window], R],
        window: features.WindowLike,
        *,
        axis: int = 0,
        strategy: str = "dynamic",
        chunk_size: int | None = None,
        tile: int | Sequence[int] | None = None,
        **options: Unpack[SplitOptions],
    ) -> features.KernelJob[R]:
        """`parallel_for` as an ``async with`` block, in which each chunk can be awaited.

        Leaving the block cancels the chunks that have not started, and waits for the running ones.
        """
        power, isolate, abandon = check_split_options("schedule", options)
        features.refuse_isolate(isolate, "schedule")
        checked = features.Kernel(kernel, window, axis, strategy, chunk_size, tile)
        return features.KernelJob(checked, self._session, power, abandon)

    async def run_steps(self, *steps: features.Step, **options: Unpack[SplitOptions]) -> None:
        """Run the steps in order, each split over the mode's cores and ended before the next.

        If every kernel is a ``numba.njit`` function, the whole chain runs without the GIL. An
        error, like a cancellation, starts no further piece and waits for the running ones.
        """
        power, isolate, abandon = check_split_options("run_steps", options)
        if isolate:
            features.refuse_isolate(isolate, "run_steps")
        if self._session.needs_start:
            await self._session.start(for_a_call=True)
        route, outbox = self._modes.for_job(power), self._session.outbox()
        await features.chain_job(steps, route, outbox, bool(self._observers)).run(abandon)

    @overload
    async def map_array(
        self,
        fn: Callable[..., NDArray[Any]],
        /,
        *arrays: ArrayLike,
        out: NDArray[Any] | None = None,
        **options: Unpack[ArrayOptions],
    ) -> NDArray[Any]: ...

    @overload
    async def map_array(
        self,
        fn: Callable[..., NDArray[Any]],
        /,
        *arrays: ArrayLike,
        out: Stored,
        **options: Unpack[ArrayOptions],
    ) -> Stored: ...

    @overload
    async def map_array(
        self,
        fn: Callable[..., Arrays],
        /,
        *arrays: ArrayLike,
        out: tuple[Writable | None, ...] | None = None,
        **options: Unpack[ArrayOptions],
    ) -> Arrays: ...

    async def map_array(
        self,
        fn: Callable[..., Any],
        /,
        *arrays: ArrayLike,
        axis: int = 0,
        out: Writable | tuple[Writable | None, ...] | None = None,
        chunk_size: int | None = None,
        halo: int = 0,
        progress: Callable[[int], object] | None = None,
        check: bool = True,
        **options: Unpack[SplitOptions],
    ) -> Any:
        """Return ``fn(*arrays)``, computed in cache-sized slices along ``axis``.

        That works if a step's result depends only on that step, and on the ``halo`` steps to each
        side of it. Further calls on a few steps ``check`` that. If it is not so, ``fn`` is called
        on the whole, or ValueError is raised if an input has been overwritten. ``axis`` and
        ``mode`` go to the runtime, never to ``fn``; bind its own with ``functools.partial``.

        ``fn`` returns an array of its slice's length, or a tuple of them. A ufunc's inputs
        broadcast. ``progress(n)`` is called on the loop with the number of steps newly done.
        Without a halo, ``out`` may be exactly one of the inputs. After an error or a cancellation,
        some slices of ``out`` are written and nothing more will be.
        """
        power, isolate, abandon = check_split_options("map_array", options)
        features.refuse_isolate(isolate, "map_array")
        require_sync(fn)
        make = functools.partial(
            features.tiling(), fn, arrays, axis, out, chunk_size, halo, progress, check
        )
        # Turning any other object into an array may load it.
        given = (*arrays, *out) if type(out) is tuple else (*arrays, out)
        if all(features.is_in_memory(each) or not hasattr(each, "__array__") for each in given):
            tiles = make()
        else:
            with self._session.reading():
                tiles = await features.on_a_thread(lambda _: make())
        if self._session.needs_start:
            await self._session.start(for_a_call=True)
        return await tiles.run(*self._session.locate(power), abandon)

    # Streams, batchers, actors and executors

    @overload
    def stream(
        self,
        fn: Callable[[*Ts], Iterable[T]],
        /,
        *args: *Ts,
        buffer: int = 8,
        **options: Unpack[StreamOptions],
    ) -> features.Stream[T]: ...

    @overload
    def stream(
        self,
        fn: Callable[[*Ts], object],
        /,
        *args: *Ts,
        buffer: int = 8,
        **options: Unpack[StreamOptions],
    ) -> features.Stream[Any]: ...

    def stream(
        self,
        fn: Callable[[*Ts], object],
        /,
        *args: *Ts,
        buffer: int = 8,
        **options: Unpack[StreamOptions],
    ) -> features.Stream[Any]:
        """A block in which to read what ``fn(*args)`` yields, or gives to `Worker.emit`.

        ``fn`` keeps one thread to its end. Each step runs on one of its mode's cores, in turn with
        other work, and while ``buffer`` items are unread it holds none. Only entering the block can
        raise `Overloaded`. Leaving it closes the generator on its thread.
        """
        if "isolate" in options:
            raise TypeError(
                "stream() has no isolate option, since a stream runs on a thread. If its items "
                "end, use runtime.pipeline([argument]).flat_map(fn, isolate=True)."
            )
        how = check_options("stream", options)
        return features.Stream(fn, args, buffer, how, self._session)

    @overload
    def as_completed(
        self,
        fn: Callable[[T], R],
        a: Iterable[T],
        /,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> features.Completions[R]: ...

    @overload
    def as_completed(
        self,
        fn: Callable[[T], R],
        a: Iterable[T],
        /,
        *,
        return_exceptions: bool,
        **options: Unpack[CompletionOptions],
    ) -> features.Completions[R | Exception]: ...

    @overload
    def as_completed(
        self,
        fn: Callable[[T, T2], R],
        a: Iterable[T],
        b: Iterable[T2],
        /,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> features.Completions[R]: ...

    @overload
    def as_completed(
        self,
        fn: Callable[[T, T2], R],
        a: Iterable[T],
        b: Iterable[T2],
        /,
        *,
        return_exceptions: bool,
        **options: Unpack[CompletionOptions],
    ) -> features.Completions[R | Exception]: ...

    @overload
    def as_completed(
        self,
        fn: Callable[..., R],
        a: Iterable[Any],
        b: Iterable[Any],
        c: Iterable[Any],
        /,
        *more: Iterable[Any],
        return_exceptions: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> features.Completions[R]: ...

    @overload
    def as_completed(
        self,
        fn: Callable[..., R],
        a: Iterable[Any],
        b: Iterable[Any],
        c: Iterable[Any],
        /,
        *more: Iterable[Any],
        return_exceptions: bool,
        **options: Unpack[CompletionOptions],
    ) -> features.Completions[R | Exception]: ...

    def as_completed(
        self,
        fn: Callable[..., Any],
        /,
        *iterables: Iterable[Any],
        buffer: int = 64,
        chunk_size: int | None = None,
        return_exceptions: bool = False,
        **options: Unpack[JobOptions],
    ) -> features.Completions[Any]:
        """`parallel_map` as a block in which to read ``(index, result)`` pairs as they finish.

        It runs at most ``buffer`` items, and a chunk for each worker, ahead of the reader. The
        first error starts no further item, and is raised after the results that had finished.
        """
        how = check_options("as_completed", options)
        return features.Completions(
            fn, iterables, buffer, chunk_size, return_exceptions, how, self._session
        )

    def pipeline(
        self, source: Iterable[T] | AsyncIterable[T], buffer: int | None = None
    ) -> features.Pipeline[T]:
        """Begin a chain of stages over ``source``. ``buffer`` bounds the items each stage holds.

        By default that is 64 items, or as many as fit in 32 MiB, if they say their size.
        """
        return features.Pipeline._over(source, optional_number("buffer", buffer), self._session)

    @overload
    def batcher(
        self,
        fn: Callable[[list[T]], Iterable[R | Exception]],
        max_size: int = 32,
        max_wait: float | Literal["auto"] = "auto",
        *,
        concurrency: int | None = None,
        name: str | None = None,
        max_cost: float | None = None,
        cost: Callable[[list[T]], float] | None = None,
        sort_key: Callable[[T], Any] | None = None,
        max_pending: int | None = None,
        item_errors: Literal[True],
        **options: Unpack[JobOptions],
    ) -> features.Batcher[T, R]: ...

    @overload
    def batcher(
        self,
        fn: Callable[[list[T]], Iterable[R]],
        max_size: int = 32,
        max_wait: float | Literal["auto"] = "auto",
        *,
        concurrency: int | None = None,
        name: str | None = None,
        max_cost: float | None = None,
        cost: Callable[[list[T]], float] | None = None,
        sort_key: Callable[[T], Any] | None = None,
        max_pending: int | None = None,
        item_errors: bool = False,
        **options: Unpack[JobOptions],
    ) -> features.Batcher[T, R]: ...

    def batcher(
        self,
        fn: Callable[[list[T]], Iterable[Any]],
        max_size: int = 32,
        max_wait: float | Literal["auto"] = "auto",
        *,
        concurrency: int | None = None,
        name: str | None = None,
        max_cost: float | None = None,
        cost: Callable[[list[T]], float] | None = None,
        sort_key: Callable[[T], Any] | None = None,
        max_pending: int | None = None,
        item_errors: bool = False,
        **options: Unpack[JobOptions],
    ) -> features.Batcher[T, Any]:
        """Gather single items from many callers into lists for ``fn``. See `Batcher`."""
        return features.Batcher(
            fn,
            check_options("batcher", options),
            self._session,
            max_size=max_size,
            max_wait=max_wait,
            concurrency=concurrency,
            name=name,
            max_cost=max_cost,
            cost=cost,
            sort_key=sort_key,
            max_pending=max_pending,
            item_errors=item_errors,
        )

    @overload
    def actor(
        self,
        factory: Callable[[], Iterator[T]],
        /,
        *,
        copies: int = 1,
        idle_timeout: float | None = None,
        cpus: Iterable[int] | str | None = None,
        max_pending: int | None = None,
        name: str | None = None,
        **options: Unpack[JobOptions],
    ) -> features.Actor[T]: ...

    @overload
    def actor(
        self,
        factory: Callable[[], T],
        /,
        *,
        copies: int = 1,
        idle_timeout: float | None = None,
        cpus: Iterable[int] | str | None = None,
        max_pending: int | None = None,
        name: str | None = None,
        **options: Unpack[JobOptions],
    ) -> features.Actor[T]: ...

    def actor(
        self,
        factory: Callable[[], Any],
        /,
        *,
        copies: int = 1,
        idle_timeout: float | None = None,
        cpus: Iterable[int] | str | None = None,
        max_pending: int | None = None,
        name: str | None = None,
        **options: Unpack[JobOptions],
    ) -> features.Actor[Any]:
        """A block that owns ``copies`` objects from ``factory``, each used by one call at a time.

        Each is made, used and cleaned up on one thread or, with ``isolate``, in one process. A
        generator function yields the object, and cleans up afterwards. A copy that has been idle
        for ``idle_timeout`` seconds, or has crashed, is made again by the next call that needs it.
        """
        return features.Actor(
            factory,
            options,
            self._session,
            copies=copies,
            idle_timeout=idle_timeout,
            cpus=cpus,
            max_pending=max_pending,
            name=name,
        )

    def executor(
        self, mode: PowerMode | str | None = None, *, isolate: bool = False
    ) -> concurrent.futures.Executor:
        """An executor whose calls run in ``mode``, or else in the mode in force at each submit.

        With ``isolate`` they run in companion processes, and a crash fails its own future alone.
        """
        terms = Isolation(expects_copies=True) if flag("isolate", isolate) else None
        runner = features.call_runner(isolate=terms)
        return features.RuntimeExecutor(self._session, check_power(mode, None, None, None), runner)

    def _default_plan(self) -> Plan:
        return self._modes.plan_of(self._session.pool().scheduler.router.default)


def _checked_topology(topology: Topology | None) -> Topology | None:
    if topology is not None and not isinstance(topology, Topology):
        raise TypeError(
            f"topology={brief(topology)} is not a Topology. Pass the result of `await probe()`, "
            "Topology.read(), Topology.synthetic() or Topology.from_dict()."
        )
    return topology
