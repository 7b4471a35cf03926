"""Time rivals in turns, so that a drift in the machine's speed reaches them all."""

import statistics
import time
from collections.abc import Callable, Mapping

Step = Callable[[], object]
_TURN = 0.08  # seconds: in half of it, another framework's idle threads stop spinning
# A virtual machine may take back memory that lay free during the others' turns, and the first steps
# that touch it again are several times slower. So steps with large results need long turns.
LONG_TURN = 0.7
_SLOW = 0.5  # seconds


def _turn(step: Step, seconds: float) -> list[float]:
    """Time two steps or more. The first half only warm up."""
    times: list[float] = []
    begun = time.perf_counter()
    while (start := time.perf_counter()) - begun < seconds or len(times) < 2:
        step()
        times.append(time.perf_counter() - start)
    return times[len(times) // 2 :]


def medians(steps: Mapping[str, Step], rounds: int = 9, turn: float = _TURN) -> dict[str, float]:
    """Each step's median time in milliseconds, after calls that let it compile."""
    for step in steps.values():
        if min(_turn(step, 0)) < _SLOW:  # A training loop's fused kernel compiles at step 4.
            _turn(step, 0), _turn(step, 0)
    turns: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            turns[name].append(statistics.median(_turn(step, turn)))
    return {name: 1e3 * statistics.median(times) for name, times in turns.items()}
