"""Keep a request's modes away from the server.

Inside ``receive`` and ``send``, a server resumes reading and starts pipelined requests. Both copy
the current context, which the connection's later requests then inherit.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

from ._messages import CONTENT, START, Message, Receive, Send
from ._tasks import stepped

T = TypeVar("T")


class Server:
    """The server's ``receive`` and ``send``, run in the context that the request arrived in."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._arrival = copy_context()
        self._mode_variables: set[ContextVar[Any]] = set()
        self.on_content_sent: Callable[[], None] = lambda: None

    def note_mode_entered(self) -> None:
        self._mode_variables = set(_changes(self._arrival, copy_context()))

    async def receive(self) -> Message:
        return await self._call_in(self._arrival, self._receive)

    async def send(self, message: Message) -> None:
        kind = message["type"]
        # A start ends no request, and is when access logs and other middleware read the app's
        # variables, such as a request's id.
        context = self._without_mode() if kind == START else self._arrival
        await self._call_in(context, self._send, message)
        if kind in CONTENT:
            self.on_content_sent()

    def _without_mode(self) -> Context:
        context = self._arrival.copy()
        for variable, value in _changes(context, copy_context()).items():
            if variable not in self._mode_variables:
                context.run(variable.set, value)
        return context

    async def _call_in(
        self, context: Context, function: Callable[..., Awaitable[T]], *args: object
    ) -> T:
        # Calls may overlap, and a context cannot be entered twice.
        before, during = context.copy(), context.copy()
        result = await stepped(during.run(function, *args), during.run)
        for variable, value in _changes(before, during).items():  # Set by outer middleware.
            variable.set(value)
            self._arrival.run(variable.set, value)
        return result


def _changes(before: Context, after: Context) -> dict[ContextVar[Any], object]:
    return {
        variable: value
        for variable, value in after.items()
        if variable not in before or before[variable] is not value
    }
