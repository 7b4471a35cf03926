"""The public functions, beside Paddle's own where those are right."""

import inspect
import pickle

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import dloss
import dloss.paddle as P
from tests import contract, table
from tests.paddle.front import differentiated, to_numpy, to_paddle

every_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


@pytest.fixture
def r():
    return np.random.default_rng(0)


def assert_agrees(ours, theirs, wrt, **arguments):
    shape = theirs(**{name: to_paddle(a) for name, a in arguments.items()}).shape
    g = contract.upstream(tuple(shape), "float64")
    (a, da), (b, db) = (differentiated(f, arguments, g, wrt) for f in (ours, theirs))
    for got, wanted in zip([a, *da], [b, *db], strict=True):
        assert wanted.any()
        np.testing.assert_allclose(got, wanted, 1e-6, 1e-12, strict=True)


def assert_own_gradients(function, wrt, **arguments):
    """Where Paddle has no right gradient: central differences along a random direction."""

    def value(**changed):
        return to_numpy(function(**{k: to_paddle(a) for k, a in (arguments | changed).items()}))

    g = contract.upstream(value().shape, "float64")
    for name, d in zip(wrt, differentiated(function, arguments, g, wrt)[1], strict=True):
        step = 1e-6 * arguments[name] * np.random.default_rng(2).standard_normal(d.shape)
        step[arguments[name] == -100] = 0
        up, down = (value(**{name: arguments[name] + s}) for s in (step, -step))
        np.testing.assert_allclose((d * step).sum(), (g * (up - down)).sum() / 2, 1e-5)


def assert_same_value(name, **arguments):
    tensors = {k: to_paddle(a) for k, a in arguments.items()}
    got, wanted = (getattr(m, name)(**tensors).numpy() for m in (P, F))
    np.testing.assert_allclose(got, wanted, 1e-6, strict=True)


@pytest.mark.parametrize("name", sorted(set(P.__all__) - {"sigmoid_cross_entropy_with_logits"}))
def test_signature(name):
    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert defaults(getattr(P, name)) == defaults(getattr(F if name.islower() else paddle.nn, name))


@every_reduction
@pytest.mark.parametrize(
    "shapes", [{}, dict(weight=(4, 1), pos_weight=(5,)), dict(weight=(2, 1, 5))]
)
def test_bce(r, reduction, shapes):
    name = "binary_cross_entropy_with_logits"
    arguments = dict(logit=table.logits(r, 4, 5), label=r.random((4, 5)), reduction=reduction)
    arguments |= {k: table.weights(r, *shape) for k, shape in shapes.items()}
    arguments["label"][0, 0] = -100
    wrt = ["logit", "weight"] if shapes else ["logit"]
    assert_agrees(getattr(P, name), getattr(F, name), wrt, **arguments)
    assert_own_gradients(getattr(P, name), ["label", *shapes], **arguments)


def test_bce_gradient_at_zero():
    arguments = dict(logit=np.zeros(3), label=np.array([0, 1, 0.3]), reduction="sum")
    _, (dx,) = differentiated(P.binary_cross_entropy_with_logits, arguments, np.ones(()), ["logit"])
    np.testing.assert_allclose(dx, [0.5, -0.5, 0.2])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("ignore_index", [-100, 1])
def test_raw_sigmoid_cross_entropy(r, weighted, normalize, ignore_index):
    def theirs(x, label, pos_weight, **_):
        raw = paddle._C_ops.sigmoid_cross_entropy_with_logits
        return raw(x, label, pos_weight, normalize, ignore_index)

    arguments = dict(
        x=table.logits(r, 4, 5), label=r.random((4, 5)), normalize=normalize,
        pos_weight=table.weights(r, 4, 5) if weighted else None, ignore_index=ignore_index,
    )  # fmt: skip
    if weighted:
        assert_own_gradients(
            P.sigmoid_cross_entropy_with_logits, ["label", "pos_weight"], **arguments
        )
    arguments["label"][0, :2] = 0, ignore_index
    assert_agrees(P.sigmoid_cross_entropy_with_logits, theirs, ["x"], **arguments)


