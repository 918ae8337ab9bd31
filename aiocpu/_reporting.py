"""Tell people about errors: in the log, or in a note. Workers call these, so none may raise."""

import contextlib
import logging
import os
from asyncio import CancelledError

from ._checks import brief, name_of
from .window import Window

logger = logging.getLogger("aiocpu")


def log(
    message: str, *args: object, error: BaseException | None = None, level: int = logging.WARNING
) -> None:
    with contextlib.suppress(BaseException):  # Handlers and filters are users' code.
        logger.log(level, message, *args, exc_info=error)


def log_unheard(fn: object, error: BaseException, level: int = logging.WARNING) -> None:
    log("%s failed, and no caller is waiting", name_of(fn), error=error, level=level)


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(BaseException):  # A frozen exception takes no note.
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def glimpse(item: object) -> str:
    """A few characters on an item, for types whose repr is cheap."""
    parts = item if type(item) is tuple and len(item) <= 4 else (item,)
    with contextlib.suppress(BaseException):  # A subclass may raise anything, even in isinstance.
        if all(isinstance(part, int | float | str | os.PathLike | Window) for part in parts):
            return f": {brief(item, 120)}"
    return ""


def awaitable_error(error: BaseException, fn: object) -> BaseException:
    """Two exceptions would mean something else to the awaiting task than "it failed"."""
    if not isinstance(error, StopIteration | CancelledError):
        return error
    wrapped = RuntimeError(f"{name_of(fn)} raised {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped
