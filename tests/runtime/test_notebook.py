"""The stop button, in a real kernel."""

import queue
import sys

import pytest

from ..support import PATIENCE, posix_only, require

pytestmark = [posix_only, pytest.mark.filterwarnings("ignore")]

SET_UP = """
import asyncio, os, queue, threading, time, aiocpu
runtime, release = aiocpu.Runtime(), threading.Event()
await runtime.__aenter__()

def nap(seconds):
    time.sleep(0.3)  # The loop is asleep by then, and nothing else will wake it.
    open(FOLDER + "/begun", "w").close()
    time.sleep(seconds)

def hold():
    nap(0)
    release.wait()
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    require("ipykernel")
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpec

    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=argv)
    manager.start_kernel()
    client = manager.client()

    def run(code, presses=0):
        """Return the name of the cell's error, if it had one."""
        (folder / "begun").unlink(missing_ok=True)
        client.execute(code, stop_on_error=False)
        while presses:
            with pytest.raises(queue.Empty):
                client.get_shell_msg(timeout=0.05 if presses == 1 else 0.3)
            if (folder / "begun").exists():
                manager.interrupt_kernel()
                if presses := presses - 1:
                    with pytest.raises(queue.Empty):
                        client.get_shell_msg(timeout=1.5)
        return client.get_shell_msg(timeout=PATIENCE)["content"].get("ename")

    try:
        client.start_channels()
        client.wait_for_ready(2 * PATIENCE)
        assert run(f"FOLDER = {str(folder)!r}\n{SET_UP}") is None
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("await runtime.parallel_map(nap, [0] * 9999)", "CancelledError"),
        ("await runtime.run(nap, 999, isolate=True)", "CancelledError"),
        ("await runtime.pipeline([999]).map(nap, isolate=True).run()", "CancelledError"),
        ("await runtime.pipeline(map(nap, [999])).run()", "CancelledError"),
        ("runtime.blocking.run(nap, 999, isolate=True)", "KeyboardInterrupt"),
        (
            "with runtime.blocking.iterate(runtime.as_completed(nap, [999], isolate=True)) as it:\n"
            "    list(it)",
            "KeyboardInterrupt",
        ),
    ],
)
def test_one_press_stops_a_cell_and_its_work(kernel, cell, error):
    assert kernel(cell, presses=1) == error
    assert kernel("assert not runtime.stats().running") is None


@pytest.mark.parametrize("block", ["runtime", "aiocpu.Runtime()"])
def test_a_second_press_gives_up_on_a_stuck_thread(kernel, block):
    cell = f"release.clear()\nasync with {block} as own: await own.run(hold)"
    assert kernel(cell, presses=2) == "CancelledError"
    assert kernel("release.set(); assert await runtime.run(abs, -1) == 1") is None


def test_a_later_timeout_is_no_press_and_kills_nothing(kernel):
    assert kernel("await runtime.run(nap, 999, isolate=True)", presses=1) == "CancelledError"
    cell = """
pid = await runtime.run(os.getpid, isolate=True, threads=1)
await asyncio.wait([task := asyncio.create_task(runtime.run(nap, 1.3, isolate=True))], timeout=0.1)
task.cancel()
await asyncio.wait([task])
os.kill(pid, 0)
"""
    assert kernel(cell) is None
