import pytest

import aiocpu

from ..support import cores


@pytest.fixture
def blocking():
    """One worker, for tests in which the loop plays no part."""
    with aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1))) as runtime:
        yield runtime.blocking
