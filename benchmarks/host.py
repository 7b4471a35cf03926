"""Time what a GPU step costs the host, without a GPU: python -m benchmarks.host

The Triton back end runs on tiny CPU tensors, and its kernels are not started. So this has Python's
and PyTorch's share of a step, and lacks the driver's few microseconds for each launch.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F

import dloss
import dloss.torch as L
from benchmarks import timing
from benchmarks.steps import torch_step
from tests.gpu.compiling import replace_launches


def _unfused(x: Any, w: Any, labels: Any) -> Any:
    return F.cross_entropy(F.linear(x, w), labels)


def main() -> None:
    x, w = (torch.randn(rows, 4, requires_grad=True) for rows in (16, 8))
    labels = torch.arange(16) % 4
    cases = {
        "cross_entropy": (L.cross_entropy, F.cross_entropy, (x, labels), 90),
        "linear_cross_entropy": (L.linear_cross_entropy, _unfused, (x, w, labels), 300),
    }
    os.environ["DLOSS_CHECK_KERNELS"] = "0"
    replace_launches(90, lambda *_: None)
    with dloss.backend("triton"):
        for name, (ours, theirs, args, most) in cases.items():
            ms = timing.medians({"dloss": torch_step(ours, *args), "": torch_step(theirs, *args)})
            took, eager = (1e3 * a for a in ms.values())
            verdict = "met" if took <= most else "MISSED"
            print(f"{name:22}{took:5.0f} µs (target {most}, {verdict}); eager {eager:.0f} µs")


if __name__ == "__main__":
    main()
