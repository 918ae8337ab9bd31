"""Fork-joins: empty ones, and one compiled loop as steps, under `parallel_for` and in `prange`."""

import asyncio
import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

import numba
import numpy as np
from harness import (
    CORES,
    QUICK,
    Contender,
    block_taking,
    digest,
    loop_lag,
    no_op,
    percentile,
    race,
    report,
    run,
    sized,
)
from numpy.typing import NDArray

import aiocpu

Array = NDArray[np.float64]
CHAIN = 50


@numba.njit(nogil=True)
def fill(start: int, stop: int, x: Array, out: Array) -> None:
    for i in range(start, stop):
        out[i] = math.sin(x[i]) * math.exp(-x[i]) + math.sqrt(x[i])


@numba.njit(parallel=True)
def fill_with_prange(x: Array, out: Array, parts: int) -> None:
    for part in numba.prange(parts):
        fill(part * len(x) // parts, (part + 1) * len(x) // parts, x, out)


class Work:
    """Each row of `values` is computed from the one before, `times` over."""

    def __init__(self, runtime: aiocpu.Runtime, length: int, count: int, times: int) -> None:
        self.runtime, self.times = runtime, range(times)
        self.values = np.random.default_rng(0).random((length + 1, count))
        self.pairs = [(self.values[i], self.values[i + 1]) for i in range(length)]
        self.steps = self.make_steps()

    def make_steps(self) -> list[aiocpu.Step]:
        return [aiocpu.Step(fill, len(x), x, out) for x, out in self.pairs]

    def answer(self) -> Array:
        answer = self.values[-1].copy()
        self.values[-1] = 0
        return answer

    async def as_steps(self) -> Array:
        for _ in self.times:
            await self.runtime.run_steps(*self.steps)
        return self.answer()

    async def as_new_steps(self) -> Array:
        for _ in self.times:
            await self.runtime.run_steps(*self.make_steps())
        return self.answer()

    async def with_parallel_for(self) -> Array:
        for _ in self.times:
            for x, out in self.pairs:
                await self.runtime.parallel_for(partial(fill_window, x, out), len(x))
        return self.answer()

    async def with_prange(self) -> Array:
        for _ in self.times:
            for x, out in self.pairs:
                fill_with_prange(x, out, CORES)
        return self.answer()

    async def serially(self) -> Array:
        for _ in self.times:
            for x, out in self.pairs:
                fill(0, len(x), x, out)
        return self.answer()


def fill_window(x: Array, out: Array, window: aiocpu.Window) -> None:
    fill(window.ranges[0].start, window.ranges[0].stop, x, out)


async def work_taking(runtime: aiocpu.Runtime, seconds: float, length: int, times: int) -> Work:
    """Steps that prange takes about this long over. A machine's speed drifts, so ask often."""
    count = 5000
    for _ in range(3):
        trial, taken = Work(runtime, length, count, times), []
        for _ in range(sized(9, 1)):
            start = time.perf_counter()
            await trial.with_prange()
            taken.append((time.perf_counter() - start) / length / times)
        count = max(100, int(count * seconds / percentile(taken, 0.5)))
    return Work(runtime, length, count, times)


async def compare(title: str, work: Work) -> None:
    contenders: dict[str, Contender] = {
        "aiocpu": work.as_steps,
        "prange": work.with_prange,
        "new steps": work.as_new_steps,
        "parallel_for": work.with_parallel_for,
        "serial": work.serially,
    }
    # OpenMP's threads spin for some milliseconds after a loop, into the next contender's turn.
    seconds = await race(contenders, await work.serially(), 21, np.allclose, rest=0.03)
    report(title, {name: seconds.pop(name) for name in ("aiocpu", "prange")}, len(work.times), "µs")
    print("    µs:", *(f"{n} {s / len(work.times) * 1e6:.4g}," for n, s in seconds.items()))


async def repeat(call: Contender, times: int) -> None:
    for _ in range(times):
        await call()


async def empty_jobs(runtime: aiocpu.Runtime, workers: str) -> None:
    times, threads = sized(100, 2), runtime.plan.threads
    calls: dict[str, Contender] = {
        "aiocpu": partial(runtime.parallel_for, no_op, 1000),
        "a lone run": partial(runtime.run, no_op, 0),
        "an item each": partial(runtime.parallel_map, no_op, range(threads)),
    }
    seconds = await race({name: partial(repeat, call, times) for name, call in calls.items()}, None)
    small_map = seconds.pop("an item each") / times * 1e6
    report(f"an empty parallel_for on {workers}", seconds, times, "µs")
    print(f"    µs: a map of an item each {small_map:.4g}")


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
            yield
        finally:
            process.kill()


async def latencies(runtime: aiocpu.Runtime, work: Work) -> None:
    async def low_chains() -> None:
        while True:
            await runtime.run_steps(*work.steps * 20, mode="low")

    requests = {
        "a 1 ms call": partial(runtime.run, digest, block_taking(0.001), mode="high"),
        "a chain": partial(runtime.run_steps, *Work(runtime, CHAIN, work.values.shape[1], 1).steps),
    }
    for name, request in requests.items():
        times: dict[bool, list[float]] = {False: [], True: []}
        for is_loaded in (False, True) * sized(5, 1):
            load = asyncio.create_task(low_chains() if is_loaded else asyncio.sleep(0))
            for _ in range(sized(60, 2)):
                await asyncio.sleep(0.005)
                start = time.perf_counter()
                await request(mode="high")
                times[is_loaded].append((time.perf_counter() - start) * 1e3)
            load.cancel()
            await asyncio.wait([load])
        idle, loaded = ([f"{percentile(t, p):.2f}" for p in (0.5, 0.95)] for t in times.values())
        print(f"HIGH, {name}: p50 and p95 in ms: idle {idle}, during LOW chains {loaded}")


async def main() -> None:
    async with aiocpu.Runtime() as runtime:
        await empty_jobs(runtime, f"{CORES} cores")
        for microseconds in [100] if QUICK else [100, 150, 200, 1000, 10_000]:
            times = sized(max(3, 20_000 // microseconds), 1)
            work = await work_taking(runtime, microseconds * 1e-6, 1, times)
            await compare(f"one step of {microseconds:,} µs", work)
        chain = await work_taking(runtime, 40e-6, CHAIN, sized(10, 1))
        await compare(f"{CHAIN} steps of 40 µs", chain)
        with busy_process():
            await compare(f"{CHAIN} steps beside a busy process", chain)
        await latencies(runtime, chain)
        work = await work_taking(runtime, 0.001, CHAIN, 1)
        for name, contender in (("aiocpu", work.as_steps), ("prange", work.with_prange)):
            async with loop_lag() as lags:
                await contender()
            print(f"worst loop lag during a chain of 50 ms, {name}: {max(lags) * 1e3:.1f} ms")
    print(f"prange ran on {numba.get_num_threads()} threads of {numba.threading_layer()}")
    for count in (16, 64):
        machine = aiocpu.Topology.synthetic(big=range(count))
        async with aiocpu.Runtime(topology=machine, pin="none") as runtime:
            await empty_jobs(runtime, f"{count} simulated workers")


if __name__ == "__main__":
    run(main())
