import pytest

from aiocpu import Topology

# One trailing `CPU part` and two tiers: nothing in the files names the faster tier's design.
UNKNOWABLE = {("phone-huawei-p9-lite", "uarch")}


def answer(topology, key, expected):
    cpus = topology.cpus
    online = [cpus[i] for i in topology.online]
    match key:
        case "cpus" | "online" | "allowed" | "little":
            return list(getattr(topology, key))
        case "tiers":
            return list(map(list, topology.tiers))
        case "packages":
            return len({cpu.package for cpu in online} - {None}) or 1
        case "numa_nodes":
            return len({cpu.numa_node for cpu in cpus.values()} - {None})
        case "smt_groups":
            return sorted(
                map(list, {tuple(i for i in c.siblings if cpus[i].online) for c in online})
            )
        case "uarch" | "max_khz":
            return {i: getattr(cpus[int(i)], key) for i in expected}
        case "caches":
            return {
                i: {k: getattr(cpus[int(i)], k) for k in sizes} for i, sizes in expected.items()
            }
        case "features":
            return {name: all(name in cpu.features for cpu in online) for name in expected}
    return getattr(topology, key)


@pytest.fixture(scope="module")
def probed(dumps):
    return {name: (Topology.read(root), expected) for name, (root, expected) in dumps.items()}


@pytest.mark.parametrize(
    "key",
    [
        "cpus",
        "online",
        "allowed",
        "physical_cores",
        "little",
        "tiers",
        "packages",
        "numa_nodes",
        "smt_groups",
        "uarch",
        "max_khz",
        "caches",
        "features",
        "soc",
    ],
)
def test_each_answer_on_every_machine(probed, key):
    wrong, asked = [], 0
    for name, (topology, answers) in probed.items():
        expected = ({"allowed": answers["online"]} | answers).get(key)
        if expected is not None and (name, key) not in UNKNOWABLE:
            asked += 1
            if answer(topology, key, expected) != expected:
                wrong.append(name)
    assert asked
    assert not wrong


def test_every_machine_survives_storing(probed):
    for topology, _ in probed.values():
        assert Topology.from_dict(topology.to_dict()) == topology
