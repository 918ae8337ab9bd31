"""When a batch is full.

``cost`` sees a whole batch at each call. So a small batch is tried after every item, and a large
one at growing intervals, on the assumption that an item never lowers its cost.
"""

from collections.abc import Callable
from typing import Any

from .._checks import brief, non_negative, require_sync, whole_number

SMALL_BATCH = 64


class BatchLimits:
    def __init__(
        self,
        size_name: str,
        size: int,
        max_wait: float | None,
        max_cost: float | None,
        cost: Callable[[list[Any]], float] | None,
    ) -> None:
        if (max_cost is None) != (cost is None):
            raise ValueError(
                f"max_cost={brief(max_cost)} and cost={brief(cost)} only work together. "
                "Pass both a limit and a function of the batch, or neither."
            )
        if cost is not None:
            require_sync(cost, "cost")
        self.size = whole_number(size_name, size)
        self.max_wait = None if max_wait is None else non_negative("max_wait", max_wait)
        self.max_cost = 0.0 if max_cost is None else non_negative("max_cost", max_cost)
        self.cost = cost

    def fitting(self, items: list[Any], known: int = 0) -> tuple[int, BaseException | None]:
        """How many of the leading items fit, if ``known`` do; and what the next made `cost` raise.

        The first always does, so that an item over the limit still runs, alone.
        """
        if self.cost is None:
            return len(items), None
        fit, unfit, error = max(known, 1), len(items) + 1, None
        while fit + 1 < unfit:
            if fit < SMALL_BATCH:
                count = fit + 1
            else:
                count = min(2 * fit, len(items)) if unfit > len(items) else (fit + unfit) // 2
            try:
                if self.cost(items[:count]) <= self.max_cost:
                    fit = count
                else:
                    unfit, error = count, None
            except Exception as raised:
                unfit, error = count, raised
        return min(fit, len(items)), error

    def is_at_max_cost(self, batch: list[Any]) -> bool:
        return bool(batch) and self.cost is not None and bool(self.cost(batch[:]) >= self.max_cost)


def next_look(checked: int) -> int:
    """The size at which a growing batch is tried again, unless `look_delay` passes first."""
    return checked + (1 if checked < SMALL_BATCH else checked // 8)


def look_delay(size: int) -> float:
    """How many seconds a batch may go untried. It grows as the time that ``cost`` takes does."""
    return 0.001 + 2e-6 * size
