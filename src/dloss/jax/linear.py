"""Cross entropy of a linear head, a chunk of tokens at a time, so that few logits ever exist."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.primitives import divide
from dloss.heads import cross_entropy as linear
from dloss.heads import linear as heads
from dloss.heads.chunks import most_tokens
from dloss.heads.cross_entropy import Options, formula
from dloss.heads.formula import features
from dloss.jax import bridge
from dloss.jax.absorbing import product
from dloss.jax.numbers import Number, as_number, for_formula, split
from dloss.jax.passes import is_still
from dloss.jax.sharding import mesh_of, with_shardings_inferred

# Each chunk reads the weight and adds to its gradient, which a chunk of few tokens cannot repay.
_LEAST_TOKENS = 256
_BYTES = 12  # for each logit: XLA holds it, its gradient and a copy
_NUMBERS = ("label_smoothing", "logit_scale", "softcap", "z_loss")

Head = tuple[Any, ...]  # the weight, the bias, the class weights, and each of _NUMBERS or None
Chunks = tuple[Any, ...]  # features, targets, and which tokens are no padding


def _completed(options: Options, numbers: Any, work: str) -> Options:
    given = {name: a for name, a in zip(_NUMBERS, numbers, strict=True) if a is not None}
    return for_formula(options, given, work)


def _losses(options: Options, backend: str, head: Head, chunk: Chunks) -> jax.Array:
    """One for each token of a chunk."""
    (weight, bias, w, *numbers), (x, target, live) = head, chunk
    work = checks.work_dtype(weight, bias, w, *chunk)
    options = _completed(options, numbers, work)
    operands = x.astype(options.matmul), weight.astype(options.matmul).T
    z = jnp.matmul(*operands, preferred_element_type=work)
    with jax.numpy_rank_promotion("allow"):
        objective = formula.objective(jnp, (x, weight, bias, target, w), options, z.dtype)
        call = objective.call([z if bias is None else z + bias], slice(None))
        losses = objective.masked(objective.losses(bridge.run(call, backend=backend)))
    if objective.valid is not None:  # An upstream gradient of 0 must mask a bad label's NaN.
        losses = product(losses, objective.valid) + 0 * objective.valid
    return jnp.where(live, losses, 0.0)


def _widened(a: Any) -> Any:
    """So that its gradient adds up over the chunks in float32 or wider."""
    return a.astype(checks.work_dtype(a))


def _all_losses(options: Options, backend: str, head: Head, chunks: Chunks) -> jax.Array:
    """The backward pass makes each chunk's logits again."""
    losses = functools.partial(_losses, options, backend, jax.tree.map(_widened, head))
    return jax.lax.map(jax.checkpoint(losses, prevent_cse=False), chunks)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _total(options: Options, backend: str, head: Head, chunks: Chunks) -> jax.Array:
    return _all_losses(options, backend, head, chunks).sum()


def _total_jvp(options: Options, backend: str, arrays: Any, tangents: Any) -> Any:
    """A scalar's gradient can be made while the logits exist, which saves one matmul of four."""
    moving = [{i: t for i, t in enumerate(part) if not is_still(t)} for part in tangents]

    def step(sums: Any, chunk: Chunks) -> Any:
        parts = arrays[0], chunk

        def total(*given: Any) -> jax.Array:
            whole = (
                [new.get(i, a) for i, a in enumerate(old)]
                for old, new in zip(parts, given, strict=True)
            )
            return _losses(options, backend, *map(tuple, whole)).sum()

        given = ({i: part[i] for i in some} for part, some in zip(parts, moving, strict=True))
        value, (by_head, by_chunk) = jax.value_and_grad(total, (0, 1))(*given)
        return jax.tree.map(jnp.add, sums, by_head), (value, by_chunk)

    zeros = {i: _widened(jnp.zeros_like(arrays[0][i])) for i in moving[0]}
    by_head, (values, by_chunk) = jax.lax.scan(step, zeros, arrays[1])
    pairs = zip(jax.tree.leaves([by_head, by_chunk]), jax.tree.leaves(moving), strict=True)
    terms = (jnp.sum(product(t.astype(values.dtype), d.astype(values.dtype))) for d, t in pairs)
    return values.sum(), sum(terms, jnp.zeros((), values.dtype))


_total.defjvp(_total_jvp, symbolic_zeros=True)


def _in_chunks(x: jax.Array, target: jax.Array, most: int) -> Chunks:
    count = max(1, -(-len(x) // most))
    size = -(-len(x) // count)

    def split(a: jax.Array) -> jax.Array:
        padded = jnp.pad(a, [(0, count * size - len(a))] + [(0, 0)] * (a.ndim - 1))
        return padded.reshape(count, size, *a.shape[1:])

    return split(x), split(target), split(jnp.ones(len(x), bool))


def _chunked(options: Options, backend: str, *arrays: Any) -> jax.Array:
    input, weight, bias, target, w, *numbers = arrays
    work = checks.work_dtype(*arrays[:5])
    with jax.numpy_rank_promotion("allow"):
        whole = formula.objective(jnp, arrays[:5], _completed(options, numbers, work), work)
    x = features(whole, input)
    target = target.reshape(len(x), *target.shape[input.ndim - 1 :])
    cpu = jax.default_backend() == "cpu"
    most = options.chunk or max(_LEAST_TOKENS, most_tokens(_BYTES * len(weight), x.shape[1], cpu))
    given = options, backend, (weight, bias, w, *numbers), _in_chunks(x, target, most)
    if options.reduction == "none":
        return _all_losses(*given).ravel()[: len(x)].reshape(input.shape[:-1]).astype(options.dtype)
    # Inside shard_map, an early gradient of a replicated weight would be summed over the devices.
    loss = _total(*given) if mesh_of(arrays) is None else _all_losses(*given).sum()
    if options.reduction == "mean":
        loss = divide(jnp, loss, whole.count(), math.nan)
    return loss.astype(options.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(options: Options, backend: str, *arrays: Any) -> jax.Array:
    kept = range(arrays[0].ndim - 1 if options.reduction == "none" else 0)
    return with_shardings_inferred(functools.partial(_chunked, options, backend), arrays, kept)


def linear_cross_entropy(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: Number = 0.0,
    logit_scale: Number = 1.0,
    softcap: Number | None = None,
    z_loss: Number = 0.0,
    chunk_size: int | None = None,
) -> jax.Array:
    """`cross_entropy` of y = softcap·tanh(logit_scale·(input·linear_weightᵀ + bias) / softcap).

    `input` is [..., D], `linear_weight` [C, D], and `target` [...] or probabilities [..., C]. The
    logits y exist for at most `chunk_size` tokens at a time. `z_loss` adds that many times
    logsumexp(y)² to each token's loss.
    """
    x = bridge.as_array(input)
    head, bias, w = (bridge.as_array(a, x) for a in (linear_weight, linear_bias, weight))
    heads.check_head(x, head, bias)
    heads.check_matrix("linear_weight", head)
    given = map(as_number, _NUMBERS, (label_smoothing, logit_scale, softcap, z_loss))
    call = linear.bind(x, head, bridge.as_array(target), bias, w, reduction, ignore_index, *given)
    chunk = heads.check_chunk("chunk_size", chunk_size)
    options, numbers = split(call.options._replace(chunk=chunk))
    bridge.check_indices(call)
    return _run(options, choice.name, *call.arrays, *map(numbers.get, _NUMBERS))
