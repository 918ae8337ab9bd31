"""Promises about whole programs, each run as one."""

import ctypes.util
import os
import signal

import pytest

from ..support import (
    PATIENCE,
    child,
    cores,
    linux_only,
    loop_factories,
    needs_pins,
    posix_only,
    run_script,
    script,
)

both_loops = pytest.mark.parametrize("loop", loop_factories())


def test_importing_is_light_and_starts_nothing():
    assert (
        run_script("""
        import sys, threading, aiocpu
        heavy = {"numpy", "rich", "anyio", "cloudpickle", "threadpoolctl", "uvloop"}
        print(heavy & set(sys.modules), threading.active_count())
    """)
        == "set() 1"
    )


@both_loops
def test_exit_without_close_waits_for_the_running_call(loop):
    source = f"""
        import asyncio, atexit, threading, {loop}, aiocpu
        running, exiting = threading.Event(), threading.Event()
        atexit.register(exiting.set)

        def work(i):
            running.set()
            exiting.wait()
            print("finished", i)

        async def main():
            global runtime
            runtime = await aiocpu.Runtime(threads=1).start()
            await runtime.run(int, priority="low")
            asyncio.ensure_future(runtime.parallel_map(work, range(9), abandon_on_cancel=True))
            await asyncio.to_thread(running.wait)

        {loop}.run(main())
    """
    assert run_script(source) == "finished 0"


@both_loops
@pytest.mark.parametrize(
    "waiting", ["await work", "t = asyncio.create_task(work); await asyncio.sleep(999)"]
)
def test_one_ctrl_c_ends_a_long_map_after_its_running_calls(loop, waiting):
    source = f"""
        import asyncio, signal, sys, time, {loop}, aiocpu
        signal.signal(signal.SIGINT, signal.default_int_handler)
        begun, ended = [], []

        def slow(i):
            begun.append(i)
            if i == 5:
                print("running", flush=True)
                if sys.platform == "win32":  # There it comes on a thread other than the main one.
                    signal.raise_signal(signal.SIGINT)
            time.sleep(0.01)
            ended.append(i)

        async def main():
            async with aiocpu.Runtime() as runtime:
                work = runtime.parallel_map(slow, range(1_000_000))
                {waiting}

        try:
            {loop}.run(main())
        except KeyboardInterrupt:
            print("interrupted", len(begun) == len(ended))
    """
    with child(script(source)) as process:
        assert process.stdout.readline() == "running\n"
        if os.name == "posix":
            process.send_signal(signal.SIGINT)
        process.wait(PATIENCE)
        output = process.stdout.read()
    assert (output, process.returncode) == ("interrupted True\n", 0)


@posix_only
def test_a_forked_child_is_refused_and_can_start_its_own_runtime():
    assert run_script("""
        import asyncio, os, sys, warnings, aiocpu
        warnings.filterwarnings("ignore", ".*fork")
        runtime = asyncio.run(aiocpu.Runtime().start())
        asyncio.run(runtime.run(int, isolate=True))

        async def in_child():
            try:
                await runtime.run(int)
            except aiocpu.RuntimeClosed as error:
                print("fork" in str(error))
            await runtime.aclose()
            async with aiocpu.Runtime() as own:
                print(await own.run(int, "2"))

        if not os.fork():
            asyncio.run(in_child())
            sys.exit()
        print(os.wait()[1], asyncio.run(runtime.run(int, "3", isolate=True)))
        asyncio.run(runtime.aclose())
    """).split() == ["True", "2", "0", "3"]


@both_loops
def test_a_result_may_arrive_after_its_loop_closed(loop):
    source = f"""
        import asyncio, gc, threading, {loop}, aiocpu
        runtime = {loop}.run(aiocpu.Runtime().start())
        gate = threading.Event()

        async def leave_behind():
            asyncio.ensure_future(runtime.run(gate.wait, abandon_on_cancel=True))
            await asyncio.sleep(0)

        {loop}.run(leave_behind())
        gate.set()
        print(set({loop}.run(runtime.broadcast(int, "1"))))
        {loop}.run(runtime.aclose())
        gc.collect()
    """
    assert run_script(source) == "{1}"


@needs_pins
@pytest.mark.parametrize("options", ["", "pin='cluster'", "pin='none'", "topology=everything"])
def test_no_mask_leaves_the_set_that_the_process_was_given(options):
    given = cores(2)[1]
    source = f"""
        import asyncio, threading, warnings, aiocpu
        from aiocpu._system import get_mask
        from tests.support import give_process
        warnings.simplefilter("ignore", aiocpu.AiocpuWarning)
        everything = aiocpu.Topology.read()
        give_process([{given}])

        def masks():
            with aiocpu.unpinned():
                threads = [t.native_id for t in threading.enumerate() if t.native_id]
                return set().union(*map(get_mask, threads))

        async def main():
            async with aiocpu.Runtime({options}) as runtime:
                seen = []
                for mode in aiocpu.PowerMode:
                    seen += await runtime.broadcast(masks, mode=mode)
            print(set().union(*seen))

        asyncio.run(main())
    """
    assert run_script(source) == str({given})


