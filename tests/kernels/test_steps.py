"""Most tests run twice: on numba kernels, and on the same functions as plain Python."""

import asyncio
import copy
import ctypes
import gc
import itertools
import json
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

import aiocpu
from aiocpu import Step
from aiocpu._work.steps.compiled import CompiledChain

from ..support import PATIENCE, cancelled, require, run_script, started, until, with_capacities


def _mix(start, stop, source, target):
    i = np.arange(start, stop)
    target[i] = (3 * source[i] + source[(7 * i + 1) % len(source)] + source[-1 - i]) % 1_000_003


def _gated(start, stop, state, held):
    for i in range(start, stop):
        state[0, i] += 1
        deadline = time.monotonic() + PATIENCE
        while i < held and not state[2, 0] and time.monotonic() < deadline:
            time.sleep(0.0005)
        if state[2, 1] and i == state[2, 1]:
            raise ValueError("bad index", i)
        state[1, i] += 1


@pytest.fixture
def jitted():
    require("numba")
    from . import numba_kernels

    return numba_kernels


@pytest.fixture(params=["python", "numba"])
def kernels(request):
    if request.param == "numba":
        return request.getfixturevalue("jitted")
    return types.SimpleNamespace(mix=_mix, gated=_gated)


class Gated:
    """A step of one index a piece, whose first ``held`` pieces wait until it is opened."""

    def __init__(self, kernels, extent, held=0, fails_at=0):
        self.state = np.zeros((3, max(extent, 2)), np.int64)
        self.arrived, self.passed = self.state[:2, :extent]
        self.state[2, 1] = fails_at
        self.step = Step(kernels.gated, extent, self.state, held, chunk_size=1)

    def open(self):
        self.state[2, 0] = 1

    async def reached(self, count=1):
        await until(lambda: self.arrived.sum() >= count)


async def all_asleep(runtime):
    permits = runtime._session.pool().workers
    await until(lambda: all(permit.slot is None for permit in permits))


def mixing(kernels, extent, length, chunk_size=None):
    """Steps, the arrays that they fill, and what those must come to."""
    values = np.zeros((length + 1, extent), np.int64)
    values[0] = np.arange(extent)
    expected = values.copy()
    for i in range(length):
        _mix(0, extent, expected[i], expected[i + 1])
    pairs = itertools.pairwise(values)
    return [Step(kernels.mix, extent, *p, chunk_size=chunk_size) for p in pairs], values, expected


@pytest.mark.parametrize("workers", [1, 2, 5])
async def test_each_step_sees_all_of_the_one_before(kernels, workers):
    rng = random.Random(workers)
    machine = aiocpu.Topology.synthetic(big=range(workers))
    async with aiocpu.Runtime(topology=machine, pin="none") as runtime:
        for _ in range(12):
            extent, size = rng.choice([1, 2, 17, 1000]), rng.choice([None, None, 50, sys.maxsize])
            steps, values, expected = mixing(kernels, extent, rng.randint(1, 20), size)
            for options in ({}, {}, {"threads": 1}, {"mode": "low"}):
                values[1:] = 0
                assert await runtime.run_steps(*steps, **options) is None
                np.testing.assert_array_equal(values, expected)


async def test_chains_in_a_row_among_other_work_run_each_piece_once(kernels, runtime):
    async def chains(count, **options):
        gated = Gated(kernels, 6)
        for done in range(1, count + 1):
            await runtime.run_steps(gated.step, gated.step, **options)
            assert gated.arrived.tolist() == gated.passed.tolist() == [2 * done] * 6
            if done % 50 == 0:
                assert await runtime.parallel_map(abs, [-1, -2]) == [1, 2]

    await chains(300)
    await asyncio.gather(chains(100), chains(100, priority="high"), chains(100, mode="low"))
    await all_asleep(runtime)
    assert sum(worker.items for worker in runtime.stats().workers) == 600 * 12 + 12 * 2


@pytest.mark.parametrize(
    ("extent", "chunk_size", "pieces"),
    [
        (10, 4, [(0, 4), (4, 8), (8, 10)]),
        (3, None, [(0, 1), (1, 2), (2, 3)]),
        (10, None, [(0, 2), (2, 4), *((i, i + 1) for i in range(4, 10))]),
        (0, None, []),
        (2**62, 2**61, [(0, 2**61), (2**61, 2**62)]),
    ],
)
async def test_the_pieces(solo, extent, chunk_size, pieces):
    seen = []
    await solo.run_steps(Step(lambda *piece: seen.append(piece), extent, chunk_size=chunk_size))
    assert seen == pieces


