import pytest

from aiocpu._cpulist import parse_cpu_list

from .machines import ARM, CPU, cache, column, mhz, parts, present, read

A35, A53, A55, A73, A76, A78, X1, X4, A720 = (
    0xD04,
    0xD03,
    0xD05,
    0xD09,
    0xD0B,
    0xD41,
    0xD44,
    0xD82,
    0xD81,
)
ATOMS = {"sys/devices/cpu_core/cpus": "0-3", "sys/devices/cpu_atom/cpus": "4-7"}
ON_ARM = {"proc/cpuinfo": ARM}
UNKNOWN = [None] * 4
L3_OF_SIX = cache(3, 3, "Unified", ["0-5"] * 6)

# The files of an 8-CPU machine, its tiers (fastest first) and its little cores.
CASES = {
    "intel lists beat equal speeds": (ATOMS | mhz([3000] * 8), "0-3|4-7", "4-7"),
    "intel with low-power atoms": (
        ATOMS | mhz([4800, 4800, 5000, 5000, 3800, 3800, 2500, 2500]),
        "0-3|4-5|6-7",
        "4-7",
    ),
    "low-power atoms lack the l3": (ATOMS | L3_OF_SIX, "0-3|4-5|6-7", "4-7"),
    "low-power atoms at one base clock": (
        mhz([1200] * 4 + [700] * 4, "base_frequency") | L3_OF_SIX,
        "0-3|4-5|6-7",
        "4-7",
    ),
    "no atom has the l3": (ATOMS | cache(3, 3, "Unified", ["0-3"] * 4), "0-3|4-7", "4-7"),
    "offline atoms show no l3": (ATOMS | L3_OF_SIX | {f"{CPU}/online": "0-5"}, "0-3|4-7", "4-7"),
    "oryon": (parts([0x001] * 8, 0x51) | mhz([3530] * 6 + [4320] * 2), "6-7|0-5", ""),
    "a later oryon": (
        parts([0x002] * 8, 0x51) | column("cpu_capacity", [600] * 6 + [1024] * 2),
        "6-7|0-5",
        "",
    ),
    "one big design at two clocks": (
        parts([A78] * 8) | mhz([2400] * 4 + [2800] * 4),
        "4-7|0-3",
        "",
    ),
    "one big design, far slower": (
        parts([A76] * 8) | column("cpu_capacity", [380] * 4 + [1024] * 4),
        "4-7|0-3",
        "0-3",
    ),
    "kryo": (
        parts([0x211] * 4 + [0x205] * 4, 0x51) | mhz([2190] * 4 + [2340] * 4),
        "4-7|0-3",
        "0-3",
    ),
    "intel without lists": (mhz([4800] * 4 + [3800, 3800, 2500, 2500]), "0-3|4-5|6-7", "4-7"),
    "favoured intel cores": (mhz([4600] * 4 + [4700, 4700, 4800, 4800]), "0-7", ""),
    "threadripper steps": (mhz([5350, 5510, 5670, 5840, 6000, 6160, 6320, 6480]), "0-7", ""),
    "flat cppc and capacity prove nothing": (
        column("acpi_cppc/highest_perf", [255] * 8)
        | column("cpu_capacity", [1024] * 8)
        | mhz([5100, 3300] * 4),
        "0,2,4,6|1,3,5,7",
        "1,3,5,7",
    ),
    "cppc": (column("acpi_cppc/highest_perf", [196, 202, 208, 208] + [125] * 4), "0-3|4-7", "4-7"),
    "base frequency": (mhz([1400] * 4 + [1900] * 4, "base_frequency"), "4-7|0-3", "0-3"),
    "capacity": (
        ON_ARM | column("cpu_capacity", [380] * 4 + [820] * 3 + [1024]),
        "7|4-6|0-3",
        "0-3",
    ),
    "in-order is last at any speed": (
        parts([A73] * 4 + [A53] * 4) | mhz([1800] * 4 + [2000] * 4),
        "0-3|4-7",
        "4-7",
    ),
    "equal speeds, different cores": (
        parts([A55, A76] * 4) | mhz([2000] * 8),
        "1,3,5,7|0,2,4,6",
        "0,2,4,6",
    ),
    "three designs": (parts([A55] * 4 + [A78] * 3 + [X1]), "7|4-6|0-3", "0-3"),
    "two in-order tiers": (parts([A35] * 3 + [A53] * 3 + [A73] * 2), "6-7|3-5|0-2", "0-5"),
    "no in-order tier": (
        parts([A720] * 4 + [X4] * 4) | mhz([2000] * 4 + [2850] * 3 + [3250]),
        "7|4-6|0-3",
        "0-3",
    ),
    "apple": (parts([0x22] * 4 + [0x23] * 4, implementer=0x61), "4-7|0-3", "0-3"),
    "designs with no name yet": (
        parts([0xF01] * 6 + [0xF02] * 2) | mhz([3500] * 6 + [4300] * 2),
        "6-7|0-5",
        "0-5",
    ),
    "midr registers": (
        column(
            "regs/identification/midr_el1", ["0x00000000412fd050"] * 6 + ["0x00000000414fd0b1"] * 2
        ),
        "6-7|0-5",
        "0-5",
    ),
    "missing is not slow": (mhz([2000] * 4 + UNKNOWN), "0-7", ""),
    "related_cpus spreads": (
        mhz([2400, None, None, None, None, None, None, 1400])
        | column("cpufreq/related_cpus", ["0 1", *[None] * 6, "2 3 4 5 6 7"]),
        "0-1|2-7",
        "2-7",
    ),
    "an offline cluster's policy": (
        parts([A53] * 4)
        | mhz([1400] * 4)
        | {
            f"{CPU}/cpufreq/policy4/cpuinfo_max_freq": 2000000,
            f"{CPU}/cpufreq/policy4/related_cpus": "4 5 6 7",
        },
        "4-7|0-3",
        "0-3",
    ),
    "time_in_state": (
        column(
            "cpufreq/stats/time_in_state", ["300000 9\n1000000 0"] * 4 + ["2000000 0\n300000 9"] * 4
        ),
        "4-7|0-3",
        "0-3",
    ),
    "policy does not overrule hardware": (
        mhz([3000] * 8) | mhz([1000] * 4 + [3000] * 4, "scaling_max_freq"),
        "0-7",
        "",
    ),
    "a throttled policy is not slow": (
        mhz([3000] * 4) | mhz([1000] * 8, "scaling_max_freq"),
        "0-7",
        "",
    ),
    "policy when nothing else": (
        mhz([1000] * 4 + [3000] * 4, "scaling_max_freq"),
        "4-7|0-3",
        "0-3",
    ),
    "table": ({"proc/cpuinfo": "Hardware : Qualcomm Technologies, Inc SDM710"}, "6-7|0-5", "0-5"),
    "table by property": ({"system/build.prop": "ro.board.platform=kona"}, "4-7|0-3", "0-3"),
    "longest name first": ({"proc/cpuinfo": "Hardware : mt6755t"}, "0-7", ""),
    "table of another size": ({"proc/cpuinfo": "Hardware : MT6797"}, "0-7", ""),
    "files beat the table": (
        {"proc/cpuinfo": "Hardware : MSM8939"} | mhz([1000] * 4 + [1500] * 4),
        "4-7|0-3",
        "0-3",
    ),
    "files prove it uniform": ({"proc/cpuinfo": "Hardware : MSM8939"} | mhz([1500] * 8), "0-7", ""),
}


