import asyncio
import contextvars
import itertools
import multiprocessing
import threading
import traceback

import pytest

import aiocpu

from ..support import PATIENCE, cpu, own_threads, require, run_script, same, until


@pytest.fixture
async def joblib():
    require("joblib")
    import joblib

    from aiocpu.integrations.joblib import register

    register()
    yield joblib
    await until(lambda: "aiocpu-joblib" not in own_threads())


@pytest.fixture
def parallel(joblib):
    def parallel(runtime, fn, items, n_jobs=-1, mode=None, **options):
        with joblib.parallel_config(backend="aiocpu", runtime=runtime, mode=mode):
            return joblib.Parallel(n_jobs, **options)(joblib.delayed(fn)(item) for item in items)

    return parallel


def meeting(count):
    """A function that returns only once this many threads are in it."""
    barrier = threading.Barrier(count, timeout=PATIENCE)
    return lambda item: (barrier.wait(), item)[1]


async def test_results_keep_their_order_and_memory_is_shared(runtime, parallel):
    assert parallel(runtime, same, range(500)) == list(range(500))
    assert parallel(runtime, same, range(3000), pre_dispatch="all") == list(range(3000))
    assert parallel(runtime, same, range(9), pre_dispatch=1, batch_size=2) == list(range(9))
    assert parallel(runtime, same, []) == []
    seen = []
    parallel(runtime, lambda _: seen.append(cpu()), range(5), require="sharedmem")
    assert len(seen) == 5


async def test_n_jobs_counts_the_runtimes_threads(runtime, joblib, parallel):
    with joblib.parallel_config(backend="aiocpu", runtime=runtime):
        counts = [joblib.effective_n_jobs(n) for n in (None, 1, 2, 5, -1, -2, -9)]
        assert counts == [1, 1, 2, 5, 2, 1, 1]
        with runtime.power(threads=1):
            assert joblib.effective_n_jobs(-1) == 1
    for n_jobs in 2, -1:
        assert parallel(runtime, meeting(2), range(6), n_jobs) == list(range(6))
    for n_jobs in 1, None:
        here = parallel(runtime, lambda _: threading.get_ident(), [0], n_jobs)
        assert here == [threading.get_ident()]


@pytest.mark.parametrize(("n_jobs", "width"), [(-2, 1), (2, 2), (3, 3)])
async def test_n_jobs_caps_how_many_run_at_once(pair, parallel, gate, n_jobs, width):
    async with aiocpu.Runtime(topology=pair, spill_after=0.001) as runtime:
        results = parallel(runtime, gate, range(6), n_jobs, return_as="generator")
        await gate.reached(width)
        await runtime.run(int)  # Any further batch would have been ahead of this.
        assert len(gate.arrived) == width
        gate.open()
        assert list(results) == list(range(6))


async def test_every_task_has_the_callers_mode_and_context(duo, joblib, parallel):
    big, little = duo.topology.allowed
    request = contextvars.ContextVar("request")
    request.set("mine")
    with duo.power("low"):
        seen = parallel(duo, lambda _: (cpu(), request.get()), range(50))
        assert seen == [(little, "mine")] * 50
        assert parallel(duo, cpu, range(50), mode="high") == [big] * 50
    named = joblib.Parallel(2, backend="aiocpu", runtime=duo, mode="low")
    assert named(joblib.delayed(cpu)() for _ in range(20)) == [little] * 20
    with duo.power("high"):
        assert await duo.run(lambda: parallel(duo, cpu, range(9), mode="low")) == [little] * 9


async def test_an_error_keeps_its_traceback_and_stops_the_rest(solo, joblib):
    ran = []

    def fail_at_two(item):
        ran.append(item)
        return 1 / (item - 2)

    with (
        joblib.parallel_config(backend="aiocpu", runtime=solo),
        joblib.Parallel(2, pre_dispatch="all") as reused,
    ):
        with pytest.raises(ZeroDivisionError) as caught:
            reused(joblib.delayed(fail_at_two)(item) for item in range(100))
        assert reused(joblib.delayed(abs)(item) for item in (-1, -2)) == [1, 2]
    assert ran == [0, 1, 2]
    assert traceback.extract_tb(caught.tb)[-1].name == "fail_at_two"


async def test_generators_are_lazy_and_independent(runtime, joblib, parallel, gate):
    def hold_the_first(item):
        return gate(item) if item == 0 else item

    with joblib.parallel_config(backend="aiocpu", runtime=runtime, n_jobs=2):
        unordered = joblib.Parallel(return_as="generator_unordered")(
            joblib.delayed(hold_the_first)(item) for item in range(4)
        )
        endless = joblib.Parallel(return_as="generator")(
            joblib.delayed(same)(item) for item in itertools.count()
        )
    assert list(itertools.islice(endless, 20)) == list(range(20))
    with pytest.warns(UserWarning, match="cancelled"):
        endless.close()
    assert list(itertools.islice(unordered, 3)) == [1, 2, 3]
    gate.open()
    assert list(unordered) == [0]


@pytest.mark.parametrize("from_worker", [False, True])
async def test_a_timeout_does_not_wait_for_the_running_task(solo, parallel, gate, from_worker):
    def call():
        with pytest.raises(multiprocessing.TimeoutError):
            parallel(solo, gate, range(9), timeout=0.02)

    await (solo.run if from_worker else asyncio.to_thread)(call)
    assert not gate.passed
    gate.open()
    await solo.run(int)
    assert len(gate.arrived) <= 1


