import asyncio
import contextvars
import os
import threading
import weakref

import pytest

import aiocpu

from ..support import PATIENCE, mask, needs_pins, run_script, same, until
from .helpers import collect


class Model:
    def __init__(self):
        self.thread = threading.current_thread()


async def test_each_worker_makes_one_on_first_use(runtime):
    made = []

    @aiocpu.per_worker
    def model():
        made.append(instance := Model())
        return instance

    assert not made
    first = await runtime.broadcast(model)
    assert await runtime.broadcast(model) == first
    assert all(await runtime.parallel_map(lambda _: model().thread is Model().thread, range(99)))
    assert len(made) == len(set(first)) == 2


@needs_pins
async def test_the_factory_runs_with_the_pin_lifted(narrow):
    made_on = aiocpu.per_worker(mask)
    during, after = await narrow.run(lambda: (made_on(), mask()))
    assert (during, len(after)) == (set(narrow.topology.allowed), 1)


async def test_a_factory_that_raises_is_tried_again(solo):
    outcomes = iter([0, 1])
    value = aiocpu.per_worker(lambda: 1 / next(outcomes))
    with pytest.raises(ZeroDivisionError):
        await solo.run(value)
    assert [await solo.run(value), await solo.run(value)] == [1, 1]


async def test_streams_reuse_an_instance_but_never_share_one(runtime):
    model = aiocpu.per_worker(Model)
    in_turn = [await collect(runtime.stream(lambda: [model()])) for _ in range(5)]
    assert len({each for (each,) in in_turn}) == 1
    async with runtime.stream(iter, model, None) as a, runtime.stream(iter, model, None) as b:
        assert await anext(a) is not await anext(b)


async def test_instances_go_with_the_runtime(runtime):
    model = aiocpu.per_worker(Model)
    references = [weakref.ref(await runtime.run(model))]
    references += await collect(runtime.stream(lambda: [weakref.ref(model())]))
    await runtime.aclose()
    await until(lambda: not any(reference() for reference in references))


async def test_each_companion_makes_one_for_all_its_jobs(solo):
    token = aiocpu.per_worker(lambda: (os.getpid(), os.urandom(8)))
    (first,) = {await solo.run(lambda: token(), isolate=True) for _ in range(3)}
    assert first[0] != os.getpid()


def test_it_works_as_a_decorator_in_a_script():
    source = """
        import os, aiocpu
        @aiocpu.per_worker
        def token():
            return os.urandom(8)
        with aiocpu.Runtime(threads=1, cpus=aiocpu.Topology.read().allowed[:1]) as runtime:
            print(len({runtime.blocking.run(lambda: token(), isolate=True) for _ in range(3)}))
    """
    assert run_script(source) == "1"


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="not callable"):
        aiocpu.per_worker(Model())
    with pytest.raises(TypeError, match="no arguments"):
        aiocpu.per_worker(lambda path: Model())
    with pytest.raises(TypeError, match="generator"):
        aiocpu.per_worker(lambda: (yield))
    with pytest.raises(RuntimeError, match=r"per_worker\(Model\).*outside"):
        aiocpu.per_worker(Model)()


@pytest.mark.parametrize("kind", ["factory", "initializer"])
async def test_set_up_code_runs_one_at_a_time(pair, kind):
    def load():
        loading.append(1)
        others.append(len(loading) - 1)
        # A second load could begin meanwhile. It must not, so only time can end this wait.
        second_has_begun.set() if len(loading) > 1 else second_has_begun.wait(0.05)
        loading.pop()

    loading, others, second_has_begun = [], [], threading.Event()
    models = [aiocpu.per_worker(load) for _ in range(2)]
    async with aiocpu.Runtime(topology=pair, initializer=load if kind != "factory" else None) as rt:
        if kind == "factory":
            await rt.broadcast(lambda: models[aiocpu.current_worker().index]())
    assert others == [0, 0]


async def test_a_factory_may_wait_for_work_that_needs_other_set_up(runtime):
    both, inner = threading.Barrier(2), aiocpu.per_worker(threading.get_ident)

    def load():
        with aiocpu.Runtime(threads=1, initializer=int):
            return runtime.blocking.parallel_map(lambda _: (both.wait(PATIENCE), inner())[1], "ab")

    assert len(set(await runtime.run(aiocpu.per_worker(load)))) == 2


async def test_a_factory_may_wait_for_another_runtime_that_needs_set_up(solo):
    inner = aiocpu.per_worker(int)
    async with aiocpu.Runtime(threads=1) as other:

        def load():
            other.executor().submit(contextvars.Context().run, lambda: inner())
            return other.blocking.run(same, 1)

        assert await asyncio.wait_for(solo.run(aiocpu.per_worker(load)), PATIENCE) == 1
