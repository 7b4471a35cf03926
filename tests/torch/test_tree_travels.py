"""An HSigmoid's tree goes wherever its weights go."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.func import functional_call, stack_module_state
from torch.optim import swa_utils

import dloss
import dloss.torch as L
from dloss import Tree
from dloss.ops.hsigmoid import search
from dloss.ops.hsigmoid.tree import full_array
from dloss.torch import trees
from tests.gpu.device import DEVICE
from tests.processes import finish, start
from tests.torch.calls import assert_same, results

CLASSES = 300  # More than bfloat16 can count.
HUFFMAN, OTHER = (Tree.huffman(np.arange(1.0, CLASSES + 1) ** power) for power in (-2, 3))
X, Y = torch.cos(torch.arange(36.0) ** 2).view(9, 4), 37 * torch.arange(9)


class Network(nn.Module):
    def __init__(self, tree=CLASSES, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.linear, self.head = nn.Linear(4, 4), L.HSigmoid(4, tree, reduction="none", **options)

    def forward(self, x, y):
        return self.head(self.linear(x), y)


def trained():
    return Network(HUFFMAN, seed=1)


def true(source=None, tree=HUFFMAN):
    """What the source gives, by a way that reads no buffer."""
    linear, head = (source or trained()).children()
    return outcome(
        lambda x, y: L.hsigmoid_loss(linear(x), y, *head.parameters(), tree=tree, reduction="none")
    )


def outcome(model):
    return results(lambda x: model(x, Y), [X.clone().requires_grad_()])


def used():
    """A layer with the complete tree, which has read its buffer already."""
    model = Network()
    outcome(model)
    return model


def test_two_classes_swapped_behind_the_version_counter():
    model, swapped = trained(), HUFFMAN.to_array()
    outcome(model)
    first = len(swapped) - CLASSES + Y[1:3].numpy()
    swapped[first] = swapped[first[::-1]]
    model.head._extra_state.data.copy_(torch.from_numpy(swapped))
    assert_same(outcome(model), true(tree=Tree.from_array(swapped)), 1e-6)


def on_meta(tree=CLASSES):
    with torch.device("meta"):
        return Network(tree)


def loaded(model, state=None, **options):
    model.load_state_dict(state or trained().state_dict(), **options)
    return model


def copied_in_place(view):
    model = used()
    for ours, theirs in zip(*(m.state_dict().values() for m in (model, trained())), strict=True):
        view(ours).copy_(theirs)
    return model


def with_the_weights_alone(model):
    return loaded(model, dict(trained().named_parameters()), strict=False, assign=True)


def mean_of_three():
    return {key: sum([value / 3] * 3) for key, value in trained().state_dict().items()}


WAYS = {
    "load": lambda: loaded(used()),
    "assign": lambda: loaded(used(), assign=True),
    "assign on meta": lambda: loaded(on_meta(), assign=True),
    "to_empty, then load": lambda: loaded(on_meta().to_empty(device="cpu")),
    "to_empty keeps it": lambda: with_the_weights_alone(on_meta(HUFFMAN).to_empty(device="cpu")),
    "meta keeps it": lambda: loaded(used(), with_the_weights_alone(on_meta(HUFFMAN)).state_dict()),
    "there and back": lambda: with_the_weights_alone(
        copied_in_place(lambda a: a).to("meta").to_empty(device="cpu")
    ),
    "in place": lambda: copied_in_place(lambda a: a),
    "in place, unversioned": lambda: copied_in_place(lambda a: a.data),
    "deepcopy": lambda: copy.deepcopy(copied_in_place(lambda a: a)),
    "pickle": lambda: pickle.loads(pickle.dumps(copied_in_place(lambda a: a))),
    "half": lambda: with_the_weights_alone(trained().half()),
    "type": lambda: with_the_weights_alone(trained().type(torch.bfloat16)),
    "a mean of state dicts": lambda: loaded(used(), mean_of_three()),
    "export": lambda: torch.export.export(copied_in_place(lambda a: a), (X, Y)).module(),
    "fx": lambda: loaded(fx.symbolic_trace(used())),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_arrives(way):
    assert_same(outcome(WAYS[way]()), true(), 1e-6)


def test_every_method_follows_it():
    head, source = copied_in_place(lambda a: a).head, trained().head
    assert_same((head.log_prob(X), *head.topk(X, 3)), (source.log_prob(X), *source.topk(X, 3)), 0)
    assert np.array_equal(head.tree.to_array(), HUFFMAN.to_array())
    head.tree = OTHER
    assert np.array_equal(head.state_dict()["_extra_state"], OTHER.to_array())


def test_functional_call():
    model, state = used(), trained().state_dict()
    before = outcome(model)
    assert_same(outcome(lambda *args: functional_call(model, state, args)), true(), 0)
    assert_same(outcome(model), before, 0)
    step = torch.func.grad(lambda x, state: functional_call(model, state, (x, Y)).sum())
    wanted = torch.func.grad(lambda x: trained()(x, Y).sum())(X)
    assert wanted.any()
    assert_same(step(X, state), wanted, 1e-6)


def test_an_ensemble_under_vmap_may_have_a_tree_each():
    base, models = on_meta(), [Network(), trained(), Network(OTHER, 2)]
    call = torch.vmap(lambda *state: functional_call(base, state, (X, Y)))
    for members in models, [trained(), Network(HUFFMAN, 2)]:
        assert_same(
            call(*stack_module_state(members)), torch.stack([m(X, Y) for m in members]), 1e-6
        )


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("decay", [None, 0.9, 0.999, 0.9999])
def test_averaged_models(use_buffers, decay):
    function = decay and swa_utils.get_ema_multi_avg_fn(decay)
    average = swa_utils.AveragedModel(used(), multi_avg_fn=function, use_buffers=use_buffers)
    source = trained()
    for _ in range(30):
        average.update_parameters(source)
    assert_same(outcome(average), true(), 1e-5)
    assert np.array_equal(average.state_dict()["module.head._extra_state"], HUFFMAN.to_array())


def test_what_is_no_longer_a_tree_is_refused():
    model, state = used(), trained().state_dict()
    with pytest.raises(ValueError, match="no cast to half precision"):
        model.load_state_dict({key: value.bfloat16() for key, value in state.items()})
    model.head._extra_state.copy_((model.head._extra_state + state["head._extra_state"]) // 2)
    with pytest.raises(ValueError, match="no average with another"):
        model.double()(X.double(), Y)
    assert_same(outcome(loaded(model.float())), true(), 0)


def test_accelerate(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    from safetensors.torch import save_model

    save_model(trained(), file := str(tmp_path / "model.safetensors"))
    with accelerate.init_empty_weights():
        model = Network()
    model = accelerate.load_checkpoint_and_dispatch(model, file, {"": "cpu"})
    assert_same(outcome(model), true(), 0)


def test_from_pretrained_with_and_without_a_stored_head(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config, tree=CLASSES, head=True):
            super().__init__(config)
            self.body = Network(tree, seed=1)
            self.body.head = self.body.head if head else None
            self.post_init()

    source = Model(transformers.PreTrainedConfig(), HUFFMAN)
    source.save_pretrained(tmp_path)
    assert_same(outcome(Model.from_pretrained(tmp_path).body), true(source.body), 0)
    Model(source.config, head=False).save_pretrained(tmp_path)
    body = Model.from_pretrained(tmp_path, tree=HUFFMAN).body
    assert_same(outcome(with_the_weights_alone(body)), true(), 0)


def test_a_compiled_layer_follows_its_buffer_or_raises():
    torch.compiler.reset()
    model, deeper = copied_in_place(lambda a: a), Tree.huffman(1.1 ** np.arange(CLASSES))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(outcome(compiled), true(), 0)
    model.head._extra_state[5:].sub_(1).clamp_(min=0)  # the worst of one step of a moving average
    assert_same(outcome(compiled), true(), 0)
    model.head._extra_state.copy_(Network().head._extra_state)
    assert_same(outcome(compiled), true(tree=Tree.complete(CLASSES)), 0)
    model.head._extra_state.copy_(torch.from_numpy(deeper.to_array()))
    with pytest.raises(RuntimeError, match="holds another tree"):
        outcome(compiled)
    loaded(model, model.state_dict())
    assert_same(outcome(compiled), true(tree=deeper), 0)


def test_an_exported_module_loads_its_own_state_dict_and_no_other_tree():
    module = torch.export.export(Network(HUFFMAN), (X, Y)).module()
    assert_same(outcome(loaded(module)), true(), 0)
    with pytest.raises(RuntimeError, match="holds another tree"):
        loaded(module, Network(OTHER).state_dict())(X, Y)
    module = torch.export.export(on_meta(HUFFMAN), (X.to("meta"), Y.to("meta"))).module()
    assert np.array_equal(loaded(module, assign=True).head._extra_state, HUFFMAN.to_array())


@pytest.fixture
def _as_on_a_device(monkeypatch):
    monkeypatch.setattr(trees, "_on_host", lambda stored: False)


def swapped(tree, first, second):
    """The tree in which two nodes or classes, by their places in its links, have changed places."""
    array = full_array(tree)
    array[[2 + first, 2 + second]] = array[[2 + second, 2 + first]]
    return Tree.from_array(array)


def overwrite(head, tree):
    head._extra_state.data.copy_(torch.from_numpy(full_array(tree)))


@pytest.mark.usefixtures("_as_on_a_device")
def test_on_a_device_no_step_waits_though_the_buffer_is_written_before_each(monkeypatch):
    model, waits, decode = trained(), [], trees.decode
    monkeypatch.setattr(trees, "decode", lambda *args: waits.append(1) or decode(*args))
    for _ in range(10):
        model.head._extra_state.add_(0)  # as DistributedDataParallel's broadcast does
        assert_same(
            outcome(lambda *a: functional_call(model, model.state_dict(), a)), outcome(model)
        )
    model.head._extra_state.data[5:].sub_(1).clamp_(min=0)  # a moving average's rounding
    assert_same(outcome(model), true(), 0)
    other = swapped(HUFFMAN, CLASSES - 1, 2 * CLASSES - 2)
    overwrite(model.head, other)
    assert_same(outcome(model), true(tree=other), 0)
    assert len(waits) == 3
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same(outcome(compiled), true(tree=other), 0)
    assert_same(torch.func.vmap(model, (0, None))(X[None], Y)[0], true(tree=other)[0], 1e-6)


@pytest.mark.usefixtures("_as_on_a_device")
@pytest.mark.parametrize("backend", ["formula", "triton"])
def test_on_a_device_a_path_that_has_outgrown_its_room_is_nan(backend):
    pytest.importorskip("triton", minversion="3.6")
    deeper = Tree.huffman(1.1 ** np.arange(CLASSES))
    fits = torch.from_numpy((deeper.paths()[0] >= 0).sum(1) <= Tree.complete(CLASSES).depth)
    labels = torch.tensor([0, CLASSES - 1, CLASSES - 2, int(fits.nonzero()[0]), 200])
    head, x = Network().head.to(DEVICE), X[:5].to(DEVICE)
    wanted = L.hsigmoid_loss(
        x, labels.to(DEVICE), *head.parameters(), tree=deeper, reduction="none"
    )
    with dloss.backend(backend):
        head(x, labels.to(DEVICE))
        overwrite(head, deeper)
        assert head.log_prob(x)[:, 0].isnan().all()
        losses = head(x, labels.to(DEVICE))
        assert torch.equal(losses.isnan().cpu(), ~fits[labels])
        assert_same(losses[1:4], wanted[1:4], 1e-6)
        assert head.tree.depth == deeper.depth
        assert_same(head(x, labels.to(DEVICE)), wanted, 1e-5)


def test_no_write_is_missed_however_many_classes_there_are(monkeypatch):
    classes, walks, walk = 140_000, [], search.paths_agree
    monkeypatch.setattr(search, "paths_agree", lambda *args: walks.append(1) or walk(*args))
    torch.manual_seed(0)
    head, tree = L.HSigmoid(4, classes, reduction="none"), Tree.complete(classes)
    labels = torch.cat([Y[:7] + 5, torch.tensor([-100, classes - 1])])
    nodes, before = classes - 1, head(X, labels)
    # Two classes; then a class and a whole branch, which makes the tree deeper.
    for places in (nodes + 5, nodes + 77_777), (nodes + 42, 1000):
        overwrite(head, tree := swapped(tree, *places))
        given = dict(tree=tree, reduction="none")
        wanted = outcome(lambda x, _, g=given: L.hsigmoid_loss(x, labels, *head.parameters(), **g))
        assert_same(outcome(lambda x, _: head(x, labels)), wanted, 0)
        assert not torch.equal(wanted[0], before)
        before = wanted[0]
    assert len(walks) == 2
    best = int(head.topk(X, 1).indices[0])
    overwrite(head, tree := swapped(tree, nodes + best, nodes + 9))
    assert head.topk(X, 1).indices[0] == 9
    overwrite(head, swapped(tree, nodes + 9, nodes + 11))
    assert head.log_prob(X[:1]).argmax() == 11
    head._extra_state.data[2 + nodes + 5] = 2**40
    with pytest.raises(ValueError, match="is no tree"):
        head(X, labels)


def test_other_modules_with_such_a_buffer_keep_their_class():
    for values in torch.arange(3), trained().head._extra_state:
        registered, assigned = nn.Module(), nn.Module()
        registered.register_buffer("_extra_state", values)
        assigned._extra_state = nn.Buffer(values)
        assert type(registered) is type(assigned) is nn.Module

    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.inner._extra_state

    model = Scaled()
    model.inner = nn.Module()
    model.inner.register_buffer("_extra_state", torch.arange(4))
    assert type(torch.export.export(model, (X,)).module().inner) is nn.Module


def test_fx_keeps_the_layer_whole_and_traces_its_methods():
    class Predictor(Network):
        def forward(self, x, y):
            values, _ = self.head.topk(x, 2)
            return super().forward(x, y) + self.head.log_prob(x)[:, 0] + values[:, 1]

    model = Predictor(HUFFMAN)
    traced = fx.symbolic_trace(model)
    assert traced.head is model.head
    assert_same(outcome(traced), outcome(model), 0)
    alone = pickle.loads(pickle.dumps(fx.symbolic_trace(model.head)))
    assert_same(outcome(alone), outcome(model.head), 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sparse", [False, True])
def test_quantization_leaves_the_layer_in_floats(sparse):
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    model = Network(HUFFMAN, seed=1, sparse=sparse).eval()
    prepared = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (X, Y))
    prepared(X, Y)
    for quantized in quantization.quantize_dynamic(model), quantize_fx.convert_fx(prepared):
        assert type(quantized.linear) is not nn.Linear and type(quantized.head) is type(model.head)
        assert_same(quantized(X, Y), model(X, Y), 0.01)


@pytest.mark.exhaustive
def test_two_processes(tmp_path):
    program = """
        import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict as sd
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from tests.torch.test_tree_travels import *

        rank, folder = int(sys.argv[1]), sys.argv[2]
        store = dist.FileStore(f"{folder}/store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        mesh, wanted = dist.init_device_mesh("cpu", (2,)), true()

        model = nn.parallel.DistributedDataParallel(used() if rank else loaded(used()))
        assert_same(outcome(model), wanted, 0)
        (model(X, Y) + model(X, Y)).sum().backward()  # The second call rewrites the buffers.

        model = fully_shard(on_meta(), mesh=mesh).to_empty(device="cpu")
        options = sd.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        sd.set_model_state_dict(model, {} if rank else trained().state_dict(), options=options)
        assert_same(model(X, Y), wanted[0], 0)
        dcp.save(sd.get_model_state_dict(model), checkpoint_id=f"{folder}/sharded")

        old = FullyShardedDataParallel(used(), device_id=torch.device("cpu"))
        for model in used(), fully_shard(used(), mesh=mesh), old:
            state = sd.get_model_state_dict(model)
            dcp.load(state, checkpoint_id=f"{folder}/sharded")
            sd.set_model_state_dict(model, state)
            assert_same(model(X, Y), wanted[0], 0)
        dist.barrier()
        os._exit(0)
    """
    ranks = [start(program, rank, tmp_path, GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)]
    for process in ranks:
        finish(process)
