"""What companions are chosen for: sharing a large array, killing a runaway, and single calls."""

import asyncio
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from harness import CORES, Contender, race, report, run, sized
from numpy.typing import NDArray

import aiocpu

ROWS = 200
COLUMNS = sized(250_000, 1000)  # 400 MB
TIMEOUT = 0.2


def row_sum(table: NDArray[Any], row: int) -> float:
    return float(table[row].sum())


def megabytes(process: int) -> float:
    """Proportional, so a page that several processes map counts once in their sum."""
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


async def large_array(title: str, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
    expected = ours.sum(axis=1).tolist()
    async with aiocpu.Runtime() as runtime:
        pids = {os.getpid(), *await runtime.broadcast(pid_with_numpy, isolate=True)}
        before = sum(map(megabytes, pids))
        work = partial(runtime.parallel_map, partial(row_sum, ours), range(ROWS), isolate=True)
        assert await work() == expected
        added = sum(map(megabytes, pids)) - before
        contenders: dict[str, Contender] = {"aiocpu": work}
        with contextlib.ExitStack() as pools:
            for batch_size in ("auto", ROWS // CORES):
                pool = pools.enter_context(joblib.Parallel(CORES, batch_size=batch_size))
                tasks = [joblib.delayed(row_sum)(theirs, row) for row in range(ROWS)]
                contenders[f"joblib, batch_size {batch_size}"] = partial(
                    asyncio.to_thread, pool, tasks
                )
            report(title, await race(contenders, expected, 15))
    print(f"    beside the parent's {ours.nbytes / 1e6:.0f} MB, the map added {added:.1f} MB")


def pid_with_numpy() -> int:
    return os.getpid() + int(np.zeros(1).sum())


def spin(began: NDArray[Any]) -> None:
    began[0] = time.monotonic()
    while True:
        pass


async def timeouts() -> None:
    """From the deadline until a call that was waiting for the same core has begun."""
    delays, began = [], aiocpu.share(np.zeros(1))
    async with aiocpu.Runtime(cpus=[min(os.sched_getaffinity(0))]) as runtime:
        for _ in range(sized(20, 1)):
            runaway = runtime.run(spin, began, isolate=True, timeout=TIMEOUT)
            error, freed = await asyncio.gather(
                runaway, runtime.run(time.monotonic), return_exceptions=True
            )
            assert isinstance(error, TimeoutError) and isinstance(freed, float)
            delays.append(freed - began[0] - TIMEOUT)
        await runtime.run(int, isolate=True)
        restart = time.monotonic() - freed
    median, worst = statistics.median(delays) * 1e3, max(delays) * 1e3
    print(f"a timed-out item frees its core after {median:.1f} ms, at worst {worst:.1f} ms")
    print(f"    the next isolated call there takes {restart * 1e3:.0f} ms")


async def single_calls() -> None:
    count, loop = sized(1000, 5), asyncio.get_running_loop()

    async def one_by_one(call: Any) -> list[int]:
        return [await call(abs, -number) for number in range(count)]

    async with aiocpu.Runtime() as runtime:
        with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
            contenders: dict[str, Contender] = {
                "aiocpu": partial(one_by_one, partial(runtime.run, isolate=True)),
                "process pool": partial(one_by_one, partial(loop.run_in_executor, pool)),
            }
            report("one isolated call", await race(contenders, list(range(count))), count, "µs")


def triangle(number: int) -> int:
    return sum(range(number % 1000))


async def chunked_maps() -> None:
    def mapped(pool: Executor) -> list[Any]:
        return list(pool.map(fn, items, chunksize=size))

    spawn = multiprocessing.get_context("spawn")
    async with aiocpu.Runtime() as runtime:
        with ProcessPoolExecutor(CORES, spawn) as pool, ProcessPoolExecutor(CORES, spawn) as again:
            pools = {"aiocpu": runtime.executor(isolate=True), "process pool": pool, "again": again}
            for fn, count, size in (
                (abs, 100_000, 1000),
                (abs, 20_000, 100),
                (triangle, 20_000, 100),
            ):
                items = range(sized(count, 200))
                contenders = {k: partial(asyncio.to_thread, mapped, v) for k, v in pools.items()}
                seconds = await race(contenders, list(map(fn, items)), 21)
                control = seconds.pop("again") / seconds["process pool"]
                report(f"executor.map of {fn.__name__}, chunksize {size}", seconds)
                print(f"    the process pool against itself: {control:.2f}x")


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        table = np.random.default_rng(0).integers(0, 100, (ROWS, COLUMNS)).astype(float)
        np.save(path := Path(folder, "table.npy"), table)
        mapped = np.load(path, mmap_mode="r")
        # joblib's best is a memory map in both cases: it would first write a plain array to a file.
        await large_array("a 400 MB memory map", mapped, mapped)
        await large_array("a 400 MB shared array", aiocpu.share(table), mapped)
    await timeouts()
    await single_calls()
    await chunked_maps()


if __name__ == "__main__":
    run(main())
