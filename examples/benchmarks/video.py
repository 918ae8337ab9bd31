"""The video example against threads and queues by hand, SPDL and a plain loop, on the same steps.

Each contender has a process of its own, since they set PyTorch's threads differently.
"""

import asyncio
import contextlib
import functools
import multiprocessing
import queue
import statistics
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from harness import CORES, race, report, run, sized
from spdl.pipeline import PipelineBuilder

import aiocpu

sys.path.append(str(Path(__file__).parents[1]))

from label_video import labelled
from video_stages import Classifier, Encoder, Frame, Smoother, caption, decode, make_clip

FRAMES, LIVE_FRAMES, SIZE, RATE = sized(60, 4), sized(250, 10), (1280, 720), 50

load = functools.cache(Classifier)
start = functools.cache(lambda: aiocpu.Runtime().__enter__())


def ours(frames: Iterable[Frame], out: Encoder, live: bool = False) -> Iterator[Frame]:
    with start().blocking.iterate(labelled(start(), frames, load(), out, live=live)) as results:
        yield from results


def on_a_thread(items: Iterable[Any]) -> Iterator[Any]:
    def fill() -> None:
        for item in items:
            ready.put(item)
        ready.put(None)

    ready: queue.Queue[Any] = queue.Queue(4)
    threading.Thread(target=fill).start()
    return iter(ready.get, None)


def by_hand(models: int, frames: Iterable[Frame], out: Encoder) -> Iterator[Frame]:
    """A thread for each step, and ``models`` for the model, which share the cores out."""
    torch.set_num_threads(CORES // models)
    with ThreadPoolExecutor(models) as pool:
        futures = on_a_thread(pool.submit(load().classify, frame) for frame in frames)
        smoothed = map(Smoother(load().labels).smooth, (future.result() for future in futures))
        yield from map(out.encode, on_a_thread(map(caption, smoothed)))


def with_spdl(models: int, frames: Iterable[Frame], out: Encoder) -> Iterator[Frame]:
    torch.set_num_threads(CORES // models)
    builder = PipelineBuilder().add_source(frames)
    builder = builder.pipe(load().classify, concurrency=models, output_order="input")
    builder = builder.pipe(Smoother(load().labels).smooth).pipe(caption).pipe(out.encode)
    pipeline = builder.add_sink(4).build(num_threads=models + 2)
    with pipeline.auto_stop():
        yield from pipeline


def newest_frame_loop(frames: Iterable[Frame], out: Encoder) -> Iterator[Frame]:
    def film() -> None:
        for frame in frames:
            newest.put(frame)
        newest.put(None)

    newest: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=film).start()
    smoother = Smoother(load().labels)
    for frame in iter(newest.get, None):
        while not newest.empty():
            if (newer := newest.get()) is None:
                newest.put(None)
                break
            frame = newer
        yield out.encode(caption(smoother.smooth(load().classify(frame))))


ON_A_FILE: dict[str, Callable[..., Iterator[Frame]]] = {
    "aiocpu": ours,
    "threads and queues": partial(by_hand, CORES),
    "threads and queues, one wide model": partial(by_hand, 1),
    "SPDL": partial(with_spdl, CORES),
    "aiocpu again": ours,
}
LIVE = {"aiocpu": partial(ours, live=True), "a plain loop": newest_frame_loop}


def play(name: str, clip: Path, live: bool) -> list[tuple[str, float]]:
    """Each result's label, and its age."""
    load()
    with Encoder(clip.with_name("out.mp4")) as out:
        frames = (LIVE if live else ON_A_FILE)[name](decode(clip, live=live), out)
        return [(f.label.rpartition(" ")[0], perf_counter() - f.taken_at) for f in frames]


@contextlib.contextmanager
def players(names: Iterable[str], clip: Path, live: bool) -> Iterator[dict[str, Any]]:
    loop, spawn = asyncio.get_running_loop(), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        yield {n: partial(loop.run_in_executor, p, play, n, clip, live) for n, p in pools.items()}


async def on_a_file(clip: Path) -> None:
    def same(ours: list[Any], theirs: list[Any]) -> bool:
        return [label for label, _ in ours] == [label for label, _ in theirs]

    make_clip(clip, FRAMES, SIZE, RATE)
    with players(ON_A_FILE, clip, False) as contenders:
        seconds = await race(contenders, await contenders["SPDL"](), 7, same, 0.1)
    control = seconds.pop("aiocpu again") / seconds["aiocpu"]
    report("labelling a video", seconds, FRAMES)
    print(f"    aiocpu against itself: {control:.2f}x")


async def live(clip: Path) -> None:
    make_clip(clip, LIVE_FRAMES, SIZE, RATE)
    rounds = defaultdict(list)
    with players(LIVE, clip, True) as contenders:
        for _ in range(sized(4, 1) + 1):
            for name, contender in contenders.items():
                rounds[name].append([age * 1e3 for _, age in await contender()])
    for name, (_, *ages) in rounds.items():
        whole, first, last = (
            statistics.median(age for each in ages for age in part(each))
            for part in (list, lambda a: a[: len(a) // 4 + 1], lambda a: a[-len(a) // 4 :])
        )
        rate = statistics.median(map(len, ages)) * RATE / LIVE_FRAMES
        print(
            f"live, {name}: a result's age is {whole:.0f} ms ({first:.0f} in the first quarter, "
            f"{last:.0f} in the last), at {rate:.1f} frames/s"
        )


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        await on_a_file(Path(folder, "clip.mp4"))
        await live(Path(folder, "live.mp4"))


if __name__ == "__main__":
    run(main())
