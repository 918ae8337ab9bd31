import asyncio
import concurrent.futures
import contextvars
import threading

import pytest

import aiocpu

from ..support import PATIENCE, cancelled, cpu, run_script, same, started, until


async def test_it_works_with_run_in_executor_in_its_own_mode_or_the_callers(duo):
    loop, (big, little) = asyncio.get_running_loop(), duo.topology.allowed
    async with duo.power("high"):
        assert await loop.run_in_executor(duo.executor("low"), cpu) == little
        assert await loop.run_in_executor(duo.executor(), cpu) == big
    with pytest.raises(RuntimeError, match="StopIteration"):
        await loop.run_in_executor(duo.executor(), next, iter(()))


async def test_submit_and_map_need_no_running_loop(runtime):
    with runtime.executor() as executor:  # The loop is blocked throughout.
        assert isinstance(executor, concurrent.futures.Executor)
        assert executor.submit(dict, fn=1, mode=2).result(PATIENCE) == {"fn": 1, "mode": 2}
        assert list(executor.map(pow, range(500), [2] * 500)) == [i * i for i in range(500)]
        assert isinstance(executor.submit(divmod, 1, 0).exception(PATIENCE), ZeroDivisionError)
        last = executor.submit(same, 1)
    assert last.done()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(same, 1)
    assert await runtime.run(same, 2) == 2


async def test_only_a_queued_future_can_be_cancelled(solo, gate):
    executor = solo.executor()
    running, queued = executor.submit(gate, 1), executor.submit(gate, 2)
    await gate.reached()
    assert (running.running(), running.cancel(), queued.cancel()) == (True, False, True)
    assert concurrent.futures.wait([queued], timeout=0).done == {queued}
    gate.open()
    executor.shutdown()
    assert (running.result(0), gate.arrived) == (1, [1])


async def test_shutdown_cancels_its_own_futures_only(solo, gate):
    mine, theirs = solo.executor(), solo.executor()
    futures = [mine.submit(gate, 0), mine.submit(gate, 1), theirs.submit(gate, 2)]
    await gate.reached()
    mine.shutdown(wait=False, cancel_futures=True)
    gate.open()
    await solo.aclose()
    assert [future.cancelled() for future in futures] == [False, True, False]
    assert gate.passed == [0, 2]


async def test_a_done_callback_may_submit(solo, gate):
    executor, followed = solo.executor(), threading.Event()
    executor.submit(gate).add_done_callback(lambda _: executor.submit(followed.set))
    gate.open()
    assert followed.wait(PATIENCE)


async def test_a_callbacks_worker_is_busy_so_what_it_submits_goes_to_another(runtime, gate):
    executor, outcome = runtime.executor(), concurrent.futures.Future()

    def callback(_):
        outcome.set_result((runtime.stats().running, executor.submit(same, 2).result(PATIENCE)))

    executor.submit(gate).add_done_callback(callback)
    gate.open()
    assert outcome.result(2 * PATIENCE) == (1, 2)


async def test_shutdown_waits_for_the_callbacks(solo, gate):
    executor, go = solo.executor(), threading.Event()
    executor.submit(go.wait).add_done_callback(gate)
    go.set()
    await gate.reached()
    shutdown = await started(asyncio.to_thread(lambda: (executor.shutdown(), len(gate.passed))))
    await asyncio.wait([shutdown], timeout=0.05)  # Nothing announces that it is waiting.
    gate.open()
    assert await shutdown == (None, 1)


async def test_a_caller_that_has_its_result_is_not_refused_for_its_callback(gate):
    topology = aiocpu.Topology.synthetic(big=[0])
    async with aiocpu.Runtime(topology=topology, pin="none", max_pending=0) as runtime:
        executor, go = runtime.executor(), threading.Event()
        executor.submit(go.wait).add_done_callback(gate)
        go.set()
        await gate.reached()
        following = executor.submit(same, 1)
        with pytest.raises(aiocpu.Overloaded):
            executor.submit(same, 2)
        gate.open()
        assert following.result(PATIENCE) == 1


@pytest.mark.parametrize("is_aborted", [False, True])
async def test_a_callback_may_shut_its_executor_down(solo, gate, is_aborted):
    executor, returned = solo.executor(), threading.Event()
    solo.executor().submit(gate)
    executor.submit(int).add_done_callback(lambda _: (executor.shutdown(), returned.set()))
    if is_aborted:  # The callback then runs on the loop.
        (closing := await started(solo.aclose())).cancel()
        await until(returned.is_set)
    gate.open()
    await until(returned.is_set)
    if is_aborted:
        await cancelled(closing)


def leave_its_block(runtime, executor):
    with executor:
        pass


def from_another_worker(runtime, executor):
    def item(_):
        both_run.wait(PATIENCE)
        if threading.get_ident() != caller:
            executor.shutdown()

    both_run, caller = threading.Barrier(2), threading.get_ident()
    runtime.blocking.parallel_map(item, range(2), chunk_size=1)


