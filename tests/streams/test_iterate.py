"""`blocking.iterate`."""

import contextvars
import queue
import signal
import threading
import time

import pytest

import aiocpu

from ..support import PATIENCE, child, own_threads, posix_only, run_script, same, script
from .helpers import Counting, same_async


@pytest.fixture
def runtime(pair):
    with aiocpu.Runtime(topology=pair) as runtime:
        yield runtime
    assert "aiocpu-iterate" not in own_threads()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_it_reads_a_pipeline_a_stream_and_completions(runtime):
    with runtime.blocking.iterate(runtime.pipeline(range(500)).map(same_async).map(str)) as items:
        assert list(items) == list(map(str, range(500)))
        assert list(items) == []
    with runtime.blocking.iterate(runtime.stream(range, 500)) as items:
        assert list(items) == list(range(500))
    with runtime.blocking.iterate(runtime.as_completed(str, iter(range(500)))) as items:
        assert dict(items) == {n: str(n) for n in range(500)}
    with pytest.raises(RuntimeError, match="left"):
        next(items)


async def test_it_works_beside_a_running_loop_in_the_callers_mode_and_context(default):
    variable = contextvars.ContextVar("variable")
    variable.set(5)
    pipeline = default.pipeline([1]).map(lambda _: variable.get())
    with default.power("low"), default.blocking.iterate(pipeline) as items:
        assert list(items) == [5]
    assert default.stats().queues["low"].chunks == 1


def test_the_work_goes_on_while_the_caller_is_busy_but_only_so_far(runtime):
    source = Counting()
    with runtime.blocking.iterate(runtime.pipeline(source(), buffer=4).map(same)) as items:
        assert next(items) == 0
        wait_until(lambda: source.made >= 10)
        time.sleep(0.05)
        assert source.made <= 14
    assert source.closed_on is not None


@pytest.mark.parametrize("kind", [KeyError, SystemExit, KeyboardInterrupt])
def test_an_error_comes_once_and_after_the_items_before_it(runtime, kind, caplog):
    def fail_later():
        yield from range(20)
        raise kind

    seen = []
    with runtime.blocking.iterate(runtime.stream(fail_later)) as items:
        with pytest.raises(kind):
            seen.extend(items)
        assert list(items) == []
    assert (seen, caplog.records) == (list(range(20)), [])


def test_leaving_waits_for_the_running_call(runtime, gate):
    pipeline = runtime.pipeline(range(9)).map(lambda item: gate(item) if item else 0)
    with runtime.blocking.iterate(pipeline) as items:
        next(items)
        wait_until(lambda: gate.arrived)
        threading.Timer(0.05, gate.open).start()
    assert gate.passed == [1]


def test_break_ends_it_over_a_quiet_source(runtime, monkeypatch):
    monkeypatch.setattr("aiocpu.streams._pipelines.stages.sources._BLOCKED_SECONDS", 0.01)
    lines = queue.SimpleQueue()
    lines.put("quit")
    with runtime.blocking.iterate(runtime.pipeline(iter(lines.get, None))) as items:
        assert next(items) == "quit"
    lines.put(None)
    wait_until(lambda: "aiocpu-source" not in own_threads())


def test_a_refusal_is_raised_on_entering(pair):
    with aiocpu.Runtime(topology=pair, max_streams=0) as runtime, pytest.raises(aiocpu.Overloaded):
        runtime.blocking.iterate(runtime.stream(range, 1)).__enter__()


def test_mistakes_are_named(runtime):
    with pytest.raises(TypeError, match=r"runtime\.pipeline"):
        runtime.blocking.iterate([1])
    with pytest.raises(TypeError, match="inside its block"):
        list(runtime.blocking.iterate(runtime.pipeline([1])))
    with pytest.raises(RuntimeError, match="deadlock"):
        runtime.blocking.run(runtime.blocking.iterate(runtime.pipeline([1])).__enter__)


def test_a_generator_that_still_holds_it_does_not_hold_up_the_exit():
    source = """
        import itertools, aiocpu

        def numbers(runtime=aiocpu.default_runtime()):
            with runtime.blocking.iterate(runtime.pipeline(itertools.count()).map(abs)) as items:
                yield from items

        kept = numbers()
        print(next(kept))
    """
    assert run_script(source) == "0"


@posix_only
@pytest.mark.parametrize(
    "stuck", ["pipeline(iter(input, None))", "pipeline([999]).map(stick, isolate=True)"]
)
def test_ctrl_c_ends_it(stuck):
    source = f"""
        import os, sys, time, aiocpu

        def stick(seconds):
            print("stuck", flush=True)
            time.sleep(seconds)

        input = lambda: stick(999)
        with aiocpu.Runtime() as runtime, runtime.blocking.iterate(runtime.{stuck}) as items:
            list(items)
    """
    with child(script(source)) as process:
        assert process.stdout.readline() == "stuck\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT
