"""The linear losses on four devices. tests/jax/test_linear.py runs this in a process of its own."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dloss.jax as J
from tests import processes
from tests.jax import compiled, heads
from tests.jax.heads import ARRAYS, CALLS, CLASSES, PLAIN, WIDTH, assert_close, step, truth

CHUNK, TOKENS = 6, math.prod(heads.TOKENS)
FUSED = heads.fused(CHUNK)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# The sizes of the axes "data" and "model"; and how the features and the head are split.
LAYOUTS = {
    "batch": ((4, 1), P("data"), P()),
    "sequence": ((4, 1), P(None, "data"), P()),
    "vocabulary": ((1, 4), P(), P("model")),
    "FSDP": ((4, 1), P("data"), P(None, "data")),
    "batch and vocabulary": ((2, 2), P("data"), P("model")),
    "FSDP and vocabulary": ((2, 2), P("data"), P("model", "data")),
    "batch and sequence": ((2, 2), P("data", "model"), P()),
    "FSDP by class": ((4, 1), P("data"), P("data")),
    "width": ((1, 4), P(None, None, "model"), P(None, "model")),
}


@contextlib.contextmanager
def spread(layout, *kinds):
    """The shardings of `ARRAYS`, under their mesh."""
    sizes, x, w = LAYOUTS[layout]
    mesh = jax.make_mesh(sizes, ("data", "model"), (kinds[0], kinds[-1]))
    with jax.set_mesh(mesh):
        yield [NamedSharding(mesh, p) for p in (x, w, P(*w[:1]), P(*x[:2]), P(*x[:2]))]


def run(function, shardings):
    arrays = jax.device_put(list(ARRAYS), shardings)
    program = jax.jit(function).lower(*arrays).compile()
    return program, program(*arrays)


@functools.cache
def wanted(name):
    return truth(step(CALLS[name], PLAIN), *ARRAYS)


def assert_divided(program, matmuls):
    """Each device does its quarter, and they exchange no logits, nor any gradient of a head in the
    loop. Only the axes of tokens are multiples of 3, so a shape tells what an array holds."""
    assert compiled.matmul_flops(program) == matmuls * 2 * TOKENS * WIDTH * CLASSES / 4
    for exchange in compiled.collectives(program):
        for _, shape in exchange.arrays:
            if any(n % (CLASSES // 4) == 0 for n in shape):
                assert not exchange.in_loop and math.prod(shape) % 3, exchange


def mean(m, x, w, b, gains, ids):
    return jax.value_and_grad(m.linear_cross_entropy, (0, 1))(x, w, ids[..., 0])


def documented_bytes(**values):
    page = (processes.ROOT / "docs" / "jax.md").read_text("utf-8")
    terms = re.findall(r"(?m)^\| [^|]+ \| `([^`]+ > 1)` \| `([^`]+)` \|$", page)
    assert len(terms) == 3
    return sum(eval(term.replace("·", "*"), values) for when, term in terms if eval(when, values))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=lambda kind: kind.name)
@pytest.mark.parametrize("layout", list(LAYOUTS)[:6])
def test_the_bytes_exchanged_are_those_documented(layout, kind):
    with spread(layout, kind) as shardings:
        program, got = run(functools.partial(mean, FUSED), shardings)
    assert_close(got, truth(functools.partial(mean, PLAIN), *ARRAYS))
    assert_divided(program, 3)
    assert all(
        a.sharding.is_equivalent_to(s, a.ndim) for a, s in zip(got[1], shardings[:2], strict=True)
    )
    (t, v), _, w = LAYOUTS[layout]
    sizes = dict(N=TOKENS, D=WIDTH, C=CLASSES, T=t, V=v, F=t if "data" in w else 1, e=4)
    assert sum(each.bytes for each in compiled.collectives(program)) == documented_bytes(**sizes)


@pytest.mark.parametrize("kinds", [[AUTO], [EXPLICIT], [EXPLICIT, AUTO]], ids=str)
@pytest.mark.parametrize("layout", list(LAYOUTS)[5:])
def test_other_layouts(layout, kinds):
    with spread(layout, *kinds) as shardings:
        program, got = run(step(CALLS["cross entropy"], FUSED), shardings)
    assert_close(got, wanted("cross entropy"))
    assert_divided(program, 3)


MATMULS = {"log-probabilities": 4, "exclude": 4, "K ids": 4, "SigLIP": 4, "map": 4}
MATMULS |= {"distillation": 6, "Jensen-Shannon": 8}


@pytest.mark.parametrize(
    ("layout", "kind"), [("sequence", EXPLICIT), ("FSDP and vocabulary", AUTO)]
)
@pytest.mark.parametrize("name", CALLS)
def test_every_loss(name, layout, kind):
    with spread(layout, kind) as shardings:
        program, got = run(step(CALLS[name], FUSED), shardings)
    assert_close(got, wanted(name))
    assert_divided(program, MATMULS.get(name, 3))
    if "vocabulary" in layout:  # No device ever has all of the head.
        assert (4, (CLASSES, WIDTH)) not in [a for s in compiled.steps(program) for a in s.results]


def test_shardings_that_only_jit_is_told():
    with spread("FSDP and vocabulary", AUTO) as shardings:
        function = jax.jit(step(CALLS["cross entropy"], FUSED), in_shardings=shardings)
    program = function.lower(*ARRAYS).compile()
    assert_close(program(*ARRAYS), wanted("cross entropy"))
    assert_divided(program, 3)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("layout", ["batch", "batch and vocabulary"])
@pytest.mark.parametrize(("name", "matmuls"), [("cross entropy", 3), ("log-probabilities", 4)])
def test_shard_map(name, matmuls, layout, kind):
    def in_parts(m, *arrays):
        def own(*arrays):
            return jnp.stack(jax.tree.leaves(CALLS[name](m, *arrays))[:2])[None]

        if m is PLAIN:
            parts = (np.split(np.arange(4), LAYOUTS[layout][0][0]) for _ in "xgi")
            x, w, b, gains, ids = arrays
            return jnp.concat(
                [own(x[i], w, b, gains[j], ids[k]) for i, j, k in zip(*parts, strict=True)]
            )
        ins = P("data"), P(), P(), P("data"), P("data")
        manual = {"data", "model"} if layout == "batch" else {"data"}
        return jax.shard_map(own, in_specs=ins, out_specs=P("data"), axis_names=manual)(*arrays)

    with spread(layout, kind) as shardings:
        program, got = run(step(in_parts, FUSED), shardings)
    assert_close(got, truth(step(in_parts, PLAIN), *ARRAYS))
    assert_divided(program, matmuls)


def _mapped(fn):
    return lambda m, x, w, b, gains, ids: m.linear_map(fn, x, w, jnp.maximum(ids[..., 0], 0))


def _by_sample(m, x, w, b, gains, ids):
    return jax.vmap(m.linear_cross_entropy, (0, None, 0))(x, w, ids[..., 0])


def _looped(z, _):
    return jax.lax.fori_loop(0, 2, lambda _, z: jax.nn.softplus(z) / 2, z).sum(1)


OTHERS = {
    "vmap": (4, _by_sample),
    "vmap of gradients": (7, lambda m, *a: jax.vmap(
        jax.grad(m.linear_cross_entropy, 1), (0, None, 0))(a[0], a[1], a[4][..., 0])
    ),
    "second derivative": (10, lambda m, *arrays: mean(m, *arrays)[1]),
    "top_k": (4, _mapped(lambda z, _: jax.lax.top_k(z, 2)[0])),
    "a loop": (4, _mapped(_looped)),
    "indices": (4, _mapped(lambda z, t: z[jnp.arange(len(z)), t] * z.min(1) + z.argmin(1))),
    "dloss inside": (4, _mapped(J.softmax_cross_entropy_with_integer_labels)),
}  # fmt: skip


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("name", OTHERS)
def test_transformations_and_functions(name, kind):
    matmuls, call = OTHERS[name]
    with spread("batch and vocabulary", kind) as shardings:
        program, got = run(step(call, FUSED), shardings)
    assert_close(got, truth(step(call, PLAIN), *ARRAYS), 1e-4)
    assert_divided(program, matmuls)


def test_a_function_that_calls_python():
    seen = []

    def fn(z, t):
        jax.debug.callback(lambda t: seen.extend(t.tolist()), t)
        return z.sum(1)

    with spread("batch", AUTO) as shardings:
        jax.block_until_ready(run(functools.partial(_mapped(fn), FUSED), shardings))
    jax.effects_barrier()
    assert sorted(seen) == sorted(np.maximum(heads.IDS[..., 0], 0).flat)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_export(kind):
    with spread("batch and vocabulary", kind) as shardings:
        function = jax.jit(step(CALLS["cross entropy"], FUSED))
        exported = jax.export.export(function)(*jax.device_put(list(ARRAYS), shardings))
        program, got = run(exported.call, shardings)
    assert_close(got, wanted("cross entropy"))
    assert_divided(program, 3)


def test_losses_of_the_same_shapes_are_different_programs_to_a_cache():
    def text(**options):
        loss = functools.partial(J.linear_cross_entropy, **options)
        with spread("batch", AUTO) as shardings:
            x, w, _, _, ids = jax.device_put(list(ARRAYS), shardings)
            lowered = jax.jit(loss).lower(x, w, ids[..., 0]).as_text()
        return re.sub(r'backend_config = "\d+"', "", lowered)

    assert text(reduction="sum") == text(reduction="sum") != text(reduction="sum", ignore_index=0)


@pytest.mark.parametrize("layout", ["batch", "vocabulary", "FSDP and vocabulary"])
def test_working_memory_does_not_grow_with_the_tokens(layout):
    def memory(length):
        shapes = (8, length, 16), (2**15, 16), (2**15,), (8, length), (8, length, 4)
        with spread(layout, AUTO) as shardings:
            arrays = (
                jax.ShapeDtypeStruct(shape, jnp.asarray(a).dtype, sharding=sharding)
                for shape, a, sharding in zip(shapes, ARRAYS, shardings, strict=True)
            )
            program = jax.jit(functools.partial(mean, J)).lower(*arrays).compile()
        return compiled.working_memory(program)

    few, many = memory(2**10), memory(2**14)
    assert few < 256 << 20 and many < few + (16 << 20)
