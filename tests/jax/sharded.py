"""Sharded calls give what one device gives. It needs a process with four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dloss
import dloss.jax as J

R = np.random.default_rng(0)
X, HEAD = R.standard_normal((8, 512), "f"), R.standard_normal((6, 512), "f") / 20
LABELS = R.integers(6, size=8)


def rows(x, head, labels):
    """A loss for each row, with a part from each kind of operator."""
    return (
        J.softmax_cross_entropy_with_integer_labels(x, labels)
        + J.kl_divergence(x, jnp.full_like(x, 0.01))
        + J.hsigmoid_loss(x, labels, head, reduction="none")
        + J.linear_cross_entropy(x, head, labels, reduction="none", chunk_size=3)
    )


def whole(x, head, labels):
    dropped = J.dropout(x, key=jax.random.key(0))
    return jnp.sum(rows(x, head, labels) ** 2) + J.linear_cross_entropy(dropped, head, labels)


def assert_same(function, wanted, *arrays, **options):
    got = jax.jit(jax.value_and_grad(function, (0, 1)), **options)(*arrays)
    for a, b in zip(*map(jax.tree.leaves, jax.device_get([got, wanted])), strict=True):
        np.testing.assert_allclose(a, b, 0, 1e-5 * abs(b).max())


def main():
    jax.config.update("jax_disable_most_optimizations", True)
    wanted = jax.jit(jax.value_and_grad(whole, (0, 1)))(X, HEAD, LABELS)
    for kind in AxisType.Auto, AxisType.Explicit:
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        shardings = [NamedSharding(mesh, p) for p in (P("data", "model"), P("model"), P("data"))]
        arrays = jax.device_put([X, HEAD, LABELS], shardings)
        with jax.set_mesh(mesh):
            assert_same(whole, wanted, *arrays)
        print(kind.name)
    assert J.cross_entropy(arrays[0], arrays[2], reduction="none").sharding.spec == P("data")

    def mean(x, head, labels):
        return J.linear_cross_entropy(x, head, labels) + J.hsigmoid_loss(x, labels, head)

    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    specs = P("data"), P(), P("data")
    mapped = jax.shard_map(
        lambda *a: jax.lax.pmean(mean(*a), "data"), mesh=mesh, in_specs=specs, out_specs=P()
    )
    wanted = jax.jit(jax.value_and_grad(mean, (0, 1)))(X, HEAD, LABELS)
    assert_same(mapped, wanted, X, HEAD, LABELS)
    print("shard_map")
    assert_same(mean, wanted, X, HEAD, LABELS, in_shardings=[NamedSharding(mesh, p) for p in specs])
    print("in_shardings")
    with dloss.backend("cpu"), pytest.raises(RuntimeError, match="one CPU device"):
        J.cross_entropy(arrays[0], arrays[2])
    print("refused")
