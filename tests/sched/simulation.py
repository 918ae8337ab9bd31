"""The real scheduler, with no threads and a fake clock. It is checked from outside."""

import dataclasses
import math
from collections import Counter, deque

from aiocpu import PowerMode, Topology
from aiocpu._placement.layout import Layout
from aiocpu._placement.settings import Settings
from aiocpu._sched import (
    Admission,
    Call,
    Look,
    Mailbox,
    NestedPermit,
    PhasedJob,
    Request,
    Scheduler,
    Services,
    Sleep,
    SplitJob,
    StreamJob,
    mark_context,
)

from ..support import with_capacities


def machine(big=1, little=0, quota=None, slowness=None):
    topology = Topology.synthetic(big=range(big), little=range(big, big + little))
    topology = with_capacities(topology, slowness) if slowness else topology
    return dataclasses.replace(topology, quota=quota)


class Runner:
    chunk_seconds = 0.002
    is_bold = False

    def is_up_to_date(self, slot):
        return True

    def cut(self, slot):
        pass

    def release(self):
        pass


class Feed(SplitJob):
    admission = Admission.UNBOUNDED
    is_open = True


class Fork(PhasedJob):
    runner = Runner()


class Chain(Fork):
    """Its workers stand by, as a compiled chain's do. None ever hears that it has been followed."""

    def follow(self, slot, former):
        self.allow(slot, math.inf)
        return 0

    def tell(self, slot):
        assert any(permit.slot is slot for permit in slot.route.permits) or self.stopped

    def allow(self, slot, seconds):
        slot.allowance = seconds

    def has_ended(self):
        ended = len(self.sink.ended) == self.total
        return not self.running if self.stopped else ended


class Stream(StreamJob):
    """It stands for its own thread too. Its reader stalls it after every third item."""

    def __init__(self, world, total, route, caller):
        super().__init__(int, (), route, caller, caller, Runner())
        self.world, self.total = world, total
        self.is_awake = self.wants_turn = True
        self.has_started = False
        self.busy_until = 0.0
        self._bell = deque()
        self._steps = self._serve()

    def pass_permit(self, permit):
        self._bell.append(permit)
        self.is_awake = not self.has_closed()

    def stop(self):
        self.stopped = True
        self.pass_permit(None)

    def has_closed(self):
        return self.finished and not self.is_open

    def step(self):
        self.busy_until = self.world.now + next(self._steps)

    def _take_turn(self, last):
        self.wants_turn = True
        permit = self.world.scheduler.begin_stream_chunk(self, last or self.route.permits[0])
        while not self.stopped and (permit is None or permit.slot is not self):
            self.is_awake = bool(self._bell)
            yield 0.0
            permit = self._bell.popleft() if self._bell else None
        return permit

    def _serve(self):
        world, caller, permit, has_permit = self.world, self.sink, None, False
        last = None  # An actor's job gives its last permit back as it finishes.
        for item in range(self.total):
            if not has_permit:
                permit = yield from self._take_turn(permit)
            if self.stopped:
                break
            self.has_started, holder = True, world.holders[permit]
            if self.route.is_auto:
                holder.borrow()
            caller.grants.append([permit.cpu])
            caller.ran[item] += 1
            yield caller.cost(item)
            assert permit.slot is self, "a stream lost its core in its turn"
            holder.seen, holder.loan = None, ()
            world.scheduler.end_loan(permit)
            self.wants_turn = item % 3 != 2 and item + 1 < self.total
            if self.mailbox is not None and item + 1 == self.total:
                last = permit
                break
            has_permit = world.scheduler.end_stream_chunk(permit, 1, goes_on=self.wants_turn)
            yield 0.0 if self.wants_turn else 0.001
        for permit, holder in world.holders.items():
            holder.seen = None if permit.slot is self else holder.seen
        self._close(last)
        self.is_awake = False
        yield 0.0

    def _close(self, last):
        self.world.scheduler.close_stream(self)


