"""Write made-up Windows PCs and Macs as their snapshots hold them."""

import struct

CORE, NODE, CACHE, PACKAGE, GROUP, MODULE = 0, 1, 2, 3, 4, 7
UNIFIED, CODE, DATA = 0, 1, 2


def record(relation, body):
    return struct.pack("<II", relation, 8 + len(body)) + body


def masks(bits, word="Q"):
    """``bits`` is a mask in group 0, or one for each group. Its padding is rubbish."""
    by_group = bits if isinstance(bits, dict) else {0: bits}
    packed = (struct.pack(f"<{word}H6s", b, group, b"\xaa" * 6) for group, b in by_group.items())
    return struct.pack("<H", len(by_group)) + b"".join(packed)


def core(bits, efficiency_class=0, word="Q"):
    return record(CORE, struct.pack("<xB20x", efficiency_class) + masks(bits, word))


def package(bits, word="Q"):
    return record(PACKAGE, bytes(22) + masks(bits, word))


def module(bits):
    return record(MODULE, bytes(22) + masks(bits))


def node(number, bits):
    return record(NODE, struct.pack("<I18x", number) + masks(bits))


def cache(level, kib, bits, kind=UNIFIED):
    return record(CACHE, struct.pack("<B3xII18x", level, kib << 10, kind) + masks(bits))


def groups(*sizes, word="Q"):
    entries = (struct.pack(f"<BB38x{word}", size, size, (1 << size) - 1) for size in sizes)
    return record(GROUP, struct.pack("<HH20x", len(sizes), len(sizes)) + b"".join(entries))


def hybrid(l3=0x3F):
    """Two P-cores with two threads each, then two modules of two E-cores."""
    return b"".join(
        [
            package(0xFF),
            *(core(bits, 1) + cache(2, 2048, bits) for bits in (0x3, 0xC)),
            cache(1, 48, 0x3, DATA),
            cache(1, 64, 0x3, CODE),
            *(core(1 << cpu) for cpu in range(4, 8)),
            *(module(bits) + cache(2, 4096, bits) for bits in (0x30, 0xC0)),
            cache(3, 12288, l3),
            record(99, b"a relation of the future"),
            node(3, 0xFF),
            groups(8),
        ]
    )


def mac(*levels):
    """Each level is a name, or None, and a count of cores."""
    lines = [f"hw.nperflevels: {len(levels)}", "hw.memsize: 17179869184", "hw.optional.neon: 1"]
    for number, (name, cores) in enumerate(levels):
        facts = {"name": name, "physicalcpu": cores, "logicalcpu": cores, "cpusperl2": 4}
        facts["l2cachesize"] = 16 << 20 >> number
        lines += [f"hw.perflevel{number}.{k}: {v}" for k, v in facts.items() if v is not None]
    return "\n".join([*lines, "machdep.cpu.brand_string: Apple M0"])


FOUR_AND_TWO = mac(("Performance", 4), ("Efficiency", 2))
