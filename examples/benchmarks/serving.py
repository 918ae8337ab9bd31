"""The embedding server on loopback: interactive latency under bulk load, and bulk throughput."""

import asyncio
import contextlib
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from harness import percentile, run, sized

HERE = Path(__file__).parent
SERVERS = {
    "aiocpu": [HERE.parent / "embedding_server.py", "--port"],
    **{
        kind: [HERE / "peer_server.py", kind]
        for kind in ("two pools, one niced", "FIFO pool", "to_thread")
    },
}
WORDS = re.findall("[a-z]+", random.__doc__)  # any English will do
_rng = random.Random(0)
QUERY = {"text": "how do I keep my server responsive under load"}
BULK = {"texts": [" ".join(_rng.choices(WORDS, k=_rng.randint(8, 60))) for _ in range(64)]}
PAUSE = 0.05  # between interactive requests, so that every server is asked for the same rate


@contextlib.contextmanager
def server(command: list[Any]) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path])}
    with subprocess.Popen(
        [sys.executable, *command, str(port)], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            log = ""
            while "running on" not in log:
                log += (line := process.stderr.readline())
                if not line:
                    raise RuntimeError(f"the server did not start:\n{log}")
            yield port
        finally:
            process.terminate()


async def send_request(
    port: int, path: str, payload: Any
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """A bare client, since it shares the cores with the server."""
    body = json.dumps(payload).encode()
    head = f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(head.encode() + body)
    return reader, writer


async def post(port: int, path: str, payload: Any) -> bytes:
    reader, writer = await send_request(port, path, payload)
    reply = await reader.read()
    writer.close()
    assert reply[9:12] == b"200", reply[:200]
    return reply.partition(b"\r\n\r\n")[2]


async def interactive(port: int, count: int) -> list[float]:
    """Requests leave on a schedule, whether or not the earlier ones have been answered."""

    async def timed(delay: float) -> float:
        await asyncio.sleep(delay)
        start = perf_counter()
        await post(port, "/embed", QUERY)
        return perf_counter() - start

    return await asyncio.gather(*(timed(PAUSE * i) for i in range(count)))


async def under_bulk(port: int, count: int) -> tuple[list[float], float]:
    start, asking = perf_counter(), asyncio.create_task(interactive(port, count))

    async def repeat() -> int:
        texts = 0
        while not asking.done():
            await post(port, "/bulk", BULK)
            texts += len(BULK["texts"])
        return texts

    texts = sum(await asyncio.gather(repeat(), repeat()))
    return await asking, texts / (perf_counter() - start)


async def main() -> None:
    idle, loaded, rates = defaultdict(list), defaultdict(list), defaultdict(list)
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(server(command)) for name, command in SERVERS.items()}
        for path, payload in (("/embed", QUERY), ("/bulk", BULK)):
            first, *others = [
                json.loads(await post(port, path, payload)) for port in ports.values()
            ]
            assert all(np.allclose(first, other, atol=1e-5) for other in others)
        for _ in range(sized(5, 1)):
            for name, port in ports.items():
                idle[name] += await interactive(port, sized(80, 2))
                times, rate = await under_bulk(port, sized(80, 2))
                loaded[name] += times
                rates[name].append(rate)
    for name in SERVERS:
        calm, busy = percentile(idle[name], 0.99), percentile(loaded[name], 0.99)
        medians = [percentile(times[name], 0.5) * 1e3 for times in (idle, loaded)]
        print(
            f"{name}: p99 {calm * 1e3:.1f} ms idle, {busy * 1e3:.1f} loaded ({busy / calm:.2f}x); "
            f"p50 {medians[0]:.1f} and {medians[1]:.1f} ms; "
            f"bulk {statistics.median(rates[name]):.1f} texts/s"
        )


if __name__ == "__main__":
    run(main())
