"""Processor groups, which only a Windows machine with over 64 CPUs has."""

from hypothesis import given
from hypothesis import strategies as st

from aiocpu._system.groups import Groups

UNEVEN = Groups([64, 40, 64, 40])


def test_ids_count_on_through_groups_that_are_not_full():
    assert UNEVEN.cpus(2, 0b101) == {104, 106}
    assert UNEVEN.cpus(1, 2**64 - 1) == set(range(64, 104))
    assert UNEVEN.mask({207}, None, 0) == (3, 1 << 39)


def test_a_wide_mask_keeps_to_the_workers_own_group_or_else_stays_where_it_is():
    everything = range(208)
    assert [UNEVEN.mask(everything, near, 0)[0] for near in (0, 64, 104, 207)] == [0, 1, 2, 3]
    assert UNEVEN.mask(everything, None, 3) == (3, 2**40 - 1)
    assert UNEVEN.mask({0, 104, 105}, 70, 3) == (2, 0b11)


def test_cpus_that_the_machine_lacks_are_left_out():
    assert UNEVEN.mask({208, 60_000}, 60_000, 0) is None
    assert UNEVEN.mask({1, 60_000}, 60_000, 0) == (0, 0b10)


def test_only_a_process_that_was_given_part_of_its_group_is_held_there():
    assert UNEVEN.of_process(1, 0b11, 2**40 - 1) == {64, 65}
    assert UNEVEN.of_process(1, 2**40 - 1, 2**40 - 1) == set(range(208))
    assert UNEVEN.of_process(1, 0, 0) == set(range(208))


@given(st.sets(st.integers(0, 207), min_size=1), st.integers(0, 3), st.data())
def test_a_mask_has_the_workers_cpu_and_none_that_was_not_asked_for(cpus, present, data):
    near = data.draw(st.sampled_from(sorted(cpus)))
    assert {near} <= UNEVEN.cpus(*UNEVEN.mask(cpus, near, present)) <= cpus
