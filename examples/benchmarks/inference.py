"""Model calls alone, eight at once, and at rising rates: the default against two standard set-ups.

Each contender has a process of its own, since they set the same libraries differently. They still
take turns, and only one runs at a time.
"""

import asyncio
import json
import multiprocessing
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any

import numpy as np
import threadpoolctl
from harness import CORES, QUICK, RESULTS, percentile, report, run, sized

import aiocpu

CONTENDERS = ("aiocpu", "to_thread", "capped pool")
CALLERS = 8
LOADS = (0.1, 0.3, 0.6, 0.75, 0.85, 0.95)  # of the capped pool's throughput
COOLING_SECONDS = 0.2  # for the last contender's threads to stop spinning

Infer = Callable[[], Any]


def transformer(contender: str) -> Infer:
    """Four layers of MiniLM's shape, on 128 tokens."""
    import torch

    torch.manual_seed(0)
    if contender == "capped pool":
        torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 4).eval(), torch.randn(1, 128, 384)

    def infer() -> Any:
        with torch.inference_mode():
            return model(x).numpy()

    return infer


def onnx_model(contender: str) -> Infer:
    """all-MiniLM-L6-v2, on 64 tokens."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.arange(1000, 1064)[None]
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    def session(threads: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads  # 0 is its default
        if contender == "aiocpu":
            options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(path, options)

    if contender != "aiocpu":
        only = session(int(contender == "capped pool"))
        return lambda: only.run(None, feeds)[0]
    sessions = {threads: session(threads) for threads in range(1, CORES + 1)}
    return lambda: sessions[aiocpu.current_worker().native_threads].run(None, feeds)[0]


def matrix_product(contender: str) -> Infer:
    """768×768, in float32."""
    if contender == "capped pool":
        threadpoolctl.threadpool_limits(1)
    a = np.random.default_rng(0).random((768, 768), np.float32)
    return lambda: a @ a


MODELS = {"PyTorch": transformer, "ONNX Runtime": onnx_model, "matrix product": matrix_product}


async def closed_loop(call: Callable[[], Awaitable[Any]], callers: int, each: int) -> float:
    """Seconds per call."""

    async def caller() -> None:
        for _ in range(each):
            await call()

    start = perf_counter()
    await asyncio.gather(*(caller() for _ in range(callers)))
    return (perf_counter() - start) / (callers * each)


async def open_loop(call: Callable[[], Awaitable[Any]], gaps: list[float]) -> list[float]:
    """Calls arrive on a schedule. One that leaves late is timed from when it was due."""

    async def timed(due: float) -> float:
        await call()
        return perf_counter() - due

    due, tasks = perf_counter(), []
    for gap in gaps:
        due += gap
        await asyncio.sleep(max(0, due - perf_counter()))
        tasks.append(asyncio.create_task(timed(min(due, perf_counter()))))
    return await asyncio.gather(*tasks)


async def obey(orders: Connection, model: str, contender: str) -> None:
    infer, loop = MODELS[model](contender), asyncio.get_running_loop()
    runtime, pool = aiocpu.Runtime(), ThreadPoolExecutor(CORES)
    call = {
        "aiocpu": lambda: runtime.run(infer),
        "to_thread": lambda: asyncio.to_thread(infer),
        "capped pool": lambda: loop.run_in_executor(pool, infer),
    }[contender]
    if contender == "aiocpu":
        await runtime.start()
    orders.send([await call(), *await asyncio.gather(*(call() for _ in range(CALLERS)))])
    while order := orders.recv():
        orders.send(await order[0](call, *order[1:]))
    await runtime.aclose()


def serve(orders: Connection, model: str, contender: str) -> None:
    run(obey(orders, model, contender))


def take_turns(
    links: dict[str, Connection], rounds: int, order: Callable[[int], tuple[Any, ...]]
) -> dict[str, list[Any]]:
    results = defaultdict(list)
    for turn in range(rounds):
        for name in (*CONTENDERS, *CONTENDERS)[turn % len(CONTENDERS) :][: len(CONTENDERS)]:
            time.sleep(COOLING_SECONDS)
            links[name].send(order(turn))
            results[name].append(links[name].recv())
    return results


def compare(model: str, links: dict[str, Connection]) -> list[dict[str, Any]]:
    first, *others = [answer for link in links.values() for answer in link.recv()]
    assert all(np.allclose(first, other, rtol=1e-3, atol=1e-3) for other in others)
    for title, callers, each in (("alone", 1, 20), (f"{CALLERS} callers", CALLERS, 5)):
        order = (closed_loop, callers, sized(each, 1))
        times = take_turns(links, sized(15, 1), lambda _, order=order: order)
        seconds = {name: statistics.median(times[name]) for name in CONTENDERS}
        report(f"{model}, {title}", seconds)
        print(f"    {seconds['to_thread'] / seconds['aiocpu']:.2f}x to_thread")
    points = []
    for load in () if "--no-sweep" in sys.argv else LOADS[: sized(len(LOADS), 1)]:
        rate = load / seconds["capped pool"]

        def arrivals(turn: int, rate: float = rate) -> tuple[Any, ...]:
            rng = random.Random(turn)
            gaps = [rng.expovariate(1) for _ in range(sized(max(15, int(1.5 * rate)), 2))]
            return open_loop, [gap * len(gaps) / sum(gaps) / rate for gap in gaps]

        for name, turns in take_turns(links, sized(3, 1), arrivals).items():
            latencies = [1e3 * latency for turn in turns for latency in turn]
            p50, p99 = percentile(latencies, 0.5), percentile(latencies, 0.99)
            points.append({"model": model, "name": name, "rate": rate, "p50": p50, "p99": p99})
            print(f"    {rate:5.1f}/s, {name}: p50 {p50:.1f} ms, p99 {p99:.1f} ms", flush=True)
    return points


def main() -> None:
    context, points = multiprocessing.get_context("spawn"), []
    for model in [name for name in MODELS if name in sys.argv] or MODELS:
        links, processes = {}, []
        for name in CONTENDERS:
            links[name], theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(theirs, model, name), daemon=True))
            processes[-1].start()
            theirs.close()
        points += compare(model, links)
        for link, process in zip(links.values(), processes, strict=True):
            link.send(None)
            process.join()
    if points and not QUICK:
        (RESULTS / "latencies.json").write_text(json.dumps(points), "utf-8")


if __name__ == "__main__":
    main()
