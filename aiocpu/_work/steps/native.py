"""Compile a step's kernel into an entry, and the one loop that calls the entries of any chain."""

from __future__ import annotations

from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from ..._checks import brief
from ..._sched import is_quicker_to_leave
from . import machine_code, step, table
from .machine_code import (
    add,
    call_entry,
    load,
    nanoseconds,
    pause,
    ring,
    sleep_microseconds,
    store,
    yield_core,
)
from .table import ROW

# For how many nanoseconds a worker that waits for the others' pieces does what.
_SPIN = 50_000
_KEEP_A_WANTED_CORE = 100_000
_STAND_BY = 200_000
_CORE_IS_SHARED = 700_000  # if one yield takes this long
_STAY_AWAKE = 1_000_000
_LONGEST_SLEEP = 1_000_000
# If no piece runs for this long, a slow core takes those that it was leaving to them.
_FASTER_CORES_ARE_LATE = 3 * _LONGEST_SLEEP

_MUST_LEAVE, _NONE_LEFT, _ENDED_THE_CHAIN = range(3)

# An address and the owner of its code, by kernel and argument types. numba never unloads code.
_entries: dict[tuple[Any, int], tuple[int, object]] = {}


def bind(given: step.Step) -> tuple[int, int, object]:
    """A step's entry, and the address and owner of its arguments, unpacked for all its runs."""
    try:
        owner, address, type_number = _keep(*given.args)
    except (numba.TypingError, ValueError):
        _refuse_untypable(given.args)
        raise
    key = given.kernel, type_number
    if key not in _entries:
        with global_compiler_lock:  # so that chains which start together compile it once
            _entries[key] = _entries.get(key) or _compile(*key)
    return _entries[key][0], address, owner


def _refuse_untypable(args: tuple[Any, ...]) -> None:
    for number, value in enumerate(args, 1):
        try:
            numba.typeof(value)
        except (numba.NumbaError, ValueError):
            raise TypeError(
                f"numba has no type for the step's argument {number}, {brief(value)}. Pass arrays, "
                "numbers, tuples or numba.typed containers, or use a Python kernel."
            ) from None


@numba.njit
def _keep(*args: Any) -> Any:
    return machine_code.keep(args)


@register_jitable
def _call(kernel: Any, start: int, stop: int, args: Any) -> None:
    """Were the kernel a constant here, `inline="always"` would make numba refuse the star."""
    kernel(start, stop, *args)


def _compile(kernel: Any, type_number: int) -> tuple[int, object]:
    arguments_at = machine_code.loader_of(machine_code.ARGUMENT_TYPES[type_number])

    def entry(address: int, start: int, stop: int) -> None:
        _call(kernel, start, stop, arguments_at(address))

    compiled = numba.njit(machine_code.ENTRY_SIGNATURE, no_cfunc_wrapper=True)(entry)
    (result,) = compiled.overloads.values()
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name), compiled


_edge = register_jitable(step.edge)
_is_quicker_to_leave = register_jitable(is_quicker_to_leave)


@register_jitable
def _run_piece(base: int, row: int, index: int) -> None:
    extent, size = load(base, row + table.EXTENT), load(base, row + table.SIZE)
    count = load(base, row + table.COUNT)
    start, stop = _edge(index, extent, count, size), _edge(index + 1, extent, count, size)
    call_entry(base, load(base, row + table.ENTRY), load(base, row + table.ARGS), start, stop)


@register_jitable
def _wait_a_moment(waited: int) -> None:
    if waited < _SPIN:
        pause()
    elif waited < _STAY_AWAKE:
        yield_core()
    else:
        sleep_microseconds(min(waited // 16, _LONGEST_SLEEP) // 1000)


@register_jitable
def _run_pieces(base: int, own: int) -> int:
    """Of the chain whose words are at ``base``, as the slot whose row is ``own``."""
    steps, faster = load(base, table.STEPS), load(base, own + table.FASTER)
    ratio = load(base, own + table.RATIO) / table.RATIO_SCALE
    store(base, own + table.HAS_WAITED, 0)
    began = idle_since = moved_at = nanoseconds()
    done, run, latest, last_taken = 0, 0, -1, -1
    while True:
        number = load(base, table.STEP)
        if load(base, table.STOPPED):
            return _MUST_LEAVE
        if number == steps:
            return _NONE_LEFT
        if number != latest:
            latest, run, last_taken = number, 0, -1
        row = ROW * (number + 1)
        count, index = load(base, row + table.COUNT), load(base, row + table.CURSOR)
        is_free = index < count
        if is_free and faster and _is_quicker_to_leave(index, count, run, faster, ratio):
            if index != last_taken or index != load(base, row + table.ENDED):
                last_taken, moved_at = index, nanoseconds()
            is_free = nanoseconds() - moved_at > _FASTER_CORES_ARE_LATE
        if is_free:
            index = add(base, row + table.CURSOR, 1)
        if is_free and index < count:
            store(base, own + table.PIECE, index)
            _run_piece(base, row, index)
            done, run = done + 1, run + 1
            store(base, own + table.DONE, done)
            if add(base, row + table.ENDED, 1) == count - 1:
                store(base, table.STEP, number + 1)
                if number + 1 == steps:
                    return _ENDED_THE_CHAIN
            idle_since = nanoseconds()
            if idle_since - began >= load(base, own + table.ALLOWANCE):
                return _MUST_LEAVE
        elif index >= count and number == steps - 1:
            return _NONE_LEFT
        else:
            waited, allowance = nanoseconds() - idle_since, load(base, own + table.ALLOWANCE)
            if not allowance or (waited > _KEEP_A_WANTED_CORE and allowance < table.NO_LIMIT):
                store(base, own + table.HAS_WAITED, 1)
                return _MUST_LEAVE
            _wait_a_moment(waited)


@numba.njit("void(int64, int64, int64)", no_cfunc_wrapper=True)
def publish(base: int, index: int, value: int) -> None:
    store(base, index, value)


@numba.njit("int64(int64, int64, boolean)", nogil=True, no_cfunc_wrapper=True)
def run_chunk(base: int, own: int, stands_by: bool) -> int:
    """Run a slot's pieces and, if it ``stands_by``, those of the slots that follow it.

    Return the nanoseconds that others took of its core, if that is what ended the standing by.
    """
    while True:
        store(base, own + table.NEXT, table.IS_HERE)
        outcome, bell = _run_pieces(base, own), load(base, table.BELL)
        if outcome == _MUST_LEAVE or not stands_by or not bell:
            return 0
        if outcome == _ENDED_THE_CHAIN and load(base, own + table.ALLOWANCE) == table.NO_LIMIT:
            ring(bell)
        since = now = nanoseconds()
        following = table.IS_HERE
        while following == table.IS_HERE:
            is_wanted = load(base, own + table.ALLOWANCE) < table.NO_LIMIT
            if is_wanted or load(base, table.STOPPED) or now - since > _STAND_BY:
                return 0
            yield_core()
            before, now = now, nanoseconds()
            if now - before > _CORE_IS_SHARED:
                return int(now - before)
            following = load(base, own + table.NEXT)
        base = load(following, table.BASE)
        own = (following - base) // 8
