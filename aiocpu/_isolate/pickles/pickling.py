"""Pickle objects for another process, with large buffers and memory maps beside the pickle."""

from __future__ import annotations

import functools
import io
import mmap
import pickle
import sys
import typing
import weakref
from collections.abc import Callable
from multiprocessing import connection
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from ..._workers.functions.instances import PerWorker
from ..kept import token_of
from ..memory.arrays import reduce_array, reduce_masked_array
from ..memory.shared_memory import CTYPES, SharedMemoryGuard
from . import draws, lasting, script_objects

# Only Windows has the second.
_CONNECTIONS = connection.Connection, getattr(connection, "PipeConnection", ())

# The pickle, and then what it refers to. An error stands for a map that could not be passed on.
Parts = list[bytes | bytearray | memoryview | mmap.mmap | OSError]

_OUTBOUND_COPY_BYTES = 16 * 1024  # Below this, a copy is cheaper than another system call.
_RESULT_COPY_BYTES = 256 * 1024  # Below this, it is cheaper than waking the parent.
_LARGE_MEMO_BYTES = 4096
_dump = pickle.Pickler.dump

# Classes that travel by value (from scripts and functions) go home by number. Unpickling a copy
# there would overwrite the original's methods with ones bound to copied globals.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
received_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


class Parcel(NamedTuple):
    """What the parent sends."""

    parts: Parts
    anchors: list[object]  # for which the companion will keep something
    generators: list[tuple[object, bytes]]  # the random ones in it, each with its state


def _sent_class(number: int) -> type:
    return _sent_classes[number]


def _arrived(mapping: mmap.mmap | OSError) -> mmap.mmap:
    if isinstance(mapping, OSError):
        raise OSError(*mapping.args)
    return mapping


class _MapReference:
    """Pickle hands an out-of-band buffer's stand-in over as it is, so that can be a map."""

    def __init__(self) -> None:
        self.marker = pickle.PickleBuffer(bytearray())

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.marker,)


class OverBudget(Exception):
    """The pickle would take more bytes than were allowed."""


def _counting(pieces: list[Any], budget: int) -> Callable[[Any], None]:
    def write(piece: Any) -> None:
        nonlocal budget
        if (budget := budget - memoryview(piece).nbytes) < 0:
            raise OverBudget
        pieces.append(piece)

    return write


