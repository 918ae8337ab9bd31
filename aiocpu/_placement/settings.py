"""A runtime's settings, from its arguments and, below them in rank, the environment."""

import os
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from .._checks import brief, flag, one_of, optional_number, whole_number
from .._cpulist import cpu_ids
from ..power import PowerMode

NativeThreads = int | Literal["auto"]


def check_native_threads(value: Any) -> NativeThreads | None:
    if not isinstance(value, str):
        return optional_number("native_threads", value)
    if value.strip().lower() != "auto":
        raise ValueError(
            f"native_threads={brief(value)} is not known. Pass 'auto', or an int, 1 or more."
        )
    return "auto"


def _some_cpus(value: Any) -> tuple[int, ...]:
    ids = cpu_ids("cpus", value)
    if not ids:
        raise ValueError(
            f"cpus={brief(value)} is empty. Name a CPU, or omit cpus= to use them all."
        )
    return ids


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "mode": PowerMode,
    "threads": lambda value: whole_number("threads", value, 0),
    "cpus": _some_cpus,
    "pin": lambda value: one_of("pin", value, ("core", "cluster", "none")),
    "smt": lambda value: flag("smt", value),
}
_VARIABLES = {
    "mode": "AIOCPU_MODE",
    "threads": "AIOCPU_NUM_THREADS",
    "cpus": "AIOCPU_CPUS",
    "pin": "AIOCPU_PIN",
}


class Settings(NamedTuple):
    mode: PowerMode = PowerMode.FULL
    threads: int = 0
    cpus: tuple[int, ...] | None = None
    smt: bool = False
    pin: str | None = None
    reserve: int = 0
    native_threads: NativeThreads | None = "auto"
    max_queue_wait: float | None = None
    notes: Mapping[str, str] = MappingProxyType({})  # by setting: the variable that set it

    def updated(self, **given: Any) -> "Settings":
        """Replace the named settings. None means the environment's value, else the default."""
        values, notes = {}, {k: note for k, note in self.notes.items() if k not in given}
        for name, value in given.items():
            if value is not None:
                values[name] = _PARSERS[name](value)
            elif found := _from_environment(name):
                values[name], notes[name] = found
            else:
                values[name] = self._field_defaults[name]
        return self._replace(**values, notes=notes)


def _from_environment(name: str) -> tuple[Any, str] | None:
    variable = _VARIABLES.get(name)
    if variable and (text := os.environ.get(variable, "").strip()):
        try:
            value = _PARSERS[name](int(text) if name == "threads" else text)
        except ValueError as error:
            cause = "Give a whole number, 0 or more." if name == "threads" else error
            raise ValueError(f"{variable}={text!r} is not valid. {cause} Or unset it.") from None
        return value, f"{variable}={text} set {name}"
    if name == "threads":
        # It is another library's variable, so a bad value is not ours to refuse. A list gives one
        # count per level of nesting, and 1 is how people tame BLAS under a pool.
        text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        if text.isdecimal() and len(text) < 10 and int(text) > 1:
            return int(text), f"OMP_NUM_THREADS={text} set threads"
    return None
