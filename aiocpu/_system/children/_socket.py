"""POSIX: the stream between a worker and its companion is a socket, which can carry descriptors.

Nothing is read ahead, since a descriptor is lost if a plain read passes it.
"""

import contextlib
import errno
import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Any

assert sys.platform != "win32"

# 66 is SO_RCVTIMEO_NEW, of 32-bit Linux with a 64-bit time_t. On macOS the second field is an int
# and its padding, which a little-endian long fills alike.
_TIMEVAL = struct.Struct("qq" if socket.SO_RCVTIMEO == 66 else "ll")
_MAX_CALL_BYTES = 1 << 30  # macOS refuses to send or receive over 2 GiB at once.
_BUFFER_BYTES = 4 << 20  # macOS begins with 8 KiB.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # Programs may restore that signal's default.
# Linux has too many descriptors in flight. macOS has a full buffer, or has dropped a descriptor for
# which the receiver has no room, and kept the bytes.
_TRY_AGAIN = (errno.ETOOMANYREFS, errno.EMSGSIZE)
_TRY_AGAIN_SECONDS = 0.01


class Link:
    """One end of the stream. Its reads and writes raise EOFError if the other side has gone."""

    def __init__(self, connection: socket.socket, *, is_parent: bool) -> None:
        self.on_silence: Callable[[], object] = int  # whenever a wait has outlasted its patience
        self._socket, self._is_parent = connection, is_parent
        self._patience = 0.0
        connection.settimeout(None)
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)

    def set_patience(self, seconds: float) -> None:
        """0 is for ever. Python's own timeout would give the GIL up twice for each call."""
        if seconds != self._patience:
            self._patience = seconds
            timeval = _TIMEVAL.pack(*divmod(round(seconds * 1e6), 1_000_000))
            with contextlib.suppress(OSError):  # macOS refuses once the other side has gone.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
                if self._is_parent:
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)

    def write(self, data: Any) -> None:
        """Send all of it."""
        view = memoryview(data)
        while view:
            view = view[self._patiently(self._socket.send, view[:_MAX_CALL_BYTES], _NO_SIGPIPE) :]

    def read(self, size: int) -> bytearray:
        """Exactly that much. Arrays are built on it in place, and stay writable."""
        buffer = bytearray(size)
        view, most = memoryview(buffer), _MAX_CALL_BYTES
        while view:
            room = view if size <= most else view[:most]
            if not (count := self._patiently(self._socket.recv_into, room)):
                raise EOFError
            view = view[count:]
        return buffer

    def write_with(self, data: bytes, descriptor: int) -> None:
        """Send ``data``, and a copy of the descriptor."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
        self.write(data[self._patiently(self._socket.sendmsg, [data], rights, _NO_SIGPIPE) :])

    def read_with(self, size: int, closer: contextlib.ExitStack) -> tuple[bytes, int | None]:
        """The data and the descriptor, unless none was sent or this process has no room for it."""
        data, descriptors, _, _ = self._patiently(socket.recv_fds, self._socket, size, 1)
        for descriptor in descriptors:
            closer.callback(os.close, descriptor)
        return data + self.read(size - len(data)), descriptors[0] if descriptors else None

    def _patiently(self, call: Callable[..., Any], *args: Any) -> Any:
        while True:
            try:
                return call(*args)
            except BlockingIOError:
                pass
            except OSError as error:
                if isinstance(error, ConnectionError) or error.errno == errno.ENOTCONN:
                    raise EOFError from None
                if error.errno not in _TRY_AGAIN:
                    raise
                time.sleep(_TRY_AGAIN_SECONDS)
            self.on_silence()

    def close(self) -> None:
        """The other side sees the end, even if a forked child holds a copy."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def leave_open(self) -> None:
        """To the process's very end, so that the parent sees the end when there is an exit code."""
        self._socket.detach()

    def disown(self) -> None:
        """In a forked child."""
        with contextlib.suppress(OSError):
            os.close(self._socket.detach())
