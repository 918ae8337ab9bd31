"""A companion has what a multiprocessing child has, and follows its parent."""

import asyncio
import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest

import aiocpu

from ..support import PATIENCE, PROJECT, linux_only, require, run_command, run_script
from . import ways
from .systems import posix_only


def run_file(folder, source, *flags):
    (folder / "main.py").write_text(textwrap.dedent(source))
    return run_command([sys.executable, *flags, folder / "main.py", "an argument"])


def test_it_has_the_flags_and_the_state_of_a_spawned_child(tmp_path):
    source = f"""
        import multiprocessing, os, sys
        sys.path.insert(0, {str(PROJECT)!r})
        import aiocpu
        def facts():
            key = bytes(multiprocessing.current_process().authkey)
            method = multiprocessing.get_start_method(allow_none=True)
            return tuple(sys.flags), sys.warnoptions, sys.argv, key, method
        def family():
            parent = multiprocessing.parent_process()
            return parent.pid, parent.is_alive(), sys.stdin.read()
        with aiocpu.Runtime() as runtime:
            assert runtime.blocking.run(int, isolate=True) == 0
        multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[-1])
         # Starting one has not fixed it.
        with runtime:
            print(runtime.blocking.run(facts, isolate=True) == facts())
            print(runtime.blocking.run(family, isolate=True) == (os.getpid(), True, ""))
    """
    flags = ["-I", "-O", "-X", "utf8", "-W", "error::UserWarning"]
    assert run_file(tmp_path, source, *flags) == "True\nTrue"


def test_the_parents_shared_memory_and_managers_work_and_outlive_it(tmp_path):
    source = """
        import multiprocessing, os, aiocpu
        from multiprocessing import resource_tracker
        from multiprocessing.shared_memory import SharedMemory
        def tracker():
            return os.name == "posix" and os.fstat(resource_tracker.getfd()).st_ino
        def use(block, seen):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seen.append(pool.apply(abs, [-block.buf[0]]))
            return tracker()
        if __name__ == "__main__":
            block = SharedMemory(create=True, size=8)
            block.buf[0] = 7
            with multiprocessing.Manager() as manager:
                seen = manager.list()
                with aiocpu.Runtime() as runtime:
                    theirs = runtime.blocking.run(use, block, seen, isolate=True)
                print(list(seen), theirs == tracker())
            block.unlink()
    """
    assert run_file(tmp_path, source) == "[7] True"


def test_a_pipe_is_refused_rather_than_sent_as_a_number(blocking):
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, pytest.raises(TypeError, match=r"argument 1.*Connection"):
        blocking.run(id, theirs, isolate=True)


def test_a_file_in_the_working_folder_does_not_hide_the_standard_library(tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / "socket.py").write_text("raise SystemExit('the wrong one')")
    source = "import aiocpu; print(aiocpu.default_runtime().blocking.run(abs, -1, isolate=True))"
    (tmp_path / "main.py").write_text(source)
    # multiprocessing's own tracker does find it, and says so on standard error.
    command, env = [sys.executable, tmp_path / "main.py"], os.environ | {"PYTHONPATH": str(PROJECT)}
    assert subprocess.check_output(command, cwd=folder, env=env, timeout=PATIENCE).strip() == b"1"


@posix_only("needs sessions")
def test_it_is_in_the_parents_session_so_that_nice_counts_and_in_a_group_of_its_own(blocking):
    session, group, pid = blocking.run(
        lambda: (os.getsid(0), os.getpgid(0), os.getpid()), isolate=True, priority="low"
    )
    assert (session, group) == (os.getsid(0), pid)


@linux_only
def test_the_tracker_has_neither_the_pin_nor_the_nice_value_of_the_first_call():
    source = """
        import os, aiocpu
        from multiprocessing import resource_tracker
        def placing(pid):
            return os.sched_getaffinity(pid), os.getpriority(os.PRIO_PROCESS, pid)
        with aiocpu.Runtime() as runtime:
            runtime.blocking.run(int, isolate=True, priority="low")
            print(placing(resource_tracker._resource_tracker._pid) == placing(0))
    """
    assert run_script(source) == "True"


@posix_only("Windows does not let the working folder be deleted")
def test_it_follows_the_folder_even_one_that_is_deleted_or_made_again(
    blocking, tmp_path, monkeypatch
):
    def read():
        return blocking.run(Path("data").read_text, isolate=True)

    for name, text in (("a", "first"), ("b", "second"), ("b", "third")):
        (folder := tmp_path / name).mkdir()
        (folder / "data").write_text(text)
        monkeypatch.chdir(folder)
        assert read() == text
        if name == "b":
            (folder / "data").unlink()
            folder.rmdir()
    monkeypatch.chdir(tmp_path / "a")
    assert read() == "first"
    folder.mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    with pytest.raises(FileNotFoundError):
        read()


