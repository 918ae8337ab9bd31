"""Reading a map's input leaves the loop running."""

import asyncio
import contextvars
import itertools
import sqlite3

import pytest

from ..streams.helpers import collect
from ..support import cancelled, own_threads, started, until

variable = contextvars.ContextVar("variable")


async def in_order(runtime, fn, *iterables):
    return [result for _, result in sorted(await collect(runtime.as_completed(fn, *iterables)))]


maps = pytest.mark.parametrize(
    "run", [lambda runtime, *args: runtime.parallel_map(*args), in_order]
)


class Dataset:
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.load(index)


@maps
@pytest.mark.parametrize("make", [lambda load: map(load, range(3)), Dataset])
async def test_an_input_may_block(solo, gate, run, make):
    task = await started(run(solo, pow, make(gate), powers := [2, 2, 2]))
    await gate.reached()
    powers.clear()
    gate.open()
    assert await task == [0, 1, 4]


@maps
async def test_a_cancellation_ends_the_await_and_then_the_reading(solo, gate, run):
    task = await started(run(solo, abs, map(gate, itertools.count())))
    await gate.reached()
    task.cancel()
    await cancelled(task)
    gate.open()
    await until(lambda: "aiocpu-reader" not in own_threads())
    assert gate.arrived == [0]


async def test_it_is_read_in_the_callers_context_and_its_error_is_raised(solo):
    def rows():
        yield 1
        raise KeyError(variable.get())

    variable.set("caller's")
    with pytest.raises(KeyError, match="caller's"):
        await solo.parallel_map(abs, rows())


async def test_sqlite_which_refuses_other_threads_is_read_between_turns_of_the_loop(solo):
    def rows(connection):
        yield from connection.execute("select 1")

    connection = sqlite3.connect(":memory:")
    for make in (iter, lambda cursor: (row for row in cursor), lambda cursor: map(tuple, cursor)):
        assert await solo.parallel_map(sum, make(connection.execute("select 1"))) == [1]
    assert await solo.parallel_map(sum, rows(connection)) == [1]
    endless = "with recursive c(n) as (select 1 union all select n from c) select n from c"
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await solo.parallel_map(sum, connection.execute(endless))
    connection.close()


@maps
async def test_closing_waits_for_a_map_that_is_still_reading(solo, gate, run):
    task = await started(run(solo, abs, map(gate, [-1])))
    await gate.reached()
    closing = await started(solo.aclose())
    gate.open()
    assert await asyncio.gather(task, closing) == [[1], None]