@pytest.mark.parametrize("extent", [1, 16, 17, 1000, 2**62])
async def test_pieces_shrink_and_cover_the_extent_once(runtime, extent):
    seen = []
    await runtime.run_steps(Step(lambda *piece: seen.append(piece), extent))
    starts, stops = zip(*sorted(seen), strict=True)
    assert (*starts, extent) == (0, *stops)
    assert len(set(starts)) == len(seen) == min(extent, 16)
    assert extent < 1000 or stops[0] > 10 * (extent - starts[-1])


async def test_a_stalled_piece_holds_up_the_next_step_and_nothing_else(kernels, runtime):
    first, second = Gated(kernels, 9, held=1), Gated(kernels, 2, held=2)
    task = await started(runtime.run_steps(first.step, second.step))
    await until(lambda: first.passed.sum() == 8)
    assert await runtime.run(int) == 0  # The worker that waits gives its core up,
    assert not second.arrived.any()
    first.open()
    await second.reached(2)  # and comes back.
    second.open()
    await task


async def test_a_worker_that_never_comes_holds_nobody_up(kernels, runtime):
    steps, values, expected = mixing(kernels, 100, 5)
    await runtime.run_steps(*steps)
    await all_asleep(runtime)
    late = runtime._session.pool().scheduler.router.default.permits[1]
    wake, late.wake = late.wake, lambda: None
    try:
        values[1:] = 0
        await runtime.run_steps(*steps)
        np.testing.assert_array_equal(values, expected)
    finally:
        late.wake = wake
        wake()


@pytest.mark.parametrize("runs_before", [0, 3])
async def test_an_error_names_its_step_and_starts_no_more(kernels, solo, runs_before):
    fine, bad, later = Gated(kernels, 3), Gated(kernels, 9), Gated(kernels, 3)
    steps = (fine.step, Step(kernels.gated, 0, fine.state, 0), bad.step, later.step)
    for _ in range(runs_before):  # so that the worker stands by
        await solo.run_steps(*steps)
    bad.state[2, 1] = 4
    with pytest.raises(ValueError, match="bad index") as caught:
        await solo.run_steps(*steps)
    assert caught.value.args == ("bad index", 4)
    name = kernels.gated.__name__
    assert caught.value.__notes__ == [f"aiocpu: raised by step 2, {name}, on the piece 4:5"]
    assert (bad.arrived - runs_before).tolist() == [1] * 5 + [0] * 4
    assert later.arrived.tolist() == [runs_before] * 3
    await solo.run_steps(later.step)


@pytest.mark.parametrize("ending", ["cancel", "error"])
async def test_stopping_waits_for_the_running_pieces(kernels, runtime, ending):
    gated = Gated(
        kernels, 9, held=2 if ending == "cancel" else 1, fails_at=1 if ending == "error" else 0
    )
    task = await started(runtime.run_steps(gated.step, gated.step))
    await gated.reached(2)
    if ending == "cancel":
        task.cancel()
    else:
        await until(lambda: runtime.stats().running == 1)
    await asyncio.wait([task], timeout=0.01)
    assert not task.done()
    gated.open()
    with pytest.raises(asyncio.CancelledError if ending == "cancel" else ValueError):
        await task
    assert (gated.arrived.sum(), gated.passed[0]) == (2, 1)


async def test_an_abandoned_chain_keeps_its_arguments_until_it_ends(kernels, solo):
    gated = Gated(kernels, 3, held=1)
    task = await started(solo.run_steps(gated.step, abandon_on_cancel=True))
    await gated.reached()
    del gated.step
    task.cancel()
    await cancelled(task)
    del task
    gc.collect()
    gated.open()
    await solo.run(int)
    assert gated.passed.tolist() == [1, 0, 0]


async def test_high_work_gets_in_after_one_piece(kernels, solo):
    gated = Gated(kernels, 50, held=1)
    task = await started(solo.run_steps(gated.step))
    await gated.reached()
    high = await started(solo.run(gated.arrived.sum, priority="high"))
    gated.open()
    assert await high == 1
    await task
    assert gated.passed.tolist() == [1] * 50


async def test_a_chain_moves_when_its_worker_is_retired(kernels, runtime):
    first, second = Gated(kernels, 1, held=1), Gated(kernels, 4, held=4)
    task = await started(runtime.run_steps(first.step, second.step, threads=1))
    await first.reached()
    (idle,) = [worker.cpu for worker in runtime.stats().workers if not worker.busy]
    await runtime.reconfigure(cpus=[idle])
    first.open()
    await second.reached()
    assert [(worker.cpu, worker.busy) for worker in runtime.stats().workers] == [(idle, True)]
    second.open()
    await task
    assert second.passed.tolist() == [1] * 4


