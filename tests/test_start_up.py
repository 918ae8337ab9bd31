"""A first call loads only what it needs, and the rest behaves as if it had been loaded too."""

import ast
import importlib
import importlib.util
import os
from pathlib import Path

import pytest

from .support import run_script

OPTIONAL = [
    "aiocpu._blocking",
    "aiocpu._isolate.memory",
    "aiocpu._isolate.parent",
    "aiocpu._work.arrays",
    "aiocpu._work.executor",
    "aiocpu._work.kernels",
    "aiocpu._work.maps",
    "aiocpu._work.steps",
    "aiocpu._workers.functions.instances",
    "aiocpu._workers.observing.callbacks",
    "aiocpu._workers.observing.stats",
    "aiocpu._workers.observing.trace",
    "aiocpu.asgi",
    "aiocpu.streams",
    "aiocpu.topology._saved",
    "aiocpu.topology._stored",
    "json",
    "uuid",
]


def test_a_first_call_leaves_the_optional_parts_unimported():
    source = """
        import asyncio, importlib.util, sys
        before = set(sys.modules)
        import aiocpu
        asyncio.run(aiocpu.to_thread(int))
        print([name for name in sys.argv[1:] if name in sys.modules.keys() - before])
        assert all(map(importlib.util.find_spec, sys.argv[1:]))
    """
    assert run_script(source, *OPTIONAL) == "[]"


@pytest.mark.parametrize("name", ["aiocpu", "aiocpu._features", "aiocpu.streams"])
def test_type_checkers_and_freezers_see_an_import_of_each_name(name):
    module = importlib.import_module(name)
    body = ast.parse(Path(module.__file__).read_text("utf-8")).body
    (block,) = [node for node in body if isinstance(node, ast.If)]
    assert {alias.name for node in block.body for alias in node.names} == set(module._HOMES)
    imported = {"__spec__": module.__spec__, "__package__": module.__spec__.parent}
    exec(compile(ast.Module(block.body, []), name, "exec"), imported)
    assert all(imported[each] is getattr(module, each) for each in module._HOMES)


def test_names_are_listed_before_they_are_loaded():
    source = """
        import aiocpu
        assert set(aiocpu.__all__) <= set(dir(aiocpu)) and not hasattr(aiocpu, "Streem")
        assert set(aiocpu.streams.__all__) <= set(dir(aiocpu.streams))
        from aiocpu import *
        print([name for name in aiocpu.__all__ if name not in globals()])
    """
    assert run_script(source) == "[]"


def test_a_name_is_aiocpus_however_its_module_is_reached():
    source = """
        import importlib, aiocpu
        homes = aiocpu._HOMES | {n: ".streams" + h for n, h in aiocpu.streams._HOMES.items()}
        del homes["asgi"], homes["streams"]
        things = [getattr(importlib.import_module(h, "aiocpu"), n) for n, h in homes.items()]
        print({thing.__module__ for thing in things})
    """
    assert run_script(source) == "{'aiocpu'}"


def test_what_a_method_returns_pickles_before_its_class_is_named():
    source = """
        import pickle, typing, aiocpu
        stats = aiocpu.default_runtime().stats()
        assert pickle.loads(pickle.dumps(stats)) == stats
        assert typing.get_type_hints(aiocpu.Runtime.stats)["return"] is type(stats)
        print(type(stats).__module__, type(aiocpu.default_runtime().stream(list)).__module__)
    """
    assert run_script(source) == "aiocpu aiocpu"


def test_no_stand_in_hides_a_module_that_has_not_been_loaded():
    source = """
        import pathlib, sys, aiocpu
        root = pathlib.Path(aiocpu.__file__).parents[1]
        paths = [
            root.joinpath(*name.split("."))
            for name, module in sys.modules.items()
            if name.startswith("aiocpu.") and module.__spec__ is None
        ]
        assert paths
        print([p for p in paths if p.with_suffix(".py").exists() or (p / "__init__.py").exists()])
    """
    assert run_script(source) == "[]"


def test_no_part_that_is_loaded_on_demand_registers_a_hook():
    source = """
        import atexit, os, threading, aiocpu
        import concurrent.futures.process  # WorkerCrashed's base. Its hooks are for its pools.
        hooks = []
        is_ours = lambda hook: "aiocpu" in (hook["after_in_child"].__module__ or "")
        os.register_at_fork = atexit.register = threading._register_atexit = (
            lambda *args, **kwargs: hooks.append((args, kwargs))
        )
        aiocpu._features.load_all()
        from aiocpu import *
        # The standard library's own, such as `random`'s, only tidy up in a child, in any order.
        print([hook for hook in hooks if [*hook[1]] != ["after_in_child"] or is_ours(hook[1])])
    """
    assert run_script(source) == "[]"


def test_a_part_can_first_be_used_by_an_exit_handler():
    source = """
        import atexit, aiocpu
        atexit.register(lambda: print(aiocpu.default_runtime().blocking.parallel_map(abs, [-1])))
    """
    assert run_script(source) == "[1]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_a_part_that_another_thread_is_loading():
    source = """
        import os, sys, threading, warnings, aiocpu
        warnings.simplefilter("ignore", DeprecationWarning)
        loading, forking = threading.Event(), threading.Event()

        class Stall:  # It holds up the import of the part until the fork has begun.
            def find_spec(name, path, target=None):
                if name == "aiocpu._work.kernels":
                    loading.set()
                    assert forking.wait(30)

        sys.meta_path.insert(0, Stall)
        os.register_at_fork(before=forking.set)
        thread = threading.Thread(target=lambda: aiocpu.Blocking)
        thread.start()
        assert loading.wait(30)
        if not (child := os.fork()):
            os._exit(hasattr(sys.modules["aiocpu._blocking"], "Blocking"))
        thread.join()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_script(source) == "1"
