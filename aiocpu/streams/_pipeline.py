"""The immutable description of a pipeline. Bad shapes are refused here, before anything runs."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar, Unpack, overload

from .._checks import (
    brief,
    is_async,
    is_async_generator,
    name_of,
    one_of,
    require_callable,
    whole_number,
)
from .._loop.scopes import raise_if_cancelled
from .._session.options import INHERITED, StageOptions, check_options
from .._session.session import Session
from ._batch_stages import BatchStage, UnbatchStage
from ._limits import BatchLimits
from ._map_stages import AsyncStage, MapSpec, ThreadedStage
from ._run import Run
from ._sources import source_stage
from ._stage import PipelineStats, Stage

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")

_MakeStage = Callable[[str, int], Stage]


@dataclass
class _Origin:
    """What the pipelines built from one `Runtime.pipeline` call share."""

    source: Any
    buffer: int
    session: Session
    is_spent: bool = False  # The source is an iterator, and one of them has run.


class Pipeline(Generic[T_co]):
    """A source and a chain of stages, from `Runtime.pipeline`. Each method returns a new pipeline.

    It runs once, inside ``async with pipeline as results``. Leaving that block by any route
    closes the source, and waits for the calls that are running.
    """

    def __init__(self, origin: _Origin, steps: tuple[tuple[str, _MakeStage], ...]) -> None:
        self._origin = origin
        self._steps = steps
        self._stages = [source_stage(origin.source, origin.buffer)]
        self._stages += [make(name, origin.buffer) for name, make in steps]
        self._run: Run[T_co] | None = None

    @staticmethod
    def _over(source: Iterable[T] | AsyncIterable[T], buffer: int, session: Session) -> Pipeline[T]:
        if not isinstance(source, Iterable | AsyncIterable) and not hasattr(source, "__getitem__"):
            raise TypeError(
                f"source={brief(source)} is not iterable. Pass a sync or async iterable; "
                "if it is a generator function, call it."
            )
        return Pipeline(_Origin(source, buffer, session), ())

    def _then(self, name: str, make: _MakeStage) -> Pipeline[Any]:
        taken, unique, number = {stage.name for stage in self._stages}, name, 1
        while unique in taken:
            number += 1
            unique = f"{name} #{number}"
        return Pipeline(self._origin, (*self._steps, (unique, make)))

    @overload
    def map(
        self,
        fn: Callable[[T_co], Coroutine[Any, Any, R]],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        on_error: str = "raise",
        isolate: bool = False,
        name: str | None = None,
        **options: Unpack[StageOptions],
    ) -> Pipeline[R]: ...

    @overload
    def map(
        self,
        fn: Callable[[T_co], R],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        on_error: str = "raise",
        isolate: bool = False,
        name: str | None = None,
        **options: Unpack[StageOptions],
    ) -> Pipeline[R]: ...

    def map(
        self,
        fn: Callable[[T_co], Any],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        on_error: str = "raise",
        isolate: bool = False,
        name: str | None = None,
        **options: Unpack[StageOptions],
    ) -> Pipeline[Any]:
        """Apply ``fn`` to each item, up to ``concurrency`` at once.

        A plain function runs on the workers, an async one on the loop. With ``on_error="skip"``,
        an item that raises is logged, counted and left out.
        """
        require_callable("fn", fn)
        power = check_options("map", options, StageOptions.__optional_keys__).power
        skip = one_of("on_error", on_error, ("raise", "skip")) == "skip"
        spec = MapSpec(fn, whole_number("concurrency", concurrency), ordered, skip, isolate, power)
        session, name = self._origin.session, name or name_of(fn)
        if not is_async(fn):
            return self._then(name, partial(ThreadedStage, spec=spec, session=session))
        if is_async_generator(fn):
            raise TypeError(
                f"{name_of(fn)} is an async generator, and a stage gives one result per item. "
                "Return a list from it, and add .unbatch()."
            )
        if isolate:
            raise ValueError(
                f"{name_of(fn)} is async and runs on the loop, so isolate=True cannot apply. "
                "Pass a plain function, or drop isolate=True."
            )
        return self._then(name, partial(AsyncStage, spec=spec, session=session))

    def batch(
        self,
        size: int,
        max_wait: float | None = None,
        *,
        max_cost: float | None = None,
        cost: Callable[[list[T_co]], float] | None = None,
    ) -> Pipeline[list[T_co]]:
        """Gather items into lists of at most ``size``, whose ``cost`` is at most ``max_cost``.

        A list also leaves ``max_wait`` seconds after its first item, and at the end of the stream.
        """
        limits = BatchLimits("size", size, max_wait, max_cost, cost)
        return self._then("batch", partial(BatchStage, limits=limits))

    def unbatch(self: Pipeline[Iterable[T]]) -> Pipeline[T]:
        """Pass on the elements of each item."""
        return self._then("unbatch", UnbatchStage)

    def stats(self) -> PipelineStats:
        """Each stage's counters, before, during or after the run."""
        return PipelineStats(stages=tuple(stage.stats() for stage in self._stages))

    async def __aenter__(self) -> AsyncIterator[T_co]:
        if self._run is not None or self._origin.is_spent:
            raise RuntimeError(
                "this pipeline, or the iterator that is its source, has already run. "
                "Build another with runtime.pipeline(...)."
            )
        session = self._origin.session
        if session.needs_start:
            await session.start(for_a_call=True)
        session.modes.nested(INHERITED)  # Refuse a closed runtime before all else.
        outbox = session.outbox()
        await raise_if_cancelled()
        self._run = Run(self._stages, outbox)
        self._origin.is_spent = isinstance(self._origin.source, Iterator | AsyncIterator)
        try:
            self._run.start()
        except BaseException:
            await self._run.leave()
            raise
        return self._run

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        if self._run is not None:
            await self._run.leave()

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a pipeline is iterated inside its block, so that leaving can stop its work: "
            "`async with pipeline as results: async for item in results: ...`"
        )
