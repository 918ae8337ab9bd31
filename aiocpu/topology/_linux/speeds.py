"""Every number that the kernel offers on how fast each CPU is."""

from collections.abc import Callable
from typing import NamedTuple

from .files import Tree, to_number
from .sysfs import CPU_DIR, spread

Column = dict[int, int]


class Speeds(NamedTuple):
    """One column per kind of evidence. A CPU missing from a column is unknown, never slow."""

    domains: list[tuple[int, ...]]  # CPUs that share a clock, and so are of one kind
    capacity: Column
    base_khz: Column
    highest_perf: Column
    max_khz: Column
    min_khz: Column
    policy_khz: Column
    vendor_rank: Column


def read_speeds(tree: Tree, present: tuple[int, ...], cores: list[tuple[int, ...]]) -> Speeds:
    cpufreq = _cpufreq_directories(tree, present)
    domains = _domains(tree, cpufreq, set(present))

    def column(read: Callable[[int], int | None], known: Column | None = None) -> Column:
        known = known or {}
        found = {cpu: value for cpu in present if cpu not in known and (value := read(cpu))}
        return spread(spread(found | known, domains), cores)

    def from_cpu(name: str) -> Callable[[int], int | None]:
        return lambda cpu: tree.number(f"{CPU_DIR}/cpu{cpu}/{name}")

    def from_cpufreq(name: str) -> Callable[[int], int | None]:
        return lambda cpu: tree.number(f"{cpufreq[cpu]}/{name}") if cpu in cpufreq else None

    shared_table = _all_time_in_state(tree)

    def top_of_table(cpu: int) -> int | None:
        own = _frequency_table(tree, cpufreq[cpu]) if cpu in cpufreq else []
        return max(own, default=shared_table.get(cpu))

    max_khz = column(top_of_table, column(from_cpufreq("cpuinfo_max_freq")))
    policy_khz = column(from_cpufreq("scaling_max_freq")) if len(max_khz) < len(present) else {}
    return Speeds(
        domains=domains,
        capacity=column(from_cpu("cpu_capacity")),
        base_khz=column(from_cpufreq("base_frequency")),
        highest_perf=column(from_cpu("acpi_cppc/highest_perf")),
        max_khz=max_khz,
        min_khz=column(from_cpufreq("cpuinfo_min_freq")),
        policy_khz=policy_khz,
        vendor_rank=_mediatek_ranks(tree, present),
    )


def _cpufreq_directories(tree: Tree, present: tuple[int, ...]) -> dict[int, str]:
    """Each CPU's cpufreq directory. An offline CPU may lose its link, while its policy stays."""
    directories = {
        cpu: path for cpu in present if tree.names(path := f"{CPU_DIR}/cpu{cpu}/cpufreq")
    }
    for policy in tree.numbered(f"{CPU_DIR}/cpufreq", "policy"):
        directories.setdefault(policy, f"{CPU_DIR}/cpufreq/policy{policy}")
    return directories


def _domains(tree: Tree, cpufreq: dict[int, str], present: set[int]) -> list[tuple[int, ...]]:
    """Groups from ``related_cpus``. A list that omits its own CPU was read mid-hotplug."""
    seen: dict[int, tuple[int, ...]] = {}
    for cpu, directory in cpufreq.items():
        related = tree.cpu_list(f"{directory}/related_cpus")
        # The tree returns one object per distinct text, so identity dedupes in constant time.
        if related and id(related) not in seen and cpu in related:
            seen[id(related)] = tuple(i for i in related if i in present)
    return list(seen.values())


def _frequency_table(tree: Tree, directory: str) -> list[int]:
    lines = tree.text(f"{directory}/stats/time_in_state").splitlines()
    words = [line.split()[0] for line in lines if line.strip()]
    words = words or tree.text(f"{directory}/scaling_available_frequencies").split()
    return [khz for word in words if (khz := to_number(word))]


def _all_time_in_state(tree: Tree) -> Column:
    """Android's table of frequencies by CPU, which also covers CPUs that are offline now."""
    header, *rows = tree.text(f"{CPU_DIR}/cpufreq/all_time_in_state").splitlines() or [""]
    cpus = [to_number(name.removeprefix("cpu"), 0) for name in header.split()[1:]]
    top: Column = {}
    for row in rows:
        first, *times = row.split() or [""]
        # A short row does not say which of the columns it left out.
        if (khz := to_number(first)) and len(times) == len(cpus):
            for cpu, time in zip(cpus, times, strict=True):
                if cpu is not None and time.isdigit():
                    top[cpu] = max(top.get(cpu, 0), khz)
    return top


def _mediatek_ranks(tree: Tree, present: tuple[int, ...]) -> Column:
    big = set(tree.cpu_mask(f"{CPU_DIR}/cputopo/big_cpumask") or ())
    return {cpu: 2 if cpu in big else 1 for cpu in present} if big else {}
