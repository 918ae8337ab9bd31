"""Marks for what only some systems have."""

import os
import sys

import pytest


def posix_only(reason):
    return pytest.mark.skipif(os.name != "posix", reason=reason)


windows_only = pytest.mark.skipif(sys.platform != "win32", reason="is about Windows' own calls")
