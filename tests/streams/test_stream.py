import asyncio
import contextlib
import contextvars
import gc
import hashlib
import inspect
import itertools
import multiprocessing.pool
import random
import sys
import threading
import time
import weakref

import anyio
import pytest

import aiocpu

from ..support import (
    PATIENCE,
    cancelled,
    cpu,
    mask,
    needs_pins,
    needs_thread_states,
    own_threads,
    posix_only,
    require,
    run_script,
    same,
    started,
    turns,
    until,
)
from .helpers import Counting, collect


def through_emit(fn):
    def emit_all(*args):
        with contextlib.closing(fn(*args)) as items:
            for item in items:
                aiocpu.current_worker().emit(item)

    return emit_all


looks_for_stalls = pytest.mark.parametrize("stall_seconds", [0.002], ids=[""])
# Less often than the GIL changes hands, since a thread sleeps while it waits for that.
looks_slowly = pytest.mark.parametrize("stall_seconds", [0.025], ids=[""])


@pytest.fixture(params=["own clocks", "no thread clocks", "no thread clocks, and a busy process"])
def any_clocks(request, monkeypatch):
    def compute():
        while not may_end.is_set():
            hashlib.sha256(bytes(1_000_000))

    may_end, neighbour = threading.Event(), threading.Thread(target=compute)
    if "no thread clocks" in request.param:
        monkeypatch.setattr("aiocpu._workers.monitor.readings.HAS_THREAD_CLOCKS", False)
        monkeypatch.setattr("aiocpu._workers.monitor.readings._UNSEEN_SECONDS", 0.05)
    if "busy" not in request.param:
        may_end.set()
    neighbour.start()
    yield
    may_end.set()
    neighbour.join()


both_styles = pytest.mark.parametrize("style", [same, through_emit], ids=["yield", "emit"])


def numbers(count):
    yield from range(count)


def stream_threads():
    return [name for name in own_threads() if "stream" in name]


@both_styles
@pytest.mark.parametrize("buffer", [1, 8])
@pytest.mark.parametrize("count", [0, 1, 500])
async def test_items_come_in_order(solo, style, count, buffer):
    assert await collect(solo.stream(style(numbers), count, buffer=buffer)) == list(range(count))
    stats = solo.stats()
    assert (stats.streams, stats.running, stats.workers[0].items) == (0, 0, count)


@both_styles
async def test_it_keeps_one_thread_that_nothing_else_uses(runtime, style):
    local, variable = threading.local(), contextvars.ContextVar("variable")

    def steps():
        local.mark = True
        for _ in range(50):
            yield local.mark, variable.get(), threading.current_thread()

    variable.set("entry")
    for _ in range(2):
        async with runtime.stream(style(steps), buffer=1) as items:
            seen = set()
            async for item in items:
                seen.add(item)
                assert not any(await runtime.broadcast(hasattr, local, "mark"))
        assert [item[:2] for item in seen] == [(True, "entry")]


@needs_pins
async def test_steps_run_on_the_cores_of_its_mode(duo):
    def where():
        for _ in range(20):
            yield cpu(), *mask()

    big, little = duo.topology.allowed
    assert set(await collect(duo.stream(where, mode="high", buffer=1))) == {(big, big)}
    async with duo.power("low"):
        assert set(await collect(duo.stream(where))) == {(little, little)}


async def test_a_wide_stream_holds_its_cores_at_every_step(runtime):
    def grants():
        for _ in range(9):
            yield aiocpu.current_worker().native_threads

    for width in (2, "auto"):
        assert await collect(runtime.stream(grants, buffer=1, native_threads=width)) == [2] * 9


async def test_it_follows_a_reconfigured_runtime(runtime):
    first, second = runtime.topology.allowed
    await runtime.reconfigure(cpus=[first])
    async with runtime.stream(iter, cpu, None, buffer=1) as items:
        assert await anext(items) == first
        await runtime.reconfigure(cpus=[second])
        assert [await anext(items) for _ in range(4)][2:] == [second] * 2


@both_styles
async def test_a_full_buffer_stops_it_and_frees_its_core(solo, style):
    counting = Counting()
    async with solo.stream(style(counting), buffer=3) as items:
        for taken in range(3):
            await until(lambda: counting.made == 3 + taken and not solo.stats().running)
            assert await solo.run(lambda: counting.made) == 3 + taken
            await anext(items)


