"""PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from dloss.testing.frameworks.base import LAYOUTS, Flat, Framework, Pullback, laid_out, used
from dloss.testing.report import UsageError


class _Fresh(torch.autograd.Function):
    """The same memory as a tensor that is no leaf, so that a function may write into it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g


def _grad(outputs: list[Tensor], inputs: list[Tensor], gs: Sequence[Tensor], **how: bool) -> Any:
    if not (live := used(outputs, gs, lambda out: out.requires_grad)):
        return [None] * len(inputs)
    return torch.autograd.grad(live[0], inputs, live[1], allow_unused=True, **how)


def _accelerators(arrays: Sequence[Any]) -> set[torch.device]:
    return {a.device for a in arrays if isinstance(a, Tensor) and not (a.is_cpu or a.is_meta)}


class Adapter(Framework):
    name, array, layouts, imports = "torch", Tensor, LAYOUTS, "import torch"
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
        return outputs, lambda gs, keep: _grad(outputs, leaves, gs, retain_graph=keep)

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
        (gradient,) = _grad(fn(*arrays), [x], upstreams, create_graph=True)
        return torch.zeros_like(x) if gradient is None else gradient.to_dense()

    def checks_bounds(
        self, step: Flat, given: Callable[[], list[Tensor]], others: Callable[[], list[Tensor]]
    ) -> bool:
        from dloss.testing.frameworks import torch_graphs  # It loads PyTorch's compiler.

        return torch_graphs.checks_bounds(step, given, others)

    def example(self, device: str) -> Tensor:
        try:
            return torch.zeros(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"device {device!r} cannot be used: {error}") from None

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

    def recipe(self, call: str, name: str, upstream: str, outer: tuple[str, str] | None) -> str:
        if outer is None:
            return f"(grad,) = torch.autograd.grad({call}, {name}, {upstream}, allow_unused=True)"
        return (
            f"(first,) = torch.autograd.grad({call}, {name}, {upstream}, create_graph=True)\n"
            + self.recipe("first", *outer, None)
        )
