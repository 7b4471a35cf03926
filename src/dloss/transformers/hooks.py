"""`patch` and `unpatch`: hooks that make a head defer its logits."""

import inspect
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from dloss.core import usage
from dloss.torch import private
from dloss.torch.deferred.modules import Outcome, mark, remove_hooks
from dloss.torch.deferred.product import may_break_graph, obstacle
from dloss.torch.deferred.sources import note_fallback, warn

Model = TypeVar("Model", bound=nn.Module)
_NO_LABELS = "it is trained without labels; patch(model, always=True) fuses a loss of your own"
_NO_HEAD = "it has no language-model head"


class _Running(threading.local):
    def __init__(self) -> None:
        # Of this thread's call that defers, while there is one. Older compilers would take a
        # default in the class for the value.
        self.outcome: Outcome | None = None
        self.explained = False  # whether the call has said why it does not defer


_running = _Running()


def _say(name: str, reason: str) -> None:
    warn(f"dloss leaves {name} on the ordinary path, because {reason}")


@torch.compiler.assume_constant_result
def _say_while_tracing(name: str, reason: str) -> None:
    _say(name, reason)


def _before_head(head: nn.Module, args: tuple[Any, ...]) -> Any:
    if _running.outcome is None or not args or not may_break_graph():
        return None
    return mark(args[0], _running.outcome, head), *args[1:]


def _head_of(model: PreTrainedModel) -> nn.Module | None:
    """Resizing the vocabulary replaces it. Some models leave it to a language model inside."""
    models = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    heads = (part.get_output_embeddings() for part in models)
    return next((head for head in heads if isinstance(head, nn.Module)), None)


def _inside_generate() -> bool:
    """No argument of a call tells its first step, or one without a cache, from an evaluation."""
    return any(frame.f_code.co_name == "generate" for frame, _ in traceback.walk_stack(None))


def _logits_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits")
    return output[0] if isinstance(output, tuple) and output else output


