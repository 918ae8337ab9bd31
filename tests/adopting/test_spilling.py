"""`spill_after`, on real threads. tests/sched/test_relief.py has its rules, on a fake clock."""

import asyncio
import concurrent.futures
import copy
import hashlib
import os
import re
import subprocess
import threading
import time

import pytest

import aiocpu
from aiocpu._sched.rules import relief as rules
from aiocpu._system import lineage
from aiocpu._workers.monitor import readings
from aiocpu._workers.monitor.readings import Readings
from aiocpu._workers.threads import relief

from ..support import (
    PATIENCE,
    cancelled,
    cpu,
    linux_only,
    mask,
    needs_pins,
    needs_thread_clocks,
    needs_thread_states,
    own_threads,
    same,
    started,
    until,
)

NEVER = 3600


def is_relieved(*_):
    return "relief" in threading.current_thread().name


def relief_threads():
    return [name for name in own_threads() if "relief" in name]


def computing(has_begun, may_end):
    has_begun.append(1)
    while not may_end.is_set():
        hashlib.sha256(bytes(1 << 20))


@pytest.fixture
async def spilling(pair):
    async with aiocpu.Runtime(topology=pair, spill_after=0.001) as runtime:
        yield runtime


async def occupy(runtime, gate, **options):
    calls = asyncio.gather(*(runtime.run(gate, **options) for _ in range(2)))
    await gate.reached(2)
    return calls


async def test_high_work_gets_a_thread_at_once_and_other_work_waits(pair, gate):
    async with aiocpu.Runtime(topology=pair, spill_after=NEVER) as runtime:
        assert not await runtime.run(is_relieved, priority="high")
        calls = await occupy(runtime, gate)
        normal = await started(runtime.run(is_relieved))
        assert await runtime.run(is_relieved, priority="high")
        assert await runtime.parallel_map(is_relieved, range(500), priority="high") == [True] * 500
        assert not normal.done()
        gate.open()
        await calls
        assert not await normal
    assert not own_threads()


async def test_a_call_gets_past_calls_that_compute(spilling):
    has_begun, may_end = [], threading.Event()
    calls = asyncio.gather(*(spilling.run(computing, has_begun, may_end) for _ in range(2)))
    await until(lambda: len(has_begun) == 2)
    await spilling.run(may_end.set)
    await calls


@pytest.mark.parametrize("options", [{}, {"mode": "low"}, {"native_threads": "auto"}], ids=str)
async def test_blocked_calls_do_not_count_against_a_core(spilling, options):
    def meet(i):
        end = time.thread_time() + i * 50e-6  # Each has some other load before it blocks.
        while time.thread_time() < end:
            pass
        return everyone.wait(PATIENCE)

    everyone = threading.Barrier(24)
    calls = (spilling.run(meet, i, **options) for i in range(24))
    assert sorted(await asyncio.gather(*calls)) == [*range(24)]


async def test_their_number_is_bounded(spilling, gate, monkeypatch):
    monkeypatch.setattr(rules, "MOST_PER_LANE", 6)
    calls = asyncio.gather(*(spilling.run(gate, i) for i in range(12)))
    await gate.reached(8)
    await spilling.run(int, priority="high")  # It has a reserve of its own.
    stats = spilling.stats()
    assert (len(gate.arrived), stats.pending) == (8, 4)
    gate.open()
    assert await calls == [*range(12)]


async def look_for_a_while(looks, count=6):
    looks.clear()
    await until(lambda: len(looks) >= count)


@needs_thread_states
async def test_the_default_runtime_has_asyncios_threads_for_calls_that_compute(default, looks):
    has_begun, may_end = [], threading.Event()
    calls = asyncio.gather(*(aiocpu.to_thread(computing, has_begun, may_end) for _ in range(99)))
    try:
        await aiocpu.default_runtime().start()
        most = len(default.topology.allowed) + 4
        await until(lambda: len(has_begun) >= min(most, default.plan.threads + 4))
        await look_for_a_while(looks, 3)
        assert len(has_begun) <= most
    finally:
        may_end.set()
    await calls


