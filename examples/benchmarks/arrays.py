"""NumPy expressions with `map_array` and as steps, against one call, a hand cut and numexpr."""

import asyncio
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numexpr
import numpy as np
from harness import CORES, QUICK, Contender, bounds, race, report, run, sized
from numpy.typing import NDArray

import aiocpu

Array = NDArray[np.float32]
COLUMNS = 1024
KB, MB = 1 << 10, 1 << 20
SIZES = [64 * KB, 256 * KB, 512 * KB, MB, 2 * MB, 4 * MB, 16 * MB, 64 * MB, 640 * MB]


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x)))


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def layer_norm(x: Array) -> Array:
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)


# numexpr's own reductions are serial and slow, so its best use leaves them to NumPy.
def gelu_numexpr(x: Array) -> Array:
    constants = dict(zip("abc", np.float32([0.5, 0.7978846, 0.044715]), strict=True))
    return numexpr.evaluate("a * x * (1 + tanh(b * (x + c * x * x * x)))", {"x": x, **constants})


def softmax_numexpr(x: Array) -> Array:
    weights = numexpr.evaluate("exp(x - top)", {"x": x, "top": x.max(axis=1, keepdims=True)})
    return numexpr.evaluate(
        "w / s", {"w": weights, "s": weights.sum(axis=1, keepdims=True)}, out=weights
    )


def layer_norm_numexpr(x: Array) -> Array:
    centred = numexpr.evaluate("x - m", {"x": x, "m": x.mean(axis=1, keepdims=True)})
    spread = np.sqrt(np.einsum("ij,ij->i", centred, centred)[:, None] / x.shape[1] + 1e-5)
    return numexpr.evaluate("c / s", {"c": centred, "s": spread}, out=centred)


FUNCTIONS = {gelu: gelu_numexpr, softmax: softmax_numexpr, layer_norm: layer_norm_numexpr}


@numba.njit(fastmath=True)
def exp_by_series(x: np.float32) -> np.float32:
    """For x <= 0. It vectorises, where numba's own exp calls the C library for each element."""
    x = x if x > np.float32(-87) else np.float32(-87)
    power = np.int32(x * np.float32(1.442695) - np.float32(0.5))
    rest = x - np.float32(power) * np.float32(0.6931472)
    series = np.float32(1 / 24) + rest * (np.float32(1 / 120) + rest * np.float32(1 / 720))
    series = np.float32(1 / 2) + rest * (np.float32(1 / 6) + rest * series)
    series = np.float32(1) + rest * (np.float32(1) + rest * series)
    return series * np.int32((power + 127) << 23).view(np.float32)


def fused_softmax(exp: Callable[[np.float32], np.float32]) -> Callable[..., None]:
    @numba.njit(fastmath=True)
    def kernel(start: int, stop: int, x: Array, out: Array) -> None:
        for row in range(start, stop):
            top, total = x[row, 0], np.float32(0)
            for i in range(x.shape[1]):
                top = x[row, i] if x[row, i] > top else top
            for i in range(x.shape[1]):
                out[row, i] = exp(x[row, i] - top)
                total += out[row, i]
            scale = np.float32(1) / total
            for i in range(x.shape[1]):
                out[row, i] *= scale

    return kernel


@numba.njit(fastmath=True)
def layer_norm_fused(start: int, stop: int, x: Array, out: Array) -> None:
    columns = np.float32(x.shape[1])
    for row in range(start, stop):
        total = squares = np.float32(0)
        for i in range(x.shape[1]):
            total += x[row, i]
        mean = total / columns
        for i in range(x.shape[1]):
            squares += (x[row, i] - mean) * (x[row, i] - mean)
        scale = np.float32(1) / np.sqrt(squares / columns + np.float32(1e-5))
        for i in range(x.shape[1]):
            out[row, i] = (x[row, i] - mean) * scale


FUSED = {
    gelu: {},
    softmax: {
        "fused softmax": fused_softmax(exp_by_series),
        "fused softmax with np.exp": fused_softmax(np.exp),
    },
    layer_norm: {"fused layer_norm": layer_norm_fused},
}


