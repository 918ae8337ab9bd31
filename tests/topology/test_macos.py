import ctypes
import errno
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiocpu
from aiocpu import Cpu, Topology, TopologyError
from aiocpu.topology._darwin import calls
from aiocpu.topology._darwin.keys import KEYS, parse_sysctl
from aiocpu.topology._darwin.reader import assemble

from ..support import linux_only, run_script
from .desktops import FOUR_AND_TWO, mac
from .machines import present, read


def saved(root, text):
    return read(root, {"sysctl.txt": text})


def test_every_field(tmp_path):
    topology = saved(tmp_path, f"{FOUR_AND_TWO}\nhw.l1dcachesize: 65536\nhw.packages: 1")
    common = {"package": 0, "features": frozenset(["neon", "fma"])}
    assert topology.cpus[0] == Cpu(id=0, siblings=(0,), l1d=65536, l2=8 << 20, l2_cores=2, **common)
    assert topology.cpus[5] == Cpu(id=5, siblings=(5,), l2=16 << 20, l2_cores=4, **common)
    assert (topology.tiers, topology.little) == (((2, 3, 4, 5), (0, 1)), (0, 1))
    assert (topology.memory, topology.soc, topology.placement) == (16 << 30, "Apple M0", "qos")
    assert Topology.from_dict(topology.to_dict()) == topology


@pytest.mark.parametrize(
    ("levels", "sizes", "little"),
    [
        ([("Super", 6), ("Performance", 12)], [6, 12], 0),
        ([("Super", 2), ("Performance", 4), ("Efficiency", 6)], [2, 4, 6], 6),
        ([("Performance", 2), ("Efficiency", 4), ("Drowsy", 1)], [2, 4, 1], 5),
        ([("Performance", 2), ("Drowsy", 1)], [2, 1], 1),
        ([(None, 6), (None, 2)], [6, 2], 2),
        ([(None, 2), (None, 4), (None, 6)], [2, 4, 6], 6),
        ([(None, 3)], [3], 0),
        ([("Performance", 3), ("Efficiency", 0)], [3], 0),
    ],
)
def test_only_efficiency_levels_are_little(tmp_path, levels, sizes, little):
    topology = saved(tmp_path, mac(*levels))
    assert list(map(len, topology.tiers)) == sizes
    assert topology.little == tuple(range(little))


def test_an_intel_mac_has_threads_and_no_levels(tmp_path):
    text = """
        hw.physicalcpu: 2
        hw.logicalcpu: 4
        hw.cacheconfig: 4 2 2 4 0
        hw.l2cachesize: 262144
        hw.optional.avx2_0: 0
        machdep.cpu.cores_per_package: 8
        machdep.cpu.features: FPU SSE4.2 AVX1.0
    """
    topology = saved(tmp_path, text)
    features = frozenset(["sse4_2", "avx"])
    assert topology.cpus[3] == Cpu(id=3, siblings=(2, 3), l2=256 << 10, features=features)
    assert (topology.tiers, topology.physical_cores) == (((0, 1, 2, 3),), 2)


def test_rosetta_gives_only_x86s_features(tmp_path):
    topology = saved(tmp_path, f"{FOUR_AND_TWO}\nhw.optional.x86_64: 1\nhw.optional.sse4_2: 1")
    assert (topology.cpus[0].features, topology.little) == ({"sse4_2"}, (0, 1))


SPELLINGS = {
    "equals": FOUR_AND_TWO.replace(": ", " = "),
    "sysctl -e": FOUR_AND_TWO.replace(": ", "="),
    "sysctl -h": FOUR_AND_TWO.replace("17179869184", "17,179,869,184"),
    "crlf": FOUR_AND_TWO.replace("\n", "\r\n"),
    "reversed": "\n".join(FOUR_AND_TWO.splitlines()[::-1]),
    "sysctl -a": f"zoë@mac ~ % sysctl -a\nkern.version: a: b\n\n{FOUR_AND_TWO}\nvm.x: {{ 1 }}",
    **{name: FOUR_AND_TWO.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_the_file_as_people_save_it(tmp_path, content):
    assert saved(tmp_path, content) == saved(tmp_path, FOUR_AND_TWO)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "hw.physicalcpu"),
        ("hw.ncpu: many", "hw.physicalcpu"),
        ("hw.nperflevels: 2\nhw.perflevel0.physicalcpu: 4", "perflevel1.physicalcpu"),
        ("hw.ncpu: 99999999999", "limit"),
        ("hw.nperflevels: 99\nhw.perflevel0.physicalcpu: 4", "limit"),
    ],
)
def test_a_file_that_does_not_count_the_cpus_is_refused(tmp_path, text, words):
    with pytest.raises(TopologyError, match=rf"sysctl\.txt.*{words}"):
        saved(tmp_path, text)


