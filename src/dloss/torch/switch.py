"""`enable` and `disable`: have the functions of `torch.nn.functional` call dloss's.

Each keeps its identity and gets new code. So a name that was imported earlier follows the switch,
and so do the tables in which subclasses, `torch.fx` and the compiler look those functions up.
"""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.compiler.config
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function

from dloss.core import usage
from dloss.core.backends import choice
from dloss.core.errors import BadIndex, BadType, BadValue
from dloss.torch import functional, private, regression, routes, speech
from dloss.torch.host import FLOATS, HOST
from dloss.torch.linear.functional import linear_cross_entropy

_FEWEST_ON_GPU = 2**23  # elements, below which a launch from Python costs more than is gained
_CACHE_TAG = "dloss.enable"


class _Rule(NamedTuple):
    ours: Callable[..., Tensor]
    fewest: int  # the elements from which it is faster on a CPU, copies included
    # PyTorch's backward pass does not read these, so a program may overwrite them before that.
    copied: tuple[str, ...] = ()
    is_elementwise: bool = False


_RULES = {
    "cross_entropy": _Rule(functional.cross_entropy, 2**18, ("input", "target")),
    "nll_loss": _Rule(functional.nll_loss, 2**23),
    "binary_cross_entropy_with_logits": _Rule(
        functional.binary_cross_entropy_with_logits, 2**15, (), True
    ),
    "kl_div": _Rule(functional.kl_div, 2**17, ("input", "target"), True),
    "mse_loss": _Rule(regression.mse_loss, 2**20, (), True),
    "l1_loss": _Rule(regression.l1_loss, 2**23, ("input", "target"), True),
    "smooth_l1_loss": _Rule(regression.smooth_l1_loss, 2**20, (), True),
    "huber_loss": _Rule(regression.huber_loss, 2**20, (), True),
    "linear_cross_entropy": _Rule(linear_cross_entropy, 2**21),
    "ctc_loss": _Rule(speech.ctc_loss, 0, ("input_lengths", "target_lengths")),
    "dropout": _Rule(functional.dropout, 2**14),
}


class _Thread(threading.local):
    is_inside = False  # of dloss, which may itself call PyTorch's functions


_thread = _Thread()


def _copy(a: Tensor) -> Tensor:
    return (HOST.new_gradient(a) if a.is_cpu else torch.empty_like(a)).copy_(a)


