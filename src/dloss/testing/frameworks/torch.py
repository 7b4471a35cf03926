"""PyTorch, in eager mode."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node

from dloss.testing.frameworks import LAYOUTS, Eager, Flat, Pullback, Step, laid_out
from dloss.testing.report import UsageError

# Beside views and pointwise operators, these take integers as plain numbers.
_NO_INDEXING = {"to_copy", "cat", "stack", "sum", "max", "min", "ones_like", "zeros_like"}
# These raise at an index out of range. On an accelerator that error ends the device's context.
_CHECKED_ON_CPU = {
    *("embedding", "embedding_dense_backward", "gather", "scatter", "scatter_add"),
    *("index", "index_add", "index_put", "index_select"),
    *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
}


def _is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not (
        value.is_floating_point() or value.dtype == torch.bool
    )


def _is_checked(graph: GraphModule, node: Node) -> bool:
    """Whether a traced node would raise, and not crash, on shapes that it cannot take."""
    op: Any = node.target
    if node.op == "get_attr":  # An array that is no argument would keep its size.
        return getattr(getattr(graph, op), "ndim", None) == 0
    if node.op != "call_function" or op is operator.getitem:
        return True
    if (namespace := getattr(op, "namespace", None)) != "aten":
        return namespace == "dloss"
    name = op.overloadpacket.__name__.strip("_")
    if "empty" in name:  # A kernel that the trace cannot see may fill it.
        return node.meta["val"].numel() == 0
    integers = [n.meta["val"] for n in node.all_input_nodes if _is_integer(n.meta.get("val"))]
    if not integers or op.is_view or torch.Tag.pointwise in op.tags or name in _NO_INDEXING:
        return True
    return name in _CHECKED_ON_CPU and all(a.device.type == "cpu" for a in integers)


class _Fresh(torch.autograd.Function):
    """The same memory as a tensor that is no leaf, so that a function may write into it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g


def _accelerators(arrays: Sequence[Any]) -> set[torch.device]:
    return {a.device for a in arrays if isinstance(a, Tensor) and not (a.is_cpu or a.is_meta)}


