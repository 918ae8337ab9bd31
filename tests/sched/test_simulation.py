import collections
import contextlib
import itertools
import random
import sys

import pytest

import aiocpu
from aiocpu._sched import PRIORITIES

from ..support import EXHAUSTIVE, Intrusion, interrupted_at
from .simulation import Chain, Feed, Fork, World, machine

STREAMS_FROM = 75  # The worlds of earlier seeds have none.
ACTORS_FROM = 150


class Chaos:
    """Random operations on one world. Routes are kept, so that some go stale."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.shape = rng.randint(1, 4), rng.randint(0, 3)
        self.slowness = rng.choice([None, 1.2, 4])
        spill_after = rng.choice([0, 0, 0.002, 0.01]) if seed % 7 > 3 else None
        self.world = World(self.topology(), rng.choice([None, None, 0, 3]), spill_after)
        self.waits = [None, 0, 0.004, 0.05] if seed % 4 == 1 else [None]
        self.widths = [None, None, 2, 3, "auto"] if seed % 2 else [None]
        self.routes = [self.world.route(native_threads=self.widths[-1] and 2), self.world.route()]
        self.feeds = []
        # Some worlds have only calls, which keeps them on the express path.
        self.operations = (
            [self.call] * 6 + [self.new_route, self.cancel, self.configure] + [self.step] * 20
        )
        if seed % 3:
            self.operations += [self.map, self.feed, self.fail] + [self.step] * 20
        if seed % 5 > 1:
            self.operations += [self.fork] * 3 + [self.collect] * 6 + [self.step] * 40
        if seed >= STREAMS_FROM:
            self.operations += [self.stream] * 3 + [self.step] * 30
        if seed >= ACTORS_FROM:
            for _ in range(rng.randint(1, 2)):
                self.world.open_actor(rng.randint(1, 3), rng.choice([None, None, 0, 2]))
            self.operations += [self.ask] * 9 + [self.time_out] + [self.step] * 40
        if seed % 7 % 3 == 2:
            self.operations += [self.nest] * 2 + [self.step] * 10
        if spill_after is not None:
            self.operations += [self.block] * 2 + [self.dismiss, self.call_from_a_job, self.load]
        if seed % 11 == 10:
            self.operations += [self.deadlock]
        if spill_after is not None and seed % 4 == 2:
            self.operations += [self.run_out_of_threads]

    def topology(self):
        return machine(
            *self.shape, quota=self.rng.choice([None, None, 1, 2.5]), slowness=self.slowness
        )

    def route(self):
        return self.rng.choice(self.routes[-2:])

    def cost(self):
        slow_from = self.rng.choice([10**9, 10**9, 20])
        seconds = self.rng.choice([1e-6, 1e-4, 0.003])
        return lambda item: 0.01 if item >= slow_from else seconds

    def new_route(self):
        choice = self.rng.choice
        if self.rng.random() < 0.3:
            priority, threads = choice(["high", "normal", "low"]), choice([None, None, 1, 2])
            mode = choice([None, *aiocpu.PowerMode])
            width, wait = choice(self.widths), choice(self.waits)
            self.routes.append(self.world.route(priority, mode, threads, width, wait))

    def submit(self, caller):
        with contextlib.suppress(aiocpu.Overloaded):
            self.world.submit(caller)

    def call(self):
        self.submit(self.world.new_call(self.cost(), self.route()))

    def stream(self):
        self.submit(self.world.new_stream(self.rng.choice([1, 4, 9]), self.cost(), self.route()))

    def new_actor_job(self):
        actor, total = self.rng.choice(self.world.actors), self.rng.choice([1, 1, 1, 5])
        route = self.rng.choice([self.route(), self.world.route(self.rng.choice(PRIORITIES))])
        return self.world.new_actor_job(actor, total, self.cost(), route)

    def ask(self):
        self.submit(self.new_actor_job())

    def time_out(self):
        self.rng.choice(self.rng.choice(self.world.actors).threads).time_out()

    def block(self):
        self.submit(self.world.new_call(self.rng.choice([0.003, 0.05]), self.route(), load=0.0))

    def deadlock(self):
        """A consumer, and then its producer. Whatever is running, both must end."""
        if self.rng.random() < 0.3 and self.world.scheduler.max_pending is None:
            producer = self.world.new_call()
            self.world.call(load=0.0, waits_for=producer)
            self.world.submit(producer)

    def call_from_a_job(self):
        """From one that runs, or from a task that has outlived one."""
        if self.world.callers:
            context = self.rng.choice(self.world.callers[-6:]).job.context
            context.copy().run(self.rng.choice([self.call, self.block, self.map]))

    def load(self):
        """A new relief thread runs an initializer."""
        world = self.world
        for permit in world.relieved()[-1:]:
            slot, holder = permit.slot, world.holders[permit]
            if holder.seen is slot and not (slot.job.sink.grants or slot.has_own_thread):
                world.may_lack_relief, holder.seen = True, None
                world.scheduler.begin_loading(permit)
                world.check()
                world.scheduler.end_loading(permit)

    def dismiss(self):
        for permit in [permit for permit in self.world.holders if permit.is_relief]:
            self.world.scheduler.dismiss(permit)

    def run_out_of_threads(self):
        self.world.failing_hires = self.rng.randint(1, 3)

    def nest(self):
        world, route = self.world, self.route()
        inner = self.rng.choice([world.new_call(route=route), self.new_map(), self.new_fork()])
        inner.nests = self.rng.choice([None, world.new_map(5, route=route)])
        self.submit(world.new_call(self.cost(), self.route(), nests=inner))

    def map(self):
        self.submit(self.new_map())

    def new_map(self):
        options = {
            "chunk_size": self.rng.choice([None, None, 3]),
            "static": self.rng.random() < 0.2,
        }
        total = self.rng.choice([0, 1, 5, 40])
        return self.world.new_map(total, self.cost(), self.route(), **options)

    def new_fork(self):
        counts = [self.rng.choice([1, 2, 9]) for _ in range(self.rng.choice([1, 1, 3]))]
        kind = self.rng.choice([Fork, Chain])
        route = self.route()
        route = route if route.request.native_threads in (None, "auto") else None
        return self.world.new_fork(*counts, cost=self.cost(), route=route, kind=kind)

    def fork(self):
        self.submit(self.new_fork())

    def collect(self):
        for caller in self.world.callers:
            if isinstance(caller.job, Chain) and not caller.is_done:
                self.world.collect(caller)
                if caller.is_done:
                    self.submit(self.world.new_fork(4, route=caller.job.route, kind=Chain))
                    return

    def feed(self):
        if len(self.feeds) < 3:
            self.feeds.append(self.world.new_map(0, self.cost(), self.route(), Feed))
            self.feeds[-1].job.goes_before = [caller.job for caller in self.feeds[:-1]]
        caller = self.rng.choice(self.feeds)
        caller.job.total += self.rng.randint(1, 12)
        self.submit(caller)

    def cancel(self):
        if self.world.callers:
            self.world.cancel(self.rng.choice(self.world.callers[-6:]))

    def fail(self):
        if self.world.callers and self.rng.random() < 0.3:
            job = self.rng.choice(self.world.callers[-6:]).job
            is_first = not (job.finished or job.stopped)
            assert self.world.scheduler.cancel(job, error := OSError()) == is_first
            assert (job.error is error) == is_first

    def configure(self):
        cpus = self.rng.sample(range(sum(self.shape)), self.rng.randint(1, sum(self.shape)))
        self.world.configure(self.topology(), cpus=tuple(cpus), threads=self.rng.randrange(3))

    def step(self):
        self.world.step()

    def play(self, count):
        for _ in range(count):
            self.rng.choice(self.operations)()
            self.world.check()

    def close(self):
        world = self.world
        world.scheduler.close("closed")
        with pytest.raises(aiocpu.RuntimeClosed):
            world.call()
        while world.step():
            world.check()
            threaded = (*world.streams, *world.actor_jobs)
            is_busy = any(p.slot for p in world.holders) or any(job.is_open for job in threaded)
            assert world.is_drained != is_busy
        assert world.is_drained
        for caller in self.feeds:
            assert caller.job.stopped or len(caller.ran) == caller.total
            world.cancel(caller)
        world.check_outcomes()


@pytest.mark.parametrize(
    "seeds", [range(first, first + 15) for first in range(0, 195, 15)], ids=str
)
def test_random_operations_keep_every_invariant(seeds):
    for seed in seeds:
        chaos = Chaos(seed)
        chaos.play(250)
        chaos.close()


@pytest.mark.parametrize("busy", [1, 2])
def test_so_do_they_with_scouts(busy, monkeypatch):
    monkeypatch.setattr("aiocpu._sched.express.calls.BUSY_BEFORE_SCOUTS", busy)
    for seed in range(busy * 3, 195, 6 if EXHAUSTIVE else 18):
        chaos = Chaos(seed)
        chaos.play(250)
        chaos.close()


def test_a_burst_that_one_worker_gets_through_wakes_only_a_few():
    world = World(machine(128))
    callers = [world.call(0) for _ in range(100)]
    first = next(holder for holder in world.holders.values() if holder.is_awake)
    while first.is_awake:
        first.step()
    world.run()
    assert all(each.is_done for each in callers)
    assert world.wakes == 8


@pytest.mark.parametrize("later", ["calls", "a map", "a stream", "a look", "Ctrl-C"])
def test_calls_that_wait_for_a_scout_keep_their_place(later):
    for point in itertools.count():
        world = World(machine(16), spill_after=0 if later == "a look" else None)
        world.waking_seconds = 0.1  # The scout is late.
        route, last = world.route("high"), world.new_call()
        callers = [world.call(1.0, route) for _ in range(15 if later == "Ctrl-C" else 16)]
        if later == "calls":
            world.call(1.0)
        elif later != "Ctrl-C" and later != "a look":
            world.submit((world.new_map if later == "a map" else world.new_stream)(9, 1.0))
        with interrupted_at(point) as interrupt:
            if later == "Ctrl-C":
                world.scheduler.cancel(last.job)
        for scout in [permit for permit in world.holders if permit.is_scout and interrupt.happened]:
            world.scheduler.follow_up(scout)  # before the repair
        world.run(0.9)
        assert all(each.ran or each.job.error for each in callers)
        assert sum(not each.ran for each in callers) <= interrupt.happened  # One was being started.
        if not interrupt.happened:
            break


def test_a_burst_of_long_calls_soon_has_a_core_each():
    world = World(machine(128))
    world.waking_seconds = 1e-4
    callers = [world.call(1.0) for _ in range(100)]
    world.run(until=lambda: all(each.ran for each in callers))
    assert world.now < 10 * world.waking_seconds


@contextlib.contextmanager
def interrupted_at_line(point):
    """Stricter than any signal: before each line of the code that keeps the scheduler's books."""
    intrusion, lines = Intrusion(), itertools.count()

    def trace(frame, event, arg):
        if event == "line" and next(lines) == point:
            intrusion.happened = True
            raise KeyboardInterrupt
        is_bookkeeping = frame.f_code.co_filename.endswith(
            (
                "actors.py",
                "dispatch.py",
                "pending.py",
                "queues.py",
                "relief.py",
                "turns.py",
                "forks.py",
                "permits.py",
            )
        )
        return trace if is_bookkeeping else None

    sys.settrace(trace)
    with contextlib.suppress(KeyboardInterrupt):
        yield intrusion
    sys.settrace(None)


