"""Loops that die with work pending, and event loops that are not asyncio's."""

import asyncio
import gc
import itertools
import threading
import weakref

import pytest

import aiocpu

from ..support import (
    PATIENCE,
    Gate,
    cores,
    loop_factories,
    own_threads,
    run_script,
    same,
    turns,
    until,
)


async def in_batcher(runtime, gate):
    async with runtime.batcher(gate, max_wait=1e6) as infer:
        await infer(1)


async def in_batch(runtime, gate):
    async with runtime.batcher(gate, max_size=1) as infer:
        await asyncio.gather(infer(1), infer(2))


async def in_schedule(runtime, gate):
    async with runtime.schedule(gate, 9) as job:
        await job


async def in_pipeline(runtime, gate):
    async def pause(item):
        await asyncio.Event().wait()

    async with runtime.pipeline(itertools.count()).map(gate).batch(2).map(pause) as results:
        await anext(results)


async def in_async_source(runtime, gate):
    class Silent:
        def __aiter__(self):
            return self

        async def __anext__(self):
            await asyncio.Event().wait()

    async with runtime.pipeline(Silent()).map(gate) as results:
        await anext(results)


async def in_own_runtime(runtime, gate):
    async with aiocpu.Runtime(topology=runtime.topology) as own:
        await own.run(gate)


WORK = {
    "call": lambda runtime, gate: runtime.run(gate),
    "map": lambda runtime, gate: runtime.parallel_map(gate, range(9), progress=same),
    **{fn.__name__: fn for fn in (in_batcher, in_batch, in_schedule, in_pipeline)},
    **{fn.__name__: fn for fn in (in_async_source, in_own_runtime)},
}


def started_runtime():
    return asyncio.run(aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1))).start())


def close(runtime):
    asyncio.run(asyncio.wait_for(runtime.aclose(), PATIENCE))


def loop_left_with(work, runtime, gate, new_loop):
    loop = new_loop()
    loop.set_exception_handler(lambda *_: None)  # "Task was destroyed but it is pending"
    loop.tasks = [loop.create_task(work(runtime, gate))]
    loop.run_until_complete(turns())
    if work not in (in_batcher, in_async_source):
        loop.run_until_complete(gate.reached())
    return loop


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "stopped"])
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_a_dead_loop_does_not_hold_closing_up(new_loop, work, is_closed):
    runtime, gate = started_runtime(), Gate()
    loop = loop_left_with(work, runtime, gate, new_loop)
    if is_closed:
        loop.close()
    gate.open()
    close(runtime)
    loop.close()
    del loop
    asyncio.run(until(lambda: gc.collect() is not None and not own_threads()))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("new_loop", "is_closed"),
    # uvloop itself never frees a loop that is dropped unclosed.
    [(asyncio.new_event_loop, False), *((factory, True) for factory in loop_factories().values())],
)
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_an_open_runtime_keeps_nothing_of_a_dead_loop(new_loop, work, is_closed):
    runtime, gate = started_runtime(), Gate()
    threads = own_threads()
    loop = loop_left_with(work, runtime, gate, new_loop)
    if is_closed:
        loop.close()
    reference = weakref.ref(loop)
    del loop
    gate.open()
    asyncio.run(until(lambda: gc.collect() is not None and reference() is None))
    asyncio.run(until(lambda: own_threads() == threads))
    assert asyncio.run(runtime.run(same, 1)) == 1
    close(runtime)


def test_an_endless_map_ends_with_its_closed_loop_and_says_so(new_loop, caplog):
    def endless(runtime, gate):
        return runtime.parallel_map(lambda i: gate(threading.Event().wait(0.01)), range(10**6))

    runtime, gate = started_runtime(), Gate()
    loop_left_with(endless, runtime, gate, new_loop).close()
    gate.open()
    asyncio.run(until(lambda: gc.collect() is not None and "loop was closed" in caplog.text))
    assert runtime.stats().running == 0
    close(runtime)


def test_a_stopped_loop_still_gets_its_results_after_closing(new_loop):
    runtime, gate = started_runtime(), Gate()
    loop = loop_left_with(WORK["map"], runtime, gate, new_loop)
    gate.open()
    close(runtime)
    assert loop.run_until_complete(loop.tasks[0]) == list(range(9))
    loop.close()


def test_a_loop_may_move_to_another_thread_while_the_first_runs_a_new_one(new_loop):
    runtime, first = started_runtime(), new_loop()
    assert first.run_until_complete(runtime.run(same, 1)) == 1
    (thread := threading.Thread(target=first.run_forever)).start()
    for _ in range(3):
        assert asyncio.run(runtime.run(same, 2)) == 2
        assert asyncio.run_coroutine_threadsafe(runtime.run(same, 3), first).result(PATIENCE) == 3
    first.call_soon_threadsafe(first.stop)
    thread.join()
    first.close()
    close(runtime)


def test_under_trio_it_says_that_it_needs_asyncio():
    pytest.importorskip("trio")
    assert (
        run_script("""
        import asyncio, trio, aiocpu
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        runtime = loop.run_until_complete(aiocpu.Runtime().start())
        loop.run_until_complete(runtime.run(int))
        said = set()
        for use in (
            aiocpu.Runtime().start, aiocpu.probe, runtime.refresh, runtime.aclose,
            lambda: runtime.run(int), lambda: runtime.parallel_map(int, "1"),
            lambda: runtime.broadcast(int), lambda: runtime.parallel_for(id, 1),
            runtime.pipeline([1]).__aenter__, runtime.batcher(list).__aenter__,
            runtime.schedule(id, 1).__aenter__,
        ):
            async def main():
                await use()
            try:
                trio.run(main)
            except RuntimeError as error:
                said.add(str(error)[:20])
            else:
                said.add(repr(use))
        loop.run_until_complete(runtime.aclose())
        loop.close()
        print(said)
    """)
        == "{'aiocpu needs asyncio'}"
    )
