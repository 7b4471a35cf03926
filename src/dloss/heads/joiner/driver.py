"""The joiner's two passes, as `core.engines` calls them. Each makes the logits a chunk at a time.

Forward keeps two log-probabilities of each row, and the lattice turns those into posteriors.
Backward needs the logits again, but only of the rows that a likely path passes.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dloss.compiler import calls as pointwise
from dloss.compiler.rowwise.spec import LABEL, ROW
from dloss.compiler.rowwise.tracing import call_of
from dloss.compiler.tracing import Recording, trace
from dloss.core import checks
from dloss.core.operator import Call, Framework
from dloss.core.primitives import Array, as_index, cast, device, reduce, unreduce
from dloss.heads import chunks, engines
from dloss.heads.driver import BLOCKS
from dloss.heads.linear import dtype_in
from dloss.heads.projection import Projection, loss_scale
from dloss.heads.sweep import ChooseMatmul
from dloss.ops import lattice
from dloss.ops.lattice.formula import never_negative, own_gradient
from dloss.ops.lattice.samples import TRANSDUCER

# Enough to hide the rereading of the weight and its gradient. More would leave the cache.
_CPU_ROWS = 4096
_STRIP = 8  # frames that share one range of positions: fewer would fit closer, and cost more calls


class Patch(NamedTuple):
    """A rectangle of one sample's pairs, so that sums over frames or positions need no indices."""

    sample: int
    frames: slice
    positions: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.frames.stop - self.frames.start, self.positions.stop - self.positions.start


def unpadded(frames: Sequence[int], lengths: Sequence[int]) -> Iterator[Patch]:
    for n, (count, length) in enumerate(zip(frames, lengths, strict=True)):
        yield Patch(n, slice(0, count), slice(0, length + 1))


def covering(needed: np.ndarray, frames: Sequence[int]) -> Iterator[Patch]:
    """Strips that hold every pair that is `needed` [N, T, U + 1]."""
    for n, count in enumerate(frames):
        for t in range(0, count, _STRIP):
            strip = slice(t, min(t + _STRIP, count))
            if len(found := np.flatnonzero(needed[n, strip].any(0))):
                yield Patch(n, strip, slice(int(found[0]), int(found[-1]) + 1))


def packed(patches: Iterable[Patch], size: int) -> Iterator[list[tuple[slice, Patch]]]:
    """Chunks of up to `size` rows, which must hold a frame: each patch's rows, and the patch."""
    chunk: list[tuple[slice, Patch]] = []
    used = 0
    for patch in patches:
        t, stop, width = patch.frames.start, patch.frames.stop, patch.shape[1]
        while t < stop:
            if used + width > size:
                yield chunk
                chunk, used = [], 0
            count = min(stop - t, (size - used) // width)
            rows = slice(used, used + count * width)
            chunk.append((rows, patch._replace(frames=slice(t, t + count))))
            t, used = t + count, rows.stop
    if chunk:
        yield chunk


def _places(chunk: Sequence[tuple[slice, Patch]]) -> np.ndarray:
    """Each row's sample, frame and position, as [3, rows]."""
    grids = (np.mgrid[p.sample : p.sample + 1, p.frames, p.positions] for _, p in chunk)
    return np.concatenate([grid.reshape(3, -1) for grid in grids], axis=1)


def _softmax(xp: Any, z: Any, *, label: Any) -> Any:
    return [xp.stop_gradient(xp.pick(xp.log_softmax(z), label)), xp.logsumexp(z)], 1


@functools.cache
def _of_tanh(dtype: str) -> pointwise.Options:
    tape = Recording()
    text, _ = trace(tape, lambda xp, a, b: xp.tanh(a + b), tape.array(ROW), tape.array(ROW))
    return pointwise.Options(dtype, "none", False, False, text)


class _Sweep:
    """It reads the lengths and labels on the host, so that padding costs no matmul."""

    def __init__(self, framework: Framework, call: Call, engine: str, choose: ChooseMatmul) -> None:
        (encoder, predictor, weight, bias, *indices), options = call.arrays, call.options
        self.framework, self.xp, self.options = framework, framework.xp, options
        self.engine = engines.Passes(framework, "formula" if engine == BLOCKS else engine)
        # In one array, since each reading waits for a device.
        table = self.xp.concat(
            [as_index(self.xp, a) for a in (indices[0].T, *[a[None] for a in indices[1:]])]
        )
        table = np.array(table.tolist(), np.int64).reshape(table.shape)
        targets, (frames, lengths) = table[:-2].T, table[-2:]
        call.op.check_indices(np, *call.arrays[:4], targets, frames, lengths, options)  # type: ignore[misc]
        self.frames, self.lengths = frames.tolist(), lengths.tolist()
        self.shape = shape = *encoder.shape[:2], predictor.shape[1]
        self.labels = np.full(shape[::2], options.blank)  # where there is none
        for n, length in enumerate(self.lengths):
            self.labels[n, :length] = targets[n, :length]

        xp, self.work = self.xp, checks.work_dtype(*call.arrays)
        self.encoder, self.predictor = (self.widened(a) for a in (encoder, predictor))
        joint = xp.broadcast_to(encoder[:, :, None], (*shape, encoder.shape[2]))
        head = chunks.Head(joint, weight, bias, options.matmul, len(weight), engine == "cpu")
        self.projection = Projection(framework, choose(head), head, already=True)
        on_cpu = chunks.on_cpu(encoder)
        most = chunks.most_tokens(chunks.row_bytes([head]), encoder.shape[2], on_cpu)
        most = options.chunk or (min(most, _CPU_ROWS) if on_cpu else most)
        self.size = max(min(most, int(frames @ (lengths + 1))), shape[2])
        self.hidden = self.projection.empty((self.size, encoder.shape[2]), self.work)
        self.logits = self.projection.buffer(self.size)

    def widened(self, a: Array) -> Array:
        return cast(self.xp, a, getattr(self.xp, self.work))

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=self.encoder.dtype, device=device(self.encoder))

    def activate(self, encoder: Array, predictor: Array, out: Array) -> None:
        """A framework's own tanh takes a tenth of a CPU's time, and a kernel a third of that."""
        xp, is_tanh = self.xp, self.options.activation == "tanh"
        if is_tanh and self.engine.name == "cpu":
            pointwise.OP.cpu.forward(
                self.framework, (encoder, predictor), [out], _of_tanh(self.work)
            )
            return
        xp.add(encoder, predictor, out=out)
        xp.tanh(out, out=out) if is_tanh else xp.maximum(out, self.zeros(), out=out)

    def chunks(self, wanted: Iterable[Patch]) -> Iterator["_Chunk"]:
        return (_Chunk(self, chunk) for chunk in packed(wanted, self.size))