async def test_overload_refuses_a_parallel_that_has_not_begun(pair, parallel, gate):
    async with aiocpu.Runtime(topology=pair, max_pending=0) as runtime:
        assert parallel(runtime, same, range(50), 8) == list(range(50))
    async with aiocpu.Runtime(topology=pair, cpus=pair.allowed[:1], max_pending=0) as runtime:
        runtime.executor().submit(gate)
        with pytest.raises(aiocpu.Overloaded):
            parallel(runtime, same, range(3))
        gate.open()


async def test_overload_never_cuts_a_parallel_short(runtime, parallel, monkeypatch):
    kind, attempts = type(runtime.executor()), itertools.count()
    submit = kind.submit

    def refuse_two_in_three(*args):
        if next(attempts) % 3:
            raise aiocpu.Overloaded
        return submit(*args)

    monkeypatch.setattr("aiocpu.integrations.joblib._CALL_SECONDS", 0)
    monkeypatch.setattr(kind, "submit", refuse_two_in_three)
    assert parallel(runtime, same, range(5), -2) == list(range(5))


async def test_closing_the_runtime_fails_a_parallel_unless_its_worker_started_it(
    pair, parallel, gate, monkeypatch
):
    # A turn that has begun may finish, and one of any length could hold all nine tasks.
    monkeypatch.setattr("aiocpu.integrations.joblib._CALL_SECONDS", 0)
    async with aiocpu.Runtime(topology=pair) as runtime:
        outside = parallel(runtime, gate, range(9), -2, return_as="generator")
        inside = runtime.executor().submit(parallel, runtime, gate, range(9), -2)
        await gate.reached(2)
        asyncio.get_running_loop().call_soon(gate.open)
    assert inside.result() == list(range(9))
    with pytest.raises(aiocpu.RuntimeClosed):
        list(outside)


@pytest.mark.parametrize("spill_after", [None, 0.001])
async def test_a_parallel_on_the_runtimes_own_workers_never_deadlocks(
    pair, joblib, parallel, spill_after
):
    def nest(depth):
        if depth == 0:
            return cpu() in pair.allowed
        return sum(joblib.Parallel(2)(joblib.delayed(nest)(depth - 1) for _ in range(3)))

    async with aiocpu.Runtime(topology=pair, spill_after=spill_after) as runtime:
        assert parallel(runtime, nest, [3] * 4) == [27] * 4
        assert await runtime.run(parallel, runtime, meeting(2), range(6)) == list(range(6))
        for return_as in "list", "generator", "generator_unordered":

            def call(_):
                return sorted(parallel(runtime, same, range(20), return_as=return_as))

            calls = [runtime.run(call, n) for n in range(50 if spill_after else 4)]
            assert await asyncio.gather(*calls) == [list(range(20))] * len(calls)


async def test_a_worker_runs_the_tasks_of_a_mode_that_has_no_other_thread(solo, parallel):
    assert await solo.run(lambda: parallel(solo, same, range(9), mode="high")) == list(range(9))


async def test_bad_arguments_are_named(runtime, joblib, parallel):
    with pytest.raises(TypeError, match="runtime='mine'"):
        joblib.parallel_config(backend="aiocpu", runtime="mine")
    with pytest.raises(ValueError, match="fastest"):
        joblib.parallel_config(backend="aiocpu", mode="fastest")
    with pytest.raises(ValueError, match="n_jobs=0"):
        parallel(runtime, same, [1], 0)


def test_ctrl_c_starts_no_further_task():
    require("joblib")
    run_script("""
        import signal, joblib, pytest, aiocpu
        from aiocpu.integrations.joblib import register
        from tests.support import Gate

        def interrupt(item):
            if item == 0:
                signal.raise_signal(signal.SIGINT)
            gate(item)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        register()
        gate = Gate()
        with aiocpu.Runtime() as runtime:
            parallel = joblib.Parallel(2, backend="aiocpu", runtime=runtime)
            with pytest.raises(KeyboardInterrupt):
                parallel(joblib.delayed(interrupt)(item) for item in range(100))
            gate.open()
        assert set(gate.arrived) <= {0, 1}
        """)


def test_a_grid_search_of_forests_runs_on_the_default_runtime():
    require("joblib", "sklearn")
    run_script("""
        import asyncio, joblib, sklearn, aiocpu
        from sklearn.datasets import load_iris
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.model_selection import GridSearchCV
        from aiocpu.integrations.joblib import register

        def score(forest, X, y):
            assert aiocpu.current_worker() and sklearn.get_config()["working_memory"] == 77
            return forest.score(X, y)

        def search(n_jobs, scoring):
            forest = RandomForestClassifier(4, n_jobs=n_jobs, random_state=0)
            grid = GridSearchCV(
                forest, {"max_depth": [1, 3]}, scoring=scoring, n_jobs=n_jobs, error_score="raise"
            )
            with joblib.parallel_config("aiocpu"), sklearn.config_context(working_memory=77):
                return list(grid.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"])

        register()
        expected = search(1, None)
        assert search(-1, score) == expected
        assert asyncio.run(aiocpu.to_thread(search, -1, score)) == expected
        """)
