"""The token server on loopback: tokens a second, first tokens, and a chat's gaps under bulk load.

`--model NAME` chooses the model, and `--no-pack` leaves every server's weights unpacked.
"""

import argparse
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

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--no-pack", action="store_true")
parser.add_argument("--quick", action="store_true")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16])
args = parser.parse_args()

SAME = ["--model", args.model, *["--no-pack"] * args.no_pack, "--port"]
THREADS, BATCHED = "a thread per request", "continuous batching"
SERVERS = {
    "aiocpu": [HERE.parent / "token_server.py", *SAME],
    THREADS: [HERE / "token_peer.py", "threads", *SAME],
    f"{THREADS}, one PyTorch thread": [
        HERE / "token_peer.py",
        "threads",
        "--torch-threads=1",
        *SAME,
    ],
    BATCHED: [HERE / "token_peer.py", "batched", *SAME],
}
TOPICS = ["the bicycle", "tea, and how it came to be drunk all over the world", "maps", "bridges"]
OPENINGS = [
    "Write a long history of",
    "Here is a detailed essay, written for curious readers who know little of the subject, about",
    "Explain at length the invention of",
    "A teacher asks her class for a report of several pages. It must have an introduction, many "
    "examples and a conclusion, and its subject is",
]
# Prompts of 7 to 45 tokens, and answers of 32 to 64.
CHATS = [
    {"prompt": f"{opening} {topic}", "max_tokens": sized(32 + (16 + 13 * number) % 33, 3)}
    for number, (opening, topic) in enumerate(itertools.product(OPENINGS, TOPICS))
]
STAGGER = 0.05  # seconds between arrivals
BULK = {"prompts": [each["prompt"] for each in CHATS[:8]], "max_tokens": sized(32, 3)}


async def chat(port: int, number: int, times: list[float]) -> str:
    """``times`` gets the time of the request, and then each token's."""
    await asyncio.sleep(STAGGER * number)
    times.append(perf_counter())
    reader, writer = await send_request(port, "/chat", CHATS[number])
    pieces = []
    async for line in reader:
        if line.startswith(b'data: "'):
            times.append(perf_counter())
            pieces.append(json.loads(line[5:]))
    writer.close()
    return "".join(pieces)


async def chats(port: int, clients: int, log: list[list[list[float]]]) -> list[str]:
    log.append([[] for _ in range(clients)])
    return await asyncio.gather(*map(partial(chat, port), range(clients), log[-1]))


async def gaps_of_a_chat(port: int) -> list[float]:
    await chat(port, 0, times := [])
    return [later - earlier for earlier, later in itertools.pairwise(times[1:-1])]


async def under_bulk(port: int, gaps: list[float]) -> float:
    """Two bulk clients, and chats with pauses as long as themselves. Return bulk's prompts/s."""

    async def converse() -> None:
        await asyncio.sleep(0.3)
        for _ in range(2):
            began = perf_counter()
            gaps.extend(await gaps_of_a_chat(port))
            await asyncio.sleep(min(1.0, perf_counter() - began))

    async def repeat() -> int:
        prompts = 0
        while not chatting.done():
            prompts += len(json.loads(await post(port, "/bulk", BULK)))
        return prompts

    start, chatting = perf_counter(), asyncio.create_task(converse())
    prompts = sum(await asyncio.gather(repeat(), repeat()))
    await chatting
    return prompts / (perf_counter() - start)


async def compare_rates(ports: dict[str, int], clients: int) -> None:
    logs = defaultdict(list)
    contenders = {name: partial(chats, port, clients, logs[name]) for name, port in ports.items()}
    contenders["aiocpu again"] = partial(chats, ports["aiocpu"], clients, [])
    seconds = await race(contenders, await contenders[THREADS](), args.rounds, rest=0.1)
    control = seconds.pop("aiocpu again") / seconds["aiocpu"]
    counts = [len(times) - 1 for times in logs["aiocpu"][0]]
    assert min(counts) >= sized(32, 1), counts
    report(f"tokens for {clients} at once", seconds, sum(counts))
    for name, rounds in logs.items():
        first = statistics.median(times[1] - times[0] for each in rounds[1:] for times in each)
        print(
            f"    {name}: {sum(counts) / seconds[name]:.1f} tokens/s, first in {first * 1e3:.0f} ms"
        )
    print(f"    aiocpu against itself: {control:.2f}x", flush=True)


async def compare_gaps(ports: dict[str, int]) -> None:
    idle, loaded, rates = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(sized(min(3, args.rounds), 1)):
        for name, port in ports.items():
            for _ in range(2):
                idle[name] += await gaps_of_a_chat(port)
            rates[name].append(await under_bulk(port, loaded[name]))
    for name in ports:
        calm, busy = percentile(idle[name], 0.95), percentile(loaded[name], 0.95)
        print(
            f"{name}: p95 gap {calm * 1e3:.1f} ms idle, {busy * 1e3:.1f} loaded "
            f"({busy / calm:.2f}x); bulk {statistics.median(rates[name]):.2f} prompts/s"
        )


async def main() -> None:
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(server(command)) for name, command in SERVERS.items()}
        for clients in args.clients:
            await compare_rates(ports, clients)
        await compare_gaps(ports)


if __name__ == "__main__":
    run(main())