def test_the_raw_operator_ignores_a_rounded_index():
    label, ones = paddle.to_tensor([1.0, -999]).astype("bfloat16"), paddle.ones([2])
    loss = P.sigmoid_cross_entropy_with_logits(ones * 0, label, ones * 2, ignore_index=-999)
    np.testing.assert_allclose(loss.numpy(), [2 * np.log(2), 0], 1e-6)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
@pytest.mark.parametrize("log_target", [False, True])
def test_kl(r, reduction, log_target):
    arguments = dict(input=table.logits(r, 4, 5), label=r.random((4, 5)), log_target=log_target)
    assert_agrees(P.kl_div, F.kl_div, ["input"], reduction=reduction, **arguments)
    assert_own_gradients(P.kl_div, ["label"], reduction=reduction, **arguments)


@every_reduction
@pytest.mark.parametrize(
    ("shape", "axis", "keep_axis", "ignore_index", "weighted"),
    [
        ((6, 5), -1, False, -100, False),
        ((6, 5), 1, True, 2, False),
        ((6, 5), -1, True, -100, True),
        ((2, 3, 5), -1, False, 2, True),
        ((2, 5, 3), 1, False, -1, True),
        ((2, 5, 3, 2), -3, True, -100, False),
        ((5, 6), 0, False, 0, False),
    ],
)
def test_cross_entropy_of_indices(r, reduction, shape, axis, keep_axis, ignore_index, weighted):
    label = r.integers(5, size=np.delete(shape, axis))
    label.flat[1] = ignore_index
    arguments = dict(
        input=table.logits(r, *shape), label=np.expand_dims(label, axis) if keep_axis else label,
        weight=table.weights(r, 5) if weighted else None, ignore_index=ignore_index, axis=axis,
        reduction=reduction,
    )  # fmt: skip
    assert_agrees(
        P.cross_entropy, F.cross_entropy, ["input", "weight"][: 1 + weighted], **arguments
    )


@every_reduction
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("use_softmax", [True, False])
@pytest.mark.parametrize(("soft", "smoothing"), [(0, 0), (0, 0.25), (1, 0), (1, 0.25)])
def test_cross_entropy_options(r, reduction, weighted, use_softmax, soft, smoothing):
    x, t = r.dirichlet(np.full(5, 3), (2, 2, 3))
    arguments = dict(
        input=x, label=t if soft else t.argmax(-1), soft_label=bool(soft), reduction=reduction,
        weight=table.weights(r, 5) if weighted else None, use_softmax=use_softmax,
        label_smoothing=smoothing,
    )  # fmt: skip
    assert_same_value("cross_entropy", **arguments)
    wrt = ["input", *["label"] * soft, *["weight"] * weighted]
    assert_own_gradients(P.cross_entropy, wrt, **arguments)


def test_cross_entropy_edges(r):
    x, ignored = table.logits(r, 3, 5), np.full(3, 2)
    assert_same_value("cross_entropy", input=x, target=ignored, ignore_index=2)
    assert_same_value("cross_entropy", input=x[:0], label=ignored[:0])
    assert_same_value("cross_entropy", input=x[0], label=ignored[:1], reduction="none")


def test_smoothing_follows_axis_and_ignore_index(r):
    x, label = table.logits(r, 2, 5, 3), np.array([[0, 4, 2], [2, 1, 3]])
    options = dict(ignore_index=2, label_smoothing=0.1)
    got = P.cross_entropy(to_paddle(x), to_paddle(label), axis=1, **options)
    np.testing.assert_allclose(got.item(), dloss.cross_entropy(x, label, **options), 1e-12)


@pytest.mark.parametrize("label", [np.array([0]), np.array([[1.0, 0]])])
def test_a_probability_of_zero_in_another_class(label):
    arguments = dict(input=np.array([[0.5, 0]]), label=label, soft_label=label.ndim == 2)
    value, (dx,) = differentiated(
        P.cross_entropy, arguments | dict(use_softmax=False), np.ones(()), ["input"]
    )
    assert (value, dx.tolist()) == (np.log(2), [[-2, 0]])


