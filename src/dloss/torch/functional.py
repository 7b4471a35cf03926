"""The operators as functions."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.core.errors import BadType, BadValue
from dloss.losses import bce, distillation, focal, nll
from dloss.losses import cross_entropy as _cross_entropy
from dloss.losses import kl_div as _kl_div
from dloss.ops import dropout as _dropout
from dloss.ops import hsigmoid
from dloss.ops.dropout import seed_words
from dloss.ops.hsigmoid.tree import Tree
from dloss.torch import distributed, fallback, private, routes
from dloss.torch.bridge import bind_and_run_loss, register, run, run_loss
from dloss.torch.custom import run_loss_function
from dloss.torch.host import FLOATS
from dloss.torch.layouts import in_pytorchs_layout
from dloss.torch.overrides import dispatch, overridden
from dloss.torch.schedules import number, with_rate
from dloss.torch.trees import links_on

register(bce.OP, _cross_entropy.OP, nll.OP, _kl_div.OP, distillation.OP, hsigmoid.OP, _dropout.OP)


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return "mean" if reduction == "elementwise_mean" else reduction
    return fallback.legacy_reduction(size_average, reduce)


@fallback.scripted_as(fallback.binary_cross_entropy_with_logits)
@described()
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    normalize: bool = False,
) -> Tensor:
    """Binary cross entropy of logits.

    Examples:
        >>> import dloss.torch as L
        >>> x = torch.tensor([20.0], requires_grad=True)
        >>> L.binary_cross_entropy_with_logits(x, torch.ones(1)).backward()
        >>> x.grad  # PyTorch gives 0.
        tensor([-2.0612e-09])
    """
    if overridden(input, target, weight, pos_weight):
        return dispatch(binary_cross_entropy_with_logits, locals())
    reduction = _reduction(size_average, reduce, reduction)

    def loss_of(x: Tensor) -> Tensor:
        args = x, target, weight, reduction, pos_weight, ignore_index, normalize
        return bind_and_run_loss(bce.bind, *args)

    return in_pytorchs_layout(loss_of, input, target) if reduction == "none" else loss_of(input)


@described()
def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """Binary cross entropy that weighs hard examples more, with torchvision's signature.

    Examples:
        >>> import dloss.torch as L
        >>> L.sigmoid_focal_loss(torch.tensor([-2.0, 2.0]), torch.ones(2), reduction="sum")
        tensor(0.4130)
    """
    if overridden(inputs, targets):
        return dispatch(sigmoid_focal_loss, locals())
    focal.check_pair(("inputs", "targets"), inputs, targets)

    def loss_of(x: Tensor) -> Tensor:
        return run_loss_function(
            focal.of(("inputs", "targets"), x, targets, alpha, gamma, reduction)
        )

    return in_pytorchs_layout(loss_of, inputs, targets) if reduction == "none" else loss_of(inputs)


@fallback.scripted_as(F.cross_entropy)
@described()
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross entropy of logits, against labels or probabilities.

    The logits may be a DTensor that is sharded by class.

    Examples:
        >>> import dloss.torch as L
        >>> logits = torch.tensor([[20.0, 0.0, 0.0]], requires_grad=True)
        >>> L.cross_entropy(logits, torch.tensor([0])).backward()
        >>> logits.grad[0, 0]  # PyTorch gives 0.
        tensor(-4.1223e-09)
    """
    if overridden(input, target, weight):
        return dispatch(cross_entropy, locals())
    reduction = _reduction(size_average, reduce, reduction)
    args = input, target, weight, ignore_index, reduction, number(label_smoothing)
    return bind_and_run_loss(_cross_entropy.bind, *args)


