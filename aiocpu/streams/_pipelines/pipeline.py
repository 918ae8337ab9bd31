"""The immutable description of a pipeline. Bad shapes are refused here, before anything runs."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, NoReturn, TypeGuard, TypeVar, Unpack, overload

from ..._checks import (
    brief,
    flag,
    is_async,
    is_async_generator,
    name_of,
    one_of,
    optional_number,
    require_callable,
    whole_number,
)
from ..._containers import refuse_table
from ..._exports import export
from ..._loop.scopes import raise_if_cancelled
from ..._sched import do_nothing
from ..._session.options import INHERITED, StageOptions, check_options
from ..._session.session import Session
from .._functions import Named, awaited_items, list_of, truth_of
from .._limits import BatchLimits
from .run import Run
from .stages.batch import BatchStage
from .stages.flat_map import FlatMapStage
from .stages.fork import JoinStage, SplitStage
from .stages.maps import AsyncStage, MapSpec, ThreadedStage
from .stages.sources import source_stage
from .stages.stage import Stage
from .stages.transform import TransformStage
from .stages.unbatch import UnbatchStage
from .stats import PipelineStats

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")
R2 = TypeVar("R2")
R3 = TypeVar("R3")

_Async = Callable[[T], Coroutine[Any, Any, R]]
_Plain = Callable[[T], R]


class _Step(NamedTuple):
    """What one call of a method adds."""

    names: tuple[str, ...]
    make: Callable[..., list[Stage]]  # from its buffer, and then those names
    buffer: int | None
    is_latest: bool


class _FlowOptions(StageOptions, total=False):
    buffer: int | None
    latest: bool


class _MapOptions(_FlowOptions, total=False):
    timeout: float | None
    kill_on_cancel: bool


class _ForkOptions(_MapOptions, total=False):
    concurrency: int
    on_error: str
    isolate: bool


class _EachOptions(_ForkOptions, total=False):
    """For the stages that call a function on each item. `Pipeline.map` has the defaults."""

    ordered: bool
    name: str | None


@dataclass
class _Origin:
    """What the pipelines built from one `Runtime.pipeline` call share."""

    source: Any
    buffer: int | None
    session: Session
    is_spent: bool = False  # The source is an iterator, and one of them has run.


@export
class Pipeline(Generic[T_co]):
    """A source and a chain of stages, from `Runtime.pipeline`. Each method returns a new pipeline.

    It runs once, inside ``async with pipeline as results``. Leaving that block by any route
    closes the source, and waits for the calls that are running.
    """

    def __init__(self, origin: _Origin, steps: tuple[_Step, ...]) -> None:
        self._origin = origin
        self._steps = steps
        self._run: Run[T_co] | None = None
        self._lift_anchor: Callable[[], object] = do_nothing

    @cached_property
    def _stages(self) -> list[Stage]:
        usual = self._origin.buffer
        stages = [source_stage(self._origin.source, usual)]
        for step in self._steps:
            # Results that queued behind such a stage would grow as stale as its input would have.
            usual = usual or (1 if step.is_latest else None)
            stages += step.make(step.buffer or usual, *step.names)
        return stages

    @staticmethod
    def _over(
        source: Iterable[T] | AsyncIterable[T], buffer: int | None, session: Session
    ) -> Pipeline[T]:
        refuse_table(source, "the pipeline's source is")
        if not isinstance(source, Iterable | AsyncIterable) and not hasattr(source, "__getitem__"):
            raise TypeError(
                f"source={brief(source)} is not iterable. Pass a sync or async iterable; "
                "if it is a generator function, call it."
            )
        return Pipeline(_Origin(source, buffer, session), ())

    def _extended(self, step: _Step) -> Pipeline[Any]:
        names = ["source", *(name for each in self._steps for name in each.names)]
        for name in step.names:
            unique, number = name, 1
            while unique in names:
                number += 1
                unique = f"{name} #{number}"
            names.append(unique)
        step = step._replace(names=tuple(names[-len(step.names) :]))
        return Pipeline(self._origin, (*self._steps, step))

    def _then(
        self, name: str, make: Callable[..., Stage], buffer: int | None, latest: bool = False
    ) -> Pipeline[Any]:
        buffer = optional_number("buffer", buffer)
        return self._extended(_Step((name,), lambda size, name: [make(name, size)], buffer, latest))

    def _then_call(self, name: str, kind: Callable[..., Stage], spec: MapSpec) -> Pipeline[Any]:
        make = partial(kind, spec=spec, session=self._origin.session)
        return self._then(name, make, spec.buffer, spec.latest)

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
        **options: Unpack[_MapOptions],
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
        **options: Unpack[_MapOptions],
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
        **options: Unpack[_MapOptions],
    ) -> Pipeline[Any]:
        """Apply ``fn`` to each item, up to ``concurrency`` at once.

        A plain function runs on the workers, an async one on the loop. With ``on_error="skip"``,
        an item that raises is logged, counted and left out. With ``isolate``, so is one that
        outlasts ``timeout`` or kills its process. With ``latest``, each call takes the newest
        waiting item, and the older ones are dropped. ``buffer`` overrides the pipeline's.
        """
        return self._each(
            name or name_of(fn),
            _spec("map", fn, concurrency, ordered, on_error, isolate, **options),
        )

    def _each(self, name: str, spec: MapSpec) -> Pipeline[Any]:
        return self._then_call(name, _map_stage(spec), spec)

    @overload
    def filter(
        self, fn: Callable[[T_co], TypeGuard[R]], **options: Unpack[_EachOptions]
    ) -> Pipeline[R]: ...

    @overload
    def filter(
        self, fn: Callable[[T_co], object], **options: Unpack[_EachOptions]
    ) -> Pipeline[T_co]: ...

    def filter(
        self, fn: Callable[[T_co], object], **options: Unpack[_EachOptions]
    ) -> Pipeline[Any]:
        """Pass on the items for which ``fn`` is true. It runs as in `map`, and has its options."""
        name = options.pop("name", None) or name_of(fn)
        spec = _spec("filter", fn, **options)
        test = fn if is_async(fn) else Named(truth_of, fn)
        return self._each(name, replace(spec, fn=test, is_filter=True))

    @overload
    def flat_map(
        self,
        fn: Callable[[T_co], AsyncIterable[R] | Coroutine[Any, Any, Iterable[R]]],
        **options: Unpack[_EachOptions],
    ) -> Pipeline[R]: ...

    @overload
    def flat_map(
        self, fn: Callable[[T_co], Iterable[R]], **options: Unpack[_EachOptions]
    ) -> Pipeline[R]: ...

    @overload
    def flat_map(
        self, fn: Callable[[T_co], None], **options: Unpack[_EachOptions]
    ) -> Pipeline[Any]: ...

    def flat_map(self, fn: Callable[[T_co], Any], **options: Unpack[_EachOptions]) -> Pipeline[Any]:
        """Pass on all that ``fn`` yields or returns for each item. It has `map`'s options.

        A plain function or generator runs as in `Runtime.stream`, and so may be endless. With
        ``isolate``, each item's results are listed in the companion first.
        """
        name = options.pop("name", None) or name_of(fn)
        spec = _spec("flat_map", fn, **options)
        if spec.isolate:
            listed = self._each(name, replace(spec, fn=Named(list_of, fn)))
        elif is_async(fn) and not is_async_generator(fn):
            listed = self._each(name, replace(spec, fn=partial(awaited_items, fn)))
        else:
            return self._then_call(name, FlatMapStage, spec)
        unbatch = partial(UnbatchStage, session=self._origin.session)
        return listed._then(f"{name} (items)", unbatch, spec.buffer)

    # mypy cannot infer a result from a union of the two kinds of function.
    # fmt: off
    @overload
    def fork(self, f: _Async[T_co, R], g: _Async[T_co, R2], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2]]: ...
    @overload
    def fork(self, f: _Async[T_co, R], g: _Plain[T_co, R2], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2]]: ...
    @overload
    def fork(self, f: _Plain[T_co, R], g: _Async[T_co, R2], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2]]: ...
    @overload
    def fork(self, f: _Plain[T_co, R], g: _Plain[T_co, R2], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2]]: ...
    @overload
    def fork(self, f: _Async[T_co, R], g: _Async[T_co, R2], h: _Async[T_co, R3], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2, R3]]: ...
    @overload
    def fork(self, f: _Async[T_co, R], g: _Async[T_co, R2], h: _Plain[T_co, R3], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2, R3]]: ...
    @overload
    def fork(self, f: _Async[T_co, R], g: _Plain[T_co, R2], h: _Async[T_co, R3], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2, R3]]: ...
    @overload
    def fork(self, f: _Async[T_co, R], g: _Plain[T_co, R2], h: _Plain[T_co, R3], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2, R3]]: ...
    @overload
    def fork(self, f: _Plain[T_co, R], g: _Async[T_co, R2], h: _Async[T_co, R3], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2, R3]]: ...
    @overload
    def fork(self, f: _Plain[T_co, R], g: _Async[T_co, R2], h: _Plain[T_co, R3], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2, R3]]: ...
    @overload
    def fork(self, f: _Plain[T_co, R], g: _Plain[T_co, R2], h: _Async[T_co, R3], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2, R3]]: ...
    @overload
    def fork(self, f: _Plain[T_co, R], g: _Plain[T_co, R2], h: _Plain[T_co, R3], /,
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[R, R2, R3]]: ...
    @overload
    def fork(self, *fns: _Plain[T_co, object],
             **options: Unpack[_ForkOptions]) -> Pipeline[tuple[Any, ...]]: ...
    # fmt: on

    def fork(self, *fns: Callable[[T_co], Any], **options: Unpack[_ForkOptions]) -> Pipeline[Any]:
        """Give each item to all the functions at once, and pass on a tuple of their results.

        Each is a stage like `map`, and has these options. An item that one skips, all skip.
        """
        check_options("fork", options)
        if not fns:
            raise TypeError("fork() got no function. Pass those that each item is to go to.")
        specs = [_spec("fork", fn, **options) for fn in fns]
        kinds, session, latest = list(map(_map_stage, specs)), self._origin.session, specs[0].latest

        def make(buffer: int | None, *names: str) -> list[Stage]:
            branches = [
                kind(name, buffer, replace(spec, latest=False, is_branch=True), session)
                for kind, name, spec in zip(kinds, names, specs, strict=True)
            ]
            split = SplitStage("fork", buffer, branches, latest)
            return [split, *branches, JoinStage("fork", buffer, split, branches)]

        return self._extended(_Step(tuple(map(name_of, fns)), make, specs[0].buffer, latest))

    @overload
    def transform(
        self,
        fn: Callable[[Iterator[T_co]], Iterable[R]],
        *,
        name: str | None = None,
        **options: Unpack[_FlowOptions],
    ) -> Pipeline[R]: ...

    @overload
    def transform(
        self,
        fn: Callable[[AsyncIterator[T_co]], AsyncIterable[R]],
        *,
        name: str | None = None,
        **options: Unpack[_FlowOptions],
    ) -> Pipeline[R]: ...

    @overload
    def transform(
        self,
        fn: Callable[[Iterator[T_co]], None],
        *,
        name: str | None = None,
        **options: Unpack[_FlowOptions],
    ) -> Pipeline[Any]: ...

    def transform(
        self, fn: Callable[[Any], Any], *, name: str | None = None, **options: Unpack[_FlowOptions]
    ) -> Pipeline[Any]:
        """Add a stage with state: the generator ``fn`` is given an iterator of all the items.

        When those end, it can yield whatever it still holds. A plain generator runs as in
        `Runtime.stream`, and holds no core while it waits for an item; an async one runs on the
        loop. If it returns early, the stages before it stop.
        """
        check_options("transform", options)
        spec = _spec("transform", fn, **options)
        if is_async(fn) and not is_async_generator(fn):
            raise TypeError(
                f"{name_of(fn)} is async and does not yield, so it would give no items. "
                "Make it a generator, async or plain."
            )
        return self._then_call(name or name_of(fn), TransformStage, spec)

    def batch(
        self,
        size: int,
        max_wait: float | None = None,
        *,
        max_cost: float | None = None,
        cost: Callable[[list[T_co]], float] | None = None,
        buffer: int | None = None,
    ) -> Pipeline[list[T_co]]:
        """Gather items into lists of at most ``size``, whose ``cost`` is at most ``max_cost``.

        A shorter list is passed on ``max_wait`` seconds after its first item, and at the end of the
        input. An item that is over ``max_cost`` by itself goes alone.
        """
        limits = BatchLimits("size", size, max_wait, max_cost, cost)
        return self._then("batch", partial(BatchStage, limits=limits), buffer)

    def unbatch(self: Pipeline[Iterable[T]], *, buffer: int | None = None) -> Pipeline[T]:
        """Pass on the elements of each item.

        Built-in collections and NumPy arrays are iterated on the loop, and any other iterable on a
        thread.
        """
        return self._then("unbatch", partial(UnbatchStage, session=self._origin.session), buffer)

    async def run(self) -> int:
        """Run it to its end, for what its stages do, and return how many items came out."""
        count = 0
        async with self as results:
            async for result in results:
                count += 1
                del result
        return count

    def stats(self) -> PipelineStats:
        """Each stage's counters, before, during or after the run."""
        return PipelineStats(
            stages=tuple(stage.stats() for stage in self._stages if stage.is_shown)
        )

    async def __aenter__(self) -> AsyncIterator[T_co]:
        """Start the stages, and return an async iterator of the last one's items.

        Stages without a mode of their own take the one in force here. If their threads would pass
        ``max_streams``, this raises `Overloaded` and nothing has run.
        """
        if self._run is not None or self._origin.is_spent:
            raise RuntimeError(
                "this pipeline, or the iterator that is its source, has already run. "
                "Build another with runtime.pipeline(...)."
            )
        session = self._origin.session
        if session.needs_start:
            await session.start(for_a_call=True)
        session.modes.nested(INHERITED)  # It raises if the runtime is closed.
        outbox = session.outbox()
        await raise_if_cancelled()
        run: Run[T_co] = Run(self._stages, outbox)
        try:
            run.open()
        except BaseException:
            del self._stages  # A refused pipeline may be entered again, and needs fresh ones.
            raise
        self._run = run
        self._origin.is_spent = isinstance(self._origin.source, Iterator | AsyncIterator)
        try:
            self._lift_anchor = outbox.anchor(self, run)
            self._run.start()
        except BaseException as error:
            await self.__aexit__(None, error, None)
            raise
        return self._run

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        lift_anchor, self._lift_anchor = self._lift_anchor, do_nothing
        lift_anchor()
        if self._run is not None:
            await self._run.leave(error is not None)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "without await, a pipeline is iterated inside a block, so that leaving can stop its "
            "work: `with runtime.blocking.iterate(pipeline) as results: for item in results: ...`"
        )

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a pipeline is iterated inside its block, so that leaving can stop its work: "
            "`async with pipeline as results: async for item in results: ...`"
        )


