import asyncio
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import aiocpu
from aiocpu._isolate.parent import exchange, runners
from aiocpu._isolate.protocol import board

from ..support import IS_WINE, PATIENCE, cancelled, child, run_script, script, started, until
from . import ways
from .systems import posix_only


async def announced(folder, name="pid"):
    await until((folder / name).exists)
    return int((folder / name).read_text())


async def test_a_timeout_kills_the_companion_and_what_it_started(solo, tmp_path):
    await solo.run(ways.wait_for, tmp_path, isolate=True)
    with pytest.raises(TimeoutError, match=r"start_a_child_and_hang.*timeout=1 seconds"):
        await solo.run(ways.start_a_child_and_hang, tmp_path, isolate=True, timeout=1)
    assert ways.is_gone(await announced(tmp_path))
    children = [await announced(tmp_path, name) for name in ("child", "child in a new session")]
    if sys.platform not in ("linux", "win32"):  # Only its group can be found there.
        os.kill(children.pop(), ways.KILL)
    await until(lambda: not any(map(ways.is_running, children)))
    assert await solo.run(abs, -1, isolate=True) == 1


def test_a_timeout_is_for_each_item_and_not_for_setting_up(blocking, tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text(
        f"import os, time\ntime.sleep(0.7 * (os.getpid() != {os.getpid()}))\nclass Item: pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    item = __import__("slow_to_import").Item()
    model = aiocpu.per_worker(lambda: time.sleep(0.7))
    results = blocking.parallel_map(
        lambda _: model() or time.sleep(0.02), [item] * 35, chunk_size=35, isolate=True, timeout=0.6
    )
    assert results == [None] * 35


@pytest.mark.parametrize("raises", [True, False])
def test_a_finalizer_that_hangs_does_not_escape_the_timeout(blocking, raises):
    def work(number):
        class Clingy(bytearray):
            def __del__(self):
                ways.hang()

            def __reduce_ex__(self, protocol):
                return bytes, (bytes(self),)

        local = Clingy(3 << 20) if number == 0 else b""
        return 1 / number if raises else local

    results = blocking.parallel_map(
        work, range(2), chunk_size=2, isolate=True, timeout=0.5, return_exceptions=True
    )
    assert list(map(type, results)) == ([ZeroDivisionError, float] if raises else [bytes] * 2)


def test_the_clock_runs_again_after_a_factory(blocking):
    model = aiocpu.per_worker(int)
    with pytest.raises(TimeoutError):
        blocking.run(lambda: model() or ways.hang(), isolate=True, timeout=0.1)


def test_an_item_that_ends_as_it_is_found_overdue_keeps_its_result_and_the_next_lives(
    blocking, tmp_path, monkeypatch
):
    """The worker has read the first item's clock. Before it acts, the second item begins."""
    pid, looks = blocking.run(os.getpid, isolate=True), []

    def late_clock():
        if looks or not (tmp_path / "began 0").exists():
            return time.perf_counter_ns()
        looks.append((tmp_path / "end 0").touch())
        ways.wait_for(tmp_path / "began 1")
        threading.Timer(0.2, (tmp_path / "end 1").touch).start()
        return time.perf_counter_ns() + 10**12

    def work(number):
        (tmp_path / f"began {number}").touch(exist_ok=False)
        if number < 2:
            ways.wait_for(tmp_path / f"end {number}")
        return os.getpid()

    monkeypatch.setattr(exchange, "perf_counter_ns", late_clock)
    assert (
        blocking.parallel_map(work, range(3), chunk_size=3, isolate=True, timeout=99) == [pid] * 3
    )
    assert looks


def test_a_stop_that_was_meant_for_the_last_chunk_loses_no_call(blocking, monkeypatch):
    clear, stale = board.Board.clear, [1]

    def clear_too_early(self):
        clear(self)
        self.words[board.STOP] = stale.pop() if stale else 0

    monkeypatch.setattr(board.Board, "clear", clear_too_early)
    assert blocking.run(abs, -5, isolate=True) == 5
    assert not stale


async def test_a_long_chunk_gives_way_to_work_that_waits(solo, tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "_LONG_SECONDS", 1e6)
    monkeypatch.setattr(runners, "_LATE_SECONDS", 1e6)

    def work(number):
        if number >= 200 and not (tmp_path / "served").exists():
            (tmp_path / "slow").touch()
            time.sleep(0.3)
        return number

    task = await started(solo.parallel_map(work, range(5000), isolate=True))
    await until((tmp_path / "slow").exists)
    await asyncio.wait_for(solo.run((tmp_path / "served").touch, priority="high"), PATIENCE)
    assert await task == list(range(5000))


async def read_all(block):
    async with block as results:
        return [result async for result in results]


async def call_batcher(runtime, folder, **options):
    async with runtime.batcher(lambda items: ways.announce_and_hang(*items), **options) as batch:
        return await batch(folder)


hang = ways.announce_and_hang
FRONTS = {
    "run": lambda rt, folder, **how: rt.run(hang, folder, **how),
    "map": lambda rt, folder, **how: rt.parallel_map(hang, [folder] * 9, **how),
    "broadcast": lambda rt, folder, **how: rt.broadcast(hang, folder, **how),
    "as_completed": lambda rt, folder, **how: read_all(rt.as_completed(hang, [folder], **how)),
    "stage": lambda rt, folder, **how: read_all(rt.pipeline([folder]).map(hang, **how)),
    "filter": lambda rt, folder, **how: read_all(rt.pipeline([folder]).filter(hang, **how)),
    "flat_map": lambda rt, folder, **how: read_all(rt.pipeline([folder]).flat_map(hang, **how)),
    "batcher": call_batcher,
}
if IS_WINE:
    FRONTS = {name: FRONTS[name] for name in ("run", "map", "stage", "batcher")}


@pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)
async def test_every_front_can_be_killed(front, solo, tmp_path, caplog):
    task = await started(front(solo, tmp_path, isolate=True, kill_on_cancel=True))
    pid = await announced(tmp_path)
    task.cancel()
    await cancelled(task)
    assert ways.is_gone(pid)
    assert not caplog.records
    with pytest.raises(TimeoutError, match=r"timeout=0\.05"):
        await front(solo, tmp_path, isolate=True, timeout=0.05)


@pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)
async def test_killing_is_refused_without_isolate(front, solo, tmp_path):
    for option in ({"timeout": 2}, {"kill_on_cancel": True}):
        with pytest.raises(ValueError, match="needs isolate=True"):
            await front(solo, tmp_path, **option)


