"""In a companion: the link's use by any thread that logs, while the main thread runs items."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from ..pickles.pickling import Parts
from ..protocol.wire import Kind, Wire

# A shorter message is written whole or not at all. A signal handler that raised in the middle of a
# longer one would garble the link, so another thread writes that.
_WHOLE_BYTES = 8000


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
                if len(data) < _WHOLE_BYTES:
                    self._write(data)
                else:
                    with ThreadPoolExecutor(1) as unsignalled:  # Leaving it waits, in any case.
                        unsignalled.submit(self._write, data).result()
            finally:
                self._is_free = True
        return True

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(EOFError):  # The main thread will find that out too.
            self._wire.send((Kind.LOG, [data]))

    def send_outcome(self, kind: Kind, parts: Parts) -> None:
        """Return once the parent has said to go on."""
        with self._lock:
            self._is_free = False
            self._wire.send((kind, parts))
            self._wire.receive()
            self._is_free = True
