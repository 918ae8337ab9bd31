"""Each lock-free handshake has two sides. One is paused before each of its lines in turn, while the
other runs whole on a second thread. Then they swap. No outcome may depend on where the pause was.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import itertools
import math
import sys
import threading
import types

import pytest

import aiocpu
from aiocpu._loop import abandoned
from aiocpu._loop.outbox import Outbox
from aiocpu._loop.waiting import cancel_and_wait
from aiocpu._sched import Call
from aiocpu._system.promise import Promise
from aiocpu._work.blocked import BlockedThread
from aiocpu._work.inputs import snapshot
from aiocpu._work.maps import MapJob
from aiocpu._workers import pool
from aiocpu._workers.control import Control
from aiocpu._workers.cores.pinning import Pin, PinTrouble
from aiocpu._workers.functions.current import this_thread
from aiocpu._workers.functions.runners import CALL_HERE, ItemRunner
from aiocpu._workers.threads.worker import Shared, WorkerThread

from ..support import PACKAGE, PATIENCE, Gate, cores, same
from .simulation import World, machine


class Race:
    def __init__(self, point, swapped):
        self._point, self._swapped = point, swapped
        self.was_paused = False

    def __call__(self, first, second, scheduler=None):
        """``scheduler`` is one that both sides lock. Under its lock there is nothing to try."""
        paused, whole = (second, first) if self._swapped else (first, second)
        errors, lines = [], itertools.count()

        def run_whole():
            try:
                whole()
            except BaseException as error:
                errors.append(error)

        def trace(frame, event, arg):
            if not frame.f_code.co_filename.startswith(PACKAGE):
                return None
            is_locked = scheduler is not None and scheduler.is_held_here()
            if event == "line" and not is_locked and next(lines) == self._point:
                self.was_paused = True
                thread.start()
                thread.join(0.25)  # If it needs a lock of ours, it ends after we go on.
            return trace

        thread = threading.Thread(target=run_whole)
        sys.settrace(trace)
        try:
            paused()
        finally:
            sys.settrace(None)
        if not self.was_paused:
            thread.start()
        thread.join(PATIENCE)
        assert (thread.is_alive(), errors) == (False, [])


def races(swap=True):
    for swapped in (False, True) if swap else (False,):
        for point in itertools.count():
            yield (race := Race(point, swapped))
            if not race.was_paused:
                break
        assert point


class Asleep(BaseException):
    pass


class Bell(collections.deque):
    """A queue whose `get` leaves the caller's loop where it would have slept."""

    put = collections.deque.append

    def get(self):
        if not self:
            raise Asleep
        self.popleft()


class Rig:
    """A real scheduler, worker and outbox, each of which moves only when it is told to."""

    def __init__(self, loop, native_threads=None):
        self.loop = loop
        self.world = World(machine())
        self.world.configure(machine(), pin="none", native_threads=native_threads)
        self.scheduler, self.route = self.world.scheduler, self.world.route()
        self.outbox = Outbox(loop, self.scheduler)
        (self.permit,) = self.route.permits
        shared = Shared(self.scheduler, types.SimpleNamespace(post=same), None, None)
        pin = Pin(self.route.places[self.permit], self.route.router.layout.given, PinTrouble())
        self.worker = WorkerThread(shared, self.permit, pin)
        self.worker._bell = Bell()
        self.worker._sleep = self.worker._bell.get
        self.worker.is_ready = True  # Else it would pin the test's thread.
        self.permit.wake = lambda: self.worker._bell.put(None)

    def new_call(self, fn=int):
        return Call(fn, (), self.route, self.outbox, self.loop.create_future(), CALL_HERE)

    def call(self, fn=int):
        self.scheduler.submit_call(call := self.new_call(fn))
        return call

    def work(self):
        """Run the worker until it sleeps, if it has been woken."""
        this_thread.worker = self.worker
        with contextlib.suppress(Asleep):
            self.worker._bell.get()
            self.worker._serve()
        this_thread.worker = None

    def turn(self, count=1):
        for _ in range(count):
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()


@pytest.fixture
def loop(new_loop):
    with contextlib.closing(new_loop()) as loop:
        yield loop


@pytest.fixture
def plain_loop():
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        yield loop


@pytest.mark.parametrize("ahead", [1, 2], ids=["worker falls asleep", "line is shut"])
def test_a_call_that_meets_a_worker_going_idle_still_runs_once(plain_loop, ahead):
    for race in races():
        rig, ran = Rig(plain_loop), []
        for _ in range(ahead):
            rig.call()
        race(lambda: rig.call(lambda: ran.append(1)), rig.work, rig.scheduler)
        rig.work()
        assert ran == [1]


