"""Each public name has a docstring of its own, and an entry in the reference with its signature."""

import dataclasses
import functools
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from .support import PROJECT, require

INTEGRATIONS = {
    "integrations.dask.RuntimePlugin": "distributed",
    "integrations.joblib.register": "joblib",
    "integrations.prometheus.instrument": "prometheus_client",
}
LISTED = Path(__file__).with_name("public_api.txt").read_text("utf-8")
# A class that users do not construct is listed only through its members.
NAMES = {*re.findall(r"(?m)^[\w.]+", LISTED), *re.findall(r"(?m)^([A-Z]\w+)\.", LISTED)}
CALLED = {*re.findall(r"(?m)^([\w.]+)\(", LISTED), *INTEGRATIONS}
REFERENCE = (PROJECT / "docs/api.md").read_text("utf-8")


def find(name):
    """Return its class's name, if it is a member, and the thing itself unless it is a field."""
    if name in INTEGRATIONS:
        require(INTEGRATIONS[name])
    path, _, last = f"aiocpu.{name}".rpartition(".")
    home = pkgutil.resolve_name(path)
    if not inspect.isclass(home):
        return None, getattr(home, last)
    member = vars(home).get(last)
    member = getattr(member, "__func__", member)
    is_code = inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
    return home.__name__, member if is_code else None


def has_docstring(thing):
    text = (thing.__doc__ or "").strip()  # Unlike `inspect.getdoc`, this inherits nothing.
    is_generated = dataclasses.is_dataclass(thing) and text.startswith(f"{thing.__name__}(")
    return bool(text) and not is_generated


def signature(thing):
    """As the reference spells it."""
    given = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare)).replace("'", '"')


def code_about(name):
    """The code in the section that has this name as its heading, or in its row of a table."""
    escaped = re.escape(name)
    section = re.search(rf"(?ms)^#+ {escaped}\n(.*?)(?=^#|\Z)", REFERENCE)
    row = re.search(rf"(?m)^\| `(await )?{escaped}[`(].*", REFERENCE)
    entry = section or row
    assert entry, f"docs/api.md has no heading or row for {name}"
    spans = re.findall(r"`+([^`]+)`+", entry[0].replace("```text", "```"))
    return "\n".join(" ".join(span.split()) for span in spans)


def test_each_class_function_method_and_property_has_a_docstring():
    things = {name: find(name)[1] for name in sorted(NAMES)}
    assert [n for n, thing in things.items() if thing and not has_docstring(thing)] == []


@pytest.mark.parametrize("name", INTEGRATIONS)
def test_an_integration_has_a_docstring(name):
    assert has_docstring(find(name)[1])


def test_an_inherited_or_generated_docstring_does_not_count():
    class Parent:
        """Documented."""

        def method(self):
            """Documented."""

    class Child(Parent):
        def method(self): ...

    @dataclasses.dataclass
    class Record:
        field: int

    assert has_docstring(Parent) and has_docstring(Parent.method)
    assert not any(map(has_docstring, (Child, Child.method, Record)))


@pytest.mark.parametrize("name", sorted(n for n in {*NAMES, *INTEGRATIONS} if ".__" not in n))
def test_the_reference_has_it_with_its_true_signature(name):
    owner, thing = find(name)
    code, last = code_about(owner or name), name.rpartition(".")[2]
    if name in CALLED:
        assert re.search(rf"\b{re.escape(last + signature(thing))}", code), signature(thing)
    elif owner:
        assert last in code.splitlines()