def _map_stage(spec: MapSpec) -> Callable[..., Stage]:
    if is_async_generator(spec.fn):
        raise TypeError(
            f"{name_of(spec.fn)} is an async generator, and this stage takes one result per "
            "item. Use .flat_map(), or return a list from it and add .unbatch()."
        )
    return AsyncStage if is_async(spec.fn) else ThreadedStage


def _spec(
    method: str,
    fn: Callable[[Any], Any],
    /,
    concurrency: int = 1,
    ordered: bool = True,
    on_error: str = "raise",
    isolate: bool = False,
    buffer: int | None = None,
    latest: bool = False,
    **options: object,
) -> MapSpec:
    require_callable("fn", fn)
    how = check_options(method, {**options, "isolate": isolate} if isolate else options)
    skip = one_of("on_error", on_error, ("raise", "skip")) == "skip"
    if isolate and is_async(fn):
        raise ValueError(
            f"{name_of(fn)} is async and runs on the loop, so isolate=True cannot apply. "
            "Pass a plain function, or drop isolate=True."
        )
    concurrency = whole_number("concurrency", concurrency)
    spec = MapSpec(fn, concurrency, flag("ordered", ordered), skip, how.isolate, how.power)
    return replace(spec, buffer=optional_number("buffer", buffer), latest=flag("latest", latest))
