"""A job's function, pickled once and sent to each companion once."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

from ..._checks import name_of
from ..._workers.threads.local import LocalWorker
from ..errors import Unpicklable
from ..kept import token_of
from ..memory.shared_memory import NotShareable
from ..pickles.draws import Repeats
from ..pickles.pickling import Parcel, can_pack, pack
from ..protocol.aftermath import Aftermath
from .choosing import Home
from .companion import Companion

TakeCompanion = Callable[[LocalWorker], Companion]  # whose `in_use` lock the caller then holds


class _Lease:
    """The anchor of a function that companions keep. Tracebacks may keep a shipment for long."""


class Shipment:
    """With ``is_reused``, companions keep the function until `release`."""

    def __init__(
        self, fn: Callable[..., Any], *, is_reused: bool, keeps_state: bool = False
    ) -> None:
        self.fn = fn
        self.name = name_of(fn)
        self.lease = _Lease() if is_reused else None
        self.token = 0 if self.lease is None else token_of(self.lease)
        self.aftermath = Aftermath(self.name, keeps_state=keeps_state)
        self.home = Home(self.name, self.aftermath) if keeps_state else None
        self.take_companion: TakeCompanion | None = None  # if it has one of its own
        self._parcel: Parcel | None = None
        self._lock = threading.Lock()

    @property
    def globals_last(self) -> bool:
        """From call to call, as they do in a companion of its own."""
        return self.take_companion is not None

    def parcel(self) -> Parcel:
        """Raise TypeError, naming the culprit, if it cannot be pickled."""
        with self._lock:
            if self._parcel is None:
                try:
                    self._parcel = pack(self.fn, globals_last=self.globals_last)
                except Exception as error:
                    raise unpicklable(_culprit_in(self.fn), error) from error
            return self._parcel

    def release(self) -> None:
        """Let go of the function, here and so in the companions."""
        self.fn, self.lease, self._parcel = int, None, None
        self.aftermath.repeats = Repeats()
        if self.home is not None:
            self.home.leave()


def unpicklable(what: str, error: BaseException) -> TypeError:
    """The error that says so of ``what``, with a cure."""
    if isinstance(error, NotShareable):
        return Unpicklable(f"{what} {error}")
    cure = "Create such objects inside the function or with per_worker, and return plain data"
    if "through inheritance" in str(error) or "multiprocessing" in str(error):
        cure = "Use the queues and locks of a multiprocessing.Manager"
    refusal = Unpicklable(
        f"{what} cannot be pickled ({error}), and isolate=True must copy it between processes. "
        f"{cure}; or drop isolate=True."
    )
    refusal.__cause__ = error
    return refusal


def _culprit_in(fn: Any, depth: int = 5) -> str:
    for name, value in _captured_by(fn).items():
        if value is not fn and not can_pack(value):
            if depth and inspect.isfunction(value):
                return _culprit_in(value, depth - 1)
            return f"the variable {name!r}, which {name_of(fn)} uses,"
    return f"the function {name_of(fn)}"


def _captured_by(fn: Any) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):
        if inspect.ismethod(fn := inspect.unwrap(fn)):
            return {f"self.{name}": value for name, value in vars(fn.__self__).items()}
        used = inspect.getclosurevars(fn)
        return {**used.nonlocals, **used.globals}
    return {}
