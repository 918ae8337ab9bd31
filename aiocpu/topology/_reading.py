"""Choose the reader for a root. A first call waits for this, so only that reader is loaded."""

import os
import sys

from .._system.locking import import_between_forks
from ._facts import MachineFacts
from ._linux.files import Tree

if sys.platform == "win32":
    from ._windows import calls as windows_calls
    from ._windows import reader as windows
    from ._windows.records import Core, Processors, parse_records
elif sys.platform == "darwin":
    from ._darwin import calls as darwin_calls
    from ._darwin import reader as darwin
else:
    from ._linux.reader import read_tree


def read_machine(root: str | os.PathLike[str]) -> tuple[MachineFacts, bool]:
    """Its facts, and whether it is the machine that this process runs on."""
    tree = Tree(root)
    if not tree.live:
        import_between_forks("aiocpu.topology._saved")
        from ._saved import open_tree, read_saved

        return read_saved(open_tree(root)), False
    return _read_live(tree), True


def _read_live(tree: Tree) -> MachineFacts:
    if sys.platform == "win32":
        try:
            machine = parse_records(windows_calls.processor_records())
        except ValueError as error:  # A 32-bit process sees a large machine's masks folded up.
            cores = [Core((cpu,), 0) for cpu in range(windows_calls.cpu_count())]
            uniform = windows.assemble(Processors(cores), windows_calls.extras())
            return uniform | {"evidence": f"one tier: Windows' answer is unusable, as {error}"}
        return windows.assemble(machine, windows_calls.extras())
    elif sys.platform == "darwin":
        values = darwin_calls.values()
        try:
            return darwin.assemble(values)
        except ValueError as error:  # A sandbox may hide some keys of a level.
            uniform = darwin.assemble({k: v for k, v in values.items() if "perflevel" not in k})
            return uniform | {"evidence": f"one tier: macOS's answer is unusable, as {error}"}
    else:
        return read_tree(tree)
