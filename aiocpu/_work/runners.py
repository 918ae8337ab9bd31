"""Choose between running here and running in a companion."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._workers.runners import CALL_HERE, CallRunner, ItemRunner


def call_runner(*, isolate: bool) -> CallRunner:
    return _isolated().IsolatedCallRunner() if isolate else CALL_HERE


def item_runner(fn: Any, *, isolate: bool, star: bool = False) -> ItemRunner:
    return _isolated().IsolatedItemRunner(fn, star=star) if isolate else ItemRunner(star=star)


def isolated_batches(fn: Any) -> Callable[..., list[Any]]:
    _isolated()
    from .._isolate.batches import IsolatedBatches

    return IsolatedBatches(fn)


@functools.cache
def _isolated() -> ModuleType:
    from .._isolate import runners  # It imports cloudpickle, which most programs never need.

    runners.require_support()
    return runners
