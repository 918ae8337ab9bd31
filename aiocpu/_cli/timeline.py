"""Draw when each CPU was busy, one character per slice of time."""

from collections.abc import Iterable

from .._pool.trace import Bar

BLOCKS = " ▁▂▃▄▅▆▇█"
PLAIN = " .:-=+*%#"


def draw(bars: Iterable[Bar], start: float, end: float, width: int, shades: str) -> str:
    busy = [0.0] * width
    scale = width / (end - start)
    for bar in bars:
        left, right = max(0.0, (bar.began - start) * scale), (bar.ended - start) * scale
        for cell in range(int(left), min(int(right) + 1, width)):
            busy[cell] += min(right, cell + 1) - max(left, cell)
    return "".join(shades[round(min(share, 1) * (len(shades) - 1))] for share in busy)
