"""A batcher with its defaults: streams through a small LSTM, and urgent items beside a flood."""

import asyncio
import contextlib
import functools
import importlib
import multiprocessing
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from harness import LOOPS, percentile, race, report, run, sized
from numpy.typing import NDArray

import aiocpu

torch.manual_seed(0)
FEATURES, HIDDEN, FRAMES = 64, 128, sized(100, 3)
NO_STATE = (np.zeros(HIDDEN, np.float32),) * 2
lstm = torch.nn.LSTM(FEATURES, HIDDEN).eval()
encoder = torch.nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True).eval()


# Frames arrive as NumPy arrays, as sound does. Each side keeps a stream's state in the form that
# suits it: taking a batch apart is cheaper in NumPy, and a lone step need not convert.
@torch.inference_mode()
def step_one(item: tuple[NDArray[np.float32], Any]) -> tuple[NDArray[np.float32], Any]:
    frame, state = item
    out, state = lstm(torch.from_numpy(frame[None, None]), state)
    return out.numpy()[0, 0], state


@torch.inference_mode()
def step_many(items: list[tuple[NDArray[np.float32], Any]]) -> list[Any]:
    frames, states = zip(*items, strict=True)
    hidden, cell = zip(*[state or NO_STATE for state in states], strict=True)
    x, h, c = [torch.from_numpy(np.array([rows])) for rows in (frames, hidden, cell)]
    out, (h, c) = lstm(x, (h, c))
    return list(zip(out.numpy()[0], zip(h.numpy()[0], c.numpy()[0], strict=True), strict=True))


async def listen(step: Callable[[Any], Awaitable[Any]], sounds: list[Any]) -> list[Any]:
    async def one(number: int, frames: NDArray[np.float32]) -> NDArray[np.float32]:
        await asyncio.sleep(number * 1e-4)  # They join at different times.
        state = None
        for frame in frames:
            out, state = await step((frame, state))
        return out

    return await asyncio.gather(*map(one, range(len(sounds)), sounds))


@functools.cache
def sounds_of(count: int) -> list[NDArray[np.float32]]:
    """Of unequal lengths, so that they also leave at different times."""
    lengths = [FRAMES + (7 * number) % FRAMES // 2 for number in range(count)]
    return [np.random.default_rng(n).random((n, FEATURES), np.float32) for n in lengths]


@functools.cache
def set_up(contender: str) -> tuple[asyncio.AbstractEventLoop, Any]:
    loop = importlib.import_module(LOOPS[0]).new_event_loop()
    if contender == "aiocpu":
        runtime = loop.run_until_complete(aiocpu.Runtime().start())
        return loop, loop.run_until_complete(runtime.batcher(step_many).__aenter__())
    if "one PyTorch thread" in contender:
        torch.set_num_threads(1)
    return loop, partial(asyncio.to_thread, step_one)


def play(contender: str, count: int) -> list[Any]:
    """Each contender has a process of its own, since OpenMP's threads slow each other down."""
    loop, step = set_up(contender)
    return loop.run_until_complete(listen(step, sounds_of(count)))


async def compare_streams() -> None:
    names = ["aiocpu", "to_thread", "to_thread, one PyTorch thread", "aiocpu again"]
    loop, spawn = asyncio.get_running_loop(), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for count in (1, 8, 64):
            contenders = {
                name: partial(loop.run_in_executor, pool, play, name.removesuffix(" again"), count)
                for name, pool in pools.items()
            }
            expected, same = await contenders["to_thread"](), partial(np.allclose, atol=1e-5)
            seconds = await race(contenders, expected, 41 if count < 64 else 7, same, 0.02)
            control = seconds.pop("aiocpu again") / seconds["aiocpu"]
            report(
                f"an LSTM's streams, {count} at once",
                seconds,
                sum(map(len, sounds_of(count))),
                "µs",
            )
            print(f"    aiocpu against itself: {control:.2f}x")


@torch.inference_mode()
def embed(texts: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(encoder(torch.stack(texts)).mean(1))


async def compare_urgent_items(runtime: aiocpu.Runtime, **options: Any) -> None:
    text, times, rates = torch.randn(64, 384), defaultdict(list), []
    (expected,) = embed([text])

    async def ask(kind: str) -> None:
        async with runtime.power("high"):
            for _ in range(sized(50, 2)):
                await asyncio.sleep(0.02)
                start = perf_counter()
                answer = await infer(text)
                times[kind].append(perf_counter() - start)
                assert torch.allclose(answer, expected, atol=1e-4)

    async def flood() -> None:
        async with runtime.power("low"):
            while True:
                await infer(text)

    async with runtime.batcher(embed, **options) as infer:
        for _ in range(sized(6, 1)):
            await ask("idle")
            await ask("idle again")
            bulk = asyncio.gather(*(flood() for _ in range(400)))
            await asyncio.sleep(0.1)
            start, before = perf_counter(), infer.stats().items
            await ask("flooded")
            rates.append((infer.stats().items - before - sized(50, 2)) / (perf_counter() - start))
            bulk.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await bulk
            while runtime.stats().running:
                await asyncio.sleep(0.01)
    idle, again, flooded = (percentile(each, 0.95) for each in times.values())
    print(
        f"an urgent item, {options or 'defaults'}: p95 {idle * 1e3:.2f} ms idle, "
        f"{flooded * 1e3:.2f} flooded ({flooded / idle:.2f}x; idle again {again / idle:.2f}x); "
        f"p50 {statistics.median(times['idle']) * 1e3:.2f} and "
        f"{statistics.median(times['flooded']) * 1e3:.2f} ms; "
        f"low items {statistics.median(rates):.0f}/s"
    )


async def main() -> None:
    await compare_streams()
    async with aiocpu.Runtime() as runtime:
        await compare_urgent_items(runtime)
        await compare_urgent_items(runtime, concurrency=1)


if __name__ == "__main__":
    run(main())
