"""A closed runtime starts afresh."""

import asyncio
import threading

import pytest

import aiocpu

from ..support import own_threads, posix_only, run_script, same, started, until


def test_a_global_serves_one_loop_after_another(pair, new_loop):
    runtime, prepared = aiocpu.Runtime(topology=pair, initializer=lambda: prepared.append(1)), []

    async def serve():
        async with runtime, runtime.power("high"):
            assert runtime.stats().queues["high"].chunks == 0
            return await runtime.run(threading.current_thread)

    workers = set()
    for _ in range(3):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            workers.add(runner.run(serve()))
        assert not own_threads()
    assert (len(workers), len(prepared)) == (3, 6)


async def test_it_keeps_the_settings_that_it_had_last(runtime):
    await runtime.reconfigure(threads=1)
    await runtime.aclose()
    with pytest.raises(aiocpu.RuntimeClosed):
        await runtime.run(int)
    await runtime.start()
    assert runtime.plan.threads == 1


async def test_an_executor_and_a_mode_from_before_go_on_working(runtime):
    executor = runtime.executor()
    async with runtime.power("low"):
        await runtime.aclose()
        await runtime.start()
        worker = await asyncio.wrap_future(executor.submit(threading.current_thread))
    assert worker.name.endswith("-low")


async def test_it_cannot_start_while_it_is_closing(solo, gate):
    call = await started(solo.run(gate, 1))
    await gate.reached()
    closing = await started(solo.aclose())
    with pytest.raises(aiocpu.RuntimeClosed, match="being closed"):
        await solo.start()
    gate.open()
    assert await call == 1
    await closing
    await solo.start()
    assert await solo.run(same, 2) == 2


async def test_starts_that_meet_make_one_pool(pair):
    runtime = aiocpu.Runtime(topology=pair)
    for _ in range(2):
        await asyncio.gather(runtime.start(), asyncio.to_thread(runtime.__enter__), runtime.start())
        assert len(own_threads()) == 3
        await runtime.aclose()
    await until(lambda: not own_threads())


@posix_only
def test_a_forked_child_can_start_its_copy():
    source = """
        import os, warnings, aiocpu

        warnings.filterwarnings("ignore", ".*multi-threaded")
        with aiocpu.Runtime() as runtime:
            if not (child := os.fork()):
                with runtime:
                    print(runtime.blocking.run(os.getpid) == os.getpid())
            else:
                print(os.waitpid(child, 0)[1], runtime.blocking.run(abs, -1))
    """
    assert run_script(source).splitlines() == ["True", "0 1"]
