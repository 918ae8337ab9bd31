"""The trade-off behind the low lane's OS priority.

A nicer lane delays requests less. But when other processes starve it while it holds the GIL, the
loop stalls too. This sets a private constant, which users have no reason to do.
"""

import contextlib
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from harness import CORES, block_taking, digest, loop_lag, percentile, run, sized
from priorities import ITEMS_PER_JOB, latencies, under_load

import aiocpu
from aiocpu._system import _linux

INCREMENTS = [0, 5, 10, 13, 15, 19]


@contextlib.contextmanager
def hogs(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)
        yield


def bulk_item(block: bytes) -> int:
    """About 20 ms, a few percent of it holding the GIL, as the glue around native calls does."""
    return sum(sum(digest(block) * 100) for _ in range(20))


async def main() -> None:
    block = block_taking(0.001)
    times, lags = defaultdict(list), defaultdict(list)
    for _ in range(sized(6, 1)):
        for nice in INCREMENTS:
            _linux.NICE_INCREMENT = nice
            async with aiocpu.Runtime() as runtime:
                job = partial(
                    runtime.parallel_map, bulk_item, [block] * sized(ITEMS_PER_JOB, 1), mode="low"
                )
                request = partial(runtime.run, digest, block, mode="high")
                async with under_load(job):
                    for foreign in (0, CORES):
                        with hogs(foreign):
                            async with loop_lag() as lag:
                                seconds = sized(1500, 20) / 1000
                                times[nice, foreign] += await latencies(
                                    request, digest(block), seconds
                                )
                        lags[nice, foreign] += lag
    for nice in INCREMENTS:
        alone, crowded = (percentile(times[nice, hogging], 0.95) * 1e3 for hogging in (0, CORES))
        lag = lags[nice, CORES]
        print(
            f"nice +{nice}: request p95 {alone:.1f} ms; with a hog on every core {crowded:.1f} ms, "
            f"and loop lag p99 {percentile(lag, 0.99) * 1e3:.0f} ms, worst {max(lag) * 1e3:.0f} ms"
        )


if __name__ == "__main__":
    run(main())
