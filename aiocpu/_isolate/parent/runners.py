"""Run a job's function in the worker's companion process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._checks import name_of
from ..._clock import perf_counter
from ..._reporting import glimpse
from ..._sched import Call, SplitSlot
from ..._workers.functions.runners import CallRunner, ItemJob, ItemRunner
from ..._workers.threads.local import LocalWorker
from ..pickles.draws import is_generator_type
from ..pickles.pickling import can_pack
from ..protocol.request import Style
from ..terms import Isolation
from .exchange import YIELD_SECONDS, Exchange, MustGoAlone, Undelivered
from .shipment import Shipment, TakeCompanion, unpicklable

_LONG_SECONDS = 0.06
_LATE_SECONDS = 0.09
_LIGHT_BYTES = 2 << 20  # in a chunk
_PARTS_OF_SUSPECTS = 200


class IsolatedCallRunner(CallRunner):
    """Sends one call, whose function the companion does not keep."""

    is_isolated = True

    def __init__(self, terms: Isolation) -> None:
        self._terms = terms

    def run(self, call: Call, worker: LocalWorker) -> int:
        """Return 1 if the call has an outcome, and 0 if it was stopped first."""
        if call.is_cancelled():
            return 0
        answer = call_in_companion(worker, call, call.fn, call.args, self._terms)
        if answer:
            call.result = answer[0]
        return len(answer)


def call_in_companion(
    worker: LocalWorker,
    call: Call,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    terms: Isolation,
    take_companion: TakeCompanion | None = None,
) -> list[Any]:
    """Return ``[fn(*args)]``, or an empty list if ``call`` was stopped before it had an outcome."""
    sent_fn, sent_args = _with_generators_as_arguments(fn, args)
    shipment = Shipment(sent_fn, is_reused=False)
    shipment.take_companion = take_companion
    shipment.aftermath.has_results = terms.expects_copies  # Then nothing is watched.
    out: list[Any] = []
    errors: list[BaseException] = []

    def fail(error: BaseException) -> bool:
        errors.append(error)
        return False

    def name_arguments() -> str:
        return glimpse(call.args).removeprefix(": ").strip("(,)")

    exchange = Exchange(worker, call, shipment, terms, out, fail, name_arguments)
    try:
        while not (exchange.run([sent_args], Style.ARGUMENTS) or exchange.is_cut):
            pass  # A cut that was meant for the worker's last chunk has stopped it.
    except Undelivered as undelivered:
        errors.append(_blame_argument(call, undelivered.error))
    finally:
        shipment.release()
    if errors:
        raise errors.pop()
    if out and (error := shipment.aftermath.final_error()):
        raise error
    return out


def _with_generators_as_arguments(fn: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Keywords come bound to the function, but a generator among them is the call's own."""
    bound = (*fn.args, *fn.keywords.values()) if type(fn) is partial else ()
    if not any(is_generator_type(type(each)) for each in bound):
        return fn, args
    return _Unbound(fn.func), ((*fn.args, *args), fn.keywords)


class _Unbound:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__, self.__name__ = fn, name_of(fn)

    def __call__(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **keywords)


def _blame_argument(call: Call, error: BaseException) -> BaseException:
    for position, argument in enumerate(call.args, 1):
        if not can_pack(argument):
            return unpicklable(
                f"argument {position} of {name_of(call.fn)}", error.__cause__ or error
            )
    return error


