"""A FastAPI response that sends the items of a stream or a pipeline as they come."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from fastapi.responses import StreamingResponse


class BlockResponse(StreamingResponse):
    """It sends nothing before the first item, so an early error or `Overloaded` sets the status.

    It leaves noticing that the client has gone to ``PowerMiddleware(cancel_on_disconnect=True)``,
    and so the request's body can still be read while it is being sent.
    """

    def __init__(
        self,
        block: AbstractAsyncContextManager[AsyncIterator[Any]],
        encode: Callable[[Any], str],
        media_type: str,
        last: str = "",
    ) -> None:
        super().__init__((), media_type=media_type, headers={"Cache-Control": "no-store"})
        self._block, self._encode, self._last = block, encode, last

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_text(text: str, *, more: bool) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async with self._block as items:
            item = await anext(items, None)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while item is not None:
                await send_text(self._encode(item), more=True)
                item = await anext(items, None)
        await send_text(self._last, more=False)
