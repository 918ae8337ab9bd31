"""Have a companion run some items, watch over it, and book each outcome to its own item."""

from __future__ import annotations

import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..._clock import monotonic, perf_counter_ns
from ..._reporting import add_note
from ..._sched import Slot
from ..._system import ctrl_c
from ..._system.children import describe_exit
from ..._system.locking import call_locked
from ..._workers.threads.local import LocalWorker
from ..errors import WorkerCrashed
from ..pickles.pickling import OverBudget, Parcel, Parts, pack, size_of, unpack_result
from ..pickles.remote_errors import unpack_error
from ..protocol.aftermath import Report
from ..protocol.board import AT_ITEMS, BEGUN, CLOCK, MARK, NOT_RECEIVED, STAGE, STOP, Board
from ..protocol.log_records import handle_record
from ..protocol.request import Request, Style
from ..protocol.wire import Kind
from ..terms import Isolation
from .choosing import items_left, take_companion
from .companion import GRACE_SECONDS, Companion
from .launch import NO_FREEZE_SUPPORT
from .shipment import Shipment, unpicklable

YIELD_SECONDS = 0.015  # the longest that other work should wait for a chunk of short items
_LOOK_SECONDS = 0.05
_MAX_DEATHS = 3  # of companions that had begun none of the items


class Undelivered(Exception):
    """None of the items has run, for the fault of one or more of them."""

    def __init__(self, error: BaseException, *, was_costly: bool = False) -> None:
        self.error = error  # as it would be told if there were only one
        self.was_costly = was_costly  # It took a companion's life.


class MustGoAlone(Exception):
    """Items lend generators, whose new states a later item's crash would take with it."""


