"""What the table of cases leaves out of `distillation_loss`."""

import math

import pytest
import torch

import dloss
import dloss.torch as L
from tests.lm import close_logits
from tests.lm.calls import randn
from tests.lm.close_logits import every_divergence


@pytest.fixture(params=["auto", "formula"], autouse=True)
def _backend(request):
    with dloss.backend(request.param):
        yield


def test_the_known_small_divergence():
    student, teacher = torch.tensor([[0.0, 1, 2], [0, 1, 2 + 2**-13]])
    assert L.distillation_loss(student, teacher).item() == pytest.approx(1.659165e-9, 1e-5, 0)


@every_divergence
@pytest.mark.parametrize("classes", [3, 4500])
def test_close_logits(divergence, classes):
    close_logits.check(divergence, classes)


@every_divergence
def test_close_logits_in_float64(divergence):
    close_logits.check(divergence, 45, dtype=torch.float64)


@pytest.mark.parametrize("beta", [1e-4, 0.3, 0.999])
def test_close_logits_with_any_share(beta):
    close_logits.check("jensen_shannon", 45, beta=beta)


@every_divergence
def test_never_negative(divergence):
    teacher = 3 * randn(0, 3000, 37).float()
    nudged = torch.nextafter(teacher, teacher + randn(1, 3000, 37).round().float())
    for student in nudged, teacher + 0.1, teacher * (1 + 2**-23):
        loss = L.distillation_loss(student, teacher, divergence=divergence, reduction="none")
        assert loss.min() >= 0 and 0 < loss.max() < 1e-11


@pytest.mark.exhaustive
@every_divergence
@pytest.mark.parametrize("apart", [0.0, 2.0])
def test_higher_derivatives(divergence, apart):
    """Where the models agree the gradient is 0, but the curvature is not."""
    teacher = randn(0, 3, 4).requires_grad_()
    student = (teacher.detach() + apart * randn(1, 3, 4)).requires_grad_()
    masked = torch.tensor([0, 0, -math.inf, 0])

    def loss(student, teacher):
        return L.distillation_loss(
            student + masked, teacher + masked, divergence=divergence, temperature=0.8,
            mask=torch.tensor([True, False, True]),
        )  # fmt: skip

    options = dict(atol=1e-8, rtol=1e-6)
    assert torch.autograd.gradcheck(loss, (student, teacher), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(
        loss, (student, teacher), torch.tensor(-2.5).double().requires_grad_(), **options
    )


def test_a_class_that_only_the_student_masks_is_infinitely_far():
    student, teacher = torch.tensor([[0, 1, -math.inf], [0, 1, 2]])
    assert L.distillation_loss(student, teacher) == math.inf


def test_any_mask_dtype_and_any_layout():
    student, teacher = randn(0, 2, 2, 3, 4, 37).float()
    mask = randn(1, 2, 3, 4) > 0
    flat = L.distillation_loss(student[mask], teacher[mask])
    for dtype in torch.bool, torch.int64, torch.float64:
        loss = L.distillation_loss(student, teacher.mT.contiguous().mT, mask=mask.to(dtype))
        torch.testing.assert_close(loss, flat, rtol=1e-6, atol=0)


X = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (dict(teacher_logits=X.T), ValueError, "teacher_logits has shape"),
        (dict(teacher_logits=X.long()), TypeError, "teacher_logits has dtype"),
        (dict(student_logits=X[:, :0]), ValueError, "at least one class"),
        (dict(mask=X), ValueError, "mask has shape"),
        (dict(mask=torch.ones(2, requires_grad=True)), TypeError, "mask requires a gradient"),
        (dict(temperature=-1), ValueError, "temperature"),
        (dict(reduction="batchmean"), ValueError, "reduction"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        L.distillation_loss(**dict(student_logits=X, teacher_logits=X) | changes)
