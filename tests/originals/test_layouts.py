"""An unreduced loss has PyTorch's layout on every route, and not only in eager mode."""

import pytest
import torch
import torch.nn.functional as F

import dloss.torch as L

ROUTES = {
    "kernels": lambda f: f,
    "compile": lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
    "vmap": lambda f: lambda x, y: torch.vmap(f, (0, None))(x[None], y)[0],
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_channels_last_input_and_a_contiguous_target_give_a_loss_to_view(route):
    def rows(module):
        return lambda x, y: module.binary_cross_entropy_with_logits(x, y, reduction="none").view(
            2, -1
        )

    x, y, g = torch.rand(3, 2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    losses = [ROUTES[route](rows(L))(x, y), rows(F)(x, y)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(a, x, g.view(2, -1) - 0.5) for a in losses))
