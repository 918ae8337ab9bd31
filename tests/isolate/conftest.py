import pytest

import aiocpu

from ..support import IS_WINE, cores


# Under Wine a companion takes ten times as long to start, so tests share them and try fewer cases.
@pytest.fixture(scope="module" if IS_WINE else "function")
def one_worker():
    with aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1))) as runtime:
        yield runtime


@pytest.fixture
def blocking(one_worker):
    """For tests in which the loop plays no part."""
    return one_worker.blocking


if IS_WINE:

    @pytest.fixture
    def solo(one_worker):
        return one_worker
