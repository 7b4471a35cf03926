"""The choice between an operator's kernels and its formula."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

NAMES = ("auto", "formula", "cpu", "triton")


def _checked(what: str, name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{what} must be one of {NAMES}, got {name!r}")
    return name


DEFAULT = _checked("DLOSS_BACKEND", os.environ.get("DLOSS_BACKEND") or "auto")


class Relay:
    """Carries a thread's choice to the threads where a framework works for it, as PyTorch's
    autograd does on a GPU. `dloss.torch` gives it its two functions."""

    def __init__(self) -> None:
        self.send: Callable[[str | None], None] = lambda name: None
        self.receive: Callable[[], str | None] = lambda: None


relay = Relay()


class _Choice(threading.local):
    """`name` is this thread's back end, and `chosen` is what its innermost block asked for."""

    name: str

    def __init__(self) -> None:
        self.chosen: str | None = None
        # A thread that Python did not start has no name of its own, so each call asks the relay.
        self.is_foreign = type(threading.current_thread()).__name__ == "_DummyThread"
        if not self.is_foreign:
            self.name = DEFAULT  # Older torch.compile would take one in the class for the value.

    def __getattr__(self, attribute: str) -> Any:
        if attribute != "name":
            raise AttributeError(attribute)
        return relay.receive() or DEFAULT


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's operators on one back end, which either runs or raises.

    A backward pass runs where its forward did. A checkpoint's recomputation runs on the back end
    that was chosen where `backward` was called. Outside any such block, the environment variable
    `DLOSS_BACKEND` chooses, if it was set when dloss was imported.

    Args:
        name: `"cpu"` for the Numba kernels, `"triton"` for the GPU's, or `"formula"` for the
            definitions in array operations. `"auto"` takes a kernel where there is one.

    Returns:
        A context manager.

    Raises:
        ValueError: The name is none of those.

    Examples:
        >>> with dloss.backend("formula"):
        ...     print(dloss.nll_loss([[-1.0, -2.0]], [1]))
        2.0
    """
    outer = choice.chosen
    # On autograd's thread, the relay already holds the choice of the thread that it works for.
    sent = relay.receive() if choice.is_foreign else outer
    choice.name = choice.chosen = _checked("backend", name)
    relay.send(name)
    try:
        yield
    finally:
        choice.chosen, choice.name = outer, outer or DEFAULT
        if choice.is_foreign and outer is None:
            del choice.name
        relay.send(sent)
