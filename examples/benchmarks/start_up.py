"""A whole program that makes one call: nearly all that aiocpu adds to it is imports."""

import asyncio
import os
import sys
import tempfile
from functools import partial

from harness import race, report, run

PROGRAM = "import asyncio, {0}; print(asyncio.run({0}.to_thread(int)))"


async def output_of(module: str, cache: str) -> bytes:
    # The round that warms up fills the cache of bytecode, as installing the package would have.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PROGRAM.format(module), stdout=asyncio.subprocess.PIPE, env=env
    )
    output, _ = await process.communicate()
    return output.strip()


async def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        modules = {"aiocpu": "aiocpu", "asyncio.to_thread": "asyncio", "control": "asyncio"}
        contenders = {name: partial(output_of, module, cache) for name, module in modules.items()}
        seconds = await race(contenders, b"0", rounds=45)
    control = seconds.pop("control")
    report("a program that makes one call", seconds)
    print(f"    control, asyncio against itself: {seconds['asyncio.to_thread'] / control:.2f}x")


if __name__ == "__main__":
    run(main(), "asyncio")
