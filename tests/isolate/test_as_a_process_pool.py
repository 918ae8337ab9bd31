"""`executor(isolate=True)`, where code expects a `ProcessPoolExecutor`."""

import operator
import os
import pickle
import sys
import threading
import time
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import aiocpu


@pytest.fixture(scope="module")
def runtime():
    with aiocpu.Runtime() as runtime:
        yield runtime


@pytest.fixture
def pool(runtime):
    with runtime.executor(isolate=True) as pool:
        yield pool


def chunks_run(runtime):
    return runtime.stats().queues["normal"].chunks


def test_map_makes_one_call_for_each_chunk(runtime, pool):
    before = chunks_run(runtime)
    assert list(pool.map(operator.add, range(95), range(999), chunksize=10)) == [*range(0, 190, 2)]
    assert chunks_run(runtime) - before == 10
    assert list(pool.map(lambda _: None, range(25), chunksize=10)) == [None] * 25
    assert list(pool.map(abs, [], chunksize=10)) == []
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [1], chunksize=0)


def test_an_error_in_a_chunk_follows_the_results_before_it(pool):
    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(pool.map(lambda n: 6 // n, [1, 2, 3, 6, 0, 1], chunksize=3))
    assert seen == [6, 3, 2, 1] and "6 // n" in str(caught.value.__cause__)


@pytest.mark.parametrize(("bad", "kind"), [("crash", BrokenProcessPool), ("lock", TypeError)])
def test_a_chunk_fails_alone_though_it_travels_with_others(runtime, pool, bad, kind):
    def mark(item):
        if item == "crash":
            os._exit(1)
        marks[item] += 1
        return item

    marks, items, seen = aiocpu.share(np.zeros(4000, int)), list(range(4000)), []
    items[2000] = threading.Lock() if bad == "lock" else bad
    results = pool.map(mark, items, chunksize=4)
    pool.shutdown()
    with pytest.raises(kind):
        seen.extend(results)
    assert seen == items[:2000]
    assert marks.tolist() == [1] * 2000 + [0] * 4 + [1] * 1996


def test_cancelled_chunks_never_pass_for_the_end(pool):
    results = pool.map(time.sleep, [0.05] * 200, chunksize=2)
    pool.shutdown(cancel_futures=True)
    with pytest.raises(CancelledError):
        list(results)


def test_chunks_keep_the_timeout(pool):
    with pytest.raises(TimeoutError):
        list(pool.map(time.sleep, [0.1, 0.1], chunksize=2, timeout=0.01))


def test_a_function_may_change_its_copy_and_return_nothing(pool):
    assert pool.submit(list.sort, [2, 1]).result() is None


class ExitsAsItIsLoaded:
    def __reduce__(self):
        return sys.exit, (1,)


@pytest.mark.parametrize(
    ("call", "theirs", "ours"),
    [
        ((os._exit, 1), BrokenProcessPool, aiocpu.WorkerCrashed),
        ((id, ExitsAsItIsLoaded()), BrokenProcessPool, aiocpu.WorkerCrashed),
        ((ExitsAsItIsLoaded,), BrokenProcessPool, aiocpu.WorkerCrashed),
        ((id, threading.Lock()), pickle.PicklingError, TypeError),
        ((lambda: threading.Lock(),), pickle.PicklingError, TypeError),
    ],
)
def test_a_process_pools_handlers_catch_its_errors(pool, call, theirs, ours):
    error = pool.submit(*call).exception()
    assert isinstance(error, theirs) and isinstance(error, ours)
    assert error.__reduce__()[0] is ours
    assert pool.submit(abs, -1).result() == 1
