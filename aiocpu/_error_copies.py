"""Give each of several callers an exception of its own.

Raising an exception, and handling it, write to it: frames, a context, notes. If callers shared one,
each would report the others' details.
"""

import contextlib
import copy
from types import MemberDescriptorType
from typing import Any

_MISSING = object()
_get: Any = BaseException.__getattribute__
_set = object.__setattr__  # A class may be frozen.


def copy_error(
    error: BaseException, copies: dict[int, BaseException] | None = None
) -> BaseException:
    """The same type, message, attributes and traceback. What it chains or groups is copied too."""
    copies = {} if copies is None else copies  # by the original's id, since chains can be cycles
    if id(error) in copies:
        return copies[id(error)]
    try:
        twin = copies[id(error)] = _bare_twin(error, copies)
    except Exception:
        twin = copies[id(error)] = RuntimeError(f"{type(error).__name__} was raised")
        twin.__cause__ = error
        return twin
    for name, value in vars(error).items():  # Notes are a list among these.
        vars(twin)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    for name in ("__cause__", "__context__"):
        if (other := _get(error, name)) is not None:
            _set(twin, name, copy_error(other, copies))
    for name in ("__suppress_context__", "__traceback__"):
        _set(twin, name, _get(error, name))
    return twin


def _bare_twin(error: BaseException, copies: dict[int, BaseException]) -> BaseException:
    """`copy.copy` calls the class with `args`, which breaks or garbles many an `__init__`."""
    kind: Any = type(error)
    if isinstance(error, BaseExceptionGroup):
        members = [copy_error(member, copies) for member in error.exceptions]
        twin: BaseException = BaseExceptionGroup.__new__(kind, error.message, members)
    else:
        builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        try:
            twin = builtin.__new__(kind)
        except TypeError:  # An extension's class has state that only it can copy.
            return copy.copy(error)
    _set(twin, "args", _get(error, "args"))
    for base in kind.__mro__:  # Slots, and built-in fields such as `errno`.
        for name, field in vars(base).items():
            if type(field) is MemberDescriptorType and name not in ("__dict__", "__weakref__"):
                with contextlib.suppress(AttributeError):  # It is unset, or read-only.
                    if (value := field.__get__(error)) is not getattr(twin, name, _MISSING):
                        field.__set__(twin, value)
    return twin
