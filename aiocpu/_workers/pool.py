"""The life of a pool's threads: start them, reconfigure, and close, also on a fork."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from time import time

from .._checks import name_of
from .._clock import perf_counter
from .._native.catalog import CATALOG
from .._placement.layout import Layout, Place
from .._reporting import log
from .._sched import MAX_STREAMS, Job, Permit, Scheduler, Services
from .._system import current_cpu
from .._system.promise import Promise
from .control import CLOSED, Control
from .cores import imports
from .cores.pinning import Pin, PinTrouble
from .cores.strays import SWEEP_SECONDS, SWEEPER
from .cores.wake_order import WakeOrder
from .functions.current import this_thread
from .functions.setting_up import SetUpLock
from .monitor.diagnosis import Diagnosis
from .monitor.monitor import Monitor
from .observing.observers import Observer
from .threads.local import LocalWorker, Shared
from .threads.placed import PlacedThread
from .threads.relief import ReliefThread
from .threads.stream_pool import StreamPool
from .threads.worker import WorkerThread

_FORKED = (
    "this runtime belongs to the parent process, and its threads did not survive the fork. "
    "Start a new Runtime in the child."
)
_MAX_WORKERS = 8192  # the most CPUs that Linux can be built for
_PATROL_SECONDS = 0.02
_MAX_PATROL_SHARE = 0.05  # of the time, however many jobs there are to look at
_MAX_SWEEP_SHARE = 0.01
_LAST_SWEEPS = 3  # to free the strays, to free any that they started meanwhile, and to forget both

open_pools: set[Pool] = set()


class Pool:
    def __init__(
        self,
        initializer: Callable[[], object] | None,
        max_pending: int | None,
        spill_after: float | None = None,
        observers: list[Observer] | None = None,
        *,
        diagnose: bool = False,
        max_streams: int = MAX_STREAMS,
        max_companion_items: int | None = None,
    ) -> None:
        self.started_at = time()
        self.trouble = PinTrouble()
        self.closed: Promise[None] = Promise()
        self.forked = False
        self.workers: dict[Permit, WorkerThread] = {}  # replaced whole, by the control thread
        self._wake_order = WakeOrder()
        self._is_sweeping = self._has_had_deadlock = False
        self._diagnosis: list[Diagnosis] = []
        self.control = Control()
        self._callbacks = Control("aiocpu-callbacks")  # It starts on first use.
        self._monitor = Monitor(self.control, self._occupants)
        services = Services(
            post=self.control.post,
            start_patrols=lambda: self.control.set_alarm(_PATROL_SECONDS, self._patrol),
            look=self._monitor.look_at_once,
            hire=self._hire,
            on_deadlock=self._report_deadlock,
            on_drained=lambda: self.control.run_alone(self._shut_down),
            rouse_monitor=self._monitor.rouse,
            current_cpu=current_cpu,
        )
        self.scheduler = self._monitor.scheduler = Scheduler(
            perf_counter, services, max_pending, spill_after=spill_after, max_streams=max_streams
        )
        self.spills = self.scheduler.spills
        self.shared = Shared(self.scheduler, self.control, initializer, self._ask_for_sweeps)
        self.shared.observers = [] if observers is None else observers
        self.shared.trouble, self.shared.max_companion_items = self.trouble, max_companion_items
        self._stream_pool = StreamPool(self.shared)
        self.hire, self.start_stream_thread = self._stream_pool.hire, self._stream_pool.start
        if diagnose:
            self.diagnose()

    def start(self) -> None:
        """Start the control thread, unless it has been. Nothing else works before this."""
        if not self.control.has_started:
            open_pools.add(self)
            self.control.start()

    def own_worker(self) -> LocalWorker | None:
        """The calling thread, if it is one of this pool's."""
        worker = this_thread.worker
        return worker if isinstance(worker, LocalWorker) and worker.shared is self.shared else None

    def is_calling_back(self) -> bool:
        """Whether this is the thread of `call_back`, for which closing waits."""
        return self._callbacks.is_here()

    def main_thread_names(self) -> list[str]:
        return [w.name for p, w in self.workers.items() if p.bit and not (w.is_low or p.retired)]

    def _occupants(self) -> dict[Permit, PlacedThread]:
        return {permit: worker.occupant() for permit, worker in self.workers.items()}

    def refuse_own_worker(self, *, unless_relieved: bool = True) -> None:
        worker = self.own_worker()
        # Between calls, a worker may run an executor's done-callbacks, which are free to submit.
        if worker is None or (
            worker.is_ready and (not worker.is_in_call() or (unless_relieved and self.spills))
        ):
            return
        can_nest = unless_relieved and worker.is_ready
        raise RuntimeError(
            f"{worker.name} is one of this runtime's own workers, and waiting for the pool from "
            f"inside it could deadlock. {'Use runtime.blocking, or do' if can_nest else 'Do'} "
            "this from the loop."
        )

    # On the control thread

    def configure(self, layout: Layout) -> None:
        """Switch to ``layout``. If a new worker cannot start, nothing changes."""
        if len(layout.worker_cpus) > _MAX_WORKERS:
            raise ValueError(
                f"the topology calls for {len(layout.worker_cpus):,} workers, and the limit is "
                f"{_MAX_WORKERS:,}. Choose some of its CPUs with cpus=."
            )
        if layout.settings.native_threads is not None or layout.pin != "none":
            CATALOG.open(self, min(len(layout.given), layout.at_once))
            CATALOG.update()
        if not self.workers:
            SWEEPER.sweep()  # It clears the threads that were here before of suspicion.
        router, homes = (
            self.scheduler.draft(layout, self._wake_order.choose(layout)),
            layout.homes(),
        )
        serving = {
            permit: self.workers.get(permit)
            or WorkerThread(self.shared, permit, Pin(homes[cpu], layout.unpinned, self.trouble))
            for permits in (router.main, router.low)
            for cpu, permit in permits.items()
        }
        try:
            self._start([serving[p] for p in router.main.values() if p not in self.workers])
        except BaseException:
            if self.workers:
                self._wake_order.choose(self.scheduler.router.layout)
            raise
        self.workers = self.workers | serving
        self.scheduler.install(router)
        # Only now can no slot go to a retired permit, so that its worker may be forgotten.
        self.workers = {p: w for p, w in self.workers.items() if _may_still_run(w)} | serving
        for permit, worker in serving.items():
            worker.rehome(homes[permit.cpu], layout.unpinned)
        for thread in self.threads_off_their_pins():  # those of streams and of relief
            self.pin_again(thread)

    def threads_off_their_pins(self) -> list[PlacedThread]:
        """But for retiring workers, whose CPUs may have gone."""
        staying = [worker for permit, worker in self.workers.items() if not permit.retired]
        return [thread for thread in (*staying, *self._stream_pool.threads) if thread.pin.is_lost()]

    def pin_again(self, thread: PlacedThread) -> None:
        """A running function may have moved itself, so that is left until its chunk ends."""
        thread.pin.forget()
        thread.prepared_for = None
        if isinstance(thread, WorkerThread):
            thread.rehome(thread.pin.home, thread.pin.unpinned)

    def _start(self, workers: list[WorkerThread]) -> None:
        # The threads that start on first use run the initializer too. They serve work that is
        # waiting now, so in a pool that is running they must not queue behind these newcomers.
        lock = SetUpLock(None) if self.workers else self.shared.set_up_lock
        try:
            for worker in workers:
                worker.set_up_lock = lock
                worker.spawn()
            for worker in workers:
                self.control.wait_for(worker.started)
                worker.started.take()
        except BaseException:
            for worker in workers:
                worker.dismiss()
            for worker in workers:
                if worker.thread is not None:
                    self.control.wait_for(worker.started)
            _join(workers)
            raise

    def _hire(self, permit: Permit) -> None:
        if permit not in self.workers:
            if permit.retired and permit.slot is None:
                return
            layout = self.scheduler.router.layout
            home = Place(layout.topology.cpus[layout.worker_cpus[0]], layout.unpinned, False)
            pin = Pin(home, layout.unpinned, self.trouble)
            worker = ReliefThread(self.shared, permit, pin, self._part_with)
            self.workers = self.workers | {permit: worker}
        self.workers[permit].spawn_or_ring()

    def _report_deadlock(self) -> None:
        if not self._has_had_deadlock:
            self._has_had_deadlock = True
            jobs = [slot.job for p in self.workers if p.present_sleep() and (slot := p.slot)]
            log(
                "work was waiting behind calls that had all slept for a second (%s). They might be "
                "waiting for that work, so it has been given an extra thread. %s",
                ", ".join(sorted({name_of(job.fn) for job in jobs})),
                "If they only wait for I/O, limit their number with a semaphore."
                if self.spills
                else "If your calls block, pass spill_after=0 to have such threads at once.",
            )

    def _part_with(self, permit: Permit) -> None:
        """Forget a relief thread once it has ended.

        It ends with the finalizers of its thread-locals, which may take long. So we do not join it.
        """
        if (worker := self.workers.get(permit)) is not None and _may_still_run(worker):
            self.control.set_alarm(_PATROL_SECONDS, functools.partial(self._part_with, permit))
        elif worker is not None:
            self.workers = {p: w for p, w in self.workers.items() if p is not permit}
            self.scheduler.dismiss(permit)

    def _patrol(self) -> None:
        began = perf_counter()
        if self.scheduler.patrol():
            delay = max(_PATROL_SECONDS, (perf_counter() - began) / _MAX_PATROL_SHARE)
            self.control.set_alarm(min(delay, 1.0), self._patrol)

    def _sweep(self) -> None:
        began = perf_counter()
        try:
            SWEEPER.sweep()
        finally:
            # A worker adds its footprint, and then asks for sweeps unless this is set. So if we
            # find none after clearing it, the next worker to add one will ask.
            self._is_sweeping = False
            if SWEEPER.footprints:
                self._is_sweeping = True
                delay = max(SWEEP_SECONDS, (perf_counter() - began) / _MAX_SWEEP_SHARE)
                self.control.set_alarm(min(delay, 1.0), self._sweep)

    def _shut_down(self) -> None:
        if self.control.has_ended:
            return
        try:
            self.scheduler.retire_all()
            self._stream_pool.end()
            _join([*self.workers.values(), *self._stream_pool.threads])
            if self._callbacks.has_started:
                self._callbacks.post(self._callbacks.end)
                self._callbacks.thread.join()
            imports.release(self.scheduler)
            CATALOG.close(self)
            for _ in range(_LAST_SWEEPS):
                if SWEEPER.footprints:
                    SWEEPER.sweep()
            self._wake_order.close()
            self.shared.initializer = None
            self.stop_diagnosing()
        finally:
            self.control.end()
            self.closed.settle()
            open_pools.discard(self)  # Last, so that a fork finds it either open or closed.

    # From any thread

    def _ask_for_sweeps(self) -> None:
        if not self._is_sweeping:
            self._is_sweeping = True
            self.control.post(lambda: self.control.set_alarm(SWEEP_SECONDS, self._sweep))

    def call_back(self, callback: Callable[[], object]) -> None:
        """Run users' code, which may wait, where no scheduling waits for it."""

        def pass_on() -> None:
            self._callbacks.start()
            self._callbacks.post(callback)

        passed = self.control.call(pass_on, may_overlap=True)
        passed.add_done_callback(lambda: passed.has_failed() and callback())

    def diagnose(self) -> None:
        """Until it closes. Threads may race here, and the first to append wins."""
        if not self._diagnosis and self.scheduler.refusal is None:
            self._diagnosis.append(diagnosis := Diagnosis())
            if self._diagnosis[0] is diagnosis:
                self.shared.observers.append(diagnosis)
                self._monitor.diagnosis = diagnosis

    def stop_diagnosing(self) -> None:
        """The observers outlive the pool."""
        if self._diagnosis and self._diagnosis[0] in self.shared.observers:
            self.shared.observers.remove(self._diagnosis[0])

    def close(self) -> None:
        """Refuse new work. `closed` resolves once the accepted work and the threads have ended."""
        self.control.post(self._stream_pool.begin_closing)
        self.scheduler.close(CLOSED)

    def abandon(self) -> None:
        """`abort`, and kill the companions that are still busy after a grace."""
        self.shared.is_abandoned = True
        self.abort(spare=lambda job: False)

    def abort(self, spare: Callable[[Job], bool], refusal: str = CLOSED) -> None:
        """Close, and fail the accepted jobs after their running chunks."""
        self.control.post(self._stream_pool.begin_closing)
        self.scheduler.abort(refusal, spare)


def _may_still_run(worker: WorkerThread) -> bool:
    return worker.permit.slot is not None or bool(worker.thread and worker.thread.is_alive())


def _join(workers: Iterable[PlacedThread]) -> None:
    for worker in workers:
        if worker.thread is not None:
            worker.thread.join()


def _disown_after_fork() -> None:
    for pool in open_pools:
        pool.forked = True
        pool.stop_diagnosing()
        pool.scheduler.refuse_after_fork(_FORKED)
        for worker in (*pool.workers.values(), *pool._stream_pool.threads):
            for companion in worker.launched:
                companion.disown()
    open_pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
