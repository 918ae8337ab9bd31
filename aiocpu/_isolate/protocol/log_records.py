"""Carry a companion's log records to the parent's handlers, and the parent's levels the other way.

A companion has handlers of its own if a module adds them as it is imported, or if a function does.
Those still get its records. The parent has probably imported that module too, so it passes over its
own handlers of the same class on the same logger, which would write each record a second time.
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

_PLAIN = (str, int, float, bool, type(None))


class Levels(NamedTuple):
    by_name: dict[str, int]  # of the loggers that have one
    disabled_up_to: int
    captures_warnings: bool


def read_levels() -> Levels:
    root = logging.root
    loggers: dict[str, Any] = {**root.manager.loggerDict, "root": root}
    by_name = {name: each.level for name, each in loggers.items() if getattr(each, "level", 0)}
    captures = getattr(warnings.showwarning, "__module__", None) == "logging"
    return Levels(by_name, root.manager.disable, captures)


def follow_levels(levels: Levels, former: Levels) -> None:
    """Only changes are made, so a level that a function has set lasts until the parent sets it."""
    for name in levels.by_name.keys() | former.by_name.keys():
        if (level := levels.by_name.get(name, 0)) != former.by_name.get(name, 0):
            logging.getLogger(name).setLevel(level)
    if levels.disabled_up_to != former.disabled_up_to:
        logging.disable(levels.disabled_up_to)
    if levels.captures_warnings != former.captures_warnings:
        logging.captureWarnings(levels.captures_warnings)


def forward_records(send: Callable[[bytes], bool]) -> None:
    """In a companion. ``send`` returns False if nobody is listening now.

    A handler on the root logger would not do: `logging.basicConfig` would then do nothing.
    """
    call_handlers, process = logging.Logger.callHandlers, os.getpid()

    def call_handlers_and_send(logger: logging.Logger, record: logging.LogRecord) -> None:
        own = {place for place, _ in _handlers_of(logger)}
        is_sent = False
        with contextlib.suppress(Exception):  # A handler will report a message's bad format.
            is_sent = os.getpid() == process and send(pickle.dumps((*_pack(record), own)))
        if own or not is_sent:
            call_handlers(logger, record)

    logging.Logger.callHandlers = call_handlers_and_send  # type: ignore[method-assign, assignment]


def _pack(record: logging.LogRecord) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Its fields, with text in place of any that is not plain, and the pickles of those."""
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
    return fields, pickles


def handle_record(data: Any) -> None:
    """In the parent, on the worker."""
    fields, pickles, companions_own = pickle.loads(data)
    for name, value in pickles.items():
        with contextlib.suppress(Exception):
            fields[name] = pickle.loads(value)
    try:
        logger, record = logging.getLogger(fields["name"]), logging.makeLogRecord(fields)
        if not companions_own:
            logger.handle(record)
        elif not logger.disabled and logger.filter(record):
            for place, handler in _handlers_of(logger):
                if place not in companions_own and record.levelno >= handler.level:
                    handler.handle(record)
    except Exception as error:
        log("a handler or a filter raised on a companion's log record", error=error)


def _handlers_of(logger: logging.Logger) -> Iterator[tuple[tuple[str, str], logging.Handler]]:
    """Those that its records reach, each after its logger's name and its class's."""
    each: logging.Logger | None = logger
    while each is not None:
        for handler in each.handlers[:]:
            yield (each.name, type(handler).__name__), handler
        each = each.parent if each.propagate else None
