import os
import struct
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiocpu
from aiocpu import Topology, TopologyError
from aiocpu.topology._linux.files import Tree
from aiocpu.topology._linux.reader import read_tree

from ..support import linux_only
from .machines import ARM, CPU, column, mhz, parts, present, read, write


def caches(count):
    entries = [
        (1, "Instruction", "64K"),
        (1, "Data", "48K"),
        (2, "Unified", "1280K"),
        (3, "Unified", "24M"),
    ]
    return {
        f"{CPU}/cpu{cpu}/cache/index{index}/{name}": value
        for cpu in range(count)
        for index, entry in enumerate(entries)
        for name, value in zip(("level", "type", "size"), entry, strict=True)
    }


FULL = (
    present(4)
    | parts([0xD05, 0xD05, 0xD0B, 0xD0B], features="fp asimd asimdhp asimddp")
    | mhz([1800, 1800, 2400, 2400])
    | mhz([300] * 4, "cpuinfo_min_freq")
    | column("cpu_capacity", [400, 400, 1024, 1024])
    | column("cpufreq/related_cpus", ["0 1", "0 1", "2 3", "2 3"])
    | column("topology/thread_siblings_list", ["0", "1", "2-3", "2-3"])
    | column("topology/physical_package_id", [0] * 4)
    | column("topology/cluster_id", [0, 0, 1, 1])
    | caches(4)
    | {
        "sys/devices/system/node/node1/cpulist": "0-3",
        "proc/meminfo": "MemTotal:  2048 kB\nMemFree: 1 kB",
        "proc/mounts": "none /sys/fs/cgroup cgroup2 rw 0 0",
        "proc/self/cgroup": "0::/app",
        "sys/fs/cgroup/app/cpu.max": "150000 100000",
        "sys/fs/cgroup/app/cpuset.cpus.effective": "1-3",
        "system/build.prop": "ro.chipname=exynos1234",
    }
)


def test_every_field(tmp_path):
    topology = read(tmp_path, FULL)
    assert topology.cpus[3] == aiocpu.Cpu(
        id=3,
        online=True,
        siblings=(2, 3),
        package=0,
        cluster=1,
        numa_node=1,
        capacity=1024,
        max_khz=2_400_000,
        min_khz=300_000,
        uarch="cortex-a76",
        l1d=48 << 10,
        l2=1280 << 10,
        l3=24 << 20,
        features=frozenset({"fp", "asimd", "asimdhp", "asimddp", "neon", "fma", "fp16", "dotprod"}),
    )
    assert (topology.online, topology.allowed) == ((0, 1, 2, 3), (1, 2, 3))
    assert (topology.tiers, topology.big, topology.little) == (((2, 3), (0, 1)), (2, 3), (0, 1))
    assert (topology.physical_cores, topology.quota) == (3, 1.5)
    assert (topology.memory, topology.soc) == (2048 * 1024, "exynos1234")


@pytest.fixture(scope="module")
def full_root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("full"), FULL)


class DamagedTree(Tree):
    def __init__(self, root, damage):
        super().__init__(root)
        self.damage = damage

    def data(self, path):
        return self.damage[path] if path in self.damage else super().data(path)


garbage = (
    st.none() | st.binary(max_size=30) | st.text("0123456789-,x :\n/K", max_size=30).map(str.encode)
)
not_numbers = st.sampled_from([None, b"", b"\0\xff", b"<unknown>", b"-1", b"1-", b"9" * 5000])


@given(st.dictionaries(st.sampled_from(sorted(FULL)), garbage, max_size=30))
def test_any_damage_leaves_a_consistent_topology(full_root, damage):
    topology = Topology(**read_tree(DamagedTree(full_root, damage)))
    assert Topology.from_dict(topology.to_dict()) == topology
    assert aiocpu.plan(topology, "high").cpus


FIELD_OF = {
    "physical_package_id": "package",
    "cluster_id": "cluster",
    "cpu_capacity": "capacity",
    "cpuinfo_max_freq": "max_khz",
    "cpuinfo_min_freq": "min_khz",
    "cpulist": "numa_node",
    "index1/size": "l1d",
    "index2/level": "l2",
    "index3/type": "l3",
    "meminfo": "memory",
    "cpu.max": "quota",
    "cpus.effective": "allowed",
    "build.prop": "soc",
    "present": None,
    "online": None,
    "related_cpus": None,
    "index0/size": None,
}


@pytest.mark.parametrize(("ending", "field"), FIELD_OF.items())
@given(content=not_numbers)
def test_a_bad_file_degrades_its_own_field_only(full_root, ending, field, content):
    def others(tree):
        stored = Topology(**read_tree(tree)).to_dict()
        for entry in (stored, *stored["cpus"]):
            for key in (field, "evidence"):
                entry.pop(key, None)
        return stored

    damage = {path: content for path in FULL if path.endswith(ending)}
    assert damage
    assert others(DamagedTree(full_root, damage)) == others(Tree(full_root))