def test_a_call_that_meets_closing_is_refused_or_runs_before_the_end(plain_loop):
    def call():
        with contextlib.suppress(aiocpu.RuntimeClosed):
            accepted.append(rig.call())

    def close():
        rig.scheduler.close("closed")
        rig.work()
        rig.world.do_chores()
        at_the_end.extend([all(call.finished for call in accepted)] * rig.world.is_drained)

    for race in races():
        rig, at_the_end = Rig(plain_loop), []
        accepted = [rig.call(), rig.call()]
        race(call, close, rig.scheduler)
        rig.work()
        assert all(call.finished for call in accepted)
        assert all(at_the_end)


def test_a_call_in_the_line_never_runs_once_it_has_been_cancelled(plain_loop):
    def cancel():
        rig.scheduler.cancel(victim)
        events.append("finished" if victim.finished else "running")

    for race in races():
        rig, events = Rig(plain_loop), []
        rig.call()
        victim = rig.call(lambda: events.append("ran"))
        race(rig.work, cancel, rig.scheduler)
        assert events != ["finished", "ran"]
        assert victim.finished


def test_an_abort_reaches_a_call_that_is_leaving_the_line(plain_loop):
    for race in races():
        rig = Rig(plain_loop)
        calls = [rig.call(), rig.call()]
        race(
            lambda: rig.scheduler.finish_chunk(rig.permit, 1),
            lambda: rig.scheduler.abort("closed", lambda job: False),
            rig.scheduler,
        )
        rig.scheduler.patrol()
        assert calls[1].stopped


def test_a_stop_lets_at_most_one_more_item_of_a_chunk_start(plain_loop):
    def stop():
        job.stop()
        before.append(len(ran))

    for race in races():
        rig, ran, before = Rig(plain_loop), [], []
        inputs = snapshot((range(3),))
        job = MapJob(ran.append, inputs, rig.route, rig.outbox, ItemRunner(), chunk_size=3)
        rig.scheduler.submit(job)
        race(rig.work, stop, rig.scheduler)
        assert len(ran) <= before[0] + 1


def test_a_cancelled_caller_hears_of_the_end_of_its_running_call(loop):
    for race in races():
        rig = Rig(loop)
        call = rig.call()
        task = loop.create_task(cancel_and_wait(call, rig.outbox, abandon=False))
        race(rig.turn, lambda: rig.scheduler.finish_chunk(rig.permit, 1), rig.scheduler)
        rig.turn(3)
        assert task.done()


def test_a_hook_that_meets_a_cancellation_fires_once(plain_loop):
    for race in races():
        rig, fired = Rig(plain_loop), []
        call = rig.worker.current = rig.call()
        race(
            lambda: rig.worker.on_cancel(call, lambda: fired.append(1)),
            lambda: rig.scheduler.cancel(call),
            rig.scheduler,
        )
        assert fired == [1]


@pytest.mark.parametrize("closing", [False, True])
def test_a_delivery_that_meets_a_drain_arrives_and_so_do_later_ones(loop, closing):
    for race in races():
        rig = Rig(loop)
        waiters = [loop.create_future() for _ in range(3)]
        loop.call_soon(rig.outbox.close) if closing else rig.outbox.deliver(waiters[0])
        race(rig.turn, lambda: rig.outbox.deliver(waiters[1]))
        rig.turn(2)
        assert waiters[1].done()
        rig.outbox.deliver(waiters[2])
        rig.turn(2)
        assert waiters[2].done()


def test_a_chore_that_meets_the_control_threads_end_is_done_or_refused():
    def end():
        control.post(control.end)
        control.thread.join(PATIENCE)

    for race in races(swap=False):
        control, futures = Control(), []
        control.start()
        race(lambda: futures.append(control.call(int)), end)
        with contextlib.suppress(aiocpu.RuntimeClosed):
            assert futures[0].result() == 0


def test_a_callback_that_meets_a_promises_outcome_is_called_once():
    for race in races():
        promise, called = Promise(), []
        race(promise.settle, lambda: promise.add_done_callback(lambda: called.append(1)))
        assert called == [1]


def test_a_call_that_ends_as_it_is_abandoned_lets_its_loop_end(plain_loop):
    for race in races():
        rig, stand_in = Rig(plain_loop), abandoned._StandIn()
        call = rig.call()
        waiter = threading.Thread(target=stand_in.wait, daemon=True)
        race(
            lambda: (stand_in.adopt(call), waiter.start()),
            lambda: rig.scheduler.finish_chunk(rig.permit, 1),
            rig.scheduler,
        )
        waiter.join(PATIENCE)
        assert (waiter.is_alive(), call.fn is int) == (False, False)


