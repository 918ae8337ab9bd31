"""Read a snapshot, with the reader of the system whose files it holds."""

import contextlib
import os
from collections.abc import Iterator

from .._checks import brief
from .._errors import TopologyError
from ._archive import Archive
from ._darwin import reader as darwin
from ._darwin.keys import Values, parse_sysctl
from ._facts import MachineFacts
from ._linux.files import Tree
from ._linux.reader import read_tree
from ._windows import reader as windows
from ._windows.records import parse_records
from ._windows.saved import parse_extras

RECORDS_FILE, EXTRAS_FILE, SYSCTL_FILE = "processors.bin", "machine.json", "sysctl.txt"
_MAX_BYTES = 4 << 20  # The records of 2,048 CPUs take a tenth of it, as does `sysctl -a`.


def open_tree(root: str | os.PathLike[str]) -> Tree:
    return Archive(root) if os.path.isfile(root) else Tree(root)


def read_saved(tree: Tree) -> MachineFacts:
    if (saved := saved_file(tree)) == RECORDS_FILE:
        with _blaming(tree, RECORDS_FILE):
            machine = parse_records(saved_bytes(tree, RECORDS_FILE))
        extras = saved_extras(tree)
        facts = windows.assemble(machine, extras)
        with _blaming(tree, EXTRAS_FILE):
            if absent := sorted(set(extras.allowed).difference(facts["cpus"])):
                raise ValueError(f"it allows CPUs {brief(absent)}, which {RECORDS_FILE} lacks")
        return facts
    if saved == SYSCTL_FILE:
        with _blaming(tree, SYSCTL_FILE):
            return darwin.assemble(saved_values(tree))
    return read_tree(tree)


def saved_file(tree: Tree) -> str | None:
    """Which file makes this folder a snapshot of Windows or macOS, if one does."""
    if tree.is_folder("sys/devices/system/cpu"):
        return None  # Reports on Linux machines often have a sysctl.txt too.
    names = (RECORDS_FILE, SYSCTL_FILE)
    return next((name for name in names if name in tree.names("")), None)


def saved_bytes(tree: Tree, name: str) -> bytes:
    if (content := tree.data(name)) is None:
        raise ValueError("it cannot be read")
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MiB")
    return content


def saved_values(tree: Tree) -> Values:
    return parse_sysctl(saved_bytes(tree, SYSCTL_FILE))


def saved_extras(tree: Tree) -> windows.Extras:
    if EXTRAS_FILE not in tree.names(""):
        return windows.Extras()
    with _blaming(tree, EXTRAS_FILE):
        return parse_extras(saved_bytes(tree, EXTRAS_FILE))


@contextlib.contextmanager
def _blaming(tree: Tree, name: str) -> Iterator[None]:
    try:
        yield
    except (RecursionError, TypeError, ValueError) as error:
        raise TopologyError(
            f"{os.path.join(tree.root, name)} does not describe a machine: "
            f"{str(error).rstrip('.')}. Save it again with `aiocpu snapshot`."
        ) from error
