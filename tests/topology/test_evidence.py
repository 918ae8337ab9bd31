"""Files that disagree, and reads that fail."""

import errno
import os

import pytest

import aiocpu
from aiocpu import Topology
from aiocpu._cpulist import parse_cpu_list
from aiocpu.topology._limits import current_limits
from aiocpu.topology._linux import files as reading

from ..support import cores, linux_only, run_script
from .machines import CPU, cache, column, parts, present, read, write
from .test_reading import FULL

A55, A76 = 0xD05, 0xD0B


def mask(cpus):
    return {"proc/self/status": f"Cpus_allowed_list:\t{cpus}"}


# The list of online CPUs, the mask and other files of an 8-CPU machine; then what is allowed.
ONLINE = {
    "lxcfs": ("0-3", "3-6", {}, "3-6"),
    "lxcfs, no overlap": ("0", "5", {}, "5"),
    "lxcfs under a quota": ("0-1", "0-7", {}, "0-7"),
    "lxcfs lists an offline cpu": ("0-3", "0-7", {f"{CPU}/cpu2/online": 0}, "0-1,3-7"),
    "own files": ("0-1", "0-63", column("online", [None, 1, 1, 1, 0, 0, 0, 0]), "0-3"),
    "the offline list": ("0-3", "0-63", {f"{CPU}/offline": "4-63"}, "0-3"),
    "an older snapshot": ("0-3", "0-63", column("topology/cluster_id", [0] * 4), "0-3"),
    "a list with a hole is not lxcfs's": ("0-1,4-7", "0-7", {}, "0-1,4-7"),
}


@pytest.mark.parametrize(("online", "given", "files", "allowed"), ONLINE.values(), ids=ONLINE)
def test_the_mask_and_own_files_beat_the_online_list(tmp_path, online, given, files, allowed):
    topology = read(tmp_path, present(8), {f"{CPU}/online": online}, mask(given), files)
    assert topology.allowed == parse_cpu_list(allowed)


def test_a_renumbered_cpuinfo_describes_the_containers_cpus(tmp_path):
    topology = read(tmp_path, present(8), mask("2-5"), parts([A55, A55, A76, A76]))
    assert aiocpu.plan(topology, "high").cpus == (4, 5)


def test_a_cpus_own_register_beats_cpuinfo(tmp_path):
    registers = column("regs/identification/midr_el1", ["0x412fd050"] * 2 + ["0x414fd0b1"] * 2)
    assert read(tmp_path, present(4), registers, parts([A76, A76])).little == (0, 1)


OWN, PAIRS = ["0", "1", "2", "3"], ["0-1", "0-1", "2-3", "2-3"]
VIRTUAL = {"proc/cpuinfo": "processor : 0\nflags : fpu hypervisor"}
# The caches of four CPUs that are listed as two cores, and how many cores they are.
SHARING = {
    "private": (cache(0, 1, "Data", OWN) | cache(1, 1, "Instruction", OWN), 4),
    "private, as a mask": (
        cache(0, 1, "Data", [""] * 4) | column("cache/index0/shared_cpu_map", [1, 2, 4, 8]),
        4,
    ),
    "private under a shared l2": (cache(0, 1, "Data", OWN) | cache(2, 2, "Unified", PAIRS), 4),
    "shared": (cache(0, 1, "Data", PAIRS), 2),
    "unknown": (cache(0, 1, "Data", [""] * 4), 2),
    "bulldozer": (cache(0, 1, "Data", OWN) | cache(1, 1, "Instruction", PAIRS), 2),
    "qemu": (VIRTUAL | cache(0, 1, "Data", OWN) | cache(2, 2, "Unified", PAIRS), 2),
}


@pytest.mark.parametrize(("files", "count"), SHARING.values(), ids=SHARING)
def test_cpus_with_private_l1_caches_are_cores(tmp_path, files, count):
    topology = read(tmp_path, present(4), column("topology/thread_siblings_list", PAIRS), files)
    assert topology.physical_cores == count


def test_an_l2_is_shared_by_cores_and_not_by_threads(tmp_path):
    threads = column("topology/thread_siblings_list", ["0-1", "0-1"])
    topology = read(
        tmp_path, present(5), threads, cache(2, 2, "Unified", ["0-1"] * 2 + ["2-4"] * 3)
    )
    assert [cpu.l2_cores for cpu in topology.cpus.values()] == [1, 1, 3, 3, 3]
    assert {cpu.l2 for cpu in topology.cpus.values()} == {1 << 20}


