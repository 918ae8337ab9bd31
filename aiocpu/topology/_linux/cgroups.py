"""The cpuset and the CPU quota that cgroups (v1, v2 or both) put on the process."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from .files import Tree, to_number

# In v2 the configured set is only a request, while v1 enforces it as written. Android mounts v1
# without the prefix.
_CPUSET_FILES = ("cpuset.cpus.effective", "cpuset.cpus", "cpus", "cpuset.effective_cpus")


class _Mount(NamedTuple):
    point: str
    root: str  # the cgroup that appears at ``point``
    controllers: frozenset[str] | None  # None for cgroup v2


class Cgroups:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._mounts = list(_read_mounts(tree))
        # The process's cgroup by controller; "" stands for the v2 hierarchy.
        self._paths: dict[str, str] = {}
        for line in tree.text("proc/self/cgroup").splitlines():
            if len(fields := line.split(":", 2)) == 3:
                self._paths.update(dict.fromkeys(fields[1].split(","), fields[2]))
        if cpuset := tree.text("proc/self/cpuset"):
            self._paths.setdefault("cpuset", cpuset)
            self._paths.setdefault("", cpuset)

    def cpuset(self) -> tuple[int, ...] | None:
        """The CPUs of the nearest cgroup that names any."""
        like_v2 = any("cpuset_v2_mode" in (mount.controllers or ()) for mount in self._mounts)
        names = ("cpuset.effective_cpus", "effective_cpus") if like_v2 else _CPUSET_FILES
        for directory in self._directories("cpuset"):
            for name in names:
                if cpus := self._tree.cpu_list(f"{directory}/{name}"):
                    return cpus
        return None

    def quota(self) -> float | None:
        """CPUs' worth of time: the smallest limit on the cgroup or any visible ancestor."""
        limits = []
        for directory in self._directories("cpu"):
            if words := self._tree.text(f"{directory}/cpu.max").split():
                quota = to_number(words[0])
                period = to_number(words[1]) if len(words) > 1 else 100_000
            else:
                quota = self._tree.number(f"{directory}/cpu.cfs_quota_us")
                period = self._tree.number(f"{directory}/cpu.cfs_period_us")
            if quota and period:
                limits.append(quota / period)
        return min(limits, default=None)

    def _directories(self, controller: str) -> Iterator[str]:
        """The process's cgroup, then its ancestors. A controller bound to v1 is absent from v2."""
        mounts = [m for m in self._mounts if m.controllers and controller in m.controllers]
        path = self._paths.get(controller if mounts else "", "/")
        for mount in mounts or [m for m in self._mounts if m.controllers is None]:
            parts = self._below(mount, path)
            for depth in range(len(parts), -1, -1):
                yield posixpath.join(mount.point.strip("/"), *parts[:depth])

    def _below(self, mount: _Mount, path: str) -> list[str]:
        """Where ``path`` lies under a mount. A container may see only its own subtree."""
        parts, root = (list(filter(None, p.split("/"))) for p in (path, mount.root))
        if ".." in parts or parts[: len(root)] != root:
            return []
        return parts[len(root) :]


def _read_mounts(tree: Tree) -> Iterator[_Mount]:
    entries = []
    for line in tree.text("proc/self/mountinfo").splitlines():
        before, _, after = (part.split() for part in line.partition(" - "))
        if len(before) >= 5 and len(after) >= 3:
            entries.append((before[4], before[3], after[0], after[2]))
    if not entries:
        lines = map(str.split, tree.text("proc/mounts").splitlines())
        entries = [(f[1], "/", f[2], f[3]) for f in lines if len(f) >= 4]
    for point, root, kind, options in entries:
        if kind in ("cgroup", "cgroup2", "cpuset") and ".." not in _unescape(point).split("/"):
            controllers = None if kind == "cgroup2" else frozenset([kind, *options.split(",")])
            yield _Mount(_unescape(point), _unescape(root), controllers)


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), path)
