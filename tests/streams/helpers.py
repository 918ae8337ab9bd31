import asyncio
import itertools
import threading


async def collect(block):
    async with block as results:
        return [item async for item in results]


async def same_async(item):
    await asyncio.sleep(0)
    return item


class Counting:
    """An endless generator function that notes what is done to it, and where."""

    def __init__(self):
        self.made = 0
        self.threads = set()
        self.closed_on = None

    def __call__(self, *_):
        try:
            for self.made in itertools.count(1):
                self.threads.add(threading.current_thread())
                yield self.made - 1
        finally:
            self.closed_on = threading.current_thread()