class _Patch:
    """All that `patch` adds to one model. It holds no tensors, and is copied and pickled along."""

    always = removed = False
    warned_of: frozenset[str] = frozenset()

    def __init__(self, model: PreTrainedModel) -> None:
        names = list(inspect.signature(model.forward).parameters)
        self.labels_at = names.index("labels") if "labels" in names else len(names)
        self.name = type(model).__name__
        self.had_own_loss, self.loss = "_loss_function" in vars(model), model.loss_function
        model.loss_function = self.loss_function
        self.handles = (
            model.register_forward_pre_hook(self.before, with_kwargs=True),
            model.register_forward_hook(self.after, always_call=True),
        )

    def remove(self, model: PreTrainedModel) -> None:
        self.removed = True  # Whoever has wrapped `loss_function` since may go on calling it.
        for handle in self.handles:
            handle.remove()
        if model.loss_function == self.loss_function:
            model.loss_function = self.loss
            if not self.had_own_loss:
                del model._loss_function
        for module in model.modules():  # An adapter may have wrapped or copied the head.
            remove_hooks(module, _before_head)

    def before(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if _running.outcome is not None:  # A KeyboardInterrupt skips even `always_call` hooks.
            _running.outcome = None
        labelled, tracking = labels is not None, torch.is_grad_enabled()
        decoding = not tracking and kwargs.get("past_key_values") is not None
        if not (labelled or self.always):
            if tracking and model.training:
                self._warn(_NO_LABELS)
        elif not may_break_graph():
            if labelled or tracking:
                self._warn("it is exported, or compiled with fullgraph=True")
        elif labelled or not decoding:
            self._begin(model, labelled)

    @torch.compiler.disable
    def _begin(self, model: PreTrainedModel, labelled: bool) -> None:
        if not (labelled or torch.is_grad_enabled()) and _inside_generate():
            return
        _running.explained = True
        if (head := _head_of(model)) is None:
            self._warn(_NO_HEAD)
        elif private.is_replica(model):
            self._warn("nn.DataParallel gathers all the logits; use DistributedDataParallel")
        elif reason := obstacle():
            self._warn(reason)
        else:
            outcome = _running.outcome = Outcome(head, self.name)
            outcome.alone, outcome.listener, _running.explained = labelled, None, False
            for module in outcome.entrances:
                if _before_head not in private.hooks_before(module).values():
                    module.register_forward_pre_hook(_before_head)

    def after(self, model: PreTrainedModel, args: tuple[Any, ...], output: Any) -> None:
        if _running.outcome is not None:
            self._end(_running.outcome, output)
        elif torch.compiler.is_compiling():
            return
        elif _running.explained:
            _running.explained = False
        elif not (self.always or _NO_LABELS in self.warned_of):
            # A model may be trained in eval mode, and only the backward pass shows that.
            made = getattr(_logits_in(output), "grad_fn", None)
            if made is not None and not obstacle():
                made.register_prehook(lambda _: self._warn(_NO_LABELS))

    @torch.compiler.disable
    def _end(self, outcome: Outcome, output: Any) -> None:
        _running.outcome, labelled, outcome.alone = None, outcome.alone, False
        logits = _logits_in(output)
        if output is None or (outcome.tokens is None and logits is None):
            outcome.counter.calls -= 1
            return  # It has failed, or needed no logits, as under TRL's trainers.
        outcome.inspect(logits)
        outcome.listener = lambda reason: self._warn_once(f"it needs all its logits: {reason}")
        if outcome.reasons:
            for reason in outcome.reasons:
                outcome.say(reason)
        elif not outcome.deferred:
            self._warn("it saw no plain linear head", is_counted=True)
        elif labelled and not outcome.reduced:
            self._warn("it saw no loss of the head's logits", is_counted=True)

    def loss_function(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own loss, which shifts the labels and counts the tokens as it always does."""
        if _running.outcome is not None and may_break_graph():
            return self._loss_outside_graph(*args, **kwargs)
        if not (torch.compiler.is_compiling() or _running.explained):
            self._warn("its `forward` was called directly, which skips hooks")
        return self.loss(*args, **kwargs)

    @torch.compiler.disable
    def _loss_outside_graph(self, *args: Any, **kwargs: Any) -> Any:
        return self.loss(*args, **kwargs)

    def _warn(self, reason: str, is_counted: bool = False) -> None:
        if not (torch.compiler.is_dynamo_compiling() or self.removed):
            usage.head(self.name).calls += not is_counted
            note_fallback(usage.head(self.name), reason)
        self._warn_once(reason)

    def _warn_once(self, reason: str) -> None:
        if torch.compiler.is_dynamo_compiling():
            _say_while_tracing(self.name, reason)
        elif not self.removed and reason not in self.warned_of:
            self.warned_of |= {reason}
            _say(self.name, reason)


def _outermost(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _unwrap(model: nn.Module) -> list[PreTrainedModel]:
    """A wrapper may hold several, as a teacher and a student."""
    if isinstance(model, nn.Module) and (found := list(_outermost(model))):
        return found
    raise TypeError(
        f"model must be a transformers.PreTrainedModel or wrap one, got {type(model).__name__}"
    )


def is_patched(model: nn.Module) -> bool:
    return any("_dloss_patch" in vars(inner) for inner in _unwrap(model))


def patch(model: Model, *, always: bool = False) -> Model:
    """Make a language model compute its loss and gradients without holding the logits.

    In a call with labels, `outputs.logits` is a tensor of `dloss.torch.deferred_linear`. A model
    that cannot be fused stays correct, and gives a `NotFusedWarning` once for each reason.

    Args:
        model: A Hugging Face model with a language-model head, or a wrapper of one, such as PEFT's,
            DistributedDataParallel or that of `torch.compile`. Each one in it is patched.
        always: Defer the logits in every call outside generation, so that a loss which is written
            on `outputs.logits` is fused too.

    Returns:
        The same object, changed in place. Patching it again only sets `always`.

    Raises:
        TypeError: It holds no Hugging Face model.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = dloss.transformers.patch(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=24)))
        >>> ids = torch.randint(50257, (2, 16))
        >>> model(ids, labels=ids).loss.backward()
        >>> model.lm_head.weight.grad.any()
        tensor(True)
    """
    found = _unwrap(model)
    if not isinstance(always, bool):
        raise TypeError(f"always must be True or False, got {always!r}")
    for inner in [each for each in found if _head_of(each) is not None] or found:
        if not is_patched(inner):
            vars(inner)["_dloss_patch"] = _Patch(inner)
        vars(inner)["_dloss_patch"].always = always
        if _head_of(inner) is None:
            vars(inner)["_dloss_patch"]._warn(_NO_HEAD)
    return model


def patch_outermost(model: PreTrainedModel) -> None:
    """For a model that has just been built, after any inside it."""
    if _head_of(model) is not None:
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                unpatch(part)
        patch(model)


def unpatch(model: Model) -> Model:
    """Remove all that `patch` added, so that a pickle of the model needs no dloss.

    Args:
        model: What `patch` takes. It need not be patched.

    Returns:
        The same object.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = dloss.transformers.patch(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=24)))
        >>> dloss.transformers.unpatch(model) is model
        True
    """
    for inner in _unwrap(model):
        if applied := vars(inner).pop("_dloss_patch", None):
            applied.remove(inner)
    return model
