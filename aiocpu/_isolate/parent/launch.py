"""Start a companion as `multiprocessing` spawns a child, but without the parent's main module.

So it has the interpreter's flags, the resource tracker and the authentication key, a frozen app's
``freeze_support()`` knows it, and it ends as such a child does.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys
from multiprocessing import context, reduction, spawn, util
from typing import Any

from ..._system import children
from ..protocol.board import BOARD_BYTES, Board

NO_FREEZE_SUPPORT = 78  # an exit code

# "-c" puts the folder first in sys.path, where a user's socket.py would hide the real one.
_HIDE_FOLDER = "import sys; sys.path[:] = filter(None, sys.path); "


def exit_if_misplaced() -> None:
    """Without ``freeze_support()`` a frozen app's helpers run the app, and each starts more."""
    if getattr(sys, "frozen", False) and (
        spawn.is_forking(sys.argv) or "multiprocessing.resource_tracker" in "".join(sys.argv[-1:])
    ):
        os._exit(NO_FREEZE_SUPPORT)


def launch(
    environment: dict[str, str], *, is_low: bool
) -> tuple[children.Process, children.Link, Board]:
    """Return at once. A process that fails to start is noticed at its first request."""
    orders = functools.partial(_orders, is_low)
    process, link, memory = children.start(
        _command, orders, environment, BOARD_BYTES, is_low=is_low
    )
    return process, link, Board(memory)


def _command(**arguments: int) -> list[Any]:
    command: list[Any] = spawn.get_command_line(**arguments)
    if "-c" in command:
        command[command.index("-c") + 1] = _HIDE_FOLDER + command[command.index("-c") + 1]
    return command


def _serve(ends: tuple[Any, ...], parent: int, is_low: bool) -> None:
    """In the companion. The parent may be a sub-interpreter, which could not import all of that."""
    from ..child.server import main

    main(ends, parent, is_low)


def _orders(is_low: bool, ends: tuple[Any, ...]) -> bytes:
    # `spawn.get_preparation_data` would fix the start method, which the program may yet set.
    preparation = {
        "authkey": multiprocessing.current_process().authkey,
        "log_to_stderr": vars(util)["_log_to_stderr"],
        "orig_dir": vars(multiprocessing.process)["ORIGINAL_DIR"],
        "sys_argv": list(map(str, sys.argv)),
        "sys_path": list(map(str, sys.path)),
    }
    if (logger := vars(util)["_logger"]) is not None:
        preparation["log_level"] = logger.getEffectiveLevel()
    if (method := multiprocessing.get_start_method(allow_none=True)) is not None:
        preparation["start_method"] = method
    child: Any = multiprocessing.Process(
        target=_serve, args=(ends, os.getpid(), is_low), name="aiocpu-companion", daemon=False
    )
    context.set_spawning_popen(child)  # The key refuses to be pickled at any other time.
    try:
        return b"".join(map(reduction.ForkingPickler.dumps, (preparation, child)))
    finally:
        context.set_spawning_popen(None)
