"""The cpuset and the CPU quota that cgroups (v1, v2 or both) put on the process."""

import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from .files import Tree, to_number

# In v2 the configured set is only a request, while v1 enforces it as written. Android mounts v1
# without the prefix.
_CPUSET_FILES = ("cpuset.cpus.effective", "cpuset.cpus", "cpus", "cpuset.effective_cpus")
_MAX_SEARCHED = 100_000


class _Mount(NamedTuple):
    point: str
    root: str  # the cgroup that appears at ``point``
    controllers: frozenset[str] | None  # None for cgroup v2


class Cgroups:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._mounts = list(read_mounts(tree))
        # The process's cgroup by controller; "" stands for the v2 hierarchy.
        self._paths: dict[str, str] = {}
        self._found: dict[str, list[str]] = {}  # `_directories`, by controller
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

    def is_isolated(self) -> bool:
        """Whether the kernel has been told to balance no load among the cpuset's CPUs."""
        directories = self._directories("cpuset")
        for directory in directories:
            # A member, or a partition that is "invalid", runs in the partition above it.
            if (kind := self._tree.text(f"{directory}/cpuset.cpus.partition")) == "isolated":
                return True
            if kind == "root":
                return False
        flags = (self._tree.text(f"{path}/cpuset.sched_load_balance") for path in directories)
        return bool(directories) and all(flag == "0" for flag in flags)  # v1

    def _directories(self, controller: str) -> list[str]:
        """The process's cgroup, then its ancestors. A controller bound to v1 is absent from v2."""
        if controller not in self._found:
            mounts = [m for m in self._mounts if m.controllers and controller in m.controllers]
            path = self._paths.get(controller if mounts else "")
            self._found[controller] = [
                posixpath.join(mount.point.strip("/"), *parts[:depth])
                for mount in mounts or [m for m in self._mounts if m.controllers is None]
                if (parts := [] if path is None else self._below(mount, path)) is not None
                for depth in range(len(parts), -1, -1)
            ]
        return self._found[controller]

    def _below(self, mount: _Mount, path: str) -> list[str] | None:
        """Where ``path`` lies under a mount, or None if that shows some other cgroup."""
        parts, root = (list(filter(None, p.split("/"))) for p in (path, mount.root))
        if parts[: len(root)] == root:
            return None if ".." in parts[len(root) :] else parts[len(root) :]
        # A mount from outside our cgroup namespace says how far above it starts, but no names.
        if set(root) == {".."}:
            named = [part for part in parts if part != ".."]
            return self._search(mount, len(root) - parts.count(".."), named) or []
        return self._search(mount, 0, [])  # Whatever its name, it is ours if it lists us.

    def _search(self, mount: _Mount, unnamed: int, named: list[str]) -> list[str] | None:
        """The cgroup that lists this process, among those that many levels down."""
        top = mount.point.strip("/")
        candidates: list[list[str]] = [[]]
        for _ in range(unnamed):
            children = (
                [*parts, name]
                for parts in candidates
                for name in self._tree.folders(posixpath.join(top, *parts))
            )
            candidates = list(itertools.islice(children, _MAX_SEARCHED))
        own = own_pid(self._tree)
        for parts in candidates:
            if own in self._tree.text(posixpath.join(top, *parts, *named, "cgroup.procs")).split():
                return [*parts, *named]
        return None


def own_pid(tree: Tree) -> str | None:
    """The process's id in its own namespace, which is how cgroups list it."""
    lines = re.findall(r"(?m)^(?:NSpid|Pid):.*?([0-9]+)\s*$", tree.text("proc/self/status"))
    return lines[-1] if lines else None


def read_mounts(tree: Tree) -> Iterator[_Mount]:
    entries = []
    for line in tree.text("proc/self/mountinfo").splitlines():
        before, _, after = (part.split() for part in line.partition(" - "))
        if len(before) >= 5 and len(after) >= 3:
            entries.append((before[4], before[3], after[0], after[2]))
    if not entries:
        lines = map(str.split, tree.text("proc/mounts").splitlines())
        entries = [(f[1], "/", f[2], f[3]) for f in lines if len(f) >= 4]
    # Of several mounts on one point, only the last can be seen.
    for point, root, kind, options in {entry[0]: entry for entry in entries}.values():
        if kind in ("cgroup", "cgroup2", "cpuset") and ".." not in _unescape(point).split("/"):
            controllers = None if kind == "cgroup2" else frozenset([kind, *options.split(",")])
            yield _Mount(_unescape(point), _unescape(root), controllers)


def _unescape(path: str) -> str:
    if "\\" not in path:
        return path
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), path)
