"""What is listed in public_api.txt is released. Lines may be added or extended, never broken."""

import dataclasses
import enum
import importlib
import inspect
import io
import pickle
import pkgutil
import subprocess
import sys
import traceback
import typing
from pathlib import Path

import pytest

import aiocpu
from aiocpu import _moved

from .public_values import constants, public_values
from .support import PROJECT, require, run_script

# Users get these from the runtime, so their constructors are private.
NOT_CONSTRUCTED = {
    "Actor",
    "Installation",
    *(
        "Batcher",
        "Blocking",
        "Chunk",
        "Completions",
        "KernelJob",
        "PerWorker",
        "Pipeline",
        "Stream",
    ),
    "Worker",
}
PROTOCOLS = {"__aenter__", "__await__", "__call__", "__enter__"}
OPTIONS = {
    "mode": None,
    "threads": None,
    "priority": None,
    "isolate": False,
    "abandon_on_cancel": False,
    "native_threads": None,
    "timeout": None,
    "kill_on_cancel": False,
}


def signature(function):
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "self"]
    if bare and bare[-1].name == "options":  # Spell them out.
        (shared,) = typing.get_args(
            eval(function.__annotations__[bare.pop().name], function.__globals__)
        )
        bare += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in OPTIONS.items()
            if name in shared.__optional_keys__
        ]
    text = str(full.replace(parameters=bare, return_annotation=full.empty))
    return f"{text} async" if inspect.iscoroutinefunction(function) else text


def describe(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{signature(thing)}"
    elif issubclass(thing, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}"
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in thing)
    else:
        members = dict(vars(thing))
        if dataclasses.is_dataclass(thing):
            members |= dict.fromkeys(field.name for field in dataclasses.fields(thing))
        elif name not in NOT_CONSTRUCTED:
            yield f"{name}{signature(thing.__init__)}"
        for key, member in sorted(members.items()):
            if key in PROTOCOLS or not key.startswith("_"):
                function = getattr(member, "__func__", member)
                yield f"{name}.{key}{signature(function) if inspect.isfunction(function) else ''}"


def public_api():
    things = {name: getattr(aiocpu, name) for name in aiocpu.__all__ if name != "asgi"}
    things |= {f"asgi.{name}": getattr(aiocpu.asgi, name) for name in aiocpu.asgi.__all__}
    return [line for name, thing in things.items() for line in describe(name, thing)]


def test_names_and_signatures_are_as_released():
    assert public_api() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_public_modules_export_nothing_else():
    names = [m.name for m in pkgutil.iter_modules(aiocpu.__path__) if not m.name.startswith("_")]
    assert names == ["asgi", "integrations", "power", "runtime", "streams", "topology", "window"]
    for name in names[2:]:
        assert set(importlib.import_module(f"aiocpu.{name}").__all__) <= set(aiocpu.__all__)


@pytest.mark.parametrize(
    ("module", "library", "released"),
    [
        ("dask", "distributed", "RuntimePlugin(**settings)"),
        ("joblib", "joblib", "register()"),
        ("prometheus", "prometheus_client", "instrument(runtime, registry=None)"),
    ],
)
def test_an_integration_is_as_released_and_is_loaded_only_on_request(module, library, released):
    require(library)
    source = f"""
        import inspect, sys, aiocpu, aiocpu.integrations
        assert "{library}" not in sys.modules
        import aiocpu.integrations.{module} as module
        for name in module.__all__:
            given = inspect.signature(getattr(module, name)).parameters.values()
            print(name, inspect.Signature([p.replace(annotation=p.empty) for p in given]), sep="")
    """
    assert run_script(source) == released


