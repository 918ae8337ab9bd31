"""Find a loaded library's variables that it does not export, by the symbol table in its file.

The wheels of NumPy and SciPy keep that table. A stripped library has none, and neither has one in
any format but 64-bit little-endian ELF.
"""

import ctypes
import io
import mmap
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_MAGIC = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<4xI8xQQQI20x")
_SYMBOL = struct.Struct("<IBxHQQ")
_SYMBOL_TABLE = 2
_INT_BYTES = ctypes.sizeof(ctypes.c_int)


class _Section(NamedTuple):
    kind: int
    address: int
    offset: int
    size: int
    link: int


class _Symbol(NamedTuple):
    section: int
    address: int  # from where the library is loaded
    size: int


def find_ints(
    path: str, library: ctypes.CDLL, landmark: str, names: Iterable[str]
) -> dict[str, ctypes.c_int]:
    """The int variables among ``names`` that can be found, each as a view of its memory.

    ``landmark`` is an exported function, which shows where the library was loaded. It should use
    the library's variables. Its code then holds their distances from it, and so differs in memory
    if the file has been replaced by another build since.
    """
    try:
        with io.FileIO(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            if image[: len(_MAGIC)] != _MAGIC:
                return {}
            sections = _sections(image)
            found = {name: list(_symbols(image, sections, name)) for name in (landmark, *names)}
            (function,) = found.pop(landmark)
            begins = function.address - sections[function.section].address
            begins += sections[function.section].offset
            code = image[begins : begins + min(function.size, 256)]
    except (OSError, ValueError, IndexError, OverflowError, struct.error):
        return {}
    loaded_at = ctypes.cast(getattr(library, landmark), ctypes.c_void_p).value or 0
    if not code or ctypes.string_at(loaded_at, len(code)) != code:
        return {}
    return {
        name: ctypes.c_int.from_address(loaded_at - function.address + symbols[0].address)
        for name, symbols in found.items()
        if len(symbols) == 1 and symbols[0].size == _INT_BYTES
    }


def _sections(image: mmap.mmap) -> list[_Section]:
    first, size, count = struct.unpack_from("<40xQ10xHH", image)
    return [_Section(*_SECTION.unpack_from(image, first + i * size)) for i in range(count)]


def _symbols(image: mmap.mmap, sections: list[_Section], name: str) -> Iterator[_Symbol]:
    """There are tens of thousands, so it searches for bytes and does not read each.

    A name may be stored only as the end of a longer one.
    """
    for table in sections:
        if table.kind == _SYMBOL_TABLE:
            texts = sections[table.link]
            for text in _places(image, texts, name.encode() + b"\0"):
                for place in _places(image, table, text.to_bytes(4, "little")):
                    if place % _SYMBOL.size == 0:
                        yield _Symbol(*_SYMBOL.unpack_from(image, table.offset + place)[2:])


def _places(image: mmap.mmap, section: _Section, wanted: bytes) -> Iterator[int]:
    at, end = section.offset - 1, section.offset + section.size
    while (at := image.find(wanted, at + 1, end)) >= 0:
        yield at - section.offset
