import json
import os
from pathlib import Path

import pytest

from aiocpu import Topology

from ..support import PROJECT

DESKTOPS = Path(os.environ.get("AIOCPU_TEST_DESKTOPS", PROJECT.parent / "shared" / "desktops"))


def differences(topology, expected):
    """What was found and what was expected, wherever they differ."""
    cpus = list(topology.cpus.values())
    pairs = [
        (len(topology.tiers), len(expected["tiers"])),
        (
            len({topology.cpus[i].siblings for i in topology.little}),
            expected["model_labelled"]["little_cores"],
        ),
        (topology.memory, expected.get("memory")),
        *((name in cpus[0].features, has) for name, has in expected.get("features", {}).items()),
    ]
    for key, field in (("packages", "package"), ("numa_nodes", "numa_node")):
        if key in expected:
            pairs.append((len({getattr(cpu, field) for cpu in cpus}), expected[key]))
    for tier, wanted in zip(topology.tiers, expected["tiers"], strict=False):
        members = [topology.cpus[i] for i in tier]
        whole = {"cores": len({c.siblings for c in members}), "cpus": len(tier), "ids": list(tier)}
        for cpu in members:
            found = whole | {
                "l1d": cpu.l1d,
                "l2": cpu.l2,
                "l3": cpu.l3,
                "cpus_per_l2": cpu.l2_cores,
            }
            pairs += [(found[key], wanted[key]) for key in found if key in wanted]
    return [pair for pair in pairs if pair[0] != pair[1]]


def test_each_answer_on_every_desktop():
    if not DESKTOPS.is_dir():
        pytest.skip("needs snapshots of real desktops; set AIOCPU_TEST_DESKTOPS to their folder")
    answers = json.loads((DESKTOPS / "expected.json").read_text("utf-8"))
    assert answers
    for name, expected in answers.items():
        topology = Topology.read(DESKTOPS / name)
        assert not differences(topology, expected), name
        assert Topology.from_dict(topology.to_dict()) == topology
