"""Read a request ahead of the app, in order to see a disconnect behind its body."""

from __future__ import annotations

import asyncio
from collections import deque

from ._messages import Message, Receive, header

_READ_AHEAD_BYTES = 1 << 20
_MESSAGE_OVERHEAD_BYTES = 256  # So that tiny messages fill the allowance too.


def _size(message: Message) -> int:
    return len(message.get("body", b"")) + _MESSAGE_OVERHEAD_BYTES


class Inbox:
    """The only reader of the server's messages. It keeps them for the app, in order."""

    def __init__(self, scope: Message, receive: Receive) -> None:
        self._receive = receive
        self._messages: deque[Message] = deque()
        self._bytes = 0
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._is_closed = False
        # Reading makes the server send "100 Continue", which is the app's decision.
        self._may_read = b"100-continue" not in (header(scope, b"expect") or b"").lower()

    def allow_reading(self) -> None:
        if not self._may_read:
            self._may_read = True
            self._changed.set()

    def close(self) -> None:
        """Nothing reads ahead any more, but a background task may still want the body."""
        self._is_closed = True
        self._changed.set()

    async def read_ahead(self) -> bool:
        """Return True at the disconnect, or False if the server's ``receive`` fails."""
        while not self._may_read:
            await self._next_change()
        body_has_ended = False
        while True:
            try:
                message = await self._receive()
            except Exception as error:
                self._error = error
                self._changed.set()
                return False
            self._messages.append(message)
            self._bytes += _size(message)
            self._changed.set()
            if message["type"] == "http.disconnect":
                return True
            if not body_has_ended and not message.get("more_body"):
                body_has_ended = True  # Only the disconnect should follow, so read on regardless.
                continue
            while self._bytes > _READ_AHEAD_BYTES:
                await self._next_change()

    async def receive(self) -> Message:
        self.allow_reading()
        while not self._messages:
            if self._error is not None:
                raise self._error
            if self._is_closed:
                return await self._receive()
            await self._next_change()
        if self._messages[0]["type"] == "http.disconnect":
            return self._messages[0]
        message = self._messages.popleft()
        self._bytes -= _size(message)
        self._changed.set()
        return message

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
