"""Sets of CPU numbers, as the kernel prints them and as people type them."""

from collections.abc import Iterable

from ._checks import at_most, brief, whole_number

# Eight times what Linux can be built for; it keeps a garbled range from eating memory.
MAX_CPU = 65535
_MAX_ENTRIES = 4 * (MAX_CPU + 1)  # Ids may repeat, but not for ever.


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """Turn ``"0-3, 8"`` or ``"0 1 2"`` into sorted ids."""
    spans = []
    for part in "-".join(map(str.strip, text.split("-"))).replace(",", " ").split():
        ends = part.split("-", 1)
        if not all(end.isascii() and end.isdecimal() and len(end) <= 20 for end in ends):
            raise ValueError(
                f"{text!r:.80} is not a CPU list: cannot read {part!r:.40}. Write it like '0-3,8'."
            )
        first, last = int(ends[0]), int(ends[-1])
        if first > last:
            raise ValueError(f"the CPU range {part!r} runs backwards. Write '{last}-{first}'.")
        if last > MAX_CPU:
            raise ValueError(f"{part!r} names CPU {last}, which no machine has. Stay below 65536.")
        spans.append((first, last))
    ids: list[int] = []
    for first, last in sorted(spans):
        ids.extend(range(max(first, ids[-1] + 1) if ids else first, last + 1))
    return tuple(ids)


def parse_cpu_mask(text: str) -> tuple[int, ...]:
    """Turn a hexadecimal mask such as ``"00000000,000000f0"`` into sorted ids."""
    mask = int(text.replace(",", ""), 16)
    if mask < 0 or mask.bit_length() > MAX_CPU:
        raise ValueError(f"{text!r:.80} is not a CPU mask.")
    ids = []
    while mask:
        lowest = mask & -mask
        ids.append(lowest.bit_length() - 1)
        mask ^= lowest
    return tuple(ids)


def cpu_ids(name: str, value: Iterable[int] | str) -> tuple[int, ...]:
    """Normalise the argument ``name``: a CPU list as text, or any iterable of ids."""
    if isinstance(value, bytes | bytearray):  # as from a file. Its elements are no ids.
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return parse_cpu_list(value)
    if not isinstance(value, Iterable):
        raise TypeError(
            f"{name}={brief(value)} is not a collection of CPU ids. "
            "Pass one like [0, 1] or '0-3,8'."
        )
    ids = set()
    for item in at_most(_MAX_ENTRIES, name, value):
        cpu = whole_number(f"a CPU id in {name}", item, 0)
        if cpu > MAX_CPU:
            raise ValueError(
                f"{name} names CPU {brief(cpu)}, which no machine has. Stay below 65536."
            )
        ids.add(cpu)
    return tuple(sorted(ids))


def format_cpu_list(ids: Iterable[int]) -> str:
    """Write ids as ranges, keeping their order: ``7,4-6``."""
    spans: list[list[int]] = []
    for cpu in ids:
        if spans and cpu == spans[-1][1] + 1:
            spans[-1][1] = cpu
        else:
            spans.append([cpu, cpu])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in spans)
