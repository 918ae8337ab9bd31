"""A busy runtime follows real masks with no call to refresh(). test_big_little has cgroups."""

import asyncio
import ctypes
import ctypes.util
import errno
import gc
import logging
import sys
import threading
import time
import types

import pytest

import aiocpu
from aiocpu._session import session, watching
from aiocpu._system import CAN_PIN, get_mask, get_process_mask, set_mask
from aiocpu.topology import _limits

from .. import support
from ..support import PATIENCE, cores, linux_only, own_threads, run_script, same, started, until

pytestmark = pytest.mark.skipif(not CAN_PIN, reason="needs masks")


@pytest.fixture(autouse=True)
def looks(monkeypatch, caplog):
    """Make them frequent, and list those that have ended."""
    monkeypatch.setattr(watching, "LOOK_SECONDS", 0.01)
    monkeypatch.setattr(watching, "SETTLING_SECONDS", 0.005)
    ended, look = [], watching.Watch._look
    monkeypatch.setattr(watching.Watch, "_look", lambda self: (look(self), ended.append(1)))
    caplog.set_level(logging.INFO, "aiocpu")
    return ended


def give_process(cpus):
    """As `taskset -a -p` or Task Manager does."""
    support.give_process(cpus)
    if sys.platform != "win32":
        for thread in threading.enumerate():
            set_mask(cpus, thread.native_id)


@pytest.fixture
def two():
    """The process has two cores for the test."""
    before, two = get_process_mask(), cores(2)
    if (aiocpu.Topology.read().quota or 2) < 2:
        pytest.skip("needs a quota of two cores")
    give_process(two)
    yield two
    give_process(before)


@pytest.fixture
def pin_warnings(monkeypatch):
    """On free-threaded Python, `pytest.warns` does not see other threads' warnings."""
    messages = []
    recorder = types.SimpleNamespace(warn=lambda message, *_, **__: messages.append(message))
    monkeypatch.setattr("aiocpu._workers.cores.pinning.warnings", recorder)
    return messages


def own_mask(*_):
    return get_mask()


def messages(caplog):
    return [record.getMessage() for record in caplog.records]