@needs_thread_states
async def test_low_calls_that_compute_get_none(spilling, looks):
    has_begun, may_end = [], threading.Event()
    calls = (spilling.run(computing, has_begun, may_end, mode="low") for _ in range(6))
    calls = asyncio.gather(*calls)
    try:
        await until(lambda: len(has_begun) >= 2)
        await look_for_a_while(looks, 3)
        assert len(has_begun) == 2
    finally:
        may_end.set()
    await calls


@needs_thread_states
async def test_nor_do_those_that_were_starved_and_now_wait_for_the_gil(
    spilling, looks, gate, monkeypatch
):
    """To the kernel they are asleep. Only their time in its queue gives them away."""
    monkeypatch.setattr(readings, "seconds_preempted", lambda _: time.perf_counter())
    calls = asyncio.gather(*(spilling.run(gate, mode="low") for _ in range(6)))
    await until(lambda: looks and len(looks[-1].asleep) >= 2)
    await look_for_a_while(looks, 2)
    assert len(gate.arrived) == 2
    gate.open()
    await calls


@linux_only
async def test_calls_that_wait_for_subprocesses_get_no_more_than_asyncios(spilling, looks):
    def wait_for_a_child():
        with subprocess.Popen(["cat"], stdin=readable) as process:
            children.append(process)

    children, (readable, writable) = [], os.pipe()
    calls = [asyncio.create_task(spilling.run(wait_for_a_child)) for _ in range(6)]
    try:
        # A call that has yet to start its child may be waiting for the GIL, and pass for asleep.
        await until(lambda: len(children) == 6)
        await look_for_a_while(looks, 2)
        await until(lambda: len(looks[-1].asleep) == 6)
        calls += [asyncio.create_task(spilling.run(wait_for_a_child)) for _ in range(6)]
        await look_for_a_while(looks, 3)
        assert len(children) == 6
    finally:
        os.close(writable)
    await asyncio.gather(*calls)
    os.close(readable)


@linux_only
@pytest.mark.parametrize("is_starved", [False, True])
async def test_nor_do_calls_that_wait_for_a_librarys_busy_threads(
    spilling, looks, monkeypatch, is_starved
):
    has_begun, waiting, may_end = [], [], threading.Event()
    if is_starved:  # Other processes have the cores, so this one's clock stands still.
        monkeypatch.setattr(readings, "process_time", float)

    def compute_at_length():
        has_begun.append(1)
        while not may_end.is_set():
            hashlib.pbkdf2_hmac("sha256", b"key", b"salt", 200_000)

    def query():
        waiting.append(1)
        engine.submit(int).result()

    threads = len(os.sched_getaffinity(0)) + 4  # At any moment a few may be waiting for the GIL.
    with concurrent.futures.ThreadPoolExecutor(threads) as engine:
        try:
            for _ in range(threads):
                engine.submit(compute_at_length)
            await until(lambda: len(has_begun) == threads)
            calls = asyncio.gather(*(spilling.run(query) for _ in range(20)))
            await until(lambda: looks and len(looks[-1].asleep) >= 6)
            await look_for_a_while(looks, 2)
            assert len(waiting) == 6
        finally:
            may_end.set()
        await calls


@linux_only
async def test_a_child_that_an_earlier_call_has_left_does_not_count(spilling):
    def start_a_child():
        meeting.wait(PATIENCE)
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE)

    meeting, everyone = threading.Barrier(6), threading.Barrier(20)
    children = await asyncio.gather(*(spilling.run(start_a_child) for _ in range(6)))
    await until(lambda: all(lineage.age_of(child.pid) > 0.001 for child in children))
    try:
        await asyncio.gather(*(spilling.run(everyone.wait, 10) for _ in range(20)))
    finally:
        for child in children:
            child.communicate()


async def test_no_call_waits_for_a_new_threads_initializer_while_a_worker_is_free(pair, gate):
    def initializer():
        if is_relieved():
            gate()

    may_end = threading.Event()
    async with aiocpu.Runtime(topology=pair, spill_after=0, initializer=initializer) as runtime:
        calls = asyncio.gather(*(runtime.run(may_end.wait, PATIENCE) for _ in range(8)))
        await gate.reached()
        may_end.set()
        assert await asyncio.wait_for(calls, PATIENCE / 2) == [True] * 8
        gate.open()