@needs_pins
def test_concurrent_processes_wake_different_cores_first():
    first_cpu = 10_000 + os.getpid() % 50_000  # Made up, so that no other program has claimed one.
    source = f"""
        import asyncio, aiocpu

        async def main():
            topology = aiocpu.Topology.synthetic(big=[{first_cpu}, {first_cpu + 1}])
            async with aiocpu.Runtime(topology=topology, pin="none") as runtime:
                print(await runtime.run(lambda: aiocpu.current_worker().cpu.id), flush=True)
                await asyncio.Event().wait()

        asyncio.run(main())
    """
    with child(script(source)) as first:
        taken = first.stdout.readline()
        for _ in range(5):
            with child(script(source)) as second:
                assert second.stdout.readline() not in (taken, "")


BLAS = """
    import asyncio, os, aiocpu, threadpoolctl
    os.environ["OPENBLAS_NUM_THREADS"] = "2"

    def blas():
        return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()][0]
"""


def test_blas_is_capped_even_if_imported_late_and_restored_by_the_last_runtime():
    cores(2)
    assert run_script(
        BLAS
        + """
    async def main():
        first = await aiocpu.Runtime().start()
        await first.broadcast(int)
        import numpy
        print(blas(), set(await first.broadcast(blas)))
        second = await aiocpu.Runtime().start()
        await first.aclose()
        print(await second.run(blas, native_threads=1))
        await second.aclose()
        print(blas())
        with threadpoolctl.threadpool_limits(1):
            print(blas())

    asyncio.run(main())
    """
    ).split() == ["2", "{1}", "1", "2", "1"]


def test_an_idle_runtime_caps_nobodys_blas():
    cores(2)
    assert (
        run_script(
            BLAS
            + """
    import numpy

    async def main():
        for limit in (None, 2):
            async with aiocpu.Runtime(native_threads=limit) as wide:
                print(await wide.run(blas))
                async with aiocpu.Runtime(native_threads=1):
                    print(await wide.run(blas))
                print(await wide.run(blas))

    asyncio.run(main())
    """
        ).split()
        == ["2"] * 6
    )


@linux_only
def test_openmp_is_capped_in_every_worker():
    if not (library := ctypes.util.find_library("gomp")):
        pytest.skip("needs libgomp")
    assert (
        run_script(f"""
        import asyncio, ctypes, os, aiocpu
        os.environ["OMP_NUM_THREADS"] = "4"

        async def main():
            async with aiocpu.Runtime() as runtime:
                await runtime.broadcast(int)
                size = ctypes.CDLL({library!r}).omp_get_max_threads
                await runtime.refresh()
                print(size(), set(await runtime.broadcast(size)))

        asyncio.run(main())
    """)
        == "4 {1}"
    )


@posix_only
@both_loops
@pytest.mark.parametrize("imports", ["", "import anyio"])
def test_cancellation_waits_with_no_free_descriptor(loop, imports):
    source = f"""
        import asyncio, contextlib, os, resource, sys, threading, {loop}, aiocpu
        {imports}

        def work(*_):
            aiocpu.current_worker().on_cancel(told.set)
            running.set()
            assert go_on.wait(30)
            ended.append(1)

        async def through_pipeline():
            async with runtime.pipeline(iter([0])).map(work) as results:
                await anext(results)

        async def main():
            global runtime, running, told, go_on, ended
            runtime = await aiocpu.Runtime().start()
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            with contextlib.suppress(OSError):
                while os.dup(1):
                    pass
            modules = set(sys.modules)
            for call in (runtime.run(work), runtime.parallel_map(work, [0]), through_pipeline()):
                running, told, go_on, ended = *(threading.Event() for _ in range(3)), []
                task = asyncio.create_task(call)
                while not running.is_set():
                    await asyncio.sleep(0)
                task.cancel()
                while not told.is_set():
                    await asyncio.sleep(0)
                asyncio.get_running_loop().call_later(0.01, go_on.set)
                await asyncio.wait([task])
                print(task.cancelled(), ended, end=" ")
            await runtime.aclose()
            print(set(sys.modules) - modules)
            os.closerange(40, 64)

        {loop}.run(main())
    """
    assert run_script(source) == "True [1] " * 3 + "set()"
