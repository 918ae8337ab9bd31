"""Carry an exception out of a companion with its type, attributes and traceback.

Every piece is pickled on its own, so the error arrives whichever of them cannot travel.
"""

import contextlib
import pickle
import traceback
from typing import Any

from ..._checks import brief
from .pickling import Parts, ResultPacker, unpack_result

_LOST = object()


class RemoteTraceback(Exception):
    """The cause of an isolated call's error: where it was raised, in the companion."""


def pack_error(error: BaseException) -> Parts:
    """In a companion. Arrays in it are copied, even shared ones."""
    packer = ResultPacker(copies_all=True)

    def piece(value: object) -> object:
        with contextlib.suppress(BaseException):
            (data,) = packer.pack(value)
            return data
        return None

    whole = None
    # Pickle calls the class with `args`, which breaks or garbles many an `__init__`.
    with contextlib.suppress(BaseException):
        recipe: Any = error.__reduce__()
        if str(recipe[0](*recipe[1])) == str(error):
            whole = piece(error)
    args = [(piece(arg), _describe(arg)) for arg in BaseException.__getattribute__(error, "args")]
    state = {name: piece(value) for name, value in vars(error).items()}
    if isinstance(error, BaseExceptionGroup):  # Pickle would garble its members likewise.
        whole, args = (
            None,
            [(piece(error.message), ""), *((pack_error(e), "") for e in error.exceptions)],
        )
    try:
        lines = traceback.format_exception(error)
    except BaseException:  # It asks the error for attributes.
        lines = traceback.format_tb(error.__traceback__)
    text = "\n" + "".join(lines).rstrip()
    return [pickle.dumps((whole, piece(type(error)), type(error).__qualname__, args, state, text))]


def unpack_error(parts: Parts) -> BaseException:
    """The error, or the nearest to it that loads, with the remote traceback as its cause."""
    whole, kind, name, args, state, text = unpack_result(parts)
    error = _load(whole)
    if not isinstance(error, BaseException):
        try:
            kind = _load(kind)
            if issubclass(kind, BaseExceptionGroup):
                values: Any = [_load(args[0][0]), [unpack_error(member) for member, _ in args[1:]]]
                error = BaseExceptionGroup.__new__(kind, *values)
            else:
                values = [words if (arg := _load(data)) is _LOST else arg for data, words in args]
                error = kind.__new__(kind)
            object.__setattr__(error, "args", tuple(values))
            loaded = {key: _load(data) for key, data in state.items()}
            vars(error).update({key: each for key, each in loaded.items() if each is not _LOST})
        except Exception:
            error = RuntimeError(f"{name}, which cannot be pickled, was raised")
    object.__setattr__(error, "__cause__", RemoteTraceback(text))
    assert isinstance(error, BaseException)
    return error


def _describe(value: object) -> str:
    try:
        return brief(value, 200)
    except BaseException:
        return f"<{type(value).__name__}>"


def _load(data: bytes | None) -> Any:
    with contextlib.suppress(Exception):
        return _LOST if data is None else pickle.loads(data)
    return _LOST