@given(st.dictionaries(st.sampled_from(KEYS[:32]), st.text("0123456789 -x", max_size=2)))
def test_any_damage_is_refused_or_leaves_a_consistent_topology(damage):
    try:
        topology = Topology(**assemble(parse_sysctl(FOUR_AND_TWO.encode()) | damage))
    except ValueError:
        return
    assert Topology.from_dict(topology.to_dict()) == topology


def test_a_linux_dump_may_have_a_sysctl_txt_too(tmp_path):
    assert read(tmp_path, present(3), {"sysctl.txt": "vm.swappiness = 60"}).allowed == (0, 1, 2)


def test_the_native_layer_decodes_by_key_and_size(monkeypatch):
    values = {
        b"hw.ncpu": bytes(ctypes.c_int32(10)),
        b"hw.memsize": bytes(ctypes.c_uint64(1 << 36)),
        b"hw.cacheconfig": bytes((ctypes.c_uint64 * 3)(10, 1, 4)),
        b"hw.perflevel0.name": b"Fastest\0",  # as long as a number
    }
    failure = errno.ENOENT
    pointer, size_t = ctypes.c_void_p, ctypes.c_size_t

    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_char_p, pointer, ctypes.POINTER(size_t), pointer, size_t
    )
    def sysctlbyname(key, buffer, size, new, new_size):
        if key not in values:
            ctypes.set_errno(failure)
            return -1
        size[0] = len(values[key])
        ctypes.memmove(buffer, values[key], size[0])
        return 0

    monkeypatch.setattr(calls, "_sysctlbyname", lambda: sysctlbyname)
    assert calls.values() == {
        "hw.ncpu": "10",
        "hw.memsize": str(1 << 36),
        "hw.cacheconfig": "10 1 4",
        "hw.perflevel0.name": "Fastest",
    }
    failure = errno.ENOMEM
    with pytest.raises(OSError, match=r"hw\.packages"):
        calls.values()


async def test_a_macs_runtime_pins_nothing_on_any_system(tmp_path):
    async with aiocpu.Runtime(topology=saved(tmp_path, FOUR_AND_TWO), pin="core") as runtime:
        for mode, count in (("high", 4), ("low", 2)):
            pinned = await runtime.broadcast(lambda: aiocpu.current_worker().pinned, mode=mode)
            assert pinned == [False] * count


@linux_only
def test_a_mac_that_answers_nothing_is_uniform_and_can_be_saved(tmp_path):
    source = """
        import asyncio, ctypes, pathlib, subprocess, sys, tarfile, numpy, threadpoolctl
        sys.platform = "darwin"
        import aiocpu
        from aiocpu.topology._limits import current_limits
        from aiocpu.topology._snapshot import save_snapshot

        with aiocpu.Runtime(pin="core", native_threads=None) as runtime:
            assert runtime.blocking.run(abs, -1) == 1
            print(runtime.plan.pin, runtime.plan.threads, len(runtime.topology.tiers))
        assert current_limits() == current_limits()
        save_snapshot(f"{sys.argv[1]}/mac.tar.gz")
        with tarfile.open(f"{sys.argv[1]}/mac.tar.gz") as archive:
            pathlib.Path(sys.argv[1], "sysctl.txt").write_bytes(
                archive.extractfile("sysctl.txt").read()
            )
        assert aiocpu.Topology.read(sys.argv[1]) == runtime.topology
    """
    assert run_script(source, tmp_path) == f"none {os.cpu_count()} 1"


@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS's own calls")
def test_the_real_calls_agree_with_what_else_macos_says():
    topology = Topology.read()
    assert len(topology.cpus) == os.cpu_count()
    assert topology.memory == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert topology.cpus[0].features
