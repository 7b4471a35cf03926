"""PyTorch, in eager mode."""

from collections.abc import Callable
from typing import Any

import torch

from dloss.doctor.fronts.base import Front, Step, first
from dloss.doctor.table import Arguments
from dloss.torch import namespace, routes


class Examined(Front):
    name, xp, nn = "torch", namespace, torch.nn.functional

    def best_device(self) -> str:
        return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")

    @property
    def _runtime(self) -> Any:
        return torch.get_device_module(self.example.device)

    def hardware(self) -> str:
        if self.on_cpu:
            return f"threads: {torch.get_num_threads()}"
        if not hasattr(self._runtime, "get_device_properties"):
            return self.device
        card = self._runtime.get_device_properties(self.example.device)
        described = f"{card.name}, {card.total_memory / 2**30:.0f} GiB"
        if torch.version.hip:
            return f"{described}, {card.gcnArchName}, ROCm {torch.version.hip}"
        if self.example.is_cuda:
            return f"{described}, sm_{card.major}{card.minor}, CUDA {torch.version.cuda}"
        return described

    def backend(self) -> tuple[str, str]:
        device = self.example.device
        if self.on_cpu:
            return super().backend()
        if device.type != "cuda":  # ROCm's is "cuda" too.
            return "formula", f"dloss has no kernels for {device.type}"
        if reason := routes.why_no_triton(device.index):
            return "formula", reason
        return "triton", "the tensors are on a GPU, where Triton compiles kernels"

    def step(self, function: Callable[..., Any], arguments: Arguments, wrt: list[str]) -> Step:
        leaves = [arguments[name].requires_grad_() for name in wrt]
        upstream = torch.ones_like(first(function(**arguments)))

        def step() -> None:
            torch.autograd.grad(first(function(**arguments)), leaves, upstream)
            if not self.on_cpu:
                torch.accelerator.synchronize(self.example.device)

        return step

    def peak_mib(self, step: Step) -> float | None:
        runtime, device = self._runtime, self.example.device
        if not hasattr(runtime, "reset_peak_memory_stats"):
            return super().peak_mib(step)
        runtime.reset_peak_memory_stats(device)
        before = runtime.memory_allocated(device)
        step()
        return (runtime.max_memory_allocated(device) - before) / 2**20
