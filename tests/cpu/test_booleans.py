"""Any byte but 0 is true. Pillow's 1-bit images hold 255."""

import numpy as np
import pytest
import torch

import dloss
from tests.jax.front import front as jax
from tests.numpy.front import front as numpy
from tests.onnx.front import front as onnx
from tests.paddle.front import bridge as paddle
from tests.torch.front import front as pytorch

R = np.random.default_rng(0)
X = R.standard_normal((3, 37)).astype(np.float32)
FLAGS = R.choice(np.uint8([0, 0, 1, 2, 128, 255]), X.shape).view(bool)
FLAGS.view(np.uint8)[:, 0] = 255, 0, 2
LABELS = np.array([0, 5, 0])
CALLS = {
    "binary_cross_entropy_with_logits": dict(
        input=X, target=FLAGS, weight=FLAGS[:, :1], pos_weight=FLAGS[2], ignore_index=2
    ),
    "cross_entropy": dict(input=X, target=LABELS, weight=FLAGS[0], label_smoothing=0.1),
    "nll_loss": dict(input=X, target=LABELS, weight=FLAGS[0], reduction="sum"),
    "kl_div": dict(input=X, target=FLAGS),
    "distillation_loss": dict(student_logits=X, teacher_logits=-X, mask=FLAGS[:, 0]),
    "hsigmoid_loss": dict(
        input=X, target=None, weight=X, path_table=R.integers(3, size=X.shape), path_code=FLAGS
    ),
}
BCE = "binary_cross_entropy_with_logits"
WAYS = [(numpy, backend, operator) for backend in ("cpu", "formula") for operator in CALLS]
WAYS += [(front, "cpu", BCE) for front in (pytorch, jax, paddle)]
WAYS += [(front, "formula", BCE) for front in (pytorch, jax, paddle, onnx)]


@pytest.mark.parametrize(
    ("front", "backend", "operator"), WAYS, ids=lambda a: getattr(a, "__module__", a)
)
def test_any_nonzero_byte_is_one(front, backend, operator, monkeypatch):
    monkeypatch.setattr(torch, "tensor", lambda a, device: torch.from_numpy(a))  # Keep the bytes.
    arguments = CALLS[operator]
    plain = {
        name: a.view(np.uint8) != 0 if getattr(a, "dtype", None) == "bool" else a
        for name, a in arguments.items()
    }
    g, wrt = np.array(-1.7, np.float32), [next(iter(arguments))]
    with dloss.backend(backend):
        (value, (dx,)), (true, (true_dx,)) = (
            front(operator, a, g, wrt) for a in (arguments, plain)
        )
    assert true_dx.any()
    np.testing.assert_array_equal(value, true)
    np.testing.assert_array_equal(dx, true_dx)
