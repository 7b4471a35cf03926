"""An unreduced loss has PyTorch's layout, so every `view` that works on PyTorch's works on it."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import dloss
import dloss.torch as L
from tests.originals import references

SHAPE = 2, 3, 4, 5
LAYOUTS = {
    "contiguous": lambda a: a,
    "channels_last": lambda a: a.contiguous(memory_format=torch.channels_last),
    "transposed": lambda a: a.mT.contiguous().mT,
    "column-major": lambda a: a.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "cropped channels_last": lambda a: LAYOUTS["channels_last"](a.repeat(1, 1, 1, 2))[..., :5],
    "expanded scalar": lambda a: a[0, 0, 0, 0].expand_as(a),
    "expanded mask": lambda a: a[:, :1].contiguous().expand_as(a),
    "expanded classes": lambda a: a[:1, :, :1, :1].contiguous().expand_as(a),
    "expanded channels_last": lambda a: LAYOUTS["channels_last"](a)[:, :, :1].expand_as(a),
    "expanded transposed": lambda a: LAYOUTS["transposed"](a)[:, :1].expand_as(a),
}
BROADCAST = {
    "scalar": lambda a: a[0, 0, 0, 0],
    "mask": lambda a: a[:, :1].contiguous(),
    "classes": lambda a: a[0, :, :1, :1].contiguous(),
    "transposed image": lambda a: LAYOUTS["transposed"](a)[0, 0],
    "channels_last sample": lambda a: LAYOUTS["channels_last"](a)[:1],
    "expanded image": lambda a: a[0, 0, :1].expand(4, 5),
}
ALL_LAYOUTS = LAYOUTS | BROADCAST
LOSSES = {
    "bce": (L.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits, {}),
    "weighted bce": (
        L.binary_cross_entropy_with_logits,
        F.binary_cross_entropy_with_logits,
        {"weight": LAYOUTS["transposed"](torch.linspace(1, 2, 20).view(4, 5))},
    ),
    "focal": (L.sigmoid_focal_loss, references.sigmoid_focal_loss, {}),
    "kl_div": (L.kl_div, F.kl_div, {}),
    "kl_div of logs": (L.kl_div, F.kl_div, {"log_target": True}),
}
ROUTES = {
    "eager": lambda f: f,
    "compile": lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
    "vmap": lambda f: lambda x, y: torch.vmap(f, (0, None))(x[None], y)[0],
}


def strides(a):
    """No view depends on the stride of an axis of size 1."""
    return [stride for stride, size in zip(a.stride(), a.shape, strict=True) if size != 1]


def assert_like_pytorch(loss, route, layouts, shape=SHAPE):
    ours, theirs, options = LOSSES[loss]
    values = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    x, y = (ALL_LAYOUTS[name](a) for name, a in zip(layouts, values, strict=True))
    x = x.detach().requires_grad_()
    got = ROUTES[route](lambda x, y: ours(x, y, reduction="none", **options))(x, y)
    wanted = theirs(x, y, reduction="none", **options)
    assert strides(got) == strides(wanted), layouts
    torch.testing.assert_close(got, wanted)
    g = 2 + torch.arange(got.numel()).cos().view(got.shape)
    torch.testing.assert_close(*(torch.autograd.grad(a, x, g) for a in (got, wanted)))


@pytest.mark.parametrize(
    ("route", "backend"),
    [
        ("eager", "formula"),
        ("vmap", "auto"),
        # Each pair of layouts is another kernel to compile.
        pytest.param("eager", "auto", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("loss", LOSSES)
def test_every_pair_of_layouts(loss, route, backend):
    names = ALL_LAYOUTS if loss.startswith("kl_div") else LAYOUTS
    # An axis of size 1 takes part in PyTorch's sort of the strides, and can move the others.
    for shape, *layouts in itertools.product([SHAPE, (1, *SHAPE[1:])], names, names):
        with dloss.backend(backend):
            assert_like_pytorch(loss, route, layouts, shape)


@pytest.mark.parametrize("route", ["eager", "compile"])
@pytest.mark.parametrize(
    ("loss", "target"),
    [("bce", "contiguous"), ("bce", "expanded mask"), ("kl_div", "expanded image")],
)
def test_the_kernels_with_a_channels_last_input(loss, target, route):
    torch.compiler.reset()
    assert_like_pytorch(loss, route, ("channels_last", target))


@pytest.mark.parametrize("target", ["expanded mask", "mask", "transposed image"])
def test_an_export_keeps_its_batch_size_free(target):
    class Loss(torch.nn.Module):
        def forward(self, x, y):
            return L.kl_div(x, ALL_LAYOUTS[target](y), reduction="none")

    def arrays(batch):
        x, y = torch.rand(2, batch, *SHAPE[1:], generator=torch.Generator().manual_seed(0))
        return LAYOUTS["channels_last"](x), y.clone()

    sizes = [{0: torch.export.Dim("batch")}] * 2
    program = torch.export.export(Loss(), arrays(7), dynamic_shapes=sizes)
    x, y = arrays(3)
    got, wanted = program.module()(x, y), F.kl_div(x, ALL_LAYOUTS[target](y), reduction="none")
    assert strides(got) == strides(wanted)
    torch.testing.assert_close(got, wanted)
