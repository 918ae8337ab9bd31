"""`runtime.actor`. What holds on a thread and in a companion alike is tested on both."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import os
import random
import signal
import sqlite3
import threading
import time
import types
import weakref

import pytest

import aiocpu

from ..support import (
    PATIENCE,
    cancelled,
    cpu,
    linux_only,
    mask,
    needs_pins,
    needs_thread_clocks,
    os_priority,
    own_threads,
    run_script,
    started,
    turns,
    until,
)

both = pytest.mark.parametrize("isolate", [False, True], ids=["thread", "companion"])


def connect(path):
    """SQLite refuses any use of a connection from another thread, and that includes closing it."""
    connection = sqlite3.connect(path)
    connection.execute("create table if not exists log (entry)")
    yield connection
    connection.execute("insert into log values ('closed')")
    connection.commit()
    connection.close()


def add(connection, entry):
    connection.execute("insert into log values (?)", [entry])


def entries(connection):
    for (entry,) in connection.execute("select entry from log"):
        yield entry


def saved(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return list(entries(connection))


@pytest.fixture
def database(tmp_path):
    return functools.partial(connect, tmp_path / "db")


def whoami(instance):
    return os.getpid(), threading.get_ident(), id(instance)


def call(instance, fn, *args):
    return fn(*args)


def forever(instance):
    try:
        while True:
            yield len(instance)
    finally:
        instance.append("unwound")


def actor_threads():
    return [name for name in own_threads() if "actor" in name]


# Owning an object


@both
async def test_sqlite_is_made_used_and_closed_on_one_thread(runtime, database, isolate):
    async with runtime.actor(database, isolate=isolate) as db:
        modes = ["high", "low", None] * 10
        await asyncio.gather(*(db.run(add, i, mode=mode) for i, mode in enumerate(modes)))
        async with db.stream(entries, buffer=2) as rows:
            assert sorted([row async for row in rows]) == [*range(30)]
        assert ((await db.run(whoami))[0] != os.getpid()) == isolate
    assert saved(*database.args)[30:] == ["closed"]
    assert not actor_threads()


class Fragile:
    """Two calls at once would lose a count."""

    def __init__(self):
        self.count, self.home = 0, threading.get_ident()

    def bump(self):
        assert threading.get_ident() == self.home
        count = self.count
        time.sleep(0)
        self.count = count + 1
        return whoami(self), self.count


@both
async def test_each_copy_takes_one_call_at_a_time(runtime, isolate):
    async with runtime.actor(Fragile, copies=3, isolate=isolate) as model:
        assert (model.stats().live, model.stats().calls) == (3, 0)
        answers = await asyncio.gather(*(model.run(Fragile.bump) for _ in range(200)))
    for copy in {who for who, _ in answers}:
        counts = [count for who, count in answers if who == copy]
        assert sorted(counts) == [*range(1, len(counts) + 1)]


@both
async def test_a_factory_knows_which_copy_it_makes(runtime, isolate):
    def where():
        return aiocpu.current_worker().index, aiocpu.current_worker().count

    def repeat(instance):
        while True:
            yield instance

    async with (
        runtime.actor(where, copies=2, isolate=isolate) as actor,
        actor.stream(repeat) as one,
        actor.stream(repeat) as other,
    ):
        assert {await anext(one), await anext(other)} == {(0, 2), (1, 2)}


@both
async def test_an_error_fails_its_own_call_and_the_object_stays(runtime, isolate):
    async with runtime.actor(list, isolate=isolate) as actor:
        await actor.run(list.append, 1)
        with pytest.raises(IndexError):
            await actor.run(list.pop, 5)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await actor.run(lambda _: next(iter(())))
        with pytest.raises(TypeError, match=r"actor\.stream"):
            await actor.run(forever)
        assert await actor.run(list.copy) == [1]


@both
@pytest.mark.parametrize("wrap", [contextlib.contextmanager, lambda fn: lambda: fn()])
async def test_other_ways_to_write_a_factory_that_cleans_up(runtime, tmp_path, isolate, wrap):
    def factory():
        yield [7]
        (tmp_path / "clean").touch()

    async with runtime.actor(wrap(factory), isolate=isolate) as actor:
        assert await actor.run(list.pop) == 7
    assert (tmp_path / "clean").exists()


async def test_a_factory_has_its_blocks_context_and_a_call_its_callers(runtime):
    who = contextvars.ContextVar("who")

    def factory():
        token = who.set(f"made by {who.get()}")
        yield who.get()
        who.reset(token)

    who.set("the owner")
    async with runtime.actor(factory, idle_timeout=0) as actor:
        who.set("a caller")
        await until(lambda: not actor.stats().live)
        assert await actor.run(lambda made: (made, who.get())) == ("made by the owner", "a caller")


@both
async def test_a_factory_that_fails_fails_the_block_and_the_others_clean_up(
    runtime, tmp_path, isolate
):
    def factory():
        (tmp_path / "taken").mkdir()  # Whichever copy comes second fails.
        yield
        (tmp_path / "clean").touch()

    with pytest.raises(FileExistsError):
        async with runtime.actor(factory, copies=2, isolate=isolate):
            pytest.fail("it was entered")
    assert (tmp_path / "clean").exists()
    assert not (actor_threads() or runtime.stats().actors)


async def test_no_further_copy_is_made_after_one_has_failed(runtime):
    def factory():
        tries.append(1)
        raise OSError("no such model")

    tries = []
    with pytest.raises(OSError, match="no such model"):
        await runtime.actor(factory, copies=4).__aenter__()
    assert tries == [1]


async def test_a_factorys_error_is_raised_even_before_every_copy_is_asked_for(runtime, monkeypatch):
    def submit_and_wait(job):
        submit(job)
        while not job.finished:
            time.sleep(0.001)

    scheduler = runtime._session.pool().scheduler
    submit = scheduler.submit_actor_job
    monkeypatch.setattr(scheduler, "submit_actor_job", submit_and_wait)
    with pytest.raises(ZeroDivisionError):
        await runtime.actor(lambda: 1 / 0, copies=2).__aenter__()


async def test_a_factory_may_wait_for_an_actor_that_has_timed_out(runtime):
    def factory():
        return asyncio.run_coroutine_threadsafe(inner.run(len), loop).result(PATIENCE)

    loop = asyncio.get_running_loop()
    async with runtime.actor(lambda: "abc", idle_timeout=0) as inner:
        await until(lambda: not inner.stats().live)
        async with runtime.actor(factory) as outer:
            assert await outer.run(abs) == 3


@pytest.mark.parametrize("options", [{"timeout": 0.2}, {"kill_on_cancel": True}], ids=str)
async def test_an_isolated_clean_up_that_hangs_is_killed(runtime, options):
    def factory():
        yield
        time.sleep(4 * PATIENCE)

    began = time.monotonic()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit, runtime.actor(factory, isolate=True, **options):
            if "kill_on_cancel" in options:
                limit.reschedule(asyncio.get_running_loop().time())
    assert time.monotonic() - began < 2 * PATIENCE


@both
async def test_a_clean_up_that_fails_is_raised_unless_another_error_is(runtime, isolate, caplog):
    def factory():
        yield
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        async with runtime.actor(factory, isolate=isolate):
            pass
    assert not caplog.text
    with pytest.raises(KeyError):
        async with runtime.actor(factory, isolate=isolate):
            raise KeyError
    assert "disk full" in caplog.text


@pytest.mark.parametrize(("count", "message"), [(0, "without yielding"), (2, "yielded twice")])
async def test_a_factory_yields_once(runtime, count, message):
    def factory():
        yield from range(count)

    with pytest.raises(RuntimeError, match=message):
        async with runtime.actor(factory):
            pass


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        ([], {}, "not callable"),
        (asyncio.sleep, {}, "async function"),
        (connect, {}, "functools.partial"),
        (list, {"copies": 0}, "copies"),
        (list, {"copies": 10**9}, "limit is 1,024"),
        (list, {"idle_timeout": -1}, "idle_timeout"),
        (list, {"timeout": 1}, "needs isolate=True"),
        (list, {"replicas": 2}, "copies"),
    ],
)
async def test_bad_arguments(runtime, factory, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        runtime.actor(factory, **options)


async def test_it_works_only_inside_its_block(runtime):
    actor = runtime.actor(list)
    with pytest.raises(aiocpu.RuntimeClosed, match="not open"):
        await actor.run(len)
    async with actor:
        with pytest.raises(TypeError, match=r"runtime\.actor"):
            await actor.run(len, isolate=True)
    with pytest.raises(aiocpu.RuntimeClosed, match="not open"):
        await actor.run(len)
    with pytest.raises(RuntimeError, match="entered before"):
        await actor.__aenter__()


# Timing out and crashing


@both
async def test_an_idle_copy_is_cleaned_up_and_made_again(runtime, database, isolate):
    async with runtime.actor(database, idle_timeout=0.01, isolate=isolate) as db:
        await until(lambda: not db.stats().live)
        assert saved(*database.args) == ["closed"]
        assert await db.run(lambda connection: list(entries(connection))) == ["closed"]
        assert db.stats().starts == 2
    assert saved(*database.args) == ["closed"] * 2


async def test_an_idle_object_is_freed_even_if_it_is_in_a_cycle(runtime):
    def factory():
        model = Fragile()
        model.itself = model
        made.append(weakref.ref(model))
        return model

    made = []
    gc.disable()
    try:
        async with runtime.actor(factory, idle_timeout=0) as actor:
            await until(lambda: not actor.stats().live)
            assert made[0]() is None
    finally:
        gc.enable()


async def test_a_call_that_comes_during_a_clean_up_waits_for_a_new_object(runtime, gate):
    def factory():
        yield []
        gate()

    async with runtime.actor(factory, idle_timeout=0) as actor:
        await gate.reached()
        task = await started(actor.run(len))
        assert (actor.stats().pending, runtime.stats().running) == (1, 0)
        gate.open()
        assert await task == 0


async def test_a_light_load_keeps_to_one_copy_so_that_the_others_can_time_out(runtime):
    async with runtime.actor(object, copies=3) as actor:
        assert len({await actor.run(whoami) for _ in range(30)}) == 1


async def test_a_factory_that_fails_later_fails_one_call(runtime):
    def factory():
        if outcome := outcomes.pop():
            raise outcome
        return []

    outcomes = [None, OSError("once"), None]
    async with runtime.actor(factory, idle_timeout=0) as actor:
        await until(lambda: not actor.stats().live)
        with pytest.raises(OSError, match="once"):
            await actor.run(len)
        assert await actor.run(len) == 0


@pytest.mark.parametrize(
    ("fn", "args", "options", "error"),
    [
        (os._exit, [3], {}, aiocpu.WorkerCrashed),
        (time.sleep, [PATIENCE], {"timeout": 0.05}, TimeoutError),
    ],
)
async def test_a_crash_fails_one_call_and_the_copy_is_made_again(runtime, fn, args, options, error):
    async with runtime.actor(list, isolate=True) as actor:
        await actor.run(list.append, 1)
        doomed, later = actor.run(call, fn, *args, **options), actor.run(len)
        outcomes = await asyncio.gather(doomed, later, return_exceptions=True)
        assert (type(outcomes[0]), outcomes[1], actor.stats().starts) == (error, 0, 2)


async def test_a_companion_that_was_killed_while_idle_is_made_again(runtime, caplog):
    async with runtime.actor(list, isolate=True) as actor:
        pid, *_ = await actor.run(whoami)
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        assert (await actor.run(whoami))[0] != pid
    assert "made again" in caplog.text


async def test_its_companion_is_its_own_and_is_never_replaced(pair):
    async with (
        aiocpu.Runtime(topology=pair, max_companion_items=1) as runtime,
        runtime.actor(list, isolate=True) as actor,
    ):
        pid, *_ = await actor.run(whoami)
        others = await runtime.parallel_map(whoami, range(3), isolate=True)
        assert pid not in [each[0] for each in others]
        assert (await actor.run(whoami))[0] == pid


async def test_a_change_to_an_isolated_argument_is_not_lost_in_silence(runtime):
    async with runtime.actor(list, isolate=True) as actor:
        await actor.run(list.append, [1])
        with pytest.raises(ValueError, match="changed its argument"):
            await actor.run(lambda _, out: out.append(1), [])


async def test_isolated_copies_do_not_repeat_the_parents_draws(runtime):
    rng = random.Random(0)
    async with runtime.actor(lambda: rng, copies=2, isolate=True) as actor:
        with pytest.raises(ValueError, match="draws repeat"):
            await actor.run(lambda own: own.random())


@both
def test_a_scripts_globals_and_class_attributes_last_until_the_script_changes_them(isolate):
    source = """
        import asyncio, sys, aiocpu

        class Tally:
            seen = 0

            def add(self):
                self.seen += 1

        CACHE, TALLY, LOADED, SCALE = {}, Tally(), None, 1

        class Model:
            weights = None
            calls = 0

            def __init__(self):
                global LOADED
                Model.weights, LOADED = [2], "loaded"

            def put(self, key):
                CACHE[key] = Model.calls = Model.calls + 1
                TALLY.add()

        def report(model, other):
            return isinstance(other, Model), Model.weights, LOADED, CACHE, TALLY.seen * SCALE

        async def main():
            global SCALE
            async with aiocpu.Runtime() as runtime:
                async with runtime.actor(Model, isolate=sys.argv[1] == "True") as actor:
                    for SCALE in (1, 10):
                        await actor.run(Model.put, SCALE)
                        print(*await actor.run(report, Model.__new__(Model)))

        asyncio.run(main())
    """
    assert run_script(source, isolate).splitlines() == [
        "True [2] loaded {1: 1} 1",
        "True [2] loaded {1: 1, 10: 2} 20",
    ]


@both
def test_any_change_by_the_script_arrives_and_nothing_else_is_taken_for_one(isolate):
    source = """
        import asyncio, sys, numpy as np, aiocpu

        class Kind:
            number = 1

        def multiplier():
            factor = 1
            def set_factor(new):
                nonlocal factor
                factor = new
            return [lambda x: x * factor], set_factor

        TIMES, set_factor = multiplier()
        PLUS, IS_PAUSED = [lambda x: x + 1], False
        SHARED, KINDS = [0, aiocpu.share(np.zeros(4))], [0, {Kind() for _ in range(30)}]

        def pause(_):
            global IS_PAUSED
            IS_PAUSED = True

        def report(_):
            SHARED[0] += 1
            KINDS[0] += 1
            return SHARED[0], KINDS[0], IS_PAUSED, PLUS[0](1), TIMES[0](1), Kind.number

        async def main():
            global PLUS, IS_PAUSED, Kind
            async with aiocpu.Runtime() as runtime:
                async with runtime.actor(list, isolate=sys.argv[1] == "True") as actor:
                    await actor.run(pause)
                    IS_PAUSED = True
                    print(*await actor.run(report))
                    PLUS, IS_PAUSED = [lambda x: x + 10], False
                    set_factor(5)
                    class Kind:
                        number = 2
                    print(*await actor.run(report))

        asyncio.run(main())
    """
    assert run_script(source, isolate).splitlines() == ["1 1 True 2 1 1", "2 2 False 11 5 2"]


def test_the_parents_value_of_a_global_is_not_seen_even_while_a_call_arrives():
    source = """
        import asyncio, aiocpu

        MODEL = None

        def load():
            global MODEL
            MODEL = "loaded"

        def peek():
            return MODEL

        class Peeker:  # It looks as it is unpickled, as one of the actor's threads could.
            def __reduce__(self):
                return peek, ()

        async def main():
            async with aiocpu.Runtime() as runtime, runtime.actor(load, isolate=True) as actor:
                print(await actor.run(lambda _, seen: seen, Peeker()))

        asyncio.run(main())
    """
    assert run_script(source) == "loaded"


def test_a_generator_is_lent_as_an_argument_and_refused_as_a_global():
    source = """
        import asyncio, random, aiocpu

        RNG = random.Random(0)

        class Options:
            size = 3

        def keep(functions):
            functions.append(lambda: RNG.random())

        async def main():
            async with aiocpu.Runtime() as runtime, runtime.actor(list, isolate=True) as actor:
                drawn = await actor.run(lambda _, r, __: r.random(), random.Random(1), Options())
                assert drawn == random.Random(1).random()
                await actor.run(keep)
                try:
                    await actor.run(lambda functions: functions[0]())
                except ValueError as error:
                    print(error)

        asyncio.run(main())
    """
    assert "the draws repeat" in run_script(source)


# Whose turn it is


async def test_callers_wait_by_priority_and_hold_no_core(runtime, gate):
    async with runtime.actor(list) as actor:
        tasks = [await started(actor.run(call, gate))]
        await gate.reached()
        for name in ("low", "normal", "high") * 2:
            with runtime.power(priority=name):
                tasks.append(await started(actor.run(list.append, name)))
        stats = runtime.stats()
        assert (stats.pending, stats.running, stats.streams) == (6, 1, 0)
        assert [queue.depth for queue in stats.queues.values()] == [2, 2, 2]
        assert (stats.actors[0].pending, stats.actors[0].busy) == (6, 1)
        assert await runtime.parallel_map(abs, [-1, -2]) == [1, 2]
        gate.open()
        await asyncio.gather(*tasks)
        assert await actor.run(list.copy) == ["high"] * 2 + ["normal"] * 2 + ["low"] * 2
        assert actor.stats().calls == 8
        assert actor.stats().wait_seconds > actor.stats().max_wait_seconds > 0


@needs_pins
@both
async def test_a_call_is_placed_like_any_other(duo, isolate):
    big, little = duo.topology.allowed
    async with duo.actor(list, isolate=isolate) as actor:
        assert await actor.run(mask, mode="low") == {little}
        with duo.power("high"):
            assert await actor.run(mask) == {big}
        assert await actor.run(lambda _: aiocpu.current_worker().cpus) == (big, little)
        assert await actor.run(lambda _: aiocpu.current_worker().cpus, native_threads=1) in [
            (big,),
            (little,),
        ]


@needs_pins
async def test_it_keeps_to_the_cpus_of_its_option_or_its_block(runtime):
    last = runtime.topology.allowed[-1]
    async with contextlib.AsyncExitStack() as stack:
        actors = [await stack.enter_async_context(runtime.actor(mask, cpus=[last]))]
        with runtime.power(cpus=[last]):
            actors.append(await stack.enter_async_context(runtime.actor(mask)))
        for actor in actors:
            assert await actor.run(lambda made_on: (made_on, mask(), cpu())) == (
                {last},
                {last},
                last,
            )


@linux_only
async def test_only_its_own_options_lower_its_threads(runtime):
    async with runtime.actor(list) as actor, runtime.actor(list, priority="low") as low:
        assert await actor.run(os_priority, mode="low") == os_priority()
        assert await low.run(os_priority) < os_priority()


@needs_thread_clocks
@pytest.mark.parametrize("stall_seconds", [0.01])
async def test_a_copy_that_waits_for_its_device_frees_its_core(solo, caplog):
    everyone = threading.Barrier(4)
    async with solo.actor(list, copies=3) as queues:
        waits = [queues.run(call, everyone.wait, PATIENCE) for _ in range(3)]
        await asyncio.gather(*waits, solo.run(everyone.wait, PATIENCE))
        assert not caplog.text  # which would tell of a deadlock


async def test_a_call_may_use_the_runtime(solo):
    async with solo.actor(list) as actor:
        assert await actor.run(call, solo.blocking.parallel_map, abs, [-1, -2]) == [1, 2]


async def test_other_loops_may_call_it(runtime):
    async with runtime.actor(Fragile) as actor:
        calls = (asyncio.to_thread(asyncio.run, actor.run(Fragile.bump)) for _ in range(5))
        assert sorted(count for _, count in await asyncio.gather(*calls)) == [1, 2, 3, 4, 5]


async def test_it_outlasts_a_change_of_cores(runtime):
    async with runtime.actor(Fragile) as actor:
        calls = asyncio.gather(*(actor.run(Fragile.bump) for _ in range(300)))
        for each in runtime.topology.allowed:
            await runtime.reconfigure(cpus=[each])
            assert await actor.run(cpu) == each
        assert [count for _, count in await calls] == [*range(1, 301)]


# Streams


@both
async def test_a_stream_keeps_its_copy_but_no_core_and_unwinds_there(runtime, isolate):
    async with runtime.actor(list, isolate=isolate) as actor:
        async with actor.stream(forever, buffer=1) as items:
            assert await anext(items) == 0
            waiting = await started(actor.run(list.copy))
            await until(lambda: not runtime.stats().running)
            assert (waiting.done(), runtime.stats().pending) == (False, 1)
        assert await waiting == ["unwound"]


@both
async def test_a_streams_error_comes_after_its_items(runtime, isolate):
    def fail(_):
        yield from (None, 0, ())
        raise KeyError("late")

    async with runtime.actor(list, isolate=isolate) as actor:
        async with actor.stream(fail) as items:
            assert [await anext(items) for _ in range(3)] == [None, 0, ()]
            with pytest.raises(KeyError, match="late"):
                await anext(items)
        with pytest.raises(TypeError, match="gave no items"):
            async with actor.stream(len) as items:
                await anext(items)


async def test_a_caller_that_holds_every_copy_is_told_so(default):
    async with default.actor(lambda: [1, 2]) as actor, actor.stream(iter) as items:
        with pytest.raises(RuntimeError, match="holds every copy"):
            await actor.run(len)
        assert [each async for each in items] == [1, 2]
        assert await actor.run(len) == 2
        with pytest.raises(RuntimeError, match="holds every copy"):
            await actor.run(lambda _: asyncio.run(actor.run(len)))


async def test_so_is_one_that_waits_through_another_task(runtime, monkeypatch):
    monkeypatch.setattr("aiocpu.streams._actors.holders.UNREAD_SECONDS", 0.01)
    async with runtime.actor(list) as actor, actor.stream(forever):
        with pytest.raises(RuntimeError, match="holds every copy"):
            await asyncio.gather(actor.run(len))


async def test_a_stream_that_is_being_read_is_not_taken_for_that(runtime, monkeypatch):
    def emit_from_a_thread(_):
        emit = aiocpu.current_worker().emit
        thread = threading.Thread(target=lambda: [emit(number) for number in range(5)])
        thread.start()
        thread.join()

    looks = []  # The test decides when each one's time is up.
    loop = types.SimpleNamespace(call_later=lambda _, *look: looks.append(look))
    fake = types.SimpleNamespace(current_task=asyncio.current_task, get_running_loop=lambda: loop)
    monkeypatch.setattr("aiocpu.streams._actors.holders.asyncio", fake)
    async with runtime.actor(list) as actor:
        stream = actor.stream(emit_from_a_thread, buffer=1)
        async with stream as items:
            producer, call = stream._reader.job, asyncio.ensure_future(actor.run(len))
            for number in range(3):
                await until(lambda: looks and producer.blocked and producer.ready)
                assert await anext(items) == number
                await until(lambda: producer.blocked and producer.ready)
                look, *args = looks.pop()
                look(*args)
                assert looks
            assert [each async for each in items] == [3, 4]
        assert await call == 0


async def test_a_break_does_not_cost_an_isolated_object(runtime):
    def slowly(_):
        while True:
            yield time.sleep(0.02)

    async with runtime.actor(list, isolate=True, kill_on_cancel=True) as actor:
        async with actor.stream(slowly) as items:
            await anext(items)
        assert (await actor.run(len), actor.stats().starts) == (0, 1)


# Cancellation and overload


@pytest.mark.parametrize("waits_for", ["a copy", "a core"])
@pytest.mark.parametrize("is_stream", [False, True])
async def test_a_cancelled_caller_that_waits_never_runs(solo, waits_for, is_stream):
    def spin():
        while not may_end.is_set():
            has_begun.set()

    async def ask():
        if not is_stream:
            return await actor.run(list.append, "ran")
        async with actor.stream(forever):
            pytest.fail("it was entered")

    has_begun, may_end = threading.Event(), threading.Event()
    async with solo.actor(list) as actor:
        first = await started(actor.run(call, spin) if waits_for == "a copy" else solo.run(spin))
        try:
            await until(has_begun.is_set)
            doomed, later = await started(ask()), await started(actor.run(list.copy))
            doomed.cancel()
            await cancelled(doomed)
        finally:
            may_end.set()
        assert (await first, await later) == (None, [])


@needs_thread_clocks
@pytest.mark.parametrize("stall_seconds", [0.01])
@pytest.mark.parametrize("abandon", [False, True])
async def test_cancelling_a_running_call_waits_for_it_and_the_copy_stays_taken(solo, gate, abandon):
    def hold(_):
        aiocpu.current_worker().on_cancel(told.set)
        gate()

    told = threading.Event()
    async with solo.actor(list, abandon_on_cancel=abandon) as actor:
        task = await started(actor.run(hold))
        await gate.reached()
        await solo.run(int)  # The call has slept, and has given its core up.
        task.cancel()
        later = await started(actor.run(len))
        await turns()
        assert (told.is_set(), task.done(), later.done()) == (True, abandon, False)
        gate.open()
        await cancelled(task)
        assert await later == 0


async def test_kill_on_cancel_costs_the_object(runtime, tmp_path):
    def hang(_):
        (tmp_path / "begun").touch()
        time.sleep(2 * PATIENCE)

    async with runtime.actor(list, isolate=True, kill_on_cancel=True) as actor:
        task = await started(actor.run(hang))
        await until((tmp_path / "begun").exists)
        task.cancel()
        await cancelled(task)
        assert (await actor.run(len), actor.stats().starts) == (0, 2)


async def test_max_pending_counts_its_own_callers_by_priority(pair, gate):
    async with (
        aiocpu.Runtime(topology=pair, max_pending=1) as runtime,
        runtime.actor(list, name="model") as actor,
    ):
        tasks = [await started(actor.run(call, gate))]
        await gate.reached()
        tasks.append(await started(actor.run(len)))
        with pytest.raises(aiocpu.Overloaded, match="actor model"):
            await actor.run(len)
        with pytest.raises(aiocpu.Overloaded):
            await actor.stream(forever).__aenter__()
        tasks.append(await started(actor.run(len, priority="high")))
        assert await asyncio.gather(runtime.run(int), runtime.run(int)) == [0, 0]
        assert actor.stats().rejected == runtime.stats().rejected == 2
        gate.open()
        await asyncio.gather(*tasks)


async def test_a_caller_that_loops_is_not_refused_for_its_own_last_call(runtime):
    async with runtime.actor(list, max_pending=0) as actor:
        with runtime.power(max_queue_wait=0):
            assert [await actor.run(len) for _ in range(200)] == [0] * 200


async def test_max_queue_wait_covers_the_wait_for_a_copy(runtime, gate):
    async with runtime.actor(list) as actor:
        first = await started(actor.run(call, gate))
        with runtime.power(max_queue_wait=0.01):
            with pytest.raises(aiocpu.Overloaded, match="max_queue_wait"):
                await actor.run(list.append, 1)
            with pytest.raises(aiocpu.Overloaded):
                await actor.stream(forever).__aenter__()
        gate.open()
        await first
        assert (await actor.run(len), actor.stats().rejected) == (0, 2)


async def test_a_call_keeps_nothing_alive(runtime):
    class Big:
        def __del__(self):
            freed.append(1)

    freed = []
    async with runtime.actor(list) as actor:
        gc.disable()
        try:
            await actor.run(lambda _, big: Big(), Big())
            await until(lambda: len(freed) == 2)
        finally:
            gc.enable()


# Closing


@pytest.mark.parametrize("closes", ["the actor", "the runtime"])
async def test_closing_runs_the_accepted_calls_and_then_cleans_up(runtime, database, gate, closes):
    async with runtime.actor(database) as db:
        tasks = [await started(db.run(call, gate))]
        tasks += [await started(db.run(add, i)) for i in range(3)]
        leave = db.__aexit__(None, None, None) if closes == "the actor" else runtime.aclose()
        closing = await started(leave)
        with pytest.raises(aiocpu.RuntimeClosed):
            await db.run(add, "late")
        gate.open()
        await asyncio.gather(closing, *tasks)
        assert saved(*database.args) == [0, 1, 2, "closed"]
        assert not actor_threads()


async def test_a_restarted_runtime_does_not_revive_it(runtime):
    async with runtime.actor(list) as actor:
        await runtime.aclose()
        await runtime.start()
        with pytest.raises(aiocpu.RuntimeClosed):
            await actor.run(len)


@pytest.mark.parametrize("when", ["in the block", "as it is left"])
async def test_a_cancelled_block_fails_the_calls_that_wait(runtime, database, gate, when):
    async def own():
        async with runtime.actor(database) as db:
            tasks.extend([await started(db.run(call, gate)), await started(db.run(add, 1))])
            await asyncio.sleep(PATIENCE if when == "in the block" else 0)

    tasks, owner = [], asyncio.create_task(own())
    await gate.reached()
    await until(lambda: tasks)
    await turns()
    owner.cancel()
    with pytest.raises(aiocpu.RuntimeClosed):
        await tasks[1]
    assert not owner.done()
    gate.open()
    await cancelled(owner)
    await asyncio.gather(tasks[0], return_exceptions=True)
    assert saved(*database.args) == ["closed"]


async def test_cancelling_its_start_waits_for_the_factory_and_cleans_up(runtime, gate):
    def factory():
        yield gate("made")
        gate("cleaned")

    task = await started(runtime.actor(factory).__aenter__())
    await gate.reached()
    task.cancel()
    await turns()
    gate.open()
    await cancelled(task)
    assert (gate.passed, actor_threads()) == (["made", "cleaned"], [])


@pytest.mark.parametrize("closes", ["the actor", "the runtime"])
async def test_a_stream_that_nobody_reads_does_not_hold_up_closing(runtime, monkeypatch, closes):
    monkeypatch.setattr("aiocpu.streams._actors.crew.CLOSING_SECONDS", 0.01)
    monkeypatch.setattr("aiocpu._workers.threads.stream_pool.CLOSING_SECONDS", 0.01)
    async with runtime.actor(list) as actor, actor.stream(forever) as items:
        behind = await started(actor.run(list.copy))
        await (actor.__aexit__(None, None, None) if closes == "the actor" else runtime.aclose())
        assert await behind == ["unwound"]
        with pytest.raises(aiocpu.RuntimeClosed, match="had not ended"):
            async for _ in items:
                pass


async def test_one_that_is_dropped_cleans_up(runtime, database):
    await runtime.actor(database).__aenter__()
    gc.collect()
    await until(lambda: not actor_threads())
    assert saved(*database.args) == ["closed"]


@both
def test_one_that_is_open_at_exit_cleans_up(isolate):
    source = """
        import asyncio, sys, aiocpu

        class Model:
            def __init__(self):
                self.count = 0

            def bump(self):
                self.count += 1
                return self.count

        def load():
            yield Model()
            print("cleaned")

        async def main():
            global actor
            actor = aiocpu.default_runtime().actor(load, isolate=sys.argv[1] == "True")
            await actor.__aenter__()
            print([await actor.run(Model.bump) for _ in range(2)], flush=True)

        asyncio.run(main())
    """
    assert run_script(source, isolate).splitlines() == ["[1, 2]", "cleaned"]
