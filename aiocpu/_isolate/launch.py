"""Start a companion as `multiprocessing` spawns a child, but without the parent's main module.

So it has the interpreter's flags, the resource tracker and the authentication key, a frozen app's
``freeze_support()`` knows it, and it ends as such a child does.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import subprocess
import sys
from multiprocessing import context, reduction, resource_tracker, spawn, util
from typing import IO, Any

from .companion_main import main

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
    channel: int, board: int, environment: dict[str, str]
) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    """Return the process, and a pipe by whose end its ``parent_process()`` sees ours."""
    tracker = resource_tracker.getfd()
    assert tracker is not None
    orders = _orders(channel, board, tracker)
    theirs, ours = os.pipe()
    with open(theirs, "rb"), contextlib.ExitStack() as unless_started:
        pipe = unless_started.enter_context(open(ours, "wb", buffering=0))
        command: list[Any] = spawn.get_command_line(tracker_fd=tracker, pipe_handle=theirs)
        if "-c" in command:
            command[command.index("-c") + 1] = _HIDE_FOLDER + command[command.index("-c") + 1]
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=(channel, board, theirs, tracker),
            env=environment,
            # A group, so that Ctrl-C is the parent's, and a kill reaches what an item has started.
            # Not a session, which Linux would make an autogroup of, where nice counts for nothing.
            process_group=0,
        )
        unless_started.pop_all()
    with contextlib.suppress(BrokenPipeError):  # Its death is noticed at the first request.
        while orders:
            orders = orders[pipe.write(orders) :]
    return process, pipe


def _orders(*descriptors: int) -> memoryview:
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
        target=main, args=(*descriptors, os.getpid()), name="aiocpu-companion", daemon=False
    )
    context.set_spawning_popen(child)  # The key refuses to be pickled at any other time.
    try:
        return memoryview(b"".join(map(reduction.ForkingPickler.dumps, (preparation, child))))
    finally:
        context.set_spawning_popen(None)
