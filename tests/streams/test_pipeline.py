import asyncio
import contextvars
import itertools
import queue
import random
import signal
import subprocess
import threading
import time

import pytest

import aiocpu

from ..support import (
    PATIENCE,
    cancelled,
    child,
    cpu,
    own_threads,
    posix_only,
    same,
    script,
    started,
    turns,
    until,
)
from .helpers import collect, same_async


class Source:
    """An endless source, sync or async, that notes what is done to it."""

    def __init__(self, is_async):
        self.pulled, self.closed = 0, False
        self.items = self._async() if is_async else self._sync()

    def _sync(self):
        try:
            for self.pulled in itertools.count(1):
                yield self.pulled - 1
        finally:
            self.closed = True

    async def _async(self):
        try:
            for self.pulled in itertools.count(1):
                yield self.pulled - 1
        finally:
            await asyncio.sleep(0)
            self.closed = True


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def source(request):
    return Source(request.param)


both_kinds = pytest.mark.parametrize("is_async", [False, True], ids=["threaded", "on-loop"])


def stage(fn, is_async):
    async def on_loop(item):
        await asyncio.sleep(0)
        return fn(item)

    return on_loop if is_async else fn


@pytest.mark.parametrize("buffer", [1, 64])
@pytest.mark.parametrize("count", [0, 1, 1000])
@pytest.mark.parametrize("make", [list, iter])
async def test_a_chain_finishes_on_one_worker(solo, make, count, buffer):
    pipeline = (
        solo.pipeline(make(range(count)), buffer)
        .map(str)
        .map(same_async, concurrency=3)
        .batch(7)
        .map(same)
        .unbatch()
        .map(int)
    )
    assert await collect(pipeline) == list(range(count))
    assert [s.items for s in pipeline.stats().stages] == [count] * 3 + [-(-count // 7)] * 2 + [
        count
    ] * 2


async def test_random_chains_lose_nothing(duo):
    rng = random.Random(5)
    for _ in range(30):
        pipeline, in_order = duo.pipeline(iter(range(400)), buffer=rng.choice([1, 3, 64])), True
        for _ in range(rng.randint(0, 4)):
            in_order &= (ordered := rng.random() < 0.8)
            fn = rng.choice([same, same_async, lambda i: time.sleep(0) or i])
            pipeline = pipeline.map(
                fn,
                ordered=ordered,
                concurrency=rng.randint(1, 4),
                mode=rng.choice([None, "low", "high"]),
            )
            if rng.random() < 0.3:
                pipeline = pipeline.batch(rng.randint(1, 9), rng.choice([None, 0])).unbatch()
        results = await collect(pipeline)
        assert (results if in_order else sorted(results)) == list(range(400))


async def test_stages_use_their_own_mode_or_the_one_in_force_on_entry(duo):
    async def ask(row):
        return *row, await duo.run(cpu)

    variable = contextvars.ContextVar("variable")
    pipeline = (
        duo.pipeline([()] * 20)
        .map(lambda _: (variable.get(), cpu()))
        .map(lambda row: (*row, cpu()), mode="high")
        .map(ask)
        .map(ask, mode="high")
    )
    big, little = duo.topology.allowed
    variable.set("entry")
    async with duo.power("low"):
        assert set(await collect(pipeline)) == {("entry", little, big, little, big)}


async def test_a_blocking_source_is_off_the_loop_and_the_pool_and_no_item_is_held_back(solo):
    feed, threads = queue.Queue(), set()

    def items():
        while (item := feed.get(timeout=PATIENCE)) is not None:
            threads.add(threading.current_thread().name)
            yield item

    async with solo.pipeline(items()).map(same).map(same) as results:
        for item in range(200):
            feed.put(item)
            assert await anext(results) == item
        feed.put(None)
    assert threads == {"aiocpu-source"}


async def test_results_before_a_stalled_item_leave_its_hop(runtime, gate):
    async with runtime.pipeline(range(5000)).map(lambda i: gate(i) if i == 3030 else i) as results:
        assert [await anext(results) for _ in range(3030)] == list(range(3030))
        gate.open()


async def test_unordered_results_pass_a_stalled_item(runtime, gate):
    pipeline = runtime.pipeline(range(2000)).map(
        lambda i: gate(i) if i == 900 else i, concurrency=2, ordered=False
    )
    async with pipeline as results:
        assert len({await anext(results) for _ in range(1999)}) == 1999
        gate.open()
        assert [item async for item in results] == [900]


async def test_cheap_stages_move_many_items_per_hop(runtime):
    await collect(runtime.pipeline(range(20_000)).map(same))
    assert sum(worker.chunks for worker in runtime.stats().workers) < 5000


async def test_an_async_stage_runs_up_to_its_concurrency_and_keeps_no_idle_tasks(runtime):
    running, release = [], asyncio.Event()

    async def hold(item):
        running.append(item)
        await release.wait()

    async with runtime.pipeline(range(20)).map(hold, concurrency=7) as results:
        await turns()
        assert running == list(range(7))
        release.set()
        assert len([item async for item in results]) == 20
    async with runtime.pipeline(range(3)).map(same_async, concurrency=5000) as results:
        await anext(results)
        assert len(asyncio.all_tasks()) < 10


async def test_later_stages_go_first_when_workers_are_scarce(solo, gate):
    order, more, hold = [], asyncio.Event(), asyncio.Event()

    async def items():
        yield 0
        await more.wait()
        yield 1

    async def middle(item):
        await hold.wait()
        return item

    pipeline = (
        solo.pipeline(items())
        .map(lambda i: order.append(("first", i)) or i)
        .map(middle)
        .map(lambda i: order.append(("last", i)))
    )
    task = await started(collect(pipeline))
    await until(lambda: order)
    blocker = await started(solo.run(gate))
    await gate.reached()
    for depth, event in enumerate((more, hold), 1):
        event.set()
        await until(lambda: solo.stats().queues["normal"].depth == depth)
    gate.open()
    await asyncio.gather(task, blocker)
    assert order[:3] == [("first", 0), ("last", 0), ("first", 1)]


async def stays_at(source, bound):
    await until(lambda: source.pulled >= bound)
    await asyncio.sleep(0.05)  # Nothing announces an item that should not be pulled.
    assert source.pulled == bound


async def test_a_stalled_consumer_bounds_what_is_pulled(runtime, source):
    pipeline = (
        runtime.pipeline(source.items, buffer=8)
        .map(same, concurrency=2)
        .map(same_async, concurrency=3)
    )
    async with pipeline as results:
        await stays_at(source, 8 + (8 + 2) + (8 + 3))
        await anext(results)
        await stays_at(source, 30)
        assert all(stage.blocked_seconds > 0 for stage in pipeline.stats().stages)


async def test_a_stalled_first_item_bounds_what_is_pulled(runtime, source, gate):
    async with runtime.pipeline(source.items, buffer=8).map(lambda i: i or gate(i), concurrency=2):
        await stays_at(source, 8 + (8 + 2))
        gate.open()


async def test_batching_bounds_what_is_pulled(runtime, source):
    async with runtime.pipeline(source.items, buffer=8).batch(5):
        await stays_at(source, 8 + 10)


@pytest.mark.parametrize("route", ["break", "error", "cancel", "stage error"])
async def test_leaving_closes_the_source_and_leaves_nothing(runtime, source, route, caplog):
    cleaned = []

    async def careful(item):
        try:
            await asyncio.sleep(0 if item < 10 else PATIENCE)
            return item
        finally:
            await asyncio.sleep(0)
            cleaned.append(item)

    async def consume():
        failing = 9 if route == "stage error" else -1
        pipeline = runtime.pipeline(source.items, 64).map(same).map(careful)
        async with pipeline.map(lambda i: i / (i != failing)) as results:
            async for item in results:
                if item == 9 and route == "break":
                    break
                if item == 9 and route == "error":
                    raise ZeroDivisionError
                if item == 9:
                    asyncio.current_task().cancel()

    tasks, threads = asyncio.all_tasks(), own_threads()
    (outcome,) = await asyncio.gather(consume(), return_exceptions=True)
    expected = {"break": type(None), "cancel": asyncio.CancelledError}.get(route, ZeroDivisionError)
    assert type(outcome) is expected
    assert (source.closed, cleaned[-1]) == (True, 10)
    assert (asyncio.all_tasks(), own_threads(), runtime.stats().running) == (tasks, threads, 0)
    assert not caplog.records


async def test_leaving_at_once_still_closes_the_source(runtime, source):
    await anext(source.items) if hasattr(source.items, "asend") else next(source.items)
    async with runtime.pipeline(source.items).map(same):
        pass
    assert source.closed


@both_kinds
@pytest.mark.parametrize("concurrency", [1, 2])
async def test_an_error_comes_as_itself_after_the_items_before_it(runtime, is_async, concurrency):
    error, ran, seen = KeyError("bad"), [], []

    def work(i):
        ran.append(i)
        if i == 500:
            raise error
        return i

    pipeline = (
        runtime.pipeline(range(9999))
        .map(stage(work, is_async), name="parse", concurrency=concurrency)
        .batch(7)
        .unbatch()
    )
    with pytest.raises(KeyError) as caught:
        async with pipeline as results:
            async for item in results:
                seen.append(item)
    assert caught.value is error
    assert error.__notes__ == ["aiocpu: raised in pipeline stage 'parse', on item 500: 500"]
    assert seen == list(range(500))
    assert concurrency > 1 or ran[-1] == 500
    assert [s.errors for s in pipeline.stats().stages] == [0, 1, 0, 0]


async def test_an_error_stops_the_earlier_stages_while_the_block_is_still_open(runtime, source):
    cleaned, is_holding = [], threading.Event()

    async def hold(item):
        try:
            if item:
                is_holding.set()
                await asyncio.sleep(PATIENCE * 9)
        finally:
            cleaned.append(item)

    def fail(item):
        assert is_holding.wait(PATIENCE)
        raise TypeError(item)

    async with runtime.pipeline(source.items).map(hold).map(fail):
        await until(lambda: source.closed and cleaned == [0, 1])


@both_kinds
@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
async def test_control_flow_exceptions_do_not_pass_for_the_end(runtime, is_async, kind):
    def work(_):
        raise kind

    with pytest.raises(RuntimeError, match=kind.__name__):
        await collect(runtime.pipeline(range(9)).map(stage(work, is_async)))


@both_kinds
@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit])
async def test_base_exceptions_reach_the_consumer_and_are_never_skipped(runtime, is_async, kind):
    def work(_):
        raise kind

    with pytest.raises(kind):
        await collect(runtime.pipeline(range(9)).map(stage(work, is_async), on_error="skip"))


