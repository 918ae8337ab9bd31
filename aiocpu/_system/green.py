"""Know which of the OS's threads only *carry* threads of ours, and so are not ours to change.

gevent and eventlet turn each new `threading.Thread` into a greenlet of the thread that starts it.
A worker that then set "its" mask or nice value would set those of the whole server, for good.
"""

import os
import threading

_carriers: set[int] = set()


def note_started_by(starter: int) -> None:
    """First thing on each thread of ours. ``starter`` is the native id of the one that began it."""
    if (own := threading.get_native_id()) == starter:
        _carriers.add(own)
    else:
        _carriers.discard(own)  # A carrier that has ended may have had this id.


def is_carrier(thread_id: int = 0) -> bool:
    """0 is the caller."""
    return bool(_carriers) and (thread_id or threading.get_native_id()) in _carriers


def _after_fork() -> None:
    """Green threads survive a fork. They have a new carrier, and still know the parent's id."""
    if _carriers:
        _carriers.add(threading.get_native_id())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
