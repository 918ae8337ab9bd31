"""Carry an exception out of a companion with its type, attributes and traceback."""

import contextlib
import traceback
from typing import Any

from .wire import Parts, can_pack, pack, unpack


class RemoteTraceback(Exception):
    """The cause of an isolated call's error: where it was raised, in the companion."""


def pack_error(error: BaseException) -> Parts:
    text = "\n" + "".join(traceback.format_exception(error)).rstrip()
    # Pickle calls the class with `args`, which breaks or garbles many an `__init__`.
    with contextlib.suppress(Exception):
        recipe: Any = error.__reduce__()
        if str(recipe[0](*recipe[1])) == str(error):
            return pack((error, None, text), outbound=False)
    with contextlib.suppress(Exception):
        args = tuple(arg if can_pack(arg) else repr(arg) for arg in error.args)
        state = {name: value for name, value in vars(error).items() if can_pack(value)}
        return pack((type(error), (args, state), text), outbound=False)
    stand_in = RuntimeError(f"{type(error).__qualname__}, which cannot be pickled, was raised")
    return pack((stand_in, None, text), outbound=False)


def unpack_error(parts: Parts) -> BaseException:
    error: Any
    error, pieces, text = unpack(parts)
    if pieces is not None:
        error = error.__new__(error)
        object.__setattr__(error, "args", pieces[0])
        vars(error).update(pieces[1])
    object.__setattr__(error, "__cause__", RemoteTraceback(text))
    assert isinstance(error, BaseException)
    return error