@pytest.mark.parametrize(
    ("interrupted_at", "operation"),
    [
        *itertools.product([interrupted_at], ["call", "map", "fork", "cancel", "resume"]),
        *itertools.product([interrupted_at_line], ["map", "fork", "cancel"]),
        *itertools.product([interrupted_at, interrupted_at_line], ["ask", "withdraw"]),
    ],
)
def test_an_interrupt_anywhere_harms_no_other_job(interrupted_at, operation):
    for seed in (0, 1, 2, 3, 5, 13) if EXHAUSTIVE else (1, 5):
        for point in itertools.count():
            chaos = Chaos(seed + ACTORS_FROM * (operation in ("ask", "withdraw")))
            chaos.play(25)
            world, scheduler = chaos.world, chaos.world.scheduler
            if operation == "ask":
                victim = world.new_actor_job(world.actors[0], route=world.route("high"))
            elif operation == "withdraw":
                jobs = world.actors[0].mailbox.jobs()
                victim = jobs[0].sink if jobs else world.ask(world.actors[0])
                chaos.submit(world.new_actor_job(world.actors[0]))
                world.check()
            elif operation == "fork":
                victim = chaos.new_fork()
            elif operation in ("call", "map"):
                victim = world.new_call(route=chaos.route())
                if operation == "map":
                    victim = world.new_map(9, route=chaos.route())
            else:
                victim = world.map(3, route=chaos.route(), kind=Feed)
                chaos.feeds.append(victim)
                world.check()
                victim.job.total += 5
            spared = [c for c in world.callers if c is not victim and not c.job.stopped]
            with interrupted_at(point) as interrupt:
                (world.cancel if operation in ("cancel", "withdraw") else chaos.submit)(victim)
            if not interrupt.happened:
                break
            world.callers += [victim] * (victim not in world.callers)
            scheduler.cancel(victim.job)  # as its owner does
            world.check()
            assert not any(c.job.stopped for c in spared if c.job.route.max_wait is None)
            scheduler.abort("closed", lambda job: True)
            chaos.close()
        assert point > 2


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize("costs", [(0.002, 0.04), (1e-5, 0.04), (0.03, 0.04), (0.002, 0.02, 0.3)])
def test_equal_maps_share_time(workers, costs):
    world = World(machine(workers))
    callers = [world.map(10**9, cost, chunk_size=max(1, int(0.001 / cost))) for cost in costs]
    world.run(2 if min(costs) < 0.001 else 9)
    for caller in callers:
        assert caller.seconds / workers / world.now == pytest.approx(1 / len(costs), abs=0.05)