class ActorJob(Stream):
    """A call of an actor has one item, and a stream has more. It sleeps until a copy begins it."""

    def __init__(self, world, total, route, caller, actor):
        super().__init__(world, total, route, caller)
        self.mailbox, self.is_endless, self.is_awake = actor.mailbox, total > 1, False
        self.actor = actor

    def pass_permit(self, permit):
        if self.has_started:
            super().pass_permit(permit)
        elif permit is not None:
            self.copy.ring(permit)

    def _close(self, last):
        permit = self.world.scheduler.finish_actor_job(self, last, 1)
        self.actor.threads[self.copy.number].job = None
        self.copy.ring(permit or True)
        self.sink.deliver(None)


class CopyThread:
    """Between jobs. It times out whenever it is told to, and takes a step to clean up."""

    def __init__(self, world, mailbox, copy):
        self.world, self.mailbox, self.copy = world, mailbox, copy
        self.bell, self.busy_until, self.job = deque(), 0.0, None
        self.is_cleaning = False
        copy.ring = self.bell.append

    @property
    def is_awake(self):
        return self.job is None and bool(self.bell or self.is_cleaning)

    def time_out(self):
        if self.job is None and self.copy.is_made and not self.is_cleaning:
            send_away = self.world.scheduler.send_copy_away
            self.is_cleaning = send_away(self.mailbox, self.copy, for_good=False)

    def step(self):
        if self.is_cleaning:
            assert self.copy.job is None, "a copy was given a job as it cleaned up"
            self.is_cleaning = self.copy.is_made = False
            self.world.scheduler.bring_copy_back(self.mailbox, self.copy)
        elif (ring := self.bell.popleft()) is not True:
            self.job = self.copy.begin(ring, self.world.now)
            if self.job is not None:
                self.job.is_awake = self.copy.is_made = True


class Actor:
    def __init__(self, world, copies, max_pending):
        self.mailbox = Mailbox("model", copies, max_pending)
        self.threads = [CopyThread(world, self.mailbox, copy) for copy in self.mailbox.copies]


class Caller:
    """One job's owner, and its sink. ``cost(i)`` is the seconds that item i takes."""

    outlives_loop = runs_callbacks = is_answered = False

    def __init__(self, cost):
        self.cost = cost if callable(cost) else lambda _: cost
        self.job = None
        self.ran = Counter()
        self.ended = []
        self.heard = []
        self.grants = []  # each chunk's CPUs
        self.seconds = 0.0
        self.load = 1.0  # the share of a core that its items use
        self.waits_for = None  # a caller that must be done before its items can end
        self.nests = None  # the caller whose job its first item waits for
        self.submitted_at = self.started_at = None
        self.has_left = self.is_done = self.loop_is_closed = False

    def cancelled(self):
        return self.has_left

    def is_closed(self):
        return self.loop_is_closed

    def expect(self):
        pass

    def deliver(self, receipt):
        self.is_done = self.job.finished
        if isinstance(self.job, SplitJob):
            self.heard += [item for _, results in self.job.take_news() for item in results]

    @property
    def total(self):
        return getattr(self.job, "total", 1)


