"""ASGI's types, and what a response's messages say about its progress."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

START = "http.response.start"
BODY = "http.response.body"
CONTENT = frozenset({BODY, "http.response.pathsend", "http.response.zerocopysend"})
INFORMATIONAL = frozenset({"http.response.early_hint", "http.response.push", "http.response.debug"})


def header(message: Message, name: bytes) -> bytes | None:
    """The values of a header in a scope or a response's start, joined by commas."""
    headers = message.get("headers", ())
    if iter(headers) is headers:  # Others must be able to read it too.
        headers = message["headers"] = list(headers)
    values = [value for key, value in headers if key.lower() == name]
    return b",".join(values) if values else None


class Progress:
    """How far an HTTP response has come, as its client sees it."""

    def __init__(self, scope: Message) -> None:
        self.is_complete = False
        self._is_head = scope.get("method") == "HEAD"
        self._has_trailers = False
        # A client may leave once it has the declared length, without the last, empty message.
        self._bytes_due = math.inf

    def note(self, message: Message) -> None:
        kind = message["type"]
        if kind == START:
            self._has_trailers = bool(message.get("trailers"))
            length = header(message, b"content-length")
            if message["status"] in (204, 304):
                self._bytes_due = 0
            elif length is not None and length.isdigit():
                self._bytes_due = 0 if self._is_head else int(length)
        elif kind in CONTENT:
            self._bytes_due -= message.get("count") or len(message.get("body", b""))
            if not message.get("more_body"):
                self._bytes_due = 0
        elif kind == "http.response.trailers" and not message.get("more_trailers"):
            self._has_trailers, self._bytes_due = False, 0
        self.is_complete = self._bytes_due <= 0 and not self._has_trailers
