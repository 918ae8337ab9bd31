import asyncio
import contextvars
import functools
import os
import sys
import threading
import time

import numpy as np
import pytest

import aiocpu
from aiocpu._isolate.parent import companion
from aiocpu._isolate.pickles.pickling import pack
from aiocpu._system import get_mask, set_mask
from aiocpu._system.quality import Quality
from aiocpu._workers.cores import grants

from ..support import (
    PATIENCE,
    cancelled,
    child,
    cores,
    linux_only,
    needs_pins,
    run_script,
    script,
    started,
    until,
)
from . import ways
from .ways import is_running


async def test_closures_run_in_one_companion_per_worker_which_ends_with_the_runtime(runtime):
    offset = 10
    results = await runtime.parallel_map(
        lambda a, b: a + b + offset, range(5000), [1] * 5000, isolate=True
    )
    assert results == list(range(11, 5011))
    pids = await runtime.broadcast(os.getpid, isolate=True)
    assert len({*pids, os.getpid()}) == 3
    assert await runtime.run(os.getpid, isolate=True) in pids
    async with runtime.pipeline(range(200)).map(
        lambda _: os.getpid(), isolate=True, concurrency=2
    ) as stream:
        assert {pid async for pid in stream} <= set(pids)
    await runtime.aclose()
    assert all(map(ways.is_gone, pids))


async def test_a_companion_follows_its_lanes_core_priority_and_blas_cap(duo):
    def describe():
        worker = aiocpu.current_worker()
        with aiocpu.unpinned():
            lifted = get_mask()
        nice = os.getpriority(os.PRIO_PROCESS, 0) if os.name == "posix" else None
        return (
            get_mask(),
            lifted,
            nice,
            worker.cpu.id,
            worker.pinned,
            worker.scratch(2, "f4").shape,
        )

    for mode in ("high", "no_bind", "high", "low"):
        assert await duo.run(describe, mode=mode, isolate=True) == await duo.run(
            describe, mode=mode
        )

    def blas_threads():
        import numpy  # noqa: F401
        import threadpoolctl

        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    async with aiocpu.Runtime(pin="none", native_threads=1) as unpinned:
        # Apple's Accelerate is not listed.
        assert await unpinned.run(blas_threads, isolate=True) == (blas_threads() and {1})


