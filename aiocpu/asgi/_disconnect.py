"""Stop an HTTP request when its client leaves."""

from __future__ import annotations

import asyncio
import contextlib

from ._cancellation import Cancellation
from ._messages import BODY, INFORMATIONAL, START, App, Message, Progress, Send
from ._server import Server
from ._tasks import stop

# A key of the scope. It has the middleware's `Server`, or None if that watches the client itself.
SERVER = "aiocpu.server"

_CLIENT_CLOSED_REQUEST = 499


async def until_disconnect(app: App, scope: Message, server: Server, send: Send) -> None:
    inbox, response = server.open_inbox(scope), Progress(scope)
    has_begun = has_paused = False
    app_knows = False  # That its client has left.

    async def watched_receive() -> Message:
        nonlocal app_knows, has_paused
        message = await inbox.receive()
        if message["type"] == "http.disconnect":
            # Frameworks turn this message into an error, so a cancellation that a shield has put
            # off gets a wait to strike at. Only one: an app that polls gives up at any wait.
            if should_cancel() and not (cancellation.struck or has_paused):
                has_paused = True
                await asyncio.sleep(0)
            app_knows = True
        return message

    async def watched_send(message: Message) -> None:
        nonlocal app_knows, has_begun
        response.note(message)  # First, as servers report a disconnect once a response is complete.
        try:
            await send(message)
        except OSError:
            app_knows = has_begun = True
            raise
        has_begun |= message["type"] not in INFORMATIONAL  # Last, as a cancelled start is lost.

    def should_cancel() -> bool:
        # Work after the response is the app's own business, and so is its answer to the news.
        return not (response.is_complete or app_knows)

    async def watch() -> None:
        await asyncio.sleep(0)  # The app goes first, even if tasks start eagerly.
        if await inbox.read_ahead():
            cancellation.advance()

    cancellation = Cancellation(app(scope, watched_receive, watched_send), should_cancel)
    watcher = asyncio.create_task(watch())
    try:
        await cancellation.run()
    finally:
        inbox.close()
        await stop(watcher)
    if (cancellation.struck or app_knows) and not has_begun:
        # Nobody will read this, but outer middleware takes the lack of a response for an error.
        with contextlib.suppress(OSError):
            headers = [(b"content-length", b"0")]
            await send({"type": START, "status": _CLIENT_CLOSED_REQUEST, "headers": headers})
            await send({"type": BODY, "body": b""})
