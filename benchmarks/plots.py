"""Draw the docs' plots from the last run of the benchmarks: python -m benchmarks.plots"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from benchmarks import RESULTS

DOCS = Path(__file__).parent.parent / "docs"


def speed(rows: list[dict[str, Any]]) -> Figure:
    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure = Figure((8, 0.36 * len(cases) + 1), layout="constrained")
    axes = figure.subplots()
    for i, setting in enumerate(dict.fromkeys(row["setting"] for row in rows)):
        own = [row for row in rows if row["setting"] == setting]
        places = [cases.index(row["case"]) + 0.4 * i - 0.2 for row in own]
        bars = axes.barh(places, [row["speedup"] for row in own], 0.38, label=f"peers: {setting}")
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), cases)
    axes.set(ylim=(len(cases) - 0.4, -0.6), xlabel="speedup over the peer, forward plus backward")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)
    return figure


def sweep(results: dict[str, Any]) -> Figure:
    order = np.argsort([math.prod(shape) for shape in results["shapes"]])
    speedups = np.array(list(results["speedups"].values()))[:, order]
    figure = Figure((9, 6), layout="constrained")
    axes = figure.subplots()
    axes.imshow(speedups, cmap="RdBu", norm=LogNorm(1 / 16, 16), aspect="auto")
    for (row, column), speedup in np.ndenumerate(speedups):
        colour = "white" if speedup > 5 else "black"
        axes.text(column, row, f"{speedup:.1f}", ha="center", va="center", size=8, color=colour)
    shapes = ["{}×{}".format(*results["shapes"][i]) for i in order]
    axes.set_xticks(range(len(shapes)), shapes, rotation=45, ha="right")
    axes.set_yticks(range(len(speedups)), results["speedups"])
    axes.set_title("Speedup over torch eager, forward plus backward")
    return figure


def main() -> None:
    for name, draw in ("cpu", speed), ("sweep", sweep):
        if not (RESULTS / f"{name}.json").exists():
            sys.exit(f"there is nothing to draw yet: run python -m benchmarks {name}")
        figure = draw(json.loads((RESULTS / f"{name}.json").read_text()))
        figure.savefig(DOCS / f"{draw.__name__}.png", dpi=100)


if __name__ == "__main__":
    main()
