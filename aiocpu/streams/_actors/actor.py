"""Objects that each belong to one thread or process, and take one call at a time."""

from __future__ import annotations

import asyncio
import weakref
from asyncio import CancelledError
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from functools import partial
from types import FunctionType
from typing import Any, Generic, Self, TypeVar, TypeVarTuple, Unpack, overload

from ..._checks import (
    ASYNC_FLAGS,
    name_or,
    optional_number,
    optional_seconds,
    require_factory,
    require_sync,
    whole_number,
)
from ..._cpulist import cpu_ids
from ..._errors import RuntimeClosed
from ..._exports import export
from ..._loop.outbox import Outbox
from ..._loop.scopes import in_cancelled_scope, raise_if_cancelled
from ..._loop.waiting import cancel_and_wait, is_orphan
from ..._sched import Admission, Mailbox, Request, Route, StreamJob, remember
from ..._session.options import ActorCallOptions, Options, Power, check_options
from ..._session.session import Session
from ..._work.runners import isolated_tenant
from ..._workers.functions.current import this_thread
from ..._workers.observing.stats import ActorStats, stats_of
from .._channel.listener import Listener
from .._stream import Stream, StreamReader
from .crew import NOT_OPEN, Crew
from .holders import Holders
from .jobs import ActorCall, ActorProducer, LocalTenant, pour_from_copy

T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

_MAX_COPIES = 1024  # docs/api.md states it.
_INHERITED = ("isolate", "timeout", "kill_on_cancel", "abandon_on_cancel")  # by each call


