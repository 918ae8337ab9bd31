"""Instruction-set features: the kernel's own names, and portable ones beside them."""

import functools
import struct

from .cpuinfo import CpuInfo
from .files import Tree

_PORTABLE = {
    "neon": {"asimd"},
    "fma": {"asimd", "vfpv4"},
    "fp16": {"asimdhp", "avx512_fp16"},
    "dotprod": {"asimddp", "avx512_vnni", "avx_vnni"},
}

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# Names by bit, from the kernel's uapi/asm/hwcap.h.
_ARM64_BITS = {
    _AT_HWCAP: "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm "
    "jscvt fcma lrcpc dcpop sha3 sm3 sm4 asimddp sha512 sve asimdfhm dit uscat ilrcpc flagm ssbs "
    "sb paca pacg",
    _AT_HWCAP2: "dcpodp sve2 sveaes svepmull svebitperm svesha3 svesm4 flagm2 frint svei8mm "
    "svef32mm svef64mm svebf16 i8mm bf16 dgh rng bti mte ecv afp rpres mte3 sme",
}
_ARM32_BITS = {
    _AT_HWCAP: "swp half thumb 26bit fastmult fpa vfp edsp java iwmmxt crunch thumbee neon vfpv3 "
    "vfpv3d16 tls vfpv4 idiva idivt vfpd32 lpae evtstrm fphp asimdhp asimddp asimdfhm asimdbf16 "
    "i8mm",
    _AT_HWCAP2: "aes pmull sha1 sha2 crc32 sb ssbs",
}
_BITS = {"<QQ": _ARM64_BITS, "<II": _ARM32_BITS}


@functools.lru_cache(maxsize=16)
def with_portable_names(listed: str) -> frozenset[str]:
    names = set(listed.replace(",", " ").split())
    return frozenset(names.union(name for name, signs in _PORTABLE.items() if signs & names))


def listed_features(info: CpuInfo, cpu: int) -> str | None:
    for key in ("features", "flags", "cpucaps"):
        if listed := info.get(cpu, key):
            return listed
    isa = info.get(cpu, "isa")
    return isa.replace("_", " ") if isa else None


def parse_auxv(vector: bytes) -> tuple[str, dict[int, int]] | None:
    """The struct layout of an auxiliary vector, and its entries on the CPU's capabilities."""
    for layout in _BITS:
        if vector and not len(vector) % struct.calcsize(layout):
            entries = dict(struct.iter_unpack(layout, vector))
            # Every type is a small number, so a 32-bit vector read as 64-bit shows huge ones.
            if max(entries) < 256:
                return layout, {kind: entries.get(kind, 0) for kind in (_AT_HWCAP, _AT_HWCAP2)}
    return None


def hwcap_features(tree: Tree) -> str | None:
    """An ARM's features from the auxiliary vector, whose word size tells 32 from 64 bits."""
    parsed = parse_auxv(tree.data("proc/self/auxv") or b"")
    if parsed is None:
        return None
    layout, entries = parsed
    return " ".join(
        name
        for kind, names in _BITS[layout].items()
        for bit, name in enumerate(names.split())
        if entries[kind] >> bit & 1
    )
