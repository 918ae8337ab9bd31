"""The trade-off behind the low lane's OS priority.

A nicer lane delays requests less. But when other processes starve it while it holds the GIL, the
loop stalls too. This sets private constants, which users have no reason to do.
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
from aiocpu._system import priority

LONG = priority.SLICE_NANOSECONDS
SETTINGS = [(0, 0), (5, 0), (10, 0), (19, 0), (0, LONG), (5, LONG), (10, LONG), (19, LONG)]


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
    for _ in range(sized(4, 1)):
        for setting in SETTINGS:
            priority.NICE_INCREMENT, priority.SLICE_NANOSECONDS = setting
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
                                times[setting, foreign] += await latencies(
                                    request, digest(block), seconds
                                )
                        lags[setting, foreign] += lag
    for setting in SETTINGS:
        print(
            f"nice +{setting[0]}, {'long' if setting[1] else 'default'} slice: "
            f"request p95 {percentile(times[setting, 0], 0.95) * 1e3:.1f} ms; with other processes "
            f"hogging every core, p95 {percentile(times[setting, CORES], 0.95) * 1e3:.1f} ms, loop lag "
            f"p99 {percentile(lags[setting, CORES], 0.99) * 1e3:.0f} ms, "
            f"worst {max(lags[setting, CORES]) * 1e3:.0f} ms"
        )


if __name__ == "__main__":
    run(main())
