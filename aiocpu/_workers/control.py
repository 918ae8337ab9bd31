"""The one unpinned thread of a pool. It does what must not block the loop or inherit a pin."""

import contextlib
import contextvars
import queue
import threading
from collections import deque
from collections.abc import Callable
from math import inf
from typing import TypeVar

from .._clock import perf_counter
from .._errors import RuntimeClosed
from .._reporting import log
from .._sched import do_nothing
from .._system import MAY_HAVE_DAEMONS, green, look_at_limits_again
from .._system.masks import widen_this_thread
from .._system.promise import Promise

T = TypeVar("T")

CLOSED = "this runtime is closed. Make the call before aclose(), or start it again."
_LOCAL_AT_IMPORT = threading.local
_PATCHED_LATE = (
    "gevent or eventlet patched threading after aiocpu was imported, so its workers could not tell "
    "each other apart. Call monkey.patch_all() or eventlet.monkey_patch() before importing aiocpu; "
    "with gunicorn's preload_app, do that at the top of the configuration file."
)
_PATCHED_IN_PART = (
    "gevent has patched only one of threading and queue, so nothing could wake a worker. Give "
    "monkey.patch_all() both thread=False and queue=False, or neither."
)


class OwnThread(threading.Thread):
    """A daemon, so that the exit is ours to order. Threads that users' code starts on it are not.

    By default a new thread is a daemon if its creator says that it is one. So this one tells the
    truth to Python and to other threads, and denies it to the code that it runs.
    """

    admits_it = False  # while it runs code that expects to be on a daemon
    starter = 0  # the native id of the thread that has started it

    def run(self) -> None:
        green.note_started_by(self.starter)
        # `start` also reads `daemon`, at a point where Ctrl-C would leave the thread half started.
        # A property of ours would be Python code there, where a signal can land. So it has the
        # property only while it runs.
        self.__class__ = _RunningThread
        try:
            super().run()
        finally:
            self.__class__ = OwnThread


class _RunningThread(OwnThread):
    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return threading.get_ident() != self.ident or self.admits_it


def _refuse_if_half_patched() -> None:
    """Green threads work, but only if all that they use is green, and real ones only if none is."""
    if threading.local is not _LOCAL_AT_IMPORT:  # Our modules have made their thread-locals.
        raise RuntimeError(_PATCHED_LATE)
    are_green = threading.local.__module__.startswith("gevent")
    if queue.SimpleQueue.__module__.startswith("_queue" if are_green else "gevent"):
        raise RuntimeError(_PATCHED_IN_PART)


def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """In an empty context, since 3.14 would copy the caller's."""
    _refuse_if_half_patched()

    def start() -> threading.Thread:
        thread = OwnThread(target=target, name=name, daemon=MAY_HAVE_DAEMONS)
        thread.starter = threading.get_native_id()
        thread.start()
        return thread

    return contextvars.Context().run(start)


class Control:
    def __init__(self, name: str = "aiocpu-control") -> None:
        self._chores: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.post = self._chores.put  # It is re-entrant, so signal handlers and finalizers may.
        self._alarms: dict[Callable[[], object], float] = {}
        self._is_waiting = False  # whether a chore is in `wait_for`
        self._held_back: deque[Callable[[], object]] = deque()  # until that one has ended
        self.has_ended = False
        self._name = name
        self._threads: list[threading.Thread] = []  # that have started. Only the first serves.

    @property
    def has_started(self) -> bool:
        return bool(self._threads)

    @property
    def thread(self) -> threading.Thread:
        return self._threads[0]

    def is_here(self) -> bool:
        return (
            self.has_started and self.thread.ident == threading.get_ident() and not self.has_ended
        )

    def start(self) -> None:
        """Unless it has been. After Ctrl-C nobody can tell yet, so there may be two tries."""
        if not self._threads:
            self._threads.append(start_thread(self._serve, self._name))

    def call(self, chore: Callable[[], T], *, may_overlap: bool = False) -> Promise[T]:
        """The chore's outcome, or RuntimeClosed if the thread ends first.

        Unless it ``may_overlap`` them, it comes after a start or a reconfiguration that is under
        way.
        """
        promise: Promise[T] = Promise()

        def refuse() -> None:
            promise.settle(error=RuntimeClosed(CLOSED))

        def fulfil() -> None:
            refuse() if self.has_ended else promise.fulfil(chore)

        # The thread may be ending: it sets `has_ended`, and then empties its queue. So if that is
        # still unset after we have posted, the chore will be seen.
        self.post(fulfil if may_overlap else lambda: self.run_alone(fulfil))
        if self.has_ended:
            refuse()
        return promise

    def wait_for(self, promise: Promise[None]) -> None:
        """In a chore. Do the other chores meanwhile, except for those of `run_alone`.

        A new worker's initializer may take minutes, and the work that is running needs us all
        along.
        """
        promise.add_done_callback(lambda: self.post(do_nothing))
        self._is_waiting = True
        try:
            while not promise.done():
                self._do_next_chore()
        finally:
            self._is_waiting = False

    def run_alone(self, chore: Callable[[], object]) -> None:
        """On the control thread, for a chore that reconfigures or closes the pool."""
        self._held_back.append(chore) if self._is_waiting else chore()

    def set_alarm(self, delay: float, chore: Callable[[], object]) -> None:
        """On the control thread. If the chore has an alarm already, the earlier one stands."""
        self._alarms[chore] = min(perf_counter() + delay, self._alarms.get(chore, inf))

    def end(self) -> None:
        """On the control thread: leave after the chores that are posted."""
        self.has_ended = True

    def _serve(self) -> None:
        self._threads.append(threading.current_thread())
        if self.thread is not threading.current_thread():
            return
        look_at_limits_again()
        widen_this_thread()
        while self._held_back or not (self.has_ended and self._chores.empty()):
            self._do_next_chore()
        self._alarms.clear()

    def _do_next_chore(self) -> None:
        try:
            self._next_chore()()
        except BaseException as error:
            log("the control thread failed at a chore", error=error)

    def _next_chore(self) -> Callable[[], object]:
        if self._held_back and not self._is_waiting:
            return self._held_back.popleft()
        if not self._alarms:
            return self._chores.get()
        chore = min(self._alarms, key=self._alarms.__getitem__)
        if (remaining := self._alarms[chore] - perf_counter()) > 0:
            with contextlib.suppress(queue.Empty):
                return self._chores.get(timeout=remaining)
        del self._alarms[chore]
        return chore
