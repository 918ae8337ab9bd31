"""What a job asks of its companions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._checks import brief, flag, optional_seconds


class Isolation(NamedTuple):
    """When its companions are to be killed, and whether changes to copies are an error."""

    timeout: float | None = None
    kills_on_cancel: bool = False
    expects_copies: bool = False  # as code does that was written for a process pool


def check_isolation(options: Mapping[str, Any]) -> Isolation | None:
    """None means that the job runs on threads."""
    timeout, kills = options.get("timeout"), flag("kill_on_cancel", options.get("kill_on_cancel"))
    if not flag("isolate", options.get("isolate")):
        if timeout is not None:
            raise ValueError(
                f"timeout={brief(timeout)} needs isolate=True, since only a process can be killed. "
                "Add that, or use asyncio.timeout. If it is your function's own argument, bind it "
                "with functools.partial."
            )
        if kills:
            raise ValueError(
                "kill_on_cancel=True needs isolate=True, since only a process can be killed. "
                "Add that, or end the call early with Worker.on_cancel."
            )
        return None
    import numbers  # Only isolated jobs need it.

    if isinstance(timeout, numbers.Real) and not isinstance(timeout, bool) and timeout <= 0:
        raise ValueError(
            f"timeout={brief(timeout)} would kill every item. Pass more seconds, or None for no "
            "limit."
        )
    seconds = optional_seconds("timeout", timeout)
    return Isolation(None if seconds == math.inf else seconds, kills)
