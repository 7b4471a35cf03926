"""Fine-tune distilgpt2 on a text, patched and stock, and plot loss, step time and peak memory."""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from transformers import AutoModelForCausalLM

from dloss.transformers import patch
from examples.tokens import make_parser, token_batches

STYLES = {
    "stock": {"color": "#9a9a9a", "linewidth": 5},
    "patched": {"color": "#1f5fbf", "linewidth": 1.5},
}


class Run(NamedTuple):
    losses: list[float]
    held_out: list[float]  # before and after
    seconds: float
    gib: float


def train(name: str, source: str, rate: float, batches: torch.Tensor, held: torch.Tensor) -> Run:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if name == "patched":
        patch(model)  # the only difference between the two runs

    @torch.no_grad()
    def evaluate() -> float:
        return model.eval()(held, labels=held).loss.item()

    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    before, losses, times = evaluate(), [], []
    model.train()
    torch.manual_seed(0)
    for step, ids in enumerate(batches, 1):
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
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


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--plot", type=Path, default="finetune.png", help="a new PNG file")
    args = parser.parse_args()
    if args.plot.exists() or not args.plot.parent.is_dir() or args.plot.suffix != ".png":
        parser.error(f"--plot must name a new .png file in an existing folder, got {args.plot}")
    data, runs = token_batches(parser, args), {}
    for name in STYLES:
        # A process each, so that neither run inherits the other's peak of memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(train, name, args.model, args.rate, *data).result()
    for name, run in runs.items():
        print(
            f"{name}: held-out loss {run.held_out[0]:.4f} to {run.held_out[1]:.4f}, "
            f"{run.seconds:.2f} s a step, {run.gib:.2f} GiB at most"
        )
    gap = max(abs(a - b) for a, b in zip(*(run.losses for run in runs.values()), strict=True))
    plot(runs, f"{args.model}, {args.batch}×{args.length} tokens a step").savefig(
        args.plot, dpi=120
    )
    print(f"The curves differ by at most {gap:.1e}. Wrote {args.plot}")


if __name__ == "__main__":
    main()
