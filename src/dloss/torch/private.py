"""Everything that dloss needs of PyTorch and that PyTorch does not promise to keep.

Each name is looked up by its path. Where a release lacks it, whatever needs it raises and names it.
"""

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from dloss.startup.imports import once_imported

Function = TypeVar("Function", bound=Callable[..., Any])


class Missing:
    """In place of a function or class that this release lacks. Any use of it raises."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"this call needs {self.name}, which PyTorch {torch.__version__} lacks; "
            "use a newer dloss or an older PyTorch"
        )

    __instancecheck__ = __call__


def _find(path: str) -> Any:
    """What `path` names, or a `Missing`. A colon ends the name of the module to import."""
    module, _, names = path.partition(":")
    try:
        return functools.reduce(getattr, names.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return Missing(f"{module}.{names}")


def _need(path: str) -> Any:
    found = _find(path)
    return found() if isinstance(found, Missing) else found


def _part(owner: Any, names: str) -> Any:
    try:
        return functools.reduce(getattr, names.split("."), owner)
    except AttributeError:
        return Missing(f"{type(owner).__name__}.{names}")()


# The compiler. Importing it takes seconds, and its public decorators do that at once.

_COMPILER = "torch._dynamo"


def while_tracing(question: Function) -> Function:
    """Have the compiler run a function as it traces, and take its result for a constant."""
    once_imported(_COMPILER, lambda: torch.compiler.assume_constant_result(question))
    return question


outside_graph = _find("torch:_disable_dynamo")


@while_tracing
def all_floats_symbolic() -> bool:
    """Whether the compiler was given `dynamic=True`."""
    return not _need("torch._dynamo:config.assume_static_by_default")


@while_tracing
def may_recompute() -> bool:
    """Whether the compiler may have been asked to trade time for memory."""
    budget = _need("torch._functorch.config:activation_memory_budget")
    aggressive = _need("torch._functorch.config:aggressive_recomputation")
    marks = torch.fx.traceback.get_current_meta().get("custom", ())
    regional = any("memory_budget" in str(mark) for mark in marks)
    return budget != 1 or aggressive or regional


def has_traced_checkpoint() -> bool:
    """Whether the graph so far has a step that its backward pass may run again."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return mode is not None and any("recompute" in step.meta for step in mode.tracer.graph.nodes)


@while_tracing
def in_one_graph() -> bool:
    """Whether the compiler may forbid a graph break."""
    return _need("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")().one_graph


# What is watching a call.

_in_torch_func = _find("torch:_C._are_functorch_transforms_active")
dispatch_modes = _find("torch:_C._len_torch_dispatch_stack")
jit_is_tracing = _find("torch:_C._is_tracing")
saving_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks")
_tracing_state = _find("torch:_C._get_tracing_state")
_set_tracing_state = _find("torch:_C._set_tracing_state")
_without_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
_without_torch_func = _find("torch:_C._DisableFuncTorch")
without_torch_function = _find("torch:_C.DisableTorchFunction")
without_subclasses = _find("torch:_C.DisableTorchFunctionSubclass")
below_autograd = _find("torch:_C._AutoDispatchBelowAutograd")
forward_mode_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
# Only from this dispatch key can an operator's kernel call an autograd.Function under `torch.func`.
BEFORE_TRANSFORMS = [_need("torch:_C.DispatchKey.FuncTorchDynamicLayerFrontMode").name]
_need("torch.autograd.forward_ad:_current_level")  # It changes, so `transformed` reads it anew.


def transformed() -> bool:
    """Whether forward mode or a `torch.func` transform is at work."""
    return _in_torch_func() or forward_ad._current_level >= 0


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide what runs inside from whatever traces or transforms the call."""
    with contextlib.ExitStack() as stack:
        if jit_is_tracing():
            stack.callback(_set_tracing_state, _tracing_state())
            _set_tracing_state(None)
        stack.enter_context(without_torch_function())
        if dispatch_modes():
            stack.enter_context(_without_modes())
        if transformed():
            stack.enter_context(_without_torch_func())
        yield


# Thread-local objects that autograd copies to its own threads.

_stash = _find("torch:_C._stash_obj_in_tls")
_is_stashed = _find("torch:_C._is_key_in_tls")
_stashed = _find("torch:_C._get_obj_in_tls")
_unstash = _find("torch:_C._remove_obj_from_tls")  # It came in PyTorch 2.13.


def get_for_autograd(key: str) -> Any:
    return _stashed(key) if _is_stashed(key) else None


def set_for_autograd(key: str, value: Any) -> None:
    """None removes it, so that a thread that ends has no Python object to release."""
    if value is None and _unstash:
        _unstash(key)
    elif value is not None or get_for_autograd(key) is not None:
        if not _unstash:  # Such a release may free a reference that it never took.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        _stash(key, value)


# Tensors that are not simply their memory.

_PLAIN = Tensor, nn.Parameter
_Fake = _find("torch._subclasses:FakeTensor")
_Functional = _find("torch._subclasses.functional_tensor:FunctionalTensor")
_is_transformed = _find("torch:_C._functorch.is_functorch_wrapped_tensor")
_is_batched_gradient = _find("torch:_C._functorch.is_legacy_batchedtensor")
_is_zeros = _find("torch:Tensor._is_zerotensor")
_is_tracked = _find("torch:_C._functorch.is_gradtrackingtensor")
_unwrapped = _find("torch:_C._functorch.get_unwrapped")
_mapped_axis = _find("torch:_C._functorch.maybe_get_bdim")


def is_fake(a: Tensor) -> bool:
    """Whether it is a tracer's stand-in."""
    return type(a) not in _PLAIN and a is not None and isinstance(a, (_Fake, _Functional))


