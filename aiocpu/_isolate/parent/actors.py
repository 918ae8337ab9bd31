"""One of an actor's copies, in a companion that nothing else uses. Its own thread calls this."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

from ..._checks import name_of
from ..._clock import monotonic
from ..._reporting import log
from ..._sched import StreamJob
from ..._system import ctrl_c
from ..._workers.threads.actor import ActorThread
from ..._workers.threads.local import LocalWorker
from ..child import actor as child
from ..errors import WorkerCrashed
from ..terms import Isolation
from .choosing import launch_for
from .companion import GRACE_SECONDS, Companion
from .runners import call_in_companion


class _Gone(Exception):
    """The companion has died with its object, and the request has not begun."""


class _Errand(StreamJob):
    """A request that has to be made even if its job has been stopped. It is never submitted.

    Its process is killed only once it has been unwanted for a while, as the object goes with that.
    """

    def __init__(self, fn: Callable[..., Any], like: Any, is_unwanted: Callable[[], bool]) -> None:
        super().__init__(fn, (), like.route, cast(Any, None), None, cast(Any, None))
        self.index, self.count = like.index, like.count
        self._is_unwanted, self._kill_at = is_unwanted, math.inf

    @property
    def stopped(self) -> bool:
        if self._kill_at == math.inf and self._is_unwanted():
            self._kill_at = monotonic() + GRACE_SECONDS
        return monotonic() >= self._kill_at

    @stopped.setter
    def stopped(self, _: bool) -> None:
        pass


class IsolatedTenant:
    _last: _Errand  # which is like its last job

    def __init__(
        self, factory: Callable[[], Any], terms: Isolation, *, is_low: bool, is_lifted: bool
    ) -> None:
        self._terms = terms
        self._factory, self._is_low, self._is_lifted = factory, is_low, is_lifted
        self._companion: Companion | None = None
        self._has_object = False

    @property
    def is_made(self) -> bool:
        return self._has_object and self._companion is not None and not self._companion.is_closed

    def make(self, thread: ActorThread, job: Any) -> None:
        """It has no timeout, since one that cut it short would do so again, for ever."""
        self._has_object, self._last = False, _Errand(int, job, bool)
        request, terms = child.Request(child.make, self._factory), job.terms._replace(timeout=None)
        self._has_object = bool(self._ask(thread, job, request, (self._is_lifted,), terms))

    def call(self, thread: ActorThread, job: Any) -> Any:
        answer = self._use(thread, job, child.Request(child.call, job.fn))
        return answer[0] if answer else None

    def items(self, thread: ActorThread, job: Any) -> Iterator[Any]:
        """Each is fetched when there is room for it, so the function pauses with its reader."""
        if not self._use(thread, job, child.Request(child.begin_stream, job.fn)):
            return
        step = child.Request(child.next_item, None, name_of(job.fn))
        kills = job.terms.kills_on_cancel
        try:
            while not job.stopped:
                # A reader may leave with a plain `break`, which must not cost the object.
                asker = _Errand(job.fn, job, job.is_cancelled) if kills else job
                if not any(answer := self._ask(thread, asker, step, (), job.terms)):
                    return
                yield answer.pop()[0]
        except _Gone:
            raise _crash(job, "between two of its items") from None
        finally:
            self._tidy(thread, child.end_stream, job, job.terms, job.is_cancelled)

    def clean_up(self, thread: ActorThread) -> None:
        """The process ends too, which is the sure way to give its memory back."""
        try:
            if self.is_made:
                self._tidy(
                    thread, child.clean_up, self._last, self._terms, lambda: thread.is_cut_short
                )
        finally:
            companion, self._companion, self._has_object = self._companion, None, False
            if companion is not None:
                companion.close_when_free()

    def _use(self, thread: ActorThread, job: Any, request: child.Request) -> list[Any]:
        with contextlib.suppress(_Gone):
            return self._ask(thread, job, request, job.args, job.terms)
        log("the process of %s has died, so that is made again", name_of(self._factory))
        thread.make_copy(job)
        try:
            return self._ask(thread, job, request, job.args, job.terms) if self.is_made else []
        except _Gone:
            raise _crash(job, "before it could begin, twice") from None

    def _tidy(
        self,
        thread: ActorThread,
        action: Callable[[], bool],
        like: Any,
        terms: Isolation,
        is_cancelled: Callable[[], bool],
    ) -> None:
        """It is killed for the same reasons as a call, but has a moment's grace."""

        def is_unwanted() -> bool:
            is_urgent = thread.shared.is_abandoned or ctrl_c.was_pressed_since(began)
            return is_urgent or (terms.kills_on_cancel and is_cancelled())

        began, errand = ctrl_c.moment(), _Errand(action, like, is_unwanted)
        with contextlib.suppress(_Gone):
            if self.is_made and not self._ask(
                thread, errand, action, (), terms._replace(kills_on_cancel=True)
            ):
                log("the process of %s was killed as it cleaned up", name_of(self._factory))

    def _ask(
        self, thread: ActorThread, job: Any, fn: Any, args: tuple[Any, ...], terms: Isolation
    ) -> list[Any]:
        return call_in_companion(thread, job, fn, args, terms, self._take_companion)

    def _take_companion(self, worker: LocalWorker) -> Companion:
        companion = self._companion
        if companion is None or companion.is_closed:
            if self._has_object:
                self._has_object = False
                raise _Gone
            companion = self._companion = launch_for(worker, is_low=self._is_low)
            companion.max_items = None  # Its object's state would go with it.
        companion.in_use.acquire()
        return companion


def _crash(job: Any, when: str) -> WorkerCrashed:
    return WorkerCrashed(
        f"the process for {name_of(job.fn)} died {when}. Later calls get a new one; check its use "
        "of memory, and what its factory leaves running."
    )
