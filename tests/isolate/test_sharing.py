"""Shared arrays and memory maps cross by reference, and companions let go of what is over."""

import asyncio
import ctypes
import functools
import gc
import mmap
import multiprocessing
import os
import sys
import tempfile
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aiocpu
from aiocpu._isolate.memory import mapped_files
from aiocpu._system import children

from ..support import child, linux_only, require, run_script, script, until
from . import ways
from .systems import posix_only
from .ways import add_one


def count_open_files():
    if os.name == "posix":
        return len(os.listdir("/dev/fd"))
    return len(mapped_files._received)  # Wine does not count handles. Each of these has two.


def held_by(pid):
    """The inodes of the nameless files that a process has mapped or open."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in maps if "/memfd:" in line}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            inodes |= {link.stat().st_ino} if "/memfd:" in os.readlink(link) else set()
        except FileNotFoundError:
            continue
    return inodes


@pytest.mark.parametrize(
    "source",
    [
        np.arange(12.0).reshape(3, 4),
        np.asfortranarray(np.arange(12).reshape(3, 4)),
        np.arange(20, dtype=">i2")[::-3],
        np.array([(1, "a")], dtype="i4,U3"),
        np.array(["2020-01-01"], dtype="M8[D]"),
        np.array(3.0),
        np.zeros((0, 3)),
        [[1, 2], [3, 4]],
    ],
)
def test_share_gives_an_equal_plain_array(source):
    shared = aiocpu.share(source)
    np.testing.assert_array_equal(shared, np.asarray(source), strict=True)
    assert type(shared) is np.ndarray
    assert shared.flags.writeable and not np.shares_memory(shared, source)
    assert shared.flags.fnc == np.asarray(source).flags.fnc


def test_share_refuses_what_it_would_spoil():
    with pytest.raises(TypeError, match="dtype object"):
        aiocpu.share([{}, {}])
    with pytest.raises(TypeError, match="labels"):
        aiocpu.share(type("Frame", (), {"to_numpy": list})())
    with pytest.raises(TypeError, match="mask"):
        aiocpu.share(np.ma.masked_equal([1, 2], 1))


steps = st.sampled_from([None, 2, -1, -3])
slices = st.builds(slice, st.none() | st.integers(-6, 6), st.none() | st.integers(-6, 6), steps)


@settings(suppress_health_check=list(HealthCheck))
@given(
    index=st.tuples(slices | st.integers(-5, 4), slices),
    is_mapped=st.booleans(),
    flips=st.booleans(),
)
def test_any_view_is_written_through_and_comes_home_as_itself(blocking, index, is_mapped, flips):
    plain = np.arange(35.0).reshape(5, 7)
    with tempfile.NamedTemporaryFile() as file:
        whole = np.memmap(file, "f8", "w+", 5000, (5, 7)) if is_mapped else aiocpu.share(plain)
        whole[...] = plain
        view, expected = (each[index].T if flips else each[index] for each in (whole, plain))
        result = blocking.run(add_one, view, isolate=True)
    expected += 1
    np.testing.assert_array_equal(whole, plain)
    np.testing.assert_array_equal(result, expected)
    assert np.shares_memory(result, whole) == bool(expected.size)


def test_a_running_call_and_its_caller_see_each_others_writes():
    flags = aiocpu.share(np.zeros(2, int))

    def answer():
        flags[0] = 1
        while not flags[1]:
            pass
        return int(flags[1])

    with aiocpu.Runtime() as runtime:
        future = runtime.executor(isolate=True).submit(answer)
        asyncio.run(until(lambda: flags[0] or future.done()))
        flags[1] = 7
        assert future.result() == 7


def test_a_module_that_shares_as_it_is_imported_is_refused(blocking, tmp_path, monkeypatch):
    (tmp_path / "shared_tables.py").write_text(
        "import aiocpu\nTABLE = aiocpu.share([0, 0])\ndef put(): TABLE[0] = 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("shared_tables")
    with pytest.raises(RuntimeError, match=r"'shared_tables'.*as an argument"):
        blocking.run(module.put, isolate=True)
    del sys.modules["shared_tables"]


def test_a_memmap_arrives_as_one_and_its_writes_reach_the_file(blocking, tmp_path):
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "f8", (4, 1000))

    def fill(row):
        out[row] = row + 1
        out[row].flush()
        return type(out[row]), out.filename, out.offset, out.mode

    facts = blocking.parallel_map(fill, range(4), isolate=True)
    assert set(facts) == {(np.memmap, out.filename, out.offset, out.mode)}
    assert np.load(tmp_path / "out.npy")[:, -1].tolist() == [1, 2, 3, 4]


@linux_only
@pytest.mark.parametrize("is_known", [False, True], ids=["first use", "used before"])
@pytest.mark.parametrize("fate", ["deleted", "renamed", "replaced"])
def test_a_map_follows_its_file_and_not_its_name(blocking, tmp_path, fate, is_known):
    path = tmp_path / "a name\nwith é.npy"
    np.save(path, np.zeros(3))
    mapped = np.load(path, mmap_mode="r+")
    if is_known:
        blocking.run(len, mapped, isolate=True)
    path.rename(tmp_path / "other") if fate == "renamed" else path.unlink()
    if fate == "replaced":
        np.save(path, np.full(3, 9.0))
    assert blocking.run(add_one, mapped, isolate=True).tolist() == mapped.tolist() == [1] * 3


@linux_only
def test_a_file_that_is_replaced_as_it_is_looked_up_is_not_mistaken(
    blocking, tmp_path, monkeypatch
):
    from aiocpu._system.children import _linux

    for name, value in (("old.npy", 1), ("new.npy", 2)):
        np.save(tmp_path / name, [value])
    mapped, open_by_name = np.load(tmp_path / "old.npy", mmap_mode="r"), _linux._open_by_name

    def replace_first(*args):
        if (tmp_path / "new.npy").exists():
            (tmp_path / "new.npy").replace(tmp_path / "old.npy")
        return open_by_name(*args)

    monkeypatch.setattr(_linux, "_open_by_name", replace_first)
    assert blocking.run(lambda array: int(array[0]), mapped, isolate=True) == 1
    assert not (tmp_path / "new.npy").exists()


def test_an_error_brings_a_copy_of_a_shared_array(blocking):
    with pytest.raises(KeyError) as caught:
        blocking.run(lambda row: ways.throw(KeyError(row)), aiocpu.share([4, 5]), isolate=True)
    assert caught.value.args[0].tolist() == [4, 5]


@linux_only
def test_errors_that_are_kept_do_not_keep_a_companions_memory():
    gc.collect()
    before = held_by(os.getpid())
    with aiocpu.Runtime() as runtime:
        errors = runtime.blocking.parallel_map(
            ways.LoadsAs, [ways.explode], isolate=True, return_exceptions=True
        )
        assert held_by(os.getpid()) - before
    assert not held_by(os.getpid()) - before
    assert isinstance(errors[0], ValueError)


def test_where_the_system_cannot_tell_a_memmaps_own_name_is_used(blocking, tmp_path, monkeypatch):
    def cannot_tell(address, flags):
        raise NotImplementedError

    monkeypatch.setattr(mapped_files, "open_mapped_file", cannot_tell)
    mapped = np.memmap(tmp_path / "file", "i1", "w+", 70_000, (3,))
    shared = aiocpu.share([0, 0])
    blocking.parallel_map(add_one, [mapped[1:], shared[1:]], isolate=True)
    assert [*mapped, *shared] == [0, 1, 1, 0, 1]


@posix_only("Windows lets nobody move a mapped file")
def test_a_map_that_once_failed_to_cross_by_name_is_never_copied(blocking, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "open_mapped_file", children._posix.open_mapped_file)
    monkeypatch.setattr(children, "CAN_FIND_MAPS", False)
    mapped = np.memmap(path := tmp_path / "file", "i1", "w+", shape=1)
    blocking.run(add_one, mapped, isolate=True)
    path.rename(tmp_path / "elsewhere")
    for _ in range(2):
        with pytest.raises(OSError, match="memory map could not be passed"):
            blocking.run(add_one, mapped, isolate=True)
    (tmp_path / "elsewhere").rename(path)
    blocking.run(add_one, mapped, isolate=True)
    assert mapped[0] == 2


@linux_only
def test_other_maps_of_files_cross_by_reference_too(blocking, tmp_path):
    block = SharedMemory(create=True, size=32)
    try:
        with tempfile.TemporaryFile() as file:
            file.truncate(3 * mmap.PAGESIZE)
            raw = mmap.mmap(file.fileno(), 32, offset=2 * mmap.PAGESIZE)
        shared = aiocpu.share(np.zeros(4))
        arrays = [np.ndarray(4, "f8", block.buf), np.frombuffer(raw), shared.view(np.recarray)]
        results = blocking.parallel_map(lambda array: array.fill(2) or array, arrays, isolate=True)
        assert [array.tolist() for array in arrays] == [[2] * 4] * 3
        del arrays
        block.close()
        raw.close()
        assert [array.tolist() for array in results] == [[2] * 4] * 3
    finally:
        block.unlink()


def test_what_is_read_only_stays_so_and_what_is_private_is_copied(blocking, tmp_path):
    np.save(path := tmp_path / "file.npy", np.zeros(3))
    for array in (np.load(path, mmap_mode="r"), np.broadcast_to(aiocpu.share([1.0]), (3,))):
        with pytest.raises(ValueError, match="read-only"):
            blocking.run(add_one, array, isolate=True)
    copy_on_write = mmap.mmap(-1, 24, access=mmap.ACCESS_COPY)
    for private in (np.load(path, mmap_mode="c"), np.frombuffer(copy_on_write)):
        private[:] = 5
        assert blocking.run(add_one, private, isolate=True).tolist() == [6] * 3
        assert private.tolist() == [5] * 3
    masked = np.ma.masked_array(aiocpu.share([1, 2]), [True, False])
    assert blocking.run(np.ma.sum, masked, isolate=True) == 2
    assert blocking.run(add_one, masked, isolate=True).tolist() == masked.tolist() == [None, 3]
    assert not np.load(path).any()


def at_address(array):
    return np.ctypeslib.as_array(
        ctypes.cast(array.ctypes.data, ctypes.POINTER(ctypes.c_double)), [4]
    )


def test_shared_memory_that_cannot_cross_is_refused(blocking):
    raw, anonymous, ours = (
        multiprocessing.RawArray("d", 4),
        mmap.mmap(-1, 32),
        aiocpu.share([0.0] * 4),
    )
    for memory in (
        *(raw, multiprocessing.RawValue("d"), np.frombuffer(raw), np.ctypeslib.as_array(raw)[1:]),
        *(np.frombuffer(anonymous), memoryview(anonymous), at_address(ours)),
    ):
        with pytest.raises(
            TypeError, match=r"argument 1 of bool .*made for sharing.*aiocpu\.share"
        ):
            blocking.run(bool, [memory], isolate=True)
    with pytest.raises(TypeError, match=r"variable 'raw'.*made for sharing"):
        blocking.run(lambda: raw[0], isolate=True)
    private = np.ones(4)
    for memory in (
        at_address(private),
        memoryview(private),
        np.frombuffer(bytes(8)),
        ctypes.c_int(1),
    ):
        assert blocking.run(bool, [memory], isolate=True)


def test_an_array_on_shared_memory_is_written_through_or_refused(blocking):
    block = SharedMemory(create=True, size=32)
    try:
        array = np.ndarray(4, "f8", block.buf)
        if children.CAN_FIND_MAPS:
            blocking.run(lambda a: add_one(a).sum(), array, isolate=True)
            assert array.sum() == 4
        else:
            with pytest.raises(TypeError, match="made for sharing"):
                blocking.run(len, array, isolate=True)
    finally:
        block.unlink()


def test_a_tensor_is_refused_if_its_memory_is_shared_and_watched_if_not():
    require("torch")
    source = """
        import aiocpu, numpy as np, pytest, torch
        with aiocpu.Runtime(threads=1) as runtime:
            run = lambda fn, *args: runtime.blocking.run(fn, *args, isolate=True)
            shared, ours = torch.zeros(3).share_memory_(), aiocpu.share(np.zeros(3))
            for each in (shared, shared.numpy(), torch.from_numpy(ours)[1:]):
                with pytest.raises(TypeError, match="made for sharing"):
                    run(len, each)
            assert run(len, torch.from_numpy(np.zeros(3))) == run(len, shared.clone()) == 3
            run(lambda model: model(torch.ones(3)) is None or None, torch.nn.Linear(3, 1))
            with pytest.raises(ValueError, match="change is lost"):
                run(lambda x: x.add_(1) is None or None, torch.zeros(3))
            generator = torch.Generator().manual_seed(0)
            draw = lambda own: torch.rand(1, generator=own).item()
            assert run(draw, generator) != run(draw, generator)
    """
    run_script(source)


@posix_only("Windows does not let a mapped file shrink")
def test_a_map_whose_file_has_shrunk_fails_alone(blocking, tmp_path):
    maps = [np.memmap(tmp_path / f"{n}", "i1", "w+", shape=(9999,)) for n in range(3)]
    os.truncate(tmp_path / "1", 10)
    results = blocking.parallel_map(len, maps, chunk_size=3, isolate=True, return_exceptions=True)
    assert results[::2] == [9999, 9999]
    assert "memory map could not be passed" in str(results[1])


def test_an_array_that_a_companion_shares_outlives_it(blocking):
    made, pid = blocking.run(lambda: (aiocpu.share([1, 2]), os.getpid()), isolate=True)
    os.kill(pid, ways.KILL)
    blocking.run(add_one, made, isolate=True)
    assert made.tolist() == [2, 3]


def test_small_pieces_of_many_files_cost_no_descriptors(blocking, tmp_path):
    np.save(path := tmp_path / "file.npy", np.arange(1e6))
    blocking.run(int, isolate=True)
    before = count_open_files()
    pieces = blocking.parallel_map(
        lambda n: np.load(path, mmap_mode=["r", "r+"][n % 2])[n:99], range(9), isolate=True
    )
    assert count_open_files() <= before
    whole = blocking.run(functools.partial(np.load, mmap_mode="r"), path, isolate=True)
    np.load(path, mmap_mode="r+")[:] = 0
    assert (pieces[5][0], whole[5]) == (5, 0)


@linux_only
async def test_shared_memory_goes_with_its_last_reference(solo):
    pid = await solo.run(os.getpid, isolate=True)
    before = held_by(os.getpid())
    table = aiocpu.share(np.ones(1000))
    (inode,) = held_by(os.getpid()) - before

    def in_a_cycle(table):
        def count(number):
            return count(number - 1) if number else table.sum()

        return count

    assert await solo.parallel_map(in_a_cycle(table), [1], isolate=True) == [1000]
    assert inode in held_by(pid)
    del table
    await until(lambda: gc.collect() < 0 or inode not in held_by(pid) | held_by(os.getpid()))


@linux_only
async def test_a_killed_program_leaves_no_shared_memory(tmp_path):
    source = """
        import os, sys, time, aiocpu
        table = aiocpu.share([1, 2])
        def report():
            print(os.getpid(), table[0], flush=True)
            time.sleep(3600)
        aiocpu.default_runtime().blocking.run(report, isolate=True)
    """
    with child(script(source)) as process:
        pid = int(process.stdout.readline().split()[0])
        maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
        shared = [line for line in maps if line.split()[1] == "rw-s"]
        assert len(shared) == 2 and all(line.endswith("(deleted)") for line in shared)
    await until(lambda: not ways.is_running(pid))


@posix_only("needs a limit on descriptors")
def test_running_out_of_descriptors_names_the_cure():
    source = """
        import resource, aiocpu, numpy
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        try:
            [aiocpu.share([1]) for _ in range(40)]
        except OSError as error:
            print(*error.__notes__)
    """
    assert "ulimit -n" in run_script(source)


class Tracer:
    """Arrives as an object in a cycle, which leaves a file for as long as it lives."""

    def __init__(self, path, size):
        self.path, self.size = path, size

    def __reduce__(self):
        class Trace:
            def __init__(self, path, cargo):
                self.path, self.cycle = path, self
                self.found = os.listdir(path.parent)
                path.touch()

            def __del__(self):
                self.path.unlink(missing_ok=True)

        return Trace, (self.path, bytes(self.size))


@pytest.mark.parametrize("front", ["run", "map", "stage", "batcher", "failed map"])
async def test_a_finished_jobs_function_is_dropped_while_idle(solo, tmp_path, front):
    tracer = Tracer(tmp_path / "alive", 2 << 20)

    def work(item):
        return [tracer.path.exists() / (front != "failed map")]

    if front == "run":
        kept = await solo.run(work, 0, isolate=True)
    elif front == "stage":
        async with (kept := solo.pipeline([0]).map(work, isolate=True)) as results:
            assert [result async for result in results] == [[1]]
    elif front == "batcher":
        async with solo.batcher(work, isolate=True) as kept:
            assert await kept(0) == 1
    else:
        kept = await asyncio.gather(
            solo.parallel_map(work, [0], isolate=True), return_exceptions=True
        )
    await until(lambda: not tracer.path.exists())
    assert kept


def test_a_large_function_is_gone_before_the_next_arrives(blocking, tmp_path):
    for number in range(3):
        tracer = Tracer(tmp_path / f"{number}", 33 << 20)
        assert blocking.parallel_map(lambda _: tracer.found, [0], isolate=True) == [[]]


async def test_an_instance_lasts_as_long_as_its_per_worker(solo, tmp_path):
    def make_model():
        return tempfile.NamedTemporaryFile(dir=tmp_path)

    models = [aiocpu.per_worker(make_model)]
    names = {await solo.run(lambda model: model().name, models[0], isolate=True) for _ in range(3)}
    assert {str(path) for path in tmp_path.iterdir()} == names and len(names) == 1
    models.clear()
    await until(lambda: not any(tmp_path.iterdir()))