@both_kinds
async def test_skipped_errors_are_logged_and_counted(runtime, is_async, caplog):
    pipeline = runtime.pipeline(["1", "x", "2", "y", "y"] * 20, 2).map(
        stage(int, is_async), on_error="skip"
    )
    assert await collect(pipeline) == [1, 2] * 20
    assert pipeline.stats().stages[1].errors == len(caplog.records) == 60


@both_kinds
async def test_a_sources_error_follows_its_items(runtime, is_async):
    def items():
        yield 1
        raise OSError("disk")

    async def async_items():
        for item in items():
            yield item

    async with runtime.pipeline(async_items() if is_async else items()).map(same) as results:
        assert await anext(results) == 1
        with pytest.raises(OSError, match="disk") as caught:
            await anext(results)
    assert "'source'" in caught.value.__notes__[0]


async def test_an_error_that_the_consumer_never_reached_is_logged(runtime, caplog):
    pipeline = runtime.pipeline([1, 0]).map(lambda i: 1 / i).map(same)
    async with pipeline as results:
        await anext(results)
        await until(lambda: pipeline.stats().stages[1].errors)
        await turns()
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_closing_the_runtime_ends_a_pipeline_with_an_error(runtime, source):
    task = await started(collect(runtime.pipeline(source.items).map(same)))
    await until(lambda: source.pulled > 500)
    await runtime.aclose()
    with pytest.raises(aiocpu.RuntimeClosed):
        await task
    assert source.closed


