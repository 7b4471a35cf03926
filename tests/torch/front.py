"""The PyTorch operators, as `tests.contract` takes a front end."""

from types import SimpleNamespace

import numpy as np
import torch

import dloss.torch as L
from dloss.core.checks import dtype_of
from tests.contract import side_by_side


def to_torch(a, device="cpu"):
    if not isinstance(a, np.ndarray):
        return a
    if a.dtype.name == "bfloat16":
        return torch.tensor(a.astype(np.float32), dtype=torch.bfloat16, device=device)
    return torch.tensor(a, device=device)


def to_numpy(a):
    return a.detach().to_dense().double().cpu().numpy().astype(dtype_of(a))


def bound(operator, arguments, wrt, device="cpu"):
    """The operator as a function of the tensors `wrt`, and those as leaves."""
    tensors = {name: to_torch(a, device) for name, a in arguments.items()}
    leaves = [tensors.pop(name).requires_grad_() for name in wrt]
    if "chunk_size" in tensors:
        tensors["options"] = SimpleNamespace(batch_chunk_size=tensors.pop("chunk_size"))

    def function(*leaves):
        value = getattr(L, operator)(**tensors, **dict(zip(wrt, leaves, strict=True)))
        return side_by_side(torch.cat, value) if operator == "linear_log_probs" else value

    return function, leaves


def front(operator, arguments, upstream, wrt, device="cpu", wrap=lambda function: function):
    function, leaves = bound(operator, arguments, wrt, device)
    value = wrap(function)(*leaves)
    gradients = torch.autograd.grad(value, leaves, to_torch(upstream, device))
    for name, leaf in zip(wrt, leaves, strict=True):
        np.testing.assert_array_equal(to_numpy(leaf).astype(float), arguments[name].astype(float))
    return to_numpy(value), [to_numpy(gradient) for gradient in gradients]