@export
class Actor(Generic[T_co]):
    """From `Runtime.actor`. Entering its block makes the copies, and leaving it cleans them up.

    Callers wait for a copy by priority, and hold no core or thread meanwhile. A call has its
    caller's mode, unless the actor or the call names one. An error fails that call alone, and the
    object stays as the call has left it. Any loop may call it.
    """

    _crew: Crew
    _loop: weakref.ref[asyncio.AbstractEventLoop]  # on which it was entered
    _request: Request  # of its block, with its options

    def __init__(
        self,
        factory: Callable[[], Any],
        options: Mapping[str, Any],
        session: Session,
        *,
        copies: int,
        idle_timeout: float | None,
        cpus: Iterable[int] | str | None,
        max_pending: int | None,
        name: str | None,
    ) -> None:
        require_factory(factory)
        if (copies := whole_number("copies", copies)) > _MAX_COPIES:
            raise ValueError(
                f"copies={copies:,} would each take a thread, and the limit is {_MAX_COPIES:,}. "
                "Pass fewer."
            )
        self._factory, self._session = factory, session
        self._mailbox = Mailbox(
            name_or(name, factory), copies, optional_number("max_pending", max_pending, 0)
        )
        self._idle_timeout = optional_seconds("idle_timeout", idle_timeout)
        power, self._terms, _ = check_options("actor", options)
        self._power: Power = (
            *power[:2],
            None if cpus is None else cpu_ids("cpus", cpus),
            *power[3:],
        )
        self._defaults = {name: options[name] for name in _INHERITED if options.get(name)}
        self._plain = check_options("actor.run", self._defaults)
        self._routes: dict[tuple[Route, Power], Route] = {}  # by the caller's, and the call's own
        self._holders = Holders(self._mailbox.name, copies)
        self._was_entered = self._is_open = False

    def stats(self) -> ActorStats:
        """A snapshot of its state and counters. Any thread may take one."""
        return stats_of(self._mailbox)

    # Life

    async def __aenter__(self) -> Self:
        """Make every copy, once. If a factory raises, so does this, and the rest are cleaned up."""
        if self._was_entered:
            raise RuntimeError("this actor has been entered before. Call runtime.actor() again.")
        self._was_entered, session, mailbox = True, self._session, self._mailbox
        if session.needs_start:
            await session.start(for_a_call=True)
        await raise_if_cancelled()
        route, outbox, pool = session.modes.for_block(self._power), session.outbox(), session.pool()
        self._scheduler = pool.scheduler
        if mailbox.max_pending is None:
            mailbox.max_pending = pool.scheduler.max_pending
        self._request, self._loop = route.request, weakref.ref(outbox.loop)
        # A thread cannot get its priority back, so only the actor's own options lower it.
        own = route.router.route(Request().within(*self._power))
        is_lifted = route.request.cpus is None
        new_tenant: Any = partial(LocalTenant, self._factory, is_lifted=is_lifted)
        if self._terms:
            new_tenant = partial(
                isolated_tenant, self._factory, self._terms, is_low=own.is_low, is_lifted=is_lifted
            )
        crew = self._crew = Crew(pool, mailbox, own, new_tenant, self._idle_timeout)
        self._dismiss = weakref.finalize(self, crew.dismiss)
        self._dismiss.atexit = False
        try:
            await crew.start()
            await self._make_copies(route, outbox)
        except GeneratorExit:
            self._dismiss()
            raise
        except BaseException:
            await self.__aexit__(None, CancelledError(), None)
            raise
        self._is_open = True
        return self

    async def _make_copies(self, route: Route, outbox: Outbox) -> None:
        route = self._session.modes.rotated(route) if route.rotates else route
        calls = []
        for copy in self._mailbox.copies:
            call = ActorCall(self._factory, (), route, outbox, self._mailbox, self._terms)
            call.first_copy, call.admission = copy, Admission.UNBOUNDED
            try:
                outbox.scheduler.submit_actor_job(call)
            except RuntimeClosed:
                if self._mailbox.refusal is None:
                    raise
                break  # An earlier copy's factory has failed already, and its error says more.
            calls.append(call)
        for call in calls:
            await call.receipt
            if call.error is not None:
                raise call.take_error()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        """Run the accepted calls, and clean up. If cancelled, fail those that have not started."""
        self._is_open, crew = False, self._crew
        loop = self._loop()
        if crew.pool.forked or loop is None or is_orphan(loop) or not self._dismiss.detach():
            crew.dismiss()
            return
        try:
            errors = await crew.close(
                is_cut_short=isinstance(error, CancelledError | KeyboardInterrupt)
            )
        finally:
            self._session.totals.add_closed("actor", self.stats())
        crew.log_all(errors[error is None :])
        if errors and error is None:
            raise errors.pop(0)

    # Calls

    async def run(
        self, fn: Callable[[T_co, *Ts], R], /, *args: *Ts, **options: Unpack[ActorCallOptions]
    ) -> R:
        """Return ``fn(instance, *args)``, computed by a free copy.

        Options and cancellation are as for `Runtime.run`.
        """
        if type(fn) is not FunctionType or fn.__code__.co_flags & ASYNC_FLAGS:
            require_sync(fn)
        how = self._check("actor.run", options) if options else self._plain
        route, outbox = self._locate(how.power)
        call = ActorCall(fn, args, route, outbox, self._mailbox, how.isolate)
        if self._holders.tasks or this_thread.worker is not None:
            self._refuse_to_wait_for_itself(call)
        try:
            if in_cancelled_scope(outbox.loop):
                await raise_if_cancelled()
            outbox.scheduler.submit_actor_job(call)
            await call.receipt
        except BaseException as error:
            await cancel_and_wait(call, outbox, how.abandon or type(error) is GeneratorExit)
            raise
        if call.error is not None:
            call.release()
            raise call.take_error()
        return call.result  # type: ignore[no-any-return]

    @overload
    def stream(
        self,
        fn: Callable[[T_co, *Ts], Iterable[R]],
        /,
        *args: *Ts,
        buffer: int = 8,
        **options: Unpack[ActorCallOptions],
    ) -> Stream[R]: ...

    @overload
    def stream(
        self,
        fn: Callable[[T_co, *Ts], object],
        /,
        *args: *Ts,
        buffer: int = 8,
        **options: Unpack[ActorCallOptions],
    ) -> Stream[Any]: ...

    def stream(
        self,
        fn: Callable[[T_co, *Ts], object],
        /,
        *args: *Ts,
        buffer: int = 8,
        **options: Unpack[ActorCallOptions],
    ) -> Stream[Any]:
        """`Runtime.stream` for ``fn(instance, *args)``.

        Entering the block waits for a copy, which the stream keeps until its function has ended.
        """
        return _ActorStream(self, fn, args, buffer, self._check("actor.stream", options))

    def _check(self, method: str, options: Mapping[str, Any]) -> Options:
        if "isolate" in options:
            raise TypeError(
                f"{method}() has no isolate option, since a call runs where its object is. Pass "
                "that to runtime.actor()."
            )
        return check_options(method, self._defaults | dict(options))

    def _locate(self, power: Power) -> tuple[Route, Outbox]:
        if not self._is_open:
            raise RuntimeClosed(NOT_OPEN)
        scheduler, modes = self._scheduler, self._session.modes
        outbox = self._session.outbox() if scheduler.refusal is None else None
        if outbox is None or outbox.scheduler is not scheduler:  # It may have been started again.
            raise RuntimeClosed(scheduler.refusal)
        key = modes.in_force(), power
        route = self._routes.get(key) or remember(self._routes, key, self._join(*key))
        return modes.rotated(route) if route.rotates else route, outbox

    def _join(self, callers: Route, power: Power) -> Route:
        """Each overrides the one before: its block, the caller's, its options, the call's."""
        theirs = callers.request
        request = self._request.within(
            *(theirs.mode, theirs.threads, theirs.cpus, theirs.priority),
            *(theirs.native_threads, theirs.max_queue_wait),
        )
        if theirs.mode is not None:
            request = request._replace(shift=theirs.shift)
        return callers.router.route(request.within(*self._power).within(*power))

    def _refuse_to_wait_for_itself(self, job: StreamJob) -> None:
        is_on_a_copy = this_thread.worker in self._crew.threads
        self._holders.check(job, self._scheduler, is_on_a_copy=is_on_a_copy)


class _ActorStream(Stream[R]):
    def __init__(
        self, actor: Actor[Any], fn: Any, args: tuple[Any, ...], buffer: int, options: Options
    ) -> None:
        super().__init__(fn, args, buffer, options, actor._session)
        self._actor = actor

    def _new_reader(self) -> StreamReader[R]:
        actor = self._actor
        route, outbox = actor._locate(self._options.power)

        def new_job(reader: Listener) -> ActorProducer:
            job = ActorProducer(
                self._fn, pour_from_copy, route, actor._crew.pool, reader, self._buffer
            )
            job.args, job.mailbox, job.terms = self._args, actor._mailbox, self._options.isolate
            actor._refuse_to_wait_for_itself(job)
            return job

        return StreamReader(outbox, new_job)

    async def __aenter__(self) -> AsyncIterator[R]:
        items = await super().__aenter__()
        assert self._reader is not None
        self._actor._holders.add(self._reader.job)
        return items

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        if self._reader is not None:
            self._actor._holders.tasks.pop(self._reader.job, None)
        await super().__aexit__(kind, error, traceback)