async def test_a_pipeline_waits_where_a_call_is_refused(pair, gate):
    async with aiocpu.Runtime(topology=pair, max_pending=0) as runtime:
        busy = await started(runtime.broadcast(gate))
        task = await started(collect(runtime.pipeline(range(99)).map(same)))
        await until(lambda: runtime.stats().queues["normal"].depth)
        gate.open()
        assert await task == list(range(99))
        await busy


async def test_a_cancelled_read_loses_no_item(runtime, gate):
    async with runtime.pipeline([1, 2]).map(gate) as results:
        read = await started(anext(results))
        read.cancel()
        await cancelled(read)
        gate.open()
        assert [item async for item in results] == [1, 2]


async def test_batches_close_by_size_and_by_cost(runtime):
    pipeline = runtime.pipeline([1, 1, 1, 1, 4, 9, 2, 3, 1]).batch(3, max_cost=5, cost=sum)
    assert await collect(pipeline) == [[1, 1, 1], [1, 4], [9], [2, 3], [1]]


async def test_the_deadline_runs_from_a_batchs_first_item(runtime):
    async def trickle():
        for item in itertools.count():
            yield item
            await asyncio.sleep(0.002)

    async with runtime.pipeline(trickle()).batch(10**6, max_wait=0.02) as results:
        first, second = await anext(results), await anext(results)
    assert first + second == list(range(len(first) + len(second)))