@pytest.mark.parametrize(
    ("callers", "cost", "share"),
    [(1, 0.04, 1 / 2), (4, 0.05, 1 / 5), (8, 0.005, 1 / 9), (64, 0.005, 1 / 65), (64, 1e-5, 1 / 2)],
)
def test_a_map_shares_time_with_callers_and_tiny_calls_count_as_one(callers, cost, share):
    world = World(machine())
    bulk, calls = (
        world.map(10**9, 0.002),
        collections.deque(world.call(cost) for _ in range(callers)),
    )
    while world.now < min(10, 10_000 * cost):
        world.run(until=lambda: calls[0].is_done)
        world.callers.remove(calls.popleft())
        calls.append(world.call(cost))
    assert bulk.seconds / world.now == pytest.approx(share, rel=0.25)


def test_a_late_map_gets_its_share_and_no_more():
    world = World(machine())
    early = world.map(10**9, 0.002)
    world.run(3)
    before, late = early.seconds, world.map(10**9, 0.002)
    world.run(0.2)
    assert late.seconds == pytest.approx(early.seconds - before, abs=0.01)


def test_a_call_waits_only_briefly_for_a_map_that_is_behind():
    world = World(machine())
    world.call(10.0)
    world.map(10**9, 0.002)
    world.call(10.0)
    world.run(20.01)
    began, quick = world.now, world.call()
    world.run(until=lambda: quick.is_done)
    assert world.now - began <= 0.105


