"""Keep a request's modes away from the server.

Inside ``receive`` and ``send``, a server resumes reading and starts pipelined requests. Both copy
the current context, which the connection's later requests then inherit.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from functools import partial
from typing import TypeVar

from ..power import _VARIABLE_NAME
from ._inbox import Inbox
from ._messages import CONTENT, Message, Receive, Send
from ._tasks import stepped

T = TypeVar("T")


class Server:
    """The server's ``receive`` and ``send``, run in the modes that the request arrived in."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._arrival = copy_context()
        self._inbox: Inbox | None = None
        self._has_been_read = False

    def open_inbox(self, scope: Message) -> Inbox:
        """From now on the app's messages come through it, so reading ahead loses none of them."""
        self._inbox = Inbox(scope, partial(self._call, self._receive))
        if self._has_been_read:
            self._inbox.allow_reading()
        return self._inbox

    async def receive(self) -> Message:
        self._has_been_read = True
        return await (self._call(self._receive) if self._inbox is None else self._inbox.receive())

    async def send(self, message: Message) -> None:
        await self._call(self._send, message)
        if self._inbox is not None and message["type"] in CONTENT:
            self._inbox.allow_reading()  # It is too late for "100 Continue" now.

    async def _call(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        context, arrival = copy_context(), self._arrival
        modes = [each for each in context if each.name == _VARIABLE_NAME]
        if all(context[each] is arrival.get(each) for each in modes):
            return await function(*args)
        for variable in modes:
            context.run(variable.set, arrival.get(variable))
        before = context.copy()
        result = await stepped(context.run(function, *args), context.run)
        _keep_changes(before, context)
        return result


def _keep_changes(before: Context, after: Context) -> None:
    """Outer middleware may set variables of its own in ``receive`` and ``send``."""
    for variable, value in after.items():
        if variable not in before or before[variable] is not value:
            variable.set(value)