async def test_a_batch_leaves_before_a_timer_of_twice_its_max_wait(runtime):
    async def one_item():
        yield 1
        await asyncio.Event().wait()

    pipeline = runtime.pipeline(one_item()).batch(9, max_wait=0.02)
    async with pipeline:
        await turns()
        await asyncio.sleep(0.04)  # Timers fire in order, however late.
        await turns()
        assert pipeline.stats().stages[1].items == 1


async def test_stats_name_the_bottleneck(runtime):
    pipeline = (
        runtime.pipeline(range(20)).map(same).map(lambda i: time.sleep(0.01), name="slow").map(same)
    )
    assert pipeline.stats().bottleneck is None
    await collect(pipeline)
    stats = pipeline.stats()
    assert [stage.name for stage in stats.stages] == ["source", "same", "slow", "same #2"]
    assert stats.bottleneck == "slow"
    assert stats.stages[2].busy_seconds >= 0.2
    assert stats.stages[3].starved_seconds > 0


async def test_builders_are_immutable_and_a_pipeline_runs_once(runtime):
    base = runtime.pipeline([1, 2])
    assert (await collect(base.map(str)), await collect(base)) == (["1", "2"], [1, 2])
    one_shot = runtime.pipeline(iter([1]))
    await collect(one_shot.map(str))
    for spent in (base, one_shot):
        with pytest.raises(RuntimeError, match="already run"):
            await collect(spent)


