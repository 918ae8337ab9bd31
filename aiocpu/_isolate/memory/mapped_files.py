"""Find the file behind a memory map, and know which maps this process has already."""

from __future__ import annotations

import mmap
import os
import weakref
from typing import Any, NamedTuple

from ..._system import children
from ..._system.children import open_mapped_file

NO_DEVICE = -1  # of memory that is no file


class Region(NamedTuple):
    """A part of a file, which is the same in every process."""

    device: int
    inode: int
    offset: int
    length: int
    is_writable: bool


class Source(NamedTuple):
    """What a map shows, and how to reach that."""

    region: Region
    where: str | int  # a name; for a file without one, a descriptor that lives as long as the map


# None is for a map that no other process can have: a private one, or one without a file.
_sources: weakref.WeakKeyDictionary[mmap.mmap, Source | None] = weakref.WeakKeyDictionary()
_maps: weakref.WeakValueDictionary[Region, mmap.mmap] = weakref.WeakValueDictionary()
_received: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def address_of(mapping: mmap.mmap) -> int:
    """Of its first byte."""
    import numpy as np

    return int(np.frombuffer(mapping, np.uint8).__array_interface__["data"][0])


def offer(mapping: mmap.mmap, source: Source) -> None:
    """Let a map of our own making cross, and come home as itself."""
    _sources[mapping], _maps[source.region] = source, mapping


def note_received(mapping: mmap.mmap, region: Region) -> None:
    """It has been made for another process's map."""
    _maps[region] = mapping
    _received.add(mapping)


def map_of(region: Region) -> mmap.mmap | None:
    """This process's map of that region, if it has one."""
    mapping = _maps.get(region)
    return None if mapping is None or mapping.closed or len(mapping) != region.length else mapping


def source_of(mapping: mmap.mmap) -> Source | None:
    """As `can_cross` has found it."""
    return _sources.get(mapping)


def not_passed(error: Exception, cure: str = "") -> OSError:
    """What stands for a map that did not arrive."""
    return OSError(f"a memory map could not be passed to a process: {error}. {cure}")


def can_cross(mapping: mmap.mmap, owner: Any) -> bool:
    """``owner`` is the object made directly on it, which may know its file's name."""
    source = _sources.get(mapping, ...)
    if source is ... or (source is not None and source.region.length != len(mapping)):
        source = _find(mapping, owner)
    return source is not None


def is_borrowed_or_nameless(mapping: mmap.mmap) -> bool:
    """Whether it is another process's map, or has no file that its user could name."""
    if mapping in _received:
        return True
    source = _sources.get(mapping)
    return source is not None and (
        isinstance(source.where, int) or source.region.device == NO_DEVICE
    )


def is_in_a_known_map(address: int) -> bool:
    """Whether that is in a writable map which has crossed, or which `share` has made."""
    return any(
        region.is_writable
        and not mapping.closed
        and 0 <= address - address_of(mapping) < region.length
        for region, mapping in list(_maps.items())
    )


def open_file(mapping: mmap.mmap) -> tuple[int, Region]:
    """A new descriptor for a map that `can_cross`."""
    source = _sources.get(mapping)
    if source is not None:
        try:
            return open_source(source), source.region
        except OSError:
            if not children.CAN_FIND_MAPS:  # `_find` would take it for one that must be copied.
                raise
    if (source := _find(mapping, None)) is None:
        raise FileNotFoundError("its file has been moved or deleted")
    return open_source(source), source.region


def map_file(descriptor: int, region: Region) -> mmap.mmap:
    """A new map of that region."""
    access = mmap.ACCESS_WRITE if region.is_writable else mmap.ACCESS_READ
    return mmap.mmap(descriptor, region.length, access=access, offset=region.offset)


def open_source(source: Source) -> int:
    """A new descriptor for its file."""
    if isinstance(source.where, int):
        return os.dup(source.where)
    flags = os.O_RDWR if source.region.is_writable else os.O_RDONLY
    descriptor = children.open_file(source.where, flags)
    if children.identify_file(descriptor, source.where) != source.region[:2]:
        os.close(descriptor)
        raise FileNotFoundError(f"{source.where} has been replaced")
    return descriptor


def _find(mapping: mmap.mmap, owner: Any) -> Source | None:
    flags = os.O_RDWR if _is_writable(mapping) else os.O_RDONLY
    try:
        found = open_mapped_file(address_of(mapping), flags)
    except NotImplementedError:  # The system cannot tell, so believe a numpy.memmap.
        path, found = getattr(owner, "filename", None), None
        if path is not None and owner.mode != "c":
            offset = owner.offset - owner.offset % mmap.ALLOCATIONGRANULARITY
            found = children.open_file(os.fspath(path), flags), offset, os.fspath(path)
    if found is None:
        _sources[mapping] = None
        return None
    try:
        source = _sources[mapping] = source_at(mapping, *found)
    finally:
        os.close(found[0])
    if getattr(owner, "_mmap", None) is mapping:  # Its user might close any other under a result.
        _maps[source.region] = mapping
    return source


def _is_writable(mapping: mmap.mmap) -> bool:
    with memoryview(mapping) as view:
        return not view.readonly


def source_at(mapping: mmap.mmap, descriptor: int, offset: int, path: str | None) -> Source:
    """Without a ``path`` it has a copy of the descriptor, for as long as the map lives."""
    device, inode = children.identify_file(descriptor, path)
    region = Region(device, inode, offset, len(mapping), _is_writable(mapping))
    source = Source(region, path or os.dup(descriptor))
    if isinstance(source.where, int):
        weakref.finalize(mapping, os.close, source.where).atexit = False
    return source
