"""Forgiving reads below a root: whatever is missing, refused or garbled is None.

A read that fails for another reason raises OSError. To take it for a missing file would describe
a machine without that file's cores, caches or limits.
"""

import errno
import os
import re
from collections.abc import Callable

from ..._cpulist import parse_cpu_list, parse_cpu_mask

# /proc/cpuinfo takes about 3 KB a CPU; the cap only guards against endless files.
_MAX_BYTES = 64 << 20
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_ABSENT = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.EACCES, errno.EPERM, errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS),
    *(errno.EBUSY, errno.ENODEV, errno.ENXIO),  # an offline CPU, or a removed cgroup
    getattr(errno, "ENODATA", errno.ENOENT),
    errno.ENOTCONN,  # what lxcfs leaves behind when it dies
}
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS}
# Drivers pass on whatever error the firmware gives them, each time they are asked.
_FROM_FIRMWARE = ("/acpi_cppc/", "/cpufreq/")
_SIZE = re.compile(r"([0-9]{1,15})\s*([KMG]?)(?:i?B)?", re.IGNORECASE)
_INDEX = re.compile("0|[1-9][0-9]{0,3}")
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Tree:
    """The files of one machine, by paths relative to its root."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.path.realpath(root)
        self.live = self.root == os.path.realpath("/")
        self._prefix = os.path.join(self.root, "")
        # Many CPUs repeat one long list; parsing each text once keeps the probe linear.
        self._parsed: dict[tuple[object, str], tuple[int, ...] | None] = {}

    def data(self, path: str) -> bytes | None:
        try:
            descriptor = os.open(self._prefix + path, _OPEN_FLAGS)
        except (OSError, ValueError) as error:
            if _means_absent(error, path):
                return None
            raise
        try:
            blocks, size = [], 0
            while size < _MAX_BYTES and (block := os.read(descriptor, 1 << 16)):
                blocks.append(block)
                size += len(block)
            return b"".join(blocks)
        except OSError as error:
            if _means_absent(error, path):
                return None
            error.filename = self._prefix + path
            raise
        finally:
            os.close(descriptor)

    def names(self, path: str) -> list[str]:
        try:
            return os.listdir(self._prefix + path)
        except (OSError, ValueError) as error:
            if _means_absent(error, path):
                return []
            raise

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(self._prefix + path)

    def folders(self, path: str) -> list[str]:
        return [name for name in sorted(self.names(path)) if self.is_folder(f"{path}/{name}")]

    def numbered(self, path: str, stem: str) -> list[int]:
        """The N of each entry ``stemN`` in a directory, sorted."""
        endings = (name.removeprefix(stem) for name in self.names(path) if name.startswith(stem))
        return sorted(map(int, filter(_INDEX.fullmatch, endings)))

    def text(self, path: str) -> str:
        return (self.data(path) or b"").decode(errors="replace").strip("\0 \t\r\n")

    def number(self, path: str, minimum: int = 1) -> int | None:
        return to_number(self.text(path), minimum)

    def size(self, path: str) -> int | None:
        match = _SIZE.fullmatch(self.text(path))
        return (int(match[1]) * _UNITS[match[2].upper()] or None) if match else None

    def cpu_list(self, path: str) -> tuple[int, ...] | None:
        return self._ids(parse_cpu_list, self.text(path))

    def cpu_mask(self, path: str) -> tuple[int, ...] | None:
        return self._ids(parse_cpu_mask, self.text(path))

    def _ids(self, parse: Callable[[str], tuple[int, ...]], text: str) -> tuple[int, ...] | None:
        if (parse, text) not in self._parsed:
            try:
                self._parsed[parse, text] = parse(text) or None
            except ValueError:
                self._parsed[parse, text] = None
        return self._parsed[parse, text]


def _means_absent(error: OSError | ValueError, path: str) -> bool:
    if not isinstance(error, OSError):  # No file can have that name.
        return True
    if any(folder in path for folder in _FROM_FIRMWARE):
        return error.errno not in _SHORTAGES
    return error.errno is None or error.errno in _ABSENT


def to_number(text: str | None, minimum: int = 1) -> int | None:
    """Read a decimal or ``0x`` number; one below ``minimum`` is the kernel's "unknown"."""
    if not text or len(text) > 20:
        return None
    try:
        value = int(text, 16 if text[:2].lower() == "0x" else 10)
    except ValueError:
        return None
    return value if value >= minimum else None
