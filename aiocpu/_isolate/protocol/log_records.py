"""Carry a companion's log records to the parent's handlers, and the parent's levels the other way.

A companion has handlers of its own if a module adds them as it is imported, or if a function does.
The parent has probably imported that module too, and two handlers must not write one record twice.
So a companion passes over those of its handlers that the parent has too: on the same logger, of the
same class, and with the same destination.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..._checks import brief
from ..._reporting import log
from ..pickles.pickling import Parts
from ..pickles.remote_errors import pack_error, unpack_error

_PLAIN = (str, int, float, bool, type(None))
# It is on a companion's root logger while the parent's has handlers. So `logging.basicConfig`,
# which even `logging.info` calls, does something there only if it would on a thread.
_STAND_IN = logging.NullHandler()


class Levels(NamedTuple):
    by_name: dict[str, int]  # of the loggers that have one
    disabled_up_to: int
    captures_warnings: bool
    handlers: frozenset[tuple[str, ...]]

    @property
    def has_root_handlers(self) -> bool:
        return any(logger == "root" for logger, _, _ in self.handlers)


def read_levels() -> Levels:
    root = logging.root
    by_name, handlers = {}, set()
    for each in (root, *root.manager.loggerDict.copy().values()):
        if isinstance(each, logging.Logger):
            if each.level:
                by_name[each.name] = each.level
            if each.handlers:
                handlers.update([_identify(each, handler) for handler in each.handlers[:]])
    captures = getattr(warnings.showwarning, "__module__", None) == "logging"
    return Levels(by_name, root.manager.disable, captures, frozenset(handlers))


def follow_levels(levels: Levels, former: Levels) -> None:
    """Only changes are made, so a level that a function has set lasts until the parent sets it."""
    for name in levels.by_name.keys() | former.by_name.keys():
        if (level := levels.by_name.get(name, 0)) != former.by_name.get(name, 0):
            logging.getLogger(name).setLevel(level)
    if levels.disabled_up_to != former.disabled_up_to:
        logging.disable(levels.disabled_up_to)
    if levels.captures_warnings != former.captures_warnings:
        logging.captureWarnings(levels.captures_warnings)
    if levels.has_root_handlers != former.has_root_handlers:
        root = logging.root
        (root.addHandler if levels.has_root_handlers else root.removeHandler)(_STAND_IN)


def repeat_levels(levels: Levels) -> None:
    """After an import, which may have set a level that the parent has changed since its own."""
    for name, level in levels.by_name.items():
        if name != "root" and (logger := logging.getLogger(name)).level != level:
            logger.setLevel(level)


def forward_records(send: Callable[[bytes], bool], parents: Callable[[], Levels]) -> None:
    """In a companion. ``send`` returns False if nobody is listening now.

    A handler on the root logger would miss the records of loggers that do not propagate.
    """
    process = os.getpid()

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        own = list(_handlers_of(logger))
        try:
            data = pickle.dumps((*_pack(record), bool(own)))
        except Exception:  # A handler will report the message's bad format.
            data = b""
        is_sent = data and os.getpid() == process and send(data)
        for identity, handler in own:
            if record.levelno >= handler.level and not (is_sent and identity in parents().handlers):
                handler.handle(record)
        is_notable = not data or record.levelno >= logging.WARNING
        if is_notable and logging.lastResort and not (own or is_sent):
            logging.lastResort.handle(record)

    logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]


def _pack(record: logging.LogRecord) -> tuple[dict[str, Any], dict[str, bytes], Parts | None]:
    """Its fields, with text for any that is not plain; the pickles of those; and its error."""
    fields = vars(record) | {"args": (), "exc_info": None}
    if record.args:
        fields["msg"] = record.getMessage()
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    pickles = {}
    for name, value in fields.items():
        if type(value) not in _PLAIN and name != "args":
            fields[name] = str(value) if name == "msg" else brief(value, 1000)
            with contextlib.suppress(Exception):
                pickles[name] = pickle.dumps(value)
    error = record.exc_info[1] if record.exc_info else None
    return fields, pickles, None if error is None else pack_error(error)


def handle_record(data: Any) -> None:
    """In the parent, on the worker."""
    fields, pickles, packed_error, was_handled = pickle.loads(data)
    for name, value in pickles.items():
        with contextlib.suppress(Exception):
            fields[name] = pickle.loads(value)
    try:
        if packed_error is not None:  # Its cause has the traceback, for formatters that want this.
            fields["exc_info"] = type(raised := unpack_error(packed_error)), raised, None
        logger = logging.getLogger(fields["name"])
        if logger.hasHandlers() or not was_handled:  # Else the last resort would repeat it.
            logger.handle(logging.makeLogRecord(fields))
    except Exception as error:
        log("a handler or a filter raised on a companion's log record", error=error)


def _handlers_of(logger: logging.Logger) -> Iterator[tuple[tuple[str, ...], logging.Handler]]:
    """Those that its records reach."""
    each: logging.Logger | None = logger
    while each is not None:
        for handler in each.handlers[:]:
            if handler is not _STAND_IN:
                yield _identify(each, handler), handler
        each = each.parent if each.propagate else None


def _identify(logger: logging.Logger, handler: logging.Handler) -> tuple[str, ...]:
    file = getattr(handler, "baseFilename", None)
    file = file or getattr(getattr(handler, "stream", None), "name", "")
    return logger.name, type(handler).__name__, str(file)
