"""Run a batcher's batches in the workers' companions, to each of which its function goes once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._reporting import glimpse
from ..._sched import Call
from ..._workers.threads.local import LocalWorker
from ..protocol.request import Style
from ..terms import Isolation
from .exchange import Exchange, Undelivered
from .shipment import Shipment

# It gives a result for each item, and the errors of some, by position.
BatchFunction = Callable[[list[Any]], tuple[list[Any], dict[int, BaseException]]]


class IsolatedBatches:
    """A batcher's function, to be called on a worker with each batch."""

    def __init__(self, fn: BatchFunction, terms: Isolation) -> None:
        self._shipment, self._terms = Shipment(fn, is_reused=True), terms

    def __call__(
        self, call: Call, worker: LocalWorker, items: list[Any], errors: dict[int, BaseException]
    ) -> list[Any]:
        """An item or a result that cannot travel goes into ``errors``, and the others go on."""
        try:
            return self._run(call, worker, items, errors)
        except Undelivered:
            for at, item in enumerate(items):
                if (error := self._refusal(call, worker, item)) is not None:
                    errors[at] = error
        try:
            return self._run(call, worker, items, errors)
        except Undelivered as undelivered:
            raise undelivered.error from undelivered.error.__cause__

    def _run(
        self, call: Call, worker: LocalWorker, items: list[Any], errors: dict[int, BaseException]
    ) -> list[Any]:
        sent = [at for at in range(len(items)) if at not in errors]
        out: list[Any] = []
        failed: dict[int, BaseException] = {}

        def fail(error: BaseException) -> bool:
            failed[sent[len(out)]] = error
            out.append(None)
            return True

        exchange = Exchange(
            worker, call, self._shipment, self._terms, out, fail, lambda: f"a batch of {len(sent)}"
        )
        while sent and not (out or exchange.is_cut):  # A stale cut may stop it before it begins.
            exchange.run([items[at] for at in sent], Style.BATCH)
        results = [None] * len(items)
        if len(out) == len(sent):
            if error := self._shipment.aftermath.final_error():
                raise error
            errors |= failed
            for at, result in zip(sent, out, strict=True):
                results[at] = result
        elif not call.stopped:  # The function raised, or its process died.
            raise failed[sent[len(out) - 1]]
        return results

    def _refusal(self, call: Call, worker: LocalWorker, item: Any) -> BaseException | None:
        """Send it alone, to a function that does nothing."""
        probe = Shipment(_ignore, is_reused=False)
        probe.name = self._shipment.name
        exchange = Exchange(
            *(worker, call, probe, self._terms, []),
            on_error=lambda error: False,
            name_item=lambda: glimpse(item).removeprefix(": "),
        )
        try:
            exchange.run([item], Style.ITEM)
        except Undelivered as undelivered:
            return undelivered.error
        return None

    def release(self) -> None:
        """The batcher has closed, so companions may drop its function."""
        self._shipment.release()


def _ignore(item: object) -> None:
    pass
