"""Name the chip, and look it up in the table of known ones."""

import re
from typing import Any, NamedTuple

from ..._cpulist import parse_cpu_list
from .cpuinfo import CpuInfo
from .files import Tree
from .soc_table import ROWS

# Most specific first: a platform usually names a whole family.
PROPERTIES = (
    *("ro.soc.model", "ro.chipname", "ro.hardware.chipname", "ro.product.board"),
    *("ro.mediatek.platform", "ro.board.platform", "ro.arch"),
)

_CHIP = r"""(?x)(?<![a-z0-9])(?:samsung)?(
        (?:msm|apq|sdm|sda|sm|qcs|qcm)\ ?[0-9]{3,4}[a-z]*(?:-a[a-z]\b)?
      | mt[0-9]{4}[a-z]*(?:/[a-z]+)?
      | (?:exynos|universal|kirin)\ ?[0-9]{3,4}
      | sc[0-9]{4}[a-z]*(?:-[a-z]{2}\b)?
      | (?:hi|lc|rk|bcm|omap|pxa|atm)[0-9]{3,5}[a-z]?
    )(?![0-9])"""
# Most machines have no such chip, and need not compile that. Every match begins with one of these.
_PREFIXES = (
    *("msm", "apq", "sdm", "sda", "sm", "qcs", "qcm", "mt", "exynos", "universal", "kirin"),
    *("sc", "hi", "lc", "rk", "bcm", "omap", "pxa", "atm"),
)
# Spreadtrum's and Marvell's kernels put the family in ``Hardware``, and the chip in a property.
_FAMILY_IN_HARDWARE = ("sc", "pxa")


class KnownSoc(NamedTuple):
    name: str
    big: tuple[int, ...]
    little: tuple[int, ...]
    row: dict[str, Any]

    def fact(self, key: str, cpu: int) -> Any:
        value = self.row.get(key)
        return (value[cpu in self.little] if isinstance(value, list) else value) or None


def chip_descriptions(tree: Tree, info: CpuInfo) -> list[str]:
    """The texts that may name the chip, lower-cased, most trusted first."""
    properties = dict(
        line.strip().split("=", 1)
        for path in ("system/build.prop", "vendor/build.prop")
        for line in tree.text(path).splitlines()
        if "=" in line
    )
    texts = [info.first("hardware"), *map(properties.get, PROPERTIES), info.first("model name")]
    return [text.lower() for text in texts if text]


def name_soc(descriptions: list[str]) -> str | None:
    names = [
        match[1].replace(" ", "").replace("universal", "exynos")
        for text in descriptions
        if any(prefix in text for prefix in _PREFIXES) and (match := re.search(_CHIP, text))
    ]
    if not names:
        return None
    first = names[0]
    for prefix in _FAMILY_IN_HARDWARE:
        if re.fullmatch(prefix + "[0-9]+", first):
            return next((n for n in names if n != first and n.startswith(prefix)), first)
    return first


def look_up(descriptions: list[str], present: tuple[int, ...]) -> KnownSoc | None:
    """The row that the most trusted description names, if its CPUs are this machine's."""
    for text in descriptions:
        squeezed = "".join(text.split()).replace("-", "").replace("+", "plus")
        found = [(name, row) for row in ROWS for name in row["names"] if name in squeezed]
        # Longest first, so that mt6755t is not taken for mt6755.
        for name, row in sorted(found, key=lambda pair: -len(pair[0])):
            if re.search(f"{name}(?![0-9])", squeezed):
                big, little = parse_cpu_list(row["big"]), parse_cpu_list(row.get("little", ""))
                soc = KnownSoc(name, big, little, row)
                return soc if tuple(sorted(soc.big + soc.little)) == present else None
    return None
