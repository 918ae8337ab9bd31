"""Draw the latest ratios that the benchmarks recorded, for docs/performance.md."""

import json

import matplotlib
from harness import RESULTS
from matplotlib.figure import Figure

ROWS = [
    "one no-op call at a time (uvloop)",
    "64 concurrent callers (uvloop)",
    "map of 200,000 no-ops (uvloop)",
    "map of even 100 µs items (uvloop)",
    "map with a heavy last quarter (uvloop)",
    "one core three times slower (uvloop)",
    "256×256 matrix products (uvloop)",
    "gelu on 64 MB",
    "softmax on 64 MB",
    "layer_norm on 64 MB",
    "numba kernel on 1,000,000 elements",
    "pure Python with isolate=True",
    "three no-op stages",
]


def main() -> None:
    path = RESULTS / "ratios.jsonl"
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    latest = {entry["title"]: entry for entry in map(json.loads, lines)}
    entries = [latest[title] for title in reversed(ROWS) if title in latest]
    if not entries:
        print("None of the charted benchmarks has run yet.")
        return
    ratios = [entry["ratio"] for entry in entries]

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aiocpu"})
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
    figure.savefig(RESULTS / "performance.svg", metadata={"Date": None})
    print(f"Wrote {RESULTS / 'performance.svg'}")


if __name__ == "__main__":
    main()
