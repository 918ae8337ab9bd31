"""The front for code that cannot await: `Runtime`'s methods, which block the calling thread."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, TypeVarTuple, Unpack, overload

from ._checks import require_sync
from ._exports import export
from ._sched import Call, Route
from ._session.options import (
    ArrayOptions,
    JobOptions,
    MapOptions,
    Options,
    SplitOptions,
    check_options,
    check_split_options,
)
from ._session.session import Session
from ._work.arrays.lazy import tiling
from ._work.blocked import BlockedThread
from ._work.inputs import snapshot
from ._work.kernels import Kernel, WindowLike, refuse_isolate
from ._work.maps import check_map, map_job
from ._work.runners import call_runner
from ._work.steps.chain import chain_job
from ._work.steps.step import Step
from .window import Window

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from numpy.typing import ArrayLike, NDArray

    from ._work.arrays.lazy import Writable
    from .streams import Completions, Pipeline, Stream

T = TypeVar("T")
T2 = TypeVar("T2")
T3 = TypeVar("T3")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")
Stored = TypeVar("Stored", bound="Writable")
Arrays = TypeVar("Arrays", bound="tuple[NDArray[Any], ...]")


@export
class Blocking:
    """From `Runtime.blocking`: the runtime's main methods, for code that cannot await.

    Any thread may call them, with or without a loop. They take the same arguments, except
    ``abandon_on_cancel``. ``progress`` is called on the calling thread. Ctrl-C starts no further
    item, waits for the running ones, and is then raised.

    A function on one of the runtime's workers may call them too. That worker then runs the job
    itself, on the cores that it has, and idle workers help. If the outer call is cancelled, the job
    raises ``concurrent.futures.CancelledError``.
    """

    __slots__ = ("_session",)

    def __init__(self, session: Session) -> None:
        self._session = session

    def _locate(self, how: Options) -> tuple[Route, BlockedThread]:
        if how.abandon:
            raise TypeError(
                "abandon_on_cancel=True does not work with runtime.blocking. Omit it: a second "
                "Ctrl-C abandons the job."
            )
        session = self._session
        if (worker := session.this_worker()) is not None:
            return session.modes.for_nested_job(how.power, worker.current), BlockedThread(
                worker.shared.scheduler, worker
            )
        session.wake()
        return session.modes.for_job(how.power), BlockedThread(session.pool().scheduler, None)

    def run(self, fn: Callable[[*Ts], R], /, *args: *Ts, **options: Unpack[JobOptions]) -> R:
        """Return ``fn(*args)``, computed on a worker. See `Runtime.run`."""
        require_sync(fn)
        how = check_options("blocking.run", options)
        route, sink = self._locate(how)
        result: R = sink.run(Call(fn, args, route, sink, sink, call_runner(isolate=how.isolate)))
        return result

    # fmt: off
    @overload
    def parallel_map(
        self, fn: Callable[[T], R], a: Iterable[T], /,
        *, return_exceptions: Literal[False] = False, **options: Unpack[MapOptions],
    ) -> list[R]: ...
    @overload
    def parallel_map(
        self, fn: Callable[[T], R], a: Iterable[T], /,
        *, return_exceptions: bool, **options: Unpack[MapOptions],
    ) -> list[R | Exception]: ...
    @overload
    def parallel_map(
        self, fn: Callable[[T, T2], R], a: Iterable[T], b: Iterable[T2], /,
        *, return_exceptions: Literal[False] = False, **options: Unpack[MapOptions],
    ) -> list[R]: ...
    @overload
    def parallel_map(
        self, fn: Callable[[T, T2], R], a: Iterable[T], b: Iterable[T2], /,
        *, return_exceptions: bool, **options: Unpack[MapOptions],
    ) -> list[R | Exception]: ...
    @overload
    def parallel_map(
        self, fn: Callable[[T, T2, T3], R], a: Iterable[T], b: Iterable[T2], c: Iterable[T3], /,
        *, return_exceptions: Literal[False] = False, **options: Unpack[MapOptions],
    ) -> list[R]: ...
    @overload
    def parallel_map(
        self, fn: Callable[[T, T2, T3], R], a: Iterable[T], b: Iterable[T2], c: Iterable[T3], /,
        *, return_exceptions: bool, **options: Unpack[MapOptions],
    ) -> list[R | Exception]: ...
    @overload
    def parallel_map(
        self, fn: Callable[..., R], a: Iterable[Any], b: Iterable[Any], c: Iterable[Any],
        d: Iterable[Any], /, *more: Iterable[Any], return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> list[R]: ...
    @overload
    def parallel_map(
        self, fn: Callable[..., R], a: Iterable[Any], b: Iterable[Any], c: Iterable[Any],
        d: Iterable[Any], /, *more: Iterable[Any], return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> list[R | Exception]: ...
    # fmt: on

    def parallel_map(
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

        See `Runtime.parallel_map`.
        """
        how = check_options("blocking.parallel_map", options)
        route, sink = self._locate(how)
        size, star = check_map(fn, chunk_size, return_exceptions, progress), len(iterables) > 1
        job = map_job(
            fn, snapshot(iterables), star, route, sink, size, return_exceptions, progress, how
        )
        results: list[Any] = sink.run(job)
        return results

    def parallel_for(
        self,
        kernel: Callable[[Window], R],
        window: WindowLike,
        *,
        axis: int = 0,
        strategy: str = "dynamic",
        chunk_size: int | None = None,
        tile: int | Sequence[int] | None = None,
        **options: Unpack[SplitOptions],
    ) -> list[R]:
        """Call ``kernel`` on each piece of ``window``, and return the results in window order.

        See `Runtime.parallel_for`.
        """
        how = check_split_options("blocking.parallel_for", options)
        refuse_isolate(how.isolate, "parallel_for")
        checked = Kernel(kernel, window, axis, strategy, chunk_size, tile)
        route, sink = self._locate(how)
        results: list[R] = sink.run(checked.job(route, sink))
        return results

    def run_steps(self, *steps: Step, **options: Unpack[SplitOptions]) -> None:
        """Run the steps in order, each split over the mode's cores. See `Runtime.run_steps`."""
        how = check_split_options("blocking.run_steps", options)
        refuse_isolate(how.isolate, "run_steps")
        route, sink = self._locate(how)
        sink.run(chain_job(steps, route, sink, traced=False))

    # fmt: off
    @overload
    def map_array(
        self, fn: Callable[..., NDArray[Any]], /, *arrays: ArrayLike,
        out: NDArray[Any] | None = None, **options: Unpack[ArrayOptions],
    ) -> NDArray[Any]: ...
    @overload
    def map_array(
        self, fn: Callable[..., NDArray[Any]], /, *arrays: ArrayLike,
        out: Stored, **options: Unpack[ArrayOptions],
    ) -> Stored: ...
    @overload
    def map_array(
        self, fn: Callable[..., Arrays], /, *arrays: ArrayLike,
        out: tuple[Writable | None, ...] | None = None, **options: Unpack[ArrayOptions],
    ) -> Arrays: ...
    # fmt: on

    def map_array(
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
        """Return ``fn(*arrays)``, computed in slices along ``axis``. See `Runtime.map_array`."""
        how = check_split_options("blocking.map_array", options)
        refuse_isolate(how.isolate, "map_array")
        require_sync(fn)
        tiles = tiling()(fn, arrays, axis, out, chunk_size, halo, progress, check)
        route, sink = self._locate(how)
        sink.run(tiles.job(route, sink))
        return tiles.result()

    @overload
    def iterate(self, block: Pipeline[T] | Stream[T], /) -> AbstractContextManager[Iterator[T]]: ...
    @overload
    def iterate(
        self, block: Completions[T], /
    ) -> AbstractContextManager[Iterator[tuple[int, T]]]: ...

    def iterate(self, block: object, /) -> AbstractContextManager[Iterator[Any]]:
        """A ``with`` block that enters a pipeline, a stream or completions, and gives an iterator.

        Leaving it, in any way, is like leaving theirs. A worker may call this only on a runtime
        with ``spill_after``.
        """
        from .streams._iteration import Iteration  # Most programs never need the streams.

        return Iteration[Any](block, self._session)
