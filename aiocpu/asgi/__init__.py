"""ASGI middleware that gives each request a power mode, and a streamed response.

The middleware depends on no framework. The response is Starlette's kind, and is loaded on use.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._checks import brief, flag, require_sync, whole_number
from .._default import default_runtime
from .._exports import on_demand
from ..power import PowerMode
from ..runtime import Runtime
from ._disconnect import SERVER, until_disconnect
from ._messages import App, Message, Receive, Send
from ._overload import OverloadGuard
from ._server import Server

__all__ = ["BlockResponse", "PowerMiddleware"]

if TYPE_CHECKING:
    from ._response import BlockResponse
else:
    __getattr__, __dir__ = on_demand(globals(), {"BlockResponse": "._response"})


class PowerMiddleware:
    """Run each request, its streamed body included, in the mode that ``choose(scope)`` returns.

    None leaves the mode alone. The mode is set on ``runtime``, or else on the default runtime. If
    the response has not begun, `Overloaded` becomes a 503 that asks the client to retry after
    ``retry_after`` seconds. With ``cancel_on_disconnect``, an HTTP request is cancelled when its
    client leaves.
    """

    def __init__(
        self,
        app: App,
        runtime: Runtime | None = None,
        choose: Callable[[Message], PowerMode | str | None] | None = None,
        *,
        cancel_on_disconnect: bool = False,
        retry_after: int = 1,
    ) -> None:
        if runtime is not None and not hasattr(runtime, "power"):
            raise TypeError(
                f"runtime={brief(runtime)} is not a Runtime. Pass one or omit it, and pass a "
                "function as choose=."
            )
        if choose is not None:
            require_sync(choose, "choose")
        self.app = app
        self._runtime = runtime
        self._choose = choose
        self._cancel_on_disconnect = flag("cancel_on_disconnect", cancel_on_disconnect)
        self._retry_after = whole_number("retry_after", retry_after, 0)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Serve an HTTP request or a websocket. Other scopes, such as lifespan, pass through."""
        if scope["type"] not in ("http", "websocket"):
            await self.app(scope, receive, send)
            return
        mode = None if self._choose is None else self._choose(scope)
        server = Server(receive, send)
        runtime = self._runtime or default_runtime()
        block = contextlib.nullcontext() if mode is None else runtime.power(mode)
        async with block, OverloadGuard(scope, server.send, self._retry_after) as guard:
            if self._cancel_on_disconnect and scope["type"] == "http":
                scope[SERVER] = None
                await until_disconnect(self.app, scope, server, guard.send)
            else:
                scope.setdefault(SERVER, server)
                await self.app(scope, server.receive, guard.send)
