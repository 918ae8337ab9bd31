"""What a chunk has done to its copies, besides giving results, and what the parent makes of that.

On threads those changes would reach the caller's own objects. Here they cannot, so each is either
carried home, or harmless, or an error.
"""

from __future__ import annotations

from typing import NamedTuple

from ..pickles import draws
from ..pickles.pickling import Parcel


class Report(NamedTuple):
    """The companion's last answer to a request. Most would be empty, and are left out."""

    has_drawn_from_function: bool = False
    lent_states: dict[int, bytes] | None = None  # by position among the items' generators
    modules_generators: list[draws.ModuleGenerator] | None = None
    has_changed_function: bool = False
    has_changed_items: bool = False
    is_look_owed: bool = False  # It has put off looking at a large function.


class Aftermath:
    """Of one job. But for `is_look_owed`, its workers only ever set these flags."""

    def __init__(self, name: str, *, keeps_state: bool) -> None:
        self._name, self.keeps_state = name, keeps_state
        self.repeats = draws.Repeats()
        self.is_look_owed = False  # after the last request, so the function may have changed
        self.has_results = self.has_changed_function = self._has_changed_items = False

    @property
    def watches_items(self) -> bool:
        """A function that returns something may use its copies as it likes, as for a cache."""
        return not (self.has_results or self.has_changed_function or self._has_changed_items)

    @property
    def watches_function(self) -> bool:
        return self.watches_items or (self.keeps_state and not self.has_changed_function)

    def take(self, report: Report, items: Parcel, shared: set[int], companion: object) -> None:
        """Raise if draws repeat. ``shared`` are the positions of generators that items share."""
        self.has_changed_function |= report.has_changed_function
        self.is_look_owed = report.is_look_owed
        self._has_changed_items |= report.has_changed_items
        if report.has_drawn_from_function:
            raise draws.repeats_error(self._name, "it has captured")
        for each in report.modules_generators or ():
            if draws.is_repeated(each, companion):
                which = f"its module seeds, {each.module}.{each.name}"
                raise draws.repeats_error(self._name, which)
        if (states := report.lent_states) and not (
            shared.isdisjoint(states) and draws.give_back(items.generators, states)
        ):
            raise draws.repeats_error(self._name, "other items or calls use too")

    def final_error(self) -> Exception | None:
        """Once every item has run: the error of a job whose only outcome would be lost."""
        if self.has_results or not (self.has_changed_function or self._has_changed_items):
            return None
        what = "something that it captured" if self.has_changed_function else "its argument"
        return ValueError(
            f"{self._name} changed {what} and returned only None. With isolate=True it had a copy, "
            "so the change is lost. Return the new values, or write them to an array from "
            "aiocpu.share(). If the change does not matter, return anything but None."
        )