async def test_a_slow_core_leaves_a_few_pieces_to_the_fast_one(kernels, mixed):
    async def pieces_begun_at_once():
        steps, begun = [Gated(kernels, 3, held=1) for _ in range(2)], []
        task = await started(runtime.run_steps(*(gated.step for gated in steps)))
        for gated in steps:
            await gated.reached()
            await asyncio.wait([task], timeout=0.02)
            begun.append(gated.arrived.sum())
            gated.open()
        await task
        return begun

    async with aiocpu.Runtime(topology=with_capacities(mixed, 4)) as runtime:
        # It rightly takes them if the fast core's worker is late, as on a busy machine.
        assert [1, 1] in [await pieces_begun_at_once() for _ in range(4)]


async def test_a_finished_chain_keeps_nothing_alive(kernels, runtime):
    gc.disable()
    try:
        gated = Gated(kernels, 4)
        for _ in range(3):
            await runtime.run_steps(gated.step)
        state = weakref.ref(gated.state)
        del gated
        await until(lambda: state() is None)
    finally:
        gc.enable()


async def test_a_compiled_chain_needs_no_gil(jitted, runtime):
    gated = Gated(jitted, 2, held=2)
    steps, values, expected = mixing(jitted, 500, 50)
    await runtime.run_steps(*steps)
    await all_asleep(runtime)
    values[1:] = 0
    task = await started(runtime.run_steps(gated.step, *steps))
    await gated.reached(2)
    interval, deadline = sys.getswitchinterval(), time.monotonic() + PATIENCE
    sleep_with_the_gil = ctypes.PyDLL(jitted.LIBRARY)[jitted.SLEEP]
    sys.setswitchinterval(10 * PATIENCE)
    try:
        gated.open()
        while values[-1, -1] != expected[-1, -1]:
            assert time.monotonic() < deadline
            sleep_with_the_gil(10 * jitted.NAP)
    finally:
        sys.setswitchinterval(interval)
    await task
    np.testing.assert_array_equal(values, expected)


async def test_it_compiles_off_the_loop_and_once(jitted, runtime):
    from numba.core import event

    class Listener(event.Listener):
        def on_start(self, _):
            threads.append(threading.current_thread().name)

        def on_end(self, _):
            pass

    threads, x = [], np.zeros(8, np.dtype([("a", "i8")]))
    kernel = jitted.numba.njit(lambda start, stop, x: None)
    with event.install_listener("numba:compile", Listener()):
        await asyncio.gather(*(runtime.run_steps(Step(kernel, 8, x)) for _ in range(2)))
        count = len(threads)
        await runtime.run_steps(Step(kernel, 3, x.copy()), Step(kernel, 5, x, chunk_size=2))
    assert len(threads) == count > 0
    assert all(name.startswith("aiocpu") for name in threads)


async def test_a_chain_compiles_on_one_worker(jitted, runtime, gate, monkeypatch):
    from aiocpu._work.steps import native

    bind = native.bind
    monkeypatch.setattr(native, "bind", lambda step: bind(gate(step)))
    gated = Gated(jitted, 2, held=2)
    task = await started(runtime.run_steps(gated.step))
    await gate.reached()
    assert runtime.stats().running == 1
    gate.open()
    await gated.reached(2)
    gated.open()
    await task


@pytest.mark.filterwarnings("ignore:(?s).*reflected list")
async def test_kernels_are_called_as_numba_would_call_them(jitted, runtime):
    out, items, plain = np.zeros(40), jitted.numba.typed.List([5]), [0]
    steps = [
        Step(jitted.declared, 20, out[::2], 3),
        Step(jitted.assorted, 20, out[1::2], (1, (2.0,)), "text", items),
    ]
    await runtime.run_steps(*steps)
    assert out.tolist() == [3, 24] * 20
    items[0] = 6
    await runtime.run_steps(steps[1])
    assert out[-1] == 26
    await runtime.run_steps(Step(jitted.append, 1, plain))
    assert plain == [1]


async def test_a_buffer_may_be_replaced_between_runs(jitted, runtime):
    buffer = bytearray(1)
    step = Step(jitted.append, 1, buffer)
    await runtime.run_steps(step)
    buffer[:] = b"\7" * 100_000
    await runtime.run_steps(step)
    assert buffer[:2] == b"\10\7"


def test_a_parallel_kernel_is_refused(jitted):
    with pytest.raises(ValueError, match="parallel=True"):
        Step(jitted.numba.njit(_mix, parallel=True), 5)