def is_virtual(a: Tensor) -> bool:
    """Whether autograd or `torch.func` made it, with no memory of its own."""
    return bool(_is_transformed(a) or _is_batched_gradient(a) or _is_zeros(a))


def untracked(a: Tensor) -> Tensor:
    """Without the wrappers of `torch.func.grad`."""
    while _is_tracked(a):
        a = _unwrapped(a)
    return a


def behind(a: Any) -> Tensor | None:
    """The tensor that a traced or transformed one stands for, with any axes of vmap first."""
    if _is_transformed(a):
        inner, axis = behind(_unwrapped(a)), _mapped_axis(a)
        return inner if inner is None or axis < 0 else inner.movedim(axis - a.ndim - 1, 0)
    if not is_fake(a):
        return a
    if isinstance(a, _Functional):
        return behind(_part(a, "from_functional")())
    reals = list(_part(a, "fake_mode.fake_tensor_converter.meta_converter.describer.lookup_tensor"))
    fake_of = _part(a, "fake_mode.fake_tensor_converter._get_memo")
    return next((behind(real) for real in reals if fake_of(real) is a), None)


def version(a: Tensor) -> object:
    """It differs after any change in place."""
    return 0 if a.is_inference() else _part(a, "_version")


# Cheaper ways to do public things.

