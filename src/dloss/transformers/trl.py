"""Give TRL's trainers their token statistics and distillation loss from dloss.

Each trainer builds its loss and metrics on one call, which takes hidden states and a head's
weights. Only that call is replaced. Where the SFT trainer reads `outputs.logits` instead, they are
deferred.
"""

import functools
import importlib.util
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dloss import backend
from dloss.core import usage
from dloss.torch import linear_distillation_loss, linear_log_probs, linear_map
from dloss.torch.deferred.sources import note_fallback, warn
from dloss.transformers.hooks import is_patched, patch, unpatch

_TESTED = "trl>=1.20,<1.22"
_LOG_PROBS, _DIVERGENCE = "_ChunkedLogProbFunction", "_chunked_divergence_loss"
_COMPACTS = "_use_triton"
_OUTPUTS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
_KLS = {0.0: "forward_kl", 1.0: "reverse_kl"}  # by TRL's beta
_undo = ExitStack()


class _Unsupported(Exception):
    """Why a call is left to TRL."""


def _head(
    weight: Tensor, bias: Tensor | None, scale: float, vocab_size: int | None
) -> tuple[Tensor, Tensor | None]:
    """The rows that are scored. A padded head has more."""
    if hasattr(weight, "ds_id"):
        raise _Unsupported("DeepSpeed frees the head's weight before the backward pass")
    if not 0 < scale < math.inf:
        raise _Unsupported("the scale of the logits is not positive")
    if vocab_size in (None, len(weight)):  # A slice would copy the gradient.
        return weight, bias
    return weight[:vocab_size], None if bias is None else bias[:vocab_size]


def _mean_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, cap: float | None
) -> Tensor:
    if cap is None:  # The mean of the classes' logits is the logit of their mean.
        mean = (hidden * weight.mean(0, dtype=torch.float32)).sum(-1)
        return scale * (mean if bias is None else mean + bias.float().mean())

    def capped(logits: Tensor) -> Tensor:
        return cap * logits.float().mul_(scale / cap).tanh_().mean(-1)

    return linear_map(capped, hidden, weight, bias=bias)


def _statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: Sequence[str],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """TRL's arguments. The results are `_OUTPUTS`, or None if not asked for, then the scores."""
    if unknown := set(outputs) - set(_OUTPUTS):
        raise _Unsupported(f"dloss does not know {', '.join(sorted(unknown))}")
    if support_ids is not None or score_ids is not None:
        raise _Unsupported("it is given sets of tokens")
    scale = logit_scale / temperature
    weight, bias = _head(weight, bias, scale, vocab_size)
    cap = final_logit_softcapping and final_logit_softcapping / temperature

    def log_probs(power: int) -> Any:
        options: Any = {"logit_scale": power * scale, "softcap": cap and power * cap}
        return linear_log_probs(hidden, weight, targets, linear_bias=bias, **options)

    first = log_probs(1)
    found = {"entropy": first.entropy.float(), "is_top1": first.argmax == targets}
    with torch.no_grad():
        if "log_sum_sq_probs" in outputs:
            found["log_sum_sq_probs"] = (log_probs(2).logsumexp - 2 * first.logsumexp).float()
        if "mean_logits" in outputs:
            found["mean_logits"] = _mean_logits(hidden, weight, bias, scale, cap).float()
    asked = (found[name] if name in outputs else None for name in _OUTPUTS[1:])
    return first.log_prob.float(), *asked, None


def _gathered(a: Any) -> Any:
    """FSDP2 keeps a parameter as a DTensor, while the hidden states are plain."""
    return a.full_tensor() if hasattr(a, "full_tensor") else a


def _is_half(hidden: Tensor) -> bool:
    return hidden.itemsize < 4 or torch.is_autocast_enabled(hidden.device.type)