async def test_every_chain_in_a_trace_has_a_bar_with_its_name(jitted, runtime, tmp_path):
    steps, _, _ = mixing(jitted, 5000, 2)
    for _ in range(20):
        await runtime.run_steps(*steps)
    with runtime.trace(tmp_path / "trace.json"):
        for _ in range(200):
            await runtime.run_steps(*steps)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    bars = [event for event in events if event["ph"] == "X"]
    assert {bar["name"] for bar in bars} == {"mix"}
    assert len({bar["args"]["job"] for bar in bars}) >= 200


@pytest.mark.skipif(sys.platform == "win32", reason="workers stand by only if the loop has a bell")
async def test_ctrl_c_while_a_worker_is_taken_over_tells_it_nothing(jitted, solo, monkeypatch):
    follow, told = CompiledChain.follow, []

    def follow_and_fail(*args):
        if follow(*args) is not None:
            raise InterruptedError

    monkeypatch.setattr(CompiledChain, "follow", follow_and_fail)
    monkeypatch.setattr(CompiledChain, "tell", told.append)
    # On a busy machine a worker would hardly ever stand by.
    monkeypatch.setattr("aiocpu._work.steps.compiled._MOST_LOST_SHARE", float("inf"))
    gated, deadline = Gated(jitted, 1), time.monotonic() + PATIENCE
    with pytest.raises(InterruptedError):
        while time.monotonic() < deadline:
            await solo.run_steps(gated.step)
    await solo.refresh()  # The control thread has now repeated the operation's effects.
    assert told == []


async def test_numba_and_python_kernels_mix(jitted, runtime):
    steps, values, expected = mixing(jitted, 100, 3)
    steps[1] = Step(_mix, 100, *steps[1].args)
    await runtime.run_steps(*steps)
    np.testing.assert_array_equal(values, expected)


async def test_a_kernel_that_does_not_compile_fails_the_chain_first(jitted, runtime):
    gated = Gated(jitted, 2)
    with pytest.raises(jitted.numba.TypingError) as caught:
        await runtime.run_steps(gated.step, Step(jitted.untypable, 1, 5))
    assert caught.value.__notes__ == ["aiocpu: raised by step 1, untypable, while it was compiled"]
    assert not gated.arrived.any()
    with pytest.raises(jitted.numba.TypingError) as caught:
        await runtime.run_steps(Step(jitted.untypable, 1, 5))
    assert caught.value.__notes__ == ["aiocpu: raised by step 0, untypable, while it was compiled"]
    with pytest.raises(TypeError, match=r"argument 2, \{1: 2\}"):
        await runtime.run_steps(Step(jitted.gated, 1, 0, {1: 2}))


async def test_a_copy_of_a_step_has_its_own_arrays(kernels, runtime):
    (step,), values, expected = mixing(kernels, 9, 1)
    await runtime.run_steps(step)
    values[1] = 0
    other = copy.deepcopy(step)
    await runtime.run_steps(other)
    assert (values[1].any(), other.args[1].tolist()) == (False, expected[1].tolist())


async def test_no_steps_is_still_a_call(runtime):
    await runtime.run_steps()
    await runtime.aclose()
    with pytest.raises(aiocpu.RuntimeClosed):
        await runtime.run_steps()


def test_a_step_is_immutable():
    step = Step(max, np.int64(4), 1, chunk_size=2)
    assert (step.kernel, step.extent, step.args, step.chunk_size) == (max, 4, (1,), 2)
    for name in ("kernel", "extent", "args", "chunk_size", "other"):
        with pytest.raises(AttributeError):
            setattr(step, name, 1)


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((5, 5), {}, "not callable"),
        ((asyncio.sleep, 5), {}, "async"),
        ((max, -1), {}, "extent=-1"),
        ((max, (3, 4)), {}, "whole number"),
        ((max, np.ones(3, int)), {}, "extent=array"),
        ((lambda a, b: (yield), 5), {}, "generator"),
        ((max, 2**63), {}, "too large"),
        ((max, 5), {"chunk_size": 0}, "chunk_size=0"),
        ((max, 10**10), {"chunk_size": 1}, "limit"),
    ],
)
def test_a_bad_step_is_refused(args, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Step(*args, **options)


async def test_bad_arguments_are_refused(runtime):
    with pytest.raises(TypeError, match=r"\*steps"):
        await runtime.run_steps([Step(max, 1)])
    with pytest.raises(TypeError, match=r"Step\(\)"):
        await runtime.run_steps(max)
    with pytest.raises(ValueError, match="copies"):
        await runtime.run_steps(Step(max, 1), isolate=True)


def test_python_steps_import_no_numba():
    source = """
        import asyncio, sys, aiocpu
        async def main():
            async with aiocpu.Runtime() as runtime:
                await runtime.run_steps(aiocpu.Step(max, 5))
        asyncio.run(main())
        print({"numba", "numpy"} & set(sys.modules))
    """
    assert run_script(source) == "set()"
