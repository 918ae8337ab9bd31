"""The `Worker.on_cancel` callbacks of one call."""

import threading
from collections import deque
from collections.abc import Callable

from ..._reporting import log
from ..._sched import Job
from ..._system.locking import call_locked


class CancelHooks:
    """The call's end takes the lock that `fire` holds, so no callback runs after it."""

    def __init__(self, job: Job, *, are_the_functions: bool = True) -> None:
        self.job = job
        self.are_the_functions = are_the_functions  # or else its runner's
        self.has_fired = False
        self._lock = threading.RLock()
        self._callbacks: deque[Callable[[], object]] = deque()
        self.add = self._callbacks.append

    def fire(self) -> None:
        call_locked(self._lock, self._call_all)

    def _call_all(self) -> None:
        self.has_fired = True
        while self._callbacks:
            callback = self._callbacks[0]
            del self._callbacks[0]  # Not `popleft`: a signal could come between it and the call.
            try:
                callback()
            except BaseException as error:  # Escaping, it would cut the canceller's wait short.
                log("an on_cancel callback raised", error=error)

    def clear(self) -> None:
        call_locked(self._lock, self._callbacks.clear)
