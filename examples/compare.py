"""Train a Hugging Face model stock and then patched, and report loss, step time and peak memory."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

STYLES = {
    "stock": {"color": "#9a9a9a", "linewidth": 5},
    "patched": {"color": "#1f5fbf", "linewidth": 1.5},
}


class Run(NamedTuple):
    losses: list[float]
    held_out: list[float]  # before and after
    seconds: float
    gib: float


def fit(
    name: str,
    model: torch.nn.Module,
    rate: float,
    loss_of: Callable[[Any], torch.Tensor],
    batches: Sequence[Any],
    held: Any,
) -> Run:
    """It trains the model in the mode that it is in."""

    @torch.no_grad()
    def evaluate() -> float:
        model.eval()
        return loss_of(held).item()

    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    mode, before, losses, times = model.training, evaluate(), [], []
    model.train(mode)
    torch.manual_seed(0)
    for step, batch in enumerate(batches, 1):
        start = time.perf_counter()
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
        print(f"{name} step {step}: loss {losses[-1]:.4f}, {times[-1]:.2f} s", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gib = peak / (2**30 if sys.platform == "darwin" else 2**20)  # bytes there, KiB elsewhere
    return Run(losses, [before, evaluate()], statistics.median(times), gib)


def plot(runs: dict[str, Run], title: str) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    curves, seconds, memory = figure.subplots(1, 3, width_ratios=(3, 1, 1))
    for name, run in runs.items():
        curves.plot(range(1, len(run.losses) + 1), run.losses, label=name, **STYLES[name])
        for axes, value in ((seconds, run.seconds), (memory, run.gib)):
            axes.bar_label(axes.bar(name, value, color=STYLES[name]["color"]), fmt="%.2f")
    curves.set(xlabel="step", ylabel="training loss")
    curves.xaxis.set_major_locator(MaxNLocator(integer=True))
    curves.legend(frameon=False)
    seconds.set(ylabel="median step, seconds")
    memory.set(ylabel="peak memory of the process, GiB")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def add_plot_argument(parser: argparse.ArgumentParser, default: str) -> None:
    def new_png(name: str) -> Path:
        path = Path(name)
        if path.exists() or not path.parent.is_dir() or path.suffix != ".png":
            raise argparse.ArgumentTypeError(
                f"must name a new .png file in an existing folder, got {name}"
            )
        return path

    about = "a new PNG file (default: %(default)s)"
    parser.add_argument("--plot", type=new_png, default=default, help=about)


def compare(train: Callable[[str], Run], title: str, path: Path) -> None:
    """`train` takes "stock" or "patched"."""
    runs = {}
    for name in STYLES:
        # A process each, so that neither run inherits the other's peak of memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(train, name).result()
    for name, run in runs.items():
        print(
            f"{name}: held-out loss {run.held_out[0]:.4f} to {run.held_out[1]:.4f}, "
            f"{run.seconds:.2f} s a step, {run.gib:.2f} GiB at most"
        )
    gap = max(abs(a - b) for a, b in zip(*(run.losses for run in runs.values()), strict=True))
    plot(runs, title).savefig(path, dpi=120)
    print(f"The curves differ by at most {gap:.1e}. Wrote {path}")