@needs_pins
@pytest.mark.parametrize("cue", ["refresh", "time"])
async def test_a_companion_whose_mask_was_reset_is_pinned_again(runtime, cue, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(companion, "monotonic", lambda: now)
    pins = await runtime.broadcast(get_mask, isolate=True)
    assert [len(pin) for pin in pins] == [1, 1]
    await runtime.broadcast(set_mask, cores(2), isolate=True)
    assert await runtime.broadcast(get_mask, isolate=True) == [set(cores(2))] * 2  # no look yet
    if cue == "refresh":
        await runtime.refresh()
    else:
        now += 1.5
    assert await runtime.broadcast(get_mask, isolate=True) == pins


@needs_pins
async def test_an_unpinned_companion_may_keep_a_narrower_mask(pair, monkeypatch):
    monkeypatch.setattr(companion, "_MASK_SECONDS", 0)
    async with aiocpu.Runtime(topology=pair, pin="none") as runtime:
        await runtime.broadcast(set_mask, cores(1), isolate=True)
        assert await runtime.broadcast(get_mask, isolate=True) == [set(cores(1))] * 2


def test_a_companion_that_is_closed_before_it_has_started_ends_quietly():
    source = """
        import os
        from aiocpu._isolate.parent.launch import launch
        process, link, board = launch(dict(os.environ), is_low=False)
        link.close()
        board.close()
        print(process.popen.wait())
        process.release()
    """
    assert run_script(source) == "0"


async def test_the_function_is_sent_once_per_job(solo):
    class Counter:
        pickled = 0

        def __init__(self):
            self.calls = 0

        def __getstate__(self):
            Counter.pickled += 1
            return vars(self)

        def __call__(self, _):
            self.calls += 1
            return self.calls

    counter = Counter()
    for jobs in (1, 2):
        assert await solo.parallel_map(counter, range(9), chunk_size=1, isolate=True) == list(
            range(1, 10)
        )
        assert (Counter.pickled, counter.calls) == (jobs, 0)


async def test_arrays_cross_as_writable_copies_and_context_does_not(solo):
    def negate(array):
        array *= -1
        return array

    for array in (
        np.arange(5.0),
        np.arange(3e6),
        np.ones((900, 700), order="F"),
        np.arange(1e5)[::2],
    ):
        result = await solo.run(negate, array, isolate=True)
        np.testing.assert_array_equal(result, -array, strict=True)
        assert result.flags.writeable
    contextvars.ContextVar("variable").set(1)
    assert not await solo.run(lambda: len(contextvars.copy_context()), isolate=True)


def test_a_large_array_is_packed_without_a_copy():
    array = np.arange(1e6)
    pickled, buffer = pack([array]).parts
    assert len(pickled) < 1000
    assert np.shares_memory(np.frombuffer(buffer), array)


async def test_classes_sent_by_value_come_home_as_themselves(solo):
    class Point:
        def moved(self):
            return Point()

    method = Point.moved
    assert type(await solo.run(Point.moved, Point(), isolate=True)) is Point
    assert Point.moved is method


async def test_errors_keep_their_type_attributes_and_remote_traceback(solo):
    class Awkward(Exception):
        def __init__(self, code, detail):
            super().__init__(f"code {code}")
            self.detail, self.lock = detail, threading.Lock()

    class Wordy(Exception):
        def __init__(self, code):
            super().__init__(f"code {code}")

    def failing_function(make):
        raise make()

    for make in (
        lambda: KeyError("k"),
        lambda: Awkward(7, "why"),
        lambda: Wordy(7),
        lambda: SystemExit(3),
    ):
        expected = make()
        with pytest.raises(type(expected)) as caught:
            await solo.run(failing_function, make, isolate=True)
        assert caught.value.args == expected.args
        assert getattr(caught.value, "detail", None) == getattr(expected, "detail", None)
        assert "in failing_function" in str(caught.value.__cause__)
    with pytest.raises(RuntimeError, match="StopIteration"):
        await solo.run(lambda: next(iter(())), isolate=True)
    with pytest.raises(ZeroDivisionError) as caught:
        await solo.parallel_map(lambda i: 1 / (i - 700), range(999), isolate=True)
    assert "item 700" in caught.value.__notes__[0]
    results = await solo.parallel_map(
        lambda i: 1 // (i % 9), range(99), isolate=True, return_exceptions=True
    )
    assert [isinstance(r, ZeroDivisionError) for r in results] == [i % 9 == 0 for i in range(99)]


async def test_what_cannot_be_pickled_is_named(solo):
    lock = threading.Lock()
    for call, words in (
        (solo.run(lambda: lock, isolate=True), "variable 'lock'"),
        (
            solo.parallel_map(lambda _: lock, [1], isolate=True, return_exceptions=True),
            "variable 'lock'",
        ),
        (solo.run(max, 1, lock, isolate=True), "argument 2 of max"),
        (solo.run(threading.Lock, isolate=True), "result of"),
        (
            solo.parallel_map(id, [*range(40), lock], chunk_size=50, isolate=True),
            r"(?s)the item.*item 40",
        ),
        (
            solo.parallel_map(
                lambda i: i == 3 and threading.Lock(), range(9), chunk_size=9, isolate=True
            ),
            r"(?s)result.*item 3",
        ),
    ):
        with pytest.raises(TypeError, match=words):
            await call
    assert await solo.run(int, isolate=True) == 0


@pytest.mark.parametrize("die", [lambda: os._exit(3), ways.die])
async def test_a_dead_companion_fails_only_its_job_and_is_replaced(runtime, die):
    doomed = runtime.parallel_map(lambda i: i == 50 and die(), range(99), isolate=True)
    other = runtime.parallel_map(abs, range(3000), isolate=True)
    crash, results = await asyncio.gather(doomed, other, return_exceptions=True)
    assert isinstance(crash, aiocpu.WorkerCrashed)
    killed = "signal 9" if os.name == "posix" else "code 9"
    assert (killed if die is ways.die else "code 3") in str(crash)
    assert results == list(range(3000))


async def test_a_companion_killed_while_idle_fails_nothing(solo):
    pid = await solo.run(os.getpid, isolate=True)
    os.kill(pid, ways.KILL)
    await until(lambda: not is_running(pid))
    assert await solo.run(os.getpid, isolate=True) != pid


async def test_cancelling_stops_a_chunk_after_its_running_item(solo, tmp_path):
    def work(i):
        (tmp_path / f"began {i}").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.001)
        (tmp_path / f"ended {i}").touch()

    task = await started(solo.parallel_map(work, range(99), chunk_size=99, isolate=True))
    await until((tmp_path / "began 0").exists)
    task.cancel()
    (tmp_path / "go").touch()
    await cancelled(task)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["began 0", "ended 0", "go"]


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "helper.py").write_text("def triple(x): return 3 * x")
    (tmp_path / "main.py").write_text(
        "import asyncio, dataclasses, aiocpu, helper\n"
        "print('start', flush=True)\n"
        "@dataclasses.dataclass\n"
        "class Box: value: int\n"
        "async def main():\n"
        "    runtime = await aiocpu.Runtime().start()\n"
        "    triple = lambda box: Box(helper.triple(box.value))\n"
        "    boxes = await runtime.parallel_map(triple, [Box(2)], isolate=True)\n"
        "    print(boxes == [Box(6)])\n"
        "asyncio.run(main())\n"
    )
    command = [*script("")[:-2], tmp_path / "main.py"]
    with child(command) as process:
        assert process.communicate(timeout=PATIENCE) == ("start\nTrue\n", "")