class Holder:
    """Stands for a worker thread. It runs only when woken, and `step` does its next small thing."""

    def __init__(self, world, permit):
        self.world = world
        self.permit = permit
        self.is_awake = self.is_waking = False
        self.busy_until = 0.0
        self.loan = ()
        self.seen = None  # the slot of the chunk that `World.check` last saw it with
        self._steps = self._serve()
        permit.wake = self._wake
        permit.on_cancel = lambda job: None

    def _wake(self):
        self.world.wakes += not self.is_awake
        self.is_awake = True

    def step(self):
        self.busy_until = self.world.now + next(self._steps)

    def borrow(self):
        world, route = self.world, self.permit.slot.route
        lent = {permit for holder in world.holders.values() for permit in holder.loan}
        busy = {p for p in world.busy() if p.slot is None or not p.slot.job.finished}
        self.loan = world.scheduler.borrow(self.permit)
        # A blocked chunk may have lost its core and its loan.
        if blocked := {permit for permit in world.holders if permit.is_surely_asleep()}:
            busy -= blocked
            lent = {p for h in world.holders.values() if h.permit not in blocked for p in h.loan}
            lent = lent - set(self.loan) | {
                p for o, loan in route.lane.loans.items() if o is not self.permit for p in loan
            }
        assert self.permit.core not in self.loan
        assert set(self.loan) <= set(route.permits) - busy - lent, "a core was lent twice"
        assert len(self.loan) < route.plan.threads
        if self.loan:
            used = [p for p in {*busy, *lent, *self.loan} if p.lane is route.lane and not p.retired]
            assert len(used) <= world.scheduler.router.layout.at_once, "a loan exceeds the quota"
            wanted = {p for _, routes in world.waiting() for other in routes for p in other.permits}
            assert wanted.isdisjoint(self.loan), "a core was lent while work waits for it"
        return self.loan

    def _pieces(self, slot):
        job = slot.job
        for phase, index in job.take_pieces(slot, self.permit, self.world.scheduler):
            earlier = sum(job.counts[:phase])
            assert len(job.sink.ended) >= earlier, "a phase began before the last had ended"
            yield earlier + index

    def _wait_for(self, caller):
        world, guest = self.world, NestedPermit(self.permit, caller.job)
        holder = world.holders[guest] = Holder(world, guest)
        holder.is_awake = True
        world.callers.append(caller)
        world.scheduler.submit_nested(guest)
        while not guest.retired:
            yield 0.001
            assert world.now < 1000, "a nested job never ends"
            if caller.job.finished:
                world.scheduler.dismiss(guest)

    def _serve(self):
        while True:
            slot = self.permit.slot
            if slot is None or slot.has_own_thread:
                self.is_awake = False
                if slot is not None:
                    slot.pass_permit(self.permit)
                yield 0.0
                continue
            if self.world.waking_seconds:
                self.is_waking = True
                yield self.world.waking_seconds
                self.is_waking = False
            if self.permit.is_scout:
                self.world.scheduler.follow_up(self.permit)
            caller, done, began = slot.job.sink, 0, self.world.now
            is_nested = type(self.permit) is NestedPermit
            extras = self.borrow() if slot.route.is_auto and not is_nested else self.permit.helpers
            place = slot.route.places[slot.route.permits[0] if is_nested else self.permit.core]
            caller.grants.append(sorted(permit.cpu for permit in (self.permit, *extras)))
            if isinstance(slot, Call):
                items = [] if slot.is_cancelled() else [0]
                if self.world.scheduler.spills:
                    mark_context(slot)
            elif isinstance(slot.job, Fork):
                items = self._pieces(slot)
            elif not slot.begin(items := list(slot.span), self.world.now):
                items = []
            for item in items:
                assert not caller.is_done, "an item started after its job had finished"
                caller.ran[item] += 1
                caller.seconds += caller.cost(item)
                if caller.started_at is None:
                    caller.started_at = self.world.now
                    if caller.nests is not None:
                        yield from self._wait_for(caller.nests)
                while caller.waits_for and not caller.waits_for.is_done:
                    yield 0.01
                yield caller.cost(item) * 1024 / (place.cpu.capacity or 1024)
                assert not caller.is_done, "a job finished while an item ran"
                done += 1
                caller.ended.append(item)
                if isinstance(slot.job, SplitJob):
                    slot.out.append(item)
            if isinstance(slot.job, Chain) and slot.job.is_dealt_out():
                self.permit.stands_by = True
                yield 0.0002
                self.world.scheduler.stop_standing_by(self.permit)
                done *= self.permit.slot is slot
            self.permit.run_seconds += self.world.now - began
            self.seen, self.loan = None, ()
            self.world.scheduler.end_loan(self.permit)
            scheduler = self.world.scheduler
            finish = scheduler.finish_chunk if self.permit.bit else scheduler.finish_guest_chunk
            finish(self.permit, done)
            yield 0.0


