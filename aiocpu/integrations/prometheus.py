"""Publish runtimes' queues, workers, batchers and actors with prometheus_client."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from .. import ChunkStats, Runtime, RuntimeClosed, Stats

__all__ = ["instrument"]

_PRIORITIES = ("high", "normal", "low")
_KINDS = ("main", "low", "relief")
_BUCKETS = (*(step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)), 100.0)
_MAX_NAMES = 32  # of batchers and actors

# Each name has its label, the label's values if they are fixed, and its help.
_GAUGES = {
    "queue_depth": ("priority", _PRIORITIES, "Jobs waiting for a worker."),
    "workers": ("kind", _KINDS, "Worker threads."),
    "busy_workers": ("kind", _KINDS, "Worker threads that have work."),
    "longest_running_seconds": ("kind", _KINDS, "The age of the oldest running chunk."),
    "batcher_pending": ("batcher", (), "Items waiting in open batchers."),
    "batcher_max_wait_seconds": ("batcher", (), "The longest wait of an open batcher's items."),
    "actor_pending": ("actor", (), "Calls waiting for open actors."),
    "actor_busy_copies": ("actor", (), "Copies that a call or a stream is using."),
}
_COUNTERS = {
    "rejected": ("priority", _PRIORITIES, "Jobs, and items of batchers, that raised Overloaded."),
    "batcher_rejected": ("batcher", (), "Items of batchers that raised Overloaded."),
    "batcher_batches": ("batcher", (), "Batches that have run."),
    "batcher_items": ("batcher", (), "Items in the batches that have run."),
    "batcher_wait_seconds": ("batcher", (), "Those items' time from their call to their start."),
    "actor_rejected": ("actor", (), "Calls of actors that raised Overloaded."),
    "actor_calls": ("actor", (), "Calls and streams of actors that have started."),
    "actor_starts": ("actor", (), "Objects that actors have made."),
    "actor_wait_seconds": ("actor", (), "Those calls' wait for a copy and a core."),
}
_MAXIMA = ("longest_running_seconds", "batcher_max_wait_seconds")  # The other gauges are sums.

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
        registry.register(collector := _Collector(registry))
        _collectors[registry] = collector
    return _collectors[registry].add(runtime)


class _Collector:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = weakref.ref(registry)
        self._waits = _histogram("queue_wait", "From a chunk's submission to its start.")
        self._runs = _histogram("run", "How long a chunk ran. A call is one chunk.")
        self._series = {p: (self._waits.labels(p), self._runs.labels(p)) for p in _PRIORITIES}
        self._lock = threading.Lock()  # among scrapes
        self._runtimes: dict[Runtime, contextlib.ExitStack] = {}
        self._last_counts: dict[Runtime, _Values] = {}
        self._totals: _Values = {}
        self._names: set[str] = set()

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
                    combine = max if key[0] in _MAXIMA else sum
                    gauges[key] = combine([gauges.get(key, 0), value])
            return self._families(gauges | self._totals)

    def _read(self, runtime: Runtime) -> _Values:
        """Add its new counts to the totals, and return its gauges."""
        before = self._last_counts.setdefault(runtime, {})
        for (name, label), count in runtime._counts_so_far().items():
            if (gained := count - before.get((name, label), 0)) >= 0:
                before[name, label] = count
                key = name, label if name == "rejected" else self._label(label)
                self._totals[key] = self._totals.get(key, 0) + gained
        try:
            return self._gauges_of(runtime.stats())
        except RuntimeClosed:  # It has not started.
            return {}

    def _label(self, name: str) -> str:
        if len(self._names) < _MAX_NAMES:
            self._names.add(name)
        return name if name in self._names else "other"

    def _gauges_of(self, stats: Stats) -> _Values:
        sums: Counter[tuple[str, str]] = Counter()
        longest: _Values = {}
        for priority, queue in stats.queues.items():
            sums["queue_depth", priority] += queue.depth
        for worker in stats.workers:
            kind = "relief" if worker.relief else worker.lane
            sums["workers", kind] += 1
            sums["busy_workers", kind] += worker.busy
            key = "longest_running_seconds", kind
            longest[key] = max(longest.get(key, 0.0), worker.running_seconds)
        for batcher in stats.batchers:
            label = self._label(batcher.name)
            sums["batcher_pending", label] += batcher.pending
            key = "batcher_max_wait_seconds", label
            longest[key] = max(longest.get(key, 0.0), batcher.max_wait_seconds)
        for actor in stats.actors:
            sums["actor_pending", self._label(actor.name)] += actor.pending
            sums["actor_busy_copies", self._label(actor.name)] += actor.busy
        return {**sums, **longest}

    def _families(self, values: _Values) -> Iterator[Metric]:
        # That collector serves the histograms of all the processes, from their files. The rest
        # would be those of whichever process had answered, and its counters would seem to fall.
        others = getattr(self._registry(), "_collector_to_names", {}).copy()
        if any(isinstance(each, MultiProcessCollector) for each in others):
            return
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
