import io

import numpy as np
import pytest
import torch

import dloss
import dloss.torch as L
from dloss import Tree
from dloss.ops.hsigmoid.search import search
from dloss.torch.host import HOST
from tests.torch.calls import assert_same, results, upstream

TREES = {
    "two": Tree.complete(2),
    "complete": Tree.complete(37),
    "Huffman": Tree.huffman(1 / np.arange(1, 51)),
    "chain": Tree.huffman(2.0 ** np.arange(70)),  # deep enough for its paths to be packed
}
every_tree = pytest.mark.parametrize("tree", TREES.values(), ids=TREES)


def layer(tree, **options):
    torch.manual_seed(0)
    head = L.HSigmoid(7, tree, dtype=torch.float64, reduction="none", **options)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    return head, torch.randn(9, 7, dtype=torch.float64, requires_grad=True)


@every_tree
@pytest.mark.parametrize("options", [{}, dict(bias=False, clip=1.5)], ids=str)
def test_log_prob_is_every_classes_loss_and_sums_to_one(tree, options):
    head, x = layer(tree, **options)

    def one_by_one(x, *_):
        return -torch.stack([head(x, torch.full((9,), c)) for c in range(tree.num_classes)], 1)

    inputs = [x, *head.parameters()]
    assert_same(results(lambda x, *_: head.log_prob(x), inputs), results(one_by_one, inputs))
    assert_same(head.log_prob(x).exp().sum(1), x.new_ones(9))


@every_tree
@pytest.mark.parametrize("options", [{}, dict(bias=False, sparse=True)], ids=str)
def test_topk_is_exact(tree, options):
    head, x = layer(tree, **options)  # A sparse layer searches for any k.
    for k in 1, 2, min(5, tree.num_classes), tree.num_classes:
        found, wanted = head.topk(x, k), head.log_prob(x).topk(k)
        assert torch.equal(found.indices, wanted.indices)
        assert_same(found.values, wanted.values)
    assert head.topk(x, 0).values.shape == (9, 0) and head.topk(x[:0], 2).indices.shape == (0, 2)
    with pytest.raises(ValueError, match="k must be between 0 and"):
        head.topk(x, tree.num_classes + 1)


@pytest.mark.parametrize("sparse", [False, True])
def test_topk_has_the_derivatives_of_log_prob(sparse, monkeypatch):
    monkeypatch.setattr(
        "dloss.torch.hsigmoid._CHUNK", 1
    )  # 49 × 7 weights: 8 rows a chunk, then one
    (head, x), seen = layer(TREES["Huffman"], sparse=sparse), []
    head.weight.register_hook(seen.append)
    inputs = [x, *head.parameters()]

    def derivatives(best):
        values = best(x).values
        first = torch.autograd.grad(values, inputs, upstream(values))
        (dx,) = torch.autograd.grad(best(x).values.sum(), x, create_graph=True)
        return first, torch.autograd.grad(dx.square().sum(), inputs)

    first, second = derivatives(lambda x: head.topk(x, 6))
    assert first[1].is_sparse == sparse and len(seen) == 2
    wanted = derivatives(lambda x: head.log_prob(x).topk(6))
    assert_same([a.to_dense() for a in (*first, *second)], wanted)


def test_topk_holds_no_copy_of_the_input_for_each_class():
    head, x, saved = L.HSigmoid(64, 4096), torch.ones(16, 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda a: saved.append(a) or a, lambda a: a):
        head.topk(x, 200)
    assert sum(a.numel() for a in saved if not a.requires_grad) == 16 * (64 + 200)


def test_topk_adds_up_a_long_path_without_losing_its_small_turns():
    classes = 1000
    head = L.HSigmoid(1, Tree.huffman(2.0 ** np.arange(classes)), bias=False, sparse=True)
    table, code = head.tree.paths()
    with torch.no_grad():  # The turns to class 0 cost 30, then each less than half its last bit.
        head.weight[table[0], 0] = 14 * (2.0 * torch.from_numpy(code[0]) - 1)
        head.weight[table[0, 0]] *= -30 / 14
    values, indices = head.topk(torch.ones(1, 1), classes)
    true = 30 + (classes - 2) * np.log1p(np.exp(-14))
    assert values[indices == 0].item() == pytest.approx(-true, rel=2e-7)


def test_topk_in_a_tree_with_missing_children_and_with_nan():
    table, code = [[3, 1, -1], [3, 0, 2], [3, 0, 2]], [[0, 1, 0], [1, 1, 0], [1] * 3]
    head, x = layer(Tree.from_paths(table, code), sparse=True)
    assert torch.equal(head.topk(x, 3).indices, head.log_prob(x).topk(3).indices)
    found = head.topk(x * torch.nan, 3)
    assert found.values.isnan().all() and found.indices.sort().values.eq(torch.arange(3)).all()


def test_topk_gives_an_impossible_class_minus_infinity():
    head = L.HSigmoid(1, 2, bias=False, sparse=True)
    torch.nn.init.ones_(head.weight)
    values, indices = head.topk(torch.tensor([[torch.inf]]), 2)
    assert values.tolist() == [[0, -torch.inf]] and indices.tolist() == [[1, 0]]


