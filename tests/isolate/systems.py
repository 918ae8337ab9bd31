"""Marks for what only some systems have."""

import ctypes
import os
import sys

import pytest

# A companion takes ten times as long to start there, so tests share them and try fewer cases.
IS_WINE = sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")


def posix_only(reason):
    return pytest.mark.skipif(os.name != "posix", reason=reason)