def test_a_call_that_is_abandoned_as_its_stand_in_leaves_is_still_waited_for(plain_loop):
    for race in races():
        rig, stand_in = Rig(plain_loop), abandoned._StandIn()
        calls = [rig.new_call(), rig.new_call()]
        for call in calls:
            call.finished = True
        stand_in.adopt(calls[0])
        race(stand_in.wait, lambda: (stand_in.adopt(calls[1]), stand_in.wait()))
        assert not [call for call in calls if call.fn is int]


@contextlib.contextmanager
def real_runtime(loop):
    """Work that is held behind a gate stays there, however long the races take."""
    topology = aiocpu.Topology.synthetic(big=cores(1))
    runtime = aiocpu.Runtime(topology=topology, spill_after=math.inf)
    yield loop.run_until_complete(runtime.start())
    loop.run_until_complete(runtime.aclose())


def test_a_submit_that_meets_shutdown_is_refused_or_cancelled(plain_loop):
    def submit():
        with contextlib.suppress(RuntimeError):
            futures.append(executor.submit(int))

    with real_runtime(plain_loop) as runtime:
        runtime.executor().submit(gate := Gate())
        scheduler = runtime._session.pool().scheduler
        for race in races():
            executor, futures = runtime.executor(), []
            race(submit, lambda: executor.shutdown(False, cancel_futures=True), scheduler)
            assert all(future.cancelled() for future in futures)
        gate.open()


def test_an_item_that_meets_closing_is_refused_at_once_or_run(plain_loop):
    async def meet(runtime, race):
        def admit():
            with contextlib.suppress(aiocpu.RuntimeClosed):
                waiters.append(call.send(None))

        scheduler, waiters = runtime._session.pool().scheduler, []
        async with runtime.batcher(same, max_wait=None) as infer:
            call = infer("item")
            race(admit, lambda: scheduler.close("closed"), scheduler)
            if waiters:
                await asyncio.wait(waiters)
                with pytest.raises(StopIteration, match="item"):
                    call.send(None)
            call.close()

    for race in races(swap=False):  # The batcher must be called on its loop's thread.
        with real_runtime(plain_loop) as runtime:
            plain_loop.run_until_complete(meet(runtime, race))


def test_a_footprint_that_meets_the_last_sweep_gets_another(monkeypatch):
    for race in races():
        sweeper = types.SimpleNamespace(footprints=set(), sweep=int)
        monkeypatch.setattr(pool, "SWEEPER", sweeper)
        sweeping, alarms = pool.Pool(None, None), []
        sweeping.control = types.SimpleNamespace(
            post=lambda chore: chore(), set_alarm=lambda *alarm: alarms.append(alarm)
        )
        sweeping._is_sweeping = True
        race(sweeping._sweep, lambda: (sweeper.footprints.add(1), sweeping._ask_for_sweeps()))
        assert alarms


def test_a_lone_loan_that_meets_a_second_borrower_lends_no_core_twice():
    def borrow(caller):
        (permit,) = [p for p in route.permits if p.slot is caller.job]
        loans.extend(world.scheduler.borrow(permit))

    for race in races():
        world, loans = World(machine(3)), []
        route = world.route(native_threads="auto")
        world.call(route=route)
        world.run()  # From now on a lone call's loan takes no lock.
        first = world.call(route=route)
        race(lambda: borrow(first), lambda: borrow(world.call(route=route)), world.scheduler)
        assert len(loans) == len(set(loans))


def test_a_nested_job_that_meets_its_outer_calls_cancellation_is_cancelled(plain_loop):
    def nest():
        sink = BlockedThread(rig.scheduler, rig.worker)
        job = MapJob(note, snapshot((range(3),)), rig.route, sink, ItemRunner(), chunk_size=1)
        with contextlib.suppress(concurrent.futures.CancelledError):
            sink.run(job)
        this_thread.worker = None

    def note(_):
        late.append(bool(is_cancelled))

    def cancel():
        rig.scheduler.cancel(outer)
        is_cancelled.append(True)

    for race in races():
        rig, late, is_cancelled = Rig(plain_loop), [], []
        outer = rig.worker.current = rig.call()
        race(nest, cancel, rig.scheduler)
        assert sum(late) <= 1


def test_a_call_that_meets_the_monitor_going_to_rest_is_looked_at(plain_loop):
    for race in races():
        rig = Rig(plain_loop)
        rig.world._look()
        race(rig.world._look, rig.world.call, rig.scheduler)
        assert rig.world._next_look < math.inf
