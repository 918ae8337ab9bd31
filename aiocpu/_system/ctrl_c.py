"""Know whether a cancellation came from Ctrl-C, without taking the signal from anyone."""

import asyncio
import math
import signal
from time import monotonic

_last_pressed = -math.inf


def note(error: BaseException | None) -> bool:
    """``error`` is being handled. Return whether it is Ctrl-C's, or follows from it."""
    global _last_pressed
    for _ in range(100):  # A chain can be made to loop.
        if error is None or isinstance(error, KeyboardInterrupt):
            break
        error = error.__context__
    # asyncio.run turns the first press into a cancellation, and only its handler has a record.
    runner = getattr(getattr(signal.getsignal(signal.SIGINT), "func", None), "__self__", None)
    has_cancelled = isinstance(runner, asyncio.Runner) and vars(runner).get("_interrupt_count")
    if is_pressed := bool(has_cancelled or isinstance(error, KeyboardInterrupt)):
        _last_pressed = monotonic()
    return is_pressed


def was_pressed_since(moment: float) -> bool:
    return note(None) or _last_pressed >= moment
