"""The sysctl keys that describe a Mac's CPUs, and their form as text."""

import re

Values = dict[str, str]

MAX_LEVELS = 8
BRAND = "machdep.cpu.brand_string"
X86_LISTS = ("machdep.cpu.features", "machdep.cpu.leaf7_features")
IS_X86 = "hw.optional.x86_64"

# The features that each key under hw.optional stands for. Older keys follow their successors.
ARM_FEATURES = {
    "arm.AdvSIMD": "neon fma",
    "neon": "neon fma",
    "arm.FEAT_FP16": "fp16",
    "neon_fp16": "fp16",
    "arm.FEAT_DotProd": "dotprod",
    "arm.FEAT_I8MM": "i8mm",
    "arm.FEAT_BF16": "bf16",
    "arm.FEAT_SME": "sme",
    "arm.FEAT_SME2": "sme2",
    "arm.FEAT_AES": "aes",
    "arm.FEAT_SHA256": "sha2",
}
X86_FEATURES = {
    **{name: name for name in ("sse4_1", "sse4_2", "aes", "f16c", "fma", "avx512f")},
    "avx1_0": "avx",
    "avx2_0": "avx2",
}

_COUNTS = ("physicalcpu", "physicalcpu_max", "logicalcpu", "logicalcpu_max")
_CACHES = ("l1dcachesize", "l2cachesize", "l3cachesize")
# No other key is asked for or saved, so that a snapshot holds no host name or UUID.
KEYS = (
    *(f"hw.{name}" for name in ("ncpu", "memsize", "packages", "cacheconfig", "nperflevels")),
    *(f"hw.{name}" for name in (*_COUNTS, *_CACHES)),
    *(
        f"hw.perflevel{level}.{name}"
        for level in range(MAX_LEVELS)
        for name in ("name", *_COUNTS, *_CACHES, "cpusperl2")
    ),
    *(f"hw.optional.{name}" for name in (*ARM_FEATURES, *X86_FEATURES)),
    *(IS_X86, BRAND, *X86_LISTS, "machdep.cpu.core_count", "machdep.cpu.thread_count"),
)

_LINE = re.compile(r"\s*([\w.]+)\s*[:=](.*)")


def holds_text(key: str) -> bool:
    return key in (BRAND, *X86_LISTS) or key.endswith(".name")


def parse_sysctl(content: bytes) -> Values:
    """Pick our keys from lines of ``key: value`` or ``key = value``."""
    # Those lines are ASCII, so without NULs and high bytes any UTF, with any BOM, reads the same.
    lines = content.replace(b"\0", b"").decode("ascii", "ignore").splitlines()
    wanted = set(KEYS)
    matches = filter(None, map(_LINE.match, lines))
    return {match[1]: match[2].strip().strip('"') for match in matches if match[1] in wanted}


def dump_sysctl(values: Values) -> bytes:
    return "".join(f"{key}: {value}\n" for key, value in values.items()).encode()