async def test_a_step_holds_the_core(solo, gate):
    async with solo.stream(lambda: map(gate, [1])) as items:
        await gate.reached()
        call = await started(solo.run(same, 2))
        assert (solo.stats().running, solo.stats().pending) == (1, 1)
        gate.open()
        assert (await anext(items), await call) == (1, 2)


async def test_a_busy_stream_takes_turns_with_other_work(solo):
    counting = Counting()
    async with solo.stream(counting, buffer=10**6):
        await until(lambda: counting.made)
        assert await solo.run(lambda: counting.made) < 10**6


async def test_high_steps_go_before_normal_calls_that_wait(solo, gate):
    order = []

    def steps():
        yield
        order.append("step")

    async with solo.stream(steps, buffer=1, priority="high") as items:
        await until(lambda: solo.stats().workers[0].items)
        calls = [await started(solo.run(gate)), await started(solo.run(order.append, "call"))]
        await gate.reached()
        await anext(items)
        await until(lambda: solo.stats().queues["high"].depth)
        gate.open()
        await asyncio.gather(*calls)
    assert order == ["step", "call"]


@both_styles
@pytest.mark.parametrize("route", ["break", "error", "cancel", "scope"])
async def test_leaving_closes_it_on_its_thread(monkeypatch, runtime, style, route, caplog):
    monkeypatch.setattr("aiocpu._workers.threads.stream.IDLE_SECONDS", 0.01)
    counting = Counting()

    async def consume():
        with anyio.CancelScope() as scope:
            async with runtime.stream(style(counting)) as items:
                await anext(items)
                if route == "error":
                    raise ZeroDivisionError
                if route != "break":
                    (scope if route == "scope" else asyncio.current_task()).cancel()
                    await asyncio.Event().wait()

    (outcome,) = await asyncio.gather(consume(), return_exceptions=True)
    expected = {"error": ZeroDivisionError, "cancel": asyncio.CancelledError}
    assert type(outcome) is expected.get(route, type(None))
    assert counting.threads == {counting.closed_on}
    assert (runtime.stats().streams, runtime.stats().running, caplog.records) == (0, 0, [])
    await until(lambda: not stream_threads())


@both_styles
@pytest.mark.parametrize("abandon", [False, True])
async def test_leaving_waits_for_the_running_step_and_starts_no_other(solo, gate, style, abandon):
    told = []

    def steps():
        aiocpu.current_worker().on_cancel(lambda: told.append(True))
        yield from map(gate, range(9))

    task = await started(collect(solo.stream(style(steps), abandon_on_cancel=abandon)))
    await gate.reached()
    task.cancel()
    await until(lambda: told)
    await turns()
    assert task.done() == abandon
    gate.open()
    await cancelled(task)
    await until(lambda: not solo.stats().streams)
    assert gate.arrived == [0]


async def test_leaving_does_not_wait_for_a_core(solo, gate):
    paused, unstarted = Counting(), Counting()
    async with solo.stream(paused, buffer=1):
        await until(lambda: paused.made)
        blocker = await started(solo.run(gate))
        await gate.reached()
        async with solo.stream(unstarted):
            pass
    assert (paused.closed_on is not None, unstarted.made, solo.stats().pending) == (True, 0, 0)
    gate.open()
    await blocker


@both_styles
@pytest.mark.parametrize("kind", [KeyError, SystemExit, KeyboardInterrupt])
async def test_an_error_comes_as_itself_after_the_items(runtime, style, kind):
    error = kind()

    def steps():
        yield from range(3)
        raise error

    async with runtime.stream(style(steps)) as items:
        await until(lambda: not runtime.stats().streams)
        assert [await anext(items) for _ in range(3)] == [0, 1, 2]
        with pytest.raises(kind) as caught:
            await anext(items)
        assert caught.value is error
        assert await anext(items, "end") == "end"


@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
async def test_control_flow_exceptions_do_not_pass_for_the_end(runtime, kind):
    def steps():
        raise kind

    with pytest.raises(RuntimeError, match=kind.__name__):
        await collect(runtime.stream(steps))