def test_a_cpu_that_vanishes_mid_probe(full_root):
    damage = dict.fromkeys(path for path in FULL if "/cpu1/" in path)
    topology = Topology(**read_tree(DamagedTree(full_root, damage)))
    assert (topology.little, topology.cpus[1].max_khz, topology.cpus[1].l2) == (
        (0, 1),
        1_800_000,
        None,
    )


def test_holes_cpu_0_offline_and_no_lists(tmp_path):
    files = {f"{CPU}/cpu{i}/topology/physical_package_id": -1 for i in (0, 2, 8)}
    topology = read(tmp_path, files, {f"{CPU}/cpu0/online": 0, f"{CPU}/cpufreq/boost": 1})
    assert (list(topology.cpus), topology.online, topology.physical_cores) == ([0, 2, 8], (2, 8), 2)
    assert topology.cpus[2].package is None


def test_2048_cpus_take_reads_in_proportion(tmp_path):
    class CountingTree(Tree):
        reads = 0

        def data(self, path):
            self.reads += 1
            return super().data(path)

    reads = []
    for count in (256, 2048):
        siblings = [f"{i % (count // 2)},{i % (count // 2) + count // 2}" for i in range(count)]
        files = present(count) | column("topology/thread_siblings_list", siblings)
        tree = CountingTree(write(tmp_path / str(count), files))
        assert Topology(**read_tree(tree)).physical_cores == count // 2
        reads.append(tree.reads)
    assert reads[1] <= 8 * reads[0]


@pytest.mark.parametrize(
    ("layout", "hwcap", "hwcap2", "expected"),
    [
        (
            "<QQ",
            1 << 1 | 1 << 10 | 1 << 20,
            1 << 13,
            "asimd asimdhp asimddp i8mm neon fma fp16 dotprod",
        ),
        ("<II", 1 << 12 | 1 << 16, 1, "neon vfpv4 aes fma"),
    ],
)
def test_features_fall_back_to_hwcap(tmp_path, layout, hwcap, hwcap2, expected):
    vector = b"".join(
        struct.pack(layout, *e) for e in ((6, 4096), (16, hwcap), (26, hwcap2), (0, 0))
    )
    topology = read(tmp_path, present(1), {"proc/cpuinfo": ARM, "proc/self/auxv": vector})
    assert topology.cpus[0].features == set(expected.split())


def test_x86_flags_and_cores_from_cpuinfo_alone(tmp_path):
    blocks = (
        f"processor : {i}\nphysical id : 0\ncore id : {i % 2}\nflags : fma avx_vnni\n"
        for i in range(4)
    )
    topology = read(tmp_path, {"proc/cpuinfo": "\n".join(blocks)})
    assert (topology.cpus[3].siblings, topology.cpus[3].features) == (
        (1, 3),
        {"fma", "avx_vnni", "dotprod"},
    )


@pytest.mark.parametrize("folder", ["", "absent"])
def test_a_root_without_cpus_is_an_error(tmp_path, folder):
    with pytest.raises(TopologyError, match="no CPU information"):
        Topology.read(tmp_path / folder)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("typo", "does not exist"), ("mac/sysctl.txt", "is a file"), ("", r"contains \['mac'\]")],
)
def test_a_wrong_path_to_a_snapshot_is_explained(tmp_path, path, cause):
    (tmp_path / "mac").mkdir()
    (tmp_path / "mac/sysctl.txt").write_text("hw.logicalcpu: 8")
    with pytest.raises(TopologyError, match=cause):
        Topology.read(tmp_path / path)


async def test_the_async_probe_raises_that_error_too(tmp_path):
    with pytest.raises(TopologyError, match="no CPU information"):
        await aiocpu.probe(tmp_path)


def test_nothing_of_the_live_machine_enters_another_root(tmp_path):
    topology = read(tmp_path, {f"{CPU}/present": "500-503"})
    assert (topology.allowed, topology.memory, topology.quota) == ((500, 501, 502, 503), None, None)


@linux_only
def test_a_live_machine_without_files_is_one_tier(monkeypatch):
    monkeypatch.setattr(Tree, "data", lambda self, path: None)
    monkeypatch.setattr(Tree, "names", lambda self, path: [])
    topology = Topology.read()
    assert topology.tiers == (topology.allowed,) == (tuple(sorted(os.sched_getaffinity(0))),)


opens = None


def _note_opens(event, args):
    if opens is not None and event in ("open", "os.listdir"):
        opens.append(threading.get_ident())


sys.addaudithook(_note_opens)


@linux_only
async def test_probing_and_starting_read_no_file_on_the_loop():
    global opens
    async with aiocpu.Runtime():  # Let every lazy import happen.
        expected = Topology.read()
    opens = probing = []
    try:
        probed = await aiocpu.probe()
        opens = starting = []
        async with aiocpu.Runtime() as runtime:
            await runtime.refresh()
    finally:
        opens = None
    assert probed == expected
    assert set(probed.allowed) == os.sched_getaffinity(0)
    assert len(set(probing)) == 1
    assert threading.get_ident() not in probing + starting
