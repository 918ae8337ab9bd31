"""What numba's Python cannot say: atomic words, the system's calls, and calls through an address.

Each function here is an intrinsic, to be called from compiled code only.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from . import os_calls, table

_WORD = ir.IntType(64)
_LONG = cgutils.intp_t

# Every step's entry is this, whatever its kernel: (the address of its arguments, start, stop).
ENTRY_SIGNATURE = types.none(types.int64, types.int64, types.int64)


def _on_words(count: int, build: Callable[..., Any]) -> Any:
    """An intrinsic from ``count`` integers to one, which ``build(builder, *values)`` emits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return build(builder, *values) or _WORD(0)

    typed = types.int64(*[types.int64] * count), emit
    by_count = (
        lambda typing: typed,
        lambda typing, a: typed,
        lambda typing, a, b: typed,
        lambda typing, a, b, c: typed,
    )
    return intrinsic(by_count[count])


def _word(builder: Any, base: Any, index: Any) -> Any:
    return builder.inttoptr(builder.add(base, builder.mul(index, _WORD(8))), _WORD.as_pointer())


def _load(builder: Any, base: Any, index: Any) -> Any:
    return builder.load_atomic(_word(builder, base, index), "acquire", 8)


def _store(builder: Any, base: Any, index: Any, value: Any) -> None:
    builder.store_atomic(value, _word(builder, base, index), "release", 8)


def _add(builder: Any, base: Any, index: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", _word(builder, base, index), value, "acq_rel")


load = _on_words(2, _load)
store = _on_words(3, _store)
add = _on_words(3, _add)  # It returns the word as it was.
nanoseconds = _on_words(0, os_calls.nanoseconds)
ring = _on_words(1, os_calls.ring)
pause = _on_words(0, os_calls.pause)
yield_core = _on_words(0, os_calls.yield_core)
sleep_microseconds = _on_words(1, os_calls.sleep_microseconds)


def _call_entry(typing: Any, base: Any, entry: Any, args: Any, start: Any, stop: Any) -> Any:
    """Run a piece. If its kernel raises, stop the chain whose words are at ``base``, and raise."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base, entry, *arguments = values
        convention, kinds = context.call_conv, (ENTRY_SIGNATURE.return_type, ENTRY_SIGNATURE.args)
        function = builder.inttoptr(entry, convention.get_function_type(*kinds).as_pointer())
        status, _ = convention.call_function(builder, function, *kinds, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            _store(builder, base, _WORD(table.STOPPED), _WORD(1))
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 5), emit


call_entry = intrinsic(_call_entry)

# The types of the argument tuples that `keep` has been compiled for, by the number that it gives.
ARGUMENT_TYPES: list[Any] = []


def _keep(typing: Any, args: Any) -> Any:
    """Copy a tuple to the heap. Return its owner, its address, and its type's number."""
    if args not in ARGUMENT_TYPES:  # numba types one function at a time.
        ARGUMENT_TYPES.append(args)
    returned = types.Tuple((types.MemInfoPointer(types.voidptr), types.int64, types.int64))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        layout = context.get_value_type(args)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _LONG, cgutils.voidptr_t])
        free = ir.Function(builder.module, kind, builder.module.get_unique_name("free_arguments"))
        free.linkage = "internal"
        freeing = ir.IRBuilder(free.append_basic_block())
        context.nrt.decref(
            freeing, args, freeing.load(freeing.bitcast(free.args[0], layout.as_pointer()))
        )
        freeing.ret_void()

        size = _LONG(context.get_abi_sizeof(layout))
        owner = context.nrt.meminfo_alloc_dtor(builder, size, free)
        data = context.nrt.meminfo_data(builder, owner)
        context.nrt.incref(builder, args, values[0])
        builder.store(values[0], builder.bitcast(data, layout.as_pointer()))
        parts = owner, builder.ptrtoint(data, _WORD), _WORD(ARGUMENT_TYPES.index(args))
        return context.make_tuple(builder, returned, parts)

    return returned(args), emit


keep = intrinsic(_keep)


def loader_of(args: Any) -> Any:
    """An intrinsic that gives back the tuple of type ``args`` that `keep` put at an address."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kept = builder.load(builder.inttoptr(values[0], context.get_value_type(args).as_pointer()))
        # Else the workers would fight over an array's reference count, for each view of it that
        # they take. Where the kernel has nowhere to store a view, the step's reference is enough.
        if all(isinstance(kind, types.Array | types.Number | types.Boolean) for kind in args):
            for position, kind in enumerate(args):
                if isinstance(kind, types.Array):
                    field = context.data_model_manager[kind].get_field_position("meminfo")
                    nothing = kept.type.elements[position].elements[field](None)
                    kept = builder.insert_value(kept, nothing, [position, field])
        context.nrt.incref(builder, args, kept)
        return kept

    return intrinsic(lambda typing, address: (args(types.int64), emit))
