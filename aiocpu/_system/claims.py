"""Count, across the host's processes, how many hold a claim on the same thing.

A thing has numbered places, and each is a name that one holder can have. A claim lapses with its
process, so there may be gaps. The only way to see whether a place is free is to take it for a
moment, which others would mistake for a claim: so whoever counts is `counting_alone`.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence

from .._clock import monotonic
from . import claim_name

_MAX_PLACES = 256
_MAX_GAP = 4  # After this many free places in a row, there is taken to be no further holder.
_PATIENCE_SECONDS = (
    2.0  # Its holder may have been stopped. Going on can only make the counts wrong.
)
_RETRY_SECONDS = 0.002

_held: set[contextlib.ExitStack] = set()
_no_fork = threading.RLock()  # A child would keep a claim that was made, but not yet in `_held`.


class Claims:
    """Those of one holder. One thread at a time may use it."""

    def __init__(self) -> None:
        self._own: list[contextlib.ExitStack] = []

    def take(self, things: Sequence[str]) -> int:
        """Claim the first of the things that have the lowest free place, and return its index."""
        for place in range(_MAX_PLACES):
            for index, thing in enumerate(things):
                if self._take_name(f"{thing}/{place}"):
                    return index
            if not can_claim():  # Descriptors have run out, so every place would seem taken.
                break
        return 0

    def _take_name(self, name: str) -> bool:
        with _no_fork:
            if (claim := claim_name(f"aiocpu/{name}")) is not None:
                _held.add(claim)
                self._own.append(claim)
        return claim is not None

    def close(self) -> None:
        with _no_fork:
            while self._own:
                _held.discard(claim := self._own.pop())
                claim.close()


def can_claim() -> bool:
    """Not on every system, nor in every sandbox, nor without a free descriptor."""
    return _is_free(os.urandom(8).hex())


def holders_of(thing: str) -> int:
    count = gap = 0
    for place in range(_MAX_PLACES):
        count, gap = (count, gap + 1) if _is_free(f"{thing}/{place}") else (count + 1, 0)
        if gap == _MAX_GAP:
            break
    return count


def _is_free(name: str) -> bool:
    with contextlib.closing(Claims()) as trial:
        return trial._take_name(name)


@contextlib.contextmanager
def counting_alone() -> Iterator[None]:
    """A block in which nobody else on the host counts."""
    deadline = monotonic() + _PATIENCE_SECONDS
    with contextlib.closing(Claims()) as held:
        while not held._take_name("turn") and can_claim() and monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        yield


def _disown_after_fork() -> None:
    while _held:
        _held.pop().close()
    _no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_disown_after_fork
    )
