"""The token server on loopback: tokens a second, and the gaps between a chat's under bulk load."""

import asyncio
import contextlib
import itertools
import json
import statistics
from collections import defaultdict
from functools import partial
from time import perf_counter

from harness import percentile, race, report, run, sized
from serving import HERE, post, send_request, server

MODEL = "distilbert/distilgpt2"
SERVERS = {
    "aiocpu": [HERE.parent / "token_server.py", "--model", MODEL, "--port"],
    "a thread per request": [HERE / "token_peer.py", MODEL, "0"],
    "the same, with one PyTorch thread": [HERE / "token_peer.py", MODEL, "1"],
}
TOKENS = sized(32, 3)
CHAT = {"prompt": "The best way to keep a server responsive under load is", "max_tokens": TOKENS}
BULK = {"prompts": ["A short history of the bicycle begins"] * 2, "max_tokens": TOKENS // 2}


async def chat(port: int, gaps: list[float] | None = None) -> str:
    reader, writer = await send_request(port, "/chat", CHAT)
    pieces, times = [], []
    async for line in reader:
        if line.startswith(b'data: "'):
            times.append(perf_counter())
            pieces.append(json.loads(line[5:]))
    writer.close()
    assert len(pieces) == TOKENS + 1, pieces  # The last is the streamer's flush.
    if gaps is not None:
        gaps += (later - earlier for earlier, later in itertools.pairwise(times[:-1]))
    return "".join(pieces)


async def chats(port: int, clients: int) -> set[str]:
    return set(await asyncio.gather(*(chat(port) for _ in range(clients))))


async def under_bulk(port: int, gaps: list[float]) -> float:
    """Two bulk clients, and chats with pauses as long as themselves. Return bulk's tokens/s."""

    async def converse() -> None:
        await asyncio.sleep(0.3)
        for _ in range(2):
            began = perf_counter()
            await chat(port, gaps)
            await asyncio.sleep(perf_counter() - began)

    async def repeat() -> int:
        tokens = 0
        while not chatting.done():
            await post(port, "/bulk", BULK)
            tokens += len(BULK["prompts"]) * BULK["max_tokens"]
        return tokens

    start, chatting = perf_counter(), asyncio.create_task(converse())
    tokens = sum(await asyncio.gather(repeat(), repeat()))
    await chatting
    return tokens / (perf_counter() - start)


async def main() -> None:
    idle, loaded, rates = defaultdict(list), defaultdict(list), defaultdict(list)
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(server(command)) for name, command in SERVERS.items()}
        expected = await chats(ports["a thread per request"], 1)
        for clients, rounds in ((1, 15), (8, 5)):
            contenders = {name: partial(chats, port, clients) for name, port in ports.items()}
            seconds = await race(contenders, expected, rounds, rest=0.1)
            report(f"tokens for {clients} at once", seconds, TOKENS * clients)
        for _ in range(sized(5, 1)):
            for name, port in ports.items():
                for _ in range(2):
                    await chat(port, idle[name])
                rates[name].append(await under_bulk(port, loaded[name]))
    for name in SERVERS:
        calm, busy = percentile(idle[name], 0.95), percentile(loaded[name], 0.95)
        medians = [statistics.median(gaps[name]) * 1e3 for gaps in (idle, loaded)]
        print(
            f"{name}: p95 gap {calm * 1e3:.1f} ms idle, {busy * 1e3:.1f} loaded "
            f"({busy / calm:.2f}x); p50 {medians[0]:.1f} and {medians[1]:.1f} ms; "
            f"bulk {statistics.median(rates[name]):.1f} tokens/s"
        )


if __name__ == "__main__":
    run(main())
