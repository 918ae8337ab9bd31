"""A job's function, pickled once and sent to each companion once."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

from .._checks import name_of
from .kept import token_of
from .pickling import Parcel, can_pack, pack


class _Lease:
    """The anchor of a function that companions keep. Tracebacks may keep a shipment for long."""


class Shipment:
    def __init__(self, fn: Callable[..., Any], *, is_reused: bool) -> None:
        self.fn = fn
        self.name = name_of(fn)
        self.lease = _Lease() if is_reused else None
        self.token = 0 if self.lease is None else token_of(self.lease)
        self.has_warned = False
        self._parcel: Parcel | None = None
        self._lock = threading.Lock()

    def parcel(self) -> Parcel:
        with self._lock:
            if self._parcel is None:
                try:
                    self._parcel = pack(self.fn)
                except Exception as error:
                    raise unpicklable(_culprit_in(self.fn), error) from error
            return self._parcel

    def release(self) -> None:
        self.fn, self.lease, self._parcel = int, None, None


def unpicklable(what: str, error: BaseException) -> TypeError:
    refusal = TypeError(
        f"{what} cannot be pickled ({error}), and isolate=True must copy it between processes. "
        "Create such objects inside the function or with per_worker, and return plain data; or "
        "drop isolate=True."
    )
    refusal.__cause__ = error
    return refusal


def _culprit_in(fn: Callable[..., Any]) -> str:
    with contextlib.suppress(TypeError, ValueError):
        used = inspect.getclosurevars(inspect.unwrap(fn))
        for name, value in {**used.nonlocals, **used.globals}.items():
            if not can_pack(value):
                return f"the variable {name!r}, which {name_of(fn)} uses,"
    return f"the function {name_of(fn)}"
