"""Split /proc/cpuinfo into what it says of each CPU and of the whole machine."""

import re
from collections.abc import Collection
from typing import NamedTuple

from .files import to_number

_MACHINE_KEYS = ("hardware", "revision", "serial")


class CpuInfo(NamedTuple):
    """Lower-cased keys and their values.

    Old ARM kernels list every ``processor`` and then describe, once, whichever CPU happened to
    read the file. That block goes to ``shared``: it is not about the last CPU.
    """

    per_cpu: dict[int, dict[str, str]]
    shared: dict[str, str]

    def get(self, cpu: int, key: str) -> str | None:
        return self.per_cpu.get(cpu, {}).get(key) or self.shared.get(key)

    def first(self, key: str) -> str | None:
        blocks = (self.shared, *self.per_cpu.values())
        return next((block[key] for block in blocks if block.get(key)), None)


def parse_cpuinfo(text: str) -> CpuInfo:
    info = CpuInfo({}, {})
    block = info.shared
    for line in text.splitlines():
        raw_key, colon, value = line.partition(":")
        if not colon:
            continue
        raw_key, value = raw_key.strip(), value.strip()
        key = raw_key.lower()
        if key.startswith("processor ") and (s390 := re.fullmatch("processor ([0-9]{1,4})", key)):
            info.per_cpu.setdefault(int(s390[1]), {})
        elif key == "processor" and (cpu := to_number(value, 0)) is not None and cpu < 10_000:
            block = info.per_cpu.setdefault(cpu, {})
        elif key in _MACHINE_KEYS:
            info.shared[key] = value
        else:
            block[key] = value
    _share_trailing_block(info)
    return info


def with_real_numbers(info: CpuInfo, own: Collection[int]) -> CpuInfo:
    """Undo lxcfs, which shows only a container's ``own`` CPUs, and numbers them from 0."""
    shown = list(info.per_cpu)
    if shown != list(range(len(shown))) or len(own) < len(shown) or set(own) <= set(shown):
        return info
    return CpuInfo(dict(zip(sorted(own), info.per_cpu.values(), strict=False)), info.shared)


def _share_trailing_block(info: CpuInfo) -> None:
    blocks = list(info.per_cpu.values())
    if len(blocks) < 2:
        return
    *earlier, last = blocks
    for key in [key for key in last if not any(key in block for block in earlier)]:
        info.shared[key] = last.pop(key)
