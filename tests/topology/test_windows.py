import json
import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocpu import Cpu, Topology, TopologyError, plan
from aiocpu.topology._windows.reader import Extras, assemble, job_quota
from aiocpu.topology._windows.records import parse_records

from ..support import run_script, windows_only
from .desktops import cache, core, groups, hybrid, node, package, record
from .machines import read


def pc(root, *records, **extras):
    files = {"processors.bin": b"".join(records)}
    return read(root, files | ({"machine.json": json.dumps(extras)} if extras else {}))


def test_every_field(tmp_path):
    extras = {"allowed": "2-5", "quota": 1.5, "memory": 4096, "soc": "chip", "features": ["avx"]}
    topology = pc(tmp_path, hybrid(), **extras)
    common = {"package": 0, "numa_node": 3, "features": frozenset(["avx"])}
    assert topology.cpus[1] == Cpu(
        id=1, siblings=(0, 1), l1d=48 << 10, l2=2 << 20, l3=12 << 20, **common
    )
    assert topology.cpus[7] == Cpu(id=7, siblings=(7,), cluster=1, l2=4 << 20, l2_cores=2, **common)
    assert (topology.allowed, topology.physical_cores) == ((2, 3, 4, 5), 6)
    assert (topology.quota, topology.memory, topology.soc) == (1.5, 4096, "chip")
    assert Topology.from_dict(topology.to_dict()) == topology


@pytest.mark.parametrize(
    ("l3", "slower"), [(0xFF, [(4, 5, 6, 7)]), (0x0F, [(4, 5, 6, 7)]), (0xCF, [(6, 7), (4, 5)])]
)
def test_e_cores_without_the_l3_that_others_have_are_a_tier(tmp_path, l3, slower):
    topology = pc(tmp_path, hybrid(l3))
    assert (topology.tiers, topology.little) == (((0, 1, 2, 3), *slower), (4, 5, 6, 7))


@pytest.mark.parametrize(
    ("extras", "little"),
    [
        ({}, (0, 2)),
        ({"features": ["neon"]}, (0,)),
        ({"features": ["neon"], "soc": "Snapdragon(R) X2 Elite"}, ()),
    ],
)
def test_which_of_three_classes_are_little(tmp_path, extras, little):
    topology = pc(tmp_path, core(1, 0), core(2, 2), core(4, 1), groups(3), **extras)
    assert (topology.tiers, topology.little) == (((1,), (2,), (0,)), little)


def test_ids_count_on_from_group_to_group(tmp_path):
    cores = [core({group: 1 << bit}) for group, size in enumerate((3, 2, 1)) for bit in range(size)]
    sockets = package({0: 7, 1: 3}), package({2: 1})
    topology = pc(tmp_path, *sockets, *cores, node(1, {1: 2}), groups(3, 2, 1))
    assert [cpu.package for cpu in topology.cpus.values()] == [0, 0, 0, 0, 0, 1]
    assert [cpu.id for cpu in topology.cpus.values() if cpu.numa_node == 1] == [4]
    assert plan(topology, "full").pin == "core"


def test_a_plan_keeps_to_a_cache_and_a_node(tmp_path):
    caches = [cache(3, 1024, bits) for bits in (0x05, 0x0A, 0x50, 0xA0)]
    cores = [core(1 << cpu) + cache(2, 512, 1 << cpu) for cpu in range(8)]
    topology = pc(tmp_path, *cores, *caches, node(0, 0x55), node(1, 0xAA), groups(8))
    assert topology.nodes == ((0, 2, 4, 6), (1, 3, 5, 7))
    assert topology.cache_groups == ((0, 2), (1, 3), (4, 6), (5, 7))
    assert plan(topology, "full").cpus == (0, 2, 4, 6, 1, 3, 5, 7)


def test_older_windows_gives_no_count_for_a_lone_mask(tmp_path):
    old = bytearray(cache(2, 512, 0x1))
    old[38:40] = bytes(2)
    assert pc(tmp_path, core(1), old, groups(1)).cpus[0].l2 == 512 << 10