def test_a_folder_that_the_parent_has_left_can_be_deleted_and_made_again(blocking, tmp_path):
    for text in ("first", "second"):
        (folder := tmp_path / "folder").mkdir()
        (folder / "data").write_text(text)
        with contextlib.chdir(folder):
            assert blocking.run(Path("data").read_text, isolate=True) == text
        shutil.rmtree(folder)
        assert blocking.run(os.getcwd, isolate=True) == os.getcwd()


def test_a_thread_that_an_item_leaves_stays_in_the_folder(blocking, tmp_path):
    def later():
        ways.wait_for(tmp_path / "go")
        (tmp_path / "draft").write_text(os.getcwd())
        (tmp_path / "draft").rename(tmp_path / "folder")

    blocking.run(lambda: threading.Thread(target=later).start(), isolate=True)
    (tmp_path / "go").touch()
    ways.wait_for(tmp_path / "folder")
    assert (tmp_path / "folder").read_text() == os.getcwd()


def test_an_items_change_of_folder_reaches_no_later_job_but_a_broadcasts_does(tmp_path):
    with aiocpu.Runtime() as runtime:
        runtime.blocking.parallel_map(os.chdir, [tmp_path] * 9, isolate=True)
        assert set(asyncio.run(runtime.broadcast(os.getcwd, isolate=True))) == {os.getcwd()}
        asyncio.run(runtime.broadcast(os.chdir, tmp_path, isolate=True))
        assert runtime.blocking.run(os.getcwd, isolate=True) == str(tmp_path)


def test_it_ends_like_a_program_with_its_pools_and_exit_handlers(tmp_path):
    source = """
        import concurrent.futures, atexit, sys, aiocpu
        pool = aiocpu.per_worker(lambda: concurrent.futures.ProcessPoolExecutor(1))
        def work():
            sys.kept = pool()
            atexit.register(print, pool().submit(abs, -3).result())
        with aiocpu.Runtime() as runtime:
            runtime.blocking.run(work, isolate=True)
    """
    assert run_file(tmp_path, source, "-W", "ignore") == "3"


def test_an_instance_that_is_a_file_is_flushed_at_the_end(tmp_path):
    source = """
        import aiocpu
        @aiocpu.per_worker
        def log():
            return open(NAME, "w")
        def work():
            log().write("row")
        NAME = __file__ + ".log"
        with aiocpu.Runtime() as runtime:
            runtime.blocking.run(work, isolate=True)
    """
    run_file(tmp_path, source, "-W", "ignore")
    assert (tmp_path / "main.py.log").read_text() == "row"


def test_plain_pickle_finds_what_a_script_has_sent(tmp_path):
    source = """
        import dataclasses, pickle, aiocpu
        @dataclasses.dataclass
        class Model:
            weight: int
        def triple(x):
            return 3 * x
        def load(data):
            model = pickle.loads(data)
            return isinstance(model, Model), pickle.dumps((model, triple))
        run = aiocpu.default_runtime().blocking.run
        fits, data = run(load, pickle.dumps(Model(2)), isolate=True)
        print(fits, pickle.loads(data) == (Model(2), triple))
    """
    assert run_file(tmp_path, source) == "True True"


def test_it_follows_the_path_the_environment_and_the_limits(blocking, tmp_path, monkeypatch):
    monkeypatch.setenv("AIOCPU_TEST_GOES", "1")
    blocking.run(lambda: os.environ.update(AIOCPU_TEST_OWN="own"), isolate=True)
    (tmp_path / "added_later.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("AIOCPU_TEST_COMES", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", "9")
    monkeypatch.delenv("AIOCPU_TEST_GOES")
    names = ["AIOCPU_TEST_GOES", "AIOCPU_TEST_COMES", "AIOCPU_TEST_OWN", "OMP_NUM_THREADS"]
    assert blocking.parallel_map(os.getenv, names, isolate=True) == [None, "2", "own", "1"]
    assert blocking.run(lambda: __import__("added_later").VALUE, isolate=True) == 3
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 77)
    try:
        assert blocking.run(sys.getrecursionlimit, isolate=True) == limit + 77
    finally:
        sys.setrecursionlimit(limit)


def test_a_variable_may_go_while_the_environment_is_being_read(blocking, monkeypatch):
    def list_and_then_remove(environ):  # as another thread might
        names = list(list_names(environ))
        environ.pop("AIOCPU_TEST_GOES", None)
        return iter(names)

    list_names = type(os.environ).__iter__
    monkeypatch.setenv("AIOCPU_TEST_GOES", "1")
    assert blocking.run(os.getenv, "AIOCPU_TEST_GOES", isolate=True) == "1"
    monkeypatch.setattr(type(os.environ), "__iter__", list_and_then_remove)
    assert blocking.run(abs, -1, isolate=True) == 1
    list(os.environ)  # It goes now, unless that call has listed the names already.
    assert blocking.run(os.getenv, "AIOCPU_TEST_GOES", isolate=True) is None


