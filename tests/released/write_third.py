"""Write `data/third/`, as version 0.3.0 did. Never write its files again.

PYTHONPATH=<a checkout of that version>/src python -m tests.released.write_third
"""

import os

import numpy as np
import torch

import dloss.torch as L
import dloss.transformers
from tests.released import uses

if __name__ == "__main__":
    (uses.DATA / "third").mkdir()
    os.chdir(uses.DATA / "third")
    torch.manual_seed(0)
    module = uses.Rows()
    np.savez_compressed("results.npz", **{f"rows.{i}": a for i, a in enumerate(uses.run(module))})

    program = torch.export.export(module, (uses.X, uses.LABELS))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's paths.
    torch.export.save(program, "program.pt2")

    L.defer(module.head)
    torch.save(module, "module.pickle")

    model = torch.load(uses.DATA / "stock_llama.pickle", weights_only=False)
    dloss.transformers.patch(model, always=True)(uses.TOKENS).logits.cumsum(-1)
    torch.save(model, "patched_llama.pickle")
