"""Record the files that the probe reads, and nothing that identifies the machine or its users."""

import re
import struct

from ..._errors import TopologyError
from .cgroup_names import anonymize
from .features import parse_auxv
from .files import Tree
from .reader import read_tree
from .socs import PROPERTIES
from .sysfs import CPU_DIR

_IDENTIFYING = re.compile(
    rb"(?im)^(\s*(?:serial[^:\n]*|[^:\n]*uuid|uid|lpar name|vm\d+ name)\s*:).*$"
)
_S390_SERIAL = re.compile(rb"(identification = )\w+")


class _RecordingTree(Tree):
    def __init__(self, tree: Tree) -> None:
        super().__init__(tree.root)
        self._tree = tree
        self.files: dict[str, bytes] = {}
        self.listed: set[str] = set()

    def names(self, path: str) -> list[str]:
        return self._tree.names(path)

    def is_folder(self, path: str) -> bool:
        return self._tree.is_folder(path)

    def data(self, path: str) -> bytes | None:
        content = self._tree.data(path)
        if content is not None:
            self.files[path] = content
        return content

    def numbered(self, path: str, stem: str) -> list[int]:
        numbers = super().numbered(path, stem)
        self.listed.update(f"{path}/{stem}{number}" for number in numbers)
        return numbers


def record(source: Tree) -> tuple[dict[str, bytes], set[str]]:
    """The files by path, and the folders whose mere presence was noted."""
    tree = _RecordingTree(source)
    read_tree(tree)
    if tree.live:  # These stand in for the system calls that a live probe makes.
        tree.data("proc/sys/kernel/arch")
        tree.data(f"{CPU_DIR}/offline")  # The mask in the status file may name these.
    if not any(path.startswith((CPU_DIR, "proc/cpuinfo")) for path in (*tree.files, *tree.listed)):
        raise TopologyError(
            f"there is nothing to save: this system has neither /{CPU_DIR} nor /proc/cpuinfo. "
            "Send the output of `aiocpu topology --json` instead."
        )
    files = anonymize(source, tree.files)
    return {path: _redact(path, content) for path, content in files.items()}, tree.listed


def _redact(path: str, content: bytes) -> bytes:
    def lines_matching(pattern: str) -> bytes:
        lines = content.splitlines(keepends=True)
        return b"".join(line for line in lines if re.search(pattern.encode(), line))

    if path == "proc/cpuinfo":
        return _S390_SERIAL.sub(rb"\g<1>0", _IDENTIFYING.sub(rb"\1 0", content))
    if path.endswith("meminfo"):
        return lines_matching("MemTotal:")
    if path.endswith("build.prop"):
        return lines_matching(rf"^\s*({'|'.join(map(re.escape, PROPERTIES))})=")
    if path == "proc/self/auxv":
        return _hwcaps_only(content)
    return content


def _hwcaps_only(vector: bytes) -> bytes:
    """Drop the vector's addresses and user ids."""
    layout, entries = parse_auxv(vector) or ("", {})
    return b"".join(struct.pack(layout, *entry) for entry in entries.items())
