"""Let `torch.fx` and tensor subclasses see a call whole, as they see PyTorch's own."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.overrides import handle_torch_function, has_torch_function

from dloss.core.errors import BadType
from dloss.torch import private

_SILENT = None, nn.Parameter.__torch_function__


def _listens(a: Any) -> bool:
    return type(a) is not Tensor and getattr(a, "__torch_function__", None) not in _SILENT


def overridden(*tensors: Any) -> bool:
    """A mode alone is left to see the operators inside."""
    if not has_torch_function(tensors) or torch.compiler.is_compiling():
        return False
    return any(map(_listens, tensors))


def dispatch(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Hand a call to its tensors' `__torch_function__`. `given` holds its arguments by name."""
    args, kwargs = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is parameter.empty:
            args.append(given[name])
        elif given[name] is not parameter.default:
            kwargs[name] = given[name]
    return hand_over(function, args, kwargs)


def hand_over(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    listeners = [a for a in (*args, *kwargs.values()) if _listens(a)]
    if any(isinstance(a, torch.masked.MaskedTensor) for a in listeners):
        # It has too few operations for the formulas.
        if not hasattr(function, "__prepare_scriptable__"):
            raise BadType(f"{function.__name__} takes no MaskedTensor")
        return function.__prepare_scriptable__()(*args, **kwargs)
    return handle_torch_function(function, listeners, *args, **kwargs)


def is_leaf(module: nn.Module, input: Any) -> bool:
    """Whether `torch.fx` is tracing into a module that it would keep whole if it were PyTorch's."""
    return isinstance(input, Proxy) and getattr(input.tracer, "root", module) is not module


def as_leaf(module: nn.Module, *args: Any) -> Any:
    """A node that calls the module, which so goes on following `eval()` and its attributes."""
    tracer = args[0].tracer
    path = tracer.path_of_module(module)
    if private.has_hooks(module):  # They are in the graph already.
        return tracer.create_proxy("get_attr", path, (), {}).forward(*args)
    return tracer.create_proxy("call_module", path, args, {})
