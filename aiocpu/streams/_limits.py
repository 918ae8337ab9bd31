"""When a batch is full."""

from collections.abc import Callable
from typing import Any

from .._checks import brief, non_negative, require_sync, whole_number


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

    def admits(self, batch: list[Any], item: Any) -> bool:
        """An empty batch admits anything, so that an item over the limit still runs, alone."""
        return not batch or self.cost is None or self.cost([*batch, item]) <= self.max_cost

    def is_full(self, batch: list[Any]) -> bool:
        if len(batch) >= self.size:
            return True
        return bool(batch) and self.cost is not None and self.cost(batch[:]) >= self.max_cost
