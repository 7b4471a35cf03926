"""The PyTorch operators, as `tests.contract` takes a front end."""

import numpy as np
import torch

import dloss.torch as L
from dloss.core.checks import dtype_of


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
    function, leaves = getattr(L, operator), [tensors.pop(name).requires_grad_() for name in wrt]
    return lambda *leaves: function(**tensors, **dict(zip(wrt, leaves, strict=True))), leaves


def front(operator, arguments, upstream, wrt, device="cpu", wrap=lambda function: function):
    function, leaves = bound(operator, arguments, wrt, device)
    value = wrap(function)(*leaves)
    gradients = torch.autograd.grad(value, leaves, to_torch(upstream, device))
    for name, leaf in zip(wrt, leaves, strict=True):
        np.testing.assert_array_equal(to_numpy(leaf).astype(float), arguments[name].astype(float))
    return to_numpy(value), [to_numpy(gradient) for gradient in gradients]
