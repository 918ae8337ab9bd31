"""What aiocpu asks of Windows. Whether a QoS class moves a thread is up to Windows."""

import ctypes
import hashlib
import threading

import pytest

import aiocpu
from aiocpu import _system

from ..support import keeps_the_gil, mask, run_script, until, windows_only

pytestmark = windows_only

HIGH_QOS, AUTOMATIC, ECO_QOS = (1, 1, 0), (1, 0, 0), (1, 1, 1)


@pytest.fixture
def throttling(monkeypatch):
    """Gives the calling thread's last state that Windows accepted. There is no call to read it."""
    real, accepted = _system._windows._set_information, threading.local()

    def record(thread, kind, state, size):
        assert real(thread, kind, state, size)
        accepted.state = tuple(state)

    monkeypatch.setattr(_system._windows, "_set_information", record)
    return lambda *_: getattr(accepted, "state", AUTOMATIC)


@pytest.mark.parametrize("priority", ["normal", "low"])
async def test_each_mode_has_its_qos_even_on_cores_of_one_kind(solo, throttling, priority):
    modes = ["high", "full", "low", "no_bind", "rand_high", "rand_low", "full"]
    found = [await solo.run(throttling, mode=mode, priority=priority) for mode in modes]
    assert found == [HIGH_QOS, AUTOMATIC, ECO_QOS, AUTOMATIC, HIGH_QOS, ECO_QOS, AUTOMATIC]
    assert throttling() == AUTOMATIC


async def test_a_streams_thread_has_it_too(solo, throttling):
    for mode, expected in (("high", HIGH_QOS), ("full", AUTOMATIC), ("low", ECO_QOS)):
        async with solo.stream(map, throttling, range(3), mode=mode) as states:
            assert [state async for state in states] == [expected] * 3


async def test_a_thread_that_a_call_starts_does_not_have_its_pin(narrow):
    def start_one():
        thread = threading.Thread(target=lambda: seen.append(mask()))
        thread.start()
        thread.join()
        return len(mask())

    seen = []
    assert await narrow.run(start_one) == 1
    assert seen == [mask()]


async def test_a_thread_is_running_while_it_computes_and_not_once_it_sleeps():
    def work():
        while not may_sleep.is_set():
            hashlib.sha256(bytes(1 << 20))
        may_end.wait()

    def used():
        return _system.cpu_seconds(thread.native_id, is_process=False)

    may_sleep, may_end = threading.Event(), threading.Event()
    (thread := threading.Thread(target=work)).start()
    try:
        await until(used)
        assert _system.is_running(thread.native_id)
        may_sleep.set()
        await until(lambda: not _system.is_running(thread.native_id))
    finally:
        may_sleep.set(), may_end.set(), thread.join()


async def test_asking_about_a_worker_keeps_the_gil(solo):
    """Else a look at each of many workers would wait for a busy GIL several times."""
    thread_id = await solo.run(threading.get_native_id)
    assert keeps_the_gil(lambda: (_system.get_mask(thread_id), _system.is_running(thread_id)))


async def test_opening_and_closing_leaks_no_handle():
    def next_handles():
        """Windows gives out the handles that were closed before any new one."""
        kernel32 = ctypes.WinDLL("kernel32")
        handles = [kernel32.CreateEventW(None, 0, 0, None) for _ in range(200)]
        assert all(map(kernel32.CloseHandle, handles))
        return max(handles) // 4

    async def cycle():
        async with aiocpu.Runtime(spill_after=0) as runtime:
            await runtime.run(int, mode="low")
            await runtime.refresh()

    await cycle()
    before = next_handles()
    for _ in range(40):
        await cycle()
    assert next_handles() - before < 20


def test_ctrl_c_which_comes_on_another_thread_ends_a_blocking_call():
    source = """
        import signal, time, aiocpu

        signal.signal(signal.SIGINT, signal.default_int_handler)
        ran = []

        def work(item):
            ran.append(item)
            signal.raise_signal(signal.SIGINT)
            while not aiocpu.current_worker().cancelled:
                time.sleep(0.001)

        with aiocpu.Runtime(threads=1) as runtime:
            try:
                runtime.blocking.parallel_map(work, range(9))
            except KeyboardInterrupt:
                print(ran)
    """
    assert run_script(source) == "[0]"
