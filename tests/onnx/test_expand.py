"""`expand` on whole graphs. data/ holds training graphs and results from ONNX Runtime 1.19.2."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy import array
from onnx.parser import parse_model

from dloss.onnx import UnsupportedOperators, expand
from examples import onnx_digits
from tests.onnx.front import on_reference, on_runtime

DATA = Path(__file__).with_name("data")
G, X = array([2, -3, 5], "f"), array([1, -1, 0.5], "f")
inlined_or_not = pytest.mark.parametrize("inline", [False, True])


def parse(text, opset=17):
    imports = f'"": {opset}, "com.microsoft": 1, "mine": 1'
    return parse_model(f"<ir_version: 8, opset_import: [{imports}]> {text}")


def assert_recorded_results(model, name="mlp_training"):
    recorded = np.load(DATA / f"{name}.outputs.npz")
    assert [v.name for v in model.graph.output] == list(recorded)
    feeds = dict(np.load(DATA / f"{name}.inputs.npz"))
    assert {v.name for v in model.graph.input} == set(feeds)
    for got, true in zip(on_runtime(model, feeds), recorded.values(), strict=True):
        np.testing.assert_allclose(got, true, 1e-5, 1e-6 * abs(true).max(), strict=True)


@inlined_or_not
@pytest.mark.parametrize("name", ["mlp_training", "activations_training"])
def test_training_graph_gives_recorded_results(name, inline):
    model = onnx.load(DATA / f"{name}.onnx")
    expanded = expand(model, inline)
    assert model == onnx.load(DATA / f"{name}.onnx")
    assert_recorded_results(expanded, name)
    assert bool(expanded.functions) != inline
    assert (("dloss", 1) in {(o.domain, o.version) for o in expanded.opset_import}) != inline
    assert expand(model, inline) == expand(expanded, inline) == expanded


@pytest.mark.parametrize("name", ["mlp_training", "activations_training"])
def test_types_are_found_without_value_info(name):
    model = onnx.load(DATA / f"{name}.onnx")
    del model.graph.value_info[:]
    assert_recorded_results(expand(model), name)


@inlined_or_not
@pytest.mark.parametrize("runtime", [on_runtime, on_reference])
def test_subgraphs(runtime, inline):
    """Each branch has a value named u, with a dtype of its own. The loop leaves its types out."""
    model = parse("""
        g (float[3] g, float[3] x, bool c) => (float[3] y) <int64 twice = {2}, bool go = {1}> {
            looped = Loop(twice, go, g) <body = body (int64 i, bool on, float[3] h) => (on2, next) {
                on2 = Identity(on)
                next = If(c) <
                    then_branch = yes () => (a) {
                        u = Neg(x)
                        a = com.microsoft.TanhGrad(h, u)
                    },
                    else_branch = no () => (b) {
                        u = Cast<to = 11>(x)
                        v = com.microsoft.SigmoidGrad(u, u)
                        w = Cast<to = 1>(v)
                        b = Add(h, w)
                    }
                >
            }>
            y = com.microsoft.ReluGrad(looped, x)
        }
    """)
    for c, looped in (True, G * (1 - X * X) ** 2), (False, G + 2 * X * X * (1 - X)):
        (y,) = runtime(expand(model, inline), {"g": G, "x": X, "c": array(c)})
        np.testing.assert_allclose(y, looped * (X > 0), 1e-6)


@inlined_or_not
def test_nodes_inside_the_models_own_functions(inline):
    model = parse("""
        g (float[3] g, double[3] x) => (float[3] a, double[3] b) {
            a = mine.Step<down = 0>(g)
            b = mine.Step<down = 1>(x)
        }
        <domain: "mine", opset_import: ["": 17, "com.microsoft": 1]>
        Step <down> (x) => (y) {
            four = Constant<value_int = 4>()
            y = com.microsoft.Scale<scale_down: int = @down>(x, four)
        }
    """)
    a, b = on_runtime(expand(model, inline), {"g": G, "x": X.astype("d")})
    assert (a.tolist(), b.tolist()) == ((G * 4).tolist(), (X / 4).tolist())


def test_defaults_of_the_models_own_functions():
    model = parse("""
        g (float[3] g) => (float[3] a) { a = mine.Outer(g) }
        <domain: "mine", opset_import: ["mine": 1]>
        Outer <down> (x) => (y) { y = mine.Step<down: int = @down>(x) }
        <domain: "mine", opset_import: ["": 17, "com.microsoft": 1]>
        Step <down: int = 1> (x) => (y) {
            four = Constant<value_int = 4>()
            y = com.microsoft.Scale<scale_down: int = @down>(x, four)
        }
    """)
    model.ir_version = 9
    assert on_runtime(expand(model), {"g": G})[0].tolist() == (G / 4).tolist()
    model.functions[1].opset_import[0].version = 16
    with pytest.raises(ValueError, match="cannot inline.*opset"):
        expand(model)


def nested(levels, first, step):
    """F0 has the body `first`, and each later function the body `step` around the one before."""
    head = '<domain: "mine", opset_import: ["": 17, "com.microsoft": 1, "mine": 1]>'
    bodies = [first, *(step.replace("F?", f"mine.F{i}") for i in range(levels))]
    functions = (f"{head} F{i} <b> (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    main = f"g (float[3] x) => (float[3] y) {{ y = mine.F{levels}<b = b () => (x) {{}}>(x) }}"
    return parse("\n".join([main, *functions]))


TWICE, GRADIENT = "h = F?(x) y = F?(h)", "y = com.microsoft.ReluGrad(x, x)"
BRANCHES = "y = If<then_branch: graph = @b, else_branch: graph = @b>(x)"


@pytest.mark.parametrize(
    ("levels", "first", "step"),
    [
        (30, GRADIENT, TWICE),
        (30, "y = Neg(x)", TWICE),
        (30, BRANCHES, f"y = F?<b = b () => (y) {{ {BRANCHES} }}>(x)"),
        (17, f"y = Constant<value_floats = [{'1.0, ' * 5000}1.0]>()", TWICE),
    ],
    ids=["training operators", "standard operators", "through an attribute", "large constants"],
)
def test_functions_that_double_at_each_level_are_refused(levels, first, step):
    with pytest.raises(ValueError, match="more than 1,000,000 nodes"):
        expand(nested(levels, first, step), inline=first != GRADIENT)


def test_functions_may_nest_but_not_recur():
    assert on_runtime(expand(nested(4, GRADIENT, TWICE)), {"x": X})[0].tolist() == [1, 0, 0.5]
    with pytest.raises(ValueError, match="recursive"):
        expand(nested(1, "y = mine.F1(x)", TWICE), inline=True)


def overloaded(*bodies):
    """The graph calls F. The bodies are those of F, F:a, G and F:b."""
    head = '<domain: "mine", {}opset_import: ["": 17, "com.microsoft": 1, "mine": 1]> {}'
    names = [("", "F"), ('overload: "a", ', "F"), ("", "G"), ('overload: "b", ', "F")]
    functions = (
        f"{head.format(*name)} (x) => (y) {{ {body} }}"
        for name, body in zip(names, bodies, strict=True)
    )
    model = parse("\n".join(["g (float[3] x) => (float[3] y) { y = mine.F(x) }", *functions]))
    model.ir_version = 10
    return model


@inlined_or_not
def test_an_overload_may_call_another_of_its_name(inline):
    calls = "h = mine.F:a(x) y = Neg(h)", "h = mine.G(x) y = Add(h, h)", "y = mine.F:b(x)"
    expanded = expand(overloaded(*calls, GRADIENT), inline)
    assert on_runtime(expanded, {"x": X})[0].tolist() == [-2, 0, -1]
    with pytest.raises(ValueError, match="recursive"):
        expand(overloaded(*calls, "y = mine.F:a(x)"), inline=True)
    with pytest.raises(UnsupportedOperators, match="mine.F"):
        expand(overloaded(*calls, "y = mine.F:missing(x)"), inline)


def test_model_without_standard_operators():
    model = parse("g (float[3] x) => (float[3] y) { y = com.microsoft.ReluGrad(x, x) }")
    del model.opset_import[0]
    assert on_runtime(expand(model), {"x": X})[0].tolist() == [1, 0, 0.5]


def test_other_functions_and_contributed_operators_stay():
    model = parse("""
        g (float[3] g, float[3] x) => (float[3] y) {
            a = mine.Flip(g)
            b = com.microsoft.Gelu(x)
            y = com.microsoft.ReluGrad(a, b)
        }
        <domain: "mine", opset_import: ["": 17]> Flip (x) => (y) { y = Neg(x) }
    """)
    expanded = expand(model)
    assert expanded.graph.node[:2] == model.graph.node[:2]
    np.testing.assert_array_equal(on_runtime(expanded, {"g": G, "x": X})[0], -G * (X > 0))


def test_equal_nodes_share_a_body_and_others_do_not():
    model = parse("""
        g (float[3] g, double[3] x) => (float[3] b, double[3] c) {
            a = com.microsoft.ReluGrad(g, g)
            b = com.microsoft.ReluGrad(a, g)
            c = com.microsoft.ReluGrad(x, x)
        }
    """)
    model.ir_version = 7  # older than functions
    expanded = expand(model)
    first, second, third = (node.op_type for node in expanded.graph.node)
    assert first == second != third and len(expanded.functions) == 2
    assert on_runtime(expanded, {"g": G, "x": X.astype("d")})[0].tolist() == [2, 0, 5]


def test_accumulators_take_only_their_own_inputs_with_them():
    model = parse("""
        g (float[3] g, float[3] buffer, bool[1] reset)
        => (float[3] w_grad, bool[1] done, bool[1] no) <float[3] stored = {0, 0, 0}> {
            w_grad = Neg(g)
            v_grad = Abs(g)
            no = Not(reset)
            done = com.microsoft.InPlaceAccumulatorV2(buffer, w_grad, reset)
            unseen = com.microsoft.InPlaceAccumulatorV2(stored, v_grad)
        }
    """)
    expanded = expand(model)
    assert [v.name for v in expanded.graph.input] == ["g", "reset"]
    assert [v.name for v in expanded.graph.output] == ["w_grad", "no", "v_grad"]
    assert not expanded.graph.initializer
    w, _, v = on_runtime(expanded, {"g": G, "reset": array([True])})
    assert (w.tolist(), v.tolist()) == ([-2, 3, -5], [2, 3, 5])


def test_every_node_that_cannot_be_expanded_is_listed():
    model = parse("""
        g (float[3] g, int64[3] i, bool c) => (float[3] y) {
            [conv] a = com.microsoft.ConvGrad(g, g)
            [after] b = com.microsoft.ReluGrad(a, g)
            [whole] d = com.microsoft.TanhGrad(i, i)
            [short] e = com.microsoft.TanhGrad(g)
            [most] f = com.microsoft.SoftmaxCrossEntropyLossGrad<reduction = "max">(g, g, i)
            [sum] done, total = com.microsoft.InPlaceAccumulatorV2(g, g)
            y = If(c) <
                then_branch = yes () => (p) { p = mine.Mystery(total) },
                else_branch = no () => (q) { q = Neg(g) }
            >
        }
    """)
    with pytest.raises(UnsupportedOperators) as caught:
        expand(model)
    lines = str(pickle.loads(pickle.dumps(caught.value))).splitlines()[1:]
    expected = [
        ("com.microsoft.ConvGrad at node 'conv'", "no body"),
        ("ReluGrad at node 'after'", "type of its input 'a' is unknown"),
        ("TanhGrad at node 'whole'", "dY has dtype int64"),
        ("TanhGrad at node 'short'", "input Y is missing"),
        ("LossGrad at node 'most'", "got 'max'"),
        ("InPlaceAccumulatorV2 at node 'sum'", "no node reads its outputs"),
        ("mine.Mystery at node '(unnamed, gives p)'", "no body"),
    ]
    for line, (where, why) in zip(lines, expected, strict=True):
        assert where in line and why in line


def test_old_opset_is_refused():
    model = parse("g (float[3] x) => (float[3] y) { y = com.microsoft.ReluGrad(x, x) }", opset=12)
    with pytest.raises(UnsupportedOperators, match="opset 12; bodies need 13"):
        expand(model)


def test_a_path_is_not_a_model():
    with pytest.raises(TypeError, match="onnx.ModelProto, got str"):
        expand("model.onnx")


def test_example_learns_the_digits():
    assert onnx_digits.train(epochs=30) > 0.95