def test_a_32_bit_process_has_narrower_masks(tmp_path):
    narrow = package(0xF, "I"), core(0x3, 0, "I"), core(0xC, 1, "I"), groups(4, word="I")
    assert pc(tmp_path, *narrow).tiers == ((2, 3), (0, 1))


def test_the_unused_end_of_a_buffer_is_ignored(tmp_path):
    assert pc(tmp_path, hybrid(), bytes(1000)) == pc(tmp_path, hybrid())


def test_a_buffer_that_is_cut_anywhere_is_refused():
    whole = hybrid()
    for length in range(len(whole)):
        with pytest.raises(ValueError, match=r"record|no core"):
            parse_records(whole[:length])


@pytest.mark.parametrize(
    ("buffer", "words"),
    [
        (b"", "no core"),
        (struct.pack("<II", 2, 0) + core(1), "asks for 0 bytes"),
        (b"core: 0/1 class 1\n", "asks for"),
        (record(0, b"\1"), "too short"),
        (core(1) + core(3) + groups(2), "CPUs once"),
        (core(1) + groups(2), "CPUs once"),
        (core({1: 1}) + groups(1), "group 1"),
        (core({60000: 1}), "limit"),
        (bytes(5 << 20), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_garbled_buffer_is_refused(tmp_path, buffer, words):
    with pytest.raises(TopologyError, match=rf"processors\.bin.*{words}.*aiocpu snapshot"):
        pc(tmp_path, buffer)


@given(st.dictionaries(st.integers(0, len(hybrid()) - 1), st.integers(0, 255), max_size=8))
def test_any_damage_is_refused_or_leaves_a_consistent_topology(damage):
    buffer = bytes(damage.get(at, byte) for at, byte in enumerate(hybrid()))
    try:
        machine = parse_records(buffer)
    except ValueError:
        return
    topology = Topology(**assemble(machine, Extras()))
    assert Topology.from_dict(topology.to_dict()) == topology


@pytest.mark.parametrize(
    "content", ["[]", "{", '{"quota": NaN}', '{"memory": true}', '{"features": "avx"}']
)
def test_a_garbled_second_file_is_refused(tmp_path, content):
    with pytest.raises(TopologyError, match=r"machine\.json"):
        read(tmp_path, {"processors.bin": hybrid(), "machine.json": content})


def test_a_second_file_of_another_machine_is_refused(tmp_path):
    with pytest.raises(TopologyError, match=r"machine\.json.*allows CPUs \[99\]"):
        pc(tmp_path, hybrid(), allowed=[2, 99])


@pytest.mark.parametrize(
    ("flags", "rate", "quota"),
    [
        (0x5, 1250, 1.5),
        (0x5, 1666, 2),
        (0x5, 1, 0.0012),
        (0x11, 2500 << 16 | 100, 3),
        (0x5, 10_000, None),
        (0x1, 2500, None),
        (0x3, 5, None),
        (0x4, 2500, None),
    ],
)
def test_a_jobs_quota_on_twelve_cpus(flags, rate, quota):
    assert job_quota(flags, rate, 12) == quota


@windows_only
def test_the_real_call_agrees_with_what_else_windows_says():
    topology = Topology.read()
    assert list(topology.cpus) == list(range(os.cpu_count()))
    assert "efficiency class" in topology.evidence
    assert all(cpu.package is not None and cpu.l1d for cpu in topology.cpus.values())
    assert topology.memory > 64 << 20


@windows_only
def test_the_processs_mask_is_allowed_and_moves_the_fingerprint():
    source = """
        import ctypes, aiocpu
        from aiocpu.topology._limits import current_limits
        before, everything = current_limits(), aiocpu.Topology.read().allowed
        kernel32 = ctypes.windll.kernel32
        assert kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
        assert (current_limits() != before) == (len(everything) > 1)
        print(len(aiocpu.Topology.read().allowed))
    """
    assert run_script(source) == "1"


@windows_only
def test_an_unusable_answer_leaves_a_uniform_machine_that_says_so(monkeypatch):
    monkeypatch.setattr("aiocpu.topology._windows.calls.processor_records", lambda: core(1) * 2)
    topology = Topology.read()
    assert topology.tiers == (tuple(range(os.cpu_count())),)
    assert "unusable" in topology.evidence