@pytest.mark.parametrize("when", ["unread", "clean-up"])
async def test_an_error_that_nobody_reads_is_logged_with_its_function(runtime, when, caplog):
    def faulty():
        try:
            yield from range(1) if when == "unread" else itertools.count()
        finally:
            raise OSError

    async with runtime.stream(faulty) as items:
        await anext(items)
        await until(lambda: when != "unread" or not runtime.stats().streams)
    assert [record.exc_info[0] for record in caplog.records] == [OSError]
    assert "faulty" in caplog.text.splitlines()[0]


async def test_a_cancelled_read_loses_no_item(runtime, gate):
    async with runtime.stream(map, gate, [1, 2]) as items:
        read = await started(anext(items))
        read.cancel()
        await cancelled(read)
        gate.open()
        assert [item async for item in items] == [1, 2]


async def test_several_readers_share_the_items(runtime):
    async def read(items):
        return [item async for item in items]

    async with runtime.stream(numbers, 2000, buffer=2) as items:
        parts = await asyncio.gather(*(read(items) for _ in range(5)))
    assert sorted(itertools.chain(*parts)) == list(range(2000))


async def test_a_reader_that_never_waits_still_lets_the_loop_run(runtime):
    async with runtime.stream(numbers, 5000, buffer=10**4) as items:
        await until(lambda: not runtime.stats().streams)
        other = asyncio.get_running_loop().create_future()
        other.get_loop().call_soon(other.set_result, None)
        assert [other.done() async for _ in items][-1]


async def test_only_entering_can_be_refused(pair, gate):
    async with aiocpu.Runtime(topology=pair, max_pending=0) as runtime:
        async with runtime.stream(numbers, 9, buffer=1) as items:
            await until(lambda: not runtime.stats().running)
            busy = await started(runtime.broadcast(gate))
            await gate.reached(2)
            with pytest.raises(aiocpu.Overloaded):
                await collect(later := runtime.stream(numbers, 1))
            assert await anext(items) == 0
            await until(lambda: runtime.stats().queues["normal"].depth)
            gate.open()
            await busy
            assert [item async for item in items] == list(range(1, 9))
        assert await collect(later) == [0]
        assert runtime.stats().rejected == 1


async def test_max_queue_wait_applies_to_entering_alone(solo, gate):
    async with solo.power(max_queue_wait=0.01), solo.stream(numbers, 3, buffer=1) as items:
        await until(lambda: not solo.stats().running)
        busy = await started(solo.run(gate))
        await anext(items)
        with pytest.raises(aiocpu.Overloaded, match="max_queue_wait"):
            async with solo.stream(refused := Counting()):
                pytest.fail("it was entered")
        gate.open()
        await busy
        assert ([item async for item in items], refused.made) == ([1, 2], 0)


async def test_open_streams_are_bounded(pair):
    async with aiocpu.Runtime(topology=pair, max_streams=2) as runtime:
        async with runtime.stream(Counting()), runtime.stream(Counting()):
            for block in (runtime.stream(numbers, 1), runtime.pipeline([1]).transform(same)):
                with pytest.raises(aiocpu.Overloaded, match="max_streams"):
                    await collect(block)
            assert (runtime.stats().streams, runtime.stats().rejected) == (2, 2)
        assert await collect(runtime.stream(numbers, 1)) == [0]


