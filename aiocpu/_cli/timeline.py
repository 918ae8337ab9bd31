"""Draw when each CPU was busy, one character per slice of time."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

BLOCKS = " ▁▂▃▄▅▆▇█"
PLAIN = " .:-=+*%#"


class Bar(NamedTuple):
    cpu: int
    began: float
    ended: float
    items: int


def read_bars(trace: Path) -> list[Bar]:
    """The chunks in a file that `Runtime.trace` wrote."""
    events = json.loads(trace.read_text("utf-8"))["traceEvents"]
    return [
        Bar(event["args"]["cpu"], event["ts"], event["ts"] + event["dur"], event["args"]["items"])
        for event in events
        if event["ph"] == "X"
    ]


def draw(bars: Iterable[Bar], start: float, end: float, width: int, shades: str) -> str:
    busy = [0.0] * width
    scale = width / (end - start)
    for bar in bars:
        left, right = max(0.0, (bar.began - start) * scale), (bar.ended - start) * scale
        for cell in range(int(left), min(int(right) + 1, width)):
            busy[cell] += min(right, cell + 1) - max(left, cell)
    return "".join(shades[round(min(share, 1) * (len(shades) - 1))] for share in busy)
