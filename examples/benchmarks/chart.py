"""Draw the latest ratios and latencies that the benchmarks recorded, for docs/performance.md."""

import json

import matplotlib
from harness import RESULTS
from matplotlib import ticker
from matplotlib.figure import Figure

ROWS = [
    "drop-in: one no-op call at a time",
    "drop-in: saturated with 25 ms CPU-bound calls",
    "installed: a trivial handler",
    "installed: a model, 8 clients",
    "one no-op call at a time (uvloop)",
    "64 concurrent callers (uvloop)",
    "map of 200,000 no-ops (uvloop)",
    "map of even 100 µs items (uvloop)",
    "map with a heavy last quarter (uvloop)",
    "one core three times slower (uvloop)",
    "256×256 matrix products (uvloop)",
    "PyTorch, alone",
    "PyTorch, 8 callers",
    "gelu on 64 MB",
    "softmax on 64 MB",
    "layer_norm on 64 MB",
    "one step of 200 µs",
    "50 steps of 40 µs",
    "pure Python with isolate=True",
    "a 400 MB shared array",
    "three no-op stages",
    "a stream of 5000, buffer=8",
    "labelling a video",
    "an LSTM's streams, 1 at once",
    "an LSTM's streams, 64 at once",
    "tokens for 1 at once",
    "tokens for 16 at once",
    "a model that is not thread-safe, 8 clients",
    "an actor's no-op, 1 at once (uvloop)",
]


def draw_latencies() -> None:
    path = RESULTS / "latencies.json"
    if not path.exists():
        return
    points = json.loads(path.read_text("utf-8"))
    models, names = (list(dict.fromkeys(p[key] for p in points)) for key in ("model", "name"))
    figure = Figure(figsize=(9, 5), layout="constrained")
    grid = figure.subplots(2, len(models), sharex="col", squeeze=False)
    for row, measure in zip(grid, ("p50", "p99"), strict=True):
        row[0].set_ylabel(f"{measure}, ms")
        for axes, model in zip(row, models, strict=True):
            for name in names:
                own = [p for p in points if (p["model"], p["name"]) == (model, name)]
                axes.semilogy([p["rate"] for p in own], [p[measure] for p in own], ".-", label=name)
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
    for top, bottom, model in zip(*grid, models, strict=True):
        top.set_title(model)
        bottom.set_xlabel("arrivals a second")
    grid[0, 0].legend()
    save(figure, "latencies.svg")


def save(figure: Figure, name: str) -> None:
    figure.savefig(RESULTS / name, metadata={"Date": None})
    print(f"Wrote {RESULTS / name}")


def draw_ratios() -> None:
    path = RESULTS / "ratios.jsonl"
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    latest = {entry["title"]: entry for entry in map(json.loads, lines)}
    entries = [latest[title] for title in reversed(ROWS) if title in latest]
    if not entries:
        print("None of the charted benchmarks has run yet.")
        return
    ratios = [entry["ratio"] for entry in entries]

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [entry["title"].removesuffix(" (uvloop)") for entry in entries],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["#2b7bba" if ratio >= 1 else "#d1603d" for ratio in ratios],
    )
    for bar, entry in zip(bars, entries, strict=True):
        label = f" {entry['ratio']:.2f}× {entry['peer']}"
        axes.text(max(1, entry["ratio"]), bar.get_center()[1], label, va="center", size=9)
    axes.set_xscale("log")
    axes.set_xlim(0.5, 5 * max(ratios))
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5×", "1×", "2×", "4×", "8×", "16×"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("aiocpu's speed against the best peer of each row")
    save(figure, "performance.svg")


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aiocpu"})
    draw_ratios()
    draw_latencies()
