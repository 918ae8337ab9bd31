import asyncio
import contextvars
import threading

import numpy as np
import pytest

import aiocpu

from ..support import PATIENCE, same, started, until

variable = contextvars.ContextVar("variable", default="unset")


@pytest.mark.parametrize("args", [(), (1,), (1, 2, 3)])
async def test_run_passes_arguments_and_runs_off_the_loop(runtime, args):
    got, thread = await runtime.run(lambda *a: (a, threading.get_ident()), *args)
    assert got == args
    assert thread != threading.get_ident()


@pytest.mark.parametrize("chunk_size", [None, 1, 7, 10**9])
@pytest.mark.parametrize("count", [0, 1, 2, 3, 100, 5001])
async def test_each_item_runs_once_and_order_is_kept(runtime, count, chunk_size):
    seen = []
    results = await runtime.parallel_map(
        lambda i: seen.append(i) or -i, list(range(count)), chunk_size=chunk_size
    )
    assert results == [-i for i in range(count)]
    assert sorted(seen) == list(range(count))


@pytest.mark.parametrize("make", [list, tuple, iter, dict.fromkeys, same, bytes])
async def test_any_iterable_works(runtime, make):
    assert await runtime.parallel_map(str, make(range(200))) == list(map(str, range(200)))


async def test_several_iterables_are_zipped(runtime):
    results = await runtime.parallel_map(divmod, range(50_000), [7] * 50_000)
    assert results == [divmod(i, 7) for i in range(50_000)]


async def test_input_is_a_snapshot_and_is_left_alone(solo, gate):
    items = [1, 2, 3]
    task = await started(solo.parallel_map(lambda i: -gate(i), items))
    items[1:] = [99]
    gate.open()
    assert await task == [-1, -2, -3]
    assert items == [1, 99]


async def test_arrays_are_indexed_along_axis_0_uncopied(runtime):
    array = np.zeros((40, 3))
    await runtime.parallel_map(lambda row, value: row.fill(value), array, range(40))
    assert array[:, 2].tolist() == list(range(40))


async def test_tiny_items_are_grouped(runtime):
    await runtime.parallel_map(same, range(100_000))
    workers = runtime.stats().workers
    assert sum(worker.items for worker in workers) == 100_000
    assert sum(worker.chunks for worker in workers) < 10_000


@pytest.mark.parametrize("stalled", [0, 1, 30_000, 99_000])
async def test_a_stalled_item_does_not_hold_up_the_rest_of_its_chunk(runtime, stalled):
    seen = []
    rest_ran = threading.Event()

    def work(i):
        if i == stalled:
            assert rest_ran.wait(PATIENCE)
        seen.append(i)
        if len(seen) == 99_999:
            rest_ran.set()
        return i

    assert await runtime.parallel_map(work, range(100_000)) == list(range(100_000))
    assert len(seen) == 100_000


async def test_progress_counts_every_item_on_the_loop_as_it_goes(runtime, gate):
    counts, threads = [], set()

    def progress(count):
        counts.append(count)
        threads.add(threading.get_ident())

    def work(i):
        return gate(i) if i == 5000 else i

    task = await started(runtime.parallel_map(work, range(10_000), progress=progress))
    await until(lambda: sum(counts) == 9999)
    gate.open()
    assert await task == list(range(10_000))
    assert sum(counts) == 10_000
    assert min(counts) > 0
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("count", [1, 100_000])
@pytest.mark.parametrize("kind", [RuntimeError, StopIteration, asyncio.CancelledError])
async def test_an_error_in_progress_fails_the_map(runtime, count, kind):
    def progress(done):
        raise kind(kind.__name__)

    with pytest.raises(RuntimeError, match=kind.__name__):
        await runtime.parallel_map(same, range(count), progress=progress)


async def test_progress_sees_the_callers_context(runtime):
    seen = set()
    variable.set("caller")
    await runtime.parallel_map(same, range(9), progress=lambda done: seen.add(variable.get()))
    assert seen == {"caller"}


async def test_index_is_exclusive_within_a_job(runtime):
    locks = [threading.Lock(), threading.Lock()]
    both = threading.Barrier(2)

    def work(i):
        worker = aiocpu.current_worker()
        assert locks[worker.index].acquire(blocking=False)
        if i < 2:
            both.wait(PATIENCE)
        locks[worker.index].release()
        return worker.index, worker.count

    assert set(await runtime.parallel_map(work, range(500), chunk_size=1)) == {(0, 2), (1, 2)}


async def test_context_reaches_the_function_and_writes_do_not_leak(runtime):
    def swap(value):
        before = variable.get()
        variable.set(value)
        return before

    variable.set("caller")
    assert [await runtime.run(swap, i) for i in range(4)] == ["caller"] * 4
    assert set(await runtime.parallel_map(swap, range(50_000))) == {"caller"}
    assert variable.get() == "caller"


@pytest.mark.parametrize("callers", ["unset", []], ids=["new", "replaced by its equal"])
@pytest.mark.parametrize("columns", [1, 2])
async def test_no_tiny_item_sees_what_another_has_set(solo, callers, columns):
    def work(i, _=None):
        before = variable.get()
        if i % 40_000 == 39_999:
            variable.set([])
        return before is callers

    callers = variable.get() if callers else callers
    if not callers:
        variable.set(callers)
    assert all(await solo.parallel_map(work, *[range(100_000)] * columns))


async def test_a_write_that_cannot_be_noticed_in_time_is_an_error(solo, monkeypatch):
    def work(i):
        if i == 5000:
            kept.append(contextvars.copy_context())
            variable.set(i)
        return variable.get()

    kept = []
    monkeypatch.setattr("aiocpu._workers.functions.runners._TINY_SECONDS", PATIENCE)
    with pytest.raises(RuntimeError, match="other items may have seen"):
        await solo.parallel_map(work, range(10_000))


@pytest.mark.parametrize("stage", ["map", "flat_map"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_no_item_of_a_stage_sees_what_another_has_set(solo, stage, is_async):
    def swap(value):
        before = variable.get()
        variable.set(value)
        return [before]

    async def swap_async(value):
        return swap(value)

    async def swap_and_yield(value):
        yield swap(value)[0]

    fn = {"map": swap_async, "flat_map": swap_and_yield}[stage] if is_async else swap
    async with getattr(solo.pipeline(range(200)), stage)(fn) as results:
        assert {str(each).strip("[']") async for each in results} == {"unset"}


async def test_concurrent_callers_each_see_their_own_context(runtime):
    async def ask(name):
        variable.set(name)
        return set(await runtime.parallel_map(lambda _: variable.get(), range(3000)))

    assert await asyncio.gather(*map(ask, "abc")) == [{"a"}, {"b"}, {"c"}]


@pytest.mark.parametrize("function", [aiocpu.current_worker, lambda: aiocpu.unpinned().__enter__()])
def test_worker_functions_refuse_other_threads(function):
    with pytest.raises(RuntimeError, match="outside any function"):
        function()
