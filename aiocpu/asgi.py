"""ASGI middleware that gives each request a power mode. It depends on no framework."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from ._checks import require_sync, whole_number
from ._errors import Overloaded
from .power import PowerMode
from .runtime import Runtime

__all__ = ["PowerMiddleware"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]

# How much of a request body is read ahead of the app, in order to see a disconnect behind it.
_READ_AHEAD_BYTES = 1 << 20


class PowerMiddleware:
    """Run each request, its streamed body included, in the mode that ``choose(scope)`` returns.

    None leaves the mode alone. `Overloaded` becomes 503 with ``Retry-After``, if the response has
    not begun. With ``cancel_on_disconnect``, an HTTP request is cancelled when its client leaves.
    """

    def __init__(
        self,
        app: _App,
        runtime: Runtime,
        choose: Callable[[_Message], PowerMode | str | None] | None = None,
        *,
        cancel_on_disconnect: bool = False,
        retry_after: int = 1,
    ) -> None:
        if choose is not None:
            require_sync(choose, "choose")
        self.app = app
        self._runtime = runtime
        self._choose = choose
        self._cancel_on_disconnect = cancel_on_disconnect
        self._retry_after = whole_number("retry_after", retry_after, 0)

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        is_request = scope["type"] in ("http", "websocket")
        mode = self._choose(scope) if self._choose is not None and is_request else None
        with contextlib.nullcontext() if mode is None else self._runtime.power(mode):
            if scope["type"] == "http":
                await self._serve_http(scope, receive, send)
            else:
                await self.app(scope, receive, send)

    async def _serve_http(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        response = _Response(send)
        try:
            if self._cancel_on_disconnect:
                await _until_disconnect(self.app, scope, receive, response)
            else:
                await self.app(scope, receive, response.send)
        except Exception as error:
            if response.has_begun or not _is_overload(error):
                raise
            body = b"Overloaded. Retry later.\n"
            headers = [
                (b"retry-after", b"%d" % self._retry_after),
                (b"content-type", b"text/plain; charset=utf-8"),
                (b"content-length", b"%d" % len(body)),
            ]
            await send({"type": "http.response.start", "status": 503, "headers": headers})
            await send({"type": "http.response.body", "body": body})


def _is_overload(error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):
        return all(map(_is_overload, error.exceptions))
    return isinstance(error, Overloaded)


class _Response:
    def __init__(self, send: _Send) -> None:
        self._send = send
        self.has_begun = self.is_complete = False

    async def send(self, message: _Message) -> None:
        self.has_begun = True
        # Set before sending: from then on, servers report a disconnect to whoever receives.
        if message["type"] != "http.response.start" and not message.get("more_body"):
            self.is_complete = True
        await self._send(message)


class _Inbox:
    """The only reader of the server's messages. It keeps them for the app, in order."""

    def __init__(self, receive: _Receive) -> None:
        self._receive = receive
        self._messages: deque[_Message] = deque()
        self._bytes = 0
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def read_until_disconnect(self, on_disconnect: Callable[[], None]) -> None:
        try:
            while (message := await self._receive())["type"] != "http.disconnect":
                self._messages.append(message)
                self._bytes += len(message.get("body", b""))
                self._changed.set()
                while self._bytes > _READ_AHEAD_BYTES and message.get("more_body"):
                    await self._next_change()
            self._messages.append(message)
            on_disconnect()
        except Exception as error:
            self._error = error
        self._changed.set()

    async def receive(self) -> _Message:
        while not self._messages:
            if self._error is not None:
                raise self._error
            await self._next_change()
        if self._messages[0]["type"] == "http.disconnect":
            return self._messages[0]
        message = self._messages.popleft()
        self._bytes -= len(message.get("body", b""))
        self._changed.set()
        return message


async def _until_disconnect(
    app: _App, scope: _Message, receive: _Receive, response: _Response
) -> None:
    import anyio

    inbox, work = _Inbox(receive), anyio.CancelScope()

    def on_disconnect() -> None:
        if not response.is_complete:  # What runs after the response is the app's own business.
            work.cancel()

    reader = asyncio.create_task(inbox.read_until_disconnect(on_disconnect))
    try:
        with work:
            await app(scope, inbox.receive, response.send)
    finally:
        reader.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([reader])
