import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocpu import Cpu, PowerMode, Topology, plan
from aiocpu._placement.layout import Layout
from aiocpu._placement.settings import Settings

PHONE = dataclasses.replace(
    Topology.synthetic(big=range(4, 8), little=range(4)), tiers=((7,), (4, 5, 6), (0, 1, 2, 3))
)


@st.composite
def machines(draw):
    core_count, width = draw(st.integers(1, 10)), draw(st.integers(1, 3))
    ids = draw(st.permutations(range(core_count * width)))
    cores = [tuple(sorted(ids[i::core_count])) for i in range(core_count)]
    kinds = [draw(st.integers(0, 2)) for _ in cores]
    tiers = [
        sorted(i for core, k in zip(cores, kinds, strict=True) if k == kind for i in core)
        for kind in range(3)
    ]
    return Topology(
        cpus={i: Cpu(id=i, siblings=core) for core in cores for i in core},
        allowed=tuple(sorted(draw(st.sets(st.sampled_from(ids), min_size=1)))),
        tiers=tuple(tuple(tier) for tier in tiers if tier),
        little=tuple(tiers[2]),
        quota=draw(st.none() | st.floats(0.1, 12)),
    )


def check(topology, chosen, smt):
    assert 1 <= chosen.threads <= len(chosen.cpus) == len(set(chosen.cpus))
    assert set(chosen.cpus) <= set(topology.allowed)
    assert smt or len({topology.cpus[i].siblings for i in chosen.cpus}) == len(chosen.cpus)
    assert topology.quota is None or chosen.threads <= max(1, topology.quota)
    if "HIGH" in chosen.mode.name:
        assert set(chosen.cpus) <= set(topology.big)
    if "LOW" in chosen.mode.name:
        assert set(chosen.cpus) <= set(topology.little)
    assert chosen.mode is chosen.requested or chosen.notes


@given(
    machines(), st.sampled_from(PowerMode), st.integers(0, 12), st.booleans(), st.integers(0, 99)
)
def test_a_plan_is_valid_on_any_machine(topology, mode, threads, smt, shift):
    check(topology, plan(topology, mode, threads, smt=smt, shift=shift), smt)


@given(
    machines(),
    st.sampled_from(PowerMode),
    st.sampled_from([None, "core", "cluster", "none"]),
    st.booleans(),
    st.data(),
)
def test_every_plan_gets_enough_workers_within_its_cpus(topology, mode, pin, smt, data):
    layout = Layout(topology, Settings(pin=pin, smt=smt), None, can_pin=True)
    cpus = tuple(data.draw(st.sets(st.sampled_from(topology.allowed), min_size=1)))
    chosen = layout.plan(mode, None, cpus, 3)
    places = layout.places(chosen, cpus)
    assert len(places) >= chosen.threads
    assert set(places) <= set(layout.homes())
    assert all(place.mask and place.mask <= set(cpus) for place in places.values())


def test_plans_are_valid_on_every_real_machine(dumps):
    for root, _ in dumps.values():
        topology = Topology.read(root)
        for mode in PowerMode:
            for smt in (False, True):
                check(topology, plan(topology, mode, smt=smt, shift=1), smt)


@pytest.mark.parametrize(
    ("mode", "cpus", "pin"),
    [
        ("HIGH", (7, 4, 5, 6), "core"),
        ("low", (0, 1, 2, 3), "core"),
        ("Full", (7, 4, 5, 6, 0, 1, 2, 3), "core"),
        ("no_bind", (7, 4, 5, 6, 0, 1, 2, 3), "none"),
        ("rand_high", (6, 7), "core"),
        (PowerMode.RAND_LOW, (3, 0), "core"),
    ],
)
def test_each_mode_on_a_three_tier_phone(mode, cpus, pin):
    chosen = plan(PHONE, mode, 2, shift=7)
    assert (chosen.cpus, chosen.threads, chosen.pin, chosen.notes) == (cpus, 2, pin, ())


@pytest.mark.parametrize(
    ("mode", "cpus", "effective"),
    [
        ("high", "0-1", "low"),
        ("low", "4-5", "high"),
        ("rand_high", "0-1", "rand_low"),
        ("rand_low", "4-5", "rand_high"),
    ],
)
def test_a_mode_without_its_cores_falls_back(mode, cpus, effective):
    chosen = plan(PHONE, mode, cpus=cpus)
    assert (chosen.requested, chosen.mode, len(chosen.cpus)) == (mode, effective, 2)