class _Chunk:
    """Its rows' activations and logits, and the log-probabilities of their blanks and labels."""

    def __init__(self, sweep: _Sweep, parts: list[tuple[slice, Patch]]) -> None:
        xp, count, blank = sweep.xp, parts[-1][0].stop, sweep.options.blank
        self.sweep, self.parts = sweep, parts
        self.hidden = hidden = sweep.hidden[:count]
        for (n, t, u), out in self.patches(hidden):
            sweep.activate(sweep.encoder[n, t, None], sweep.predictor[n, None, u], out)
        sweep.projection.begin(hidden)
        self.logits = z = sweep.projection.forward(sweep.logits)

        places = _places(parts)
        indices = np.stack([*places, np.arange(count), sweep.labels[places[0], places[2]]])
        *self.places, self.rows, self.label = sweep.framework.beside(z, indices)
        pair = sweep.widened(xp.stack([z[:, blank], z[self.rows, self.label]], axis=1))
        # From the likelier of the two, the other's log-probability follows with no cancelling.
        second = pair[:, 1] > pair[:, 0]
        label = xp.where(second, self.label, blank)
        self.call = call_of(_softmax, sweep.work, [z], {"label": (label, LABEL)})
        values, *self.saved = sweep.engine.forward(self.call)
        likelier = xp.where(second, pair[:, 1], pair[:, 0])[:, None]
        self.scores = values[:count, None] + xp.where(pair == likelier, 0.0, pair - likelier)

    def patches(self, rows: Array) -> Iterator[tuple[Patch, Array]]:
        """Each with its part of the `rows`, as [frames, positions, features]."""
        return ((p, rows[at].reshape(*p.shape, rows.shape[1])) for at, p in self.parts)

    def logit_gradient(self, posteriors: Array) -> Array:
        """The gradient of the logits, in their place. `posteriors` include the upstream factor."""
        sweep, xp, (blanks, labels) = self.sweep, self.sweep.xp, posteriors.T
        g = xp.concat([xp.zeros_like(blanks), blanks + labels])
        dz = sweep.engine.backward(self.call, self.saved, g, [self.logits, None])[0]
        at_label = own_gradient(xp, self.scores[:, 1], labels, blanks)
        dz[self.rows, self.label] = cast(xp, at_label, dz.dtype)
        dz[:, sweep.options.blank] = own_gradient(xp, self.scores[:, 0], blanks, labels)
        return dz

    def through_activation(self, grad: Array) -> None:
        """In place, and using up the activations."""
        xp, hidden = self.sweep.xp, self.hidden
        if self.sweep.options.activation == "tanh":
            hidden *= hidden
            hidden *= grad
            grad -= hidden
        else:
            grad *= xp.sign(hidden, out=hidden)


