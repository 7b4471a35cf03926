"""Files that releases wrote open whole, and give the values and gradients that those gave."""

import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dloss
import dloss.torch as L
from tests.released import uses
from tests.released.uses import DATA

SECOND, THIRD = DATA / "second", DATA / "third"
every_head = pytest.mark.parametrize("name", ["complete", "huffman"])


def assert_as_stored(name, arrays, folder=DATA):
    with np.load(folder / "results.npz") as stored:
        assert len(arrays) == sum(key.startswith(f"{name}.") for key in stored)
        for i, array in enumerate(arrays):
            wanted = stored[f"{name}.{i}"]
            assert wanted.any()
            tolerance = 1e-5 * np.abs(wanted).max()
            np.testing.assert_allclose(np.asarray(array), wanted, 0, tolerance, strict=True)


@pytest.mark.parametrize("name", ["complete", "huffman", "paths"])
def test_trees(name):
    with np.load(DATA / "trees.npz") as arrays:
        array = arrays[name]
    pickled = pickle.loads((DATA / "trees.pickle").read_bytes())[name]
    for tree in dloss.Tree.from_array(array), pickled:
        assert np.array_equal(tree.to_array(), array)
        assert_as_stored(f"tree_{name}", uses.run_tree(tree))


def another_head():
    return L.HSigmoid(5, dloss.Tree.huffman([1, 2, 4, 8, 16]))


@every_head
def test_state_dicts_and_their_optimizers(name):
    stored = torch.load(DATA / f"{name}.pt", weights_only=True)
    for head in L.HSigmoid(5, 5), another_head():
        head.load_state_dict(stored["head"])
        torch.optim.Adam(head.parameters()).load_state_dict(stored["optimizer"])
        assert_as_stored(name, uses.run(head))


@every_head
def test_safetensors(name):
    head = another_head()
    pytest.importorskip("safetensors.torch").load_model(head, DATA / f"{name}.safetensors")
    assert_as_stored(name, uses.run(head))


@every_head
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints(name):
    head = another_head()
    state = head.state_dict()
    if name == "complete":  # The step that docs/hsigmoid.md gives.
        state["_extra_state"] = torch.empty(2, dtype=torch.int64)
    dcp.load(state, checkpoint_id=DATA / f"{name}.dcp")
    head.load_state_dict(state)
    assert_as_stored(name, uses.run(head))


@pytest.mark.parametrize("name", ["holder", "layers"])
def test_pickled_modules(name):
    module = torch.load(DATA / f"{name}.pickle", weights_only=False)
    assert_as_stored(name, uses.run(module))
    fresh = type(module)()
    fresh.load_state_dict(module.state_dict())
    assert repr(fresh) == repr(module)
    assert_as_stored(name, uses.run(fresh))


def test_a_pickled_sparse_layer_stays_sparse():
    head = torch.load(DATA / "layers.pickle", weights_only=False).hard[-1]
    head(uses.X, uses.LABELS).backward()
    assert head.weight.grad.is_sparse and isinstance(head, torch.nn.EmbeddingBag)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 wrote them")
@pytest.mark.parametrize(("name", "operators"), [("holder", 10), ("layers", 6)])
def test_exported_programs(name, operators):
    program = torch.export.load(DATA / f"{name}.pt2")
    targets = {str(node.target) for node in program.graph.nodes}
    assert sum(target.startswith("dloss.") for target in targets) == operators
    assert_as_stored(name, uses.run(program.module()))


@pytest.mark.parametrize("folder", [DATA, SECOND, THIRD], ids=["first", "second", "third"])
def test_a_pickled_patched_model(folder):
    pytest.importorskip("transformers")
    from dloss.transformers import NotFusedWarning, unpatch

    try:
        uses.run_language_model(torch.load(DATA / "stock_llama.pickle", weights_only=False))
    except Exception as error:
        pytest.skip(f"this transformers cannot run its own pickle from 5.27: {error!r}")
    model = torch.load(folder / "patched_llama.pickle", weights_only=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", NotFusedWarning)
        assert_as_stored("llama", uses.run_language_model(model))
        assert type(model(uses.TOKENS, labels=uses.TOKENS).logits) is not torch.Tensor
        assert (type(model.eval()(uses.TOKENS).logits) is torch.Tensor) == (folder is DATA)
    with pytest.warns(NotFusedWarning, match="sort"):
        model(uses.TOKENS, labels=uses.TOKENS).logits.sort()
    assert b"dloss" not in pickle.dumps(unpatch(model))
    assert_as_stored("llama", uses.run_language_model(model))


def test_a_paddle_layer():
    paddle = pytest.importorskip("paddle")
    from dloss.paddle import HSigmoidLoss

    layer = HSigmoidLoss(5, 5)
    assert layer.set_state_dict(paddle.load(str(DATA / "hsigmoid.pdparams"))) == ([], [])
    assert_as_stored("paddle", uses.run_paddle(layer))


def test_an_onnx_model_runs_and_passes_through_expand():
    onnx = pytest.importorskip("onnx")
    from dloss.onnx import expand

    assert_as_stored("onnx", uses.run_onnx(DATA / "losses.onnx"))
    expanded = expand(onnx.load(DATA / "losses.onnx"))
    assert_as_stored("onnx", uses.run_onnx(expanded.SerializeToString()))


def test_the_second_releases_pickles_and_state_dict():
    module, fresh = torch.load(SECOND / "module.pickle", weights_only=False), uses.Custom()
    fresh.huffman = another_head()
    fresh.load_state_dict(torch.load(SECOND / "state.pt", weights_only=True))
    for each in module, fresh:
        assert_as_stored("custom", uses.run(each), SECOND)
    traced = torch.load(SECOND / "traced.pickle", weights_only=False)
    assert_as_stored("head", uses.run(traced), SECOND)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 wrote it")
def test_the_second_releases_exported_program():
    module = torch.export.load(SECOND / "program.pt2").module()
    assert_as_stored("custom", uses.run(module), SECOND)
    module.load_state_dict(torch.load(SECOND / "state.pt", weights_only=True))
    assert_as_stored("custom", uses.run(module), SECOND)


def test_the_third_releases_pickle_with_a_deferred_layer():
    module, fresh = torch.load(THIRD / "module.pickle", weights_only=False), uses.Rows()
    fresh.load_state_dict(module.state_dict())
    assert type(module.head(uses.X)) is not torch.Tensor
    for each in module, fresh:
        assert_as_stored("rows", uses.run(each), THIRD)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 wrote it")
def test_the_third_releases_exported_program():
    assert_as_stored("rows", uses.run(torch.export.load(THIRD / "program.pt2").module()), THIRD)
