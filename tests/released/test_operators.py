"""The second release's graphs of every operator, its modules and its ONNX files."""

import importlib
import pickle

import pytest
import torch

import dloss.torch as L
from tests.released import uses
from tests.released.uses import INPUTS, unzipped

SCHEMAS = [torch._C.parse_schema(line.decode()) for line in unzipped("schemas.txt")]
RESULTS = torch.load(unzipped("results.pt"), weights_only=True)
LOSSES = RESULTS.keys() - {"layers"}
needs_the_writers_torch = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="PyTorch 2.13 wrote it"
)


def assert_as_stored(results):
    for name, arrays in results.items():
        for i, (got, wanted) in enumerate(zip(arrays, RESULTS[name], strict=True)):
            assert wanted.any(), (name, i)
            tolerance = (2**-7 if "bfloat16" in name else 1e-5) * wanted.abs().max().item()
            torch.testing.assert_close(
                got, wanted, rtol=0, atol=tolerance, msg=f"{name}, result {i}: {{}}".format
            )


def operators(graph):
    names = (str(node.target).split(".") for node in graph.nodes)
    return {parts[1] for parts in names if parts[0] == "dloss"}


def storable():
    """A sharded loss reads its processes' values, so it cannot be exported. Only `torch.compile`
    calls `tree_links`."""
    names = {schema.name.removeprefix("dloss::") for schema in SCHEMAS}
    return {name for name in names if not name.startswith(("sharded_", "tree_links"))}


def test_every_overload_takes_the_arguments_that_it_took():
    assert len(SCHEMAS) == 74
    for old in SCHEMAS:
        packet = getattr(torch.ops.dloss, old.name.removeprefix("dloss::"))
        new = getattr(packet, old.overload_name or "default")._schema
        assert new.is_backward_compatible_with(old), (old, new)


@needs_the_writers_torch
def test_an_exported_program_of_every_forward_operator():
    program = torch.export.load(unzipped("losses.pt2"))
    assert operators(program.graph) == {n for n in storable() if not n.endswith("_backward")}
    results = uses.run_named(program.module(), *INPUTS.values())
    assert results.keys() == LOSSES
    assert_as_stored(results)


@needs_the_writers_torch
def test_an_exported_training_step():
    """It hands what each forward operator saves to the backward one, by position."""
    program = torch.export.load(unzipped("step.pt2"))
    assert operators(program.graph) >= storable() - {"expression"}
    results = program.module()(*INPUTS.values())
    assert results.keys() == LOSSES
    assert_as_stored(results)


@needs_the_writers_torch
def test_a_training_step_with_the_first_releases_backward_overloads():
    """They lack the last three arguments of `checked`."""
    step = torch.export.load(unzipped("step.pt2")).module()
    for packet in torch.ops.dloss.cross_entropy_backward, torch.ops.dloss.nll_loss_backward:
        nodes = step.graph.find_nodes(op="call_function", target=packet.checked)
        assert nodes
        for node in nodes:
            node.target, node.args = packet.default, node.args[:-3]
    step.recompile()
    assert_as_stored(step(*INPUTS.values()))


def test_every_module_pickled():
    layers = torch.load(unzipped("layers.pickle"), weights_only=False)
    held = {base.__name__ for module in layers.modules() for base in type(module).__mro__}
    released = [name for module, name in pickle.load(unzipped("names.pickle")) if module != "dloss"]
    classes = [getattr(L, name) for name in released if isinstance(getattr(L, name), type)]
    assert {each.__name__ for each in classes if issubclass(each, torch.nn.Module)} <= held
    fresh = uses.AllLayers()
    fresh.load_state_dict(layers.state_dict())
    assert repr(fresh) == repr(layers)
    for each in layers, fresh:
        assert_as_stored({"layers": uses.run(each)})


def test_every_public_name_pickled():
    """A pickle names the module that defined a function, so that path must stay."""
    names = pickle.load(unzipped("names.pickle"))
    assert len(names) > 40
    for (module, name), found in names.items():
        assert found is getattr(importlib.import_module(module), name), (module, name)


def as_stored_and_expanded(name):
    model = pytest.importorskip("onnx").load(unzipped(name))
    from dloss.onnx import expand

    return model, expand(model)


def test_an_onnx_training_step():
    runtime = pytest.importorskip("onnxruntime")
    for model in as_stored_and_expanded("step.onnx"):
        feeds = {each.name: INPUTS[each.name].numpy() for each in model.graph.input}
        arrays = runtime.InferenceSession(model.SerializeToString()).run(None, feeds)
        results = {}
        for output, array in zip(model.graph.output, arrays, strict=True):
            results.setdefault(output.name.rpartition(".")[0], []).append(torch.as_tensor(array))
        assert len(results) == 32
        assert_as_stored(results)


def test_an_expanded_onnx_training_graph():
    pytest.importorskip("onnxruntime")
    from tests.onnx.test_expand import assert_recorded_results

    for model in as_stored_and_expanded("expanded.onnx"):
        assert_recorded_results(model)
