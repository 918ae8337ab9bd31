"""Publish runtimes' waits, run times, refusals, workers and batchers with prometheus_client."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .. import ChunkStats, Runtime, RuntimeClosed, Stats

__all__ = ["instrument"]

_PRIORITIES = ("high", "normal", "low")
_KINDS = ("main", "low", "relief")
_BUCKETS = (*(step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)), 100.0)
_MAX_BATCHER_NAMES = 32

# Each name has its label, the label's values if they are fixed, and its help.
_GAUGES = {
    "queue_depth": ("priority", _PRIORITIES, "Jobs waiting for a worker."),
    "workers": ("kind", _KINDS, "Worker threads."),
    "busy_workers": ("kind", _KINDS, "Worker threads that have work."),
    "longest_running_seconds": ("kind", _KINDS, "The age of the oldest running chunk."),
    "batcher_pending": ("batcher", (), "Items waiting in open batchers."),
}
_COUNTERS = {
    "rejected": ("priority", _PRIORITIES, "Jobs, and items of batchers, that raised Overloaded."),
    "batcher_rejected": ("batcher", (), "Items of batchers that raised Overloaded."),
    "batcher_batches": ("batcher", (), "Batches that have run."),
    "batcher_items": ("batcher", (), "Items in the batches that have run."),
}

_Values = dict[tuple[str, str], float]  # by name and label

_collectors: weakref.WeakKeyDictionary[CollectorRegistry, _Collector] = weakref.WeakKeyDictionary()


def instrument(runtime: Runtime, registry: CollectorRegistry | None = None) -> contextlib.ExitStack:
    """Publish ``runtime`` in ``registry``, or in the default one. It need not have started.

    Runtimes that share a registry are added up, and instrumenting one twice does no harm. To stop,
    call the result's ``close()``, or use it as a ``with`` block.
    """
    if not isinstance(runtime, Runtime):
        raise TypeError(
            f"runtime={runtime!r} is not a Runtime. Pass one, such as aiocpu.default_runtime()."
        )
    registry = REGISTRY if registry is None else registry
    if registry not in _collectors:
        registry.register(collector := _Collector())
        _collectors[registry] = collector
    return _collectors[registry].add(runtime)


class _Collector:
    def __init__(self) -> None:
        self._waits = _histogram("queue_wait", "From a chunk's submission to its start.")
        self._runs = _histogram("run", "How long a chunk ran. A call is one chunk.")
        self._series = {p: (self._waits.labels(p), self._runs.labels(p)) for p in _PRIORITIES}
        self._lock = threading.Lock()  # among scrapes
        self._runtimes: dict[Runtime, contextlib.ExitStack] = {}
        self._last_counts: dict[Runtime, tuple[float, _Values]] = {}  # after their `started_at`
        self._totals: _Values = {}
        self._batcher_names: set[str] = set()

    def add(self, runtime: Runtime) -> contextlib.ExitStack:
        if runtime not in self._runtimes:
            stack = self._runtimes[runtime] = contextlib.ExitStack()
            stack.callback(self._remove, runtime)
            stack.enter_context(runtime.observe(self._observe))
        return self._runtimes[runtime]

    def _remove(self, runtime: Runtime) -> None:
        with self._lock:
            self._read(runtime)  # for its last counts
            del self._runtimes[runtime], self._last_counts[runtime]

    def _observe(self, chunk: ChunkStats) -> None:
        waits, runs = self._series[chunk.priority]
        waits.observe(chunk.wait_seconds)
        runs.observe(chunk.run_seconds)

    def describe(self) -> Iterator[Metric]:
        """Without this, registering would collect, and so start the default runtime."""
        return self._families({})

    def collect(self) -> Iterator[Metric]:
        gauges: _Values = {}
        with self._lock:
            for runtime in self._runtimes.copy():
                for key, value in self._read(runtime).items():
                    combine = max if key[0] == "longest_running_seconds" else sum
                    gauges[key] = combine([gauges.get(key, 0), value])
            return self._families(gauges | self._totals)

    def _read(self, runtime: Runtime) -> _Values:
        """Add its new counts to the totals, and return its gauges."""
        started_at, before = self._last_counts.setdefault(runtime, (0.0, {}))
        try:
            stats = runtime.stats()
        except RuntimeClosed:  # It has not started.
            return {}
        values = self._values_of(stats)
        counts = {key: value for key, value in values.items() if key[0] in _COUNTERS}
        self._last_counts[runtime] = stats.started_at, counts
        for key, count in counts.items():
            # A lower count is a new batcher's, of the same name.
            last = before.get(key, 0) if started_at == stats.started_at else 0
            self._totals[key] = self._totals.get(key, 0) + count - (last if count >= last else 0)
        return {key: value for key, value in values.items() if key[0] in _GAUGES}

    def _values_of(self, stats: Stats) -> _Values:
        sums: Counter[tuple[str, str]] = Counter()
        longest: _Values = {}
        for priority, queue in stats.queues.items():
            sums["queue_depth", priority] += queue.depth
            sums["rejected", priority] += queue.rejected
        for worker in stats.workers:
            kind = "relief" if worker.relief else worker.lane
            sums["workers", kind] += 1
            sums["busy_workers", kind] += worker.busy
            key = "longest_running_seconds", kind
            longest[key] = max(longest.get(key, 0.0), worker.running_seconds)
        for batcher in stats.batchers:
            if len(self._batcher_names) < _MAX_BATCHER_NAMES:
                self._batcher_names.add(batcher.name)
            name = batcher.name if batcher.name in self._batcher_names else "other"
            for field in ("pending", "rejected", "batches", "items"):
                sums[f"batcher_{field}", name] += getattr(batcher, field)
        return {**sums, **longest}

    def _families(self, values: _Values) -> Iterator[Metric]:
        yield from self._waits.collect()
        yield from self._runs.collect()
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (label, fixed, text) in table.items():
                family = kind(f"aiocpu_{name}", text, labels=[label])
                for each in fixed or sorted(key[1] for key in values if key[0] == name):
                    family.add_metric([each], values.get((name, each), 0))
                yield family


def _histogram(name: str, text: str) -> Histogram:
    buckets = [float(f"{bound:g}") for bound in _BUCKETS]  # as they should read in a label
    return Histogram(f"aiocpu_{name}_seconds", text, ["priority"], buckets=buckets, registry=None)
