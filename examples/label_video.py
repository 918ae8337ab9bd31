"""Caption each frame of a video with what a classifier sees in it. Run `make video`.

With --live the file plays at its own frame rate, as a camera would. The model then takes the newest
frame whenever it is free, so its results stay fresh however slow it is.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import av
from video_stages import (
    DEFAULT_MODEL,
    Classifier,
    Encoder,
    Frame,
    Smoother,
    caption,
    decode,
    make_clip,
)

import aiocpu


def labelled(
    runtime: aiocpu.Runtime, frames: Iterable[Frame], model: Classifier, out: Encoder, *, live: bool
) -> aiocpu.Pipeline[Frame]:
    # A frame on each core gets through a file soonest. One frame on all of them is freshest.
    at_once = 1 if live else runtime.plan.threads
    return (
        runtime.pipeline(frames)
        .map(model.classify, concurrency=at_once, latest=live, native_threads=None if live else 1)
        .map(Smoother(model.labels).smooth)  # One call at a time, in order, so it can keep state.
        .map(caption)
        .map(out.encode)
    )


def label(source: Path, target: Path, model: Classifier, *, live: bool) -> None:
    ages, shown, began = [], None, time.perf_counter()
    with aiocpu.Runtime() as runtime, Encoder(target) as out:
        pipeline = labelled(runtime, decode(source, live=live), model, out, live=live)
        with runtime.blocking.iterate(pipeline) as frames:
            for frame in frames:
                ages.append(time.perf_counter() - frame.taken_at)
                if (thing := frame.label.rpartition(" ")[0]) != shown:
                    print(f"{frame.seconds:7.2f} s  {(shown := thing)}", flush=True)
    stats = pipeline.stats()
    print(f"Wrote {len(ages)} frames to {target} in {time.perf_counter() - began:.1f} s.")
    print(f"The slowest stage was {stats.bottleneck}.")
    if live and ages:
        dropped = sum(stage.dropped for stage in stats.stages)
        print(f"Dropped {dropped}. The median result was {statistics.median(ages):.3f} s old.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Caption a video with a classifier's labels.")
    parser.add_argument("video", nargs="?", type=Path, help="without one, a made-up clip")
    parser.add_argument("--out", type=Path, default=Path("build/labelled.mp4"))
    parser.add_argument("--live", action="store_true", help="play it at its own frame rate")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="an ImageNet classifier's name")
    args = parser.parse_args()
    if args.video and not args.video.exists():
        parser.error(f"there is no file {args.video}.")
    if args.video and args.out.exists() and args.out.samefile(args.video):
        parser.error("--out names the video itself. Give it another name.")
    if args.out.suffix.lower() not in (".mp4", ".mkv", ".mov"):
        parser.error("the result is H.264, so --out must end in .mp4, .mkv or .mov.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        if args.video is None:
            make_clip(clip := Path(folder, "clip.mp4"), 150)
        try:
            label(args.video or clip, args.out, Classifier(args.model), live=args.live)
        except (av.FFmpegError, ValueError) as error:
            sys.exit(f"Could not label the video: {error}")


if __name__ == "__main__":
    main()
