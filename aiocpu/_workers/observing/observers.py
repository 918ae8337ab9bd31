"""Who hears of each chunk: traces, the diagnoses, and users' callbacks."""

from typing import NamedTuple

from ..._sched import Slot


class EndedChunk(NamedTuple):
    worker: str
    cpu: int
    cpus: tuple[int, ...]
    slot: Slot
    began: float
    ended: float
    items: int


class Observer:
    """Workers call it, several at once. It must not raise, or keep a slot."""

    def on_end(self, chunk: EndedChunk) -> None:
        pass
