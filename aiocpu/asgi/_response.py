"""A streamed response for Starlette and FastAPI, whose status waits for its first item."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from starlette.background import BackgroundTask
from starlette.responses import Response

from .._checks import brief, require_sync
from ._disconnect import SERVER, until_disconnect
from ._messages import BODY, START, Message, Receive, Send, header
from ._server import Server

T = TypeVar("T")

_END: Any = object()
_UNREAD_BODY = (
    "this request's body was still arriving when its BlockResponse began, and watching for the "
    "client's leaving would lose it. Read the body before responding, or add "
    "aiocpu.asgi.PowerMiddleware, which keeps it for the app."
)


class BlockResponse(Response):
    """Send the items of a stream, a pipeline or an async generator, each as ``encode(item)``.

    The block is entered, and its first item awaited, before anything is sent. So `Overloaded` or an
    early error still sets the status. However the response ends, even by the client's leaving, the
    block is left before the request is over. ``last`` is sent after the final item.
    """

    def __init__(
        self,
        block: AbstractAsyncContextManager[AsyncIterator[T]] | AsyncGenerator[T, None],
        encode: Callable[[T], str | bytes] | None = None,
        media_type: str | None = None,
        last: str | bytes = b"",
        *,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        background: BackgroundTask | None = None,
    ) -> None:
        if isinstance(block, AsyncGenerator):
            block = contextlib.aclosing(block)
        elif not isinstance(block, AbstractAsyncContextManager):
            raise TypeError(
                f"block={brief(block)} cannot be used in `async with`. Pass a stream or a pipeline "
                "that you have not entered, such as runtime.stream(fn), or an async generator."
            )
        if isinstance(encode, str):
            raise TypeError(f"encode={brief(encode)} is text. Pass a media type as media_type=.")
        if encode is not None:
            require_sync(encode, "encode")
        self._block: AbstractAsyncContextManager[AsyncIterator[Any]] = block
        self._encode: Callable[[Any], Any] | None = encode
        named = re.search(r"charset=\"?([\w-]+)", media_type or "", re.IGNORECASE)
        self.charset = named[1] if named else self.charset
        self._last = self._as_bytes(last or b"", "last", "Pass")
        # Not the base's `__init__`, which would declare a length of zero.
        self.status_code, self.background = status_code, background
        self.media_type = media_type or self.media_type
        self.init_headers(headers)
        self.headers.setdefault("cache-control", "no-store")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Send it, and then run the background tasks."""
        if scope["type"] != "http" or scope.get(SERVER, ...) is None:
            await self._stream(scope, receive, send)
        elif SERVER in scope:
            await until_disconnect(self._stream, scope, scope[SERVER], send)
        else:
            await self._stream_without_middleware(scope, receive, send)
        if self.background is not None:
            await self.background()

    async def _stream(self, scope: Message, receive: Receive, send: Send) -> None:
        async with self._block as items:
            body = await self._next_body(items)
            await send({"type": START, "status": self.status_code, "headers": self.raw_headers})
            while body is not None:
                await send({"type": BODY, "body": body, "more_body": True})
                # `send` need not wait, nor need a generator. Nothing else would run meanwhile.
                await asyncio.sleep(0)
                body = await self._next_body(items)
        await send({"type": BODY, "body": self._last, "more_body": False})

    async def _next_body(self, items: AsyncIterator[Any]) -> bytes | None:
        if (item := await anext(items, _END)) is _END:
            return None
        if self._encode is None:
            return self._as_bytes(item, "the item", "Pass encode=, a function that turns each into")
        return self._as_bytes(self._encode(item), "encode's result", "Have it return")

    def _as_bytes(self, piece: object, what: str, cure: str) -> bytes:
        if isinstance(piece, str):
            return piece.encode(self.charset)
        if isinstance(piece, bytes | bytearray | memoryview):
            return bytes(piece)
        raise TypeError(f"a response cannot send {what}, {brief(piece)}. {cure} str or bytes.")

    async def _stream_without_middleware(
        self, scope: Message, receive: Receive, send: Send
    ) -> None:
        """Servers tell of a client's leaving only through ``receive``, behind the request's body.

        What we take of that body is gone, and the block may be reading it too. A body that comes
        whole is dropped, as Starlette's own streamed response drops it. A part of one is an error.
        """
        length, has_lost_body = header(scope, b"content-length"), False
        is_chunked = bool(header(scope, b"transfer-encoding"))

        async def receive_beside_the_block() -> Message:
            nonlocal has_lost_body
            message = await receive()
            size = len(message.get("body", b""))
            is_part = is_chunked or (size and length != b"%d" % size)
            if message["type"] == "http.request" and is_part:
                has_lost_body = True
                return {"type": "http.disconnect"}  # which stops the block
            return message

        async def send_unless_lost(message: Message) -> None:
            if not has_lost_body:
                await send(message)

        server = Server(receive_beside_the_block, send_unless_lost)
        await until_disconnect(self._stream, scope, server, server.send)
        if has_lost_body:
            raise RuntimeError(_UNREAD_BODY)