@dataclasses.dataclass(frozen=True)
class Driver:
    matmul: ChooseMatmul

    def plan(self, call: Call, due: Sequence[bool], fixed: bool = True) -> Call:
        """No gradient can be speculative: each depends on all of its sample's logits."""
        return call

    def forward(self, framework: Framework, call: Call, engine: str, tensors: bool) -> list[Any]:
        xp, options = framework.xp, call.options
        with framework.for_formula():
            sweep = _Sweep(framework, call, engine, self.matmul)
            scores = sweep.zeros(*sweep.shape, 2)
            for chunk in sweep.chunks(unpadded(sweep.frames, sweep.lengths)):
                scores[*chunk.places] = chunk.scores
            # To the lattice, these are a transducer of two classes whose every label is 1.
            arrays = scores, xp.ones_like(call.arrays[4]), *call.arrays[5:], None
            inner = Call(
                lattice.RNNT, arrays, lattice.Options(sweep.work, "none", TRANSDUCER, 0, False)
            )
            losses, *saved = sweep.engine.forward(inner)
            grads = sweep.engine.backward(inner, saved, xp.ones_like(losses), [scores, *[None] * 4])
            value = reduce(xp, never_negative(xp, losses), options.reduction, len(losses))
            return [xp.astype(xp.asarray(value), dtype_in(xp, options.dtype), copy=True), grads[0]]

    def reads_again(self, call: Call, saved: Sequence[Any]) -> bool:
        return True

    def backward(
        self, framework: Framework, call: Call, engine: str, saved: Sequence[Any], g: Array,
        wanted: Sequence[bool],
    ) -> list[Any]:  # fmt: skip
        with framework.for_formula():
            sweep = _Sweep(framework, call, engine, self.matmul)
            g = unreduce(framework.xp, sweep.widened(g), call.options.reduction, sweep.shape[0])
            sums = _gradients(sweep, -saved[0], g + sweep.zeros(sweep.shape[0]), call, wanted)
            gradients = [None if found is None else framework.empty_like(a) for found, a in sums]
            for gradient, (found, _) in zip(gradients, sums, strict=True):
                if found is not None:
                    framework.put(gradient, ..., found)
        return [*gradients, None, None, None]


def _gradients(
    sweep: _Sweep, posteriors: Array, g: Array, call: Call, wanted: Sequence[bool]
) -> list[tuple[Any, Array]]:
    """Each float array with its gradient's sum, or None."""
    xp, arrays = sweep.xp, call.arrays[:4]
    scale = loss_scale(xp, g) if sweep.options.matmul == "float16" and len(g) else None
    # Every frame and position has a posterior of 1 or more, beside which these rows are no digit.
    faint = posteriors[..., 0] + posteriors[..., 1] < xp.finfo(g.dtype).eps ** 2
    g = (g if scale is None else g * scale)[:, None, None, None]
    posteriors = xp.where(faint[..., None], 0.0, posteriors * g)
    needed = unpadded(sweep.frames, sweep.lengths)
    if chunks.on_cpu(faint):  # Elsewhere, many small patches would cost more than they save.
        needed = covering(~sweep.framework.numpy(faint), sweep.frames)
    sums = [
        sweep.zeros(*a.shape) if want else None for a, want in zip(arrays, wanted, strict=False)
    ]
    d_encoder, d_predictor, sweep.projection.dw, sweep.projection.db = sums
    by_hidden = sweep.projection.empty(sweep.hidden.shape, sweep.work) if any(wanted[:2]) else None
    for chunk in sweep.chunks(needed):
        dz = chunk.logit_gradient(posteriors[*chunk.places])
        grad = None if by_hidden is None else by_hidden[: len(dz)]
        sweep.projection.backward(dz, grad)
        if grad is not None:
            chunk.through_activation(grad)
            for (n, t, u), part in chunk.patches(grad):
                if d_encoder is not None:
                    d_encoder[n, t] += part.sum(1)
                if d_predictor is not None:
                    d_predictor[n, u] += part.sum(0)
    sums = [a if a is None or scale is None else a / scale for a in sums]
    return list(zip(sums, arrays, strict=True))
