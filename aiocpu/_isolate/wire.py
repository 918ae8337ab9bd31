"""Messages over the socket between a worker and its companion.

A message is a head, a table of its further parts' sizes, and the parts. A memory map travels as its
file's descriptor. Nothing is read ahead, since a descriptor is lost if a plain read passes it.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import mmap
import os
import socket
import struct
import time
from collections.abc import Callable, Iterable
from typing import Any

from .kept import KEPT, token_of
from .mapped_files import TOO_MANY_FILES, Region, map_file, open_file
from .pickling import Parts

_HEAD = struct.Struct("<IIQ")  # kind, further parts, size of the first
_MAP = struct.Struct("<QQQQ?QI")  # a region, a token to keep it by, an errno
# 66 is SO_RCVTIMEO_NEW, of 32-bit Linux with a 64-bit time_t.
_TIMEVAL = struct.Struct("qq" if socket.SO_RCVTIMEO == 66 else "ll")
_IS_MAP = -1
_GATHER_BYTES = 16 * 1024
_MAX_SEND_BYTES = 1 << 30  # macOS refuses over 2 GiB.
_IN_FLIGHT_SECONDS = 0.01
_SOCKET_BYTES = 4 << 20
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # Programs may restore that signal's default.


class Kind(enum.IntEnum):
    # To the companion
    REQUEST = enum.auto()  # The function follows, unless it is kept there, and then the items.
    PARCEL = enum.auto()
    FORGET = enum.auto()
    GO_ON = enum.auto()
    # One item's outcome. The companion then waits for GO_ON.
    RESULT = enum.auto()
    RAISED = enum.auto()
    UNPICKLABLE = enum.auto()
    # The last answer to a request
    DONE = enum.auto()
    BAD_FUNCTION = enum.auto()
    BAD_ITEMS = enum.auto()


class Channel:
    def __init__(self, connection: socket.socket, *, is_parent: bool) -> None:
        self.on_silence: Callable[[], object] = int  # whenever a wait has outlasted its patience
        self._socket, self._is_parent = connection, is_parent
        self._patience = 0.0
        connection.settimeout(None)
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)

    def set_patience(self, seconds: float) -> None:
        """0 is for ever. Python's own timeout would give the GIL up twice for each call."""
        if seconds != self._patience:
            self._patience = seconds
            timeval = _TIMEVAL.pack(*divmod(round(seconds * 1e6), 1_000_000))
            with contextlib.suppress(OSError):  # macOS refuses once the other side has gone.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
                if self._is_parent:
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)

    def send(self, *messages: tuple[Kind, Parts]) -> None:
        gathered: list[Any] = []
        for kind, parts in messages:
            sizes = [_IS_MAP if isinstance(p, mmap.mmap | OSError) else len(p) for p in parts]
            gathered.append(_HEAD.pack(kind, len(sizes[1:]), sizes[0] if sizes else 0))
            if len(sizes) > 1:
                gathered.append(struct.pack(f"<{len(sizes) - 1}q", *sizes[1:]))
            for part, size in zip(parts, sizes, strict=True):
                if 0 <= size < _GATHER_BYTES:
                    gathered.append(part)
                    continue
                self._write(b"".join(gathered))
                gathered.clear()
                (self._write_map if size == _IS_MAP else self._write)(part)
        self._write(b"".join(gathered))

    def receive(self) -> tuple[int, Parts]:
        """Raise EOFError if the other side has gone."""
        kind, count, size = _HEAD.unpack(self._read(_HEAD.size))
        sizes: Iterable[int] = struct.unpack(f"<{count}q", self._read(8 * count)) if count else ()
        parts: Parts = [self._read(size)]
        parts += [self._read_map() if size == _IS_MAP else self._read(size) for size in sizes]
        return kind, parts

    def _patiently(self, call: Callable[..., Any], *args: Any) -> Any:
        while True:
            try:
                return call(*args)
            except BlockingIOError:
                pass
            except ConnectionError:
                raise EOFError from None
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
                time.sleep(_IN_FLIGHT_SECONDS)  # until others have taken their descriptors
            self.on_silence()

    def _write(self, data: Any) -> None:
        view = memoryview(data)
        while view:
            view = view[self._patiently(self._socket.send, view[:_MAX_SEND_BYTES], _NO_SIGPIPE) :]

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)  # Arrays are built on it in place, and stay writable.
        view = memoryview(buffer)
        while view:
            if not (count := self._patiently(self._socket.recv_into, view)):
                raise EOFError
            view = view[count:]
        return buffer

    def _write_map(self, mapping: Any) -> None:
        try:
            descriptor, region = open_file(mapping)
        except (OSError, ValueError) as error:
            self._write(_MAP.pack(0, 0, 0, 0, 0, 0, getattr(error, "errno", 0) or errno.ENOENT))
            return
        try:
            facts = _MAP.pack(*region, token_of(mapping) if self._is_parent else 0, 0)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
            self._write(
                facts[self._patiently(self._socket.sendmsg, [facts], rights, _NO_SIGPIPE) :]
            )
        finally:
            os.close(descriptor)

    def _read_map(self) -> mmap.mmap | OSError:
        data, descriptors, _, _ = self._patiently(socket.recv_fds, self._socket, _MAP.size, 1)
        try:
            *region, token, failure = _MAP.unpack(data + self._read(_MAP.size - len(data)))
            try:
                if not descriptors:  # The kernel drops one for which this process has no room.
                    raise OSError(failure or errno.EMFILE, os.strerror(failure or errno.EMFILE))
                mapping = map_file(descriptors[0], Region(*region))
            except (OSError, ValueError) as error:
                cure = TOO_MANY_FILES * (getattr(error, "errno", 0) == errno.EMFILE)
                return OSError(f"a memory map could not be passed to a process: {error}. {cure}")
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        if token:  # Mapping it anew for each job would fault all its pages in again.
            KEPT[token] = mapping
        return mapping

    def close(self) -> None:
        """The other side sees the end, even if a forked child holds a copy."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def disown(self) -> None:
        """In a forked child."""
        with contextlib.suppress(OSError):
            os.close(self._socket.detach())
