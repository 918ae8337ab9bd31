"""Compress and hash a folder's files in parallel, and check the answers against a serial run."""

import asyncio
import hashlib
import os
import statistics
import sysconfig
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from .._checks import as_text
from ..runtime import Runtime
from . import timeline
from .timeline import Bar

_BLOCK = 1 << 20
_TICK = 0.002

Answer = tuple[int, str]


def compress_and_hash(path: Path) -> Answer:
    """Return the file's compressed size and its SHA-256. Both libraries release the GIL."""
    compressor, digest, size = zlib.compressobj(), hashlib.sha256(), 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            size += len(compressor.compress(block))
            digest.update(block)
    return size + len(compressor.flush()), digest.hexdigest()


def run_demo(folder: str | None) -> int:
    console = Console(highlight=False, markup=False, emoji=False)
    root = Path(folder or sysconfig.get_path("stdlib"))
    skipped = () if folder else ("site-packages", "dist-packages", "__pycache__")
    sizes, unreadable = _read_once(root, skipped)
    if unreadable:
        _say(console, f"Leaving out {len(unreadable)} that cannot be read, such as {unreadable[0]}")
    # Largest first, so that no core is left with a big file at the end.
    files = sorted(sizes, key=lambda path: -sizes[path])
    total = sum(sizes.values())
    _say(console, f"Compressing and hashing {len(files):,} files ({total / 1e6:.1f} MB) in {root}")

    with (
        asyncio.Runner(loop_factory=_loop_factory()) as runner,
        tempfile.TemporaryDirectory() as scratch,
    ):
        serial, serial_seconds = _run_serially(console, files)
        trace = Path(scratch, "trace.json")
        parallel, seconds, lags = runner.run(_run_in_parallel(console, files, trace))
        bars = timeline.read_bars(trace)

    if wrong := [path for path, a, b in zip(files, serial, parallel, strict=True) if a != b]:
        _say(console, f"{len(wrong)} answers differ, such as {wrong[0]}. Did the files change?")
        return 1
    console.print(_per_core(console, bars))
    compressed = sum(size for size, _ in parallel)
    console.print(
        f"All {len(files):,} answers match the serial run ({compressed / 1e6:.1f} MB out)."
    )
    console.print(
        f"Serial {serial_seconds:.2f} s, parallel_map {seconds:.2f} s: "
        f"speed-up {serial_seconds / seconds:.2f}x"
    )
    if lags:
        median, worst = statistics.median(lags) * 1e3, max(lags) * 1e3
        console.print(f"Loop lag meanwhile: {median:.1f} ms median, {worst:.1f} ms at worst")
    else:
        console.print("Loop lag: the map ended too soon to measure it")
    return 0


def _say(console: Console, line: str) -> None:
    """For a line with a file's name, which must not be broken up or obeyed."""
    console.print(as_text(line), soft_wrap=True)


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    try:
        import uvloop
    except ImportError:
        return None
    return uvloop.new_event_loop


def _read_once(root: Path, skipped: tuple[str, ...]) -> tuple[dict[Path, int], list[str]]:
    """Find the files and their sizes. Reading them now spares the first timed run the disk."""
    if not root.is_dir():
        raise ValueError(f"{str(root)!r} is not a folder. Name one, or none for the default.")
    sizes: dict[Path, int] = {}
    unreadable: list[str] = []
    for parent, folders, names in os.walk(root, onerror=lambda e: unreadable.append(e.filename)):
        folders[:] = [name for name in folders if name not in skipped]
        for path in (Path(parent, name) for name in names):
            try:
                if path.is_file():
                    with open(path, "rb", buffering=0) as file:
                        sizes[path] = sum(map(len, iter(lambda: file.read(_BLOCK), b"")))
            except OSError:
                unreadable.append(str(path))
    if not sizes:
        raise ValueError(f"{str(root)!r} holds no file that can be read. Name another folder.")
    return sizes, unreadable


def _run_serially(console: Console, files: list[Path]) -> tuple[list[Answer], float]:
    with Progress(console=console, refresh_per_second=4) as progress:
        task, answers = progress.add_task("serial      ", total=len(files)), []
        start = perf_counter()
        for path in files:
            answers.append(compress_and_hash(path))
            progress.advance(task)
        return answers, perf_counter() - start


async def _run_in_parallel(
    console: Console, files: list[Path], trace: Path
) -> tuple[list[Answer], float, list[float]]:
    lags: list[float] = []

    async def measure_lag() -> None:
        while True:
            before = perf_counter()
            await asyncio.sleep(_TICK)
            lags.append(max(0.0, perf_counter() - before - _TICK))

    async with Runtime() as runtime:
        with Progress(console=console, refresh_per_second=4) as progress, runtime.trace(trace):
            task = progress.add_task("parallel_map", total=len(files))
            ticker = asyncio.create_task(measure_lag())
            start = perf_counter()
            try:
                answers = await runtime.parallel_map(
                    compress_and_hash, files, progress=lambda done: progress.advance(task, done)
                )
            finally:
                ticker.cancel()
            end = perf_counter()
    return answers, end - start, lags


def _per_core(console: Console, bars: list[Bar]) -> Table:
    start, end = min(bar.began for bar in bars), max(bar.ended for bar in bars)
    table = Table("CPU", "Files", "Share", "Timeline", box=None)
    shades = timeline.PLAIN if console.options.ascii_only else timeline.BLOCKS
    width = max(10, min(console.width - 26, 72))
    all_busy = sum(bar.ended - bar.began for bar in bars)
    for cpu in sorted({bar.cpu for bar in bars}):
        own = [bar for bar in bars if bar.cpu == cpu]
        share = sum(bar.ended - bar.began for bar in own) / all_busy
        files = sum(bar.items for bar in own)
        table.add_row(
            str(cpu), f"{files:,}", f"{share:.0%}", timeline.draw(own, start, end, width, shades)
        )
    return table
