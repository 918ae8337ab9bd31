"""Parse the buffer that GetLogicalProcessorInformationEx fills for RelationAll.

A record starts with its relation and its size. CPU ids count on from group to group.
"""

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._cpulist import MAX_CPU

_CORE, _NODE, _CACHE, _PACKAGE, _GROUP, _NODE_EX, _MODULE = 0, 1, 2, 3, 4, 6, 7
_HOLDS_DATA = (0, 2)  # a unified cache, and a data cache
_HEADER = struct.Struct("<II")
_CORE_BYTES_IN_32_BITS = 44
_MAX_GROUPS = (MAX_CPU + 1) // 64

Ids = tuple[int, ...]


class Core(NamedTuple):
    cpus: Ids
    efficiency_class: int  # higher is faster


class Cache(NamedTuple):
    cpus: Ids
    level: int
    size: int


@dataclass
class Processors:
    cores: list[Core] = field(default_factory=list)
    caches: list[Cache] = field(default_factory=list)
    packages: list[Ids] = field(default_factory=list)
    modules: list[Ids] = field(default_factory=list)
    nodes: list[tuple[int, Ids]] = field(default_factory=list)


def parse_records(buffer: bytes) -> Processors:
    """Raise ValueError, with the cause, unless the buffer describes a whole machine."""
    try:
        return _parse(list(_split(buffer)))
    except struct.error:
        raise ValueError("a record is too short for what it holds") from None


def _split(buffer: bytes) -> Iterator[tuple[int, bytes]]:
    start, used = 0, len(buffer.rstrip(b"\0"))  # A buffer may be saved with its unused end.
    while start < used:
        relation, size = _HEADER.unpack_from(buffer, start)
        if not _HEADER.size <= size <= len(buffer) - start:
            raise ValueError(
                f"the record at byte {start:,} asks for {size:,} bytes, of the "
                f"{len(buffer) - start:,} that are left"
            )
        yield relation, buffer[start : start + size]
        start += size


def _parse(records: list[tuple[int, bytes]]) -> Processors:
    cores = [record for relation, record in records if relation == _CORE]
    if not cores:
        raise ValueError("it lists no core")
    word = "I" if len(cores[0]) == _CORE_BYTES_IN_32_BITS else "Q"
    active = _active_masks(records, word)
    firsts = (0, *itertools.accumulate(bits.bit_length() for bits in active))

    def cpus(record: bytes, count_at: int = 30) -> Ids:
        found = set()
        for bits, group in _masks(record, count_at, word):
            if group >= len(active):
                raise ValueError(f"a record names processor group {group}, of {len(active)}")
            found.update(_ids(firsts[group], bits & active[group]))
        return tuple(sorted(found))

    machine = Processors()
    for relation, record in records:
        if relation == _CORE:
            machine.cores.append(Core(cpus(record), record[9]))
        elif relation == _CACHE:
            level, size, kind = struct.unpack_from("<B3xII", record, 8)
            if kind in _HOLDS_DATA and size:
                machine.caches.append(Cache(cpus(record, 38), level, size))
        elif relation in (_NODE, _NODE_EX):
            machine.nodes.append((struct.unpack_from("<I", record, 8)[0], cpus(record)))
        elif relation == _PACKAGE:
            machine.packages.append(cpus(record))
        elif relation == _MODULE:
            machine.modules.append(cpus(record))

    everything = [cpu for group, bits in enumerate(active) for cpu in _ids(firsts[group], bits)]
    in_cores = sorted(cpu for core in machine.cores for cpu in core.cpus)
    if in_cores != everything or not all(core.cpus for core in machine.cores):
        raise ValueError(f"its cores do not list each of its {len(everything)} CPUs once")
    return machine


def _active_masks(records: list[tuple[int, bytes]], word: str) -> list[int]:
    """Each processor group's CPUs."""
    by_relation = dict(records)
    if record := by_relation.get(_GROUP):
        entry = struct.Struct(f"<40x{word}")
        (count,) = struct.unpack_from("<H", record, 10)
        active = {g: entry.unpack_from(record, 32 + g * entry.size)[0] for g in range(count)}
    elif _PACKAGE in by_relation:
        raise ValueError("it ends before the record of its processor groups")
    else:  # Only some relations were asked for.
        active = {}
        for core in (record for relation, record in records if relation == _CORE):
            for bits, group in _masks(core, 30, word):
                active[group] = active.get(group, 0) | bits
    if (count := max(active, default=-1) + 1) > _MAX_GROUPS:
        raise ValueError(f"it has {count:,} processor groups, and the limit is {_MAX_GROUPS:,}")
    return [active.get(group, 0) for group in range(count)]


def _masks(record: bytes, count_at: int, word: str) -> Iterator[tuple[int, int]]:
    """The bits and the group of each mask. Older Windows leaves the count of a lone one at 0."""
    mask = struct.Struct(f"<{word}H6x")
    (count,) = struct.unpack_from("<H", record, count_at)
    for number in range(count or 1):
        yield mask.unpack_from(record, count_at + 2 + number * mask.size)


def _ids(first: int, bits: int) -> list[int]:
    return [first + bit for bit in range(bits.bit_length()) if bits >> bit & 1]
