"""Pickle objects for the other side of a socket, with large buffers sent as they lie in memory."""

from __future__ import annotations

import io
import pickle
import socket
import struct
import weakref
from typing import Any

import cloudpickle

Parts = list[bytes | memoryview]

_OUT_OF_BAND_BYTES = 16 * 1024  # Below this, a copy is cheaper than another system call.

# Classes that travel by value (from scripts and functions) go home by number. Unpickling a copy
# there would overwrite the original's methods with ones bound to copied globals.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def _sent_class(number: int) -> type:
    return _sent_classes[number]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: Parts) -> None:
        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes >= _OUT_OF_BAND_BYTES:
                buffers.append(raw)
            return raw.nbytes < _OUT_OF_BAND_BYTES

        super().__init__(file, protocol=5, buffer_callback=keep_in_band)
        self.by_value: list[tuple[int, type]] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in _received_classes:
            return _sent_class, (_received_classes[obj],)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self.by_value.append((id(obj), obj))
        return reduced


def pack(obj: object, *, outbound: bool) -> Parts:
    """``outbound`` is from the parent to a companion."""
    file = io.BytesIO()
    buffers: Parts = []
    pickler = _Pickler(file, buffers)
    pickler.dump(obj)
    classes = list(pickler.by_value) if outbound else []
    _sent_classes.update(classes)
    pickler.dump(classes)
    return [file.getvalue(), *buffers]


def unpack(parts: Parts) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
    obj = unpickler.load()
    for number, cls in unpickler.load():
        _received_classes[cls] = number
    return obj


def can_pack(obj: object) -> bool:
    try:
        pack(obj, outbound=False)
    except Exception:
        return False
    return True


def send(channel: socket.socket, *groups: Parts) -> None:
    """Send several packed objects as one message, so that each can fail to unpack on its own."""
    sizes = pickle.dumps([[len(part) for part in parts] for parts in groups])
    small: Parts = [struct.pack("I", len(sizes)), sizes]
    for part in (part for parts in groups for part in parts):
        if len(part) < _OUT_OF_BAND_BYTES:
            small.append(part)
        else:
            channel.sendall(b"".join(small))
            small.clear()
            channel.sendall(part)
    if small:
        channel.sendall(b"".join(small))


def receive(stream: io.BufferedReader) -> list[Parts]:
    """Raise EOFError if the other side has gone."""

    def exactly(size: int) -> memoryview:
        buffer = bytearray(size)  # Arrays are built on it in place, and stay writable.
        if stream.readinto(buffer) != size:
            raise EOFError
        return memoryview(buffer)

    (length,) = struct.unpack("I", exactly(4))
    return [[exactly(size) for size in sizes] for sizes in pickle.loads(exactly(length))]
