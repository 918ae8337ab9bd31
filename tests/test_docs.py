"""Every Python block of the manual runs. Those that do not import aiocpu get `runtime`."""

import ast
import asyncio
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import aiocpu

from .support import PROJECT, require, run_script

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")), 1
    )
}
PROGRAMS = {name: code for name, code in BLOCKS.items() if re.search(r"(?m)^import aiocpu", code)}
LIBRARIES = {
    *("cv2", "distributed", "fastapi", "joblib", "numba", "onnxruntime", "prometheus_client"),
    *("opentelemetry", "silero_vad", "sklearn", "torch", "tqdm", "transformers", "zarr"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_whole_program_runs(name, monkeypatch):
    for variable in ("HF_HUB_VERBOSITY", "TRANSFORMERS_VERBOSITY"):
        monkeypatch.setenv(variable, "error")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    require(*LIBRARIES.intersection(re.findall(r"\w+", PROGRAMS[name])))
    assert run_script(PROGRAMS[name])


@pytest.mark.usefixtures("default")
@pytest.mark.parametrize("name", sorted(BLOCKS.keys() - PROGRAMS.keys()))
async def test_a_fragment_runs(name, runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = compile(BLOCKS[name], name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    given = {
        "__name__": "__main__",
        "aiocpu": aiocpu,
        "asyncio": asyncio,
        "np": np,
        "runtime": runtime,
    }
    if inspect.iscoroutine(outcome := eval(code, given)):
        await outcome


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", Path(linked).read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page_and_the_reference_every_name():
    readme, reference = PAGES[0].read_text("utf-8"), (PROJECT / "docs/api.md").read_text("utf-8")
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme]
    methods = [name for name in vars(aiocpu.Runtime) if not name.startswith("_")]
    assert not [name for name in (*aiocpu.__all__, *methods) if name not in reference]
