"""Carry the caller's `decimal` context, NumPy's error and print settings, and PyTorch's dtype.

A function on a thread has them, and they change its results. Only what differs from a new process's
travels, so that a companion imports no library for nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context
from typing import Any

Settings = dict[str, Any]

_DECIMAL = 28, "ROUND_HALF_EVEN", -999_999, 999_999, 1, 0
_TRAPS = {"InvalidOperation", "DivisionByZero", "Overflow"}
_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_DTYPE = "torch.float32"
_PRINTING: dict[str, Any] = {
    "edgeitems": 3,
    "threshold": 1000,
    "floatmode": "maxprec",
    "precision": 8,
    "sign": "-",
    "suppress": False,
    "linewidth": 75,
    "nanstr": "nan",
    "infstr": "inf",
    "legacy": False,
}


def read_settings() -> Settings:
    """Those of the present context. A library may be half loaded, by another thread."""
    settings: Settings = {}
    if get_context := getattr(sys.modules.get("decimal"), "getcontext", None):
        now = get_context()
        fields = now.prec, now.rounding, now.Emin, now.Emax, now.capitals, now.clamp
        traps = {signal.__name__ for signal, is_set in now.traps.items() if is_set}
        if (fields, traps) != (_DECIMAL, _TRAPS):
            settings["decimal"] = fields, traps
    numpy: Any = sys.modules.get("numpy")
    if hasattr(numpy, "geterr") and hasattr(numpy, "get_printoptions"):
        if (errors := numpy.geterr()) != _ERRORS:
            settings["errors"] = errors, numpy.geterrcall()
        printing = numpy.get_printoptions()
        if changed := {k: value for k, value in printing.items() if value != _PRINTING.get(k)}:
            settings["printing"] = changed
    get_dtype = getattr(sys.modules.get("torch"), "get_default_dtype", None)
    if get_dtype and (dtype := str(get_dtype())) != _DTYPE:
        settings["dtype"] = dtype
    return settings


def context_maker(settings: Settings, former: Settings) -> Callable[[], Context]:
    """In a companion: what gives each of a request's items its context."""
    if not (settings or former):
        return Context
    context = Context()
    context.run(_apply, settings, former)
    return context.copy


def _apply(settings: Settings, former: Settings) -> None:
    if "decimal" in settings:
        import decimal

        (prec, rounding, least, most, capitals, clamp), names = settings["decimal"]
        traps = [getattr(decimal, name) for name in names]
        decimal.setcontext(decimal.Context(prec, rounding, least, most, capitals, clamp, [], traps))
    # Before version 2, NumPy keeps these for the thread, so the former ones have to be undone.
    if {"errors", "printing"}.intersection([*settings, *former]):
        import numpy

        errors, callback = settings.get("errors", (_ERRORS, None))
        numpy.seterr(**errors)
        numpy.seterrcall(callback)
        numpy.set_printoptions(**_PRINTING | settings.get("printing", {}))
    if "dtype" in settings or "dtype" in former:
        torch = __import__("torch")
        torch.set_default_dtype(getattr(torch, settings.get("dtype", _DTYPE).partition(".")[2]))
