"""One numba kernel under `parallel_for` and under `numba.prange`, which blocks the loop."""

import math
from functools import partial

import numba
import numpy as np
from harness import QUICK, Contender, loop_lag, race, report, run
from numpy.typing import NDArray

import aiocpu

Array = NDArray[np.float64]


@numba.njit(inline="always")
def cell(value: float) -> float:
    return math.sin(value) * math.exp(-value) + math.sqrt(value)


@numba.njit(nogil=True)
def fill(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = cell(x[i])


@numba.njit(parallel=True)
def fill_with_prange(x: Array, out: Array) -> None:
    for i in numba.prange(len(x)):
        out[i] = cell(x[i])


async def ours(runtime: aiocpu.Runtime, x: Array, times: int) -> Array:
    out = np.empty_like(x)
    for _ in range(times):
        await runtime.parallel_for(
            lambda window: fill(x[window.slices], out[window.slices]), len(x)
        )
    return out


async def theirs(x: Array, times: int) -> Array:
    out = np.empty_like(x)
    for _ in range(times):
        fill_with_prange(x, out)
    return out


async def main() -> None:
    # Without a cap, so that prange keeps all its threads.
    async with aiocpu.Runtime(native_threads=None) as runtime:
        for count in (
            [3_000] if QUICK else [3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 5_000_000]
        ):
            x = np.random.default_rng(0).random(count)
            expected, times = np.empty_like(x), max(3, 2_000_000 // count)
            fill(x, expected)
            contenders: dict[str, Contender] = {
                "aiocpu": partial(ours, runtime, x, times),
                "prange": partial(theirs, x, times),
            }
            report(
                f"numba kernel on {count:,} elements",
                await race(contenders, expected, 11, np.allclose),
                times,
            )
        for name, contender in contenders.items():
            async with loop_lag() as lags:
                await contender.func(*contender.args[:-1], 1)
            print(f"    worst loop lag during one call, {name}: {max(lags) * 1e3:.1f} ms")
    print(f"    prange ran on {numba.get_num_threads()} threads of {numba.threading_layer()}")


if __name__ == "__main__":
    run(main())