async def test_iterating_outside_the_block_is_refused(runtime):
    with pytest.raises(TypeError, match="async with"):
        aiter(runtime.pipeline([1]))
    async with runtime.pipeline([1]) as results:
        pass
    with pytest.raises(RuntimeError, match="async with"):
        await anext(results)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda rt: rt.pipeline(Source), "not iterable"),
        (lambda rt: rt.pipeline([], buffer=0), "buffer=0"),
        (lambda rt: rt.pipeline([]).map(3), "not callable"),
        (lambda rt: rt.pipeline([]).map(same, concurrency=0), "concurrency=0"),
        (lambda rt: rt.pipeline([]).map(same, on_error="ignore"), "'ignore'"),
        (lambda rt: rt.pipeline([]).map(same, mode="x"), "'x'"),
        (lambda rt: rt.pipeline([]).map(same_async, isolate=True), "isolate"),
        (lambda rt: rt.pipeline([]).map(Source._async), "unbatch"),
        (lambda rt: rt.pipeline([]).batch(0), "size=0"),
        (lambda rt: rt.pipeline([]).batch(2, -1), "max_wait=-1"),
        (lambda rt: rt.pipeline([]).batch(2, max_cost=3), "together"),
    ],
)
def test_bad_shapes_are_refused_when_built(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        build(aiocpu.Runtime())


async def test_unbatching_what_is_not_iterable_says_so(runtime):
    with pytest.raises(TypeError, match=r"unbatch\(\) got a int"):
        await collect(runtime.pipeline([[1], 2]).unbatch())


async def test_a_result_that_needs_no_waiting_is_not_held_for_the_next(runtime):
    first_seen = asyncio.Event()

    async def fetch(item):
        if item:
            await first_seen.wait()
        return item

    async with runtime.pipeline([0, 1]).map(fetch) as results:
        assert await anext(results) == 0
        first_seen.set()
        assert await anext(results) == 1


async def test_a_large_batch_closes_at_its_cost_without_waiting_for_more(runtime):
    async def items():
        for item in range(702):
            yield item
        await asyncio.Event().wait()

    async with runtime.pipeline(items(), 5).batch(9999, max_cost=351, cost=len) as results:
        assert [*await anext(results), *await anext(results)] == list(range(702))


@pytest.mark.parametrize("at", [3, 150])
async def test_a_costs_error_follows_the_items_before_it(runtime, at):
    pipeline = runtime.pipeline([1] * at + ["a"] * 99).batch(999, max_cost=999, cost=sum)
    async with pipeline as results:
        assert await anext(results) == [1] * at
        with pytest.raises(TypeError):
            await anext(results)


@pytest.mark.parametrize("route", ["stage error", "error", "cancel"])
async def test_a_blocked_source_hides_no_error(runtime, gate, route, caplog, monkeypatch):
    monkeypatch.setattr("aiocpu.streams._pipelines.stages.sources._BLOCKED_SECONDS", 0)
    closed = []

    def items():
        try:
            yield 1
            yield gate()
        finally:
            closed.append(True)

    def work(item):
        while not gate.arrived:
            time.sleep(0.001)
        return item / (route != "stage error")

    async def consume():
        async with runtime.pipeline(items()).map(work) as results:
            async for _ in results:
                if route == "error":
                    raise ZeroDivisionError
                asyncio.current_task().cancel()

    (outcome,) = await asyncio.gather(consume(), return_exceptions=True)
    assert type(outcome) is (asyncio.CancelledError if route == "cancel" else ZeroDivisionError)
    assert ("left behind" in caplog.text, closed) == (True, [])
    gate.open()
    await until(lambda: closed and "aiocpu-source" not in own_threads())


async def test_a_transform_that_returns_leaves_a_blocked_source_behind(
    runtime, gate, caplog, monkeypatch
):
    monkeypatch.setattr("aiocpu.streams._pipelines.stages.sources._BLOCKED_SECONDS", 0.05)

    def items():
        yield 1
        yield gate()

    def first(inputs):
        item = next(inputs)
        while not gate.arrived:
            time.sleep(0.001)
        return [item]

    async with runtime.pipeline(items()).transform(first) as results:
        assert [item async for item in results] == [1]
    assert "left behind" in caplog.text
    gate.open()
    await until(lambda: "aiocpu-source" not in own_threads())


@pytest.mark.parametrize("ending", [pytest.param("Ctrl-C", marks=posix_only), "bad line"])
def test_a_quiet_stdin_does_not_hold_up_the_exit(ending):
    source = """
        import asyncio, signal, sys, aiocpu
        signal.signal(signal.SIGINT, signal.default_int_handler)
        async def main():
            async with aiocpu.Runtime() as runtime, runtime.pipeline(sys.stdin).map(int) as numbers:
                async for number in numbers:
                    print(number, flush=True)
        asyncio.run(main())
    """
    with child(script(source), stdin=subprocess.PIPE) as process:
        print(1, file=process.stdin, flush=True)
        assert process.stdout.readline() == "1\n"
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            print("two", file=process.stdin, flush=True)
        assert process.wait(PATIENCE) == (-signal.SIGINT if ending == "Ctrl-C" else 1)
        assert ("KeyboardInterrupt" if ending == "Ctrl-C" else "'two") in process.stderr.read()


async def test_a_plain_break_leaves_a_quiet_source_behind(runtime, gate, monkeypatch):
    def quiet():
        try:
            yield 1
            yield gate()
        finally:
            closed.append(True)

    closed = []
    monkeypatch.setattr("aiocpu.streams._pipelines.stages.sources._BLOCKED_SECONDS", 0.01)
    async with runtime.pipeline(quiet()) as results:
        async for _ in results:
            await gate.reached()
            break
    assert not gate.passed
    gate.open()
    await until(lambda: closed)
