"""Train one model twice, on dloss and on PyTorch's own operators, and print both."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import dloss.torch as L

LIBRARIES = {"dloss": L, "PyTorch": F}
_TURN = 20  # steps. The two take turns, so that a busy machine slows both alike.


class Entry(NamedTuple):
    model: nn.Module
    loss: Callable[[int], Tensor]  # of the training step with this number
    score: Callable[[], str]


def race(title: str, make: Callable[[str], Entry], steps: int, rate: float) -> dict[str, nn.Module]:
    """`make` builds the entry for a library's name. Returns the trained models."""
    entries, optimizers, seconds = {}, {}, dict.fromkeys(LIBRARIES, 0.0)
    with tqdm(total=steps, desc=title, leave=False, disable=None) as progress:
        for name in LIBRARIES:
            torch.manual_seed(0)
            entries[name] = entry = make(name)
            optimizers[name] = torch.optim.Adam(entry.model.parameters(), rate, fused=True)
            entry.loss(0).backward()  # Kernels compile on their first call ever.
        for first in range(0, steps, _TURN):
            turn = range(first, min(first + _TURN, steps))
            for name, entry in entries.items():
                start = time.perf_counter()
                for step in turn:
                    optimizers[name].zero_grad()
                    entry.loss(step).backward()
                    optimizers[name].step()
                seconds[name] += time.perf_counter() - start
            progress.update(len(turn))
    print(f"{title}: {seconds['PyTorch'] / seconds['dloss']:.2f}× PyTorch's speed")
    for name, entry in entries.items():
        entry.model.eval()
        with torch.no_grad():
            print(f"    {name:8}{entry.score()}   {seconds[name]:6.2f} s", flush=True)
    return {name: entry.model for name, entry in entries.items()}
