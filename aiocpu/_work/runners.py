"""Choose between running here and running in a companion."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .._isolate.terms import Isolation
from .._workers.functions.runners import CALL_HERE, CallRunner, ItemRunner

if TYPE_CHECKING:
    from .._isolate.parent.actors import IsolatedTenant
    from .._isolate.parent.batches import IsolatedBatches


def call_runner(*, isolate: Isolation | None) -> CallRunner:
    """For a single call."""
    return _isolated().IsolatedCallRunner(isolate) if isolate else CALL_HERE


def item_runner(
    fn: Any, *, isolate: Isolation | None, star: bool = False, keeps_state: bool = False
) -> ItemRunner:
    """For a job that calls ``fn`` on each item; with ``star``, on its elements.

    With ``keeps_state``, every call reaches the same copy of ``fn``.
    """
    if isolate is None:
        return ItemRunner(star=star)
    runner: ItemRunner = _isolated().IsolatedItemRunner(
        fn, isolate, star=star, keeps_state=keeps_state
    )
    return runner


def isolated_batches(fn: Any, isolate: Isolation) -> "IsolatedBatches":
    """For a batcher. This too imports cloudpickle only when it is needed."""
    from .._isolate.parent.batches import IsolatedBatches

    return IsolatedBatches(fn, isolate)


def isolated_tenant(
    factory: Any, terms: Isolation, *, is_low: bool, is_lifted: bool
) -> "IsolatedTenant":
    """For one of an actor's copies."""
    from .._isolate.parent.actors import IsolatedTenant

    return IsolatedTenant(factory, terms, is_low=is_low, is_lifted=is_lifted)


@functools.cache
def _isolated() -> ModuleType:
    from .._isolate.parent import runners  # It imports cloudpickle, which most programs never need.

    return runners
