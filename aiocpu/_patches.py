"""Replace attributes of other people's classes and modules for as long as that is needed."""

from typing import Any

_MISSING = object()


class Patches:
    """Its user keeps threads from calling it at once."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, Any, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._made)

    def replace(self, owner: object, name: str, replacement: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name, _MISSING), replacement))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        """If somebody has wrapped a replacement since, it stays, or theirs would go with it.

        So each must do no harm once it is no longer needed.
        """
        while self._made:
            owner, name, former, replacement = self._made.pop()
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if former is _MISSING else setattr(owner, name, former)
