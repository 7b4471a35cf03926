"""Checks against an operator's definition."""

import functools

import pytest
import torch
import torch.nn.functional as F

from dloss.testing import UsageError, assert_gradients, check_gradients


def kernel(forward, backward):
    """A function with `forward`'s value and signature, and `backward`'s gradients."""

    @functools.wraps(forward)
    def fn(*args, **options):
        with torch.no_grad():
            value = forward(*args, **options)
        backward_only = backward(*args, **options)
        return value + (backward_only - backward_only.detach()).nan_to_num(0)

    return fn


def entropy(logits, labels, weight=None, ignore_index=-1, smoothing=0.0):
    options = dict(ignore_index=ignore_index, label_smoothing=smoothing, reduction="sum")
    return F.cross_entropy(logits, labels, weight, **options)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["binary_cross_entropy_with_logits", "cross_entropy"])
def test_lost_accuracy_is_a_warning(name, dtype):
    report = assert_gradients(getattr(F, name), like=name, dtype=dtype)
    assert any(w.cause == "loss of accuracy" for w in report.warnings)


def test_strict_fails_on_warnings():
    report = check_gradients(F.cross_entropy, like="cross_entropy", strict=True)
    assert "loss of accuracy" in [f.cause for f in report.findings] and not report.warnings


@pytest.mark.parametrize(
    ("fn", "like"),
    [
        (entropy, "cross_entropy"),
        (lambda x, y: -x.log_softmax(1).gather(1, y[:, None]), "cross_entropy"),
        (lambda x, y: -x.log_softmax(1)[torch.arange(len(y)), y].mean(), "cross_entropy"),
        (lambda *a, **k: F.nll_loss(*a, **k), "nll_loss"),
        (torch.nn.CrossEntropyLoss(reduction="sum"), "cross_entropy"),
        (functools.partial(F.cross_entropy, label_smoothing=0.2, reduction="sum"), "cross_entropy"),
        (lambda h, weight, y: F.cross_entropy(h @ weight.T, y), "linear_cross_entropy"),
        (F.dropout, "dropout"),
        (lambda x: F.dropout(x, 0.2), "dropout"),
    ],
)
def test_signatures(fn, like):
    assert_gradients(fn, like=like, framework="torch")


@pytest.mark.parametrize(
    ("backward", "case"),
    [
        (lambda x, y, weight=None, **k: entropy(x, y, **k), "class weights"),
        (lambda x, y, smoothing=0, **k: entropy(x, y, **k), "label smoothing"),
        (lambda x, y, **k: entropy(x, y.clamp(min=0), **k), "ignored rows"),
        (lambda x, y, **k: entropy(x.clamp(-50, 50), y, **k), "tails"),
        (lambda x, y, **k: entropy(x[:128], y[:128], **k), "ragged sizes"),
        (lambda x, y, **k: entropy(x, y, **k) * 1.0005, "reduction"),
    ],
)
def test_each_hard_input_shows_its_fault(backward, case):
    report = check_gradients(kernel(entropy, backward), like="cross_entropy", framework="torch")
    assert any(f.input == "logits" and f.case.startswith(case) for f in report.findings), report


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x, p, training: F.dropout(x, p, True), "wrong formula"),
        (lambda x, p: x * (torch.rand_like(x) < p) / (1 - p), "wrong mask"),
        (lambda x, p: x * (torch.rand_like(x) > p), "constant factor"),
    ],
)
def test_dropout_faults(fn, cause):
    report = check_gradients(fn, like="dropout", framework="torch")
    assert report.findings[0].input == "value", report
    assert cause in [f.cause for f in report.findings], report


def test_a_missing_gradient_matters_where_it_is_owed():
    def bce(x, y):
        return F.binary_cross_entropy_with_logits(x, y.detach())

    assert "missing gradient" in [w.cause for w in assert_gradients(bce, like="bce").warnings]
    assert not check_gradients(bce, like="bce", wrt=["y"]).ok
    (finding,) = check_gradients(lambda x, t: F.kl_div(x, t.detach()), like="kl_div").findings
    assert (finding.input, finding.cause) == ("t", "missing gradient")


def test_given_inputs_are_compared_too():
    def fn(x, y):
        return F.nll_loss(x, y) * (1 + (len(y) == 77))

    args = torch.randn(77, 3), torch.randint(3, (77,))
    assert_gradients(fn, like="nll_loss")
    assert "the given inputs" in check_gradients(fn, *args, like="nll_loss").findings[0].case


def test_given_labels_may_come_first():
    args = torch.tensor([0, 2]), torch.randn(2, 3)
    assert_gradients(lambda target, input: F.nll_loss(input, target), *args, like="nll_loss")


def test_a_dropouts_given_inputs_are_compared_unless_they_hold_a_zero():
    def fn(x):
        return F.dropout(x, 0.2) * (1 + (len(x) == 77))

    (finding,) = check_gradients(fn, torch.randn(77), like="dropout").findings
    assert "the given inputs" in finding.case and finding.got == pytest.approx(2 * finding.expected)
    assert_gradients(F.dropout, torch.randn(77), 0.6, like="dropout")
    report = assert_gradients(fn, torch.arange(77.0), like="dropout")
    assert report.notes[0].startswith("left out the given inputs")


def test_exceptions_and_wrong_calls():
    def blocks(x, y):
        return F.nll_loss(x.view(len(y), 11), y)

    (finding,) = check_gradients(blocks, like="nll_loss").findings
    assert finding.cause == "exception" and finding.case.startswith("ragged")
    with pytest.raises(UsageError, match="'block'"):
        check_gradients(lambda x, y, block: x, like="nll_loss", framework="torch")
