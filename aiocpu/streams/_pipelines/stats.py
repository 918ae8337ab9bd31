"""Where a stage's time goes."""

from time import perf_counter


class Counters:
    def __init__(self) -> None:
        self.items = self.errors = 0
        self.busy_seconds = 0.0
        self._idle = {"blocked": 0.0, "starved": 0.0}
        self._idle_now: tuple[str, float] | None = None

    def note_idle(self, reason: str | None) -> None:
        """Begin a spell of being "blocked" or "starved", or with None, end it."""
        if self._idle_now is not None:
            earlier, since = self._idle_now
            self._idle[earlier] += perf_counter() - since
        self._idle_now = None if reason is None else (reason, perf_counter())

    def idle_seconds(self, reason: str) -> float:
        spell = self._idle_now
        ongoing = perf_counter() - spell[1] if spell is not None and spell[0] == reason else 0.0
        return self._idle[reason] + ongoing