class _Output:
    """Apart from the pickler, which would else be in a cycle with its callbacks."""

    def __init__(self, copy_bytes: int, budget: int | None = None) -> None:
        self.copies_all = copy_bytes == sys.maxsize
        self.pieces: list[Any] = []
        self.write = self.pieces.append if budget is None else _counting(self.pieces, budget)
        self.beside: Parts = []
        self._copy_bytes = copy_bytes
        self._references: dict[mmap.mmap, _MapReference] = {}
        self._marked: dict[int, mmap.mmap] = {}

    def refer_to(self, mapping: mmap.mmap) -> _MapReference:
        if (reference := self._references.get(mapping)) is None:
            reference = self._references[mapping] = _MapReference()
            self._marked[id(reference.marker)] = mapping
        return reference

    def keeps_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if (mapping := self._marked.get(id(buffer))) is not None:
            self.beside.append(mapping)
            return False
        raw = buffer.raw()
        if raw.nbytes >= self._copy_bytes:
            self.beside.append(raw)
        return raw.nbytes < self._copy_bytes

    def take(self) -> Parts:
        parts: Parts = [b"".join(self.pieces), *self.beside]
        self.pieces.clear()
        if self.beside or self._marked:
            self.beside, self._references, self._marked = [], {}, {}
        return parts


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    globals_last = False

    def __init__(self, output: _Output, *, is_outbound: bool) -> None:
        # A plain dict, since each object of a class is looked up in it.
        self.dispatch_table = {}
        for table in reversed(cloudpickle.Pickler.dispatch_table.maps):
            self.dispatch_table.update(table)
        super().__init__(output, protocol=5, buffer_callback=output.keeps_in_band)
        self.by_value: list[tuple[int, type]] = []
        self.of_main: dict[str, object] = {}
        self.anchors: list[object] = []
        self.generators: list[tuple[object, bytes]] = []
        self.guard = SharedMemoryGuard() if is_outbound else None
        self._output, self._is_outbound = output, is_outbound
        self._reducers: dict[type, Callable[[_Pickler, Any], Any] | None] = {}
        self._marks: dict[int, lasting.Mark] = {}
        self._named: dict[int, tuple[Any, object]] = {}  # Each result would look them up again.

    def reducer_override(self, obj: Any) -> Any:
        if (recipe := self._named.get(id(obj))) is not None:
            return recipe[0]
        try:
            reducer = self._reducers[type(obj)]
        except KeyError:
            reducer = self._reducers[type(obj)] = _reducer_for(type(obj))
        except TypeError:  # Its metaclass makes the class unhashable.
            reducer = None
        return NotImplemented if reducer is None else reducer(self, obj)

    def anchor(self, obj: object) -> int | None:
        if not self._is_outbound:
            return None
        self.anchors.append(obj)
        return token_of(obj)

    def reduce_class(self, cls: type) -> Any:
        if not self._is_outbound and (number := received_classes.get(cls)) is not None:
            recipe = _sent_class, (number,)
        elif (recipe := self._reduce_by_value(cls)) is not NotImplemented:
            self.by_value.append((token_of(cls), cls))
            self._note_if_of_main(cls)
            return recipe
        self._named[id(cls)] = recipe, cls
        return recipe

    def reduce_function(self, fn: FunctionType) -> Any:
        if self.globals_last:  # cloudpickle makes a function with the dict that it finds here.
            key = id(fn.__globals__)
            self.globals_ref.setdefault(key, script_objects.LastingGlobals(key))
        if (recipe := script_objects.reduce_dispatcher(fn)) is NotImplemented:
            recipe = self._reduce_by_value(fn)
        if recipe is NotImplemented:
            self._named[id(fn)] = recipe, fn
        else:
            self._note_if_of_main(fn)
        return recipe

    def _reduce_by_value(self, thing: Any) -> Any:
        recipe = super().reducer_override(thing)
        if self.globals_last and recipe is not NotImplemented:
            return lasting.with_marks(recipe, self._marks)
        return recipe

    def _note_if_of_main(self, thing: Any) -> None:
        name = thing.__qualname__
        if self._is_outbound and vars(sys.modules["__main__"]).get(name) is thing:
            self.of_main[name] = thing

    def reduce_array(self, array: Any) -> Any:
        if array.base is None or self._output.copies_all:
            return NotImplemented
        recipe = reduce_array(array, self._output.refer_to, is_result=not self._is_outbound)
        if recipe is NotImplemented and self.guard is not None:
            self.guard.check(array)
        return recipe

    def check_memory(self, obj: Any) -> Any:
        """Of something that is always copied."""
        if self.guard is not None:
            self.guard.check(obj)
        return NotImplemented

    def reduce_generator(self, generator: object) -> Any:
        if (recipe := draws.reduce_generator(generator)) is NotImplemented and self._is_outbound:
            self.generators.append((generator, draws.state_of(generator)))
        return recipe

    def refuse_connection(self, end: object) -> Any:
        raise TypeError("a multiprocessing Connection would arrive as a stray descriptor's number")


_SCRIPT_REDUCERS: dict[type, Callable[[Any, script_objects.Anchor], Any]] = {
    CodeType: script_objects.reduce_code,
    PerWorker: script_objects.reduce_per_worker,
    script_objects.CACHED_FUNCTION: script_objects.reduce_cached_function,
    functools.cached_property: script_objects.reduce_cached_property,
    typing.cast(type, typing.NewType): script_objects.reduce_new_type,
}


