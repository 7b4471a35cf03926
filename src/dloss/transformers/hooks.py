"""`patch` and `unpatch`: hooks that make a head defer its logits in calls that have labels."""

import inspect
import threading
import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from dloss.torch import NotFusedWarning, private
from dloss.torch.deferred.product import may_break_graph, obstacle
from dloss.transformers.hidden import Outcome, mark

Model = TypeVar("Model", bound=nn.Module)


class _Running(threading.local):
    def __init__(self) -> None:
        # Of this thread's call with labels, while there is one. Older compilers would take a
        # default in the class for the value.
        self.outcome: Outcome | None = None


_running = _Running()


def _say(name: str, reason: str) -> None:
    message = f"dloss leaves {name} on the ordinary path, because {reason}"
    warnings.warn(message, NotFusedWarning, stacklevel=2)


@torch.compiler.assume_constant_result
def _say_while_tracing(name: str) -> None:
    _say(name, "it is exported, or compiled with fullgraph=True")


def _before_head(head: nn.Module, args: tuple[Any, ...]) -> Any:
    if _running.outcome is None or not args or not may_break_graph():
        return None
    return mark(args[0], _running.outcome, head), *args[1:]


class _Patch:
    """All that `patch` adds to one model. It holds no tensors, and is copied and pickled along."""

    def __init__(self, model: PreTrainedModel) -> None:
        names = list(inspect.signature(model.forward).parameters)
        self.labels_at = names.index("labels") if "labels" in names else len(names)
        self.name, self.warned = type(model).__name__, False
        self.had_own_loss, self.loss = "_loss_function" in vars(model), model.loss_function
        model.loss_function = self.loss_function
        self.handles = (
            model.register_forward_pre_hook(self.before, with_kwargs=True),
            model.register_forward_hook(self.after, always_call=True),
        )

    def remove(self, model: PreTrainedModel) -> None:
        self.warned = True  # Whoever has wrapped `loss_function` since may go on calling it.
        for handle in self.handles:
            handle.remove()
        if model.loss_function == self.loss_function:
            model.loss_function = self.loss
            if not self.had_own_loss:
                del model._loss_function
        for module in model.modules():  # An adapter may have wrapped or copied the head.
            hooks = private.hooks_before(module)
            for key in [key for key, hook in hooks.items() if hook is _before_head]:
                del hooks[key]

    def before(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if _running.outcome is not None:  # A KeyboardInterrupt skips even `always_call` hooks.
            _running.outcome = None
        if labels is not None and may_break_graph():
            self._begin(model)
        elif labels is not None:
            _say_while_tracing(self.name)

    @torch.compiler.disable
    def _begin(self, model: PreTrainedModel) -> None:
        head = model.get_output_embeddings()  # Resizing the vocabulary replaces it.
        if not isinstance(head, nn.Module):
            self._warn("it has no language-model head")
        elif reason := obstacle():
            self._warn(reason)
        else:
            if _before_head not in private.hooks_before(head).values():
                head.register_forward_pre_hook(_before_head)
            _running.outcome = Outcome()

    def after(self, model: PreTrainedModel, args: tuple[Any, ...], output: Any) -> None:
        if _running.outcome is not None:
            self._end(_running.outcome, failed=output is None)

    @torch.compiler.disable
    def _end(self, outcome: Outcome, failed: bool) -> None:
        _running.outcome, outcome.alone = None, False
        if not failed and (outcome.obstacle or not outcome.answered):
            self._warn(outcome.obstacle or "it saw no cross entropy of a plain linear head")

    def loss_function(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own loss, which shifts the labels and counts the tokens as it always does."""
        if _running.outcome is not None and may_break_graph():
            return self._loss_outside_graph(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._warn("its `forward` was called directly, which skips hooks")
        return self.loss(*args, **kwargs)

    @torch.compiler.disable
    def _loss_outside_graph(self, *args: Any, **kwargs: Any) -> Any:
        return self.loss(*args, **kwargs)

    def _warn(self, reason: str) -> None:
        if not self.warned:
            self.warned = True
            _say(self.name, reason)


def _unwrap(model: nn.Module) -> PreTrainedModel:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(
        f"model must be a transformers.PreTrainedModel or wrap one, got {type(model).__name__}"
    )


def patch(model: Model) -> Model:
    """Make `model(..., labels=...)` compute its loss and gradients without holding the logits.

    Calls without labels, and so generation, are unchanged. `outputs.logits` is computed when it
    is first read. A model that cannot be fused stays correct and gives one `NotFusedWarning`.

    Args:
        model: a Hugging Face causal language model, or a wrapper of one, such as PEFT's.

    Returns:
        The same object, changed in place. Patching it again changes nothing.
    """
    inner = _unwrap(model)
    if "_dloss_patch" not in vars(inner):
        vars(inner)["_dloss_patch"] = _Patch(inner)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if the model is patched, and return the same object."""
    inner = _unwrap(model)
    if applied := vars(inner).pop("_dloss_patch", None):
        applied.remove(inner)
    return model