async def test_a_thread_that_cannot_start_is_a_refusal(runtime, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(aiocpu.Overloaded, match="no thread"):
            await collect(runtime.stream(numbers, 1))
    assert (runtime.stats().streams, runtime.stats().running) == (0, 0)


async def test_stalled_streams_take_no_turns(runtime):
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(50):
            await stack.enter_async_context(runtime.stream(itertools.count, buffer=2))
        await until(lambda: sum(worker.items for worker in runtime.stats().workers) == 100)
        await until(lambda: not runtime.stats().running)
        before = runtime.stats().queues
        await asyncio.sleep(0.02)  # Nothing announces a turn that should not be taken.
        assert (runtime.stats().queues, runtime.stats().running) == (before, 0)


async def test_read_items_and_arguments_are_not_kept(runtime):
    class Thing:
        pass

    async with runtime.stream(lambda _: iter(Thing, None), argument := Thing(), buffer=1) as items:
        references = [weakref.ref(await anext(items)), weakref.ref(argument)]
        await anext(items)
        await until(lambda: references[0]() is None)
    del argument
    await until(lambda: references[1]() is None)


async def test_other_threads_may_emit_until_the_function_returns(runtime):
    workers = []

    def delegate():
        workers.append(worker := aiocpu.current_worker())
        helper = threading.Thread(target=lambda: [worker.emit(i) for i in range(99)])
        helper.start()
        helper.join()

    async with runtime.stream(delegate, buffer=2) as items:
        assert [item async for item in items] == list(range(99))
        with pytest.raises(RuntimeError, match="has returned"):
            await asyncio.to_thread(workers[0].emit, 1)


def emit_from_a_pool(count):
    with multiprocessing.pool.ThreadPool(2) as pool:
        pool.map(aiocpu.current_worker().emit, range(count))


def emit_from_a_nested_map(runtime, count):
    runtime.blocking.parallel_map(aiocpu.current_worker().emit, range(count))


def emit_from_a_polled_pool(count):
    with multiprocessing.pool.ThreadPool(2) as pool:
        result = pool.map_async(aiocpu.current_worker().emit, range(count))
        while not result.ready():
            time.sleep(0.001)


@looks_for_stalls
@pytest.mark.parametrize("fn", [emit_from_a_pool, emit_from_a_polled_pool, emit_from_a_nested_map])
async def test_another_thread_that_waits_to_emit_frees_the_core(solo, fn):
    call = (fn, solo) if fn is emit_from_a_nested_map else (fn,)
    async with solo.stream(*call, 50, buffer=2) as items:
        assert sorted([await solo.run(same, item) async for item in items]) == list(range(50))


@looks_for_stalls
async def test_a_stream_that_emits_beside_its_threads_loses_nothing(duo):
    def together(count):
        emit = aiocpu.current_worker().emit
        with multiprocessing.pool.ThreadPool(2) as pool:
            theirs = pool.map_async(emit, range(count, 2 * count))
            yield from range(count)
            theirs.get()

    async def read(buffer):
        async with duo.stream(together, 300, buffer=buffer) as items:
            return sorted([await duo.run(same, item) async for item in items])

    assert await asyncio.gather(*map(read, (1, 1, 2, 8))) == [list(range(600))] * 4
    await until(lambda: not duo.stats().running)


async def test_leaving_unwinds_a_pool_that_catches_only_exceptions(runtime, caplog):
    for count in range(1, 30):
        async with runtime.stream(emit_from_a_pool, 1000) as items:
            for _ in range(count):
                await anext(items)
    assert (runtime.stats().streams, caplog.text) == (0, "")


async def test_an_emit_that_outlives_its_stream_says_so(solo):
    kept = aiocpu.per_worker(lambda: aiocpu.current_worker().emit)
    assert await collect(solo.stream(lambda: kept()(1))) == [1]
    with pytest.raises(RuntimeError, match="its stream has ended"):
        await collect(solo.stream(lambda: kept()(2)))


@looks_for_stalls
@pytest.mark.parametrize("rival", ["call", "retired wide call", "initializer"])
async def test_a_stream_goes_on_if_its_core_waits_for_its_lock(pair, rival, any_clocks):
    lock, has_come = threading.Lock(), threading.Event()

    def guarded():
        with lock:
            yield from range(20)

    def wait_for_the_lock():
        if lock.locked():
            has_come.set()
        with lock:
            return []

    initializer = wait_for_the_lock if rival == "initializer" else None
    async with (
        aiocpu.Runtime(topology=pair, initializer=initializer, native_threads=2) as runtime,
        runtime.stream(guarded, buffer=1) as items,
    ):
        await until(lambda: lock.locked() and not runtime.stats().running)
        other = collect(runtime.stream(list)) if initializer else runtime.run(wait_for_the_lock)
        task = await started(other)
        await until(has_come.is_set)
        if rival == "retired wide call":
            (helper,) = [worker.cpu for worker in runtime.stats().workers if worker.held_by]
            await runtime.reconfigure(cpus=[helper])
        async with asyncio.timeout(PATIENCE):
            assert [item async for item in items] == list(range(20))
        assert await task == []


@looks_for_stalls
async def test_streams_that_share_a_lock_leave_cores_for_their_readers(solo, any_clocks):
    lock = threading.Lock()

    def guarded(count):
        with lock:
            yield from range(count)

    pipelines = [solo.pipeline([20], 2).flat_map(guarded).map(same) for _ in range(3)]
    async with asyncio.timeout(PATIENCE):
        assert await asyncio.gather(*map(collect, pipelines)) == [list(range(20))] * 3


@looks_slowly
@needs_thread_states
async def test_a_stream_waits_for_a_core_that_computes(solo, looks):
    counting = Counting()

    def compute():
        block = bytes(50_000_000)
        is_computing.set()
        while len(looks) < 8:
            hashlib.sha256(block)
        return counting.made

    is_computing = threading.Event()
    async with solo.stream(counting, buffer=1) as items:
        await until(lambda: counting.made and not solo.stats().running)
        task = await started(solo.run(compute))
        await until(is_computing.is_set)
        looks.clear()
        await anext(items)
        assert await task == 1


@looks_slowly
@needs_thread_states
async def test_a_step_that_computes_keeps_its_core(solo, looks):
    def compute():
        block = bytes(50_000_000)
        while len(looks) < 6:
            hashlib.sha256(block)
        yield len(looks)

    async with solo.stream(compute) as items:
        await until(lambda: solo.stats().running)
        assert await solo.run(len, looks) >= 6
        assert await anext(items) >= 6


async def test_endless_recursion_that_emits_fails_that_stream_alone(solo):
    def descend(depth, emit):
        return descend(depth - 1, emit) if depth else emit(None)

    def emit_at(spare):
        depth = sys.getrecursionlimit() - len(inspect.stack(0)) - spare
        is_awaited.wait(PATIENCE)
        descend(depth, aiocpu.current_worker().emit)

    for spare in range(20):
        is_awaited = threading.Event()
        async with asyncio.timeout(PATIENCE), solo.stream(emit_at, spare, buffer=1) as items:
            asyncio.get_running_loop().call_soon(is_awaited.set)
            with contextlib.suppress(RecursionError):
                assert [item async for item in items] == [None]
            assert await solo.run(same, spare) == spare


@posix_only
def test_a_forked_child_that_leaves_the_block_calls_no_hook():
    source = """
        import asyncio, os, warnings, aiocpu
        warnings.simplefilter("ignore")
        hooked = []
        def numbers():
            aiocpu.current_worker().on_cancel(lambda: hooked.append(1))
            yield from range(100)
        async def main():
            async with aiocpu.Runtime() as runtime:
                try:
                    async with runtime.stream(numbers) as items:
                        await anext(items)
                        if not os.fork():
                            raise SystemExit
                        print(os.wait()[1])
                except SystemExit:
                    os._exit(len(hooked))
        asyncio.run(main())
    """
    assert run_script(source) == "0"


async def test_a_step_can_wait_for_other_work_on_the_only_core(solo):
    def steps():
        for count in range(3):
            yield solo.blocking.parallel_map(same, range(count))

    assert await collect(solo.stream(steps, buffer=1)) == [[], [0], [0, 1]]


async def test_a_blocked_step_is_relieved_on_the_default_runtime(default, gate):
    count = default.plan.threads + 3
    tasks = [await started(collect(default.stream(map, gate, [i]))) for i in range(count)]
    await gate.reached(count)
    gate.open()
    assert await asyncio.gather(*tasks) == [[i] for i in range(count)]


async def test_closing_the_runtime_lets_a_stream_finish(runtime):
    async with runtime.stream(numbers, 99, buffer=1) as items:
        closing = await started(runtime.aclose())
        assert [item async for item in items] == list(range(99))
    await closing
    with pytest.raises(aiocpu.RuntimeClosed):
        await collect(runtime.stream(numbers, 1))
    assert not own_threads()


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_closing_the_runtime_ends_a_stalled_stream(runtime, is_cancelled, monkeypatch):
    grace = PATIENCE if is_cancelled else 0.01
    monkeypatch.setattr("aiocpu._workers.threads.stream_pool.CLOSING_SECONDS", grace)
    async with runtime.stream(counting := Counting(), buffer=2) as items:
        await until(lambda: counting.made == 2)
        closing = await started(runtime.aclose())
        if is_cancelled:
            closing.cancel()
        await asyncio.wait([closing])
        assert (counting.threads, own_threads()) == ({counting.closed_on}, [])
        assert [await anext(items), await anext(items)] == [0, 1]
        with pytest.raises(aiocpu.RuntimeClosed):
            await anext(items)


def test_a_stream_whose_loop_has_died_is_closed(pair, new_loop):
    async def leak():
        await anext(await runtime.stream(counting).__aenter__())

    counting, loop = Counting(), new_loop()
    with aiocpu.Runtime(topology=pair) as runtime:
        loop.run_until_complete(leak())
        loop.close()
        deadline = time.monotonic() + PATIENCE
        while runtime.stats().streams:
            assert time.monotonic() < deadline
            gc.collect()
    assert counting.closed_on is not None


def test_a_stream_that_is_never_left_does_not_hold_up_the_exit():
    source = """
        import asyncio, itertools, aiocpu
        async def main():
            global items
            items = await aiocpu.default_runtime().stream(itertools.count).__aenter__()
            print(await anext(items))
        asyncio.run(main())
    """
    assert run_script(source) == "0"


async def test_random_streams_calls_and_cancellations_lose_nothing(duo, caplog):
    rng = random.Random(3)

    async def read(count, stop, options):
        async with duo.stream(rng.choice([numbers, through_emit(numbers)]), count, **options) as it:
            for expected in range(min(count, stop)):
                assert await anext(it) == expected
                if not expected % 7:
                    await duo.run(same, 1)

    tasks = []
    for _ in range(150):
        options = {
            "buffer": rng.choice([1, 2, 8]),
            "mode": rng.choice([None, "high", "low"]),
            "native_threads": rng.choice([None, 2, "auto"]),
        }
        tasks.append(asyncio.create_task(read(rng.randrange(40), rng.randrange(60), options)))
        await turns(rng.randrange(4))
        if rng.random() < 0.2:
            rng.choice(tasks[-5:]).cancel()
        if rng.random() < 0.05:
            await duo.reconfigure(threads=rng.randint(1, 2))
    await asyncio.wait(tasks)
    assert not [task.exception() for task in tasks if not task.cancelled() and task.exception()]
    assert (duo.stats().streams, duo.stats().running, duo.stats().pending) == (0, 0, 0)
    assert not caplog.records


def test_no_grad_holds_for_every_step_and_for_nothing_else():
    require("torch")
    source = """
        import asyncio, torch, aiocpu
        def steps():
            with torch.no_grad():
                for _ in range(20):
                    yield torch.is_grad_enabled(), torch.get_num_threads()
        async def main():
            runtime = aiocpu.Runtime(native_threads=1)
            async with runtime, runtime.stream(steps, buffer=1) as items:
                check = torch.is_grad_enabled
                print({(i, all(await runtime.broadcast(check))) async for i in items})
        asyncio.run(main())
    """
    assert run_script(source) == "{((False, 1), True)}"


async def asynchronous():
    yield 1


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (asynchronous, {}, "async"),
        (numbers(1), {}, "generator"),
        (list, {"buffer": 0}, "buffer=0"),
        (list, {"isolate": True}, "isolate.*flat_map"),
        (list, {"bufer": 1}, "buffer, "),
        (lambda: 42, {}, "returned 42"),
        (lambda: "text", {}, "runtime.run"),
    ],
)
async def test_mistakes_are_named(runtime, fn, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        await collect(runtime.stream(fn, **options))


async def test_using_it_outside_its_block_is_refused(runtime):
    with pytest.raises(TypeError, match="async with"):
        aiter(stream := runtime.stream(numbers, 3))
    async with stream as items:
        pass
    with pytest.raises(RuntimeError, match="async with"):
        await anext(items)
    with pytest.raises(RuntimeError, match="entered before"):
        await collect(stream)
    with pytest.raises(RuntimeError, match="no stream"):
        await runtime.run(lambda: aiocpu.current_worker().emit(1))


async def test_low_streams_never_shut_out_more_urgent_ones(pair):
    async with (
        aiocpu.Runtime(topology=pair, max_streams=1) as runtime,
        contextlib.AsyncExitStack() as stack,
    ):
        for priority in ("low", "normal", "high"):
            await stack.enter_async_context(runtime.stream(itertools.count, priority=priority))
            for refused in ("low", priority):
                with pytest.raises(aiocpu.Overloaded, match="max_streams"):
                    await collect(runtime.stream(range, 1, priority=refused))
        assert runtime.stats().streams == 3
