"""Whether a GPU can run the Triton kernels."""

import functools
import importlib.util
import warnings

import torch

from dloss.torch.private import while_tracing

HAS_TRITON = importlib.util.find_spec("triton") is not None
_said: set[str] = set()


@functools.cache
def why_no_triton(index: int | None) -> str | None:
    """What keeps the kernels from the GPU with this index, if anything does."""
    if not HAS_TRITON:
        return "Triton is not installed; the extra dloss[gpu] has it"
    if torch.__version__ < "2.10":
        return "PyTorch before 2.10 comes with a Triton that is too old"
    if not torch.cuda.is_available():  # A model is being traced for another machine.
        return None
    try:
        from dloss.gpu.launch import probe

        with torch.cuda.device(index):
            probe()
    except Exception as error:  # Triton's compiler, the C compiler and the driver have their own.
        return f"Triton cannot start a kernel: {type(error).__name__}: {error}"
    return None


@while_tracing
def runs_triton(index: int | None) -> bool:
    """If not, it warns once."""
    reason = why_no_triton(index)
    if reason is not None and reason not in _said:
        _said.add(reason)
        message = f"dloss runs on this GPU without its kernels, and so more slowly. {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reason is None
