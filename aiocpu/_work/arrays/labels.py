"""pandas and xarray match their operands by label, and slices are matched by position."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._errors import AiocpuWarning
from .kinds import LABELLED, home_of

_CALLER = 4  # frames up from `check_labels`: the one that awaits `map_array`


class Axis(NamedTuple):
    length: int
    name: object  # None if it has none, as for the next
    index: Any


def check_labels(inputs: Sequence[Any], axis: int | None) -> None:
    """``axis`` is the one that is sliced in each, or None if they broadcast."""
    labelled = {i: x for i, x in enumerate(inputs, 1) if home_of(type(x)) in LABELLED}
    axes = {number: _axes_of(given) for number, given in labelled.items()}
    for (first, ours), (second, theirs) in itertools.combinations(axes.items(), 2):
        if axis is None or len(ours) == len(theirs):
            pairs = list(zip(ours[::-1], theirs[::-1], strict=False))
        else:
            pairs = [(ours[axis], theirs[axis])] if ours and theirs else []
        if any(_disagree(a, b, must_match=axis is None) for a, b in pairs):
            raise ValueError(
                f"inputs {first} and {second} have different labels, and map_array would pair "
                "their values by position. Align them first (a.align(b), or xarray.align and "
                "transpose), or pass .to_numpy() of each if position is what you mean."
            )
    tensors = [given for given in inputs if home_of(type(given)) == "torch"]
    if converted := [*labelled.values(), *tensors]:
        kinds = " and ".join(sorted({type(given).__name__ for given in converted}))
        warnings.warn(
            f"map_array turns a {kinds} into a NumPy array, which has no labels, and whose methods "
            "differ (std, say). Pass np.asarray() of it if that is intended.",
            AiocpuWarning,
            stacklevel=_CALLER,
        )


def _axes_of(given: Any) -> list[Axis]:
    home = home_of(type(given))
    if home == "xarray":
        indexes = getattr(given, "indexes", {})
        return [Axis(length, name, indexes.get(name)) for name, length in given.sizes.items()]
    indexes = getattr(given, "axes", ()) if home == "pandas" else ()
    return [Axis(len(index), None, index) for index in indexes]


def _disagree(a: Axis, b: Axis, *, must_match: bool) -> bool:
    if a.length != b.length and not must_match:  # Then fn cannot be pairing them.
        return False
    if a.name is not None and b.name is not None and a.name != b.name:
        return True
    return a.index is not None and b.index is not None and not a.index.equals(b.index)
