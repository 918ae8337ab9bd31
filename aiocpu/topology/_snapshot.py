"""Save what the probe reads, and nothing that identifies the machine or its users."""

import io
import os
import sys
import tarfile
from collections.abc import Iterable

from . import _saved
from ._darwin.keys import dump_sysctl
from ._linux.files import Tree
from ._linux.snapshot import record
from ._saved import EXTRAS_FILE, RECORDS_FILE, SYSCTL_FILE
from ._windows.saved import dump_extras


def save_snapshot(target: str | os.PathLike[str], root: str | os.PathLike[str] = "/") -> int:
    """Write a .tar.gz that unpacks to a root for `Topology.read`. Return its number of files."""
    files, folders = _collect(Tree(root))
    with tarfile.open(target, "w:gz") as archive:
        for folder in sorted(folders):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry)
        for path, content in sorted(files.items()):
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return len(files)


def _collect(tree: Tree) -> tuple[dict[str, bytes], Iterable[str]]:
    """The files, and the folders that matter even if they are empty."""
    if tree.live:
        if sys.platform == "win32":
            from ._windows import calls

            extras = dump_extras(calls.extras())
            return {RECORDS_FILE: calls.processor_records(), EXTRAS_FILE: extras}, ()
        elif sys.platform == "darwin":
            from ._darwin import calls

            return {SYSCTL_FILE: dump_sysctl(calls.facts())}, ()
    elif saved := _saved.saved_file(tree):
        _saved.read_saved(tree)  # Refuse what could not be read back.
        if saved == SYSCTL_FILE:
            return {saved: dump_sysctl(_saved.saved_facts(tree))}, ()
        extras = dump_extras(_saved.saved_extras(tree))
        return {saved: _saved.saved_bytes(tree, saved), EXTRAS_FILE: extras}, ()
    return record(tree.root)