@torch.autocast("cpu", enabled=False)
def _divergence(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None,
    student_lm_head_bias: Tensor | None,
    teacher_lm_head_bias: Tensor | None,
    student_logit_scale: float,
    teacher_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_final_logit_softcapping: float | None,
    temperature: float,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """TRL's arguments. The results are the loss, the student's summed entropy and the token count.

    TRL's per-token function lies below this one. It is not the one replaced, because a sum gets its
    gradient from the forward pass's logits, which saves two matmuls.
    """
    if beta not in _KLS and not 1e-6 <= beta <= 1 - 1e-6:
        raise _Unsupported(f"beta is {beta}")
    # TRL keeps these logits in float32: rounded to bfloat16, they would swamp the gradient of a
    # student that is near its teacher. dloss needs float32 matmuls for that, which suit only a CPU.
    hidden, teacher_hidden = student_hidden_states, teacher_hidden_states.detach()
    if not hidden.is_cpu and (_is_half(hidden) or _is_half(teacher_hidden)):
        raise _Unsupported("TRL makes float32 logits from half precision on this device")
    hidden, teacher_hidden = hidden.float(), teacher_hidden.float()
    (weight, bias), (teacher_weight, teacher_bias) = (
        _head(_gathered(w), _gathered(b), scale / temperature, vocab_size)
        for w, b, scale in (
            (student_lm_head_weight, student_lm_head_bias, student_logit_scale),
            (teacher_lm_head_weight, teacher_lm_head_bias, teacher_logit_scale),
        )
    )
    kept, cap = completion_mask != 0, student_final_logit_softcapping
    total = linear_distillation_loss(
        hidden,
        weight,
        teacher_hidden,
        teacher_weight.detach(),
        student_bias=bias,
        teacher_bias=None if teacher_bias is None else teacher_bias.detach(),
        divergence=_KLS.get(beta, "jensen_shannon"),
        beta=0.5 if beta in _KLS else beta,
        temperature=temperature,
        mask=kept,
        reduction="sum",
        dtype=torch.float32,
        student_logit_scale=student_logit_scale,
        student_softcap=cap,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping,
    )
    with torch.no_grad():
        entropy = linear_log_probs(
            hidden,
            weight,
            torch.where(kept, 0, -100),  # Any class will do, as only the entropy is read.
            linear_bias=bias,
            logit_scale=student_logit_scale / temperature,
            softcap=cap and cap / temperature,
        ).entropy
    count = kept.sum()
    divisor = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return total / torch.as_tensor(divisor, device=total.device), entropy.float().sum(), count


def _is_default(value: Any, default: Any) -> bool:
    plain = isinstance(default, (int, float, str, tuple)) and not isinstance(value, Tensor)
    return value is default or (plain and value == default)


class _Replacement:
    """Calls `ours` in place of TRL's own. Arguments are matched by name, so a release may add some.

    A call that sets an argument unknown to `ours`, or that `ours` refuses, goes to `fallback`.
    """

    def __init__(
        self, ours: Callable[..., Any], fallback: Callable[..., Any], signature: inspect.Signature
    ) -> None:
        self.ours, self.fallback, self.signature = ours, fallback, signature
        known = inspect.signature(ours).parameters
        self.unknown = [p for p in signature.parameters.values() if p.name not in known]
        self.padding: tuple[None, ...] = ()  # for the results that those arguments would ask for

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.signature.bind(*args, **kwargs)
        call.apply_defaults()
        named = dict(call.arguments)
        try:
            for parameter in self.unknown:
                if not _is_default(named.pop(parameter.name), parameter.default):
                    raise _Unsupported(f"dloss does not know its argument {parameter.name}")
            return *self.ours(**named), *self.padding
        except _Unsupported as reason:
            warn(f"dloss leaves the head to TRL, because {reason}")
        return self.fallback(*args, **kwargs)

    def verify(self, *values: Any, vocab_size: int | None) -> None:
        """Compare results and gradients on one call. `values` are in the order of `ours`."""
        named = dict(zip(inspect.signature(self.ours).parameters, values, strict=False))
        if "vocab_size" in self.signature.parameters:
            named["vocab_size"] = vocab_size
        call = self.signature.bind(**named)
        call.apply_defaults()  # An autograd function takes no keywords.
        ours, theirs = self.ours(**named), self.fallback(*call.args, **call.kwargs)
        self.padding = (None,) * (len(theirs) - len(ours))
        inputs = [a for a in values if isinstance(a, Tensor) and a.requires_grad]

        def with_gradients(*results: Tensor | None) -> Any:
            trained, random = [a for a in results if a is not None and a.requires_grad], _random()
            upstream = [random(*a.shape) for a in trained]
            return results, torch.autograd.grad(trained, inputs, upstream)

        got, expected = with_gradients(*ours, *self.padding), with_gradients(*theirs)
        torch.testing.assert_close(got, expected, rtol=1e-2, atol=1e-2)


def _random() -> Callable[..., Tensor]:
    """A seeded source of tensors that leaves the global random state alone."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32)


@contextmanager
def _plain_cpu() -> Iterator[None]:
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        backend("formula"),  # so that no kernel is compiled for this
    ):
        yield


@_plain_cpu()
def _verified_statistics(utils: ModuleType) -> _Replacement:
    """TRL does not promise to keep these internals, so compare its results with dloss's."""
    if f"{_LOG_PROBS}.apply(" not in inspect.getsource(utils.add_fused_lm_head):
        raise AttributeError(f"add_fused_lm_head does not call {_LOG_PROBS}")
    theirs, random = getattr(utils, _LOG_PROBS), _random()
    signature = inspect.signature(functools.partial(theirs.forward, None))
    replacement = _Replacement(_statistics, lambda *a, **k: theirs.apply(*a, **k), signature)
    head = [random(*shape).requires_grad_() for shape in ((12, 3), (5, 3), (5,))]
    for cap, classes in (None, None), (2.0, 4):
        options = 0.7, 8, cap, 1.3, _OUTPUTS, None, None
        replacement.verify(*head, torch.arange(12) % 4, *options, vocab_size=classes)
    return replacement


@_plain_cpu()
def _verified_divergence(module: ModuleType) -> _Replacement:
    if f"{_DIVERGENCE}(" not in inspect.getsource(module.DistillationTrainer):
        raise AttributeError(f"DistillationTrainer does not call {_DIVERGENCE}")
    theirs, random = getattr(module, _DIVERGENCE), _random()
    replacement = _Replacement(_divergence, theirs, inspect.signature(theirs))
    x, weight, bias = (random(*shape).requires_grad_() for shape in ((2, 6, 3), (5, 3), (5,)))
    arrays = x, random(2, 6, 4), weight, random(5, 4), (random(2, 6) > -0.5).long()
    for beta, count, cap, classes in (0.0, None, None, None), (0.3, 1, 2.0, 4), (1.0, 2, None, 4):
        options = beta, count, bias, random(5), 1.3, 0.8, cap, cap and 3.0, 0.7
        replacement.verify(*arrays, *options, vocab_size=classes)
    return replacement


def _deferring(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    def release(reference: weakref.ref[Any]) -> None:
        if (model := reference()) is not None:
            unpatch(model)

    @functools.wraps(compute_loss)
    def deferring(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (trainer.compute_loss_func or trainer.label_smoother) and not is_patched(trainer.model):
            _undo.callback(release, weakref.ref(patch(trainer.model, always=True)))
        return compute_loss(trainer, *args, **kwargs)

    return deferring


def _replace(owner: Any, name: str, value: Any) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def patch_trl() -> None:
    """Make TRL's trainers run their heads on dloss, in this process.

    It serves the SFT, DPO, KTO, GRPO, RLOO and distillation trainers of TRL 1.20 and 1.21, and of a
    later release whose heads give the same results. A second call changes nothing.

    Raises:
        RuntimeError: This release of TRL computes the token statistics in a way that dloss does not
            know. TRL is then left as it was.

    Examples:
        >>> dloss.transformers.patch_trl()  # Then make and run a trainer as usual.
        >>> dloss.transformers.unpatch_trl()
    """
    if importlib.util.find_spec("trl") is None:
        raise ModuleNotFoundError("patch_trl needs the package trl", name="trl")
    unpatch_trl()
    import trl
    from trl.trainer import utils

    try:
        statistics = _verified_statistics(utils)
    except Exception as error:
        raise RuntimeError(
            f"dloss cannot patch TRL {trl.__version__}, whose head differs from those it knows. "
            f"Install '{_TESTED}', or remove patch_trl() to train on TRL's own head"
        ) from error
    _replace(utils, _LOG_PROBS, SimpleNamespace(apply=statistics))
    _replace(trl.SFTTrainer, "compute_loss", _deferring(trl.SFTTrainer.compute_loss))
    # TRL leaves out prompts and padding only where it runs Triton. A CPU gains from that too.
    source = inspect.getsource(utils)
    if source.count(f"{_COMPACTS}(") == 1 and f"compact = {_COMPACTS}(" in source:
        compacts = getattr(utils, _COMPACTS)
        _replace(utils, _COMPACTS, lambda device: device.type == "cpu" or compacts(device))
    try:
        distillation = importlib.import_module("trl.trainer.distillation_trainer")
        _replace(distillation, _DIVERGENCE, _verified_divergence(distillation))
    except Exception as error:  # That is no reason to stop the other trainers.
        warn(
            f"dloss leaves DistillationTrainer's head to TRL {trl.__version__}, where it differs "
            f"from that of '{_TESTED}': {error}"
        )


@functools.cache
def patch_trl_if_known() -> None:
    """Otherwise the report says why not."""
    try:
        with usage.uncounted():
            patch_trl()
    except RuntimeError as error:
        note_fallback(usage.head("TRL"), str(error))


def unpatch_trl() -> None:
    """Undo `patch_trl`, if it is in force.

    Examples:
        >>> dloss.transformers.unpatch_trl()
    """
    _undo.close()