@pytest.mark.parametrize("shape", [(), (3, 3), (1, 3, 3), (2, 0)])
def test_any_axes_may_come_before_the_features(shape):
    head, x = layer(TREES["Huffman"])
    rows = x[: int(np.prod(shape))]
    labels = torch.tensor([4, -100, 49, 0, 7, 7, 30, 2, 11])[: len(rows)]
    shaped = rows.view(*shape, 7)
    for call, last in (
        (lambda x: head(x, labels.view(x.shape[:-1])), ()),
        (head.log_prob, (50,)),
        (lambda x: head.topk(x, 3).values, (3,)),
    ):
        assert call(shaped).shape == (*shape, *last)
        if len(rows):
            flat = [lambda *_, a=a, f=call: f(a * 1).flatten() for a in (shaped, rows)]
            assert_same(*(results(f, [x, head.weight], retain_graph=True) for f in flat), 0)
    assert torch.equal(head.topk(shaped, 3).indices.view(-1, 3), head.topk(rows, 3).indices)


def test_shapes_that_do_not_fit_are_refused():
    head, x = L.HSigmoid(7, 5), torch.ones(2, 3, 7)
    with pytest.raises(ValueError, match=r"target has shape \(3, 2\); expected \(2, 3\)"):
        head(x, torch.zeros(3, 2, dtype=torch.int64))
    with pytest.raises(ValueError, match=r"input has shape \(2, 7, 3\); expected \[..., 7\]"):
        head.log_prob(x.mT)


def test_topk_visits_few_nodes_of_a_trained_layer():
    torch.manual_seed(0)
    classes = 2000
    head, x, labels = L.HSigmoid(64, classes), torch.randn(300, 64), torch.randint(classes, (300,))
    optimizer = torch.optim.Adam(head.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        head(x, labels).backward()
        optimizer.step()
    found = search(HOST, x, head.weight, head.bias, head.tree, 1, None)
    assert (found.classes[:, 0] == labels).float().mean() > 0.7
    assert found.visits / 300 < 1.5 * head.tree.depth


def test_the_tree_travels_in_the_state_dict():
    (head, x), file = layer(TREES["Huffman"]), io.BytesIO()
    torch.save(torch.nn.Sequential(head).state_dict(), file)
    file.seek(0)
    loaded = L.HSigmoid(7, 50, dtype=torch.float64)
    torch.nn.Sequential(loaded).load_state_dict(torch.load(file, weights_only=True))
    assert_same(loaded.log_prob(x), head.log_prob(x), 0)


def test_a_state_dict_of_format_1_loads():
    head = L.HSigmoid(1, 3, bias=False)
    stored = torch.tensor([1, 3, -1, 0, 2, 1, 3])
    head.load_state_dict({"weight": torch.zeros(2, 1), "_extra_state": stored})
    assert_same(head.log_prob(torch.ones(1, 1)).exp(), torch.tensor([[0.25, 0.5, 0.25]]), 1e-6)


@pytest.mark.parametrize(
    ("stored", "message"),
    [([1, 4], "made for"), ([2, 3], "format"), ([1, 3, -1, 0, 2, 2, 3], "two different children")],
)
def test_a_bad_stored_tree_overwrites_nothing(stored, message):
    head = L.HSigmoid(2, 3, bias=False)
    before = head.weight.clone()
    with pytest.raises(ValueError, match=message):
        head.load_state_dict({"weight": torch.zeros(2, 2), "_extra_state": torch.tensor(stored)})
    assert torch.equal(head.weight, before)


@pytest.mark.parametrize("backend", ["cpu", "formula"])
def test_sparse_gradients_hold_the_visited_rows_in_order(backend):
    labels = torch.tensor([5, 900, 5, -100, 17, 3, 3, 3, 999])
    (dense, x), (sparse, _) = layer(1000), layer(1000, sparse=True)
    wanted = results(lambda *_: dense(x, labels), [dense.weight, dense.bias])[1:]
    with dloss.backend(backend):
        loss = sparse(x, labels)
    got = torch.autograd.grad(loss, [sparse.weight, sparse.bias], upstream(loss))
    for gradient, true in zip(got, wanted, strict=True):
        assert gradient.is_coalesced()
        assert torch.equal(gradient.indices()[0], wanted[1].nonzero()[:, 0])
        assert_same(gradient.to_dense(), true)


def test_sparse_gradients_have_second_derivatives():
    def penalty_gradient(head, x):
        (dx,) = torch.autograd.grad(head(x, torch.arange(9)).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), head.weight)[0].to_dense()

    assert_same(penalty_gradient(*layer(20, sparse=True)), penalty_gradient(*layer(20)))


@pytest.mark.parametrize(
    ("sparse_optimizer", "dense_optimizer"),
    [(torch.optim.SGD, torch.optim.SGD), (torch.optim.SparseAdam, torch.optim.Adam)],
)
def test_sparse_training_follows_dense_training(sparse_optimizer, dense_optimizer):
    def trained(make_optimizer, **options):
        head, x = layer(100, **options)
        optimizer = make_optimizer(head.parameters(), lr=0.05)
        for _ in range(5):
            optimizer.zero_grad()
            for half in slice(4), slice(4, None):  # Gradients accumulate.
                head(x[half], 11 * torch.arange(9)[half]).sum().backward()
            optimizer.step()
        return head.weight - layer(100)[0].weight

    change = trained(dense_optimizer)
    assert change.abs().max() > 0.1
    assert (trained(sparse_optimizer, sparse=True) - change).abs().mean() < 1e-4


def test_a_sparse_step_touches_nothing_of_the_trees_size():
    weight = torch.ones(1, 4).expand(2**31 - 1, 4).requires_grad_()
    loss = L.hsigmoid_loss(torch.ones(2, 4), torch.tensor([0, 2**31 - 1]), weight, sparse=True)
    (gradient,) = torch.autograd.grad(loss, weight)
    assert gradient.indices().max() == 2**31 - 2 and gradient.values().shape == (61, 4)
    assert gradient.values().all()
