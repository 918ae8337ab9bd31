"""A worker's companion process, as the worker sees it. Only that worker's thread talks to it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any, cast

from .._checks import name_of
from .._errors import WorkerCrashed
from .._placement.settings import NativeThreads
from .._sched import Slot
from .._system import set_mask
from .._workers.local import LocalHost
from .remote_errors import unpack_error
from .wire import Parts, can_pack, pack, receive, send, unpack

# The parent's main module is never imported, so scripts need no main guard.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from aiocpu._isolate.companion_main import main; main(*map(int, sys.argv[1:4]))"
)
_NATIVE_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
)
_EXIT_SECONDS = 5
_SOCKET_BYTES = 4 << 20
_tokens = itertools.count()


class Shipment:
    """A job's function, pickled once and sent to each companion once."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.token = next(_tokens)
        self.fn = fn
        self._parts: Parts | None = None
        self._lock = threading.Lock()

    def parts(self) -> Parts:
        with self._lock:
            if self._parts is None:
                try:
                    self._parts = pack(self.fn, outbound=True)
                except Exception as error:
                    raise unpicklable(_culprit_in(self.fn), error) from error
            return self._parts


def unpicklable(what: str, error: Exception) -> TypeError:
    return TypeError(
        f"{what} cannot be pickled ({error}), and isolate=True must copy it between processes. "
        "Create such objects inside the function and return plain data, or drop isolate=True."
    )


def _culprit_in(fn: Callable[..., Any]) -> str:
    with contextlib.suppress(TypeError, ValueError):
        used = inspect.getclosurevars(inspect.unwrap(fn))
        for name, value in {**used.nonlocals, **used.globals}.items():
            if not can_pack(value):
                return f"the variable {name!r}, which {name_of(fn)} uses,"
    return f"the function {name_of(fn)}"


class Companion:
    def __init__(self, native_threads: NativeThreads | None) -> None:
        environment = dict(os.environ)
        size = 1 if isinstance(native_threads, str) else native_threads
        if size is not None:
            size = min(size, os.cpu_count() or 1)
            environment.update(dict.fromkeys(_NATIVE_VARIABLES, str(size)))
        self._is_narrow = size == 1  # While it is, the environment has sized its libraries.
        self._channel, theirs = socket.socketpair()
        try:
            with theirs, _anonymous_file() as shared:
                for end in (self._channel, theirs):
                    end.settimeout(None)
                    with contextlib.suppress(OSError):
                        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
                shared.truncate(1)
                self.stop_flag = mmap.mmap(shared.fileno(), 1)
                descriptors = (theirs.fileno(), shared.fileno())
                numbers = map(str, (*descriptors, os.getpid()))
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, *numbers, *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is the parent's to handle.
                )
        except BaseException:
            self._channel.close()
            raise
        self._stream = self._channel.makefile("rb")
        self._shipped: dict[int, weakref.ref[Shipment]] = {}
        self._surroundings: tuple[Any, ...] = ()
        self._mask: frozenset[int] | None = None

    @property
    def pid(self) -> int:
        return self._process.pid

    @staticmethod
    def of(worker: LocalHost) -> Companion:
        """The worker's companion, started on first use and replaced if it has died."""
        companion = cast("Companion | None", worker.companion)
        if companion is not None and companion._process.poll() is not None:
            companion.close()
            companion = worker.companion = None
        if companion is None:
            settings = worker.shared.scheduler.router.layout.settings
            companion = worker.companion = Companion(settings.native_threads)
        return companion

    def run(
        self,
        worker: LocalHost,
        slot: Slot,
        shipment: Shipment,
        items: Parts,
        *,
        star: bool,
        stoppable: bool,
    ) -> tuple[list[Any], BaseException | None]:
        """Return the results up to the first error or the stop flag, and that error."""
        function = [] if shipment.token in self._shipped else shipment.parts()
        if worker.pin.mask != self._mask:
            self._mask = worker.pin.mask
            set_mask(self._mask, self._process.pid)
        cpu, cpus = worker.grant.cpu, worker.grant.cpus
        self._is_narrow &= len(cpus) == 1
        needs_sizing = slot.route.sizes_libraries and not self._is_narrow
        surroundings = (cpu, cpus, needs_sizing, worker.pin.holds, worker.pin.unpinned, sys.path[:])
        changed = surroundings if surroundings != self._surroundings else None
        self._surroundings = surroundings
        expired = [token for token, shipped in self._shipped.items() if shipped() is None]
        for token in expired:
            del self._shipped[token]
        header = (shipment.token, expired, changed, slot.index, slot.count, star, stoppable)
        try:
            send(self._channel, [pickle.dumps(header)], function, items)
            loaded, results, error = receive(self._stream)
        except (EOFError, OSError):
            worker.companion = None
            raise WorkerCrashed(self._obituary(shipment)) from None
        except BaseException:  # Part of a message is left in the socket.
            worker.companion = None
            self._process.kill()
            self.close()
            raise
        if loaded:
            self._shipped[shipment.token] = weakref.ref(shipment)
        return unpack(results), unpack_error(error) if error else None

    def _obituary(self, shipment: Shipment) -> str:
        self.close()
        code = self._process.returncode
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return (
            f"the process running {name_of(shipment.fn)} (pid {self._process.pid}) {how}. "
            "Later calls get a new one; check the function for crashes and for its use of memory."
        )

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._stream.close()
        self._channel.close()
        self.stop_flag.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def disown(self) -> None:
        """In a forked child: the process is the parent's, and so is the connection to it."""
        self._process.returncode = 0
        with contextlib.suppress(OSError):
            os.close(self._channel.detach())


def _anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # It needs no writable folder.
        return open(os.memfd_create("aiocpu-stop"), "r+b", buffering=0)
    return tempfile.TemporaryFile()