class _Switch:
    """What one of PyTorch's functions runs while it is enabled."""

    def __init__(self, name: str) -> None:
        self.name, self.rule, self.function = name, _RULES[name], vars(F)[name]
        f = inspect.unwrap(self.function)
        self.function, self.stock = f, types.FunctionType(f.__code__, vars(F), name, f.__defaults__)
        functools.update_wrapper(self.stock, f)
        del self.stock.__wrapped__  # type: ignore[attr-defined]
        self.stock.__kwdefaults__ = f.__kwdefaults__
        self.names = list(inspect.signature(f).parameters)
        self.disguise = {
            "__wrapped__": self.stock,
            "__signature__": inspect.signature(f),
            "__prepare_scriptable__": lambda: self.stock,
        }
        self.counter = usage.counter(name, "pytorch")
        source = f"lambda *args, **kwargs: {name}_by_dloss(*args, **kwargs)"
        self.code = eval(compile(source, __file__, "eval")).__code__.replace(co_name=name)

    def set(self, on: bool) -> None:
        vars(F)[f"{self.name}_by_dloss"] = self  # It stays, for a thread that is in the new code.
        self.function.__code__ = self.code if on else self.stock.__code__
        for name, value in self.disguise.items():
            if on:
                vars(self.function)[name] = value
            else:
                vars(self.function).pop(name, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _thread.is_inside:
            return self.stock(*args, **kwargs)
        x = args[0] if args else kwargs.get(self.names[0])
        if isinstance(x, Tensor) and self._is_worth(x, args, kwargs):
            given = dict(zip(self.names, args, strict=False))
            fits = len(given) == len(args) and given.keys().isdisjoint(kwargs)
            if fits and kwargs.keys() <= {*self.names} and self._takes(x, given := given | kwargs):
                _thread.is_inside = True
                try:  # For bad arguments, PyTorch has its own errors and allowances.
                    with contextlib.suppress(BadValue, BadType, BadIndex):
                        return self.rule.ours(**self._with_copies(x, given))
                finally:
                    _thread.is_inside = False
        if type(x) is Tensor and not (has_torch_function((x,)) or x.is_nested or routes.watched()):
            usage.add(self.counter, x.shape)
        return self.stock(*args, **kwargs)

    def _is_worth(self, x: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
        """A compiler fuses PyTorch's losses itself, and a stored program should not need dloss."""
        if has_torch_function((*args, *kwargs.values())):  # They call again, without it.
            return False
        if self.name == "ctc_loss":  # PyTorch's gradient is wrong.
            return not (torch.compiler.is_exporting() or torch.jit.is_tracing() or x.is_meta)
        size = 0 if torch.jit.is_tracing() else x.numel()
        if self.name == "linear_cross_entropy" and size and x.ndim:
            head = args[1] if args[1:] else kwargs.get(self.names[1])
            size = size * head.numel() // x.shape[-1] ** 2 if isinstance(head, Tensor) else 0
        if choice.name == "auto" and size < (self.rule.fewest if x.is_cpu else _FEWEST_ON_GPU):
            return False
        # A checkpoint runs a call again, when the switch or a dispatch mode may have changed. A
        # reentrant one runs it inside a Function and then in backward, and needs the same mask.
        is_reentrant = private.inside_function() or private.inside_backward()
        if private.inside_checkpoint() or (self.name == "dropout" and is_reentrant):
            return False
        return not routes.watched() and routes.has_kernels(x)

    def _takes(self, x: Tensor, given: dict[str, Any]) -> bool:
        """Whether dloss's result would have the dtype and the shape of PyTorch's."""
        tensors = [a for a in given.values() if isinstance(a, Tensor)]
        if not all(map(routes.is_ordinary, tensors)) or x.dtype not in FLOATS:
            return False
        dtypes = {a.dtype for a in tensors if a.is_floating_point()}
        is_cast = routes.autocasts(x.device.type) and torch.float64 not in dtypes
        if len(dtypes) > 1 and not (is_cast or self.name == "ctc_loss"):
            return False
        if self.rule.ours.__module__ == regression.__name__:
            unused = [given.get(name) for name in ("size_average", "reduce", "weight")]
            return regression.takes(x, given.get("target"), given.get("reduction", "mean"), *unused)
        if self.rule.is_elementwise:
            target = given.get("target")
            is_float = isinstance(target, Tensor) and target.is_floating_point()
            return is_float and given["target"].shape == x.shape
        return True

    def _with_copies(self, x: Tensor, given: dict[str, Any]) -> dict[str, Any]:
        """Under autocast, PyTorch saves copies of the tensors that it casts."""
        tensors = {name: a for name, a in given.items() if isinstance(a, Tensor)}
        if not (torch.is_grad_enabled() and any(a.requires_grad for a in tensors.values())):
            return given
        names = [*self.rule.copied]
        if routes.autocasts(x.device.type) and self.name not in ("dropout", "linear_cross_entropy"):
            names += [name for name, a in tensors.items() if a.dtype in FLOATS and a.itemsize < 4]
        copy = Tensor.clone if routes.watched() or type(x) is not Tensor else _copy
        return given | {name: copy(a) for name, a in tensors.items() if name in names}


_SWITCHES = {name: _Switch(name) for name in _RULES if hasattr(F, name)}
_enabled: set[str] = set()


def _set(names: set[str]) -> None:
    for name, switch in _SWITCHES.items():
        switch.set(name in names)
    _enabled.clear()
    _enabled.update(names)
    # The compiler's cache knows a graph by its functions' names, which now stand for other code.
    config = torch.compiler.config
    config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "") + _CACHE_TAG * bool(names)


class _Restore(contextlib.AbstractContextManager[None]):
    """Unlike a generator's, its collection undoes nothing."""

    def __init__(self) -> None:
        self.names = set(_enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        _set(self.names)


def enable(*, dropout: bool = False) -> contextlib.AbstractContextManager[None]:
    """Make the losses of `torch.nn.functional` and `torch.nn` dloss's, in the whole process.

    A call that dloss cannot take, or would make slower, still goes to PyTorch. CTC never does for
    speed's sake, since PyTorch's gradient is wrong. `dloss.report()` shows where the calls went.

    Args:
        dropout: Whether to replace dropout too, which changes a run's random numbers.

    Returns:
        A context manager, whose exit restores what was in force before. It need not be used.

    Examples:
        >>> scores = torch.zeros(1, 2, requires_grad=True)
        >>> with dloss.torch.enable():
        ...     torch.nn.CTCLoss()(scores, torch.tensor([1]), [1], [1]).backward()
        >>> scores.grad[0, 1]  # PyTorch's own gives 0.
        tensor(-1.)
    """
    restore = _Restore()
    _set({name for name in _SWITCHES if dropout or name != "dropout"})
    return restore


def disable() -> contextlib.AbstractContextManager[None]:
    """Undo `enable`.

    Returns:
        A context manager, whose exit restores what was in force before. It need not be used.

    Examples:
        >>> with dloss.torch.disable():
        ...     torch.nn.functional.l1_loss(torch.ones(2), torch.zeros(2))
        tensor(1.)
    """
    restore = _Restore()
    _set(set())
    return restore