class Exchange:
    """One chunk's dealings with its worker's companion.

    Results go into ``out``, in order. An item's error goes to ``on_error``, which either appends
    something in its place and returns True, or returns False to end the chunk.
    """

    def __init__(
        self,
        worker: LocalWorker,
        slot: Slot,
        shipment: Shipment,
        terms: Isolation,
        out: list[Any],
        on_error: Callable[[BaseException], bool],
        name_item: Callable[[], str],
    ) -> None:
        """``name_item`` describes the one after those in ``out``, or gives ""."""
        self._worker, self._slot, self._shipment, self._terms = worker, slot, shipment, terms
        self._out, self._on_error, self._name_item = out, on_error, name_item
        self.is_cut = self.is_over = False  # `is_over`: no more outcomes are wanted
        self.is_up_to_date = False  # whether only the item after those in `out` may have begun
        self.must_yield: Callable[[], bool] | None = None  # is asked often, and cuts it if so
        self.budget: int | None = None  # Items that take more bytes are not sent.
        self.bytes_sent = 0
        self.is_look_owed = False  # A request without items has the companion take it.
        self._began = ctrl_c.moment()
        self._kill_at: float | None = None
        self._busy: Companion | None = None
        self._killing = threading.RLock()  # A late kill would hit the companion's next job.
        # Of the present request
        self._answered = self._read = self._seen = 0  # outcomes; two values of MARK
        self._was_stopped = self._has_timed_out = False
        self._shared_generators: set[int] = set()
        self._failed: set[int] = set()  # positions in `out`

    # From any thread

    def cut(self) -> None:
        """Set, then look; a request is published, and then looks. A late write does no harm."""
        self.is_cut = True
        if (busy := self._busy) is not None:
            busy.board.words[STOP] = 1

    def _on_cancel(self) -> None:
        self.cut()
        ctrl_c.note(sys.exception())
        if self._terms.kills_on_cancel:
            call_locked(self._killing, self._kill_if_busy)

    def _kill_if_busy(self) -> None:
        if self._busy is not None:
            self._busy.kill()

    # On the worker

    def run(self, items: list[Any], style: Style) -> int:
        """Return how many of the items have an outcome. The others have not begun.

        Any error but `Undelivered` and `MustGoAlone` is the whole job's.
        """
        function = self._shipment.parcel()
        try:
            parcel = pack(items, self.budget, globals_last=self._shipment.globals_last)
        except OverBudget:
            self.bytes_sent += self.budget or 0
            return 0
        except Exception as error:
            raise Undelivered(unpicklable(self._name("the item for"), error)) from None
        if parcel.generators and len(items) > 1 and style != Style.BATCH:
            raise MustGoAlone
        self.bytes_sent += size_of(parcel.parts)
        span = getattr(self._slot, "span", None)
        self._shared_generators = self._shipment.aftermath.repeats.among(span, parcel.generators)
        self._worker.watch_for_cancel(self._slot.job, self._on_cancel)
        try:
            for deaths_left in reversed(range(_MAX_DEATHS)):
                if self.is_cut:
                    break
                answered = self._try(function, parcel, style, len(items), deaths_left)
                if answered is not None:
                    return answered
            return 0
        finally:
            self._worker.drop_hooks()

    def fail(self, error: BaseException) -> None:
        """The next item's outcome is an error."""
        self._answered += 1
        self._failed.add(len(self._out))
        if not self.is_over and not self._on_error(error):
            self.is_over = True
            self.cut()

    def _try(
        self, function: Parcel, parcel: Parcel, style: Style, count: int, deaths_left: int
    ) -> int | None:
        """None means that the companion died before any item began, and another may do better."""
        worker, aftermath, first = self._worker, self._shipment.aftermath, len(self._out)
        take_own = self._shipment.take_companion
        companion = (take_own and take_own(worker)) or take_companion(
            worker,
            self._shipment.home,
            is_broadcast=self._slot.route.seat is not None,
            has_items=count > 0,
            is_unwanted=lambda: self.is_cut,
        )
        if companion is None:
            return 0
        own, worker.companion = worker.companion, companion
        try:
            return self._try_in(companion, function, parcel, style, count, deaths_left)
        finally:
            worker.companion = own
            companion.in_use.release()
            if not aftermath.has_results:
                outcomes = enumerate(self._out[first:], first)
                if any(each is not None and at not in self._failed for at, each in outcomes):
                    aftermath.has_results = True

    def _try_in(
        self,
        companion: Companion,
        function: Parcel,
        parcel: Parcel,
        style: Style,
        count: int,
        deaths_left: int,
    ) -> int | None:
        first = len(self._out)
        self._answered = self._read = self._seen = 0
        self._was_stopped = self._has_timed_out = self.is_up_to_date = False
        is_sound = False
        try:
            with companion.talking:
                companion.board.clear()
                self._busy, companion.link.on_silence = companion, self._look
                try:
                    if self.is_cut:
                        is_sound = True
                        return 0
                    kind, parts = self._converse(companion, function, parcel, style)
                    is_sound = True
                finally:
                    with self._killing:
                        self._busy, companion.link.on_silence = None, int
        except EOFError:
            return self._after_death(companion, count, deaths_left)
        finally:
            if is_sound and not companion.is_killed:
                companion.forget_soon()
            else:  # It may have left part of a message in the link.
                companion.bury()
                companion.close()
        companion.items += self._answered
        self._conclude(companion, kind, parts)
        if not parts[0]:
            self._shipment.aftermath.is_look_owed = False
        else:
            report = Report(*unpack_result(parts))
            self.is_look_owed = report.is_look_owed
            try:
                self._shipment.aftermath.take(
                    report, parcel, self._shared_generators, companion.pid
                )
            except ValueError:
                del self._out[first:]  # Nobody may use those draws.
                raise
        return self._answered

    def _converse(
        self, companion: Companion, function: Parcel, parcel: Parcel, style: Style
    ) -> tuple[int, Parts]:
        wire, board = companion.wire, companion.board
        slot, token, aftermath = self._slot, self._shipment.token, self._shipment.aftermath
        sends_function, is_timed = not companion.keeps(token), self._terms.timeout is not None
        request = Request(
            *(token, sends_function, int(style), is_timed, slot.index, slot.count),
            forgotten=companion.take_forgotten(),
            placement=companion.place(self._worker, sizes_libraries=slot.route.sizes_libraries),
            changes=companion.surroundings.changes(slot.job.context),
            is_broadcast=slot.route.seat is not None,
            watches_items=aftermath.watches_items,
            watches_function=aftermath.watches_function,
            keeps_state=aftermath.keeps_state,
            items_left=items_left(companion),
            globals_last=self._shipment.globals_last,
        )
        parcels = (function, parcel) if sends_function else (parcel,)
        for each in parcels:
            companion.watch(each.anchors)
        patience = min(self._usual_patience(), max(self._terms.timeout or 1.0, 0.001))
        companion.link.set_patience(patience)
        wire.send(
            (Kind.REQUEST, [pickle.dumps(tuple(request))]),
            *((Kind.PARCEL, each.parts) for each in parcels),
        )
        look_at = 0.0
        while True:
            kind, parts = wire.receive()
            if kind == Kind.LOG:
                # In the job's context, from which a filter may take a request's id.
                slot.job.context.copy().run(handle_record, parts[0])
                if monotonic() >= look_at:  # A function that logs all the time is never silent.
                    if look_at:
                        self._look(is_silent=False)
                    look_at = monotonic() + YIELD_SECONDS
                continue
            self._read_journal(board, board.words[MARK])
            if kind >= Kind.DONE:
                return kind, parts
            self._book(kind, parts)
            self.yield_if_asked()
            board.words[MARK] = self._read = self._seen = 0
            wire.send((Kind.GO_ON, []))

    def _conclude(self, companion: Companion, kind: int, parts: Parts) -> None:
        shipment = self._shipment
        companion.has_answered = True
        if kind == Kind.BAD_FUNCTION:
            companion.surroundings.doubt()
            raise _unloadable(unpack_error(parts), f"the function {shipment.name}", "its companion")
        if shipment.lease is not None and not companion.is_killed:
            companion.watch([shipment.lease])
        if kind == Kind.BAD_ITEMS:
            what = self._name("what was given to")
            raise Undelivered(_unloadable(unpack_error(parts), what, "its companion"))

    # Outcomes

    def _read_journal(self, board: Board, mark: int) -> None:
        if mark <= self._read:
            return
        elements, self._read = board.read(self._read, mark), mark
        if list not in map(type, elements) and not self.is_over:
            self._answered += len(elements)
            self._out += elements
            return
        for element in elements:
            if type(element) is list or self.is_over:
                self._book(Kind.RESULT, element)
            else:
                self._answered += 1
                self._out.append(element)

    def _book(self, kind: int, parts: Parts) -> None:
        if self.is_over:
            self._answered += 1
        elif kind == Kind.RAISED:
            self.fail(unpack_error(parts))
        elif kind == Kind.UNPICKLABLE:
            error = unpack_error(parts)
            is_exit = isinstance(error, SystemExit)
            self.fail(error if is_exit else unpicklable(self._name("the result of"), error))
        else:
            try:
                self._out.append(unpack_result(parts))
                self._answered += 1
            except BaseException as failure:
                self.fail(_unloadable(failure, self._name("the result of"), "the parent"))

    def _name(self, what: str) -> str:
        item = self._name_item()
        return f"{what} {self._shipment.name}{item and f' ({item})'}"

    # While the companion is silent

    def _look(self, *, is_silent: bool = True) -> None:
        """Raise EOFError if it has just been killed, or is dead and has nothing more to say."""
        assert self._busy is not None
        companion, board = self._busy, self._busy.board
        self.yield_if_asked()
        timeout, patience = self._terms.timeout, self._usual_patience()
        if timeout is not None and (began := board.words[CLOCK]):
            if (left := timeout - (perf_counter_ns() - began) / 1e9) > 0:
                patience = min(patience, max(left, 0.001))
            else:
                # Set, then look: if that item has just ended, no other begins.
                board.words[STOP] = 1
                self._has_timed_out = board.words[CLOCK] == began
        if self._has_timed_out or self._is_unwanted():
            companion.kill()
        if companion.is_killed or (is_silent and companion.has_exited()):
            raise EOFError  # The link may not say so, if a child of its has a copy.
        companion.link.set_patience(patience)
        # One slow item must not hold back the results before it, nor the items after it. Only what
        # was there at the last look is read, since memory need not be seen in the order written.
        self._read_journal(board, self._seen)
        self.is_up_to_date = self._was_stopped and board.words[BEGUN] <= self._answered + 1
        self._seen, self._was_stopped = board.words[MARK], bool(board.words[STOP])

    def _usual_patience(self) -> float:
        return _LOOK_SECONDS if self.must_yield is None or self.is_cut else YIELD_SECONDS

    def yield_if_asked(self) -> None:
        """Cut the chunk if `must_yield` says so."""
        if self.must_yield is not None and self.must_yield():
            self.cut()

    def _is_unwanted(self) -> bool:
        if not self._slot.job.stopped:
            return False
        is_urgent = self._worker.shared.is_abandoned or ctrl_c.was_pressed_since(self._began)
        if is_urgent and self._kill_at is None:
            self._kill_at = monotonic() + GRACE_SECONDS
        is_due = self._kill_at is not None and monotonic() >= self._kill_at
        return is_due or self._terms.kills_on_cancel

    # When it has died

    def _after_death(self, companion: Companion, count: int, deaths_left: int) -> int | None:
        code, words = companion.bury(), companion.board.words.tolist()
        self._read_journal(companion.board, words[MARK])
        if self.is_over or self._slot.job.stopped:
            self.is_cut = True
            return self._answered
        if words[BEGUN] > self._answered:
            self.fail(self._cause_of_death(companion.pid, code))
        if words[BEGUN]:
            return self._answered
        # It may have died while idle, or of something that an earlier item left behind.
        may_be_chance = (
            deaths_left and not self._has_timed_out and (companion.has_answered or code < 0)
        )
        if words[STAGE] == AT_ITEMS and (count > 1 or not may_be_chance):
            raise Undelivered(self._cause_of_death(companion.pid, code), was_costly=True)
        if may_be_chance:
            return None
        cure = "Check its output, and whatever the function imports or captures."
        if getattr(sys, "frozen", False) and (
            code == NO_FREEZE_SUPPORT or words[STAGE] == NOT_RECEIVED
        ):
            cure = "A frozen app must call multiprocessing.freeze_support() before all else."
        raise WorkerCrashed(
            f"the process for {self._shipment.name} (pid {companion.pid}) {describe_exit(code)} "
            f"before it could run anything. {cure}"
        )

    def _cause_of_death(self, pid: int, code: int) -> Exception:
        if self._has_timed_out:
            return TimeoutError(
                f"{self._name('a call of')} outlasted timeout={self._terms.timeout:g} seconds, so "
                "its process was killed. Check its input, or raise timeout."
            )
        return WorkerCrashed(
            f"process {pid} {describe_exit(code)}, {self._name('while running')}. Later calls "
            "get a new one; check the function for crashes and for its use of memory."
        )


def _unloadable(error: BaseException, what: str, where: str) -> BaseException:
    if isinstance(error, SystemExit):  # Passed on, it would end the program without a word.
        crash = WorkerCrashed(
            f"loading {what} in {where} called exit({error.code!r}). If a module does that as it "
            "is imported, put that code under `if __name__ == '__main__':`."
        )
        crash.__cause__ = error
        return crash
    if isinstance(error, OSError) and "memory map" in str(error):
        add_note(error, f"aiocpu: it was part of {what}")
        return error
    add_note(
        error,
        f"aiocpu: {what} was pickled, but could not be loaded in {where}. Check that "
        "pickle.loads(pickle.dumps(it)) works, and that its modules can be imported there. If one "
        "has been reloaded, close the runtime and start it again.",
    )
    return error