class World:
    def __init__(self, topology, max_pending=None, spill_after=None):
        self.spill_after = spill_after
        self.failing_hires = 0  # how many of the next relief threads cannot start
        self.may_lack_relief = False
        self.other_load = 0  # the cores that threads of libraries use
        self.waking_seconds = 0  # before each chunk
        self.deadlocks = 0
        self.callers_cpu = None
        self._next_look = math.inf
        self._last_look = Look((), {}, True, False, False)
        self.now = 0.0
        self.wakes = self.looks = self._most_late = 0
        self.chores = deque()
        self.callers = []
        self.holders = {}
        self.streams, self.actors, self.actor_jobs = [], [], []
        self.wants_patrols = self.is_drained = False
        self._next_patrol = 0.0
        services = Services(
            post=self.chores.append,
            start_patrols=lambda: setattr(self, "wants_patrols", True),
            look=self._tell_scheduler,
            hire=self._hire,
            on_deadlock=lambda: setattr(self, "deadlocks", self.deadlocks + 1),
            on_drained=lambda: setattr(self, "is_drained", True),
            current_cpu=lambda: self.callers_cpu,
            rouse_monitor=lambda: self._plan_look(0.01),
        )
        self.scheduler = Scheduler(lambda: self.now, services, max_pending, spill_after=spill_after)
        self.configure(topology)

    def _hire(self, permit):
        slot = permit.slot
        if permit not in self.holders and self.failing_hires and slot and not slot.has_own_thread:
            self.failing_hires -= 1
            self.scheduler.give_back(permit)
            self.may_lack_relief = True
            return
        self.holders[permit] = self.holders.get(permit) or Holder(self, permit)
        permit.wake()

    # The monitor

    def _plan_look(self, seconds):
        self._next_look = min(self._next_look, self.now + seconds)

    def _look(self):
        self._next_look = math.inf
        busy = [permit for permit in self.holders if permit.slot is not None]
        busy = [permit for permit in busy if type(permit) is not NestedPermit]
        asleep = {}
        for permit in busy:
            if (caller := permit.slot.job.sink).load <= 0.1:
                began = permit.chunk_began()
                asleep[permit] = Sleep(began, began, is_sure=not caller.load)
        load = self.other_load + sum(permit.slot.job.sink.load for permit in busy)
        has_idle_cores = load < 0.8 * len(self.scheduler.router.main)
        self._last_look = Look((), asleep, has_idle_cores, load < 0.5, False)
        self._tell_scheduler()

    def _tell_scheduler(self):
        self.looks += 1
        begun = {p for p, each in self.holders.items() if p.slot is not None and not each.is_waking}
        if seconds := self.scheduler.review(self._last_look._replace(begun=begun)):
            self._plan_look(seconds)

    def relieved(self):
        return [permit for permit in self.holders if permit.is_relief and permit.slot is not None]

    def configure(self, topology, ranks=None, **settings):
        router = self.scheduler.draft(Layout(topology, Settings(**settings), None), ranks or {})
        for permit in (*router.main.values(), *router.low.values()):
            self.holders[permit] = self.holders.get(permit) or Holder(self, permit)
        self.scheduler.install(router)

    # Work

    def route(self, priority="normal", mode=None, threads=None, native_threads=None, wait=None):
        request = Request(
            mode and PowerMode(mode), threads, None, priority, 0, native_threads, wait
        )
        return self.scheduler.router.route(request)

    def new_call(self, cost=0.001, route=None, load=1.0, nests=None, waits_for=None):
        caller = Caller(cost)
        caller.load, caller.nests, caller.waits_for = load, nests, waits_for
        caller.job = Call(int, (), route or self.route(), caller, caller, Runner())
        return caller

    def new_map(self, total, cost=0.001, route=None, kind=SplitJob, **options):
        caller, route = Caller(cost), route or self.route()
        width = min(route.at_once, total) if kind is SplitJob else route.at_once
        caller.job = kind(
            *(int, route, caller, caller, Runner(), total, width), makes_news=True, **options
        )
        return caller

    def new_fork(self, *counts, cost=0.001, route=None, kind=Fork):
        caller = Caller(cost)
        caller.job = kind(int, route or self.route(), caller, counts)
        caller.job.receipt = caller
        return caller

    def new_stream(self, total, cost=0.001, route=None):
        caller = Caller(cost)
        caller.job = Stream(self, total, route or self.route(), caller)
        return caller

    def open_actor(self, copies=1, max_pending=None):
        self.actors.append(actor := Actor(self, copies, max_pending))
        for copy in actor.mailbox.copies:
            caller = self.new_actor_job(actor)
            caller.job.first_copy, caller.job.admission = copy, Admission.UNBOUNDED
            self.submit(caller)
        while self.step():
            self.check()
        return actor

    def new_actor_job(self, actor, total=1, cost=0.001, route=None, load=1.0):
        caller = Caller(cost)
        caller.load, caller.job = load, ActorJob(self, total, route or self.route(), caller, actor)
        return caller

    def ask(self, *args, **options):
        return self.submit(self.new_actor_job(*args, **options))

    def submit(self, caller):
        caller.submitted_at = self.now
        if isinstance(caller.job, ActorJob):
            self.actor_jobs.append(caller.job)
            self.scheduler.submit_actor_job(caller.job)
        elif isinstance(caller.job, Fork):
            self.scheduler.submit_fork(caller.job)
        elif isinstance(caller.job, Stream):
            self.scheduler.open_stream(caller.job)
            self.streams.append(caller.job)
        elif isinstance(caller.job, Call):
            self.scheduler.submit_call(caller.job)
        else:
            self.scheduler.submit(caller.job)
        if caller not in self.callers:
            self.callers.append(caller)
        return caller

    def call(self, *args, **options):
        return self.submit(self.new_call(*args, **options))

    def map(self, *args, **options):
        return self.submit(self.new_map(*args, **options))

    def fork(self, *args, **options):
        return self.submit(self.new_fork(*args, **options))

    def collect(self, caller):
        if caller.job.has_ended() and self.scheduler.collect(caller.job):
            caller.deliver(None)

    def cancel(self, caller):
        caller.has_left = True
        self.scheduler.cancel(caller.job)

    # Time

    def do_chores(self):
        while self.chores:
            self.chores.popleft()()

    def step(self):
        """Let the next thing happen. Return False if nothing can."""
        self.do_chores()
        copies = [thread for actor in self.actors for thread in actor.threads]
        threads = (
            *self.holders.values(),
            *self.streams,
            *copies,
            *(c.job for c in copies if c.job),
        )
        awake = [each for each in threads if each.is_awake]
        if not awake:
            return False
        holder = min(awake, key=lambda holder: holder.busy_until)
        next_patrol = self._next_patrol if self.wants_patrols else math.inf
        if self._next_look < min(holder.busy_until, next_patrol):
            self.now = max(self.now, self._next_look)
            self._look()
        elif next_patrol < holder.busy_until:
            self.now = max(self.now, self._next_patrol)
            self._next_patrol = self.now + 0.02
            self.wants_patrols = self.scheduler.patrol()
        else:
            self.now = max(self.now, holder.busy_until)
            holder.step()
        return True

    def run(self, seconds=None, until=lambda: False):
        end = None if seconds is None else self.now + seconds
        while (end is None or self.now < end) and not until() and self.step():
            pass

    # What must always hold

    def busy(self):
        running = [permit for permit in self.holders if permit.slot and permit.bit]
        held = [p for permit in running for p in (permit, *permit.helpers)]
        assert len(held) == len(set(held)), "two chunks hold one permit"
        return set(held)

    def waiting(self):
        """Each live job that could use one more worker, with the routes on which it could."""
        running = [permit.slot for permit in self.holders if permit.slot is not None]
        successor = self.scheduler.router.successor
        for caller in self.callers:
            job = caller.job
            if job.finished or job.stopped or self._lacks_a_copy(job):
                continue
            if isinstance(job, Call):
                is_waiting = job not in running and getattr(job, "wants_turn", True)
                routes = [successor(job.route)] if is_waiting else []
            else:
                threads = successor(job.route).at_once
                routes = [
                    successor(slot.route)
                    for slot in job.slots
                    if (slot.has_work() if isinstance(job, Fork) else slot.todo)
                    if slot not in running
                    if slot.entry is not None or job not in job.route.lane.short_handed
                    if slot.route.seat is not None or slot.index < threads
                ]
            if routes:
                yield caller, routes

    @staticmethod
    def _lacks_a_copy(job):
        return job.mailbox is not None and all(c.job is not job for c in job.mailbox.copies)

    def check(self):
        self.do_chores()
        at_once = self.scheduler.router.layout.at_once
        held = self.busy()
        busy = Counter(permit.lane for permit in held)
        waiting = list(self.waiting())
        routes = [route for _, routes in waiting for route in routes]
        idle = [set(route.permits) - held for route in routes]
        for index, route in enumerate(routes):
            # Only other wide work may keep idle permits from it, and their share of the quota.
            kept = [idle[i] for i, other in enumerate(routes) if i != index and other.width > 1]
            kept = set().union(*kept)
            room = at_once - busy[route.lane] - sum(p.lane is route.lane for p in kept)
            has_scout = route.line and any(p.is_scout and p.slot for p in route.permits)
            assert has_scout or min(room, len(idle[index] - kept)) < route.width, "an idle worker"
        assert held or not waiting, "work waits, and nothing runs"
        urgent = [
            route for _, routes in waiting for route in routes if route.request.priority == "high"
        ]
        for permit, holder in self.holders.items():
            slot = permit.slot
            if slot is not None and holder.seen is None:
                is_awake = holder.is_awake or (slot.has_own_thread and slot.is_awake)
                is_awake |= slot.job.mailbox is not None and permit in self._bell_of(slot)
                assert is_awake, "a worker sleeps on its work"
                self._check_start(slot.job.sink)
            if slot is not None and holder.seen is None and permit.is_relief:
                assert not permit.retired, "a retired worker was given work"
                assert slot.route.seat is None, "a piece for one worker went to another"
                assert (
                    len({permit.core, *permit.helpers} & set(slot.route.permits))
                    == slot.route.width
                )
            elif slot is not None and holder.seen is None and permit.bit:
                assert not permit.retired, "a retired worker was given work"
                assert slot.route.router is self.scheduler.router, "a stale route was accepted"
                own = {permit, *permit.helpers}
                assert own <= set(slot.route.permits), "a chunk is outside its mode's cores"
                assert len(own) == slot.route.width
                assert busy[permit.lane] <= at_once, "the quota is exceeded"
                if slot.route.request.priority == "normal" and self.now - slot.queued_at <= 0.02:
                    wanted = {p for route in urgent for p in route.permits if p not in route.faster}
                    assert own.isdisjoint(wanted), "high was passed"
            holder.seen = slot
        census = self.scheduler.census()
        at_work = {p for p in held if p.slot is None or not p.slot.job.finished}
        at_work |= {p for p in self.relieved() if not p.slot.job.finished}
        assert census.running == sum(permit.slot is not None for permit in at_work)
        assert all(counts.busy == (permit in at_work) for permit, counts in census.permits.items())
        live = [c.job for c in self.callers if not (c.job.finished or c.job.stopped)]
        pending = {c.job for c, _ in waiting} | {job for job in live if isinstance(job, Fork)}
        pending |= {job for job in live if job in job.route.lane.short_handed}
        pending |= set(filter(self._lacks_a_copy, live))
        assert census.pending == sum(
            not (isinstance(job, Feed) or getattr(job, "has_started", False)) for job in pending
        )
        self._check_forks(held)
        # A job that was admitted for a relief thread that then failed to start waits after all.
        limit = None if self.may_lack_relief else self.scheduler.max_pending
        late = sum(permit.slot is not None and permit.slot.job.finished for permit in held)
        self._most_late = max(self._most_late, late)  # Admission counts those as free.
        unstarted = Counter(
            job.route.urgency
            for job in pending
            if not (isinstance(job, Feed | ActorJob) or getattr(job, "has_started", False))
        )
        assert limit is None or max(unstarted.values(), default=0) <= limit + self._most_late
        self._check_guests(waiting)
        for actor in self.actors:
            self._check_actor(actor, [job for job in live if job.mailbox is actor.mailbox])
        for caller in self.callers:
            assert caller.is_done == caller.job.finished, "a job finished and was not delivered"
        assert census.streams == sum(not stream.has_closed() for stream in self.streams)

    @staticmethod
    def _bell_of(job):
        return job.actor.threads[job.copy.number].bell

    def _check_actor(self, actor, live):
        copies = actor.mailbox.copies
        holders = [copy.job for copy in copies if copy.job is not None]
        assert len(set(holders)) == len(holders), "a job has two copies"
        assert not any(job.finished for job in actor.mailbox.jobs()), "a job was not let go"
        assert all(thread.job in (None, thread.copy.job) for thread in actor.threads)
        for job in filter(self._lacks_a_copy, live):
            assert not (job.running or job.route.level.holds(job)), "a caller holds a core"
            assert all(copy.job or copy.is_away for copy in copies), "a copy is idle"
            queued = [other for other in holders if not (other.running or other.has_started)]
            assert all(other.route.urgency <= job.route.urgency for other in queued), "passed"

    def _check_start(self, caller):
        limit = caller.job.route.max_wait
        if limit is not None and not (caller.grants or isinstance(caller.job, Feed)):
            began = min(
                p.chunk_began() for p in self.holders if p.slot and p.slot.job is caller.job
            )
            assert caller.submitted_at is None or began <= caller.submitted_at + limit, "too late"

    def _check_guests(self, waiting):
        relieved, scheduler = self.relieved(), self.scheduler
        for lane in {permit.lane for permit in self.holders}:
            assert lane.relief == {permit for permit in relieved if permit.lane is lane}
        if not (scheduler.spills or self.deadlocks):
            assert all(permit.slot.has_own_thread for permit in relieved), "a thread without cause"
        if self.busy():
            assert self._next_look <= self.now + 0.25 + 1e-9, "chunks run, and nobody looks"
        for caller, routes in waiting:
            route = routes[0]
            may_wait = self.may_lack_relief or (route.line and route.has_idle_permit())
            if scheduler.spills and route.seat is None and not may_wait:
                self._check_the_rule(route, [p for p in relieved if p.lane is route.lane])
            if route.max_wait is not None and not (caller.grants or isinstance(caller.job, Feed)):
                assert self.wants_patrols, "a deadline would pass unseen"
        for guest in self.holders:
            if type(guest) is NestedPermit and not guest.retired:
                assert guest.slot is None or guest.slot.job is guest.job, "it ran another's job"
                queued = [slot for slot in getattr(guest.job, "slots", ()) if slot.entry]
                assert guest.slot is not None or not queued, "a worker waits for its own job"

    def _check_the_rule(self, route, relieved):
        """Work waits on this route, so it must not be due a thread."""
        if not route.urgency and any(p.slot and p.slot.route.rank for p in route.permits):
            assert any(not p.slot.route.rank for p in relieved), "high work has no relief"
        is_brisk = any(route.lane.brisk & permit.bit for permit in self.busy() & {*route.permits})
        if self.spill_after == 0 and route.urgency < 2 and not (is_brisk or self.has_wide_work()):
            assert len(relieved) >= 4, "asyncio would have given it a thread"

    def has_wide_work(self):
        return any(caller.job.route.request.native_threads in (2, 3) for caller in self.callers)

    def _check_forks(self, held):
        held = held | {permit for permit in self.holders if permit.slot and not permit.bit}
        on_permits = Counter(permit.slot.job for permit in held if permit.slot is not None)
        on_permits_slots = {permit.slot for permit in held}
        assert not any(
            job.finished for job in set().union(*self.scheduler._dispatcher.pending.counted)
        )
        for lane in {permit.lane for permit in self.holders}:
            assert not lane.short_handed or lane.open_to is None
            assert held or not lane.short_handed, "work is held back, and nothing runs"
            assert not any(job.finished for job in lane.short_handed)
        for job in [caller.job for caller in self.callers if isinstance(caller.job, Fork)]:
            assert job.running == on_permits[job]
            assert (job in job.route.lane.forks) == bool(job.running or not job.finished)
            lane, running = job.route.lane, [s for s in job.slots if s in on_permits_slots]
            if lane.first.queues or lane.second.queues or lane.short_handed:
                assert all(slot.allowance <= 0.002 for slot in running), "a chunk would never end"
            at_once = self.scheduler.router.successor(job.route).at_once
            if job.has_later_phases() and not job.stopped and job not in lane.short_handed:
                assert all(slot.index >= at_once for slot in job.dormant), "a slot is forgotten"
            assert not (job.finished and any(slot.entry for slot in job.slots))

    def check_outcomes(self):
        for caller in self.callers:
            assert caller.is_done
            assert set(caller.ran.values()) <= {1}, "an item ran twice"
            if not (caller.job.stopped or caller.has_left):
                assert len(caller.ran) == caller.total, "an item was lost"
            if isinstance(caller.job, SplitJob):
                assert sorted(caller.heard) == sorted(caller.ran), "a result was lost or repeated"
