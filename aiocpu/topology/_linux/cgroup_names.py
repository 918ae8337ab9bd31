"""Give the cgroups in a snapshot other names. Theirs name hosts, containers, pods and users.

The probe needs only their shape: which lies within which, and where each hierarchy is mounted.
"""

import posixpath

from .cgroups import own_pid, read_mounts
from .files import Tree

_USUAL = {"", "..", "sys", "fs", "cgroup", "dev", "unified", "cpu", "cpuset", "cpu,cpuacct"}
_OPTIONS = {"cpu", "cpuset", "cpuset_v2_mode"}  # all that the probe looks for
_PID = "1"


def anonymize(tree: Tree, files: dict[str, bytes]) -> dict[str, bytes]:
    """``files`` are those that the probe has read from ``tree``."""
    aliases: dict[str, str] = {}

    def renamed(path: str) -> str:
        return "/".join(
            part if part in _USUAL else aliases.setdefault(part, f"group{len(aliases) + 1}")
            for part in path.split("/")
        )

    mounts, own = list(read_mounts(tree)), (own_pid(tree) or "").encode()
    tops = tuple(f"{mount.point.strip('/')}/" for mount in mounts)
    kept: dict[str, bytes] = {}
    for path, content in files.items():
        folder, name = posixpath.split(path)
        if name == "cgroup.procs":
            if own in content.split():  # The search for our cgroup passes by other people's.
                kept[f"{renamed(folder)}/{name}"] = _PID.encode()
        elif path not in ("proc/mounts", "proc/self/mountinfo", "proc/self/cgroup"):
            kept[f"{renamed(folder)}/{name}" if path.startswith(tops) else path] = content

    memberships = [line.split(":", 2) for line in tree.text("proc/self/cgroup").splitlines()]
    rewritten = {
        "proc/self/mountinfo": [
            f"0 0 0:0 {renamed(mount.root)} {renamed(mount.point)} rw - {_kind(mount.controllers)}"
            for mount in mounts
        ],
        "proc/self/cgroup": [
            f"0:{','.join(sorted(_OPTIONS.intersection(fields[1].split(','))))}:{renamed(fields[2])}"
            for fields in memberships
            if len(fields) == 3 and not {"", *_OPTIONS}.isdisjoint(fields[1].split(","))
        ],
        "proc/self/cpuset": [renamed(path) for path in [tree.text("proc/self/cpuset")] if path],
        "proc/self/status": [
            *([f"Pid:\t{_PID}"] if own else []),
            *(
                line
                for line in tree.text("proc/self/status").splitlines()
                if line.startswith("Cpus_allowed_list:")
            ),
        ],
    }
    for path, lines in rewritten.items():
        kept.pop(path, None)
        if lines:
            kept[path] = "".join(f"{line}\n" for line in lines).encode()
    return kept


def _kind(controllers: frozenset[str] | None) -> str:
    if controllers is None:
        return "cgroup2 cgroup2 rw"
    return f"cgroup cgroup {','.join(['rw', *sorted(controllers & _OPTIONS)])}"
