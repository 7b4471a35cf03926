"""What all calls in one check share, and the random state that each starts from."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dloss.core.primitives import Array
from dloss.testing.arguments import bound_to
from dloss.testing.frameworks.base import Framework
from dloss.testing.report import Report


@dataclass
class Session:
    framework: Framework
    report: Report
    seed: int
    rng: np.random.Generator
    rewind: Callable[[], None]  # sets every random generator to where each call starts
    tolerance: float = 0.0  # the relative error that the caller allows
    # Whether the function may get other shapes than it was given. It is asked only when needed.
    may_resize: Callable[[], bool] = lambda: True
    random: bool = False  # whether the function was seen to draw from those generators

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)


def _random_state(framework: Framework, arrays: Sequence[Array], fn: Any) -> Callable[[], None]:
    """A function that restores the global generators, and any among the function's arguments."""
    python, numpy, own = random.getstate(), np.random.get_state(), framework.random_state(arrays)
    others = [*arrays, *bound_to(fn)]
    bits = [(g.bit_generator, g.bit_generator.state) for g in others if hasattr(g, "bit_generator")]
    states = [(g, g.get_state()) for g in others if hasattr(g, "set_state")]

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        own()
        for generator, state in bits:
            generator.state = state
        for generator, state in states:
            generator.set_state(state)

    return restore


@contextlib.contextmanager
def seeded(
    framework: Framework, report: Report, seed: int, leaves: list[Any], fn: Any
) -> Iterator[Session]:
    """Seed the generators for a check, and hand them back afterwards as they were."""
    restore = _random_state(framework, leaves, fn)
    random.seed(seed)
    np.random.seed(seed)
    framework.seed(seed, leaves)
    # Not default_rng(seed), which may well have made the inputs.
    rng = np.random.default_rng([seed, 1])
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            yield Session(framework, report, seed, rng, _random_state(framework, leaves, fn))
    finally:
        restore()