@pytest.mark.parametrize("is_told", [True, False], ids=["cancelled", "caller left"])
def test_dead_calls_use_no_turn_of_normal_work(is_told):
    world = World(machine())
    world.map(10**9, 0.001, world.route("high"), chunk_size=1)
    for caller in [world.call() for _ in range(200)]:
        caller.has_left = True
        if is_told:
            world.cancel(caller)
    live = world.call()
    world.run(until=lambda: live.is_done)
    assert 0.02 < world.now < 0.025


def test_normal_work_takes_one_turn_in_nine_from_high_work():
    world = World(machine())
    high = world.map(10**9, 0.01, world.route("high"), chunk_size=1)
    normal = world.map(10**9, 0.01, chunk_size=1)
    world.run(9)
    assert high.seconds / normal.seconds == pytest.approx(8, abs=0.1)


def test_a_narrowed_map_widens_again():
    world = World(machine(3))
    world.map(10**9)
    for threads in (1, 0, 2, 3):
        world.configure(machine(3), threads=threads)
        world.run(0.1)
        assert world.scheduler.census().running == (threads or 3)


def test_a_stale_route_runs_where_its_request_now_leads():
    world = World(machine(2))
    stale = world.route()
    world.configure(machine(2), cpus=(1,))
    for caller in (world.call(route=stale), world.map(3, route=stale)):
        assert [p.cpu for p in world.holders if p.slot and p.slot.job is caller.job] in ([1], [])
    world.check()
    world.run()
    world.check_outcomes()


def test_a_map_whose_loop_has_closed_is_dropped_with_an_error():
    world = World(machine(2))
    caller = world.map(10**9)
    world.run(0.1)
    caller.loop_is_closed = True
    world.run(0.1)
    assert caller.is_done
    assert "loop was closed" in str(caller.job.error)


def test_a_call_that_keeps_losing_its_copy_is_owed_a_turn():
    world = World(machine())
    actor = world.open_actor()
    for _ in range(500):
        world.call()
    normal = world.ask(actor)
    for _ in range(12):
        urgent = world.ask(actor, route=world.route("high"))
        world.run(0.01)
        assert urgent.is_done
    assert normal.is_done


def test_an_urgent_call_takes_the_copy_from_one_that_waits_for_a_core():
    world = World(machine())
    actor = world.open_actor()
    for _ in range(100):
        world.call(0.01)
    normal, urgent = world.ask(actor), world.ask(actor, route=world.route("high"))
    began = world.now
    world.run(until=lambda: urgent.is_done)
    assert world.now - began == pytest.approx(0.011)
    assert not normal.ran


@pytest.mark.parametrize(("priority", "turns"), [("normal", 8), ("low", 50)])
def test_urgent_callers_of_an_actor_do_not_starve_the_others(priority, turns):
    world = World(machine())
    actor = world.open_actor()
    urgent = [world.ask(actor, cost=0.01, route=world.route("high")) for _ in range(200)]
    other = world.ask(actor, route=world.route(priority))
    world.run(until=lambda: other.is_done)
    assert turns <= sum(each.is_done for each in urgent) <= turns + 1