def test_timeouts_are_checked(blocking):
    for value, error in (
        (0, ValueError),
        (-1, ValueError),
        (float("nan"), ValueError),
        ("2", TypeError),
    ):
        with pytest.raises(error, match="timeout="):
            blocking.run(int, isolate=True, timeout=value)
    for value in (None, float("inf"), 10**400, 1e300, np.float32(60)):
        assert blocking.run(time.sleep, 0.06, isolate=True, timeout=value) is None
    assert blocking.run(int, timeout=None, kill_on_cancel=False) == 0


async def test_an_items_error_kills_its_siblings_and_no_other_job(runtime, tmp_path):
    def work(number):
        if number == 0:
            ways.announce_and_hang(tmp_path)
        ways.wait_for(tmp_path / "pid")
        raise KeyError(os.getpid())

    with pytest.raises(KeyError) as caught:
        await runtime.parallel_map(work, range(2), isolate=True, kill_on_cancel=True)
    assert not ways.is_running(await announced(tmp_path))
    assert caught.value.args[0] in await runtime.broadcast(os.getpid, isolate=True)


async def test_a_call_that_is_cancelled_while_its_companion_loads_it_never_runs(solo, tmp_path):
    def slowly():
        (tmp_path / "loading").touch()
        ways.wait_for(tmp_path / "go")
        return tmp_path / "ran"

    task = await started(solo.run(os.mkdir, ways.LoadsAs(slowly), isolate=True))
    await until((tmp_path / "loading").exists)
    task.cancel()
    await asyncio.sleep(0)
    (tmp_path / "go").touch()
    await cancelled(task)
    assert not (tmp_path / "ran").exists()


async def test_an_error_after_its_caller_has_left_is_still_logged(solo, tmp_path, caplog):
    def work():
        (tmp_path / "began").touch()
        ways.wait_for(tmp_path / "go")
        raise KeyError

    task = await started(solo.run(work, isolate=True))
    await until((tmp_path / "began").exists)
    task.cancel()
    await asyncio.sleep(0)
    (tmp_path / "go").touch()
    await cancelled(task)
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


async def test_a_cancelled_close_kills_the_busy_and_those_that_will_not_exit(runtime, tmp_path):
    def leave_a_thread():
        threading.Thread(target=ways.hang).start()
        return os.getpid()

    pids = await runtime.broadcast(leave_a_thread, isolate=True)
    call = await started(runtime.run(hang, tmp_path, isolate=True))
    await announced(tmp_path)
    closing = await started(runtime.aclose())
    closing.cancel()
    await cancelled(closing)
    with pytest.raises(aiocpu.RuntimeClosed):
        await call
    assert not any(map(ways.is_running, pids))


