"""Write `data/second/`, as commit 4d8e8d3 did. Never write its files again.

PYTHONPATH=<a checkout of that commit>/src python -m tests.released.write_second
"""

import os

import numpy as np
import torch

import dloss.transformers
from tests.released import uses


def patched_model():
    """It has run, so its head has a hook, and it has given its warning."""
    model = torch.load(uses.DATA / "stock_llama.pickle", weights_only=False)
    dloss.transformers.patch(model, always=True)(uses.TOKENS).logits.cumsum(-1)
    torch.save(model, uses.DATA / "second" / "patched_llama.pickle")


if __name__ == "__main__":
    (uses.DATA / "second").mkdir()
    os.chdir(uses.DATA / "second")
    torch.manual_seed(0)
    module = uses.Custom()
    torch.save(module, "module.pickle")
    torch.save(module.state_dict(), "state.pt")
    torch.save(torch.fx.symbolic_trace(module.huffman), "traced.pickle")
    program = torch.export.export(module, (uses.X, uses.LABELS))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's paths.
    torch.export.save(program, "program.pt2")
    results = {"custom": uses.run(module), "head": uses.run(module.huffman)}
    arrays = {f"{name}.{i}": a for name, each in results.items() for i, a in enumerate(each)}
    np.savez_compressed("results.npz", **arrays)
    patched_model()