class IsolatedItemRunner(ItemRunner):
    """Sends each chunk whole. What a chunk does not reach goes back to the job when it ends.

    A boundary costs up to 0.5 ms. So a map of light items takes long chunks while nobody waits for
    its cores or for news of it. It cuts one short if that changes, if it runs late, or if another
    worker has run out of items.
    """

    is_isolated = True
    chunk_seconds = YIELD_SECONDS

    def __init__(
        self, fn: Callable[..., Any], terms: Isolation, *, star: bool, keeps_state: bool
    ) -> None:
        super().__init__(star=star)
        self._shipment = Shipment(fn, is_reused=True, keeps_state=keeps_state)
        self._terms = terms
        self._busy: dict[SplitSlot, Exchange] = {}
        self._suspects: list[range] = []  # Loading one of these items has cost a companion's life.
        self._go_alone = False
        self._is_light = True  # Once false it stays so, since items of a size tend to recur.

    def call_items(
        self, job: ItemJob, slot: SplitSlot, items: list[Any], worker: LocalWorker
    ) -> None:
        """Run a chunk, and choose the length of the next by how it went."""
        chunk, out = items[:], slot.out  # A cut clears `items`.
        span, late_at = slot.span, slot.began + _LATE_SECONDS
        is_contested = partial(worker.shared.scheduler.has_waiting_work, slot.route.lane)

        def must_yield() -> bool:
            has_idle_sibling = bool(job.dormant and not job.untaken)
            return is_contested() or has_idle_sibling or perf_counter() > late_at

        exchange = self._busy[slot] = Exchange(
            *(worker, slot, self._shipment, self._terms, out),
            on_error=lambda error: job.on_error(slot, error, worker),
            name_item=lambda: f"item {span[len(out)]}{glimpse(chunk[len(out)])}",
        )
        may_be_bold = job.chunk_size is None and job.news is None
        if may_be_bold and len(chunk) > 1:
            exchange.must_yield = must_yield
            exchange.budget = _LIGHT_BYTES if self._is_light else None
        try:
            if items:  # Publish, then look; a cut clears them, then looks for an exchange.
                self._deliver(exchange, span, chunk)
        finally:
            del self._busy[slot]
            chunk.clear()
        if exchange.is_look_owed and not (job.untaken or job.is_open or job.stopped):
            Exchange(worker, slot, self._shipment, self._terms, [], bool, str).run([], Style.ITEM)
        if exchange.bytes_sent >= _LIGHT_BYTES:
            self._is_light = False
        self.is_bold = may_be_bold and self._is_light and not is_contested()
        self.chunk_seconds = _LONG_SECONDS if self.is_bold else YIELD_SECONDS

    def _deliver(self, exchange: Exchange, span: range, items: list[Any]) -> None:
        """Items go together, so that what they share is copied once. If that fails, they split."""
        style = Style.ARGUMENTS if self.star else Style.ITEM
        parts = [range(len(items))]
        while parts and not exchange.is_cut:
            part = parts.pop()
            numbers = span[part.start : part.stop]
            try:
                if self._may_go_together(numbers):
                    if exchange.run(items[part.start : part.stop], style) < len(part):
                        return
                    exchange.yield_if_asked()
                    continue
            except MustGoAlone:
                self._go_alone = True
            except Undelivered as undelivered:
                if len(part) == 1:
                    exchange.fail(undelivered.error)
                    continue
                if undelivered.was_costly:
                    self._suspects.append(numbers)
            parts += part[len(part) // 2 :], part[: len(part) // 2]

    def _may_go_together(self, numbers: range) -> bool:
        """Halving alone would take a companion's life at each step."""
        return not (self._go_alone and len(numbers) > 1) and all(
            len(numbers) <= max(1, len(suspects) // _PARTS_OF_SUSPECTS)
            for suspects in self._suspects
            if suspects.start < numbers.stop and numbers.start < suspects.stop
        )

    def final_error(self) -> Exception | None:
        return self._shipment.aftermath.final_error()

    def is_up_to_date(self, slot: SplitSlot) -> bool:
        """Whether at most one item after the slot's results may have begun."""
        exchange = self._busy.get(slot)
        return exchange is not None and exchange.is_up_to_date

    def cut(self, slot: SplitSlot) -> None:
        """From any thread: let the chunk begin no further item."""
        if (exchange := self._busy.get(slot)) is not None:
            exchange.cut()

    def release(self) -> None:
        """The job is over, so companions may drop its function."""
        self._shipment.release()
