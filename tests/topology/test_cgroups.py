import pytest

from .machines import CPU, present, read

ROOT = "sys/fs/cgroup"


def mounts(*entries):
    lines = [
        f"30 20 0:26 {root} {point} rw shared:4 - {kind} cgroup {options}"
        for root, point, kind, options in entries
    ]
    return {"proc/self/mountinfo": "\n".join(lines)}


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


V2 = mounts(("/", f"/{ROOT}", "cgroup2", "rw")) | {"proc/self/cgroup": "0::/pod/app"}
V1 = mounts(
    ("/", f"/{ROOT}/cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
    ("/", f"/{ROOT}/cpuset", "cgroup", "rw,cpuset"),
) | {"proc/self/cgroup": "4:cpu,cpuacct:/pod/app\n3:cpuset:/pinned"}
HOSTS_MOUNT = mounts(("/../..", f"/{ROOT}", "cgroup2", "rw")) | {
    "proc/self/cgroup": "0::/app",
    "proc/self/status": "Pid:\t900\nPPid:\t17\nNSpid:\t900\t7",
    f"{ROOT}/pods/SECRET/app/cgroup.procs": "17\n900",
    f"{ROOT}/pods/SECRET/cpu.max": "100000 100000",
    f"{ROOT}/pods/ours/app/cgroup.procs": "3\n7",
    f"{ROOT}/pods/ours/cpu.max": "300000 100000",
}

# The files, the quota and the allowed CPUs, of 0-7.
CASES = {
    "v2 unlimited": (V2 | {f"{ROOT}/pod/app/cpu.max": "max 100000"}, None, range(8)),
    "v2 own": (V2 | {f"{ROOT}/pod/app/cpu.max": "765000 100000"}, 7.65, range(8)),
    "v2 parent is tighter": (
        V2 | {f"{ROOT}/pod/app/cpu.max": "400000 100000", f"{ROOT}/pod/cpu.max": "25000 50000"},
        0.5,
        range(8),
    ),
    "v2 cpuset of an ancestor": (
        V2 | {f"{ROOT}/pod/cpuset.cpus.effective": "2-3,9", f"{ROOT}/pod/app/cpuset.cpus": ""},
        None,
        [2, 3],
    ),
    "v2 namespace": (
        V2 | {"proc/self/cgroup": "0::/", f"{ROOT}/cpu.max": "200000 100000"},
        2,
        range(8),
    ),
    "v2 outside the namespace": (
        V2 | {"proc/self/cgroup": "0::/../x", f"{ROOT}/../x/cpu.max": "1 1"},
        None,
        range(8),
    ),
    "v2 namespace with the host's mount": (HOSTS_MOUNT, 3, range(8)),
    "another cgroup's mount": (
        V2
        | mounts(("/pod/application", "/watched", "cgroup2", "rw"), ("/", "/all", "cgroup2", "rw"))
        | {"watched/cpu.max": "1 2", "watched/cpuset.cpus.effective": "1"},
        None,
        range(8),
    ),
    "a neighbour's mount in a namespace": (
        mounts(("/../other", "/watched", "cgroup2", "rw"))
        | {"proc/self/cgroup": "0::/", "watched/cpu.max": "1 2"},
        None,
        range(8),
    ),
    "a mount of another name that lists the process": (
        HOSTS_MOUNT
        | mounts(("/renamed", f"/{ROOT}/pods/ours/app", "cgroup2", "rw"))
        | {f"{ROOT}/pods/ours/app/cpu.max": "2 1"},
        2,
        range(8),
    ),
    "a mount that another cgroup's covers": (
        V2
        | mounts(("/", f"/{ROOT}", "cgroup2", "rw"), ("/other", f"/{ROOT}", "cgroup2", "rw"))
        | {f"{ROOT}/cpu.max": "1 2"},
        None,
        range(8),
    ),
    "v1": (
        V1
        | v1_quota(f"{ROOT}/cpu,cpuacct/pod/app", -1)
        | v1_quota(f"{ROOT}/cpu,cpuacct/pod", 150000)
        | {f"{ROOT}/cpuset/pinned/cpuset.cpus": "4-5"},
        1.5,
        [4, 5],
    ),
    "v1 container sees its own subtree": (
        mounts(("/docker/abc", f"/{ROOT}/cpu", "cgroup", "rw,cpu"))
        | {"proc/self/cgroup": "2:cpu:/docker/abc/worker"}
        | v1_quota(f"{ROOT}/cpu", 300000)
        | v1_quota(f"{ROOT}/cpu/worker", 100000),
        1,
        range(8),
    ),
    "mixed": (
        mounts(("/", "/v1", "cgroup", "rw,cpu"), ("/", "/v\\0402", "cgroup2", "rw"))
        | {"proc/self/cgroup": "1:cpu:/a\n0::/b"}
        | v1_quota("v1/a", 250000)
        | {"v 2/b/cpuset.cpus.effective": "1"},
        2.5,
        [1],
    ),
    "android": (
        {
            "proc/mounts": "none /dev/cpuset cgroup rw,cpuset,noprefix 0 0",
            "proc/self/cpuset": "/background",
            "dev/cpuset/background/cpus": "0-1",
        },
        None,
        [0, 1],
    ),
}


@pytest.mark.parametrize(("files", "quota", "allowed"), CASES.values(), ids=CASES)
def test_quota_and_cpuset(tmp_path, files, quota, allowed):
    topology = read(tmp_path, present(8), files)
    assert (topology.quota, topology.allowed) == (quota, tuple(allowed))
    assert topology.tiers == (tuple(range(8)),)


def partitions(pod, app):
    return V2 | {
        f"{ROOT}/pod/cpuset.cpus.effective": "2-3",
        f"{ROOT}/pod/cpuset.cpus.partition": pod,
        f"{ROOT}/pod/app/cpuset.cpus.partition": app,
    }


def balancing(top, own):
    return V1 | {
        f"{ROOT}/cpuset/pinned/cpuset.cpus": "2-3",
        f"{ROOT}/cpuset/cpuset.sched_load_balance": top,
        f"{ROOT}/cpuset/pinned/cpuset.sched_load_balance": own,
    }


@pytest.mark.parametrize(
    ("files", "isolated"),
    [
        ({f"{CPU}/isolated": "6-9"}, (6, 7)),
        ({f"{CPU}/isolated": ""}, ()),
        (partitions("isolated", "member"), (2, 3)),
        (partitions("isolated", "root"), ()),
        (partitions("member", "isolated invalid (Parent is not a partition root)"), ()),
        (balancing(0, 0), (2, 3)),
        (balancing(1, 0), ()),
    ],
)
def test_isolated_cpus(tmp_path, files, isolated):
    assert read(tmp_path, present(8), files).isolated == isolated
