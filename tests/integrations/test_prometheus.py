import asyncio
import importlib

import pytest

import aiocpu

from ..support import cores, own_threads, require, run_script, same, started, until


@pytest.fixture
def prometheus():
    require("prometheus_client")
    return importlib.import_module("prometheus_client")


@pytest.fixture
def registry(prometheus):
    return prometheus.CollectorRegistry()


@pytest.fixture
def instrument(registry):
    module = importlib.import_module("aiocpu.integrations.prometheus")
    return lambda runtime: module.instrument(runtime, registry)


@pytest.fixture
def scrape(prometheus, registry):
    """The values of one metric by their labels, through the text that Prometheus would read."""
    parser = importlib.import_module("prometheus_client.parser")

    def scrape(name):
        text = prometheus.generate_latest(registry).decode()
        return {
            " ".join(sample.labels.values()): sample.value
            for family in parser.text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"aiocpu_{name}"
        }

    return scrape


def one_core(**settings):
    return aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1)), **settings)


async def test_waits_runs_refusals_and_workers_are_published(instrument, scrape, gate):
    async with one_core(max_pending=1) as runtime:
        instrument(runtime)
        calls = [await started(runtime.run(gate, priority=p)) for p in ("normal", "high")]
        await gate.reached()
        with pytest.raises(aiocpu.Overloaded):
            await runtime.run(int, priority="high")
        assert scrape("rejected_total") == {"high": 1, "normal": 0, "low": 0}
        assert scrape("queue_depth") == {"high": 1, "normal": 0, "low": 0}
        assert scrape("workers") == scrape("busy_workers") == {"main": 1, "low": 0, "relief": 0}
        age = scrape("longest_running_seconds")["main"]
        gate.open()
        await asyncio.gather(*calls)
        waited = runtime.stats().queues["high"].wait_seconds
    for name in ("queue_wait", "run"):
        assert scrape(f"{name}_seconds_count") == {"high": 1, "normal": 1, "low": 0}
    assert scrape("queue_wait_seconds_sum")["high"] >= waited > 0
    assert scrape("run_seconds_sum")["normal"] > scrape("run_seconds_sum")["high"]
    assert age > 0 == scrape("busy_workers")["main"]


async def test_counters_add_up_across_restarts(instrument, scrape, gate):
    runtime = one_core(max_pending=0)
    instrument(runtime)
    assert not own_threads()
    for total, refusals in ((3, 3), (6, 3), (11, 5), (12, 1)):
        gate.__init__()
        async with runtime:
            busy = await started(runtime.run(gate))
            await asyncio.gather(
                *(runtime.run(int) for _ in range(refusals)), return_exceptions=True
            )
            gate.open()
            await busy
            assert scrape("rejected_total")["normal"] == total


async def test_runtimes_are_added_up_once_each_until_they_are_removed(instrument, scrape):
    async with one_core() as first, one_core() as second:
        instrument(first)
        with instrument(second), instrument(second):
            await asyncio.gather(first.run(int), second.run(int))
            assert scrape("workers")["main"] == 2
        await second.run(int)
        assert (scrape("workers")["main"], scrape("run_seconds_count")["normal"]) == (1, 2)


async def test_batchers_are_published_under_a_bounded_number_of_names(instrument, scrape, solo):
    instrument(solo)
    for i in range(40):

        def model(items):
            return items

        model.__qualname__ = model.__name__ = f"model{i}"
        async with solo.batcher(model, max_size=2, max_wait=None) as call:
            first = await started(call(1))
            assert sum(scrape("batcher_pending").values()) == 1
            await asyncio.gather(first, call(2))
            await until(lambda: call.stats().batches)
            scrape("batcher_items_total")
    items = scrape("batcher_items_total")
    assert (len(items), items["model0"], items["other"]) == (33, 2, 16)
    assert sum(scrape("batcher_batches_total").values()) == 40


async def test_an_actors_counts_outlast_its_block(instrument, scrape, solo, gate):
    instrument(solo)
    async with solo.actor(list, name="model") as actor:
        calls = asyncio.gather(*(actor.run(gate) for _ in range(3)))
        await gate.reached()
        assert (scrape("actor_pending"), scrape("actor_busy_copies")) == (
            {"model": 2},
            {"model": 1},
        )
        gate.open()
        await calls
    assert (scrape("actor_calls_total"), scrape("actor_starts_total")) == (
        {"model": 3},
        {"model": 1},
    )


async def test_a_batchers_waits_are_published_under_its_name(instrument, scrape, solo):
    instrument(solo)
    async with solo.batcher(same, max_wait=0.02, name="ranker") as call:
        await call(1)
        await call(2)
        stats = call.stats()
        assert scrape("batcher_max_wait_seconds") == {"ranker": stats.max_wait_seconds}
    assert scrape("batcher_wait_seconds_total") == {"ranker": stats.wait_seconds}
    assert stats.wait_seconds > stats.max_wait_seconds > 0.01


def test_it_defaults_to_the_global_registry_and_is_imported_only_on_request(prometheus):
    source = """
        import asyncio, sys, aiocpu

        assert "prometheus_client" not in sys.modules
        import aiocpu.integrations.prometheus, prometheus_client

        aiocpu.integrations.prometheus.instrument(aiocpu.default_runtime())
        asyncio.run(aiocpu.to_thread(int))
        labels = {"priority": "normal"}
        print(prometheus_client.REGISTRY.get_sample_value("aiocpu_run_seconds_count", labels))
    """
    assert run_script(source) == "1.0"


def test_what_is_not_a_runtime_is_refused(instrument):
    with pytest.raises(TypeError, match="default_runtime"):
        instrument(aiocpu)


async def test_what_happens_between_a_scrape_and_a_close_is_counted(instrument, scrape, gate):
    runtime = one_core(max_pending=0)
    instrument(runtime)
    for _ in range(2):
        gate.__init__()
        async with runtime:
            async with runtime.batcher(same) as first, runtime.batcher(same) as second:
                await asyncio.gather(first(1), second(2), second(3))
            busy = await started(runtime.run(gate))
            await asyncio.gather(runtime.run(int), return_exceptions=True)
            gate.open()
            await busy
    assert (scrape("batcher_items_total"), scrape("rejected_total")["normal"]) == ({"same": 6}, 2)


@pytest.mark.parametrize("order", [1, -1])
def test_multiprocess_mode_has_each_series_once(prometheus, tmp_path, monkeypatch, order):
    source = f"""
        import aiocpu.integrations.prometheus, prometheus_client.multiprocess
        registry, runtime = prometheus_client.CollectorRegistry(), aiocpu.default_runtime()
        for step in (
            lambda: prometheus_client.multiprocess.MultiProcessCollector(registry),
            lambda: aiocpu.integrations.prometheus.instrument(runtime, registry),
        )[::{order}]:
            step()
        runtime.blocking.run(int)
        print(prometheus_client.generate_latest(registry).decode())
    """
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    lines = run_script(source).splitlines()
    assert len(lines) == len(set(lines))
    assert 'aiocpu_run_seconds_count{priority="normal"} 1.0' in lines
