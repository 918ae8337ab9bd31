"""An actor against the usual ways to give a model one call at a time: a lock, or one thread."""

import asyncio
import statistics
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from harness import LOOPS, Contender, percentile, race, report, run, sized

import aiocpu

Ask = Callable[[], Awaitable[Any]]


class Model:
    """Four layers of MiniLM's shape. Like many engines, it has one buffer for its input."""

    def __init__(self) -> None:
        import torch  # Only now: while it is loaded, its size is looked at after every call.

        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True)
        self._layers = torch.nn.TransformerEncoder(layer, 4).eval().requires_grad_(False)
        self._input, self._ramp = torch.zeros(1, 64, 384), torch.linspace(0, 1, 384)

    def score(self, value: float) -> float:
        self._input.copy_(self._ramp * value)
        return float(self._layers(self._input)[0, 0, 0])


def echo(_: object, value: int) -> int:
    return value


async def clients(ask: Callable[[int], Awaitable[Any]], count: int, each: int) -> list[Any]:
    async def client(number: int) -> list[Any]:
        return [await ask(number + 1) for _ in range(each)]

    return await asyncio.gather(*map(client, range(count)))


async def no_ops(runtime: aiocpu.Runtime, loop_name: str) -> None:
    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(1) as pool:
        async with runtime.actor(object) as actor, runtime.actor(object) as control:
            for count, each in ((1, sized(1000, 10)), (8, sized(250, 3))):
                asks: dict[str, Any] = {
                    "aiocpu": partial(actor.run, echo),
                    "a one-thread executor": partial(loop.run_in_executor, pool, echo, None),
                    "control": partial(control.run, echo),
                }
                expected = [[number + 1] * each for number in range(count)]
                contenders = {name: partial(clients, a, count, each) for name, a in asks.items()}
                seconds = await race(dict(contenders), expected, 21)
                report_with_control(
                    f"an actor's no-op, {count} at once ({loop_name})", seconds, count * each, "µs"
                )


def report_with_control(title: str, seconds: dict[str, float], per: int, unit: str) -> None:
    control = seconds.pop("control") / seconds["aiocpu"]
    report(title, seconds, per, unit)
    print(f"    control: {control:.2f}")


async def latencies(ask: Ask, count: int) -> list[float]:
    seconds = []
    for _ in range(count):
        await asyncio.sleep(0.013)
        start = perf_counter()
        await ask()
        seconds.append(perf_counter() - start)
    return seconds


async def beside_clients(name: str, flood: Ask, urgent: Ask, other: Ask) -> None:
    """Eight clients keep the model busy."""

    async def client() -> None:
        while True:
            await flood()

    tasks = [asyncio.create_task(client()) for _ in range(8)]
    for what, ask in (("an urgent call", urgent), ("unrelated work", other)):
        seconds = await latencies(ask, sized(60, 2))
        middle, late = statistics.median(seconds) * 1e3, percentile(seconds, 0.95) * 1e3
        print(f"    {name}: {what} takes {middle:.3g} ms, p95 {late:.3g}")
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await flood()


async def one_model(runtime: aiocpu.Runtime) -> None:
    model, lock, each = Model(), threading.Lock(), sized(6, 1)
    loop = asyncio.get_running_loop()

    def locked(value: float) -> float:
        with lock:
            return model.score(value)

    with ThreadPoolExecutor(1) as pool:
        async with runtime.actor(lambda: model) as actor:
            asks: dict[str, Any] = {
                "aiocpu": partial(actor.run, Model.score),
                "to_thread with a lock": partial(asyncio.to_thread, locked),
                "a one-thread executor": partial(loop.run_in_executor, pool, model.score),
            }
            asks["control"] = asks["aiocpu"]
            contenders: dict[str, Contender] = {
                n: partial(clients, a, 8, each) for n, a in asks.items()
            }
            expected = await contenders["a one-thread executor"]()
            seconds = await race(contenders, expected, 15, partial(np.allclose, atol=1e-4), 0.05)
            report_with_control(
                "a model that is not thread-safe, 8 clients", seconds, 8 * each, "ms"
            )

            score = partial(actor.run, Model.score, 1)
            await beside_clients(
                "aiocpu", score, partial(score, mode="high"), partial(runtime.run, int)
            )
            score = partial(asyncio.to_thread, locked, 1)
            await beside_clients("to_thread", score, score, partial(asyncio.to_thread, int))


async def main(loop_name: str) -> None:
    async with aiocpu.Runtime() as runtime:
        await no_ops(runtime, loop_name)
        if loop_name == LOOPS[0]:
            await one_model(runtime)


if __name__ == "__main__":
    for name in reversed(LOOPS):
        run(main(name), name)
