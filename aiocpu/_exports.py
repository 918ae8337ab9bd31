"""Load what the package exports at its first use, and make it say that it is `aiocpu`'s.

A pickle names a class or a function by its ``__module__``. If that were the private module that
defines it, then moving that module would break every pickle that users have stored. A module that
is loaded on demand marks its own names with ``@export``, since it can be reached in many ways.

The price is that `inspect.getsource` cannot find a public class, since it looks only in the file of
the module that the class names. It still finds functions and methods, whose code names its file.
"""

import importlib
import inspect
import os
import threading
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeVar

from ._system.locking import call_locked

T = TypeVar("T")

loading = threading.RLock()


def make_forks_wait_for_loading() -> None:
    """A child that was forked during another thread's import would wait for that import for ever.

    Call it after `aiocpu`'s own imports, since a fork runs the newest hook first. A worker that has
    imported something goes on to look for native libraries, so while the fork waits for it, no
    other hook may have taken a lock. That rules out `import_between_forks`, whose hook is oldest.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=loading.acquire,
            after_in_parent=loading.release,
            after_in_child=loading.release,
        )


def on_demand(
    namespace: dict[str, Any], homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make the ``__getattr__`` and ``__dir__`` of the module whose globals are ``namespace``.

    ``homes`` gives the module, relative to its package, in which each name is defined, or which the
    name stands for. The module must also import each name under ``TYPE_CHECKING``, which is all
    that type checkers and PyInstaller see. Once loaded, a name is an ordinary global.

    A module that registers a hook for forks or for the exit must not be loaded this way. The order
    of such hooks matters, and by its first use the exit may have begun.
    """

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        path = namespace["__spec__"].parent + homes[name]
        home = call_locked(loading, lambda: importlib.import_module(path))
        namespace[name] = home if path.endswith(f".{name}") else getattr(home, name)
        return namespace[name]

    def names() -> list[str]:
        return sorted({*namespace, *homes})

    return load, names


def export(thing: T) -> T:
    """``thing`` must be an attribute of `aiocpu`, under its own name."""
    if isinstance(thing, type):
        _resolve_annotations(thing)
        _export_methods(thing)
        # Python 3.13.0 would show this line of the wrong file. Later ones drop it themselves.
        if "__firstlineno__" in vars(thing):
            delattr(thing, "__firstlineno__")
    elif not isinstance(thing, FunctionType):
        return thing
    thing.__module__ = "aiocpu"
    return thing


def _resolve_annotations(kind: type) -> None:
    """Evaluate the annotations that are text, while the class still names its real module.

    `typing.get_type_hints` and pydantic evaluate them in the module that the class names, and
    `aiocpu` lacks the imports that they need. So a public class's fields cannot be annotated with
    names that are imported only under ``TYPE_CHECKING``.
    """
    if annotations := inspect.get_annotations(kind, eval_str=True):
        kind.__annotations__ = annotations
        fields = getattr(kind, "__dataclass_fields__", {})
        for name in fields.keys() & annotations:
            fields[name].type = annotations[name]


def _export_methods(kind: type) -> None:
    """One that is taken from its class, such as ``Topology.to_dict``, is pickled as a function."""
    for name, member in vars(kind).items():
        if isinstance(member, FunctionType) and not name.startswith("_"):
            member.__module__ = "aiocpu"