@posix_only("needs SIGSTOP")
async def test_a_stopped_companion_that_takes_no_data_can_be_killed(solo):
    pid = await solo.run(os.getpid, isolate=True)
    os.kill(pid, signal.SIGSTOP)
    task = await started(solo.run(len, bytes(20 << 20), isolate=True, kill_on_cancel=True))
    await until(lambda: solo.stats().running)
    await asyncio.wait([task], timeout=0.2)
    task.cancel()
    await cancelled(task)
    assert not ways.is_running(pid)


PROGRAMS = {
    "asyncio.run": """
        async def main():
            async with aiocpu.Runtime() as runtime:
                await runtime.parallel_map(stuck, [0], isolate=True)
        asyncio.run(main())
    """,
    "cancelled before": """
        async def main():
            call = asyncio.create_task(aiocpu.default_runtime().run(stuck, 0, isolate=True))
            await asyncio.to_thread(ways.wait_for, sys.argv[1] + "/pid")
            call.cancel()
            await asyncio.sleep(0)
            print("ready", flush=True)
            await call
        stuck = lambda _: ways.announce_and_hang(sys.argv[1])
        asyncio.run(main())
    """,
    "a bare loop": """
        call = aiocpu.default_runtime().run(stuck, 0, isolate=True)
        asyncio.new_event_loop().run_until_complete(call)
    """,
    "blocking": """
        aiocpu.default_runtime().blocking.run(stuck, 0, isolate=True)
    """,
    "an executor's block": """
        with aiocpu.default_runtime().executor(isolate=True) as executor:
            [executor.submit(stuck, 0)][0].result()
    """,
    "an executor's shutdown": """
        with aiocpu.Runtime() as runtime:
            try:
                with runtime.executor(isolate=True) as executor:
                    executor.submit(stuck, 0)
            except KeyboardInterrupt:
                pass
        raise KeyboardInterrupt
    """,
    "an executor in a finally": """
        executor = aiocpu.default_runtime().executor(isolate=True)
        try:
            executor.submit(stuck, 0).result()
        finally:
            executor.shutdown()
    """,
    "an executor on a loop": """
        async def main():
            with aiocpu.default_runtime().executor(isolate=True) as executor:
                await asyncio.get_running_loop().run_in_executor(executor, stuck, 0)
        asyncio.run(main())
    """,
    "an executor at exit": """
        aiocpu.default_runtime().executor(isolate=True).submit(stuck, 0).result()
    """,
}


@posix_only("needs a process group to signal")
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_one_ctrl_c_ends_a_program_with_a_stuck_item(program, tmp_path):
    source = """
        import asyncio, signal, sys, aiocpu
        from tests.isolate import ways
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def stuck(_):
            print("ready", flush=True)
            ways.announce_and_hang(sys.argv[1])
    """
    with child(script(source + program, tmp_path), start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        ways.wait_for(tmp_path / "pid")
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT
    assert not ways.is_running(int((tmp_path / "pid").read_text()))


def test_a_ctrl_c_that_the_program_has_outlived_kills_nothing_later(tmp_path):
    source = """
        import asyncio, contextlib, os, signal, sys, time, aiocpu
        from tests.isolate import ways
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def save(folder):
            os.mkdir(folder + "/began")
            time.sleep(1.3)
            os.mkdir(folder + "/saved")
        async def main():
            with contextlib.suppress(asyncio.CancelledError):
                signal.raise_signal(signal.SIGINT)
                await asyncio.sleep(99)
            asyncio.current_task().uncancel()
            call = asyncio.create_task(aiocpu.offload(save, isolate=True)(sys.argv[1]))
            await asyncio.to_thread(ways.wait_for, sys.argv[1] + "/began")
            call.cancel()
            await asyncio.wait([call])
        asyncio.run(main())
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            with aiocpu.default_runtime().executor(isolate=True) as executor:
                futures = [executor.submit(abs, -n) for n in range(5)]
        print([future.result() for future in futures])
    """
    assert run_script(source, tmp_path) == "[0, 1, 2, 3, 4]"
    assert (tmp_path / "saved").exists()


def test_an_item_that_starts_while_the_program_unwinds_from_ctrl_c_is_killed_too(tmp_path):
    source = """
        import asyncio, contextlib, signal, sys, aiocpu
        from tests.isolate import ways
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hang = aiocpu.offload(ways.announce_and_hang, isolate=True)
        async def main():
            async with asyncio.TaskGroup() as group:
                try:
                    signal.raise_signal(signal.SIGINT)
                    await asyncio.sleep(99)
                finally:
                    group.create_task(hang(sys.argv[1]))
                    await asyncio.to_thread(ways.wait_for, sys.argv[1] + "/pid")
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(main())
            print("not interrupted")
    """
    assert run_script(source, tmp_path) == ""
