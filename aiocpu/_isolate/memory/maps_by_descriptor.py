"""POSIX: a memory map crosses as its file's descriptor.

So the file may have been renamed or deleted, or never have had a name. The kernel frees a nameless
one with its last descriptor or map, however processes end.
"""

import contextlib
import errno
import mmap
import os
import struct
import sys

from ..._system import children
from ..kept import KEPT
from . import mapped_files
from .mapped_files import Region

assert sys.platform != "win32"

_FACTS = struct.Struct("<QQQQ?QI")  # a region, a token to keep it by, an errno
_TOO_MANY_FILES = (
    "Each shared array or memory map keeps up to two files open. Use views of a few large ones, "
    "or raise `ulimit -n`."
)


def new_memory(length: int) -> mmap.mmap:
    """Memory that can cross."""
    try:
        with children.anonymous_file(length) as file:
            mapping = mmap.mmap(file.fileno(), length)
            mapped_files.offer(mapping, mapped_files.source_at(mapping, file.fileno(), 0, None))
            return mapping
    except OSError as error:
        if error.errno == errno.EMFILE:
            error.add_note(f"aiocpu: {_TOO_MANY_FILES}")
        raise


def send(link: children.Link, mapping: mmap.mmap, token: int) -> None:
    """Send a map that `can_cross`, or why that failed. A companion keeps it by ``token``."""
    try:
        descriptor, region = mapped_files.open_file(mapping)
    except (OSError, ValueError) as error:
        link.write(_FACTS.pack(0, 0, 0, 0, 0, 0, getattr(error, "errno", 0) or errno.ENOENT))
        return
    try:
        link.write_with(_FACTS.pack(*region, token, 0), descriptor)
    finally:
        os.close(descriptor)


def receive(link: children.Link) -> mmap.mmap | OSError:
    """The map, or an error to stand for it."""
    with contextlib.ExitStack() as closer:
        data, descriptor = link.read_with(_FACTS.size, closer)
        *region, token, failure = _FACTS.unpack(data)
        try:
            if descriptor is None:  # The kernel drops one for which this process has no room.
                raise OSError(failure or errno.EMFILE, os.strerror(failure or errno.EMFILE))
            mapping = _map(descriptor, Region(*region))
        except (OSError, ValueError) as error:
            cure = _TOO_MANY_FILES * (getattr(error, "errno", 0) == errno.EMFILE)
            return mapped_files.not_passed(error, cure)
    if token:  # Mapping it anew for each job would fault all its pages in again.
        KEPT[token] = mapping
    return mapping


def _map(descriptor: int, region: Region) -> mmap.mmap:
    if (mapping := mapped_files.map_of(region)) is None:
        mapping = mapped_files.map_file(descriptor, region)
        mapped_files.note_received(mapping, region)
        if not (children.CAN_FIND_MAPS and os.fstat(descriptor).st_nlink):
            source = mapped_files.source_at(mapping, descriptor, region.offset, None)
            mapped_files.offer(mapping, source)
    return mapping
