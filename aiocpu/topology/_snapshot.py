"""Save what the probe reads, and nothing that identifies the machine or its users."""

import contextlib
import io
import os
import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path

from .._errors import TopologyError
from . import _saved
from ._archive import Archive
from ._darwin.keys import dump_sysctl
from ._linux.files import Tree
from ._linux.snapshot import record
from ._saved import EXTRAS_FILE, RECORDS_FILE, SYSCTL_FILE
from ._windows.saved import dump_extras


def save_snapshot(target: str | os.PathLike[str], root: str | os.PathLike[str] = "/") -> int:
    """Write a .tar.gz that unpacks to a root for `Topology.read`. Return its number of files."""
    _refuse_to_replace(target)
    files, folders = _collect(_saved.open_tree(root))
    packed = io.BytesIO()  # Given the file itself, gzip would record its name.
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for folder in sorted(folders):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry)
        for path, content in sorted(files.items()):
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    Path(target).write_bytes(packed.getvalue())
    return len(files)


def _refuse_to_replace(target: str | os.PathLike[str]) -> None:
    """Any file but an earlier snapshot, or an empty one such as `mktemp` makes."""
    if not (os.path.isfile(target) and os.path.getsize(target)):
        return
    with contextlib.suppress(TopologyError):
        if (earlier := Archive(target)).is_ours:
            _saved.read_saved(earlier)
            return
    raise FileExistsError(
        f"{os.fspath(target)!r} exists, and is not a snapshot. Choose another name, or remove it."
    )


def _collect(tree: Tree) -> tuple[dict[str, bytes], Iterable[str]]:
    """The files, and the folders that matter even if they are empty."""
    if tree.live:
        if sys.platform == "win32":
            from ._windows import calls

            extras = dump_extras(calls.extras())
            return {RECORDS_FILE: calls.processor_records(), EXTRAS_FILE: extras}, ()
        elif sys.platform == "darwin":
            from ._darwin import calls

            return {SYSCTL_FILE: dump_sysctl(calls.values())}, ()
    elif saved := _saved.saved_file(tree):
        _saved.read_saved(tree)  # Refuse what could not be read back.
        if saved == SYSCTL_FILE:
            return {saved: dump_sysctl(_saved.saved_values(tree))}, ()
        extras = dump_extras(_saved.saved_extras(tree))
        return {saved: _saved.saved_bytes(tree, saved), EXTRAS_FILE: extras}, ()
    return record(tree)