async def test_calls_that_wait_to_load_a_model_earn_no_threads(spilling, gate, looks):
    def have_reached_the_factory():
        sleeps = looks[-1].asleep.values() if looks else ()
        return len(sleeps) == 6 and not any(sleep.is_sure for sleep in sleeps)

    model = aiocpu.per_worker(gate)
    first = asyncio.gather(*map(spilling.run, [model] * 6))
    # On its way there, a call may wait for a lock or the GIL, and pass for asleep.
    await until(have_reached_the_factory)
    await look_for_a_while(looks, 2)
    calls = asyncio.gather(first, *map(spilling.run, [model] * 14))
    await look_for_a_while(looks, 3)
    assert spilling.stats().running == 6
    gate.open()
    await calls


async def test_a_call_asks_the_kernel_nothing_about_the_blocked_ones(pair, gate, monkeypatch):
    def note(reader):
        return lambda *a, **k: readers.add(threading.current_thread().name) or reader(*a, **k)

    readers = set()
    for name in ("cpu_seconds", "is_running"):
        monkeypatch.setattr(readings, name, note(getattr(readings, name)))
    async with aiocpu.Runtime(topology=pair, spill_after=0, native_threads="auto") as runtime:
        calls = asyncio.gather(*(runtime.run(gate) for _ in range(12)))
        await gate.reached(12)
        assert [await runtime.run(same, i) for i in range(20)] == [*range(20)]
        gate.open()
        await calls
    assert readers <= {"aiocpu-control"}


@needs_pins
@needs_thread_clocks
async def test_one_that_is_used_again_moves_to_the_core_that_is_quiet_now(pair):
    def hold(may_end):
        while not may_end.is_set():
            may_end.wait(PATIENCE) if cpu() == quiet else hashlib.sha256(bytes(1 << 20))

    def where():
        return threading.current_thread().name, cpu(), mask()

    seen = []
    async with aiocpu.Runtime(
        topology=pair, spill_after=0, pin="core", native_threads=1
    ) as runtime:
        permits = runtime._session.pool().scheduler.router.main
        for quiet in (*pair.allowed, *pair.allowed):
            may_end = threading.Event()
            calls = asyncio.gather(*(runtime.run(hold, may_end) for _ in range(2)))
            try:
                await until(lambda: runtime.stats().running == 2)
                await until(permits[quiet].is_surely_asleep)
                seen.append(await runtime.run(where))
            finally:
                may_end.set()
            await calls
    assert seen == [(seen[0][0], each, {each}) for each in (*pair.allowed, *pair.allowed)]


@needs_pins
async def test_a_high_call_that_was_woken_on_its_callers_cpu_runs_with_its_whole_mask(pair):
    has_begun, may_end = [], threading.Event()
    async with aiocpu.Runtime(topology=pair, spill_after=0, native_threads="auto") as runtime:
        calls = asyncio.gather(*(runtime.run(computing, has_begun, may_end) for _ in range(2)))
        try:
            await until(lambda: len(has_begun) == 2)
            masks = [await runtime.run(mask, mode="high") for _ in range(20)]
        finally:
            may_end.set()
        await calls
    assert masks == [set(pair.allowed)] * 20


def time_slice(*_):
    """In nanoseconds, as the kernel reports it."""
    with open("/proc/thread-self/sched") as lines:
        return next((int(line.split()[-1]) for line in lines if "se.slice" in line), None)


def slices_around():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return time_slice(), pool.submit(time_slice).result()


@linux_only
async def test_high_work_has_a_short_time_slice_which_nothing_else_inherits(solo):
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if version < (6, 12) or not os.path.exists("/proc/thread-self/sched") or os.nice(0) < 0:
        pytest.skip("needs Linux 6.12, and its scheduler's statistics")
    usual = time_slice()
    assert await solo.run(slices_around, mode="high") == (100_000, usual)
    assert await solo.run(slices_around) == (usual, usual)


