"""Know whether a cancellation came from Ctrl-C, without taking the signal from anyone."""

import asyncio
import contextlib
import math
import signal
import sys

from ..._clock import monotonic
from . import notebook

_last_pressed = -math.inf
_last_counted: tuple[int, int] | None = None  # a runner's id, and its count of presses


def note(error: BaseException | None) -> bool:
    """``error`` is being handled. Return whether it is Ctrl-C's, or follows from it."""
    global _last_pressed
    _look_at_asyncio()
    for _ in range(100):  # A chain can be made to loop.
        if error is None:
            break
        if isinstance(error, KeyboardInterrupt):
            _last_pressed = monotonic()
            return True
        error = error.__context__
    return False


def moment() -> float:
    """Now, for `was_pressed_since`. A press that the program has outlived lies before it."""
    _look_at_asyncio()
    return monotonic()


def was_pressed_since(moment: float) -> bool:
    """Or earlier, if the program is still unwinding from it."""
    return _look_at_asyncio() or _last_pressed > moment or notebook.is_stopping()


def restore_exit_status() -> None:
    """At exit, when our threads have ended: if Ctrl-C ended the program, let it die by SIGINT.

    That is how a shell loop or make knows to stop. Python notes it in a flag, but clears the flag
    whenever any thread evaluates a string, as importing a dataclass or a named tuple does. A
    runtime that was still starting has done so since. The flag is set by a KeyboardInterrupt that
    leaves an evaluated string.
    """
    error = getattr(sys, "last_value", None)
    if type(error) is not KeyboardInterrupt or error.__traceback__ is None:
        return
    # A prompt or a toolkit also records the errors that it catches, and then carries on.
    if error.__traceback__.tb_frame.f_back is None and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt", {})


def _look_at_asyncio() -> bool:
    """asyncio.run turns the first press into a cancellation, and only its handler has a record.

    Return whether that cancellation still stands.
    """
    global _last_pressed, _last_counted
    handler = notebook.get_handler(signal.SIGINT)
    runner = getattr(getattr(handler, "func", None), "__self__", None)
    count = vars(runner).get("_interrupt_count") if isinstance(runner, asyncio.Runner) else None
    counted = (id(runner), count) if count else None
    if counted not in (None, _last_counted):
        _last_pressed = monotonic()
    _last_counted = counted
    main_task = handler.keywords.get("main_task") if count else None
    return main_task is not None and bool(main_task.cancelling())
