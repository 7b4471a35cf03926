"""Each kernel is compared with the formula the first time that it runs."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import dloss
import dloss.torch as L
from dloss.gpu import passes, recording, trial
from dloss.gpu.recording import Launcher
from dloss.torch import call_cache, routes
from tests.gpu.compiling import fixed, labels, leaf
from tests.gpu.device import DEVICE
from tests.gpu.test_running import STEPS, step, tensors

STEPS = STEPS | {
    "head": lambda x, t, y: L.linear_cross_entropy(x[:, :8], t[:, :8], y),
    "half precision": lambda x, t, y: L.cross_entropy((x * t).bfloat16(), y).float(),
}
QUICK = "cross entropy", "BCE", "half precision"
every_step = pytest.mark.parametrize(
    "name", [k if k in QUICK else pytest.param(k, marks=pytest.mark.exhaustive) for k in STEPS]
)


@pytest.fixture(autouse=True)
def new_process(monkeypatch, tmp_path):
    def forget():
        for name, kind in ("_passed", set), ("_failed", dict), ("_named", dict):
            monkeypatch.setattr(passes, name, kind())
        monkeypatch.setattr(recording, "_KNOWN", {})
        monkeypatch.setattr(call_cache, "KNOWN", {})

    monkeypatch.setenv("DLOSS_CHECK_KERNELS", "1")
    monkeypatch.setenv("DLOSS_CACHE_DIR", str(tmp_path))
    forget()
    return forget


def _nothing(launch, self, *arguments):
    pass


def _fails(launch, self, *arguments):
    raise OSError("no kernel image")


def _off(launch, self, *arguments):
    """Every float that the kernel changes is 1% too large."""
    given = [a for a in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(a)]
    floats = {a.data_ptr(): a for a in given if a.is_floating_point()}.values()
    before = [a.clone() for a in floats]
    launch(self, *arguments)
    for a, old in zip(floats, before, strict=True):
        if not torch.equal(a.nan_to_num(), old.nan_to_num()):
            a.mul_(1.01)


def break_kernels(monkeypatch, fault, only=lambda kernel: True):
    launch = Launcher.__call__

    def broken(self, *arguments):
        return fault(launch, self, *arguments) if only(self.kernel) else launch(self, *arguments)

    monkeypatch.setattr(Launcher, "__call__", broken)


def as_by_default(monkeypatch):
    """The interpreter is never chosen unless it is named."""
    engine_for = routes.engine_for
    monkeypatch.setattr(routes, "engine_for", lambda _, call: engine_for("triton", call))
    return dloss.backend("auto")


def expected(name, given):
    with dloss.backend("formula"):
        return step(STEPS[name], *given)


@every_step
def test_a_pass_is_silent_draws_nothing_and_is_remembered(name, new_process, monkeypatch):
    given = tensors()
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error", category=RuntimeWarning), torch.autocast("cpu"):
        first = step(STEPS[name], *given)
    assert passes._passed and torch.equal(state, torch.get_rng_state())
    new_process()
    monkeypatch.delattr(trial, "check")
    with torch.autocast("cpu"):
        assert_close(step(STEPS[name], *given), first, rtol=0, atol=0)


@every_step
@pytest.mark.parametrize("fault", [_nothing, _off, _fails])
def test_a_wrong_kernel_gives_way_to_the_formula_with_one_warning(name, fault, monkeypatch):
    wanted = expected(name, given := tensors())
    break_kernels(monkeypatch, fault)
    with as_by_default(monkeypatch), pytest.warns(RuntimeWarning, match="Triton 3") as said:
        for _ in range(3):
            assert_close(step(STEPS[name], *given), wanted, rtol=1e-4, atol=1e-6)
    assert len(said) == 1 and not passes._passed
    with pytest.raises(RuntimeError, match="forward kernel for .* failed its first check"):
        step(STEPS[name], *given)


@pytest.mark.parametrize("fault", [_nothing, _off])
def test_a_wrong_backward_kernel_leaves_other_losses_alone(fault, monkeypatch):
    wanted = expected("cross entropy", given := tensors())
    break_kernels(monkeypatch, fault, lambda kernel: kernel.fn.__name__ == "backward")
    with as_by_default(monkeypatch), pytest.warns(RuntimeWarning, match="backward kernel") as said:
        for _ in range(2):
            assert_close(step(STEPS["cross entropy"], *given), wanted, rtol=1e-4, atol=1e-6)
    step(STEPS["BCE"], *given)
    assert len(said) == len(passes._failed) == 1


def test_no_check_runs_while_a_graph_is_captured(monkeypatch):
    monkeypatch.setattr(passes, "is_capturing", lambda device: True)
    monkeypatch.delattr(trial, "check")
    with pytest.raises(RuntimeError, match="run the step once before"):
        step(STEPS["KL"], *tensors())


LARGE = {
    "cross entropy": lambda: L.cross_entropy(leaf(8192, 131072), labels(8192)),
    "odd rows": lambda: L.cross_entropy(leaf(8, 2047, 50257).mT, labels(8, 2047)),
    "images": lambda: dloss.losses.dice_loss(leaf(8, 21, 512, 512), labels(8, 512, 512)),
    "a slice": lambda: L.kl_div(leaf(8192, 50304)[:, :50257], fixed(8192, 50257)),
    "BCE": lambda: L.binary_cross_entropy_with_logits(leaf(4096, 100_000), fixed(4096, 100_000)),
    "dropout": lambda: L.dropout(leaf(32, 2048, 4096)),
    "hsigmoid": lambda: L.hsigmoid_loss(leaf(8192, 256), labels(8192), leaf(99_999, 256)),
    "CTC": lambda: L.ctc_loss(leaf(250, 32, 5000), labels(32, 30), labels(32), labels(32)),
    "transducer": lambda: L.rnnt_loss(leaf(8, 200, 61, 1024), labels(8, 60), labels(8), labels(8)),
}


@pytest.mark.parametrize("name", LARGE)
def test_the_small_case_is_small_and_has_the_same_kernels(name, monkeypatch):
    found = []

    def shrink(framework, plan, case):
        kernels = recording.planned(plan, case.arguments()).kernels
        found.append(small := trial._smallest(case, kernels))
        assert kernels <= trial._queue(small).kernels and trial._elements(small) <= 2**22

    monkeypatch.setattr(passes, "_run", shrink)
    with torch.device("meta"):
        (value := LARGE[name]()).backward(torch.empty_like(value))
    assert len(found) >= 2


@pytest.mark.parametrize("classes", [3, 300])
def test_a_loss_of_probabilities_is_checked_on_those(classes, monkeypatch):
    loss = dloss.pointwise(lambda xp, p: -xp.log(p) - xp.log1p(-p))
    break_kernels(monkeypatch, _off)
    with pytest.raises(RuntimeError, match="differ from the formula"):
        loss(torch.rand(2, classes, device=DEVICE))


def _random(*shape):
    return (0.1 * torch.randn(shape, device=DEVICE)).requires_grad_()


def _ints(*values):
    return torch.tensor(values, device=DEVICE)


SHIFTED = dloss.rowwise(lambda xp, z, y, *, s, b: -xp.pick(xp.log_softmax(s * z + b), y))
AWKWARD = {
    "joined targets": lambda: L.ctc_loss(_random(6, 2, 4), _ints(1, 2, 3), [6, 5], [2, 1]),
    "a blank in the middle": lambda: L.ctc_loss(_random(4, 1, 20), _ints([1]), [4], [1], blank=10),
    "a gradient of 0": lambda: SHIFTED(_random(4, 5), _ints(0, 1, 2, 1), s=_random(), b=_random()),
    "one row's weights": lambda: L.cross_entropy(_random(2, 5), _ints(2, 1), _random(5).exp()),
    "overflow": lambda: dloss.pointwise(lambda xp, x: xp.log(1 + xp.exp(30 * x)))(_random(9)),
    "cancelling": lambda: dloss.pointwise(lambda xp, x: -xp.log(1 - xp.sigmoid(10 * x)))(
        _random(9)
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_right_kernel_passes_and_a_wrong_one_fails_on_awkward_losses(name, monkeypatch, tmp_path):
    AWKWARD[name]().backward()
    for record in tmp_path.glob("*.passed"):
        record.unlink()
    passes._passed.clear(), recording._KNOWN.clear(), call_cache.KNOWN.clear()
    break_kernels(monkeypatch, _off)
    with pytest.raises(RuntimeError, match="differ from the formula"):
        AWKWARD[name]()


def test_a_loss_with_a_domain_of_its_own_is_checked_on_the_callers_values(monkeypatch):
    break_kernels(monkeypatch, _off)
    with pytest.raises(RuntimeError, match="differ from the formula"):
        dloss.pointwise(lambda xp, x: xp.sqrt(x - 7))(_random(40) + 9)
