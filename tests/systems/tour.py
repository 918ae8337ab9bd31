"""One use of each feature that needs something of the system. Scripts take it on odd hosts."""

import asyncio
import os
import threading

import aiocpu

PATIENCE = 60  # `support` imports pytest, which some of these hosts cannot.


async def visit(runtime):
    release = threading.Event()
    leftover = await runtime.run(_start_thread, lambda: release.wait(PATIENCE))
    for options in ({}, {"priority": "low"}, {"priority": "high"}, {"mode": "low"}):
        assert await runtime.run(abs, -1, **options) == 1
        assert await runtime.parallel_map(abs, range(-99, 0), **options) == [*range(99, 0, -1)]
        assert await runtime.run(os.getpid, isolate=True, **options) != os.getpid()
    async with runtime.stream(range, 3) as items:
        assert [item async for item in items] == [0, 1, 2]
    with runtime.confine():
        await runtime.refresh()
    await runtime.aclose()  # Closing looks at the threads that calls have left behind.
    release.set()
    leftover.join()


def _start_thread(target):
    (thread := threading.Thread(target=target)).start()
    return thread


def take():
    async def main():
        assert await aiocpu.to_thread(abs, -1) == 1
        async with aiocpu.Runtime() as runtime:
            await visit(runtime)

    asyncio.run(main())
