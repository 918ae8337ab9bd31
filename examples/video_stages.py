"""The steps of labelling a video. None knows of aiocpu, so a plain loop can call them too."""

import dataclasses
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

DEFAULT_MODEL = "microsoft/resnet-50"
SIDE = 224  # of the square that the model sees
MEAN, SPREAD = (
    torch.tensor([0.485, 0.456, 0.406]),
    torch.tensor([0.229, 0.224, 0.225]),
)  # ImageNet's
HALF_LIFE_SECONDS = 0.25  # of a frame's say in later labels
TICK = Fraction(1, 90_000)


@dataclasses.dataclass
class Frame:
    picture: av.VideoFrame
    seconds: float  # from the video's start
    taken_at: float  # by `time.perf_counter`
    chances: torch.Tensor | None = None
    label: str = ""


def decode(path: Path, *, live: bool = False) -> Iterator[Frame]:
    """If ``live``, each frame comes when it is due, as from a camera."""
    with av.open(str(path)) as video:
        if not video.streams.video:
            raise ValueError(f"{path} has no video in it. Name a video file.")
        stream, began, first = video.streams.video[0], time.perf_counter(), None
        for number, picture in enumerate(video.decode(stream)):
            # A bare stream of H.264 has no times, and a broadcast's do not start at zero.
            seconds = number / (stream.guessed_rate or 25) if picture.time is None else picture.time
            first = seconds if first is None else first
            if picture.rotation:  # Phones record sideways, and note the turn.
                upright = np.rot90(picture.to_ndarray(format="rgb24"), round(picture.rotation / 90))
                picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(upright), "rgb24")
            due = began + seconds - first if live else time.perf_counter()
            if (early := due - time.perf_counter()) > 0:
                time.sleep(early)
            yield Frame(picture, float(seconds - first), due)


class Classifier:
    def __init__(self, name: str = DEFAULT_MODEL) -> None:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        self._model = model.to(memory_format=torch.channels_last)
        self.labels = [model.config.id2label[i] for i in range(model.config.num_labels)]

    @torch.inference_mode()
    def classify(self, frame: Frame) -> Frame:
        small = frame.picture.reformat(SIDE, SIDE, "rgb24", interpolation="AREA", threads=1)
        pixels = (torch.from_numpy(small.to_ndarray()) / 255 - MEAN) / SPREAD
        frame.chances = self._model(pixels[None].permute(0, 3, 1, 2)).logits[0].softmax(0)
        return frame


class Smoother:
    """Labels each frame by the recent ones too, so that the caption does not flicker."""

    def __init__(self, labels: list[str]) -> None:
        self._labels, self._seconds = labels, 0.0
        self._chances: np.ndarray | None = None

    def smooth(self, frame: Frame) -> Frame:
        new = frame.chances.numpy()
        kept = 0.5 ** (max(0.0, frame.seconds - self._seconds) / HALF_LIFE_SECONDS)
        self._chances = new if self._chances is None else kept * self._chances + (1 - kept) * new
        self._seconds, best = frame.seconds, self._chances.argmax()
        frame.label = f"{self._labels[best].partition(',')[0]} {self._chances[best]:.0%}"
        return frame


def caption(frame: Frame) -> Frame:
    """It writes on the brightness plane, which spares converting the picture to RGB and back."""
    width, height = frame.picture.width // 2 * 2, frame.picture.height // 2 * 2  # for H.264
    # A copy, since the decoder makes later frames from this one.
    planes = frame.picture.reformat(width, height, "yuv420p", threads=1).to_ndarray().copy()
    strip = Image.new("L", (width, max(1, height // 12)), 16)
    ImageDraw.Draw(strip).text((4, 0), frame.label, 235, font_size=max(1, strip.height * 0.8))
    planes[: strip.height] = strip
    frame.picture = av.VideoFrame.from_ndarray(planes, "yuv420p")
    return frame


class Encoder:
    """Each frame keeps its time, so a video with dropped frames plays at the right speed."""

    def __init__(self, path: Path) -> None:
        self._video = av.open(str(path), "w")
        self._stream, self._ticks = None, -1

    def encode(self, frame: Frame) -> Frame:
        if self._stream is None:
            self._stream = self._video.add_stream("libx264", options={"preset": "veryfast"})
            self._stream.width, self._stream.height = frame.picture.width, frame.picture.height
            self._stream.time_base = self._stream.codec_context.time_base = TICK
            self._stream.codec_context.thread_count = 1  # The other stages have the other cores.
        self._ticks = max(self._ticks + 1, round(frame.seconds / TICK))
        frame.picture.pts, frame.picture.time_base = self._ticks, TICK
        self._video.mux(self._stream.encode(frame.picture))
        return frame

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._video:
            if self._stream is not None:
                self._video.mux(self._stream.encode(None))


def make_clip(path: Path, frames: int, size: tuple[int, int] = (640, 360), rate: int = 50) -> None:
    """A ball that crosses a striped field, and halfway a chequered one."""
    (width, height), (y, x) = size, np.indices(size[::-1])
    with Encoder(path) as encoder:
        for number in range(frames):
            squares = (x + 2 * number) // 40 + (y // 40 if number >= frames // 2 else 0)
            pixels = np.where((squares % 2 == 0)[..., None], (40, 130, 60), (230, 230, 220))
            pixels[np.hypot(x - width * number / frames, y - height / 2) < height / 4] = 240, 130, 0
            picture = av.VideoFrame.from_ndarray(pixels.astype(np.uint8), "rgb24")
            encoder.encode(Frame(picture, number / rate, 0))
