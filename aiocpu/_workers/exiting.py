"""Finish accepted work when the program ends without having closed its runtimes.

Python ends in three steps. It runs `threading`'s exit hooks, waits for the threads that are no
daemons, and then runs the `atexit` handlers, which close files and which a `multiprocessing` child
skips. Work that nobody has to await is finished in the first step, as the standard executors' is.
Pools close in the last, since other threads may use them until then.

In a sub-interpreter our threads may be no daemons, so the second step would wait for them for ever.
There our last hook does the second step for the program's own threads, and then the third.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable

from .._sched import Job
from .._system import MAY_HAVE_DAEMONS, ctrl_c
from .control import OwnThread
from .pool import Pool, open_pools

_POLL_SECONDS = 0.005
_EXITING = (
    "this runtime has been closed, as the program is exiting. Register an exit handler that needs "
    "it after importing aiocpu."
)


class Exit:
    has_begun = False
    _has_closed_pools = _was_interrupted = False

    def __init__(self) -> None:
        self._followed: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def reset(self) -> None:
        vars(self).clear()
        self._followed = weakref.WeakSet()

    def begin(self) -> None:
        self.has_begun = True
        self._was_interrupted = ctrl_c.note(getattr(sys, "last_value", None))
        try:
            self._finish_owed_work()
        except KeyboardInterrupt:
            self._was_interrupted = True
            raise

    def _finish_owed_work(self) -> None:
        for pool in _pools_with_control():
            pool.control.call(time.monotonic).wait()  # Its start may have calls to submit.
            for _ in range(2):  # A done-callback may have submitted more.
                for job in pool.scheduler.live_jobs():
                    while not job.finished and self._is_owed(job, is_closing=False):
                        time.sleep(_POLL_SECONDS)

    def _is_owed(self, job: Job, *, is_closing: bool) -> bool:
        is_isolated = getattr(getattr(job, "runner", None), "is_isolated", False)
        return not (self._was_interrupted and is_isolated) and job.is_owed_at_exit(is_closing)

    def see_through(self, wait: Callable[[], object]) -> None:
        """A future has been submitted since `begin` looked. ``wait`` returns when it is done."""
        thread = threading.current_thread()
        if thread is threading.main_thread():
            if self._has_closed_pools:  # This exit handler comes after ours.
                wait()
        elif not (thread.daemon or isinstance(thread, OwnThread) or thread in self._followed):
            self._followed.add(thread)
            threading.Thread(target=self._follow, args=[thread], name="aiocpu-exit").start()

    def _follow(self, thread: threading.Thread) -> None:
        thread.join()
        self._finish_owed_work()

    def close_pools(self) -> None:
        """Daemon threads that die in native code can crash the exit, so running calls return."""
        pools = _pools_with_control()
        self.has_begun = self._has_closed_pools = True
        self._was_interrupted |= ctrl_c.note(getattr(sys, "last_value", None))
        for pool in pools:
            pool.shared.is_abandoned |= self._was_interrupted
            pool.abort(lambda job: self._is_owed(job, is_closing=True), _EXITING)
        for pool in pools:
            while pool.control.thread.is_alive() and not _has_only_daemonic_work(pool):
                pool.control.thread.join(_POLL_SECONDS)
        ctrl_c.restore_exit_status()

    def end_sub_interpreter(self) -> None:
        while others := list(filter(_is_awaited_at_exit, threading.enumerate())):
            others[0].join()
        atexit._run_exitfuncs()
        self.close_pools()  # A handler that came after ours may have started another.


def _has_only_daemonic_work(pool: Pool) -> bool:
    jobs = pool.scheduler.live_jobs()
    return MAY_HAVE_DAEMONS and bool(jobs) and all(job.is_daemonic() for job in jobs)


def _pools_with_control() -> list[Pool]:
    """Ctrl-C may have interrupted a start. A pool that can get no thread has nothing to finish."""
    pools = list(open_pools)
    for pool in pools:
        with contextlib.suppress(RuntimeError):
            pool.start()
    return [pool for pool in pools if pool.control.has_started]


def _is_awaited_at_exit(thread: threading.Thread) -> bool:
    """Whether it is one of the program's own. Python only lists those that C code has started."""
    is_foreign = isinstance(thread, vars(threading)["_DummyThread"])
    is_exempt = is_foreign or isinstance(thread, OwnThread) or thread is threading.main_thread()
    return not is_exempt and thread.is_alive()


EXIT = Exit()
atexit.register(EXIT.close_pools)
try:
    # The executor is loaded on demand, and needs this module. That registers a hook as it loads,
    # which would be refused if the executor's first use were during the exit.
    import concurrent.futures.thread  # noqa: F401

    vars(threading)["_register_atexit"](EXIT.begin)  # It has no public form.
except RuntimeError:  # aiocpu is being imported during the exit, too late for either hook.
    EXIT.close_pools()
else:
    if not MAY_HAVE_DAEMONS:  # The list runs backwards. Other hooks may be what ends some threads.
        vars(threading)["_threading_atexits"].insert(0, EXIT.end_sub_interpreter)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=EXIT.reset)
