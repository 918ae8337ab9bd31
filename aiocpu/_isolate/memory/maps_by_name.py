"""Windows: a memory map crosses as the name of its file, or of its memory.

The sender has the map until the receiver has answered, and meanwhile Windows keeps both names. No
handle is in flight, so none is left behind if either is killed.
"""

import mmap
import os
import pickle
import sys

from ..._system import children
from ..kept import KEPT
from . import mapped_files
from .mapped_files import NO_DEVICE, Region, Source

assert sys.platform == "win32"

_SIZE_BYTES = 4


def new_memory(length: int) -> mmap.mmap:
    """Memory that can cross."""
    mapping, name = children.create_memory(length)
    region = Region(NO_DEVICE, int.from_bytes(name.encode()), 0, length, True)
    mapped_files.offer(mapping, Source(region, name))
    return mapping


def send(link: children.Link, mapping: mmap.mmap, token: int) -> None:
    """Send a map that `can_cross`. A companion keeps it by ``token``."""
    data = pickle.dumps((mapped_files.source_of(mapping), token))
    link.write(len(data).to_bytes(_SIZE_BYTES) + data)


def receive(link: children.Link) -> mmap.mmap | OSError:
    """The map, or an error to stand for it."""
    source, token = pickle.loads(link.read(int.from_bytes(link.read(_SIZE_BYTES))))
    if (mapping := mapped_files.map_of(source.region)) is None:
        try:
            mapping = _map(source)
        except (OSError, ValueError) as error:
            return mapped_files.not_passed(error)
        mapped_files.note_received(mapping, source.region)
        mapped_files.offer(mapping, source)
    # A map of a file is not kept, as nobody could delete or replace the file meanwhile.
    if token and source.region.device == NO_DEVICE:
        KEPT[token] = mapping
    return mapping


def _map(source: Source) -> mmap.mmap:
    if source.region.device == NO_DEVICE:
        return children.open_memory(str(source.where), source.region.length)
    descriptor = mapped_files.open_source(source)
    try:
        return mapped_files.map_file(descriptor, source.region)
    finally:
        os.close(descriptor)