def layer(r, nodes, **others):
    weights = dict(weight=r.standard_normal((nodes, 4)), bias=r.standard_normal((nodes, 1)))
    return dict(input=r.standard_normal((6, 4)), num_classes=8) | weights | others


def test_hsigmoid(r):
    """Paths of one length have no padding, where Paddle is wrong."""
    label, wrt = r.integers(8, size=(6, 1)), ["input", "weight", "bias"]
    assert_agrees(P.hsigmoid_loss, F.hsigmoid_loss, wrt, **layer(r, 7, label=label))
    paths = dict(path_table=r.integers(8, size=(6, 3)), path_code=r.integers(2, size=(6, 3)))
    assert_agrees(P.hsigmoid_loss, F.hsigmoid_loss, wrt, **layer(r, 8, label=label, **paths))


def test_hsigmoid_has_no_padding_term_and_no_clip(r):
    x, weight = to_paddle(np.full((5, 1), 100.0)), to_paddle(np.array([[1.0], [0], [0.01], [0]]))
    losses = P.hsigmoid_loss(x, paddle.arange(5), 5, weight).numpy()
    assert np.exp(-losses).sum() == pytest.approx(1, 1e-12) and losses.max() > 100


def test_is_sparse_warns_and_gives_the_dense_gradient(r):
    def sparse(**arguments):
        with pytest.warns(UserWarning, match="dense gradients") as caught:
            loss = P.hsigmoid_loss(**arguments, is_sparse=True)
        assert [w.filename for w in caught if "dense" in str(w.message)] == [__file__]
        return loss

    arguments = layer(r, 7, label=r.integers(8, size=6))
    assert_agrees(sparse, F.hsigmoid_loss, ["input", "weight", "bias"], **arguments)


@pytest.mark.parametrize("options", [{}, dict(is_custom=True), dict(bias_attr=False)])
def test_layer_loads_paddles_state_and_trains(options, tmp_path):
    theirs, ours = paddle.nn.HSigmoidLoss(4, 8, **options), P.HSigmoidLoss(4, 8, **options)
    paddle.save(theirs.state_dict(), str(tmp_path / "layer"))
    assert ours.set_state_dict(paddle.load(str(tmp_path / "layer"))) == ([], [])
    arguments = [paddle.randn([6, 4]), paddle.randint(0, 8, [6, 1])]
    arguments[0].stop_gradient = False  # Paddle's own backward pass fails without it.
    if "is_custom" in options:
        arguments += [paddle.randint(0, 8, [6, 3]), paddle.randint(0, 2, [6, 3])]
    for each in ours, theirs:
        optimizer = paddle.optimizer.SGD(0.5, each.parameters())
        for _ in range(3):
            each(*arguments).mean().backward()
            optimizer.step()
            optimizer.clear_grad()
    np.testing.assert_allclose(ours.weight.numpy(), theirs.weight.numpy(), 1e-4, 1e-5)


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_dropout_in_evaluation(r, mode):
    options = dict(p=0.25, training=False, mode=mode)
    assert_agrees(P.dropout, F.dropout, ["x"], x=table.logits(r, 3, 5), **options)
    factor = 0.75 if mode == "downscale_in_infer" else 1
    for shape in (), (2,):
        arguments = dict(input=np.ones(shape), **options)
        out, (dx,) = differentiated(P.dropout, arguments, np.full(shape, -2.0), ["input"])
        assert out.shape == shape and (out == factor).all() and (dx == -2 * factor).all()


def test_dropout_follows_the_seed_and_the_axis():
    x, outs = paddle.ones([400, 3]), []
    for seed in 1, 1, 2:
        paddle.seed(seed)
        outs.append(P.dropout(x, paddle.to_tensor([0.75]), axis=0).numpy())
    assert (outs[0] == outs[1]).all() and (outs[0] != outs[2]).any()
    assert (outs[0] == outs[0][:, :1]).all() and set(outs[0].flat) == {0, 4}
    assert abs(outs[0].mean() - 1) < 0.3


def test_dropout_in_place():
    assert P.dropout(paddle.ones([]), 1, inplace=True).item() == 0
    x = paddle.to_tensor(np.ones(64), stop_gradient=False)
    y = 3 * x
    assert P.dropout(y, inplace=True) is y
    y.sum().backward()
    assert set(y.tolist()) == {0, 6} and x.grad.tolist() == y.tolist()


