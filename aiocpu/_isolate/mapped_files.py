"""Find the file behind a memory map, and map the same part of it in another process.

What crosses is an open descriptor, so the file may have been renamed or deleted, or never have had
a name. The kernel frees a nameless one with its last descriptor or map, however processes end.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from typing import Any, NamedTuple

from .._system.children import open_mapped_file

TOO_MANY_FILES = (
    "Each shared array or memory map keeps up to two files open. Use views of a few large ones, "
    "or raise `ulimit -n`."
)


class Region(NamedTuple):
    device: int
    inode: int
    offset: int
    length: int
    is_writable: bool


class _Source(NamedTuple):
    region: Region
    where: str | int  # a path; for a file without one, a descriptor that lives as long as the map


# None is for a map that no other process can have: a private one, or one without a file.
_sources: weakref.WeakKeyDictionary[mmap.mmap, _Source | None] = weakref.WeakKeyDictionary()
_maps: weakref.WeakValueDictionary[Region, mmap.mmap] = weakref.WeakValueDictionary()
_received: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def address_of(mapping: mmap.mmap) -> int:
    import numpy as np

    return int(np.frombuffer(mapping, np.uint8).__array_interface__["data"][0])


def map_new_file(descriptor: int, length: int) -> mmap.mmap:
    mapping = mmap.mmap(descriptor, length)
    _maps[_remember(mapping, descriptor, 0, None).region] = mapping
    return mapping


def can_cross(mapping: mmap.mmap, owner: Any) -> bool:
    """``owner`` is the object made directly on it, which may know its file's name."""
    source = _sources.get(mapping, ...)
    if source is ... or (source is not None and source.region.length != len(mapping)):
        source = _find(mapping, owner)
    return source is not None


def is_borrowed_or_nameless(mapping: mmap.mmap) -> bool:
    source = _sources.get(mapping)
    return mapping in _received or (source is not None and isinstance(source.where, int))


def open_file(mapping: mmap.mmap) -> tuple[int, Region]:
    """A new descriptor for a map that `can_cross`."""
    source = _sources.get(mapping)
    if source is not None:
        with contextlib.suppress(OSError):
            return _open(source), source.region
    if (source := _find(mapping, None)) is None:
        raise FileNotFoundError("its file has been moved or deleted")
    return _open(source), source.region


def map_file(descriptor: int, region: Region) -> mmap.mmap:
    """If this process has mapped that region already, the result is that map."""
    mapping = _maps.get(region)
    if mapping is None or mapping.closed or len(mapping) != region.length:
        access = mmap.ACCESS_WRITE if region.is_writable else mmap.ACCESS_READ
        mapping = mmap.mmap(descriptor, region.length, access=access, offset=region.offset)
        _maps[region] = mapping
        _received.add(mapping)
        if not os.fstat(descriptor).st_nlink:
            _remember(mapping, descriptor, region.offset, None)
    return mapping


def _open(source: _Source) -> int:
    if isinstance(source.where, int):
        return os.dup(source.where)
    descriptor = os.open(source.where, os.O_RDWR if source.region.is_writable else os.O_RDONLY)
    status = os.fstat(descriptor)
    if (status.st_dev, status.st_ino) != source.region[:2]:
        os.close(descriptor)
        raise FileNotFoundError(f"{source.where} has been replaced")
    return descriptor


def _find(mapping: mmap.mmap, owner: Any) -> _Source | None:
    flags = os.O_RDWR if is_writable(mapping) else os.O_RDONLY
    try:
        found = open_mapped_file(address_of(mapping), flags)
    except NotImplementedError:  # The system cannot tell, so believe a numpy.memmap.
        path, found = getattr(owner, "filename", None), None
        if path is not None and owner.mode != "c":
            offset = owner.offset - owner.offset % mmap.ALLOCATIONGRANULARITY
            found = os.open(path, flags), offset, os.fspath(path)
    if found is None:
        _sources[mapping] = None
        return None
    try:
        source = _remember(mapping, *found)
    finally:
        os.close(found[0])
    if getattr(owner, "_mmap", None) is mapping:  # Its user might close any other under a result.
        _maps[source.region] = mapping
    return source


def is_writable(mapping: mmap.mmap) -> bool:
    with memoryview(mapping) as view:
        return not view.readonly


def _remember(mapping: mmap.mmap, descriptor: int, offset: int, path: str | None) -> _Source:
    status = os.fstat(descriptor)
    region = Region(status.st_dev, status.st_ino, offset, len(mapping), is_writable(mapping))
    source = _sources[mapping] = _Source(region, path or os.dup(descriptor))
    if isinstance(source.where, int):
        weakref.finalize(mapping, os.close, source.where).atexit = False
    return source
