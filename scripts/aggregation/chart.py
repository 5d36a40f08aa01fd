"""Draws time against memory limit, in up to four panels."""

import math
from pathlib import Path

# For each engine, its seconds at each limit, or None where it did not finish.
Panel = dict[str, list[float | None]]

STYLES = {"memctx": ("#0072b2", "o"), "DuckDB": ("#e69f00", "s"), "DataFusion": ("#cc79a7", "^")}


def draw(panels: dict[str, Panel], limits: list[str], path: Path) -> None:
    """`panels` has each panel under its title, and `limits` labels the horizontal axis."""
    import matplotlib

    matplotlib.use("svg")
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "memctx", "font.size": 9})
    plt.rcParams["font.sans-serif"] = ["DejaVu Sans", "Helvetica", "Arial"]
    times = [s for panel in panels.values() for series in panel.values() for s in series if s]
    figure, grid = plt.subplots(2, 2, figsize=(9, 6.4), sharey=True, layout="constrained")
    for axes, (title, panel) in zip(grid.flat, panels.items(), strict=False):
        for nth, (engine, seconds) in enumerate(panel.items()):
            colour, marker = STYLES[engine]
            axes.plot([s or math.nan for s in seconds], color=colour, marker=marker, label=engine)
            failed = [x + (nth - 1.5) / 5 for x, s in enumerate(seconds) if s is None]
            axes.plot(failed, [2 * max(times)] * len(failed), "x", color=colour, markeredgewidth=2)
        axes.plot([], "x", color="grey", markeredgewidth=2, label="does not finish")
        axes.set_title(title, fontsize=9)
        axes.set(yscale="log", ylim=(min(times) / 2, 3 * max(times)))
        axes.set(xlim=(-0.4, len(limits) - 0.6))
        axes.set_xticks(range(len(limits)), limits)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(axis="y", color="#dddddd")
    figure.supxlabel("memory limit", fontsize=9)
    figure.supylabel("seconds (lower is better)", fontsize=9)
    handles, labels = grid.flat[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
