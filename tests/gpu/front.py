"""The Triton kernels, as `tests.contract` takes a front end."""

from functools import partial

from tests.gpu.device import DEVICE
from tests.torch import front as torch_front

front = partial(torch_front.front, device=DEVICE)