def test_the_table_knows_which_clusters_share_an_l2(tmp_path):
    topology = read(tmp_path, present(10), {"proc/cpuinfo": "Hardware : MT6797"})
    assert (topology.cpus[0].l2_cores, topology.cpus[9].l2_cores) == (4, 2)


class FailingOs:
    """Stands in for ``os``, and fails one call on the paths that hold ``part``."""

    def __init__(self, call, part, code):
        self.call, self.part, self.code, self.last_path = call, part, code, ""

    def __getattr__(self, name):
        def guarded(first, *rest):
            self.last_path = first if isinstance(first, str) else self.last_path
            if name == self.call and self.part in self.last_path:
                raise OSError(self.code, os.strerror(self.code))
            return getattr(os, name)(first, *rest)

        return guarded if name in ("open", "read", "listdir") else getattr(os, name)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("full"), FULL)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO])
@pytest.mark.parametrize(
    ("call", "part"), [("open", "cpu.max"), ("read", "proc/cpuinfo"), ("listdir", "cpu1/cache")]
)
def test_a_failed_read_is_not_a_missing_file(monkeypatch, root, call, part, code):
    monkeypatch.setattr(reading, "os", FailingOs(call, part, code))
    with pytest.raises(OSError, match=os.strerror(code)):
        Topology.read(root)


@pytest.mark.parametrize("code", [errno.EACCES, errno.EINVAL, errno.EBUSY, errno.ENODEV])
def test_a_refused_file_is_missing(monkeypatch, root, code):
    monkeypatch.setattr(reading, "os", FailingOs("read", "cpu_capacity", code))
    assert Topology.read(root).cpus[0].capacity is None


def test_firmware_may_fail_as_it_likes_but_not_for_a_shortage(monkeypatch, root):
    monkeypatch.setattr(reading, "os", FailingOs("read", "cpuinfo_min_freq", errno.EIO))
    assert Topology.read(root).cpus[0].min_khz is None
    monkeypatch.setattr(reading, "os", FailingOs("read", "cpuinfo_min_freq", errno.ENOMEM))
    with pytest.raises(OSError, match="cpuinfo_min_freq"):
        Topology.read(root)


@linux_only
def test_without_descriptors_every_read_raises_and_later_ones_work():
    source = """
        import asyncio, resource, aiocpu
        from aiocpu.topology._limits import current_limits

        async def starved(action):
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                await action()
            except OSError as error:
                print(error.errno)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)

        async def main():
            await starved(aiocpu.probe)  # The reader is not imported yet.
            await starved(current_limits)
            async with aiocpu.Runtime() as runtime:
                await starved(runtime.refresh)
                assert runtime.topology == await aiocpu.probe()

        asyncio.run(main())
    """
    assert run_script(source).split() == [str(errno.EMFILE)] * 3


@linux_only
def test_without_descriptors_a_start_that_looks_for_openmps_places_raises_and_does_not_hang():
    source = """
        import faulthandler, os, resource, aiocpu
        faulthandler.dump_traceback_later(20, exit=True)
        os.environ["OMP_PROC_BIND"] = "true"
        runtime, limits = aiocpu.Runtime(), resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            runtime.__enter__()
        except OSError as error:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            with runtime:
                print(runtime.blocking.run(abs, error.errno))
    """
    assert run_script(source) == str(errno.EMFILE)


def test_the_fingerprint_stays_while_nothing_changes():
    assert len({current_limits(), current_limits()}) == 1


@linux_only
def test_the_fingerprint_follows_the_mask():
    source = """
        import os, sys
        from aiocpu.topology._limits import current_limits
        before = current_limits()
        os.sched_setaffinity(0, [int(sys.argv[1])])
        print(current_limits() != before)
    """
    assert run_script(source, cores(2)[0]) == "True"


@linux_only
def test_the_fingerprint_follows_each_file(monkeypatch, tmp_path):
    from aiocpu.topology import _limits

    monkeypatch.setattr(_limits, "_TREE", reading.Tree(write(tmp_path, FULL)))
    seen = {current_limits()}
    changes = {
        f"{CPU}/online": "0-2",
        "sys/fs/cgroup/app/cpuset.cpus.effective": "1",
        "sys/fs/cgroup/cpu.max": "50000 100000",
        "sys/fs/cgroup/app/cpuset.cpus.partition": "isolated",
        "proc/self/cgroup": "0::/elsewhere",
    }
    for path, content in changes.items():
        write(tmp_path, {path: content})
        seen.add(current_limits())
    assert len(seen) == len(changes) + 1
