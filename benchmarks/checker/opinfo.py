"""Check every differentiable operator of PyTorch's OpInfo database, on its own samples."""

import functools
import random
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from benchmarks.checker import sweep

MOST = 2000  # elements in a sample


def _tensors(sample: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves([sample.input, sample.args, sample.kwargs])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _sample(op: Any, dtype: torch.dtype) -> Any:
    """One at random, with more than one element if there is such. Each dtype draws its own."""
    torch.manual_seed(0)
    samples: dict[bool, list[Any]] = {True: [], False: []}
    for sample in op.sample_inputs("cpu", dtype, requires_grad=True):
        sizes = [t.numel() for t in _tensors(sample) if t.requires_grad]
        if sizes and min(sizes) > 0:
            samples[1 < sum(sizes) <= MOST].append(sample)
    return random.Random(f"{op.name} {dtype}").choice(samples[True] or samples[False] or [None])


def call(op: Any, dtype: torch.dtype) -> tuple[Any, list[torch.Tensor]]:
    """The operator as PyTorch's own gradient tests wrap it, as a function of every tensor."""
    if (sample := _sample(op, dtype)) is None:
        return None, []
    leaves, tree = pytree.tree_flatten([sample.input, sample.args, sample.kwargs])

    def fn(*tensors: torch.Tensor) -> Any:
        each = iter(tensors)
        filled = [next(each) if isinstance(a, torch.Tensor) else a for a in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, tree)
        result = op.gradcheck_wrapper(op.op, first, *args, **kwargs)
        parts = pytree.tree_leaves(sample.output_process_fn_grad(result))
        parts = [a for a in parts if isinstance(a, torch.Tensor)]
        return [torch.view_as_real(a.resolve_conj()) if a.is_complex() else a for a in parts]

    return fn, _tensors(sample)


def _job(op: Any, dtype: torch.dtype) -> sweep.Row:
    fn, args = call(op, dtype)
    return sweep.checked(fn, *args) if fn else {"status": "no sample"}


def jobs() -> sweep.Jobs:
    for dtype in torch.float32, torch.float64:
        for op in op_db:
            if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"):
                name = f"{op.full_name} {str(dtype).removeprefix('torch.')}"
                yield name, functools.partial(_job, op, dtype)


if __name__ == "__main__":
    sweep.main(jobs)
