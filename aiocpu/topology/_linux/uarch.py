"""Name a core's microarchitecture, and say how strong that design is."""

import enum
from typing import NamedTuple

from .cpuinfo import CpuInfo
from .files import Tree, to_number
from .sysfs import CPU_DIR


class Grade(enum.IntEnum):
    """Designs of one grade are told apart by measured speed only."""

    TINY = 0  # in-order, built for area
    IN_ORDER = 1
    EFFICIENT = 2  # out-of-order, but the efficiency core of its chip
    BIG = 3
    PRIME = 4


class Design(NamedTuple):
    key: str  # equal for CPUs of the same design, even one that has no name here
    name: str | None
    grade: Grade | None


_GRADES = {
    Grade.TINY: "cortex-a5 cortex-a7 cortex-a32 cortex-a34 cortex-a35 cortex-a320 arm1176",
    Grade.IN_ORDER: "cortex-a8 cortex-a53 cortex-a55 cortex-a510 cortex-a520 c1-nano",
    Grade.EFFICIENT: "icestorm blizzard cortex-a65 neoverse-e1",
    Grade.PRIME: "cortex-x1 cortex-x1c cortex-x2 cortex-x3 cortex-x4 cortex-x925 c1-ultra "
    "c1-premium exynos-m3 exynos-m4 exynos-m5 denver denver2",
}
_GRADE_OF = {name: grade for grade, names in _GRADES.items() for name in names.split()}

# Part numbers of the MIDR register, by implementer. Kryo cores built on a Cortex take its name.
_ARM_PARTS = {
    0x41: """
        b76=arm1176 c05=cortex-a5 c07=cortex-a7 c08=cortex-a8 c09=cortex-a9 c0d=cortex-a12
        c0e=cortex-a17 c0f=cortex-a15 d01=cortex-a32 d02=cortex-a34 d03=cortex-a53 d04=cortex-a35
        d05=cortex-a55 d06=cortex-a65 d07=cortex-a57 d08=cortex-a72 d09=cortex-a73 d0a=cortex-a75
        d0b=cortex-a76 d0c=neoverse-n1 d0d=cortex-a77 d0e=cortex-a76 d40=neoverse-v1
        d41=cortex-a78 d42=cortex-a78 d43=cortex-a65 d44=cortex-x1 d46=cortex-a510
        d47=cortex-a710 d48=cortex-x2 d49=neoverse-n2 d4a=neoverse-e1 d4b=cortex-a78c
        d4c=cortex-x1c d4d=cortex-a715 d4e=cortex-x3 d4f=neoverse-v2 d80=cortex-a520
        d81=cortex-a720 d82=cortex-x4 d83=neoverse-v3 d84=neoverse-v3 d85=cortex-x925
        d87=cortex-a725 d88=cortex-a520 d89=cortex-a720 d8a=c1-nano d8b=c1-pro d8c=c1-ultra
        d8e=neoverse-n3 d8f=cortex-a320 d90=c1-premium""",
    0x42: "00f=brahma-b15 100=brahma-b53 516=thunderx2",
    0x43: "0a0=thunderx 0a1=thunderx 0a2=thunderx 0a3=thunderx 0af=thunderx2",
    0x46: "001=a64fx",
    0x48: "d01=taishan-v110 d02=taishan-v120 d40=cortex-a76 d41=cortex-a77",
    0x4E: "000=denver 003=denver2 004=carmel",
    0x50: "000=xgene",
    0x51: """
        001=oryon 002=oryon 00f=scorpion 02d=scorpion 04d=krait 06f=krait 201=kryo 205=kryo
        211=kryo 800=cortex-a73 801=cortex-a53 802=cortex-a75 803=cortex-a55 804=cortex-a76
        805=cortex-a55 c00=falkor c01=saphira""",
    0x53: "001=exynos-m1 002=exynos-m3 003=exynos-m4 004=exynos-m5",
    0x61: """
        020=icestorm 021=firestorm 022=icestorm 023=firestorm 024=icestorm 025=firestorm
        028=icestorm 029=firestorm 030=blizzard 031=avalanche 032=blizzard 033=avalanche
        034=blizzard 035=avalanche 038=blizzard 039=avalanche""",
    0xC0: "ac3=ampere1 ac4=ampere1a",
}
_ARM_NAMES = {
    (implementer, int(entry[:3], 16)): entry[4:]
    for implementer, entries in _ARM_PARTS.items()
    for entry in entries.split()
}