async def test_they_end_when_idle_and_their_work_stays_counted(spilling, gate, monkeypatch):
    monkeypatch.setattr(relief, "IDLE_SECONDS", 0.01)
    calls = await occupy(spilling, gate)
    assert await spilling.run(is_relieved)
    gate.open()
    await calls
    await until(lambda: not relief_threads() and len(spilling.stats().workers) == 2)
    assert spilling.stats().queues["normal"].chunks == 3


async def test_they_run_the_initializer_whose_error_fails_one_call(pair, gate):
    local, failures = threading.local(), []

    def load():
        if failures:
            raise failures.pop()
        local.model = "loaded"

    async with aiocpu.Runtime(topology=pair, spill_after=0, initializer=load) as runtime:
        calls = await occupy(runtime, gate)
        failures.append(OSError("no model"))
        with pytest.raises(OSError, match="no model"):
            await runtime.run(int)
        assert await runtime.run(lambda: (local.model, is_relieved())) == ("loaded", True)
        gate.open()
        await calls


@needs_pins
async def test_they_keep_to_the_modes_cores_and_priority(mixed, gate):
    def where():
        return cpu(), mask(), threading.current_thread().name.endswith("-low")

    async with aiocpu.Runtime(topology=mixed, spill_after=0.001) as runtime:
        calls = [await started(runtime.run(gate, mode=mode)) for mode in ("high", "low")]
        await gate.reached(2)
        (big,), (little,) = mixed.big, mixed.little
        assert await runtime.run(where, mode="high") == (big, {big}, False)
        assert await runtime.run(where, mode="low") == (little, {little}, True)
        gate.open()
        await asyncio.gather(*calls)


async def test_a_broadcast_waits_for_the_workers_themselves(spilling, gate):
    calls = await occupy(spilling, gate)
    broadcast = await started(spilling.broadcast(is_relieved))
    assert await spilling.run(is_relieved)
    gate.open()
    await calls
    assert await broadcast == [False, False]


async def test_cancelling_and_closing_reach_a_relieved_call(pair, gate):
    def wait_for_cancellation():
        aiocpu.current_worker().on_cancel((is_cancelled := threading.Event()).set)
        has_begun.append(1)
        assert is_cancelled.wait(PATIENCE)

    has_begun = []
    async with aiocpu.Runtime(topology=pair, spill_after=0) as runtime:
        calls = await occupy(runtime, gate)
        victim = await started(runtime.run(wait_for_cancellation))
        await until(lambda: has_begun)
        victim.cancel()
        await cancelled(victim)
        last = await started(runtime.run(gate, "accepted"))
        closing = await started(runtime.aclose())
        await gate.reached(3)
        gate.open()
        await closing
        assert (await calls, await last) == ([None, None], "accepted")
    assert not own_threads()


async def test_no_call_is_lost_or_repeated_as_the_cores_change(spilling, gate):
    calls = asyncio.gather(*(spilling.run(gate, i) for i in range(12)))
    await gate.reached(4)
    for cpus in (spilling.plan.cpus[:1], spilling.plan.cpus[1:], None):
        await spilling.reconfigure(cpus=cpus)
    await gate.reached(12)
    gate.open()
    assert await calls == sorted(gate.passed) == [*range(12)]


async def test_a_worker_may_wait_for_its_own_runtimes_executor(spilling):
    def descend(depth):
        return depth and 1 + spilling.executor().submit(descend, depth - 1).result(PATIENCE)

    assert await spilling.run(descend, 6) == 6


@needs_thread_clocks
async def test_a_blocked_auto_call_leaves_its_cores_to_the_next(pair, gate):
    def cores():
        return aiocpu.current_worker().native_threads

    async with aiocpu.Runtime(topology=pair, spill_after=0.001, native_threads="auto") as runtime:
        blocked = await started(runtime.run(gate))
        await gate.reached()
        async with asyncio.timeout(PATIENCE):
            while await runtime.run(cores) != 2:
                pass
        gate.open()
        await blocked


