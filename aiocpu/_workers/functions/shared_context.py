"""One context for a run of tiny items, which ends as soon as one of them sets a variable.

A copy of the context for each item doubles the cost of the tiniest, and even a test after each adds
a fifth. Noticing a write can be free, though. A context keeps its variables in an immutable mapping
(PEP 567), which a write replaces. So a weak reference to the mapping calls back during the write.

It does not if the function has kept a copy of the context, which keeps the old mapping alive.
`has_leaked` finds that out afterwards.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Mapping
from contextvars import Context, ContextVar
from typing import Any

_OWN_MAPPING: ContextVar[object] = ContextVar("aiocpu.own_mapping")


class SharedContext:
    def __init__(self, original: Context, end_run: Callable[[], object]) -> None:
        """``end_run`` is called during a write, and must let no further item start."""
        self.context = original.copy()
        self.context.run(_OWN_MAPPING.set, object())  # Until now it had the original's.
        self.was_written = False
        self._before = dict(self.context)
        self._end_run, self._thread = end_run, threading.get_ident()
        (mapping,) = gc.get_referents(self.context)
        self._watch: object = weakref.ref(mapping, self._on_freed)

    def _on_freed(self, _: object) -> None:
        if threading.get_ident() == self._thread:  # Else a kept copy has gone, after the write.
            self.was_written = True
            self._end_run()

    def close(self) -> None:
        """After the last item. Freeing the context is no write."""
        self._watch = None

    def has_leaked(self) -> bool:
        """Whether a variable was set, and the run went on all the same."""
        return not self.was_written and differs(self.context, self._before)


def differs(context: Context, before: Mapping[ContextVar[Any], object]) -> bool:
    """By identity: values may be arrays, or anything else with a costly or odd `==`."""
    return len(context) != len(before) or any(context.get(k) is not v for k, v in before.items())