SHUTDOWNS = {
    "directly": lambda _, executor: executor.shutdown(),
    "with": leave_its_block,
    "in another context": lambda _, executor: contextvars.Context().run(executor.shutdown),
    "nested": lambda runtime, executor: runtime.blocking.run(executor.shutdown),
    "nested on another worker": from_another_worker,
}


@pytest.mark.parametrize("shut_down", SHUTDOWNS.values(), ids=SHUTDOWNS)
async def test_a_call_cannot_wait_for_its_own_executor(runtime, shut_down):
    executor = runtime.executor()
    with pytest.raises(RuntimeError, match="wait=False"):
        executor.submit(shut_down, runtime, executor).result(PATIENCE)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)
    executor.shutdown()


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("cancel", [False, True])
@pytest.mark.parametrize("is_peer", [False, True])
async def test_a_call_shuts_its_executor_down_as_a_thread_pools(solo, gate, is_peer, cancel, wait):
    with concurrent.futures.ThreadPoolExecutor(1) if is_peer else solo.executor() as executor:
        own = executor.submit(lambda: (gate(), executor.shutdown(wait, cancel_futures=cancel)))
        queued = executor.submit(int)
        gate.open()
        assert isinstance(own.exception(PATIENCE), RuntimeError) == wait
    assert (queued.done(), queued.cancelled()) == (True, cancel)


async def test_two_calls_that_both_shut_down_do_not_wait_for_each_other(runtime):
    executor, both_run = runtime.executor(), threading.Barrier(2)
    futures = [
        executor.submit(lambda: (both_run.wait(PATIENCE), executor.shutdown())) for _ in "ab"
    ]
    assert [type(future.exception(PATIENCE)) for future in futures] == [RuntimeError] * 2


@pytest.mark.parametrize("through", ["executor", "loop"])
async def test_a_call_may_hand_the_shutdown_on(runtime, through):
    def shut_down():
        may_end.set()
        executor.shutdown()
        outcome.set_result(own.done())

    def call():
        assert is_known.wait(PATIENCE)
        (runtime_too.executor().submit if through == "executor" else loop.call_soon_threadsafe)(
            shut_down
        )
        assert may_end.wait(PATIENCE)

    loop, outcome = asyncio.get_running_loop(), concurrent.futures.Future()
    executor, is_known, may_end = runtime.executor(), threading.Event(), threading.Event()
    async with aiocpu.Runtime(threads=1) as runtime_too:
        own = executor.submit(call)
        is_known.set()
        await until(outcome.done)
    assert outcome.result()


@pytest.mark.parametrize("spill_after", [None, 0.001])
@pytest.mark.parametrize("mode", ["high", "low"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.usefixtures("impatient")
async def test_callbacks_may_wait_for_a_call_that_needs_their_workers(count, mode, spill_after):
    def shut_down(_):
        executor.shutdown()
        outcomes.append(queued.done())

    topology, go, outcomes = aiocpu.Topology.synthetic(big=range(count)), threading.Event(), []
    async with aiocpu.Runtime(topology=topology, pin="none", spill_after=spill_after) as runtime:
        executor = runtime.executor(mode)
        for _ in range(count):
            executor.submit(go.wait).add_done_callback(shut_down)
        queued = executor.submit(int)
        go.set()
        await until(lambda: len(outcomes) == count and queued.done())
    assert all(outcomes)


async def test_an_aborted_close_fails_queued_futures(solo, gate):
    executor = solo.executor()
    _, queued = executor.submit(gate), executor.submit(same, 1)
    closing = asyncio.create_task(solo.aclose())
    await asyncio.sleep(0)
    closing.cancel()
    with pytest.raises(aiocpu.RuntimeClosed):
        await asyncio.wrap_future(queued)
    gate.open()
    await asyncio.wait([closing])


def test_futures_submitted_before_exit_still_run():
    assert (
        run_script("""
        import asyncio, time, aiocpu
        executor = asyncio.run(aiocpu.Runtime().start()).executor()
        futures = [executor.submit(time.sleep, 0.02) for _ in range(9)]
        executor.submit(print, "ran")
    """)
        == "ran"
    )


async def test_its_max_workers_follows_its_mode_the_callers_and_reconfigure(duo):
    inheriting, low = duo.executor(), duo.executor("low")
    await duo.reconfigure("full")
    assert (inheriting._max_workers, low._max_workers) == (2, 1)
    with duo.power("high"):
        assert inheriting._max_workers == 1
    await duo.reconfigure(threads=1)
    assert inheriting._max_workers == 1


async def test_reading_max_workers_does_not_rotate_a_rand_mode(pair):
    async with aiocpu.Runtime("rand_high", threads=1, topology=pair, rotate_every=1) as runtime:
        before = runtime.plan
        for executor in runtime.executor(), runtime.executor("rand_high"):
            assert (executor._max_workers, runtime.plan) == (1, before)
        await runtime.run(cpu)
        assert runtime.plan != before
