"""Clusters run in programs of their own, since Dask leaves threads and global state behind."""

import textwrap

from ..support import require, run_script

PRELUDE = """
import asyncio, logging, threading
import distributed
from distributed import Client, Scheduler, Worker, get_client, get_worker, worker_client
import aiocpu
from aiocpu.integrations.dask import RuntimePlugin
from tests.support import PATIENCE, Gate, cores, own_threads, until
import tests.support as shared  # Tasks are pickled, so they reach a gate through a module.

logging.disable()
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
ONE_CORE = {"topology": aiocpu.Topology.synthetic(big=cores(1))}

def is_on_runtime():
    try:
        return bool(aiocpu.current_worker())
    except RuntimeError:
        return False

def at_gate(item):
    return shared.gate(item)

async def outcome(future):
    try:
        return await future
    except Exception as error:
        return error

async def on_cluster(scenario):
    async with Scheduler(dashboard=False, **LOCAL) as scheduler:
        async with Client(scheduler.address, asynchronous=True) as client:
            def new_worker(nthreads=2, **options):
                return Worker(scheduler.address, nthreads=nthreads, **LOCAL, **options)

            def run(fn, *args, **options):
                return client.submit(fn, *args, pure=False, **options)

            await asyncio.wait_for(scenario(client, new_worker, run), PATIENCE)
    await until(lambda: not own_threads())
"""


def on_cluster(scenario):
    require("distributed")
    return run_script(f"{PRELUDE}{textwrap.dedent(scenario)}\nasyncio.run(on_cluster(scenario))")


def test_tasks_run_on_the_runtime_with_all_that_dask_gives_them():
    printed = on_cluster("""
        def look_around():
            distributed.metrics.context_meter.digest_metric("looked", 3, "count")
            distributed.print("from a task")
            worker = get_worker()
            return worker.address, get_client().scheduler.address, worker.get_current_task()

        async def scenario(client, new_worker, run):
            async with new_worker() as worker:
                await client.register_plugin(RuntimePlugin(**ONE_CORE))
                assert await run(lambda: aiocpu.current_worker().cpu.id) == cores(1)[0]
                seen = await run(look_around, key="look")
                assert seen == (worker.address, client.scheduler.address, "look")
                metrics = {k[-2]: v for k, v in worker.digests_total.items() if k[0] == "execute"}
                assert metrics["looked"] == 3 and "thread-cpu" in metrics
                assert isinstance(await outcome(run(divmod, 1, 0)), ZeroDivisionError)

                strict = RuntimePlugin(max_pending=0, spill_after=None, **ONE_CORE)
                await client.register_plugin(strict)
                shared.gate = Gate()
                held = run(at_gate, 1)
                await shared.gate.reached()
                assert isinstance(await outcome(run(abs, 1)), aiocpu.Overloaded)
                await held.cancel()
                await until(lambda: worker.state.tasks[held.key].state == "cancelled")
                shared.gate.open()
                await until(lambda: held.key not in worker.state.tasks)
        """)
    assert "from a task" in printed


def test_tasks_that_wait_for_tasks_never_run_out_of_threads():
    on_cluster("""
        def descend(depth):
            if depth == 0:
                return []
            with worker_client() as client:
                return [is_on_runtime(), *client.submit(descend, depth - 1, pure=False).result()]

        def secede_twice():
            for _ in range(2):
                child = get_client().submit(abs, -1, pure=False)
                distributed.secede()
                assert child.result() == 1
                distributed.rejoin()
            return is_on_runtime()

        def wait_without_seceding():
            return get_client().submit(is_on_runtime, pure=False).result()

        async def scenario(client, new_worker, run):
            async with new_worker():
                await client.register_plugin(RuntimePlugin(**ONE_CORE))
                assert await run(wait_without_seceding)
                assert await run(secede_twice)
                assert await run(descend, 45) == [True] * 32 + [False] * 13
                assert await run(is_on_runtime)
                await client.register_plugin(RuntimePlugin(spill_after=None, **ONE_CORE))
                assert await run(descend, 3) == [True, False, False]
                assert await run(secede_twice)
        """)


def test_the_plugin_can_be_shared_replaced_and_removed_under_running_tasks():
    on_cluster("""
        async def scenario(client, new_worker, run):
            plugin = RuntimePlugin(**ONE_CORE)
            async with new_worker(plugins=[plugin]) as worker:
                async with new_worker(plugins=[plugin]) as other:
                    assert await run(is_on_runtime, workers=other.address)
                assert await run(is_on_runtime)

                await client.register_plugin(plugin)
                await client.register_plugin(plugin, name="second")
                await client.unregister_worker_plugin("aiocpu")
                assert await run(is_on_runtime)
                await client.unregister_worker_plugin("second")
                assert not await run(is_on_runtime)
                await until(lambda: not own_threads())

                failed = client.register_plugin(RuntimePlugin(initializer=lambda: 1 / 0))
                assert isinstance(await outcome(failed), ZeroDivisionError)
                assert not await run(is_on_runtime)

                await client.register_plugin(RuntimePlugin(spill_after=None, **ONE_CORE))
                shared.gate = Gate()
                held = run(at_gate, 1)
                await shared.gate.reached()
                queued = run(abs, -2)
                await until(lambda: len(worker.active_keys) == 2)
                await client.unregister_worker_plugin("aiocpu")
                assert await queued == 2
                shared.gate.open()
                assert await held == 1

            await client.register_plugin(RuntimePlugin(spill_after=None, **ONE_CORE))
            shared.gate = Gate()
            async with new_worker() as latecomer:
                futures = [run(at_gate, n) for n in range(2)]
                await until(lambda: len(latecomer.active_keys) == 2 and shared.gate.arrived)
            shared.gate.open()
            await until(lambda: not own_threads())
            assert len(shared.gate.arrived) == 1  # Closing cancelled the one that was queued.
        """)


def test_a_restarted_worker_process_gets_a_new_runtime():
    on_cluster("""
        async def scenario(client, new_worker, run):
            async with distributed.Nanny(client.scheduler.address, silence_logs=50, **LOCAL):
                await client.register_plugin(RuntimePlugin())
                await client.restart()
                assert await run(lambda: aiocpu.current_worker().count) == 1
        """)


def test_bad_settings_are_refused_on_the_client_and_local_schedulers_take_an_executor():
    require("distributed")
    run_script("""
        import dask, pytest, aiocpu
        from aiocpu.integrations.dask import RuntimePlugin

        with pytest.raises(ValueError, match="fastest"):
            RuntimePlugin(mode="fastest")
        with pytest.raises(TypeError, match="nthreads"):
            RuntimePlugin(nthreads=2)

        count = dask.delayed(lambda _: bool(aiocpu.current_worker()))
        total = dask.delayed(sum)([count(n) for n in range(5)])
        executor = aiocpu.default_runtime().executor()  # Reading its size is the first use.
        with dask.config.set(pool=executor):
            assert total.compute() == 5
        assert total.compute(scheduler=executor) == 5
        """)
