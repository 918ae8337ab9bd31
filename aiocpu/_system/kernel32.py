"""Windows' own calls. Only modules for Windows import this."""

import ctypes
from typing import Any

HANDLE = ctypes.c_void_p
DWORD = ctypes.c_uint32
THIS_PROCESS, THIS_THREAD = -1, -2

_CTYPES: Any = ctypes  # Modules that import this are type-checked for every system.
# Not `ctypes.windll`, whose prototypes every library in the process shares.
_LIBRARY = _CTYPES.WinDLL("kernel32", use_last_error=True)


class _WithGil(_CTYPES.WinDLL):  # type: ignore[misc]
    """`PyDLL`, in the calling convention that 32-bit Windows needs."""

    _func_flags_ = _CTYPES._FUNCFLAG_STDCALL | _CTYPES._FUNCFLAG_PYTHONAPI


_LIBRARY_WITH_GIL = _WithGil("kernel32", use_last_error=True)


def declare(name: str, result: Any, *arguments: Any, keeps_gil: bool = False) -> Any:
    """The function, with a prototype of its own. Without one, a handle would be cut to 32 bits.

    ``keeps_gil`` is for one that never waits: getting a busy GIL back takes a tick of the timer.
    """
    function = (_LIBRARY_WITH_GIL if keeps_gil else _LIBRARY)[name]
    function.restype, function.argtypes = result, arguments
    return function


def last_error() -> OSError:
    error: OSError = _CTYPES.WinError(_CTYPES.get_last_error())
    return error


close_handle = declare("CloseHandle", ctypes.c_int, HANDLE)
