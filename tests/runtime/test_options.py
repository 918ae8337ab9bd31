"""Options are read as they were meant, and errors about them tell the truth."""

import inspect
import re

import numpy as np
import pytest

import aiocpu

ARGUMENTS = {
    "run": (int,),
    "parallel_map": (int, [1]),
    "as_completed": (int, [1]),
    "broadcast": (int,),
    "parallel_for": (id, 1),
    "schedule": (id, 1),
    "run_steps": (),
    "map_array": (abs, np.ones(1)),
    "stream": (list,),
    "batcher": (list,),
    **dict.fromkeys(["map", "filter", "flat_map", "transform"], (list,)),
}


async def call(method, *args, **options):
    result = method(*args, **options)
    return await result if inspect.iscoroutine(result) else result


@pytest.mark.parametrize("name", ARGUMENTS)
async def test_an_unknown_keyword_lists_just_the_options_that_work(solo, name):
    fronts = (solo, solo.blocking) if hasattr(solo, name) else (solo.pipeline([]),)
    for front in filter(lambda each: hasattr(each, name), fronts):
        method = getattr(front, name)
        with pytest.raises(TypeError, match="'chunksize'") as caught:
            await call(method, *ARGUMENTS[name], chunksize=1)
        listed = set(re.search("options are (.*);", str(caught.value))[1].split(", "))
        own = {
            n for n, p in inspect.signature(method).parameters.items() if p.default is not p.empty
        }
        assert listed >= own | {"mode"}
        for option in listed & {"isolate", "abandon_on_cancel"}:
            await call(method, *ARGUMENTS[name], **{option: True})


async def test_a_flag_refuses_text(solo):
    for name, method, *args in [
        *((name, aiocpu.Runtime) for name in ("smt", "watch", "diagnose")),
        ("smt", solo.reconfigure),
        ("smt", aiocpu.plan, solo.topology, "full"),
        *((name, solo.run, int) for name in ("isolate", "abandon_on_cancel", "kill_on_cancel")),
        ("return_exceptions", solo.parallel_map, int, []),
        ("return_exceptions", solo.as_completed, int, []),
        ("check", solo.map_array, abs, [1]),
        ("item_errors", solo.batcher, list),
        ("isolate", solo.executor),
        *((name, solo.pipeline([]).map, int) for name in ("ordered", "isolate")),
        ("cancel_on_disconnect", aiocpu.asgi.PowerMiddleware, id),
    ]:
        with pytest.raises(TypeError, match=f"{name}='false' is text"):
            await call(method, *args, **{name: "false"})


def test_a_cpu_list_may_be_bytes():
    machine = aiocpu.Topology.synthetic(big=range(64))
    assert aiocpu.plan(machine, "full", cpus=b"0-1\n").cpus == (0, 1)


def test_an_error_that_a_variable_causes_names_it(monkeypatch):
    monkeypatch.setenv("AIOCPU_CPUS", "9999")
    with pytest.raises(ValueError, match="AIOCPU_CPUS=9999"), aiocpu.Runtime():
        pass
