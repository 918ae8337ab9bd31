"""A cheap fingerprint of those limits on the live machine that can change while a process runs."""

import functools
import sys
from collections.abc import Hashable

from .._system.masks import process_mask

if sys.platform == "win32":
    from ._windows import calls

    def _others() -> Hashable:
        return calls.cpu_count(), calls.quota()

elif sys.platform == "darwin":
    from ._darwin import calls

    def _others() -> Hashable:
        return calls.sysctl("hw.activecpu")

else:
    from ._linux.cgroups import Cgroups
    from ._linux.files import Tree
    from ._linux.sysfs import CPU_DIR

    _TREE = Tree("/")

    @functools.lru_cache(maxsize=1)
    def _cgroups(membership: str) -> Cgroups:
        """The table of mounts can be long, so it is read again only once the process has moved."""
        return Cgroups(_TREE)

    def _others() -> Hashable:
        cgroups = _cgroups(_TREE.text("proc/self/cgroup"))
        online = _TREE.text(f"{CPU_DIR}/online")
        return online, cgroups.cpuset(), cgroups.quota(), cgroups.is_isolated()


def current_limits() -> Hashable:
    """A value that changes with the process's mask, the online CPUs, the cpuset or the quota.

    This blocks for a few small reads, and raises OSError if one of them fails.
    """
    return frozenset(process_mask() or ()), _others()
