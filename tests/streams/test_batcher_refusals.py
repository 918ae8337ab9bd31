"""A refusal whose callers have left is no failure of the function, and is not logged as one."""

import asyncio
import time

import pytest

import aiocpu

from ..support import PATIENCE, cancelled, started


async def test_a_batch_that_waited_too_long_as_its_caller_left_logs_nothing(solo, gate, caplog):
    busy = await started(solo.run(gate))
    await gate.reached()
    async with solo.power(max_queue_wait=0.05), solo.batcher(list, max_size=1) as infer:
        caller = asyncio.ensure_future(infer(1))
        await asyncio.sleep(0)
        deadline = time.monotonic() + PATIENCE
        while not solo.stats().queues["normal"].rejected:  # The loop must not hear of it yet.
            assert time.monotonic() < deadline
            time.sleep(0.005)
        caller.cancel()
        await cancelled(caller)
    gate.open()
    await busy
    assert not caplog.records


@pytest.mark.parametrize("is_running", [False, True])
async def test_a_block_that_is_cancelled_with_its_callers_logs_nothing(
    solo, gate, caplog, is_running
):
    async def serve():
        async with solo.batcher(gate, max_size=1) as infer:
            callers.append(asyncio.ensure_future(infer(1)))
            await asyncio.Event().wait()

    callers = []
    busy = await started(asyncio.sleep(0) if is_running else solo.run(gate))
    server = await started(serve())
    await gate.reached()
    server.cancel()
    callers[0].cancel()
    await asyncio.sleep(0)
    gate.open()
    await cancelled(server)
    await cancelled(callers[0])
    await busy
    assert not caplog.records


async def test_the_functions_own_overloaded_is_logged_if_nobody_hears_it(solo, gate, caplog):
    def refuse(items):
        gate()
        raise aiocpu.Overloaded("from another service")

    async with solo.batcher(refuse, max_size=1) as infer:
        caller = await started(infer(1))
        await gate.reached()
        gate.open()
        while solo.stats().running:
            time.sleep(0.001)
        caller.cancel()
        await cancelled(caller)
    assert [str(record.exc_info[1]) for record in caplog.records] == ["from another service"]
