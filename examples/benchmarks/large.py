"""What a call costs on a made-up machine of 128 cores, against one of 8.

The workers are real threads and share this machine's cores, so this times the bookkeeping alone.
"""

import contextlib
import dataclasses
from functools import partial

from core import callers
from harness import Contender, race, run, sized

import aiocpu


def server(cores: int, *, is_flat: bool) -> aiocpu.Topology:
    """Unless it is flat, it has two nodes, and a cache for every four cores."""
    flat = aiocpu.Topology.synthetic(big=range(cores))
    cpus = {i: dataclasses.replace(cpu, numa_node=2 * i // cores) for i, cpu in flat.cpus.items()}
    caches = tuple(tuple(range(first, first + 4)) for first in range(0, cores, 4))
    return flat if is_flat else dataclasses.replace(flat, cpus=cpus, cache_groups=caches)


async def compare(shape: str, native_threads: int | str) -> None:
    async with contextlib.AsyncExitStack() as stack:
        offloads = {}
        for name, cores in (("128", 128), ("8", 8), ("control", 8)):
            topology = server(cores, is_flat=shape == "flat")
            runtime = aiocpu.Runtime(topology=topology, pin="none", native_threads=native_threads)
            offloads[name] = (await stack.enter_async_context(runtime)).run
        for count, each in ((1, sized(500, 5)), (8, sized(100, 2)), (64, sized(12, 1))):
            contenders: dict[str, Contender] = {
                name: partial(callers, offload, count, each) for name, offload in offloads.items()
            }
            seconds = await race(contenders, count * each, 9)
            large, small, control = (seconds[name] / count / each * 1e6 for name in offloads)
            print(
                f"{shape}, native_threads={native_threads}, {count} at once: {large / small:.2f} "
                f"times the cost ({large:.3g} against {small:.3g} µs; "
                f"control {control / small:.2f})"
            )


async def main() -> None:
    for shape in ("flat", "two nodes"):
        for native_threads in (1, "auto", 4):
            await compare(shape, native_threads)


if __name__ == "__main__":
    run(main())
