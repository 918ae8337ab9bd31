import pytest

from ..support import PATIENCE


@pytest.fixture(autouse=True)
def gates_hold_cores(monkeypatch):
    """Else a stream would soon take a core that waits at a `Gate` for stalled, and go on."""
    monkeypatch.setattr("aiocpu._workers.stalls.FIRST_LOOK_SECONDS", PATIENCE)