def test_it_follows_an_environment_that_a_test_has_replaced(blocking):
    with mock.patch("os.environ", {**os.environ, "AIOCPU_TEST_COMES": "1"}):
        assert blocking.run(os.getenv, "AIOCPU_TEST_COMES", isolate=True) == "1"
    assert blocking.run(os.getenv, "AIOCPU_TEST_COMES", isolate=True) is None


def test_it_follows_the_warning_filters_without_importing_their_categories(blocking):
    class Mine(UserWarning):
        pass

    class Finer(Mine):
        pass

    def warn(category):
        warnings.warn("careful", category, stacklevel=1)
        return "pytest" in sys.modules

    def outcomes():
        kinds = [UserWarning, Mine, Finer]
        results = blocking.parallel_map(warn, kinds, isolate=True, return_exceptions=True)
        return [result and type(result) for result in results]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", pytest.PytestWarning)
        assert outcomes() == [False] * 3
        warnings.simplefilter("error", Mine)
        assert outcomes() == [False, Mine, Finer]
    assert outcomes() == [UserWarning, Mine, Finer]


def test_what_a_killed_item_printed_is_not_lost():
    source = """
        import os, aiocpu
        def work():
            print("last words")
            os._exit(1)
        try:
            aiocpu.default_runtime().blocking.run(work, isolate=True)
        except aiocpu.WorkerCrashed:
            pass
    """
    assert run_script(source) == "last words"


def test_the_decorators_of_a_script_work(tmp_path):
    source = """
        import functools, os, typing, aiocpu
        Id = typing.NewType("Id", int)
        @functools.cache
        def model():
            return os.urandom(8)
        @functools.lru_cache(maxsize=2, typed=True)
        def scaled(n):
            return n * SCALE, os.urandom(8)
        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        @functools.singledispatch
        def kind(value):
            return "other"
        @kind.register
        def _(value: list):
            return [kind(each) for each in value]
        class Shape:
            @functools.cached_property
            def area(self):
                return Id(4)
            @functools.lru_cache
            def sides(self):
                return 3
        with aiocpu.Runtime(cpus=aiocpu.Topology.read().allowed[:1]) as runtime:
            run = functools.partial(runtime.blocking.run, isolate=True)
            first = run(model)
            assert first == run(lambda: model()) != model()
            assert run(lambda: model.cache_clear() or model()) != first
            SCALE = 2
            one = run(scaled, 1)
            SCALE = 3
            assert run(scaled, 1) == one and run(scaled, 1.0)[0] == 3
            run(scaled, 5)
            assert run(scaled, 1)[0] == 3
            print(run(fibonacci, 90), run(kind, [1]), run(lambda s: (s.area, s.sides()), Shape()))
    """
    assert run_file(tmp_path, source) == "2880067194370816120 ['other'] (4, 3)"


def test_a_modules_per_worker_has_one_instance_however_it_is_reached(tmp_path):
    (tmp_path / "models.py").write_text(
        "import os, aiocpu\n"
        "token = aiocpu.per_worker(lambda: os.urandom(8))\n"
        "def use(): return token()\n"
    )
    source = """
        import aiocpu
        from models import token, use
        with aiocpu.Runtime(cpus=aiocpu.Topology.read().allowed[:1]) as runtime:
            users = (lambda: token(), use, token)
            print(len({runtime.blocking.run(fn, isolate=True) for fn in users}))
    """
    assert run_file(tmp_path, source) == "1"


def test_a_frozen_app_does_not_run_itself_again(tmp_path):
    require("PyInstaller")
    (tmp_path / "app.py").write_text(
        textwrap.dedent("""
        import multiprocessing, os, aiocpu
        if os.environ["SUPPORT"]:
            multiprocessing.freeze_support()
        print("main", flush=True)
        with aiocpu.Runtime() as runtime:
            try:
                print(runtime.blocking.run(lambda: 6 * 7, isolate=True))
            except aiocpu.WorkerCrashed as error:
                print(error)
        """)
    )
    unused = [
        f"--exclude-module={name}" for name in ("numpy", "numba", "rich", "setuptools", "torch")
    ]
    unused += [
        f"--exclude-module={name}" for name in ("anyio", "uvloop", "llvmlite", "sklearn", "cv2")
    ]
    build = [sys.executable, "-m", "PyInstaller", f"--paths={PROJECT}", *unused, "app.py"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)

    def run(support):
        command, env = [tmp_path / "dist/app/app"], os.environ | {"SUPPORT": support}
        return subprocess.check_output(command, env=env, text=True, timeout=PATIENCE).splitlines()

    assert run("yes") == ["main", "42"]
    lines = run("")
    assert lines.count("main") <= 4 and "freeze_support()" in "".join(lines)
