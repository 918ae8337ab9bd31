"""Respect anyio's cancel scopes, importing nothing: this must work with no free descriptor.

No scope can exist before anyio has loaded its asyncio back end.
"""

import asyncio
import contextlib
import math
from sys import modules
from typing import cast

BACKEND = "anyio._backends._asyncio"


def in_cancelled_scope() -> bool:
    backend = getattr(modules.get(BACKEND), "backend_class", None)  # None while it is loading
    return backend is not None and backend.current_effective_deadline() == -math.inf


async def raise_if_cancelled() -> None:
    """A scope cancels a task only while it waits, so work would start before that wait."""
    while in_cancelled_scope():
        await asyncio.sleep(0)


def shielded() -> contextlib.AbstractContextManager[object]:
    """A scope cancels again on every turn of the loop, so retrying under one would spin."""
    if not in_cancelled_scope():
        return contextlib.nullcontext()
    scope = modules[BACKEND].backend_class.create_cancel_scope(shield=True)
    return cast("contextlib.AbstractContextManager[object]", scope)