@fallback.scripted_as(F.nll_loss)
@described()
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Negative log likelihood of labels.

    Examples:
        >>> import dloss.torch as L
        >>> L.nll_loss(torch.tensor([[-1.0, -2.0], [-3.0, -4.0]]), torch.tensor([1, 0]))
        tensor(2.5000)
    """
    if overridden(input, target, weight):
        return dispatch(nll_loss, locals())
    reduction = _reduction(size_average, reduce, reduction)
    return bind_and_run_loss(nll.bind, input, target, weight, ignore_index, reduction)


@fallback.scripted_as(F.kl_div)
@described()
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """Kullback-Leibler divergence from log-probabilities.

    Examples:
        >>> import dloss.torch as L
        >>> log_probs, target = torch.full((1, 2), 0.5).log(), torch.tensor([[0.0, 1.0]])
        >>> L.kl_div(log_probs, target, reduction="batchmean")
        tensor(0.6931)
    """
    if overridden(input, target):
        return dispatch(kl_div, locals())
    reduction = _reduction(size_average, reduce, reduction)

    def loss_of(x: Tensor) -> Tensor:
        return bind_and_run_loss(_kl_div.bind, x, target, reduction, log_target)

    if reduction == "none":
        return in_pytorchs_layout(loss_of, input, target, broadcast=True)
    return loss_of(input)


@described()
def distillation_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    *,
    divergence: str = "forward_kl",
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    beta: float = 0.5,
) -> Tensor:
    """A divergence between a student's and a teacher's softmax.

    Examples:
        >>> import dloss.torch as L
        >>> student, teacher = torch.tensor([0.0, 1, 2]), torch.tensor([0, 1, 2 + 2**-13])
        >>> f"{L.distillation_loss(student, teacher):.3e}"
        '1.659e-09'
    """
    if overridden(student_logits, teacher_logits, mask):
        return dispatch(distillation_loss, locals())
    args = student_logits, teacher_logits, mask, divergence, number(temperature), reduction
    return bind_and_run_loss(distillation.bind, *args, number(beta))


@described()
def hsigmoid_loss(
    input: Tensor,
    target: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    tree: Tree | None = None,
    path_table: Tensor | None = None,
    path_code: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    clip: float | None = None,
    sparse: bool = False,
) -> Tensor:
    """Hierarchical sigmoid: a loss over C classes at a cost of log C.

    `HSigmoid` is the layer that holds the weights and the tree.

    Examples:
        >>> import dloss.torch as L
        >>> x, weight = torch.ones(1, 8), torch.zeros(3, 8)  # 3 nodes tell 4 classes apart.
        >>> torch.exp(-L.hsigmoid_loss(x, torch.tensor([2]), weight))
        tensor(0.2500)
    """
    if overridden(input, target, weight, bias):
        return dispatch(hsigmoid_loss, locals())
    call = hsigmoid.bind(
        input, target, weight, bias, tree, path_table, path_code,
        ignore_index, reduction, number(clip), sparse, lambda tree: links_on(tree, input),
    )  # fmt: skip
    return run_loss(call)


def _needs_stock(input: Tensor, p: float, training: bool, mode: str, seed: int | None) -> bool:
    """Whether PyTorch's dropout must run: for a tensor that only it takes, or for its tools."""
    if input.is_nested or input.layout != torch.strided:
        if training and seed is not None:
            raise BadType("seed needs a dense input, not a nested or a sparse one")
        return True
    if input.dtype not in FLOATS:
        draws = training and p != 0 and p != 1
        return input.is_quantized or (mode == _dropout.MODES[0] and not draws)
    exporting = torch.compiler.is_compiling() and routes.exporting_to_pytorch()
    return exporting and seed is None and not isinstance(p, Tensor)


@fallback.scripted_as(fallback.dropout)
@described()
def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    mode: str = "upscale_in_train",
    axis: int | Sequence[int] | None = None,
    seed: int | None = None,
) -> Tensor:
    """Zero elements at random.

    Examples:
        >>> import dloss.torch as L
        >>> L.dropout(torch.ones(100), p=0.5, seed=7).unique()
        tensor([0., 2.])
    """
    if overridden(input):
        return dispatch(dropout, locals())
    if isinstance(input, Tensor) and _needs_stock(input, p, training, mode, seed):
        axes = [axis] if isinstance(axis, int) else axis
        p = checks.check_number("p", p, 0, 1)
        return fallback.dropout(input, p, bool(training), bool(inplace), mode, axes)
    traced = isinstance(rate := number(p), checks.Traced)
    call = _dropout.bind(
        input, 0.5 if traced else rate, training, mode, axis, lambda: _key_for(input, seed)
    )
    if _dropout.is_identity(call):
        return input
    if traced:
        call = with_rate(call, rate, training, mode)
    if type(input) is not Tensor and distributed.any_distributed([input]):
        output = distributed.dropout(call, seeded=seed is not None)
        return input.copy_(output) if inplace else output
    if inplace and routes.is_concrete(input) and _dropout.repeats(input.shape, input.stride()):
        raise BadValue(
            f"inplace=True needs elements that share no memory; strides are {input.stride()}"
        )
    return run(call, inplace)


def _draw(like: Tensor) -> Tensor:
    """Inductor would replace the plain overload, and lose what a checkpoint has marked on it."""
    return torch.ops.aten.randint.generator(2**32, [2], generator=None, device=like.device)


def _key_for(like: Tensor, seed: int | None) -> Tensor:
    if seed is None and torch.compiler.is_dynamo_compiling() and private.may_recompute():
        # Only for a checkpoint's draws does the compiler bring back the generator's state.
        return checkpoint(_draw, like, use_reentrant=False)
    if seed is None:
        return torch.randint(2**32, (2,), device=like.device)
    low, high = seed_words(seed)
    if like.is_cpu:
        return torch.tensor([low, high], device=like.device)
    # This copies nothing from the host, so a CUDA graph can capture it.
    return torch.arange(2, device=like.device) * (high - low) + low
