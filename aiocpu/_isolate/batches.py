"""Run a batcher's batches in the workers' companions, to each of which its function goes once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._checks import name_of
from .._sched import Call
from .._workers.local import LocalHost
from .companion import Companion, Shipment, unpicklable
from .remote_errors import pack_error, unpack_error
from .wire import pack

# It gives a result for each item, and the errors of some, by position.
BatchFunction = Callable[[list[Any]], tuple[list[Any], dict[int, BaseException]]]


class IsolatedBatches:
    def __init__(self, fn: BatchFunction) -> None:
        self._shipment = Shipment(_Remote(fn))

    def __call__(
        self, call: Call, worker: LocalHost, items: list[Any], errors: dict[int, BaseException]
    ) -> list[Any]:
        """An item that cannot be sent goes into ``errors``, and the others run without it."""
        self._shipment.parts()
        results, sent = [None] * len(items), list(range(len(items)))
        try:
            parts = pack([items], outbound=True)
        except Exception:
            errors |= {at: error for at in sent if (error := _refusal(items[at])) is not None}
            sent = [at for at in sent if at not in errors]
            parts = pack([[items[at] for at in sent]], outbound=True)
        if not sent:
            return results
        companion = Companion.of(worker)
        out, failure = companion.run(
            worker, call, self._shipment, parts, star=False, stoppable=False
        )
        if failure is not None:
            raise failure
        answers, packed_errors = out[0]
        for at, answer in zip(sent, answers, strict=True):
            results[at] = answer
        errors |= {sent[at]: unpack_error(packed) for at, packed in packed_errors.items()}
        return results


def _refusal(item: Any) -> TypeError | None:
    try:
        pack(item, outbound=True)
    except Exception as error:
        return unpicklable("the item", error)
    return None


class _Remote:
    """Plain pickling garbles many an exception, and would fail the whole batch for it."""

    def __init__(self, fn: BatchFunction) -> None:
        self.__wrapped__ = fn
        self.__name__ = self.__qualname__ = name_of(fn)

    def __call__(self, items: list[Any]) -> tuple[list[Any], dict[int, list[bytes]]]:
        results, errors = self.__wrapped__(items)
        return results, {at: list(map(bytes, pack_error(error))) for at, error in errors.items()}
