"""Windows' processor groups. A thread's mask lies within one. Pure.

CPU ids count on from group to group, and groups need not be full.
"""

import itertools
from collections.abc import Collection, Iterable


class Groups:
    def __init__(self, sizes: Iterable[int]) -> None:
        self._sizes = tuple(sizes)
        self._firsts = (0, *itertools.accumulate(self._sizes))
        self._group_of = [group for group, size in enumerate(self._sizes) for _ in range(size)]

    def cpus(self, group: int, bits: int) -> set[int]:
        size = self._sizes[group] if group < len(self._sizes) else 0
        return {self._firsts[group] + bit for bit in range(size) if bits >> bit & 1}

    def mask(self, cpus: Collection[int], near: int | None, present: int) -> tuple[int, int] | None:
        """One group and its bits of ``cpus``, or None if the machine has none of them.

        It is the group of CPU ``near``, else the ``present`` one, else the one with the most.
        """
        bits: dict[int, int] = {}
        for cpu in cpus:
            if cpu < len(self._group_of):
                group = self._group_of[cpu]
                bits[group] = bits.get(group, 0) | 1 << cpu - self._firsts[group]
        wanted = self._group_of[near] if near is not None and near < len(self._group_of) else None
        best = max(bits, key=lambda g: (g == wanted, g == present, bits[g].bit_count()), default=-1)
        return (best, bits[best]) if bits else None

    def of_process(self, group: int, bits: int, system_bits: int) -> set[int]:
        """What GetProcessAffinityMask's two masks mean, for a process that began in ``group``.

        Both are 0 once it has threads in several groups. One that has the whole of its group was
        not held there, and may place threads anywhere.
        """
        return set(range(len(self._group_of))) if bits == system_bits else self.cpus(group, bits)