AS_ON_A_MAC = "from aiocpu._system import children; children.die_with = children._posix.die_with"


@pytest.mark.parametrize(
    "at_start",
    [
        pytest.param("", id="natively"),
        pytest.param(AS_ON_A_MAC, id="as on a Mac", marks=linux_only),
    ],
)
async def test_no_companion_outlives_a_killed_parent(at_start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(at_start)
    source = """
        import asyncio, os, sys, aiocpu
        from tests.isolate import ways
        os.environ["PYTHONPATH"] = sys.argv[1] + os.pathsep + os.environ["PYTHONPATH"]

        async def main():
            runtime = await aiocpu.Runtime().start()
            print(await runtime.run(os.getpid, isolate=True, priority="low"), flush=True)
            await runtime.run(ways.hold_the_gil, isolate=True)

        asyncio.run(main())
    """
    with child(script(source, tmp_path)) as process:
        pids = [int(process.stdout.readline()) for _ in range(2)]
        assert all(map(is_running, pids))
    try:
        await until(lambda: not any(map(is_running, pids)))
    finally:
        for pid in filter(is_running, pids):
            os.kill(pid, ways.KILL)


async def test_a_companion_takes_its_workers_quality(mixed, monkeypatch):
    def record():
        from aiocpu._isolate.child import main_thread

        sys.calls = []
        main_thread.set_quality = lambda quality, is_low: sys.calls.append((quality, is_low))

    monkeypatch.setattr(grants, "HAS_QUALITY", True)
    async with aiocpu.Runtime(
        topology=mixed.override(little=()), cpus=mixed.allowed[:1]
    ) as runtime:
        for priority in ("normal", "low"):
            run = functools.partial(runtime.run, isolate=True, priority=priority)
            await run(record, mode="full")
            for mode in ("high", "high", "low"):
                await run(int, mode=mode)
            qualities = [Quality.FAST, Quality.FRUGAL, Quality.USUAL]
            calls = await run(lambda: sys.calls, mode="full")
            assert calls == [(quality, priority == "low") for quality in qualities]