@pytest.mark.parametrize("error", [RuntimeError("can't start new thread"), MemoryError()], ids=repr)
@pytest.mark.parametrize("ends_by", ["a thread that starts", "the workers"])
async def test_work_goes_on_waiting_if_no_thread_can_start(
    spilling, gate, monkeypatch, caplog, ends_by, error
):
    def refuse(self):
        refusals.append(self)
        raise copy.copy(error)

    refusals = []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    calls = await occupy(spilling, gate)
    waiting = asyncio.gather(
        *(spilling.run(same, i) for i in range(9)),
        *(spilling.parallel_map(same, range(n), priority="high") for n in (3, 900)),
    )
    await until(lambda: len(refusals) > 3 or waiting.done())
    gate.open() if ends_by == "the workers" else monkeypatch.undo()
    assert await waiting == [*range(9), [*range(3)], [*range(900)]]
    assert caplog.text.count("could not start a relief thread") == 1
    gate.open()
    await calls


async def test_a_thread_that_is_slow_to_end_holds_nobody_up(spilling, gate, monkeypatch):
    class Connection:
        def __del__(self):
            gate("closing")

    local = threading.local()
    monkeypatch.setattr(relief, "IDLE_SECONDS", 0.001)
    calls = await occupy(spilling, gate)
    await spilling.run(lambda: setattr(local, "connection", Connection()))
    await gate.reached(3)
    assert await asyncio.wait_for(spilling.run(is_relieved), PATIENCE / 2)
    gate.open()
    await calls


async def test_looks_go_on_after_one_has_failed(spilling, gate, monkeypatch, caplog):
    failures, measure = [OSError("once")], Readings.look

    def fail_once(*args):
        if failures:
            raise failures.pop()
        return measure(*args)

    monkeypatch.setattr(Readings, "look", fail_once)
    calls = asyncio.gather(*(spilling.run(gate) for _ in range(12)))
    await gate.reached(12)
    gate.open()
    await calls
    assert "once" in caplog.text


async def static_schedule(runtime):
    async with runtime.schedule(same, 2, strategy="static") as job:
        await job


@pytest.mark.parametrize(
    "use",
    [
        lambda runtime: runtime.broadcast(int),
        lambda runtime: runtime.parallel_for(same, 2, strategy="static"),
        static_schedule,
    ],
)
async def test_a_worker_cannot_await_what_needs_that_very_worker(spilling, use):
    with pytest.raises(RuntimeError, match="own workers"):
        await spilling.run(lambda: asyncio.run(asyncio.wait_for(use(spilling), PATIENCE / 2)))


@pytest.mark.parametrize("name", ["spill_after", "max_queue_wait"])
@pytest.mark.parametrize("value", [-1, "soon", float("nan"), True])
def test_a_bad_number_of_seconds_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        aiocpu.Runtime(**{name: value})


async def test_submitted_work_passes_the_cap_although_its_thread_must_load(pair, gate, monkeypatch):
    def outer():
        is_full.wait(PATIENCE)
        return executor.submit(same, 7).result(PATIENCE / 3)

    monkeypatch.setattr("aiocpu._sched.rules.deadlocks.STUCK_SECONDS", NEVER)
    monkeypatch.setattr(rules, "MOST_PER_LANE", 4)
    is_full = threading.Event()
    async with aiocpu.Runtime(topology=pair, spill_after=0, initializer=int) as runtime:
        executor = runtime.executor()
        call = await started(runtime.run(outer))
        others = asyncio.gather(*(runtime.run(gate) for _ in range(5)))
        await gate.reached(5)
        is_full.set()
        try:
            assert await call == 7
        finally:
            gate.open()
            await others


async def test_a_call_with_a_slow_callback_is_not_tiny(spilling, gate):
    future = spilling.executor().submit(gate)
    future.add_done_callback(lambda _: time.sleep(0.2))
    await gate.reached(1)
    gate.open()
    permits = spilling._session.pool().workers
    await until(lambda: sum(permit.run_seconds for permit in permits) >= 0.2)
