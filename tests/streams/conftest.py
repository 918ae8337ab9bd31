import pytest

from ..support import PATIENCE


@pytest.fixture
def stall_seconds():
    """So long that whatever waits at a `Gate` is never taken for stalled."""
    return PATIENCE


@pytest.fixture(autouse=True)
def _look_for_stalls(stall_seconds, monkeypatch):
    monkeypatch.setattr("aiocpu._sched.rules.deadlocks.STREAM_SECONDS", stall_seconds)
