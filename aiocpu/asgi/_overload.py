"""Answer `Overloaded` with 503.

A framework's last resort sends a 500 and then raises the error again. Only that second step tells
it from a 500 that the app means, so a 500 that may be of this kind is held back for a moment.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections import deque
from typing import Self

from .._errors import Overloaded
from ._messages import BODY, INFORMATIONAL, START, Message, Send, header
from ._tasks import stop

_REFUSAL = b"Overloaded. Retry later.\n"
_TRY_AGAIN_LATER = 1013

_MOST_HELD_MESSAGES = 4
# An error takes a few iterations of the loop to cross each middleware that has a task of its own.
_HOLD_ITERATIONS = 64
# For clean-up on the error's way out. Only a 500 sent while handling an overload waits for this.
_HOLD_SECONDS = 0.1


def _overloads(error: BaseException | None) -> list[Overloaded]:
    """The overloads in ``error``, if it consists of nothing else."""
    if isinstance(error, BaseExceptionGroup):
        parts = [_overloads(part) for part in error.exceptions]
        return [overload for part in parts for overload in part] if all(parts) else []
    return [error] if isinstance(error, Overloaded) else []


class OverloadGuard:
    """Surrounds the app, which must respond through `send`."""

    def __init__(self, scope: Message, send: Send, retry_after: int) -> None:
        self._scope = scope
        self._send = send
        self._retry_after = retry_after
        self._has_begun = False
        self._held: _HeldResponse | None = None

    async def send(self, message: Message) -> None:
        if not self._has_begun and message["type"] not in INFORMATIONAL:
            self._has_begun = True
            if message["type"] == START and message["status"] == 500:
                self._held = _HeldResponse.if_suspect(message, self._send)
                if self._held is not None:
                    return
        await (self._send if self._held is None else self._held.send)(message)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        overloads = _overloads(error)
        refuse = bool(overloads) and not self._has_begun
        if self._held is not None:
            refuse = self._held.reports(overloads)
            await self._held.close(deliver=not refuse and isinstance(error, Exception | None))
        if refuse:
            with contextlib.suppress(OSError):  # The client has left.
                await self._refuse()
        return refuse

    async def _refuse(self) -> None:
        prefix = ""
        if self._scope["type"] == "websocket":
            if "websocket.http.response" not in (self._scope.get("extensions") or ()):
                await self._send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
                return
            prefix = "websocket."
        headers = [
            (b"retry-after", b"%d" % self._retry_after),
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", b"%d" % len(_REFUSAL)),
        ]
        body = b"" if self._scope.get("method") == "HEAD" else _REFUSAL
        await self._send({"type": prefix + START, "status": 503, "headers": headers})
        await self._send({"type": prefix + BODY, "body": body})


class _HeldResponse:
    """A 500 that the server has not seen yet. It goes out by itself if the app carries on."""

    @classmethod
    def if_suspect(cls, start: Message, send: Send) -> Self | None:
        error = sys.exception()  # What our callers are handling.
        if causes := _overloads(error):
            return cls(start, send, causes)
        # Middleware may relay the page from the task that has the error. It then comes in pieces,
        # but unlike a stream has a length, unless it was compressed on the way.
        if error is None and (
            header(start, b"content-length") or header(start, b"content-encoding")
        ):
            return cls(start, send, [])
        return None

    def __init__(self, start: Message, send: Send, causes: list[Overloaded]) -> None:
        self._send = send
        self._causes = causes
        self._messages: deque[Message] = deque([dict(start)])
        self._is_whole = self._is_released = False
        self._sending = asyncio.Lock()
        self._failure: Exception | None = None
        self._timer = asyncio.create_task(self._release_soon())

    def reports(self, overloads: list[Overloaded]) -> bool:
        """Whether this is the error page for ``overloads``, and can still be replaced."""
        if self._is_released or not self._is_whole or not overloads:
            return False
        return not self._causes or any(cause in overloads for cause in self._causes)

    async def send(self, message: Message) -> None:
        if self._can_hold(message):
            self._messages.append(dict(message))
            self._is_whole = not message.get("more_body")
        else:
            await self._release()
            await self._send(message)

    async def close(self, *, deliver: bool) -> None:
        try:
            if deliver:
                with contextlib.suppress(OSError):  # The client has left.
                    await self._release()
        finally:
            self._causes = []
            await stop(self._timer)

    def _can_hold(self, message: Message) -> bool:
        count = len(self._messages)
        if self._is_released or message["type"] != BODY or count >= _MOST_HELD_MESSAGES:
            return False
        is_relayed = count > 1 or bool(message.get("more_body"))
        return is_relayed or bool(self._causes)

    async def _release_soon(self) -> None:
        for _ in range(_HOLD_ITERATIONS):
            await asyncio.sleep(0)
        if self._causes:
            await asyncio.sleep(_HOLD_SECONDS)
        with contextlib.suppress(Exception):  # It is kept for the app's next message, or its end.
            await self._release()

    async def _release(self) -> None:
        self._is_released = True
        async with self._sending:
            if self._failure is not None:
                raise self._failure
            try:
                while self._messages:
                    await self._send(self._messages.popleft())
            except Exception as error:
                self._failure = error
                raise