async def as_a_step(runtime: aiocpu.Runtime, kernel: Callable[..., None], x: Array) -> Array:
    out = np.empty_like(x)
    await runtime.run_steps(aiocpu.Step(kernel, len(x), x, out))
    return out


async def hand_cut(pool: ThreadPoolExecutor, fn: Callable[[Array], Array], x: Array) -> Array:
    loop, out = asyncio.get_running_loop(), np.empty_like(x)

    def fill(cut: slice) -> None:
        out[cut] = fn(x[cut])

    await asyncio.gather(*(loop.run_in_executor(pool, fill, cut) for cut in bounds(len(x))))
    return out


async def repeated(contender: Contender, times: int) -> Array:
    for _ in range(times - 1):
        await contender()
    return await contender()


def agree(answer: Array, expected: Array) -> bool:
    rows = slice(None, None, max(1, len(expected) // 257))
    return answer.shape == expected.shape and np.allclose(answer[rows], expected[rows], atol=1e-5)


async def concatenated(pool: ThreadPoolExecutor, fn: Callable[[Array], Array], x: Array) -> Array:
    loop = asyncio.get_running_loop()
    parts = await asyncio.gather(*(loop.run_in_executor(pool, fn, x[c]) for c in bounds(len(x))))
    return await loop.run_in_executor(pool, np.concatenate, parts)


async def compare(
    runtime: aiocpu.Runtime, pool: ThreadPoolExecutor, fn: Callable[[Array], Array], x: Array
) -> None:
    offload = partial(asyncio.get_running_loop().run_in_executor, pool)
    contenders: dict[str, Contender] = {
        "aiocpu": partial(runtime.map_array, fn, x),
        "one call": partial(offload, fn, x),
        "hand-cut slices": partial(hand_cut, pool, fn, x),
        "control": partial(hand_cut, pool, fn, x),
        "unchecked": partial(runtime.map_array, fn, x, check=False),
    }
    is_headline = x.nbytes == 64 * MB or QUICK
    if is_headline:
        contenders["slices, concatenated"] = partial(concatenated, pool, fn, x)
        contenders["numexpr"] = partial(offload, FUNCTIONS[fn], x)
        for name, kernel in FUSED[fn].items():
            contenders[name] = partial(as_a_step, runtime, kernel, x)
    times = max(1, sized(16, 1) * MB // x.nbytes)
    contenders = {name: partial(repeated, each, times) for name, each in contenders.items()}
    seconds = await race(contenders, fn(x), 3 if x.nbytes > 64 * MB else 21, agree)
    numexpr_seconds = seconds.pop("numexpr", 0)
    control, unchecked = seconds.pop("control"), seconds.pop("unchecked")
    fused = {name: seconds.pop(name) for name in FUSED[fn] if is_headline}
    size = f"{x.nbytes // MB} MB" if x.nbytes >= MB else f"{x.nbytes // KB} KB"
    report(f"{fn.__name__} on {size}", seconds, times)
    print(
        f"    {unchecked / seconds['aiocpu']:.2f}x check=False; "
        f"the hand cut against itself {control / seconds['hand-cut slices']:.2f}x"
    )
    if is_headline:
        numexpr_ms = numexpr_seconds / times * 1e3
        tracemalloc.start()
        await runtime.map_array(fn, x)
        extra = (tracemalloc.get_traced_memory()[1] - x.nbytes) / MB
        tracemalloc.stop()
        print(f"    numexpr {numexpr_ms:.4g} ms; our peak memory: the output + {extra:.1f} MB")
    for name, taken in fused.items():
        report(f"{name} on {size}", {"aiocpu": taken, "numexpr": numexpr_seconds}, times)


async def main() -> None:
    rng = np.random.default_rng(0)
    with ThreadPoolExecutor(CORES) as pool:
        async with aiocpu.Runtime() as runtime:
            for size in SIZES[:3] if QUICK else SIZES:
                x = rng.standard_normal((size // (4 * COLUMNS), COLUMNS), dtype=np.float32)
                for fn in FUNCTIONS:
                    await compare(runtime, pool, fn, x)


if __name__ == "__main__":
    run(main())