@pytest.mark.parametrize(("quota", "threads"), [(7.65, 7), (0.5, 1), (2, 2)])
def test_a_quota_cuts_threads_but_not_cores(quota, threads):
    chosen = plan(dataclasses.replace(PHONE, quota=quota), "full")
    assert (chosen.threads, len(chosen.cpus), chosen.pin) == (threads, 8, "cluster")
    assert "quota" in chosen.notes[0]


def test_too_many_threads_are_cut_with_a_note():
    chosen = plan(PHONE, "high", 9)
    assert (chosen.threads, len(chosen.notes)) == (4, 1)


def test_rand_low_reaches_every_little_core_of_a_2_plus_6_chip():
    chip = Topology.synthetic(big=[6, 7], little=range(6))
    assert [plan(chip, "rand_low", 1, shift=i).cpus[0] for i in range(7)] == [0, 1, 2, 3, 4, 5, 0]


def test_siblings_follow_the_first_cpu_of_every_core():
    cpus = {i: Cpu(id=i, siblings=(i & ~1, i | 1) if i < 4 else (i,)) for i in range(6)}
    hybrid = dataclasses.replace(Topology.synthetic(big=range(4), little=[4, 5]), cpus=cpus)
    assert plan(hybrid, "full").cpus == (0, 2, 4, 5)
    assert plan(hybrid, "full", smt=True).cpus == (0, 2, 4, 5, 1, 3)


@pytest.mark.parametrize("cpus", [[], [8, 9]])
def test_no_cpu_left_is_an_error(cpus):
    with pytest.raises(ValueError, match="may only use 0-7"):
        plan(PHONE, "full", cpus=cpus)


ISOLATING = dataclasses.replace(Topology.synthetic(big=range(6)), isolated=(3, 4, 5), quota=2)


@pytest.mark.parametrize(
    ("allowed", "named", "cpus", "pin"),
    [
        (range(6), None, (0, 1, 2), "cluster"),
        (range(6), (2, 3, 4), (2, 3, 4), "core"),
        (range(3, 6), None, (3, 4, 5), "core"),
    ],
)
@pytest.mark.parametrize("native_threads", [1, "auto"])
def test_isolated_cpus_are_used_if_named_or_alone_and_then_with_pins(
    allowed, named, cpus, pin, native_threads
):
    topology = dataclasses.replace(ISOLATING, allowed=tuple(allowed))
    layout = Layout(
        topology, Settings(cpus=named, native_threads=native_threads), None, can_pin=True
    )
    for chosen in (plan(topology, "full", cpus=named), layout.plan(None, None, None, 0)):
        assert (chosen.cpus, chosen.pin) == (cpus, pin)
        assert sum("isolated" in note for note in chosen.notes) == (pin == "cluster")
    assert layout.unpinned == set(cpus)


def test_floating_on_isolated_cpus_gets_a_note():
    layout = Layout(ISOLATING, Settings(cpus=(3, 4), pin="cluster"), None, can_pin=True)
    assert "does not spread" in layout.plan(None, None, None, 0).notes[0]


@pytest.mark.parametrize(
    ("mode", "threads", "words"),
    [
        ("high", 3, "user-initiated"),
        ("rand_high", 3, "user-initiated"),
        ("low", 2, "utility"),
        ("rand_low", 2, "utility"),
        ("full", 5, "default"),
        ("no_bind", 5, "default"),
    ],
)
def test_without_pins_a_mode_is_a_class_and_a_number_of_workers(mode, threads, words):
    made_up = Topology.synthetic(big=range(2, 5), little=range(2))
    mac = dataclasses.replace(made_up, placement="qos")
    assert plan(mac, mode).pin == "none"
    for topology, can_pin in ((mac, True), (made_up, False)):
        layout = Layout(topology, Settings(pin="core"), None, can_pin=can_pin, has_quality=True)
        chosen = layout.plan(PowerMode(mode), None, None, 0)
        (note,) = chosen.notes
        assert (chosen.pin, chosen.threads, layout.topology) == ("none", threads, topology)
        assert f"{words} QoS class" in note
        assert "only labels" in note
        assert [place.pinned for place in layout.places(chosen, None).values()] == [False] * threads


def test_the_class_is_that_of_the_requested_mode():
    chosen = plan(dataclasses.replace(Topology.synthetic(big=[0]), placement="qos"), "low")
    assert (chosen.mode, "utility" in chosen.notes[-1]) == ("high", True)


def test_a_system_with_neither_pins_nor_classes_promises_no_class():
    layout = Layout(PHONE, Settings(), None, can_pin=False, has_quality=False)
    chosen = layout.plan(PowerMode.HIGH, None, None, 0)
    (note,) = chosen.notes
    assert (chosen.pin, "only labels" in note, "QoS" in note) == ("none", True, False)
