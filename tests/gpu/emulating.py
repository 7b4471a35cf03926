"""A pytest plugin that runs tests on the kernels' compiled code, without a GPU.

pytest -p tests.gpu.emulating tests/gpu/test_{table,numbers,layouts,linear,rowwise}.py
"""

import os

os.environ["TRITON_INTERPRET"] = "0"

import numpy as np  # noqa: E402
import torch  # noqa: E402

from tests.gpu import compiling, device, ptx, strict  # noqa: E402

device.DEVICE = "cpu"


def _passed(kind, argument):
    """What Triton's launcher passes: tuples flattened, constants left out."""
    if isinstance(kind, tuple):
        for pair in zip(kind, argument, strict=True):
            yield from _passed(*pair)
    elif kind != "constexpr":
        yield argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


def _emulate(kernel, grid, arguments):
    numbers = _passed(tuple(kernel.src.signature.values()), arguments)
    with np.errstate(all="ignore"):
        ptx.run(kernel.asm["ptx"], grid[0], numbers, strict.extents(arguments))


compiling.replace_launches(90, _emulate)