async def work_until(runtime, condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await runtime.run(int)
            await asyncio.sleep(0.002)


async def more_looks(runtime, looks, count=6):
    wanted = len(looks) + count
    await work_until(runtime, lambda: len(looks) >= wanted)


async def pins_return(runtime, **options):
    async with asyncio.timeout(PATIENCE):
        while await runtime.broadcast(own_mask, **options) != [{i} for i in runtime.plan.cpus]:
            await asyncio.sleep(0.002)


async def test_it_follows_the_process_both_ways_logs_each_change_once_and_keeps_overrides(
    two, looks, caplog
):
    topology = (await aiocpu.probe()).override(little=two[1:], l2=12345)
    async with aiocpu.Runtime(topology=topology) as runtime:
        await more_looks(runtime, looks)
        for cpus in (two[1:], two):
            give_process(cpus)
            await work_until(runtime, lambda: list(runtime.plan.cpus) == cpus)
            await pins_return(runtime)
            await more_looks(runtime, looks)
        assert (runtime.topology.little, runtime.topology.cpus[two[0]].l2) == ((two[1],), 12345)
    changes = [text for text in messages(caplog) if "now has" in text]
    assert [text[-9:] for text in changes] == ["threads=1", "threads=2"]


def enforce(cpu, monkeypatch):
    """Leave the process one CPU and, as a cpuset does, refuse masks that lack it."""

    def set_if_allowed(cpus, *args):
        return set_mask([cpu], *args) if cpu in cpus else "the OS refused"

    give_process([cpu])
    monkeypatch.setattr("aiocpu._workers.cores.pinning.set_mask", set_if_allowed)


async def test_a_pin_to_a_cpu_that_has_just_gone_gives_no_warning(two, monkeypatch, pin_warnings):
    monkeypatch.setattr(watching.Watch, "_look", lambda self: None)
    async with aiocpu.Runtime() as runtime:
        enforce(two[0], monkeypatch)
        await runtime.broadcast(int, mode="no_bind")
        assert not all(await runtime.broadcast(lambda: aiocpu.current_worker().pinned))
    assert not pin_warnings


async def test_a_refresh_does_not_send_a_retiring_worker_to_its_lost_cpu(
    two, gate, monkeypatch, pin_warnings
):
    async with aiocpu.Runtime(watch=False) as runtime:
        calls = asyncio.ensure_future(runtime.broadcast(gate))
        await gate.reached(2)
        enforce(two[0], monkeypatch)
        await runtime.refresh()
        gate.open()
        await calls
    assert not pin_warnings


@linux_only
async def test_following_the_main_thread_alone_is_a_warning(two, caplog):
    async with aiocpu.Runtime() as runtime:
        set_mask(two[:1])
        await work_until(runtime, lambda: "now has" in caplog.text)
        assert runtime.plan.cpus == (two[0],)
    (warning,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "watch=False" in warning.getMessage()


def _stream(runtime):
    async def read():
        async with runtime.stream(range, 1) as items:
            await anext(items)

    return read()


@pytest.mark.parametrize(
    "work",
    [
        lambda runtime: runtime.run(int),
        lambda runtime: runtime.run(int, priority="low"),
        lambda runtime: runtime.parallel_map(same, range(3)),
        lambda runtime: asyncio.sleep(0, runtime.blocking.run(int)),
        lambda runtime: asyncio.wrap_future(runtime.executor().submit(int)),
        _stream,
    ],
    ids=["run", "low", "map", "blocking", "executor", "stream"],
)
@pytest.mark.filterwarnings("ignore:cannot pin")
async def test_an_idle_one_does_not_look_but_one_short_job_is_enough(two, looks, work):
    async with aiocpu.Runtime() as runtime:
        await work(runtime)
        # Both the watch and the monitor then wait to be told of work.
        await until(lambda: looks and len(runtime._modes.scheduler._ops.on_work) == 2)
        give_process(two[:1])
        looks.clear()
        await asyncio.sleep(0.05)
        assert not looks
        await work(runtime)
        await until(lambda: runtime.topology.allowed == (two[0],))


async def test_so_is_one_long_call(two, looks, gate):
    async with aiocpu.Runtime() as runtime:
        call = await started(runtime.run(gate))
        await until(lambda: len(looks) > 3)
        give_process(two[:1])
        await until(lambda: runtime.topology.allowed == (two[0],))
        gate.open()
        await call


async def test_the_default_runtime_watches(two, default):
    await aiocpu.to_thread(int)
    give_process(two[:1])
    await work_until(default, lambda: default.topology.allowed == (two[0],))


async def test_it_can_be_switched_off(two, looks):
    async with aiocpu.Runtime(watch=False) as unwatched, aiocpu.Runtime() as watched:
        give_process(two[:1])
        await unwatched.run(time.sleep, 0.05)
        assert not looks
        await work_until(watched, lambda: watched.topology.allowed == (two[0],))
        assert list(unwatched.topology.allowed) == two


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("priority", ["normal", "low"])
async def test_pins_that_were_reset_return_without_a_probe(two, pair, is_live, priority):
    async with aiocpu.Runtime(topology=None if is_live else pair) as runtime:
        await runtime.broadcast(int, priority=priority)
        topology = runtime.topology
        give_process(two)
        await pins_return(runtime, priority=priority)
        assert runtime.topology is topology


async def test_a_streams_pin_returns(two, pair):
    def masks():
        while True:
            yield get_mask()

    async with aiocpu.Runtime(topology=pair) as runtime, asyncio.timeout(PATIENCE):
        with runtime.power(cpus=two[:1]):
            async with runtime.stream(masks, buffer=1) as items:
                assert await anext(items) == {two[0]}
                await runtime.broadcast(int)
                give_process(two)
                while await anext(items) != set(two):
                    give_process(two)
                while await anext(items) != {two[0]}:
                    pass


async def test_a_made_up_machine_stays_and_its_lost_cpu_is_warned_of(two, pair, pin_warnings):
    async with aiocpu.Runtime(topology=pair, pin="core", native_threads=1) as runtime:
        give_process(two[:1])
        await work_until(runtime, lambda: pin_warnings)
        assert f"cannot pin to CPU {two[1]}" in pin_warnings[0]
        assert runtime.topology is pair
        assert await runtime.broadcast(own_mask) == [{two[0]}] * 2


async def test_a_function_that_moves_its_thread_keeps_that_mask_until_it_returns(
    two, looks, caplog
):
    def move_and_wait():
        set_mask(two)
        wanted = len(looks) + 3
        while len(looks) < wanted:
            time.sleep(0.002)
        return get_mask()

    async with aiocpu.Runtime(pin="core", native_threads=1) as runtime:
        plan = runtime.plan
        for _ in range(3):
            assert await runtime.run(move_and_wait) == set(two)
            assert len(await runtime.run(own_mask)) == 1
        assert runtime.plan is plan
    assert len(caplog.records) == 1


async def test_an_unpinned_worker_may_narrow_its_own_mask_but_not_leave_the_pool(two, looks):
    async with aiocpu.Runtime(pin="none") as runtime:
        await runtime.broadcast(int)
        await runtime.broadcast(set_mask, two[:1])
        await more_looks(runtime, looks)
        assert await runtime.broadcast(own_mask) == [{two[0]}] * 2
    async with aiocpu.Runtime(pin="none", cpus=two[1:]) as runtime:
        give_process(two)
        await pins_return(runtime)


async def test_confining_lifting_and_changing_modes_are_no_change(two, looks, caplog):
    def lifted():
        with aiocpu.unpinned():
            time.sleep(0.05)
            return get_mask()

    async with aiocpu.Runtime() as runtime:
        plan = runtime.plan
        with runtime.power(cpus=two[:1]), runtime.confine():
            await more_looks(runtime, looks)
        assert await runtime.run(lifted) == set(two)
        wanted = len(looks) + 10
        while len(looks) < wanted:
            await runtime.broadcast(int, mode="no_bind")
            await runtime.broadcast(int)
        assert runtime.plan is plan
    assert not caplog.records


@linux_only
async def test_workers_do_not_follow_the_loop_onto_a_reserved_core(two, looks):
    async with aiocpu.Runtime(reserve=1) as runtime:
        (own,) = runtime.plan.cpus
        set_mask(set(two) - {own})
        await more_looks(runtime, looks)
        assert await runtime.run(own_mask) == {own}
        give_process(set(two) - {own})
        await work_until(runtime, lambda: own not in runtime.plan.cpus)


@linux_only
async def test_nor_does_an_unrelated_reconfiguration_take_them_there(two, looks):
    async with aiocpu.Runtime(reserve=1) as runtime:
        (own,) = runtime.plan.cpus
        set_mask(set(two) - {own})
        await runtime.reconfigure(threads=1)
        await more_looks(runtime, looks)
        assert await runtime.run(own_mask) == {own}


@linux_only
def test_openmp_binding_the_main_thread_is_no_change(two):
    if not (library := ctypes.util.find_library("gomp")):
        pytest.skip("needs libgomp")
    source = f"""
        import ctypes, logging, os, time, aiocpu
        from aiocpu._session import watching
        watching.LOOK_SECONDS = watching.SETTLING_SECONDS = 0.01
        logging.basicConfig(level=logging.INFO)
        os.environ["OMP_PROC_BIND"] = "true"
        with aiocpu.Runtime() as runtime:
            ctypes.CDLL({library!r})
            runtime.blocking.run(time.sleep, 0.3)
            print(len(os.sched_getaffinity(0)), runtime.plan.threads)
    """
    assert run_script(source) == "1 2"


@pytest.mark.parametrize("read", [(_limits, "current_limits"), (session, "read_again")])
async def test_a_failed_read_changes_nothing_is_logged_once_and_is_tried_again(
    two, monkeypatch, caplog, read
):
    def fail(*_):
        failures.append(1)
        raise OSError(errno.EMFILE, "Too many open files")

    failures = []
    async with aiocpu.Runtime() as runtime:
        topology = runtime.topology
        with monkeypatch.context() as patch:
            patch.setattr(*read, fail)
            give_process(two[:1])
            await work_until(runtime, lambda: len(failures) > 3)
            assert runtime.topology is topology
        assert ["could not follow" in text for text in messages(caplog)].count(True) == 1
        await work_until(runtime, lambda: runtime.topology.allowed == (two[0],))


async def test_a_new_worker_that_cannot_start_is_warned_of_once_and_tried_again(two, caplog):
    def initializer():
        tries.append(1)
        if 1 < len(tries) < 5:
            raise KeyError

    tries = []
    give_process(two[:1])
    async with aiocpu.Runtime(initializer=initializer) as runtime:
        give_process(two)
        await work_until(runtime, lambda: runtime.plan.threads == 2)
    warnings = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert [record.exc_info[0] for record in warnings] == [KeyError]


async def test_a_change_that_is_undone_during_the_probe_is_not_kept(two, monkeypatch):
    def read_and_undo(topology):
        monkeypatch.setattr(session, "read_again", read_again)
        narrow = read_again(topology)
        give_process(two)
        return narrow

    read_again = session.read_again
    async with aiocpu.Runtime() as runtime:
        first = runtime.topology
        monkeypatch.setattr(session, "read_again", read_and_undo)
        give_process(two[:1])
        await work_until(runtime, lambda: runtime.topology is not first)
        await work_until(runtime, lambda: runtime.plan.threads == 2)


@pytest.mark.filterwarnings("ignore:cannot pin")
async def test_no_item_is_lost_among_changes_reconfigurations_and_restarts(two):
    runtime = aiocpu.Runtime()
    for _ in range(3):
        async with runtime:
            items = await started(runtime.parallel_map(lambda i: time.sleep(1e-3) or i, range(99)))
            for turn, cpus in enumerate((two[:1], two, two[1:], two)):
                give_process(cpus)
                await (runtime.refresh() if turn == 2 else runtime.reconfigure(threads=turn))
                await work_until(runtime, lambda: list(runtime.topology.allowed) == cpus)
            give_process(two[:1])
        assert (await items, own_threads()) == (list(range(99)), [])
        give_process(two)


async def test_it_does_not_keep_a_dropped_runtime_alive(looks):
    runtime = await aiocpu.Runtime().start()
    await more_looks(runtime, looks)
    del runtime
    await until(lambda: gc.collect() < 0 or not own_threads())


@linux_only
def test_a_forked_child_watches_at_the_usual_pace(two):
    source = f"""
        import logging, os, time, warnings, aiocpu
        logging.disable()
        warnings.simplefilter("ignore", DeprecationWarning)
        runtime = aiocpu.default_runtime()
        runtime.blocking.run(int)
        if os.fork():
            os.wait()
        else:
            runtime.blocking.run(int)
            os.sched_setaffinity(0, [{two[0]}])
            while runtime.plan.threads > 1:
                runtime.blocking.run(time.sleep, 0.01)
        print(runtime.plan.threads)
    """
    assert run_script(source).split() == ["1", "2"]
