"""What the doctor needs of each framework, beyond the gradient checker's adapters."""

import importlib
import importlib.util

from dloss.doctor.fronts.base import Front
from dloss.extras import require
from dloss.testing.frameworks import NAMES


def installed() -> list[str]:
    """NumPy runs the same kernels as the others, so it is examined only where it is alone."""
    others = [name for name in NAMES if name != "numpy" and importlib.util.find_spec(name)]
    return others or ["numpy"]


def opened(name: str, device: str | None, dtype: str) -> Front:
    require(name, name)
    return importlib.import_module(f"{__name__}.{name}").Examined(device, dtype)