def test_pickles_made_by_the_first_release_load_in_a_fresh_process():
    source = """
        import pickle, sys
        with open(sys.argv[1], "rb") as file:
            values = pickle.load(file)
        import aiocpu
        machine = aiocpu.Topology.synthetic(big=[0], little=[1])
        stats = values.pop("Stats")
        assert type(stats) is aiocpu.Stats and type(stats.workers[0]) is aiocpu.WorkerStats
        assert (stats.workers[0].items, type(stats.queues["low"])) == (1, aiocpu.QueueStats)
        assert values.pop("PipelineStats").stages[0].name == "source"
        assert values.pop("Overloaded").args == ("full",)
        assert values.pop("values") == [machine, aiocpu.plan(machine, "low"), aiocpu.Window(2, 3)]
        print(all(getattr(aiocpu, name) is value for name, value in values.pop("names").items()))
    """
    assert run_script(source, Path(__file__).with_name("first_release.pickle")) == "True"


SECOND_RELEASE = Path(__file__).with_name("second_release.pickle")
CLASSES = [name for name in aiocpu.__all__ if inspect.isclass(getattr(aiocpu, name))]


def test_pickles_made_by_the_second_release_load_in_a_fresh_process():
    source = """
        import pickle, sys
        with open(sys.argv[1], "rb") as file:
            values = pickle.load(file)
        import aiocpu
        from tests.public_values import constants
        assert values["constants"].items() <= constants().items()
        assert [error.args for error in values["errors"]] == [("why",)] * 6
        stats, chunk, stages = values["stats"], values["chunk stats"], values["pipeline stats"]
        parts = stats, *stats.workers, stats.queues["low"], *stats.batchers, chunk, stages
        for part in (*parts, *stages.stages):
            assert type(part) is getattr(aiocpu, type(part).__name__)
            assert repr(part)  # It reads every field.
        assert (stats.batchers[0].items, chunk.function) == (1, "sorted")
        step = values["step"]
        assert (step.kernel, step.args) == (print, ("argument",))
        assert (step.extent, step.chunk_size) == (7, 2)
        assert values["middleware"].app is print
        assert values["decorator"](abs).__wrapped__ is abs
        print(aiocpu.default_runtime().blocking.run(values["per_worker"]))
    """
    assert run_script(source, SECOND_RELEASE) == "[]"


def modules_named_by(pickled):
    modules = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickled)).load()
    return {module for module in modules if module.startswith("aiocpu")}


def test_the_former_homes_are_the_private_modules_that_the_releases_named():
    files = SECOND_RELEASE, SECOND_RELEASE.with_name("first_release.pickle")
    named = {module for file in files for module in modules_named_by(file.read_bytes())}
    assert {module for module in named if "._" in module} == set(_moved.FORMER_HOMES)


def test_a_former_home_answers_when_its_class_has_left_it(monkeypatch):
    monkeypatch.delattr(sys.modules["aiocpu.topology._model"], "Topology")
    assert pickle.loads(b"caiocpu.topology._model\nTopology\n.") is aiocpu.Topology


def test_no_stand_in_for_a_former_home_hides_a_module_that_is_loaded_later():
    stand_ins = [
        PROJECT.joinpath(*name.split("."))
        for name, module in sys.modules.copy().items()
        if name.startswith("aiocpu.") and not hasattr(module, "__file__")
    ]
    assert stand_ins
    for path in stand_ins:
        assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists()


async def test_new_pickles_name_only_public_modules():
    pickled = pickle.dumps(await public_values())
    assert modules_named_by(pickled) == {"aiocpu", "aiocpu.asgi"}


def test_public_names_reach_a_companion_by_reference():
    values = constants()
    read, to_dict, _ = values.pop("methods")  # cloudpickle copies any class method.
    with aiocpu.Runtime(threads=1) as runtime:
        assert runtime.blocking.run(dict, values, isolate=True) == values
        machine = runtime.blocking.run(read, isolate=True)
        assert runtime.blocking.run(to_dict, machine, isolate=True) == machine.to_dict()


@pytest.mark.parametrize("name", CLASSES)
def test_a_public_class_says_that_it_is_aiocpus_and_its_hints_resolve(name):
    kind = getattr(aiocpu, name)
    assert kind.__module__ == "aiocpu"
    hints = typing.get_type_hints(kind)
    if dataclasses.is_dataclass(kind):  # pydantic reads these, and not the hints.
        assert {field.name: field.type for field in dataclasses.fields(kind)} == hints
    if issubclass(kind, Exception):
        assert traceback.format_exception_only(kind("why")) == [f"aiocpu.{name}: why\n"]