empty_strided_cpu = _find("torch._C._dynamo.guards:_empty_strided_cpu")
any_requires_grad = _find("torch:_C._any_requires_grad")
assert_on_device = _find("torch:_assert_async")
tree_map = _find("torch.utils._pytree:tree_map")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
tree_leaves = _find("torch.utils._pytree:tree_leaves")
library_file = _need("torch:_C.__file__")


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the work that only `torch.func` needs."""
    return vars(_need("torch:_C._FunctionBase"))["apply"].__get__(None, function)


# Modules.


def hooks_before(module: nn.Module) -> dict[int, Any]:
    return _part(module, "_forward_pre_hooks")


def has_hooks(module: nn.Module) -> bool:
    return bool(hooks_before(module) or _part(module, "_forward_hooks"))


def is_fsdp_hook(hook: Any) -> bool:
    """If FSDP moves, its hooks pass for a user's, which unfuses the loss or raises."""
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.split(".")[:3] == ["torch", "distributed", "fsdp"]


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` has made it for one of several devices."""
    return getattr(module, "_is_replica", False)


class Module(nn.Module):
    """A module that can act around the conversion of its tensors, and around their loading.

    A release that skipped these two would leave a subclass with what PyTorch alone does.
    """

    def around_conversion(self, convert: Callable[[], Any]) -> None:
        convert()

    def around_loading(
        self, load: Callable[[], Any], state: dict[str, Any], prefix: str, missing: list[str]
    ) -> None:
        load()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.around_conversion(functools.partial(super()._apply, *args, **kwargs))
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        load = functools.partial(super()._load_from_state_dict, *args, **kwargs)
        self.around_loading(load, args[0], args[1], args[4])


# A tensor subclass without memory.

new_wrapper = _find("torch:Tensor._make_wrapper_subclass")
forbid_data_pointer = _find("torch:_C._set_throw_on_mutable_data_ptr")
cast_op = _need("torch:ops.aten._to_copy.default")
unsafe_view_op = _need("torch:ops.aten._unsafe_view.default")
softmax_op = _need("torch:ops.aten._softmax.default")
log_softmax_op = _need("torch:ops.aten._log_softmax.default")
without_dispatch = _find("torch:_C._DisableTorchDispatch")
_graph_task = _find("torch:_C._current_graph_task_id")
_forward_mode_is_on = _find("torch:_C._is_fwd_grad_enabled")
_may_share_data = _need("torch:ops.aten._has_compatible_shallow_copy_type.default")
_subclass_key = _need("torch:_C.DispatchKey.PythonTLSSnapshot")
_ATEN = torch.library.Library("aten", "IMPL")


def tracing_one_graph() -> bool | None:
    """For code that the compiler calls and does not trace. None if it is not at work."""
    try:
        return in_one_graph() if _COMPILER in sys.modules else None
    except AttributeError:
        return None


class _StandIn(Tensor):
    """What the compiler traces in place of a `RealInOneGraph`."""

    elements: Tensor

    @staticmethod
    def __new__(cls: type, a: Tensor) -> Any:
        layout = a.shape, a.stride(), a.storage_offset()
        self = new_wrapper(cls, *layout, dtype=a.dtype, device=a.device)
        self.elements = a
        return self

    def __tensor_flatten__(self) -> Any:
        return ["elements"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Any:
        return _StandIn(inner["elements"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda a: a.elements, (args, kwargs or {}))
        return op(*args, **kwargs)


class _Flatten:
    def __get__(self, instance: Any, owner: type) -> Any:
        if tracing_one_graph() is False:
            raise AttributeError("__tensor_flatten__")
        return _StandIn.__tensor_flatten__.__get__(instance, owner)


class RealInOneGraph(Tensor):
    """The compiler breaks its graph at this subclass. Where it may not, it takes `elements`."""

    __tensor_flatten__ = _Flatten()
    __tensor_unflatten__ = staticmethod(_StandIn.__tensor_unflatten__)

    def _is_view(self) -> bool:
        """The compiler cannot give symbolic sizes to a subclass's view and its base."""
        return not tracing_one_graph() and super()._is_view()


def inside_function() -> bool:
    """Whether an `autograd.Function`'s forward pass is running."""
    return not (_forward_mode_is_on() or torch.is_inference_mode_enabled())


def inside_backward() -> bool:
    return _graph_task() != -1


def inside_checkpoint() -> bool:
    """In its first run, or in the one that the backward pass makes."""
    hooks = saving_hooks(False)
    return isinstance(hooks, tuple) and "utils.checkpoint" in getattr(hooks[0], "__module__", "")


def inside_recomputation() -> bool:
    return inside_checkpoint() and inside_backward()


def writes(op: Any) -> list[tuple[int, str]] | None:
    """The places and names of the arguments that an operator writes. None if its schema does not
    tell all that it writes or aliases, as a collective's does not."""
    schema = getattr(op, "_schema", None)
    if schema is None or op.namespace != "aten" or "unsafe" in schema.name:
        return None
    marked = ((i, a.name, a.alias_info) for i, a in enumerate(schema.arguments))
    return [(i, name) for i, name, mark in marked if mark and mark.is_write]


def came_through_ddp(a: Tensor) -> bool:
    """Whether it is DDP's copy of an output, which passes its gradient on unchanged."""
    return type(a.grad_fn).__name__ == "_DDPSinkBackward"


def before_taking_data(check: Callable[[Tensor], None]) -> None:
    """`tensor.data = source` takes the source's memory, and tells its class nothing. Have it call
    `check(source)` first, if either of the two has a `__torch_dispatch__`."""

    def checked(tensor: Tensor, source: Tensor) -> bool:
        check(source)
        with without_torch_function():
            return _may_share_data.decompose(tensor, source)

    _ATEN.impl(_may_share_data, checked, _subclass_key.name)


# TorchScript, ONNX and process groups.

# TorchScript knows this annotation by its name, as an int or a list of them.
BroadcastingList1: Any = _need("torch._jit_internal:BroadcastingList1")


def teach_onnx_exporter(target: Any, translate: Callable[..., Any]) -> None:
    """The exporter copies its table before it runs the model, and importing it takes seconds.

    If there is no such table, the exporter raises and names the operator that it cannot translate.
    """

    def enter() -> None:
        if register := _find(
            "torch.onnx._internal.exporter._torchlib._torchlib_registry:onnx_impl"
        ):
            with contextlib.suppress(TypeError):  # It must not fail the import that it is part of.
                register(target, no_compile=True)(translate)

    once_imported("torch.onnx._internal.exporter._torchlib.ops", enter)


def onnx_opset() -> int:
    """The exporter builds every model at this opset, and converts it afterwards."""
    return _need("torch.onnx._internal.exporter._constants:TORCHLIB_OPSET")


def process_group(name: str) -> Any:
    return _need("torch.distributed.distributed_c10d:_resolve_process_group")(name)
