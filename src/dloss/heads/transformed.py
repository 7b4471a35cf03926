"""What may happen to logits z before an objective's operator reads them:
y = cap·tanh(scale·z / cap), and then −inf for the classes that a row excludes.

That is one pointwise operator, so it has kernels, a formula, and a gradient for the scale.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dloss.compiler import pointwise
from dloss.compiler.tracing import of_arrays
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array, Namespace, device, is_fixed_at, unbroadcast
from dloss.heads import ids
from dloss.heads.engines import Engine
from dloss.heads.linear import dtype_in, is_positive
from dloss.heads.objective import Objective, Tokens


def _transformed(xp: Any, z: Any, scale: Any, cap: Any, excluded: Any) -> Any:
    y = z if scale is None else z * scale
    y = y if cap is None else cap * xp.tanh(y / cap)
    return y if excluded is None else xp.where(excluded != 0, -math.inf, y)


class Options(NamedTuple):
    dtype: str
    reduction: str = "none"

    def text(self, arrays: Arrays) -> str:
        return of_arrays(_transformed, arrays)

    def shape(self, arrays: Arrays) -> tuple[int, ...]:
        return tuple(arrays[0].shape)

    def counts(self) -> bool:
        return False


OP = pointwise.define("transformed_logits", ("input", "scale", "softcap", "excluded"), Options)


class Transformed(Objective):
    """A subclass sets its `arrays`, calls `transform` for each head, and writes `measure` and
    `slopes` in place of `forward` and `backward`. `arrays` then end with each head's scales."""

    places: Sequence[int] = ()  # the shape of a token's rows
    exclude: Array = None  # each row's ids

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        self.given, self.tokens = arrays, self.rows
        self.caps: list[Array] = []
        self.sources: dict[int, int] = {}  # by place in `arrays`, the call's array that it is from

    def read_exclude(self, exclude: Array | None) -> None:
        """An id out of range makes its row NaN, as a label does."""
        if exclude is not None:
            self.exclude, self.by_blocks = ids.by_row(self.xp, exclude), True
            bad = self.xp.any(self.exclude >= self.classes, axis=1)
            self.valid = self.xp.where(bad[:, None] if self.columns else bad, math.nan, self.valid)

    def transform(self, scale: Any, cap: Any, place: int) -> None:
        """Give the next head its numbers. The call's array at `place` is the scale, if given."""
        xp, scales = self.xp, self.widened(self.given[place])
        if scales is not None:
            self.sources[len(self.arrays)] = place
            if tuple(scales.shape) == tuple(self.given[0].shape[:-1]):
                self.by_token = (*self.by_token, place)
        elif not is_fixed_at(scale, 1):
            scales = self._constant(scale)
        if scales is not None:
            column = xp.reshape(scales, (math.prod(scales.shape), 1))
            scales = xp.broadcast_to(column, (self.tokens, math.prod(self.places)))
            scales = xp.reshape(scales, (self.rows, 1))
            # An ignored token's may be anything.
            scales = scales if self.kept is None else xp.where(self.kept[:, None], scales, 1.0)
        self.arrays = (*self.arrays, scales)
        self.caps.append(None if cap is None else self._constant(cap))
        self.by_blocks = self.by_blocks or scales is not None or cap is not None

    def transform_softmax(self, place: int, outside: bool = False) -> tuple[Any, Any]:
        """`transform` by the options. Return the numbers that are left to `ops.softmax`, which
        applies them for less, unless they must come `outside` it."""
        scale, cap = self.options.logit_scale, self.options.softcap
        outside = outside or self.given[place] is not None or self.exclude is not None
        # Of the numbers that are arrays here, only JAX's were checked to be positive.
        outside = outside or not (is_positive(scale) or hasattr(scale, "__array_namespace__"))
        self.transform(scale if outside else 1.0, cap if outside else None, place)
        return (1.0, None) if outside else (scale, cap)

    def _constant(self, number: Any) -> Array:
        work = dtype_in(self.xp, self.work)
        return self.widened(
            self.xp.zeros((1, 1), dtype=work, device=device(self.given[0])) + number
        )

    def steepest(self) -> Any:
        """The largest dy/dz of a transform, or 1."""
        xp, scales = self.xp, [a for a in self.arrays[-self.heads :] if a is not None]
        return xp.max(xp.abs(xp.concat(scales))) if scales else 1

    def excluded(self, tokens: Tokens, width: int) -> Array:
        if self.exclude is None:
            return None
        return ids.marked(self.xp, self.exclude[tokens] - self.shard.first, width)

    def measure(self, engine: Engine, logits: Arrays, tokens: Tokens) -> list[Array]:
        return super().forward(engine, logits, tokens)

    def slopes(
        self, engine: Engine, logits: Arrays, tokens: Tokens, saved: Arrays, g: Array,
        rooms: Sequence[Any],
    ) -> list[Any]:  # fmt: skip
        return super().backward(engine, logits, tokens, saved, g, rooms)

    def _calls(self, logits: Arrays, tokens: Tokens) -> list[Call | None]:
        """Each head's transform, unless it would change nothing."""
        calls = []
        for z, scales, cap in zip(logits, self.arrays[-self.heads :], self.caps, strict=True):
            own = None if scales is None else scales[tokens], cap, self.excluded(tokens, z.shape[1])
            changes = any(a is not None for a in own)
            calls.append(Call(OP, (z, *own), Options(self.work)) if changes else None)
        return calls

    def forward(self, engine: Engine, logits: Arrays, tokens: Tokens) -> list[Array]:
        return self.measure(engine, _applied(engine, self._calls(logits, tokens), logits), tokens)

    def backward(
        self, engine: Engine, logits: Arrays, tokens: Tokens, saved: Arrays, g: Array,
        rooms: Sequence[Any],
    ) -> list[Any]:  # fmt: skip
        calls = self._calls(logits, tokens)
        return self._pull(engine, calls, _applied(engine, calls, logits), tokens, saved, g, rooms)

    def both(
        self, engine: Engine, logits: Arrays, tokens: Tokens, g: Array, rooms: Sequence[Any]
    ) -> tuple[list[Array], list[Any]]:
        calls = self._calls(logits, tokens)
        seen = _applied(engine, calls, logits)
        known = self.measure(engine, seen, tokens)
        return known, self._pull(engine, calls, seen, tokens, known[1:], g, rooms)

    def _pull(
        self, engine: Engine, calls: Sequence[Call | None], seen: Arrays, tokens: Tokens,
        saved: Arrays, g: Array, rooms: Sequence[Any],
    ) -> list[Any]:  # fmt: skip
        """The operator's gradients overwrite the logits that it has `seen`, if those are copies."""
        inner, scales = list(rooms), list(rooms[-self.heads :])
        pulled = [
            (i, call)
            for i, call in enumerate(calls)
            if call is not None and not (rooms[i] is None and scales[i] is None)
        ]
        for i, _ in pulled:
            inner[i] = seen[i]
        found = self.slopes(engine, seen, tokens, saved, g, inner[: -self.heads])
        for i, call in pulled:
            outer = [rooms[i], scales[i], None, None]
            found[i], scales[i] = engine.backward(call, (), found[i], outer)[:2]
        return [*found, *scales]

    def rooms(self, wanted: Sequence[bool]) -> list[Any]:
        needed = [i for i, place in self.sources.items() if wanted[place]]
        return [True if i in needed else None for i in range(len(self.arrays))]

    def gradients(self, g: Array, values: Array, sums: dict[int, Array]) -> dict[int, Any]:
        def by_scales(i: int) -> Array:
            each = self.xp.reshape(sums[i], (self.tokens, math.prod(self.places)))
            return unbroadcast(self.xp, each, (math.prod(self.given[self.sources[i]].shape), 1))

        scales = [i for i in self.sources if i >= len(self.arrays) - self.heads]
        return {self.sources[i]: lambda i=i: by_scales(i) for i in scales}


def _applied(engine: Engine, calls: Sequence[Call | None], logits: Arrays) -> list[Array]:
    pairs = zip(calls, logits, strict=True)
    return [z if call is None else engine.forward(call)[0] for call, z in pairs]