def test_functions_and_methods_keep_their_source_and_their_hints():
    assert inspect.getsource(aiocpu.probe).startswith("async def probe(")
    assert "def override(" in inspect.getsource(aiocpu.Topology.override)
    assert typing.get_type_hints(aiocpu.Topology.override)["return"] is aiocpu.Topology


TYPED_PROGRAM = """
import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeGuard, assert_type
import aiocpu
import numpy as np
from numpy.typing import NDArray

def parse(text: str) -> int: return int(text)
def repeat(text: str, times: int) -> str: return text * times
async def fetch(number: int) -> bytes: return bytes(number)
def infer(batch: list[bytes]) -> list[float]: return [1.0]
def fill(start: int, stop: int, out: list[int]) -> None: ...
def halve(x: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]: return x // 2, x % 2
def area(window: aiocpu.Window) -> int: return window.size

@aiocpu.offload
def bare(text: str, *, times: int = 1) -> str: return text * times
class Model:
    @aiocpu.offload(mode="high", native_threads=2)
    def predict(self, x: float) -> int: return round(x)

def script() -> None:
    with aiocpu.Runtime(spill_after=0.1, max_queue_wait=1, diagnose=True) as runtime:
        assert_type(runtime.blocking.run(parse, "1"), int)
        assert_type(runtime.blocking.parallel_map(repeat, "a", [1], mode="low"), list[str])
        mixed = runtime.blocking.parallel_map(parse, "1", return_exceptions=True)
        assert_type(mixed, list[int | Exception])
        assert_type(runtime.blocking.parallel_for(area, 4), list[int])
        assert_type(runtime.blocking.map_array(halve, [1])[0], NDArray[np.int64])
        runtime.blocking.parallel_map(fill, [1], [2], "a")  # type: ignore[arg-type]
        runtime.blocking.run(parse, 1)  # type: ignore[arg-type]
        runtime.blocking.parallel_map(parse, [1])  # type: ignore[arg-type]

async def drop_in() -> None:
    assert_type(await aiocpu.to_thread(repeat, "a", times=2), str)
    assert_type(await bare("a", times=2), str)
    assert_type(await asyncio.create_task(Model().predict(1.0)), int)
    await aiocpu.to_thread(repeat, "a", times="2")  # type: ignore[arg-type]
    await bare(1)  # type: ignore[arg-type]
    await Model().predict("1")  # type: ignore[arg-type]

def words(text: str) -> Iterator[str]: yield text
async def pages(number: int) -> AsyncIterator[bytes]: yield b""
def totals(numbers: Iterator[int]) -> Iterator[float]: yield 1.0
async def sizes(blocks: AsyncIterator[bytes]) -> AsyncIterator[int]: yield 1
def emit_all(number: int) -> None: aiocpu.current_worker().emit(number)
def invert(numbers: list[int]) -> list[float | ValueError]: return []
def is_text(item: str | None) -> TypeGuard[str]: return item is not None

async def streams(runtime: aiocpu.Runtime, texts: list[str | None]) -> None:
    async with runtime.stream(words, "a", buffer=1, mode="high") as items:
        assert_type(await anext(items), str)
    runtime.stream(words, 1)  # type: ignore[arg-type]
    async with runtime.as_completed(repeat, "a", [1]) as pairs:
        assert_type(await anext(pairs), tuple[int, str])
    async with runtime.as_completed(parse, "1", return_exceptions=True) as mixed:
        assert_type(await anext(mixed), tuple[int, int | Exception])
    runtime.as_completed(parse, [1])  # type: ignore[arg-type]
    numbers = runtime.pipeline(texts).filter(is_text).flat_map(words).map(parse).filter(fetch)
    assert_type(numbers, aiocpu.Pipeline[int])
    assert_type(numbers.flat_map(pages).transform(sizes).transform(totals), aiocpu.Pipeline[float])
    numbers.flat_map(words)  # type: ignore[arg-type]
    numbers.transform(sizes)  # type: ignore[arg-type]
    assert_type(numbers.flat_map(emit_all), aiocpu.Pipeline[Any])
    batcher = runtime.batcher(invert, item_errors=True)
    assert_type(batcher, aiocpu.Batcher[int, float])
    assert_type(runtime.batcher(invert), aiocpu.Batcher[int, float | ValueError])
    assert_type(aiocpu.per_worker(Model)(), Model)

def load() -> Iterator[str]: yield ""

async def actors(runtime: aiocpu.Runtime) -> None:
    assert_type(runtime.actor(Model, copies=2, isolate=True), aiocpu.Actor[Model])
    async with runtime.actor(load, cpus=runtime.topology.devices[0].cpus) as actor:
        assert_type(await actor.run(repeat, 2, mode="high"), str)
        await actor.run(repeat, "2")  # type: ignore[arg-type]
        await actor.run(area)  # type: ignore[arg-type]
        async with actor.stream(words, buffer=1) as items:
            assert_type(await anext(items), str)

async def main() -> None:
    async with aiocpu.Runtime() as runtime, runtime.power("high") as plan:
        assert_type(plan, aiocpu.Plan)
        assert_type(await runtime.run(parse, "1"), int)
        assert_type(await runtime.parallel_map(parse, "1"), list[int])
        mixed = await runtime.parallel_map(parse, "1", return_exceptions=True)
        assert_type(mixed, list[int | Exception])
        assert_type(await runtime.parallel_map(repeat, "a", [1], chunk_size=1), list[str])
        assert_type(await runtime.broadcast(repeat, "a", 2, priority="low"), list[str])
        await runtime.parallel_map(max, [1], [2], [3], [4], mode="high", isolate=True)
        await runtime.run(parse, 1)  # type: ignore[arg-type]
        await runtime.run(parse)  # type: ignore[arg-type]
        await runtime.broadcast(repeat, 2, "a")  # type: ignore[arg-type]
        await runtime.parallel_map(parse, [1])  # type: ignore[arg-type]
        await runtime.parallel_map(repeat, "a")  # type: ignore[arg-type]
        await runtime.parallel_map(repeat, "a", "b")  # type: ignore[arg-type]
        await runtime.run(parse, "1", priority="hihg")  # type: ignore[arg-type]
        await runtime.run(parse, "1", size=1)  # type: ignore[call-arg]
        await runtime.run(parse, "1", native_threads="auto")
        await runtime.run(parse, "1", native_threads="all")  # type: ignore[arg-type]
        await runtime.parallel_for(area, 4, native_threads=2)  # type: ignore[call-arg]
        await runtime.run_steps(aiocpu.Step(fill, 4, [0], chunk_size=2), mode="low")
        aiocpu.Step(fill, 4, "out")  # type: ignore[arg-type]
        halves, _ = await runtime.map_array(halve, [1], halo=1, axis=0, progress=print)
        assert_type(halves, NDArray[np.int64])
        (await runtime.map_array(np.add, [1], [2], out=halves)).sum()
        runtime.power(priority="urgent")  # type: ignore[arg-type]
        runtime.batcher(infer, priority="urgent")  # type: ignore[call-overload]
        async with runtime.schedule(area, (4, 4)) as job:
            assert_type(await job.chunks[0], int)
            assert_type(await job, list[int])
        source = runtime.pipeline(["1"])
        async with source.map(parse).map(fetch).batch(2).map(infer).unbatch() as results:
            assert_type(await anext(results), float)
        with runtime.blocking.iterate(source.map(parse, latest=True).fork(fetch, hex)) as pairs:
            assert_type(next(pairs), tuple[bytes, str])
        source.map(infer)  # type: ignore[arg-type]
        async with runtime.batcher(infer) as one:
            assert_type(await one(b""), float)
"""


def test_types_flow_through_calls_and_chains():
    pytest.importorskip("mypy", reason="needs mypy, from the `lint` extra")
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file=",
        "--strict",
        "--follow-imports=silent",
        "-c",
        TYPED_PROGRAM,
    ]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
