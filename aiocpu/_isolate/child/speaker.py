"""In a companion: the link's use by any thread that logs, while the main thread runs items."""

from __future__ import annotations

import threading

from ..pickles.pickling import Parts
from ..protocol.wire import Kind, Wire


class Speaker:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        # Re-entrant, since a finalizer or a signal handler may log in the middle of a message.
        self._lock = threading.RLock()
        self._is_free = False  # whether the parent is listening, and no message is under way

    def set_listening(self, is_listening: bool) -> None:
        """The parent listens from sending a request's items until its last answer."""
        with self._lock:
            self._is_free = is_listening

    def send_record(self, data: bytes) -> bool:
        with self._lock:
            if not self._is_free:
                return False
            try:
                self._is_free = False
                self._wire.send((Kind.LOG, [data]))
            finally:
                self._is_free = True
        return True

    def send_outcome(self, kind: Kind, parts: Parts) -> None:
        """Return once the parent has said to go on."""
        with self._lock:
            self._is_free = False
            self._wire.send((kind, parts))
            self._wire.receive()
            self._is_free = True
