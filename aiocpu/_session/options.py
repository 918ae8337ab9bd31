"""The keywords that say where and how a job runs, described and checked once for every method."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypedDict

from .._checks import flag, one_of, optional_number, optional_seconds
from .._cpulist import cpu_ids
from .._isolate.terms import Isolation, check_isolation
from .._placement.settings import NativeThreads, check_native_threads
from .._sched import ONE_CORE_EACH
from ..power import PowerMode

Priority = Literal["high", "normal", "low", "High", "Normal", "Low", "HIGH", "NORMAL", "LOW"]


class PowerOptions(TypedDict, total=False):
    mode: PowerMode | str | None
    threads: int | None
    priority: Priority | None


class StageOptions(PowerOptions, total=False):
    native_threads: NativeThreads | None


class StreamOptions(StageOptions, total=False):
    abandon_on_cancel: bool


class IsolationOptions(TypedDict, total=False):
    isolate: bool
    timeout: float | None
    kill_on_cancel: bool


class SplitOptions(PowerOptions, IsolationOptions, total=False):
    """For work that is split over the cores already, so that each piece has one."""

    abandon_on_cancel: bool


class ArrayOptions(SplitOptions, total=False):
    axis: int
    check: bool
    chunk_size: int | None
    halo: int
    progress: Callable[[int], object] | None


class JobOptions(StreamOptions, IsolationOptions, total=False):
    pass


class ActorCallOptions(StreamOptions, total=False):
    timeout: float | None
    kill_on_cancel: bool


class MapOptions(JobOptions, total=False):
    chunk_size: int | None
    progress: Callable[[int], object] | None


class CompletionOptions(JobOptions, total=False):
    buffer: int
    chunk_size: int | None


_JOB, _STAGE = JobOptions.__optional_keys__, StageOptions.__optional_keys__
_KERNEL = PowerOptions.__optional_keys__ | {"abandon_on_cancel"}
_CUTS = {"axis", "strategy", "chunk_size", "tile"}
_FLOW = {"buffer", "latest"}
_EACH = _JOB - {"abandon_on_cancel"} | {"concurrency", "ordered", "on_error", "name", *_FLOW}
_BATCH = {"max_size", "max_wait", "max_cost", "cost", "sort_key", "max_pending", "item_errors"}

# Every keyword that each method has a use for, its own parameters included.
_KEYWORDS: dict[str, frozenset[str]] = {
    "run": _JOB,
    "offload": _JOB,
    "parallel_map": MapOptions.__optional_keys__ | {"return_exceptions"},
    "as_completed": CompletionOptions.__optional_keys__ | {"return_exceptions"},
    "broadcast": SplitOptions.__optional_keys__,
    "parallel_for": _KERNEL | _CUTS,
    "schedule": _KERNEL | _CUTS,
    "run_steps": _KERNEL,
    "map_array": ArrayOptions.__optional_keys__ - IsolationOptions.__optional_keys__ | {"out"},
    "stream": StreamOptions.__optional_keys__ | {"buffer"},
    "batcher": _JOB | _BATCH | {"concurrency", "name"},
    "actor": _JOB | {"copies", "idle_timeout", "cpus", "max_pending", "name"},
    "actor.run": ActorCallOptions.__optional_keys__,
    "actor.stream": ActorCallOptions.__optional_keys__ | {"buffer"},
    **dict.fromkeys(["map", "filter", "flat_map"], _EACH),
    "fork": _EACH - {"ordered", "name"},
    "transform": _STAGE | _FLOW | {"name"},
}
_ACCEPTED = dict(_KEYWORDS)  # with those that it refuses itself, in words of its own
for _name in ("parallel_for", "schedule", "run_steps", "map_array"):
    _ACCEPTED[_name] |= IsolationOptions.__optional_keys__
for _name in ("actor.run", "actor.stream"):
    _ACCEPTED[_name] |= {"isolate"}
for _name in ("run", "parallel_map", "parallel_for", "run_steps", "map_array"):
    _KEYWORDS[f"blocking.{_name}"] = _KEYWORDS[_name] - {"abandon_on_cancel"}
    _ACCEPTED[f"blocking.{_name}"] = _ACCEPTED[_name]

# What a block or a job asks for, checked: mode, threads, CPUs, priority, native threads and the
# longest wait. None inherits.
Power = tuple[
    PowerMode | None,
    int | None,
    tuple[int, ...] | None,
    str | None,
    NativeThreads | None,
    float | None,
]

INHERITED: Power = (None, None, None, None, None, None)
_ONLY_A_MODE: dict[object, Power] = {None: INHERITED} | {
    m: (m, None, None, None, None, None) for m in PowerMode
}


class Options(NamedTuple):
    power: Power = INHERITED
    isolate: Isolation | None = None
    abandon: bool = False


_DEFAULTS = Options()
_SPLIT_DEFAULTS = Options((None, None, None, None, ONE_CORE_EACH, None))
_BY_MODE: dict[str, Options] = {mode: Options(_ONLY_A_MODE[mode]) for mode in PowerMode}


def check_power(
    mode: PowerMode | str | None,
    threads: int | None,
    cpus: Iterable[int] | str | None,
    priority: str | None,
    native_threads: object = None,
    max_queue_wait: float | None = None,
) -> Power:
    is_plain = threads is None and cpus is None and priority is None and native_threads is None
    if is_plain and max_queue_wait is None:
        try:
            return _ONLY_A_MODE[mode]
        except (KeyError, TypeError):
            pass
    if mode is not None:
        mode = PowerMode(mode)
    if threads is not None and not (type(threads) is int and threads >= 0):
        threads = optional_number("threads", threads, 0)
    if priority is not None:
        priority = one_of("priority", priority, ("high", "normal", "low"))
    ids = None if cpus is None else cpu_ids("cpus", cpus)
    native = None if native_threads is None else check_native_threads(native_threads)
    return mode, threads, ids, priority, native, optional_seconds("max_queue_wait", max_queue_wait)


def check_options(method: str, given: Mapping[str, Any]) -> Options:
    if not given:
        return _DEFAULTS
    if len(given) == 1 and isinstance(mode := given.get("mode"), str) and mode in _BY_MODE:
        return _BY_MODE[mode]
    for name in given:
        if name not in _ACCEPTED[method]:
            cure = "bind your function's with functools.partial"
            if name in ("max_queue_wait", "cpus"):
                cure = f"put the call inside `with runtime.power({name}=...)`, or {cure}"
            raise TypeError(
                f"{method}() got an unexpected keyword argument {name!r}. Its options are "
                f"{', '.join(sorted(_KEYWORDS[method]))}; {cure}."
            )
    get = given.get
    power = check_power(get("mode"), get("threads"), None, get("priority"), get("native_threads"))
    return Options(
        power, check_isolation(given), flag("abandon_on_cancel", get("abandon_on_cancel"))
    )


def check_split_options(method: str, given: Mapping[str, Any]) -> Options:
    if not given:
        return _SPLIT_DEFAULTS
    power, isolate, abandon = check_options(method, given)
    return Options((*power[:4], ONE_CORE_EACH, None), isolate, abandon)
