"""macOS, and any other POSIX system that has no module of its own."""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker, util
from typing import IO, Any

from ..locking import lock_between_forks

assert sys.platform != "win32"

from ._spawn import spawn  # noqa: E402 - On Windows, type checkers find it empty.

CAN_FIND_MAPS = False  # If not, `open_mapped_file` can never tell.
# Whether a process begins with its starter's priority, and can be pinned by its id.
IS_LIKE_A_THREAD = False

_SERVICE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

_starting_tracker = lock_between_forks()


def anonymous_file(size: int) -> IO[bytes]:
    """A file without a name, which goes with its last descriptor or map."""
    import tempfile  # It brings shutil and the compressors along, which most programs never need.

    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)
    return file


def open_file(path: str, flags: int) -> int:
    """A descriptor for a file that is mapped already. ``flags`` is O_RDONLY or O_RDWR."""
    return os.open(path, flags)


def identify_file(descriptor: int, path: str | None) -> tuple[int, int]:
    """Its device, and a number that no other file there has. ``path`` has opened it, if known."""
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def open_mapped_file(address: int, flags: int) -> tuple[int, int, str | None] | None:
    """The file that is mapped there: a descriptor, the offset, and its path if that opens it.

    None if the map is private, or has no file. It raises NotImplementedError if it cannot tell.
    """
    raise NotImplementedError


def shared_address_test() -> Callable[[int], bool] | None:
    """A test of whether an address is now in a writable shared map. None if it cannot tell."""
    return None


def die_with(parent: int) -> None:
    """End this process when ``parent`` does, even in the middle of a call that holds the GIL.

    The parent has the other end of multiprocessing's pipe, and writes no more to it. The kernel
    reports its closing with SIGIO, which macOS ignores by default. So C's `_exit` is the handler.
    """
    process, libc = multiprocessing.parent_process(), ctypes.CDLL(None)
    assert process is not None
    pipe = process.sentinel
    libc.signal(signal.SIGIO, libc._exit)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    if not process.is_alive():
        os._exit(1)


def leave_signals_to_the_parent() -> Callable[[], None]:
    """A service manager signals every process of a service, and the parent may then drain its work.

    If the signal ends the parent, this process ends with it. Programs that it starts would inherit
    SIG_IGN, and Python's own handler would break `_thread.interrupt_main`. So the handler is a
    harmless C function. Python does not know of it, so the result is a function that sets it again.
    """
    libc = ctypes.PyDLL(None)
    set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
        ("signal", libc)
    )
    numbers = {n for n in _SERVICE_SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
    former = {number: set_handler(number, libc.getpid) for number in numbers}
    own = {number: signal.getsignal(number) for number in numbers}
    forking = threading.local()

    def renew() -> None:
        for number in numbers:
            if signal.getsignal(number) == own[number]:
                set_handler(number, libc.getpid)

    # A forked child, such as a pool's, must heed `terminate()`, however soon that comes.
    def hold_back() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def let_through() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        while former:
            number, handler = former.popitem()
            if signal.getsignal(number) == own[number]:  # Else a function has set its own.
                set_handler(number, handler)
        let_through()

    os.register_at_fork(before=hold_back, after_in_parent=let_through, after_in_child=restore)
    return renew


def start_tracker() -> int:
    """Start multiprocessing's resource tracker, unless it is running. Return its descriptor.

    multiprocessing has no way to do that without a fork (see `_spawn`). So for this one call, the
    function by which it starts programs is ours.
    """
    caller = threading.get_ident()

    def start(path: Any, command: Any, passed: Any) -> int:
        is_ours = threading.get_ident() == caller
        pid = spawn(command, passed, os.environ.copy(), is_apart=False) if is_ours else None
        return by_fork(path, command, passed) if pid is None else pid

    with _starting_tracker:
        by_fork = util.spawnv_passfds
        vars(util)["spawnv_passfds"] = start
        try:
            descriptor = resource_tracker.getfd()
        finally:
            vars(util)["spawnv_passfds"] = by_fork
    assert descriptor is not None
    return descriptor


def describe_exit(code: int) -> str:
    """How a process ended, as a predicate. ``code`` is negative if that was not its own choice."""
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def identify_folder() -> object:
    """The working folder. Not by name, which a new folder may take over."""
    with contextlib.suppress(OSError):
        status = os.stat(".")
        return status.st_dev, status.st_ino
    return None


class Folder:
    """The folder in which each of a companion's requests begins."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def stay(self) -> None:
        """The present folder is the one to come back to."""
        before, self._descriptor = self._descriptor, None
        with contextlib.suppress(OSError):
            if before is not None:
                os.close(before)
            self._descriptor = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))

    def come_back(self) -> None:
        """An item may have left it, unknown to the parent."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.fchdir(self._descriptor)

    def vacate(self) -> None:
        """Until `come_back`, keep nobody from deleting it. Here, being in it does not."""