# Models of Intel's family 6. Hybrid chips have one model number for two designs: see _HYBRIDS.
_INTEL_MODELS = {
    "bonnell": (28, 38),
    "saltwell": (39, 53, 54),
    "silvermont": (55, 74, 77, 90, 93),
    "airmont": (76, 117),
    "goldmont": (92, 95),
    "goldmont-plus": (122,),
    "tremont": (134, 150, 156),
    "gracemont": (190,),
    "nehalem": (26, 30, 31, 46),
    "westmere": (37, 44, 47),
    "sandy-bridge": (42, 45),
    "ivy-bridge": (58, 62),
    "haswell": (60, 63, 69, 70),
    "broadwell": (61, 71, 79, 86),
    "skylake": (78, 85, 94, 142, 158, 165, 166),
    "sunny-cove": (106, 108, 125, 126),
    "willow-cove": (140, 141),
    "golden-cove": (143,),
    "raptor-cove": (207,),
}
_INTEL_NAMES = {model: name for name, models in _INTEL_MODELS.items() for model in models}
_HYBRIDS = {
    **dict.fromkeys((151, 154), ("golden-cove", "gracemont")),
    **dict.fromkeys((183, 186, 191), ("raptor-cove", "gracemont")),
    **dict.fromkeys((170, 172), ("redwood-cove", "crestmont")),
    **dict.fromkeys((189, 198), ("lion-cove", "skymont")),
}


def named_design(name: str) -> Design:
    return Design(name, name, _GRADE_OF.get(name, Grade.BIG))


def _arm_design(implementer: int, part: int, variant: int | None) -> Design:
    name = _ARM_NAMES.get((implementer, part))
    if name == "exynos-m1" and variant == 4:
        name = "exynos-m2"
    return named_design(name) if name else Design(f"{implementer:#x}/{part:#x}", None, None)


def block_design(block: dict[str, str]) -> Design | None:
    """The ARM design that one block of /proc/cpuinfo describes."""
    implementer = to_number(block.get("cpu implementer"))
    part = to_number(block.get("cpu part"), 0)
    if implementer is None or part is None:
        return None
    return _arm_design(implementer, part, to_number(block.get("cpu variant"), 0))


def read_arm_designs(tree: Tree, info: CpuInfo, present: tuple[int, ...]) -> dict[int, Design]:
    designs = {}
    for cpu in present:
        if midr := tree.number(f"{CPU_DIR}/cpu{cpu}/regs/identification/midr_el1"):
            designs[cpu] = _arm_design(midr >> 24 & 0xFF, midr >> 4 & 0xFFF, midr >> 20 & 0xF)
        elif design := block_design(info.per_cpu.get(cpu, {})):
            designs[cpu] = design
    return designs


def read_intel_designs(tree: Tree) -> dict[int, Design]:
    """The kinds of a hybrid Intel chip, each of which has its own performance counters."""
    grades = {"cpu_core": Grade.BIG, "cpu_atom": Grade.EFFICIENT, "cpu_lowpower": Grade.TINY}
    return {
        cpu: Design(device, None, grade)
        for device, grade in grades.items()
        for cpu in tree.cpu_list(f"sys/devices/{device}/cpus") or ()
    }


def other_name(info: CpuInfo, cpu: int, is_little: bool) -> str | None:
    """The microarchitecture of a CPU that is not an ARM."""
    vendor = info.get(cpu, "vendor_id")
    family = to_number(info.get(cpu, "cpu family"))
    model = to_number(info.get(cpu, "model"), 0)
    if vendor == "GenuineIntel" and family == 6 and model is not None:
        return _HYBRIDS[model][is_little] if model in _HYBRIDS else _INTEL_NAMES.get(model)
    if vendor == "AuthenticAMD" and model is not None:
        if family == 0x17:
            return "zen" if model < 0x30 else "zen2"
        if family == 0x19:
            return "zen4" if 0x10 <= model < 0x20 or model >= 0x60 else "zen3"
        if family == 0x1A and (model < 0x50 or 0x60 <= model < 0x80):
            return "zen5"
    return info.get(cpu, "uarch")  # RISC-V names it outright.
