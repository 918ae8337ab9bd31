"""Importing this first makes aiocpu take a POSIX system for a Mac, whose QoS calls are recorded."""

import ctypes
import os
import sys
import threading

DEFAULT, INITIATED, UTILITY = 0x15, 0x19, 0x11

_classes = threading.local()
_IS_REAL = sys.platform == "darwin"


def own_class(*_):
    return ctypes.CDLL(None).qos_class_self() if _IS_REAL else getattr(_classes, "own", DEFAULT)


def _set_class(number, relative_priority):
    _classes.own = number
    return 0


if not _IS_REAL:
    import asyncio  # noqa: F401 - It must see the real system.

    assert "aiocpu" not in sys.modules
    real, sys.platform = sys.platform, "darwin"
    from aiocpu._system import _darwin

    sys.platform = real
    _darwin._function = {"pthread_set_qos_class_self_np": _set_class}.get
    for name in ("sched_getaffinity", "sched_setaffinity"):
        vars(os).pop(name, None)