@pytest.mark.parametrize(("files", "tiers", "little"), CASES.values(), ids=CASES)
def test_tiers(tmp_path, files, tiers, little):
    topology = read(tmp_path, present(8), files)
    assert topology.tiers == tuple(map(parse_cpu_list, tiers.split("|")))
    assert topology.little == parse_cpu_list(little)
    assert sorted(topology.big + topology.little) == list(range(8))
    assert topology.evidence


def test_one_trailing_part_does_not_name_a_whole_mixed_chip(tmp_path):
    listing = "".join(f"processor : {i}\n" for i in range(4))
    cpuinfo = {"proc/cpuinfo": f"{listing}CPU implementer : 0x41\nCPU part : 0xd03"}
    uniform = read(tmp_path, present(4), cpuinfo)
    assert [cpu.uarch for cpu in uniform.cpus.values()] == ["cortex-a53"] * 4
    mixed = read(tmp_path, mhz([1400, 1400, 2000, 2000]))
    assert [cpu.uarch for cpu in mixed.cpus.values()] == ["cortex-a53"] * 2 + [None] * 2


def test_the_table_fills_only_what_is_unknown(tmp_path):
    cache = {
        f"{CPU}/cpu7/cache/index0/{k}": v
        for k, v in (("level", 2), ("type", "Unified"), ("size", "512K"))
    }
    bare = read(tmp_path, present(8), cache, {"proc/cpuinfo": "Hardware : SM8150"})
    assert [(c.uarch, c.l1d, c.l2) for c in (bare.cpus[0], bare.cpus[7])] == [
        ("cortex-a55", 32768, 131072),
        ("cortex-a76", 65536, 524288),
    ]
    assert bare.cpus[0].features == {"fp16", "dotprod"}
    listed = read(tmp_path, parts([A55] * 4 + [A76] * 4, tail="Hardware : SM8150"))
    assert "dotprod" not in listed.cpus[0].features
