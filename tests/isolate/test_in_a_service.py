"""Companions in production: their logs, a service manager's signals, and leaks."""

import asyncio
import collections
import contextvars
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import aiocpu

from ..support import PATIENCE, posix_only, run_script, until

log = logging.getLogger("app")


async def test_records_reach_the_parents_handlers_at_its_levels(solo, caplog):
    def work():
        log.debug("detail")
        log.info("parsed %s", "a%sb", extra={"tenant": {"id": 7}, "lock": threading.Lock()})
        try:
            {}["key"]
        except KeyError:
            log.exception("failed")
        (thread := threading.Thread(target=log.warning, args=["from a thread"])).start()
        thread.join()
        return os.getpid()

    with caplog.at_level(logging.INFO, "app"):
        pid = await solo.run(work, isolate=True)
    assert caplog.messages == ["parsed a%sb", "failed", "from a thread"]
    first = caplog.records[0]
    assert (first.name, first.process, first.funcName) == ("app", pid, "work")
    assert first.tenant == {"id": 7} and "lock" in first.lock
    assert "KeyError: 'key'" in caplog.text and caplog.records[1].exc_info[1].args == ("key",)
    caplog.clear()
    await solo.run(work, isolate=True)
    assert caplog.messages == ["failed", "from a thread"]


async def test_a_record_is_handled_at_once_in_its_callers_context(solo, caplog, tmp_path):
    def work():
        log.warning("begun")
        while not (tmp_path / "go").exists():
            time.sleep(0.005)

    request, seen = contextvars.ContextVar("request"), []
    caplog.handler.addFilter(note := lambda record: not seen.append(request.get()))
    try:
        request.set("r1")
        call = asyncio.create_task(solo.run(work, isolate=True))
        await until(lambda: seen)
        (tmp_path / "go").touch()
        await call
    finally:
        caplog.handler.removeFilter(note)
    assert seen == ["r1"]


async def test_last_words_survive_a_crash_and_chatter_does_not_put_off_a_timeout(solo, caplog):
    def crash():
        for number in range(300):
            log.warning("%d", number)
        os._exit(1)

    def chatter():
        while True:
            log.warning("still here")
            time.sleep(0.001)

    with pytest.raises(aiocpu.WorkerCrashed):
        await solo.run(crash, isolate=True)
    assert caplog.messages == list(map(str, range(300)))
    with pytest.raises(TimeoutError):
        await solo.run(chatter, isolate=True, timeout=0.2)


async def test_threads_that_log_do_not_garble_the_results(solo, caplog):
    def work(number):
        threads = [threading.Thread(target=log.warning, args=["x" * 40_000]) for _ in range(3)]
        for thread in threads:
            thread.start()
        if number % 2:
            raise KeyError(number)
        return number

    log.addFilter(silence := lambda record: False)
    try:
        results = await solo.parallel_map(work, range(40), isolate=True, return_exceptions=True)
    finally:
        log.removeFilter(silence)
    assert [each if n % 2 == 0 else each.args[0] for n, each in enumerate(results)] == [*range(40)]


def test_a_module_that_adds_its_own_handler_writes_each_record_once(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import logging, sys\n"
        "logging.basicConfig(stream=sys.stdout, format='%(message)s')\n"
        "def work(): logging.warning('once')\n"
    )
    source = """
        import logging, sys, aiocpu
        sys.path.append(sys.argv[1])
        import noisy
        logging.root.addHandler(logging.FileHandler(sys.argv[1] + "/log"))
        aiocpu.default_runtime().blocking.run(noisy.work, isolate=True)
    """
    assert (run_script(source, tmp_path), (tmp_path / "log").read_text()) == ("once", "once\n")


def test_the_parents_format_and_levels_hold_whatever_a_module_does_by_default(tmp_path):
    (tmp_path / "plain.py").write_text(
        "import logging\n"
        "(log := logging.getLogger('plain')).setLevel('INFO')\n"
        "def work(): logging.warning('root'); log.debug('own')\n"
    )
    source = """
        import logging, sys, aiocpu
        sys.path.append(sys.argv[1])
        import plain
        logging.basicConfig(stream=sys.stdout, format="<%(message)s>")
        plain.log.setLevel("DEBUG")
        aiocpu.default_runtime().blocking.run(plain.work, isolate=True)
    """
    assert run_script(source, tmp_path).split() == ["<root>", "<own>"]


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
async def test_a_signal_to_the_whole_service_spares_the_running_call(solo, tmp_path, name):
    def work():
        (tmp_path / "begun").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.005)
        return os.getpid()

    def save_and_restore():
        number = getattr(signal, name)
        signal.signal(number, signal.signal(number, signal.SIG_IGN))
        return os.getpid()

    pid = await solo.run(save_and_restore, isolate=True)
    call = asyncio.create_task(solo.run(work, isolate=True))
    await until((tmp_path / "begun").exists)
    os.kill(pid, getattr(signal, name))
    (tmp_path / "go").touch()
    assert await call == pid


@posix_only
async def test_a_functions_own_children_can_still_be_terminated(solo):
    def work():
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[999])
        forked.start(), forked.terminate(), forked.join(PATIENCE)
        with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"]) as program:
            program.terminate()
        return forked.exitcode, program.returncode

    assert await solo.run(work, isolate=True) == (-signal.SIGTERM,) * 2


def pid_of(_):
    return os.getpid()


@pytest.fixture
async def renewing(pair):
    async with aiocpu.Runtime(topology=pair, threads=1, max_companion_items=3) as runtime:
        yield runtime


@pytest.mark.parametrize("way", ["run", "map", "stage", "batcher"])
async def test_a_companion_is_replaced_after_so_many_items(renewing, way):
    if way == "run":
        pids = [await renewing.run(pid_of, n, isolate=True) for n in range(7)]
    elif way == "map":
        pids = await renewing.parallel_map(pid_of, range(7), isolate=True, chunk_size=7)
    elif way == "stage":
        async with renewing.pipeline(range(7)).map(pid_of, isolate=True) as results:
            pids = [pid async for pid in results]
    else:
        async with renewing.batcher(lambda items: [os.getpid()], isolate=True) as infer:
            pids = [await infer(n) for n in range(7)]
    assert list(collections.Counter(pids).values()) == [3, 3, 1]
    if os.name == "posix":
        with pytest.raises(ProcessLookupError):
            os.kill(pids[0], 0)


async def test_a_stages_state_is_never_lost_to_that(renewing):
    class Total:
        def __init__(self):
            self.total, self.ballast = 0, list(range(200_000))

        def __call__(self, number):
            self.total += number > 1  # It first changes in the companion's last item.
            return self.total

    async with renewing.pipeline(range(8)).map(Total(), isolate=True) as results:
        assert [total async for total in results] == [0, *range(7)]


async def test_nor_when_other_calls_use_the_companions_items_up(renewing):
    class Total:
        def __init__(self):
            self.total, self.ballast = 0, [[number] for number in range(200_000)]

        def __call__(self, number):
            self.total += number > 0
            return self.total

    async def numbers():
        for number in range(4):
            yield number
            await has_result.get()
            for _ in range(3 * number):
                await renewing.run(os.getpid, isolate=True)

    has_result, totals = asyncio.Queue(), []
    async with renewing.pipeline(numbers()).map(Total(), isolate=True) as results:
        async for total in results:
            totals.append(total)
            has_result.put_nowait(None)
    assert totals == [0, 1, 2, 3]
