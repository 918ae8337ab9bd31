"""A worker's companion process: its life, and what it has been told and holds."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import socket
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from multiprocessing import resource_tracker
from time import monotonic
from typing import cast

from .._system import set_mask
from .._system.children import anonymous_file
from .._system.lineage import descendants_of
from .._workers.local import LocalHost, Shared
from .board import BOARD_BYTES, IS_FORGETTING, Board
from .kept import token_of
from .launch import exit_if_misplaced, launch
from .request import Placement
from .surroundings import Surroundings
from .wire import Channel, Kind

GRACE_SECONDS = 1.0  # after Ctrl-C, or a cancelled close
_EXIT_SECONDS = 5.0
_FORGET_SECONDS = 0.05  # A request may come meanwhile, and take the news along.
_MAX_FORGOTTEN = 2000  # in a message that must fit the socket's buffer
_MAX_UNANSWERED = 8
_NATIVE_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
)


class Companion:
    def __init__(self, shared: Shared) -> None:
        exit_if_misplaced()
        self._shared = shared
        native_threads = shared.scheduler.router.layout.settings.native_threads
        size = 1 if isinstance(native_threads, str) else native_threads
        size = size and min(size, os.cpu_count() or 1)
        variables = {} if size is None else dict.fromkeys(_NATIVE_VARIABLES, str(size))
        self._is_narrow = size == 1  # While it is, the environment has sized its libraries.
        self.surroundings = Surroundings(variables)
        # There, so that the tracker does not inherit this worker's pin and nice value.
        shared.control.call(resource_tracker.ensure_running).wait(GRACE_SECONDS)
        ours, theirs = socket.socketpair()
        try:
            with theirs, anonymous_file(BOARD_BYTES) as file:
                self.channel = Channel(ours, is_parent=True)
                self.board = Board(file.fileno())
                self._process, self._sentinel = launch(
                    theirs.fileno(), file.fileno(), self.surroundings.environment | variables
                )
        except BaseException:
            ours.close()
            raise
        self.talking = threading.Lock()  # held by whoever uses the channel
        self.has_answered = self.is_killed = self._is_closed = self._is_forgetting_due = False
        self._placement: Placement | None = None
        self._mask: frozenset[int] | None = None
        self._anchors: dict[int, weakref.ref[object]] = {}
        self._forgotten: deque[int] = deque()
        self._unanswered = 0
        self._has_been_signalled = False

    @property
    def pid(self) -> int:
        return self._process.pid

    @staticmethod
    def of(worker: LocalHost) -> Companion:
        """The worker's companion, started on first use."""
        if worker.companion is None:
            worker.companion = Companion(worker.shared)
        return cast(Companion, worker.companion)

    def place(self, worker: LocalHost, *, sizes_libraries: bool) -> Placement | None:
        """Move it to the worker's cores. Return what it has to be told, if anything."""
        pin, grant = worker.pin, worker.grant
        if pin.mask != self._mask:
            self._mask = pin.mask
            set_mask(self._mask, self.pid)
        self._is_narrow &= len(grant.cpus) == 1
        needs_sizing = sizes_libraries and not self._is_narrow
        placement = Placement(grant.cpu, grant.cpus, needs_sizing, pin.holds, pin.unpinned)
        if placement == self._placement:
            return None
        self._placement = placement
        return placement

    # What it keeps

    def keeps(self, token: int) -> bool:
        return token in self._anchors

    def watch(self, anchors: Iterable[object]) -> None:
        for anchor in anchors:
            if (token := token_of(anchor)) not in self._anchors:
                self._anchors[token] = weakref.ref(anchor, functools.partial(self._on_gone, token))

    def _on_gone(self, token: int, _: object) -> None:
        """A finalizer, so on any thread and at any point."""
        self._anchors.pop(token, None)
        self._forgotten.append(token)
        self.forget_soon()

    def take_forgotten(self) -> list[int]:
        forgotten = self._forgotten
        return [forgotten.popleft() for _ in range(min(len(forgotten), _MAX_FORGOTTEN))]

    def forget_soon(self) -> None:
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
            # One message at a time, or a stopped companion's socket could fill up and block us.
            if self._is_closed or self.board.words[IS_FORGETTING]:
                self._unanswered += 1
            else:
                self.board.words[IS_FORGETTING], self._unanswered = 1, 0
                with contextlib.suppress(EOFError):
                    self.channel.send((Kind.FORGET, [pickle.dumps(self.take_forgotten())]))
        finally:
            self.talking.release()
        if not self._is_closed and self._unanswered < _MAX_UNANSWERED:
            self.forget_soon()

    # Its end

    def has_exited(self) -> bool:
        """If so, `bury` it at once, before its number can pass to another process."""
        return self._process.poll() is not None

    def kill(self) -> None:
        """From any thread. What its items have started goes with it."""
        self.is_killed = True
        if not self._has_been_signalled:  # Else `bury` could orphan them before they are listed.
            # Some leave the group, as the `timeout` command does. Their parent must still live.
            others = descendants_of(self.pid) if self._process.returncode is None else []
            for target in (-self.pid, *others):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(target, signal.SIGKILL)
            self._has_been_signalled = True

    def bury(self) -> int:
        """Make sure that it has ended. Return its exit code, or minus a signal's number."""
        self.kill()
        self._process.kill()  # It may have left its group.
        return self._process.wait()

    def close(self) -> None:
        with self.talking:
            self.channel.close()
            self.board.close()
            self._is_closed = True
            self._anchors.clear()
        began = monotonic()
        while monotonic() - began < (GRACE_SECONDS if self._shared.is_abandoned else _EXIT_SECONDS):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS / 10)
                break
        else:
            self.bury()
        self._sentinel.close()

    def disown(self) -> None:
        """In a forked child: the process is the parent's, and so is the connection to it."""
        self._process.returncode = 0
        self._anchors.clear()
        self.channel.disown()
        self.board.close()
        self._sentinel.close()
