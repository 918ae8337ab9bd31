"""Programs that change what a thread, or the interpreter, is."""

import importlib.util
import sys
import textwrap

import pytest

from ..support import linux_only, require, run_script

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}


def patched(library, body, before=""):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    # They warn of their own deprecation, and of the modules that were imported before them.
    quietly = "import warnings; warnings.simplefilter('ignore')"
    loudly = "import aiocpu; warnings.simplefilter('error', aiocpu.AiocpuWarning)"
    return run_script("\n".join([quietly, before, PATCHES[library], loudly, textwrap.dedent(body)]))


@linux_only
@pytest.mark.parametrize("library", PATCHES)
def test_green_workers_leave_the_programs_thread_as_it_is(library):
    body = """
        import os, signal
        from tests.systems import tour

        def state(*_):
            return os.sched_getaffinity(0), os.nice(0), signal.pthread_sigmask(signal.SIG_BLOCK, [])

        first = state()
        with aiocpu.Runtime(pin="core") as runtime:
            for priority in ("high", "normal", "low"):
                assert runtime.blocking.parallel_map(state, "ab", priority=priority) == [first] * 2
        tour.take()
        assert state() == first
    """
    patched(library, body)


@pytest.mark.parametrize("library", PATCHES)
def test_patching_after_the_import_is_refused_with_the_cure(library):
    body = """
        import asyncio
        for use in (aiocpu.Runtime().__enter__, lambda: asyncio.run(aiocpu.to_thread(int))):
            try:
                use()
            except RuntimeError as error:
                print("gevent" in str(error) and "before importing aiocpu" in str(error))
    """
    assert patched(library, body, before="import aiocpu").split() == ["True", "True"]


@pytest.mark.parametrize("option", ["thread", "queue"])
def test_patching_only_one_of_threads_and_queues_is_refused_with_the_cure(option):
    if importlib.util.find_spec("gevent") is None:
        pytest.skip("needs gevent")
    found = run_script(f"""
        import warnings; warnings.simplefilter("ignore")
        from gevent import monkey
        monkey.patch_all({option}=False)
        import aiocpu
        try:
            aiocpu.Runtime().__enter__()
        except RuntimeError as error:
            print(error)
    """)
    assert "both thread=False and queue=False" in found


def in_a_sub_interpreter(body, ending="interpreter.close()"):
    if sys.version_info < (3, 14):
        pytest.skip("needs concurrent.interpreters")
    source = "import asyncio, threading, aiocpu\n" + textwrap.dedent(body)
    return run_script(f"""
        from concurrent import interpreters
        interpreter = interpreters.create()
        interpreter.exec({source!r})
        {ending}
    """)


@pytest.mark.parametrize("ending", ["interpreter.close()", "del interpreter"])
def test_everything_works_in_a_sub_interpreter_which_then_ends(ending):
    in_a_sub_interpreter("from tests.systems import tour; tour.take()", ending)


def test_a_sub_interpreters_threads_and_exit_handlers_may_use_a_runtime_to_the_end():
    found = in_a_sub_interpreter("""
        import atexit
        runtime, is_ending = aiocpu.default_runtime(), threading.Event()
        runtime.blocking.run(int)
        threading._register_atexit(is_ending.set)

        def use(text):
            is_ending.wait()
            runtime.blocking.run(print, text)

        threading.Thread(target=use, args=["thread"]).start()
        atexit.register(use, "handler")
    """)
    assert found.split() == ["thread", "handler"]


@pytest.mark.parametrize("hardware", ["ARM64", "AMD64"])
def test_compiled_steps_are_for_the_process_whatever_hardware_emulates_it(hardware):
    require("numba")
    run_script(f"""
        import platform, numba, numpy as np, aiocpu

        @numba.njit(nogil=True)
        def fill(start, stop, cells):
            cells[start:stop] = 7

        cells = np.zeros(64)
        fill(0, 0, cells)
        platform.machine = lambda: {hardware!r}
        with aiocpu.Runtime() as runtime:
            runtime.blocking.run_steps(aiocpu.Step(fill, len(cells), cells))
        assert (cells == 7).all()
    """)