def _reducer_for(kind: Any) -> Callable[[_Pickler, Any], Any] | None:
    if issubclass(kind, type):
        return _Pickler.reduce_class
    if kind is FunctionType:
        return _Pickler.reduce_function
    if (reduce := _SCRIPT_REDUCERS.get(kind)) is not None:
        return lambda pickler, obj: reduce(obj, pickler.anchor)
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    if ndarray is not None and issubclass(kind, ndarray):
        # A subclass that pickles itself, as a masked array does, has more to it than its memory.
        is_plain = all(
            getattr(kind, m) is getattr(ndarray, m) for m in ("__reduce__", "__reduce_ex__")
        )
        if kind is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
            return lambda pickler, array: reduce_masked_array(array)
        return _Pickler.reduce_array if is_plain else _Pickler.check_memory
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if issubclass(kind, (CTYPES, memoryview, tensor)):
        return _Pickler.check_memory
    if issubclass(kind, _CONNECTIONS):
        return _Pickler.refuse_connection
    return _Pickler.reduce_generator if draws.is_generator_type(kind) else None


def pack(obj: object, budget: int | None = None, *, globals_last: bool = False) -> Parcel:
    """Past ``budget`` bytes it raises `OverBudget`, early.

    With ``globals_last``, a script's functions share their globals with those that came before.
    """
    output = _Output(_OUTBOUND_COPY_BYTES, budget)
    pickler = _Pickler(output, is_outbound=True)
    pickler.globals_last = globals_last
    pickler.dump(obj)
    generators = [generator for generator, _ in pickler.generators]
    if pickler.by_value or pickler.of_main or generators:
        _sent_classes.update(pickler.by_value)
        pickler.dump((list(pickler.by_value), dict(pickler.of_main), generators))
    parts = output.take()
    if budget is not None and size_of(parts) > budget:
        raise OverBudget
    if len(parts) > 1:
        pickler.anchors += [part for part in parts if isinstance(part, mmap.mmap)]
    return Parcel(parts, pickler.anchors, pickler.generators)


def size_of(parts: Parts) -> int:
    """In bytes, without the maps."""
    return sum(len(part) for part in parts if not isinstance(part, mmap.mmap | OSError))


def can_pack(obj: object) -> bool:
    """Try it, to find which of several things is at fault."""
    try:
        pack(obj)
    except Exception:
        return False
    return True


class _Unpickler(pickle.Unpickler):
    while_importing: Callable[[], typing.ContextManager[None]]

    def find_class(self, module: str, name: str) -> Any:
        if module in sys.modules:
            return super().find_class(module, name)
        with self.while_importing():
            return super().find_class(module, name)


def unpack(
    parts: Parts, while_importing: Callable[[], typing.ContextManager[None]]
) -> tuple[Any, list[Any], dict[str, Any]]:
    """In a companion: a parcel's object, its random generators, and what it has of the script."""
    file = io.BytesIO(typing.cast(bytes, parts[0]))
    unpickler = _Unpickler(file, buffers=parts[1:])
    unpickler.while_importing = while_importing
    obj = unpickler.load()
    if file.tell() == len(file.getvalue()):
        return obj, [], {}
    classes, of_main, generators = unpickler.load()
    script_objects.OF_MAIN.update(of_main)
    for number, cls in classes:
        received_classes[cls] = number
    return obj, generators, of_main


class ResultPacker:
    """In a companion. Each result is a pickle of its own, so that it can fail to load alone."""

    def __init__(self, *, copies_all: bool = False) -> None:
        self._output = _Output(sys.maxsize if copies_all else _RESULT_COPY_BYTES)
        self._pickler: _Pickler | None = None

    def pack(self, result: object) -> Parts:
        """If that fails, the next result gets a new pickler."""
        pickler, self._pickler = self._pickler or _Pickler(self._output, is_outbound=False), None
        try:
            _dump(pickler, result)
        finally:
            parts: Any = self._output.take()
        if len(parts[0]) < _LARGE_MEMO_BYTES:  # Clearing one takes its largest size so far.
            pickler.clear_memo()
            self._pickler = pickler
        return parts  # type: ignore[no-any-return]


def unpack_result(parts: Any) -> Any:
    """Load parts that hold a single pickle."""
    return pickle.loads(parts[0], buffers=parts[1:])
