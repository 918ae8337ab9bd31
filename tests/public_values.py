"""One of each public value that can be pickled.

second_release.pickle is what this wrote as a script, with commit 6647287's aiocpu on the path.
"""

import asyncio
import pickle
import sys
from pathlib import Path

import aiocpu


def constants():
    """Those that are equal whenever they are made."""
    machine = aiocpu.Topology.synthetic(big=[0], little=[1]).override(l2=1 << 20)
    named = [getattr(aiocpu, name) for name in aiocpu.__all__ if name != "asgi"]
    return {
        **{each.__name__: each for each in (*named, aiocpu.asgi.PowerMiddleware)},
        "methods": [aiocpu.Topology.read, aiocpu.Topology.to_dict, aiocpu.Worker.emit],
        "a topology": machine,
        "its cpus": machine.cpus,
        "a cpu": machine.cpus[1],
        "a device": aiocpu.Device("0000:3b:00.0", "gpu", "nvidia", 0, (0, 1)),
        "a plan": aiocpu.plan(machine, "low"),
        "a mode": aiocpu.PowerMode.HIGH,
        "a window": aiocpu.Window(2, range(1, 9, 2)),
    }


async def public_values():
    chunks = []
    async with aiocpu.Runtime(threads=1) as runtime, runtime.batcher(sorted) as batcher:
        with runtime.observe(chunks.append):
            await batcher(1)
            pipeline = runtime.pipeline([1, 2]).map(abs)
            async with pipeline as results:
                assert [each async for each in results] == [1, 2]
        async with runtime.actor(list):
            stats = runtime.stats()
    kinds = [each for each in constants().values() if isinstance(each, type)]
    return {
        "constants": constants(),
        "errors": [kind("why") for kind in kinds if issubclass(kind, Exception)],
        "stats": stats,
        "chunk stats": chunks[0],
        "pipeline stats": pipeline.stats(),
        "step": aiocpu.Step(print, 7, "argument", chunk_size=2),
        "per_worker": aiocpu.per_worker(list),
        "decorator": aiocpu.offload(mode="high"),
        "middleware": aiocpu.asgi.PowerMiddleware(print, retry_after=3),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(asyncio.run(public_values())))
