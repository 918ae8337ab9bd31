import dataclasses
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocpu import Cpu, Topology, TopologyError
from aiocpu._cpulist import format_cpu_list, parse_cpu_list

# As version 1 was first written. It must open in every release; add later versions beside it.
VERSION_1 = """{
  "version": 1, "online": [0], "allowed": [0], "tiers": [[1], [0]], "big": [1], "little": [0],
  "physical_cores": 1, "quota": 0.5, "memory": 1024, "soc": "sm8150", "evidence": "why",
  "cpus": [
    {"id": 0, "online": true, "siblings": [0], "package": 0, "cluster": 2, "numa_node": 3,
     "capacity": 400, "max_khz": 1800000, "min_khz": 300000, "l1d": 32768, "l2": 131072,
     "l3": 2097152, "uarch": "cortex-a55", "features": ["asimd", "neon"]},
    {"id": 1, "online": false, "siblings": [1], "package": null, "cluster": null, "numa_node": null,
     "capacity": null, "max_khz": null, "min_khz": null, "l1d": null, "l2": null, "l3": null,
     "uarch": null, "features": []}
  ]
}"""


def test_version_1_opens_whole():
    stored = json.loads(VERSION_1)
    assert Topology.from_dict(stored).to_dict() == stored


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version 2"),
        ({"cpus": [{"id": 0}]}, r"in cpus\[0\], the key .* is missing"),
        ({"tiers": [[0]]}, r"tiers leave out CPUs \[1\]"),
        ({"tiers": [[0, 1], [1]]}, r"CPUs \[1\] are in more than one"),
        ({"tiers": [0, 1]}, r"tiers\[0\]=0 is not a list"),
        ({"allowed": [1]}, "not online"),
        ({"little": [5]}, "little"),
        ({"quota": "2"}, "quota"),
        ({"quota": -1}, "quota"),
        ({"quota": True}, "quota"),
        ({"quota": float("nan")}, "quota"),
        ({"version": True}, "version True"),
        ({"memory": True}, "memory"),
        ({"memory": -1}, "memory"),
        ({"evidence": None}, "evidence"),
        ({"tiers": "10"}, "tiers"),
        ({"tiers": [[1], [0], []]}, "empty"),
        ({"little": {0: False}}, "little"),
        ({"little": [False]}, "little"),
        ({"allowed": [0, 0]}, "twice"),
        ({"allowed": []}, "no CPU"),
        ({"online": True}, "online"),
        ({"cpus": ["0"]}, "not an object"),
        ({"cpus": json.loads(VERSION_1)["cpus"] * 2}, "twice"),
        ({"isolated": [5]}, "isolated"),
        ({"placement": "yes"}, "placement"),
    ],
)
def test_a_damaged_dict_is_refused(change, words):
    with pytest.raises(TopologyError, match=words):
        Topology.from_dict(json.loads(VERSION_1) | change)


def test_json_that_was_not_loaded_is_refused():
    with pytest.raises(TopologyError, match=r"json\.loads"):
        Topology.from_dict(VERSION_1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("id", False),
        ("online", "false"),
        ("online", 1),
        ("features", "neon fp16"),
        ("features", ["neon fp16"]),
        ("features", {"neon": False}),
        ("features", [1]),
        ("l2", True),
        ("l2", -1),
        ("l2", 1.5),
        ("l2_cores", 0),
        ("siblings", []),
        ("siblings", [1]),
        ("siblings", [0, 1]),
        ("siblings", [0, 7]),
    ],
)
def test_a_damaged_cpu_is_refused(key, value):
    stored = json.loads(VERSION_1)
    stored["cpus"][0][key] = value
    with pytest.raises(TopologyError, match=key.removesuffix("s")):
        Topology.from_dict(stored)


def test_the_optional_keys_survive_storing_pickling_and_overriding():
    stored = json.loads(VERSION_1) | {"isolated": [1], "placement": "qos"}
    stored["cpus"][0]["l2_cores"] = 2
    topology = pickle.loads(pickle.dumps(Topology.from_dict(stored))).override()
    assert (topology.isolated, topology.placement, topology.cpus[0].l2_cores) == ((1,), "qos", 2)
    assert topology.to_dict() == stored


def test_a_cpu_that_was_pickled_with_fewer_fields_gets_the_defaults():
    cpu, old = Cpu(id=3, siblings=(3,), l2=512), Cpu.__new__(Cpu)
    old.__setstate__(cpu.__getstate__()[:14])
    assert old == cpu


def test_a_topology_is_an_immutable_value():
    topology = Topology.synthetic(big=[1], little=[0])
    with pytest.raises(dataclasses.FrozenInstanceError):
        topology.quota = 1
    with pytest.raises(TypeError):
        topology.cpus[0] = None
    assert {pickle.loads(pickle.dumps(topology))} == {topology}


def test_override_returns_a_corrected_copy():
    uniform = Topology.synthetic(big=range(4))
    mixed = uniform.override(little="0, 2", l2=1 << 20, uarch="cortex-a55")
    assert (mixed.tiers, mixed.big, mixed.little) == (((1, 3), (0, 2)), (1, 3), (0, 2))
    assert {(c.l1d, c.l2, c.uarch) for c in mixed.cpus.values()} == {(None, 1 << 20, "cortex-a55")}
    assert (uniform.little, uniform.cpus[0].l2) == ((), None)
    assert mixed.override(little=()).tiers == uniform.tiers


@pytest.mark.parametrize(
    "make",
    [
        lambda: Topology.synthetic(big=[]),
        lambda: Topology.synthetic(big=[0], little=[0]),
        lambda: Topology.synthetic(big=[-1]),
        lambda: Topology.synthetic(big=range(10**12)),
        lambda: Topology.synthetic(big=[0]).override(little=[1]),
        lambda: Topology.synthetic(big=[0]).override(l2=0),
    ],
)
def test_impossible_machines_are_refused(make):
    with pytest.raises(ValueError, match=r"\. [A-Z]"):
        make()


@pytest.mark.parametrize("text", ["0-3, 8", "0-3,8,", " 8 0 - 3\n", "0-2,1-3,8,8"])
def test_cpu_lists_as_people_type_them(text):
    assert parse_cpu_list(text) == (0, 1, 2, 3, 8)


@pytest.mark.parametrize("text", ["0-99999999999", "3-1", "a", "1-", "-1", "1.5", "9" * 5000])
def test_bad_cpu_lists_are_refused(text):
    with pytest.raises(ValueError, match=text[:10]):
        parse_cpu_list(text)


@given(st.sets(st.integers(0, 300)))
def test_cpu_lists_round_trip(ids):
    assert parse_cpu_list(format_cpu_list(sorted(ids))) == tuple(sorted(ids))
