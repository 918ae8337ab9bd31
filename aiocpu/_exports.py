"""Make what the package exports say that it is defined in `aiocpu`.

A pickle names a class or a function by its ``__module__``. If that were the private module that
defines it, then moving that module would break every pickle that users have stored.

The price is that `inspect.getsource` cannot find a public class, since it looks only in the file of
the module that the class names. It still finds functions and methods, whose code names its file.
"""

import inspect
from types import FunctionType
from typing import Any


def export(thing: Any) -> None:
    """``thing`` must be an attribute of `aiocpu`, under its own name."""
    if isinstance(thing, type):
        _resolve_annotations(thing)
        _export_methods(thing)
        # Python 3.13.0 would show this line of the wrong file. Later ones drop it themselves.
        if "__firstlineno__" in vars(thing):
            delattr(thing, "__firstlineno__")
    elif not isinstance(thing, FunctionType):
        return
    thing.__module__ = "aiocpu"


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
