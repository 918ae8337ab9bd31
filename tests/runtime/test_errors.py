import asyncio
import dataclasses
import functools
import logging
import traceback

import pytest

import aiocpu

from ..support import cancelled, same, started, turns, until


class Exhausted(StopIteration):
    pass


def throw(error):
    raise error


async def coroutine_function(item):
    return item


async def async_generator(item=None):
    yield item


class AsyncCallable:
    async def __call__(self, item):
        return item


CALLS = {
    "run": lambda runtime, fn: runtime.run(fn, 0),
    "map": lambda runtime, fn: runtime.parallel_map(fn, range(50)),
    "for": lambda runtime, fn: runtime.parallel_for(fn, 50),
    "array": lambda runtime, fn: runtime.map_array(fn, [1, 2]),
    "broadcast": lambda runtime, fn: runtime.broadcast(fn, 0),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


async def test_the_error_arrives_as_it_is_with_its_traceback_and_item(runtime):
    error = KeyError("boom")
    with pytest.raises(KeyError) as caught:
        await runtime.parallel_map(
            lambda s: throw(error) if s == "7001" else s, map(str, range(9000))
        )
    assert caught.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].name == "throw"
    assert "item 7001: '7001'" in error.__notes__[0]


async def test_an_error_that_takes_no_note_still_arrives(runtime):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    with pytest.raises(Frozen):
        await runtime.parallel_map(throw, [Frozen(1)])


@every_call
async def test_a_callable_whose_name_cannot_be_read_costs_no_worker(runtime, call, tmp_path):
    class Nameless:
        __name__ = property(lambda self: 1 / 0)

        def __call__(self, _):
            raise StopIteration

    with runtime.trace(tmp_path / "trace.json"), pytest.raises(RuntimeError, match="Nameless"):
        await call(runtime, Nameless())


async def test_failure_starts_nothing_more_and_waits_for_the_running_call(runtime, gate):
    def work(i):
        if i == 0:
            workers.append(aiocpu.current_worker())
            return gate(i)
        while not gate.arrived:
            pass
        raise ValueError(i)

    workers = []
    task = await started(runtime.parallel_map(work, range(1000)))
    await until(lambda: workers and workers[0].cancelled)
    await turns()
    assert not task.done()
    gate.open()
    with pytest.raises(ValueError, match=r"^1"):
        await task
    assert gate.passed == [0]
    assert sum(worker.chunks for worker in runtime.stats().workers) == 2


@every_call
@pytest.mark.parametrize("kind", [StopIteration, Exhausted, asyncio.CancelledError])
async def test_control_flow_exceptions_become_runtime_errors(runtime, call, kind):
    with pytest.raises(RuntimeError, match=kind.__name__) as caught:
        await call(runtime, lambda _: throw(kind()))
    assert type(caught.value.__cause__) is kind
    assert await runtime.broadcast(same, 1) == [1, 1]


@every_call
@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit])
async def test_base_exceptions_reach_the_caller_and_cost_no_worker(runtime, call, kind):
    with pytest.raises(kind):
        await call(runtime, lambda _: throw(kind()))
    assert await runtime.broadcast(same, 1) == [1, 1]


async def test_return_exceptions_captures_exception_only(runtime):
    def work(i):
        return i if i % 3 else throw(StopIteration() if i % 2 else ValueError(i))

    results = await runtime.parallel_map(work, range(30_000), return_exceptions=True)
    expected = [int if i % 3 else RuntimeError if i % 2 else ValueError for i in range(30_000)]
    assert list(map(type, results)) == expected
    with pytest.raises(SystemExit):
        await runtime.parallel_map(throw, [SystemExit()], return_exceptions=True)


@every_call
@pytest.mark.parametrize(
    "fn",
    [
        coroutine_function,
        async_generator,
        functools.partial(coroutine_function),
        AsyncCallable(),
        5,
    ],
)
async def test_what_a_thread_cannot_call_is_refused(runtime, call, fn):
    with pytest.raises(TypeError, match=r"async function|not callable"):
        await call(runtime, fn)


@pytest.mark.parametrize(
    ("iterables", "options", "kind", "words"),
    [
        (([1, 2], [1]), {}, ValueError, r"unequal lengths \[2, 1\]"),
        ((async_generator(),), {}, TypeError, "pipeline"),
        ((5,), {}, TypeError, "5 is not iterable"),
        ((), {}, TypeError, "at least one iterable"),
        (([1],), {"chunk_size": 0}, ValueError, "chunk_size=0"),
        (([1],), {"chunk_size": 1.5}, TypeError, "chunk_size=1.5"),
        (([1],), {"threads": -1}, ValueError, "threads=-1"),
        (([1],), {"threads": True}, TypeError, "threads=True"),
        (([1],), {"mode": "turbo"}, ValueError, "'turbo'.*'high'"),
        (([1],), {"mode": []}, ValueError, "not a power mode"),
        (([],), {"priority": "urgent"}, ValueError, "'urgent'.*'normal'"),
        (([1],), {"size": 128}, TypeError, "'size'.*functools.partial"),
        (([1],), {"progress": coroutine_function}, TypeError, "progress"),
    ],
)
async def test_bad_arguments_are_refused_before_anything_runs(
    runtime, iterables, options, kind, words
):
    ran = []
    with pytest.raises(kind, match=words):
        await runtime.parallel_map(ran.append, *iterables, **options)
    assert not ran


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "fast"},
        {"threads": -2},
        {"cpus": []},
        {"cpus": "0-x"},
        {"cpus": 3},
        {"pin": True},
        {"reserve": -1},
        {"topology": "/"},
        {"native_threads": 0},
        {"initializer": coroutine_function},
        {"rotate_every": 0},
        {"max_pending": -1},
    ],
)
def test_the_constructor_refuses_bad_settings(options):
    with pytest.raises((TypeError, ValueError)):
        aiocpu.Runtime(**options)


@every_call
async def test_an_error_that_no_caller_will_see_is_logged(solo, gate, caplog, call):
    task = await started(call(solo, lambda _: throw(OSError(gate("late")))))
    await gate.reached()
    task.cancel()
    gate.open()
    await cancelled(task)
    assert [(r.levelno, r.exc_info[0]) for r in caplog.records] == [(logging.WARNING, OSError)]
