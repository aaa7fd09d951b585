"""Draws compare.py's figures: a group of bars for each workload, as multiples of the last engine's."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

OURS, PEERS = ("#0b5cad", "#7fb2e5"), ("#8a8a8a", "#c4c4c4")


def draw(columns: dict[str, dict[str, float]], file: Path) -> None:
    baseline_name, baseline = list(columns.items())[-1]
    workloads = [name for name in baseline if not name.endswith("_s")]
    figure = Figure(figsize=(8, 1.2 + 0.19 * len(workloads) * (len(columns) + 0.5)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(columns) + 0.7)
    for place, (engine, figures) in enumerate(columns.items()):
        bars = axes.barh(
            [row + (place - (len(columns) - 1) / 2) * height for row in range(len(workloads))],
            [figures[name] / baseline[name] for name in workloads],
            height,
            label=engine,
            color=(OURS if engine.startswith("Tailrace") else PEERS)[place % 2],
        )
        axes.bar_label(bars, [f"{figures[name]:,.0f}" for name in workloads], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.5, zorder=0)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel(f"Speed as a multiple of {baseline_name}'s. The labels are tokens/s.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(columns), frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tailrace"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None)
