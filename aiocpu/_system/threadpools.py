"""Import threadpoolctl without its side effect."""

import functools
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from .locking import import_between_forks

if TYPE_CHECKING:  # so that PyInstaller bundles it
    import threadpoolctl  # noqa: F401

_DUPLICATES_VARIABLE = "KMP_DUPLICATE_LIB_OK"


@functools.cache
def load_threadpoolctl() -> ModuleType:
    """Importing it switches off Intel OpenMP's check against a second copy of itself.

    That can hide wrong results, and every child process would inherit it. So we take it back.
    """
    is_ours_to_undo = _DUPLICATES_VARIABLE not in os.environ and "threadpoolctl" not in sys.modules
    module = import_between_forks("threadpoolctl")
    if is_ours_to_undo:
        os.environ.pop(_DUPLICATES_VARIABLE, None)
    return module
