import itertools
import json

import pytest

from aiocpu._workers.observing import trace

from ..support import same


def events_in(path, phase):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == phase]


async def test_a_row_per_worker_and_a_bar_per_chunk(runtime, tmp_path):
    path = tmp_path / "trace.json"
    await runtime.run(int)
    with runtime.trace(path):
        await runtime.parallel_map(same, range(40), chunk_size=4, mode="high")
        await runtime.broadcast(str, mode="low")
    await runtime.run(int)
    rows = {e["tid"]: e["args"]["name"] for e in events_in(path, "M") if e["name"] == "thread_name"}
    bars = events_in(path, "X")
    assert set(rows.values()) == {worker.name for worker in runtime.stats().workers}
    described = [
        (b["name"], *map(b["args"].get, ("job", "mode", "priority", "items"))) for b in bars
    ]
    assert described == [("same", 1, "high", "high", 4)] * 10 + [("str", 2, "low", "low", 1)] * 2
    for row in rows:
        for first, second in itertools.pairwise(bar for bar in bars if bar["tid"] == row):
            assert 0 <= first["ts"] + first["dur"] <= second["ts"] + 0.01


async def test_it_keeps_the_newest_bars_and_says_what_it_dropped(
    solo, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(trace, "MAX_BARS", 5)
    path = tmp_path / "trace.json"
    with pytest.raises(ZeroDivisionError), solo.trace(path):
        await solo.parallel_map(same, range(19), chunk_size=1)
        await solo.run(divmod, 1, 0)
    assert [bar["name"] for bar in events_in(path, "X")] == ["same"] * 4 + ["divmod"]
    assert json.loads(path.read_text())["otherData"] == {"dropped": 15}
    assert "drops 15" in caplog.text


async def test_a_bad_path_is_found_before_the_work(runtime, tmp_path):
    with pytest.raises(FileNotFoundError), runtime.trace(tmp_path / "absent" / "trace.json"):
        pytest.fail("the block ran")
