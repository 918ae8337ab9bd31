"""What the benchmarks share: contenders take turns in one run, and their answers are checked."""

import asyncio
import contextlib
import gc
import hashlib
import importlib
import json
import operator
import os
import statistics
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Executor
from pathlib import Path
from time import perf_counter
from typing import Any

import aiocpu

CORES = len(aiocpu.Topology.read().allowed)
LOOPS = ("asyncio",) if sys.platform == "win32" else ("uvloop", "asyncio")  # the best first
QUICK = "--quick" in sys.argv  # Small sizes and one round: it shows that the code runs, no more.
RESULTS = Path(os.environ.get("BENCH_RESULTS", "build/bench"))

Contender = Callable[[], Awaitable[Any]]


def sized(full: int, quick: int) -> int:
    return quick if QUICK else full


async def race(
    contenders: dict[str, Contender],
    expected: Any,
    rounds: int = 15,
    same: Callable[[Any, Any], bool] = operator.eq,
    rest: float = 0.0,
) -> dict[str, float]:
    """Return each contender's median seconds. The order rotates, and round one only warms up."""
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(sized(rounds, 1) + 1):
        gc.collect()
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if rest:
                await asyncio.sleep(rest)
            start = perf_counter()
            answer = await contenders[name]()
            seconds[name].append(perf_counter() - start)
            if not same(answer, expected):
                raise AssertionError(f"{name} gave a wrong answer")
            del answer
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def report(title: str, seconds: dict[str, float], per: int = 1, unit: str = "ms") -> float:
    """Print the medians, and aiocpu's speed against the best other, which the chart keeps."""
    scale = {"ms": 1e3, "µs": 1e6, "ns": 1e9}[unit] / per
    peer = min((name for name in seconds if name != "aiocpu"), key=seconds.__getitem__)
    ratio = seconds[peer] / seconds["aiocpu"]
    times = ", ".join(f"{name} {value * scale:.4g}" for name, value in seconds.items())
    print(f"{title}: {ratio:.2f}x {peer}\n    {unit}: {times}", flush=True)
    if not QUICK:
        RESULTS.mkdir(parents=True, exist_ok=True)
        with open(RESULTS / "ratios.jsonl", "a", encoding="utf-8") as file:
            file.write(json.dumps({"title": title, "peer": peer, "ratio": ratio}) + "\n")
    return ratio


def digest(block: bytes) -> bytes:
    return hashlib.sha256(block).digest()


def block_taking(seconds: float) -> bytes:
    """Bytes that take about this long to hash, with the GIL released."""
    sample, times = bytes(1 << 20), []
    for _ in range(30):
        start = perf_counter()
        digest(sample)
        times.append(perf_counter() - start)
    return os.urandom(int(len(sample) * seconds / statistics.median(times)))


def no_op(item: Any) -> Any:
    return item


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def bounds(length: int, parts: int = CORES) -> list[slice]:
    return [slice(i * length // parts, (i + 1) * length // parts) for i in range(parts)]


async def hand_cut(pool: Executor, fn: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """The fastest way to map with a standard pool: one slice per core."""
    loop = asyncio.get_running_loop()
    parts = await asyncio.gather(
        *(
            loop.run_in_executor(pool, lambda part: [fn(item) for item in part], items[cut])
            for cut in bounds(len(items))
        )
    )
    for part in parts[1:]:
        parts[0] += part
    return parts[0]


@contextlib.asynccontextmanager
async def loop_lag(tick: float = 0.002) -> AsyncIterator[list[float]]:
    """Collect how late a short sleep ends, again and again, during the block."""
    lags: list[float] = []

    async def measure() -> None:
        while True:
            start = perf_counter()
            await asyncio.sleep(tick)
            lags.append(max(0.0, perf_counter() - start - tick))

    task = asyncio.create_task(measure())
    await asyncio.sleep(0)
    try:
        yield lags
        await asyncio.sleep(2 * tick)  # A blocked loop's last lag is only seen now.
    finally:
        task.cancel()


def run(main: Coroutine[Any, Any, None], loop: str = LOOPS[0]) -> None:
    importlib.import_module(loop).run(main)