X, LABEL = paddle.zeros([2, 3]), paddle.to_tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: P.kl_div(X, X, "average"), ValueError, "reduction"),
        (lambda: P.kl_div(X.numpy(), X), TypeError, "input must be a paddle.Tensor"),
        (lambda: P.kl_div(X.to_sparse_coo(2), X), TypeError, "dense"),
        (lambda: P.binary_cross_entropy_with_logits(X, X[0]), ValueError, "label has shape"),
        (lambda: P.cross_entropy(X, X), TypeError, "soft_label"),
        (lambda: P.cross_entropy(X, LABEL, soft_label=True), TypeError, "soft label"),
        (
            lambda: P.cross_entropy(X, X, soft_label=True, ignore_index=0),
            ValueError,
            "ignore_index",
        ),
        (lambda: P.cross_entropy(X, LABEL, axis=2), ValueError, "axis"),
        (lambda: P.cross_entropy(X, LABEL, X[:, 0]), ValueError, "weight has shape"),
        (lambda: P.cross_entropy(X, LABEL + 2), IndexError, r"\[1\] is 3"),
        (lambda: P.cross_entropy(X, LABEL - 1, use_softmax=False), IndexError, "is -1"),
        (lambda: P.hsigmoid_loss(X, LABEL + 2, 3, X), IndexError, "is 3"),
        (lambda: P.hsigmoid_loss(X, LABEL - 100, 3, X), IndexError, "is -100"),
        (lambda: P.hsigmoid_loss(X, LABEL, 4, X), ValueError, "weight has shape"),
        (lambda: P.hsigmoid_loss(X, LABEL, 1, X), ValueError, "num_classes"),
        (lambda: P.dropout(X, mode="downscale"), ValueError, "mode"),
        (lambda: dloss.backend("triton")(P.kl_div)(X, X), RuntimeError, "triton"),
    ],
)
def test_bad_calls_raise(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
def test_focal_loss_is_that_of_paddle(reduction):
    x = paddle.to_tensor([[-2.0, 0.5, 3.0]], stop_gradient=False)
    y, count = paddle.to_tensor([[1.0, 0.0, 1.0]]), paddle.to_tensor([7.0])
    ours, theirs = (
        module.sigmoid_focal_loss(x, y, count, 0.4, 1.5, reduction)
        for module in (dloss.paddle, paddle.nn.functional)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, strict=True)
    np.testing.assert_allclose(*(paddle.grad(a, x)[0] for a in (ours, theirs)), rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BCEWithLogitsLoss", dict(weight=np.arange(5.0), pos_weight=np.ones(1) / 2)),
        ("CrossEntropyLoss", dict(weight=np.arange(5.0), soft_label=True, label_smoothing=0.25)),
        ("KLDivLoss", dict(reduction="batchmean", log_target=True)),
    ],
)
def test_a_layer_is_paddles_with_the_function_inside(r, name, options):
    options = {key: to_paddle(a) for key, a in options.items()}
    ours, theirs = (getattr(module, name)(**options) for module in (P, paddle.nn))
    assert isinstance(ours, type(theirs))
    arguments = dict(x=table.logits(r, 4, 5), y=r.dirichlet(np.ones(5), 4))
    assert_agrees(lambda x, y: ours(x, y), lambda x, y: theirs(x, y), ["x"], **arguments)
    with dloss.backend("triton"), pytest.raises(RuntimeError, match="triton"):
        ours(*map(to_paddle, arguments.values()))


def test_the_dropout_layer_follows_its_mode():
    layer, x = P.Dropout(0.75, axis=0, mode="downscale_in_infer"), paddle.ones([64, 2])
    paddle.seed(0)
    assert set(map(tuple, layer(x).tolist())) == {(0, 0), (1, 1)}
    layer.eval()
    assert (layer(x) == 0.25).all()


def test_a_function_pickles_although_paddles_softmax_hides_its_module():
    assert P.softmax is F.softmax
    assert pickle.loads(pickle.dumps(P.cross_entropy)) is P.cross_entropy