class Adapter(Eager):
    name, array, layouts, imports = "torch", Tensor, LAYOUTS, "import torch"
    xp, nn = torch, torch.nn.functional
    seeding, module, vmap = "torch.manual_seed({})", torch.nn.Module, staticmethod(torch.func.vmap)

    def dense(self, array: Tensor) -> Tensor:
        if array.is_nested or array.is_meta or hasattr(array, "placements"):
            raise UsageError("nested, meta and distributed tensors cannot be checked")
        return array.detach().to_dense()

    def strides(self, array: Tensor) -> tuple[int, ...] | None:
        return None if array.is_contiguous() else array.stride()

    def constant(self, value: Any) -> str:
        return repr(value) if isinstance(value, torch.dtype) else ""

    def read(self, array: Tensor) -> np.ndarray:
        array = self.dense(array)
        if not array.is_floating_point():
            return array.cpu().numpy().copy()
        host = np.empty(array.shape)  # NumPy asks for huge pages, which are far quicker to fill.
        torch.from_numpy(host).copy_(array)
        return host

    def make(self, value: np.ndarray, dtype: str, like: Tensor, layout: str = "") -> Tensor:
        source = torch.from_numpy(np.asarray(value))
        if like is not None and like.layout != torch.strided:
            raise UsageError(f"its layout is {like.layout}")
        if like is not None and like.shape == source.shape and not layout:
            return torch.empty_like(like, dtype=getattr(torch, dtype)).copy_(source)
        device = None if like is None else like.device
        return laid_out(torch, source.to(device, getattr(torch, dtype), copy=True), layout)

    def vjp(
        self, fn: Flat, arrays: list[Tensor], wrt: Sequence[int]
    ) -> tuple[list[Tensor], Pullback]:
        with torch.enable_grad():
            leaves = [arrays[i].requires_grad_() for i in wrt]
            for i in wrt:
                arrays[i] = _Fresh.apply(arrays[i])
            outputs = fn(*arrays)
        return outputs, lambda gs, keep: self.grad(outputs, leaves, gs, retain_graph=keep)

    def jvp(self, fn: Flat, arrays: list[Tensor], tangents: dict[int, Tensor]) -> list[Tensor]:
        with forward_ad.dual_level():
            for i, tangent in tangents.items():
                arrays[i] = forward_ad.make_dual(arrays[i], tangent)
            pairs = map(forward_ad.unpack_dual, fn(*arrays))
            return [torch.zeros_like(out) if t is None else t for out, t in pairs]

    def gradient(
        self, fn: Flat, arrays: list[Tensor], upstreams: list[Tensor], index: int
    ) -> Tensor:
        x = arrays[index].requires_grad_()
        arrays[index] = _Fresh.apply(x)
        (gradient,) = self.grad(fn(*arrays), [x], upstreams, create_graph=True)
        return torch.zeros_like(x) if gradient is None else gradient.to_dense()

    def checks_bounds(
        self, step: Flat, given: Callable[[], list[Tensor]], others: Callable[[], list[Tensor]]
    ) -> bool:
        """Whether `step` is made of operators that check their arguments, and of nothing else.

        Code that reaches a tensor's memory by other means leaves no trace. It shows when the trace,
        run on other values, does not give what `step` gives.
        """
        from torch.fx.experimental.proxy_tensor import make_fx  # It loads PyTorch's compiler.

        graph = make_fx(step)(*given())
        return all(_is_checked(graph, node) for node in graph.graph.nodes) and all(
            torch.allclose(a, b, rtol=8 * torch.finfo(a.dtype).eps, atol=0, equal_nan=True)
            for a, b in zip(graph(*others()), step(*others()), strict=True)
        )

    def example(self, device: str) -> Tensor:
        try:
            return torch.zeros(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"device {device!r} cannot be used: {error}") from None

    def track(self, array: Tensor) -> Tensor:
        return array.requires_grad_()

    def wants_gradient(self, array: Tensor) -> bool:
        return array.requires_grad

    def seed(self, seed: int, arrays: Sequence[Tensor]) -> None:
        torch.default_generator.manual_seed(seed)
        for device in _accelerators(arrays):
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)

    def random_state(self, arrays: Sequence[Tensor]) -> Callable[[], None]:
        host = torch.get_rng_state()
        others = {d: torch.get_device_module(d).get_rng_state(d) for d in _accelerators(arrays)}

        def restore() -> None:
            torch.set_rng_state(host)
            for device, state in others.items():
                torch.get_device_module(device).set_rng_state(state, device)

        return restore

    def literal(self, values: str, dtype: str, like: Tensor, wanted: bool) -> str:
        device = "".join(f', device="{device}"' for device in _accelerators([like]))
        return (
            f"torch.tensor({values}, dtype=torch.{dtype}{device}{', requires_grad=True' * wanted})"
        )

    def peak_mib(self, step: Step, example: Tensor) -> float | None:
        runtime, device = torch.get_device_module(example.device), example.device
        if not hasattr(runtime, "reset_peak_memory_stats"):
            return None
        runtime.reset_peak_memory_stats(device)
        before = runtime.memory_allocated(device)
        step()
        return (runtime.max_memory_allocated(device) - before) / 2**20

    def synchronize(self, example: Tensor) -> None:
        torch.accelerator.synchronize(example.device)

    def best_device(self) -> str:
        return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")

    def on_cpu(self, example: Tensor) -> bool:
        return example.device.type == "cpu"

    def hardware(self, example: Tensor) -> str:
        if self.on_cpu(example):
            return f"threads: {torch.get_num_threads()}"
        runtime = torch.get_device_module(example.device)
        if not hasattr(runtime, "get_device_properties"):
            return str(example.device)
        card = runtime.get_device_properties(example.device)
        described = f"{card.name}, {card.total_memory / 2**30:.0f} GiB"
        if torch.version.hip:
            return f"{described}, {card.gcnArchName}, ROCm {torch.version.hip}"
        if example.is_cuda:
            return f"{described}, sm_{card.major}{card.minor}, CUDA {torch.version.cuda}"
        return described

    def backend(self, example: Tensor) -> tuple[str, str]:
        from dloss.torch import routes  # The checker needs none of dloss.torch.

        if self.on_cpu(example):
            return super().backend(example)
        if example.device.type != "cuda":  # ROCm's is "cuda" too.
            return "formula", f"dloss has no kernels for {example.device.type}"
        if reason := routes.why_no_triton(example.device.index):
            return "formula", reason
        return "triton", "the tensors are on a GPU, where Triton compiles kernels"
