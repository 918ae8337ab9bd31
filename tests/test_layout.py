"""The package's imports point one way, type hints and lazy imports included."""

import ast
import graphlib
import importlib.util
from collections import Counter
from pathlib import Path

import aiocpu
from aiocpu import _sched

ROOT = Path(aiocpu.__file__).parent
ROWS = [
    {"_clock", "_patches"},
    {"_errors", "_error_copies", "_checks", "_containers", "_cpulist", "_reporting", "window"},
    {"_system", "_exports", "_moved"},
    {"topology"},
    {"power", "_placement"},
    {"_sched"},
    {"_native"},
    {"_workers"},
    {"_loop"},
    {"_isolate"},
    {"_session"},
    {"_work"},
    {"streams"},
    {"_blocking", "_features"},
    {"runtime", "_default", "_install", "asgi", "integrations", "_cli", "", "__main__"},
]
FILES = {
    ".".join(("aiocpu", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for path in ROOT.rglob("*.py")
}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in FILES.items()}


def imports_of(name):
    package = name if FILES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield member if (member := f"{base}.{alias.name}") in FILES else base


IMPORTS = [(name, target) for name in FILES for target in set(imports_of(name))]
OWN = [(name, target) for name, target in IMPORTS if target in FILES]


def place(name):
    return [*name.split("."), ""][1]


def row(name):
    (number,) = [number for number, places in enumerate(ROWS) if place(name) in places]
    return number


def test_a_row_imports_only_rows_above_it():
    assert len(OWN) > 200
    assert not [(name, target) for name, target in OWN if row(target) > row(name)]


def test_no_modules_form_a_cycle():
    order = graphlib.TopologicalSorter()
    for name, target in OWN:
        order.add(name, target)
    assert len(list(order.static_order())) > 50


def test_the_folders_of_isolate_import_one_way():
    order = ["kept", "terms", "errors", "memory", "pickles", "protocol", "child", "parent"]
    ranks = {n: order.index(n.split(".")[2]) for n in FILES if n.startswith("aiocpu._isolate.")}
    assert not [(n, t) for n, t in OWN if n in ranks and ranks.get(t, 0) > ranks[n]]


def test_the_scheduler_is_reached_only_through_its_wall():
    outside = [name for name in FILES if place(name) != "_sched"]
    assert not [(n, t) for n, t in OWN if n in outside and t.startswith("aiocpu._sched.")]
    scheduler = _sched.Scheduler(int, _sched.Services(*[int] * len(_sched.Services._fields)))
    private = {"_guard", "_dispatcher", "_ops"} & set(vars(scheduler))
    used = {
        node.attr for n in outside for node in ast.walk(TREES[n]) if isinstance(node, ast.Attribute)
    }
    assert (len(private), private & used) == (3, set())


def test_the_scheduler_has_no_asyncio_no_clock_and_no_threads():
    used = {(name, target) for name, target in IMPORTS if place(name) == "_sched"}
    forbidden = {"asyncio", "concurrent", "queue", "threading", "time", "_thread"}
    assert {pair for pair in used if pair[1].split(".")[0] in forbidden} == {
        ("aiocpu._sched.guard", "threading")  # for the lock
    }
    assert "aiocpu._reporting" not in {target for _, target in used}


def test_the_outside_world_stays_out_of_the_machinery():
    machinery = {"_sched", "_native", "_workers", "_loop", "_isolate", "_session", "_work"}
    outside = ("asgi", "integrations", "_cli")
    assert not [(n, t) for n, t in OWN if place(n) in outside and place(t) in machinery]


def test_no_folder_holds_over_a_quarter_of_the_package():
    lines = Counter()
    for name, path in FILES.items():
        folder = place(name) if path.parent != ROOT else ""
        lines[folder] += len(path.read_text("utf-8").splitlines())
    assert max(lines.values()) <= lines.total() / 4


def test_no_folder_holds_over_twenty_files():
    counts = Counter(path.parent.relative_to(ROOT).as_posix() for path in FILES.values())
    assert {folder: count for folder, count in counts.items() if count > 20} == {}
