"""The choice between an operator's kernels and its formula."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

NAMES = ("auto", "formula", "cpu", "triton")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"  # Older torch.compile would take a default in the class for the value.


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's operators on one back end, which either runs or raises.

    `"cpu"` names the Numba kernels, `"triton"` the GPU's, and `"formula"` the definitions in array
    operations. `"auto"`, the default, takes a kernel where there is one. A backward pass runs where
    its forward did.
    """
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    before, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = before
