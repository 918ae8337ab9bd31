"""Nodes, cache groups and accelerators, as they are read, stored and shown."""

import dataclasses
import json
import pickle

import pytest

import aiocpu
from aiocpu import Device, Topology
from aiocpu._cli.describe import describe_topology
from aiocpu.topology._linux.files import Tree
from aiocpu.topology._snapshot import save_snapshot

from ..support import MACHINES
from .machines import cache, present, read

PCI = "sys/bus/pci/devices"
NODES = {f"sys/devices/system/node/node{n}/cpulist": c for n, c in enumerate(["0,2", "", "1,3"])}


def function(address, code, vendor=None, **files):
    files = {"class": f"{code:#08x}", "vendor": vendor and f"{vendor:#06x}", **files}
    return {f"{PCI}/{address}/{name}": text for name, text in files.items() if text is not None}


@pytest.fixture
def root(tmp_path):
    read(
        tmp_path / "root",
        present(4) | NODES,
        cache(0, 2, "Unified", ["0", "1", "2", "3"]),
        cache(1, 3, "Unified", ["0,2", "1,3", "0,2", "1,3"]),
        function("10000:01:00.0", 0x120000, 0x1E58, numa_node=-1, local_cpus="0"),
        function("c000:3b:00.0", 0x030200, 0x10DE, numa_node=2, local_cpulist="1,3,7", config="!"),
        function("c000:3b:00.1", 0x040300, 0x10DE),
    )
    return tmp_path / "root"


def test_what_is_read(root):
    topology = Topology.read(root)
    assert topology.nodes == topology.cache_groups == ((0, 2), (1, 3))
    assert topology.devices == (
        Device("c000:3b:00.0", "gpu", "nvidia", 2, (1, 3)),
        Device("10000:01:00.0", "accelerator", "0x1e58", None, (0, 1, 2, 3)),
    )
    assert aiocpu.plan(topology, "full", cpus=topology.devices[0].cpus).cpus == (1, 3)


def test_a_machine_that_says_nothing_is_one_node(tmp_path):
    topology = read(tmp_path, present(2))
    assert (topology.nodes, topology.cache_groups, topology.devices) == (((0, 1),), (), ())


def test_without_an_l3_the_l2_is_the_last_level_and_overlaps_go_to_the_first(tmp_path):
    topology = read(tmp_path, present(4), cache(0, 2, "Unified", ["0-1", "0-1", "1-3", "2-3"]))
    assert topology.cache_groups == ((0, 1), (2, 3))


def test_a_process_that_has_none_of_a_devices_cpus_gets_its_own(root):
    (device, _) = read(root, {"proc/self/status": "Cpus_allowed_list:\t0,2"}).devices
    assert (device.numa_node, device.cpus) == (2, (0, 2))


@pytest.mark.parametrize(
    ("code", "vendor", "device", "kind"),
    [
        (0x030000, 0x8086, None, "gpu"),
        (0x038000, 0x1002, "0x740f", "gpu"),
        (0x120000, 0x1002, "0x74a1", "gpu"),
        (0x030200, 0x1414, "0x008e", "gpu"),
        (0x120000, 0x19E5, None, "accelerator"),
        (0x088000, 0x1D0F, "0x7264", "accelerator"),
        (0x0000FF, 0x1AC1, "0x089a", "accelerator"),
        (0x030000, 0x19E5, "0x1711", None),
        (0x030000, 0x102B, "0x0536", None),
        (0x030000, 0x1002, "0x515e", None),
        (0x030000, 0x1D0F, "0x1111", None),
        (0x088000, 0x8086, "0x2021", None),
        (0x068000, 0x10DE, "0x1af1", None),
    ],
)
def test_which_functions_count(tmp_path, code, vendor, device, kind):
    topology = read(tmp_path, present(1), function("0000:01:00.0", code, vendor, device=device))
    assert [each.kind for each in topology.devices] == ([kind] if kind else [])


def test_most_functions_cost_one_read_and_none_is_woken(root, monkeypatch):
    read(root, *(function(f"0000:{bus:02x}:00.0", 0x020000, 0x8086) for bus in range(200)))
    paths, data = [], Tree.data
    monkeypatch.setattr(Tree, "data", lambda tree, path: paths.append(path) or data(tree, path))
    Topology.read(root)
    names = [path.rpartition("/")[2] for path in paths if path.startswith(PCI)]
    assert len(names) < 220
    assert set(names) <= {"class", "vendor", "numa_node", "local_cpulist", "local_cpus"}


def test_they_survive_snapshots_storing_pickling_and_overrides(root, tmp_path):
    topology = Topology.read(root)
    save_snapshot(tmp_path / "saved.tar.gz", root)
    assert Topology.read(tmp_path / "saved.tar.gz") == topology
    assert Topology.from_dict(json.loads(json.dumps(topology.to_dict()))) == topology
    assert pickle.loads(pickle.dumps(topology)) == topology
    assert topology.override(little=[3]).devices == topology.devices


def test_one_that_was_stored_without_them_opens(root):
    topology = Topology.read(root)
    stored = {k: v for k, v in topology.to_dict().items() if k not in ("cache_groups", "devices")}
    assert Topology.from_dict(stored) == dataclasses.replace(topology, cache_groups=(), devices=())
    assert Topology.from_dict(stored).nodes == topology.nodes


@pytest.mark.parametrize("damage", [{"kind": "toaster"}, {"cpus": [-1]}, {"address": 3}])
def test_a_damaged_device_is_named(root, damage):
    stored = Topology.read(root).to_dict()
    stored["devices"][1] |= damage
    with pytest.raises(aiocpu.TopologyError, match=r"devices\[1\]"):
        Topology.from_dict(stored)


def test_they_are_shown(root):
    text = describe_topology(Topology.read(root))
    assert "Nodes      node 0: 0,2; node 2: 1,3\nCaches     0,2; 1,3\n" in text
    assert "Devices    c000:3b:00.0 nvidia gpu: node 2, CPUs 1,3\n" in text


def test_real_machines():
    if not (folder := MACHINES.parent / "devices").is_dir():
        pytest.skip("needs the dumps of machines with accelerators")
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        topology = Topology.read(folder / f"{name}.tar.gz")
        assert [(each.address, each.kind, set(each.cpus)) for each in topology.devices] == [
            (each["address"], each["kind"], set(each["cpus"]) & set(topology.online))
            for each in expected
        ]
