"""A worker's companion process: its life, and what it has been told and holds."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Iterable

from ..._clock import monotonic
from ..._system import get_mask, set_mask
from ..._system.children import IS_LIKE_A_THREAD, start_tracker
from ..._workers.cores.pinning import Pin
from ..._workers.threads.local import LocalWorker, Shared
from ..kept import token_of
from ..protocol.board import AT_THREADS, IS_FORGETTING, STAGE
from ..protocol.request import Placement
from ..protocol.surroundings import Surroundings
from ..protocol.wire import Kind, Wire
from .launch import exit_if_misplaced, launch

GRACE_SECONDS = 1.0  # after Ctrl-C, or a cancelled close
_EXIT_SECONDS = 5.0
_FORGET_SECONDS = 0.05  # A request may come meanwhile, and take the news along.
_MASK_SECONDS = 1.0  # between looks at whether something else has changed its mask
_MAX_FORGOTTEN = 2000  # in a message that must fit the link's buffer
_MAX_UNANSWERED = 8
_NATIVE_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
)


class Companion:
    """The parent's side of one. Whoever holds `in_use` uses it, unless a method says otherwise."""

    def __init__(self, shared: Shared, *, is_low: bool) -> None:
        exit_if_misplaced()
        self._shared = shared
        native_threads = shared.scheduler.router.layout.settings.native_threads
        size = 1 if isinstance(native_threads, str) else native_threads
        size = size and min(size, os.cpu_count() or 1)
        variables = {} if size is None else dict.fromkeys(_NATIVE_VARIABLES, str(size))
        self._is_narrow = size == 1  # While it is, the environment has sized its libraries.
        self.surroundings = Surroundings(variables)
        # There, so that the tracker does not inherit this worker's pin and nice value.
        shared.control.call(start_tracker).wait(GRACE_SECONDS)
        environment = self.surroundings.environment | variables
        self._process, self.link, self.board = launch(environment, is_low=is_low)
        self.wire = Wire(self.link, is_parent=True)
        self.kind = id(shared), is_low  # Those of a kind can stand in for each other.
        self.items, self.max_items = 0, shared.max_companion_items  # that it has begun, and may
        self.has_worker = False  # whether it is some worker's own
        self.residents: weakref.WeakSet[object] = weakref.WeakSet()  # stages, whose home it is
        self.in_use = threading.Lock()  # held by the worker whose chunk it runs
        self.talking = threading.Lock()  # held by whoever uses the wire
        self.has_answered = self.is_killed = self.is_closed = self._is_forgetting_due = False
        self._placement: Placement | None = None
        self._mask: frozenset[int] | None = None
        self._layout: object = None
        self._check_mask_at = 0.0
        self._anchors: dict[int, weakref.ref[object]] = {}
        self._forgotten: deque[int] = deque()
        self._unanswered = 0

    @property
    def pid(self) -> int:
        """Of the interpreter itself, unless `multiprocessing.set_executable` named a launcher."""
        return self._process.popen.pid

    def place(self, worker: LocalWorker, *, sizes_libraries: bool) -> Placement | None:
        """Move it to the worker's cores. Return what it has to be told, if anything."""
        pin, grant = worker.pin, worker.grant
        layout = self._shared.scheduler.router.layout  # Each `refresh` makes a new one.
        if layout is not self._layout or monotonic() >= self._check_mask_at:
            if layout is not self._layout or self._may_have_lost(pin):
                self._mask = self._placement = None
            self._layout, self._check_mask_at = layout, monotonic() + _MASK_SECONDS
        if IS_LIKE_A_THREAD and pin.mask != self._mask:
            self._mask = pin.mask
            set_mask(self._mask, self.pid)
        self._is_narrow &= len(grant.cpus) == 1
        needs_sizing = sizes_libraries and not self._is_narrow
        mask = None if IS_LIKE_A_THREAD else pin.mask
        fields = grant.cpu, grant.cpus, needs_sizing, pin.holds, pin.unpinned, mask, grant.quality
        if fields == self._placement:
            return None
        self._placement = Placement(*fields)
        return self._placement

    def _may_have_lost(self, pin: Pin) -> bool:
        """To a cpuset, hotplug or `taskset`."""
        if not IS_LIKE_A_THREAD:  # Only it can tell, so it is told its pin again.
            return pin.holds
        return pin.is_broken_by(get_mask(self.pid))

    # What it keeps

    def keeps(self, token: int) -> bool:
        """Whether it has what that token stands for."""
        return token in self._anchors

    def watch(self, anchors: Iterable[object]) -> None:
        """When any of these goes, have it forget what it keeps for that."""
        for anchor in anchors:
            if (token := token_of(anchor)) not in self._anchors:
                self._anchors[token] = weakref.ref(anchor, functools.partial(self._on_gone, token))

    def _on_gone(self, token: int, _: object) -> None:
        """A finalizer, so on any thread and at any point."""
        self._anchors.pop(token, None)
        self._forgotten.append(token)
        self.forget_soon()

    def take_forgotten(self) -> list[int]:
        """The tokens whose anchors have gone, as many as a message can take."""
        forgotten = self._forgotten
        return [forgotten.popleft() for _ in range(min(len(forgotten), _MAX_FORGOTTEN))]

    def forget_soon(self) -> None:
        """From any thread: tell it of those, unless a request does first."""
        if self._forgotten and not self._is_forgetting_due:
            self._is_forgetting_due = True
            control, delay = self._shared.control, _FORGET_SECONDS * 2**self._unanswered
            control.post(functools.partial(control.set_alarm, delay, self._forget_if_idle))

    def _forget_if_idle(self) -> None:
        """On the control thread. Clear, then look; a worker lets go of `talking`, then looks."""
        self._is_forgetting_due = False
        if not self._forgotten or not self.talking.acquire(blocking=False):
            return
        try:
            # One message at a time, or a stopped companion's link could fill up and block us.
            if self.is_closed or self.board.words[IS_FORGETTING]:
                self._unanswered += 1
            else:
                self.board.words[IS_FORGETTING], self._unanswered = 1, 0
                with contextlib.suppress(EOFError):
                    self.wire.send((Kind.FORGET, [pickle.dumps(self.take_forgotten())]))
        finally:
            self.talking.release()
        if not self.is_closed and self._unanswered < _MAX_UNANSWERED:
            self.forget_soon()

    # Its end

    def has_exited(self) -> bool:
        """If so, `bury` it at once, before its number can pass to another process."""
        return self._process.popen.poll() is not None

    def kill(self) -> None:
        """From any thread. What its items have started goes with it."""
        self.is_killed = True
        self._process.kill()

    def bury(self) -> int:
        """Make sure that it has ended. Return its exit code, negative if not of its own choice."""
        self.is_killed = True
        return self._process.bury()

    def close_when_free(self) -> None:
        """For the thread that launched it."""
        with self.in_use:
            if not self.is_closed:
                self.close()

    def close(self) -> None:
        """Let it exit, and kill it if it takes too long. Its threads may take any time."""
        with self.talking:
            self.link.close()
            self.is_closed = True
            self._anchors.clear()
        began = monotonic()
        while monotonic() - began < (GRACE_SECONDS if self._shared.is_abandoned else _EXIT_SECONDS):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.popen.wait(GRACE_SECONDS / 10)
                break
            if self.board.words[STAGE] == AT_THREADS and not self._shared.is_abandoned:
                began = monotonic()
        else:
            self.bury()
        self.board.close()
        self._process.release()

    def disown(self) -> None:
        """In a forked child: the process is the parent's, and so is the connection to it."""
        if self.is_closed:
            return
        self.is_closed, self._process.popen.returncode = True, 0
        self._anchors.clear()
        self.link.disown()
        self.board.close()
        self._process.release()
