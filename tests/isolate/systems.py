"""Marks for what only some systems have."""

import os

import pytest


def posix_only(reason):
    return pytest.mark.skipif(os.name != "posix", reason=reason)
