"""Loops that build on asyncio's, as Qt's does, where there is no descriptor to wake them."""

import asyncio
import threading

import aiocpu

from ..support import PATIENCE


class OwnCallSoon(asyncio.SelectorEventLoop):
    """In qasync, `call_soon` starts a timer, which Qt allows on the loop's thread only."""

    def __init__(self):
        self.callers = set()
        super().__init__()

    def call_soon(self, *args, **options):
        self.callers.add(threading.get_ident())
        return super().call_soon(*args, **options)


def test_a_call_soon_that_is_not_asyncios_is_called_on_the_loops_thread_only(monkeypatch):
    async def main():
        async with asyncio.timeout(PATIENCE), aiocpu.Runtime(threads=1) as runtime:
            assert await runtime.run(abs, -1) == 1
        return asyncio.get_running_loop().callers

    monkeypatch.setattr("aiocpu._loop.outbox.open_bell", lambda: None)
    with asyncio.Runner(debug=False, loop_factory=OwnCallSoon) as runner:
        assert runner.run(main()) == {threading.get_ident()}
