"""Windows: the stream between a worker and its companion is a named pipe.

An overlapped read or write stays pending while its wait times out, so a silence loses nothing.
Unlike a loopback socket, a pipe needs no port, and keeps what was written by a process that dies.
"""

import _winapi
import contextlib
import math
import os
import sys
from collections.abc import Callable
from typing import Any

assert sys.platform == "win32"

_BUFFER_BYTES = 1 << 20
_READ_AHEAD_BYTES = 16 * 1024
_LOCAL_BYTE_STREAM = 0x8  # PIPE_REJECT_REMOTE_CLIENTS; the other modes that we want are 0
_GONE = (109, 232, 233)  # broken, being closed, not connected


def open_pipe() -> tuple[int, int]:
    """Both ends, which no child inherits. It takes one client, so nobody else can connect."""
    name, overlapped = rf"\\.\pipe\aiocpu-{os.urandom(16).hex()}", _winapi.FILE_FLAG_OVERLAPPED
    mode = _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE | overlapped
    server = _winapi.CreateNamedPipe(
        name, mode, _LOCAL_BYTE_STREAM, 1, _BUFFER_BYTES, _BUFFER_BYTES, 0, _winapi.NULL
    )
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    try:
        return server, _winapi.CreateFile(
            name, access, 0, _winapi.NULL, _winapi.OPEN_EXISTING, overlapped, _winapi.NULL
        )
    except BaseException:
        _winapi.CloseHandle(server)
        raise


class Link:
    """One end of the stream, with the methods of `_socket.Link` but for descriptors."""

    def __init__(self, handle: int, far_end: int | None = None) -> None:
        """``far_end`` is for the other process to copy, and is closed once that has spoken.

        Until then its death shows only as silence.
        """
        self._far_end = far_end
        self.on_silence: Callable[[], object] = int
        self._handle = handle
        self._milliseconds: int = _winapi.INFINITE
        self._ahead = memoryview(b"")

    def set_patience(self, seconds: float) -> None:
        """0 is for ever."""
        self._milliseconds = math.ceil(seconds * 1000) or _winapi.INFINITE

    def write(self, data: Any) -> None:
        """Send all of it."""
        view = memoryview(data)
        while view:
            view = view[self._patiently(_winapi.WriteFile, view[:_BUFFER_BYTES])[0] :]

    def read(self, size: int) -> bytearray:
        """Exactly that much."""
        buffer = bytearray(size)
        view = memoryview(buffer)
        while view:
            if not self._ahead:
                most = min(max(len(view), _READ_AHEAD_BYTES), _BUFFER_BYTES)
                self._ahead = memoryview(self._patiently(_winapi.ReadFile, most)[1].getbuffer())
                self.close_far_end()
            count = min(len(view), len(self._ahead))
            view[:count] = self._ahead[:count]
            view, self._ahead = view[count:], self._ahead[count:]
        return buffer

    def _patiently(self, begin: Callable[..., Any], what: object) -> tuple[int, Any]:
        """Return how many bytes were moved, and the finished operation."""
        try:
            operation, state = begin(self._handle, what, overlapped=True)
            try:
                while state == _winapi.ERROR_IO_PENDING and (
                    _winapi.WaitForSingleObject(operation.event, self._milliseconds)
                    == _winapi.WAIT_TIMEOUT
                ):
                    self.on_silence()
            except BaseException:
                operation.cancel()
                with contextlib.suppress(OSError):  # Until it ends, the kernel may use its buffer.
                    operation.GetOverlappedResult(True)
                raise
            return operation.GetOverlappedResult(True)[0], operation
        except OSError as error:
            if error.winerror in _GONE:
                raise EOFError from None
            raise

    def close(self) -> None:
        """The other side sees the end."""
        handle, self._handle = self._handle, _winapi.NULL
        if handle:
            _winapi.CloseHandle(handle)

    def close_far_end(self) -> None:
        """Not while the other process may yet copy it, when its number could be another's."""
        handle, self._far_end = self._far_end, None
        if handle:
            _winapi.CloseHandle(handle)

    def leave_open(self) -> None:
        """Only `close` and the process's end close it."""

    def disown(self) -> None:
        """Windows has no fork."""
