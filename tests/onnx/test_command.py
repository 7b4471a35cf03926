import functools
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from dloss import cli
from tests.onnx.front import info, model_of, session
from tests.onnx.test_expand import DATA, assert_recorded_results

MLP = DATA / "mlp_training.onnx"
W, V = np.random.default_rng(0).standard_normal((2, 2000), np.float32)


def expand(*words):
    return cli.main(["onnx", "expand", *map(str, words)])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def save_with_data(path, w=W, one_file=True):
    """An initializer and a constant, each stored outside the model."""
    nodes = [
        helper.make_node("Constant", [], ["v"], value=numpy_helper.from_array(V, "v")),
        helper.make_node("ReluGrad", ["w", "v"], ["y"], domain="com.microsoft"),
    ]
    model = model_of(nodes, [], [info("y", "f", 1)], initializer=[numpy_helper.from_array(w, "w")])
    path.parent.mkdir(exist_ok=True)
    onnx.save(
        model, path, save_as_external_data=True, all_tensors_to_one_file=one_file,
        location=f"{path.name}.data", convert_attribute=True,
    )  # fmt: skip
    return path


def assert_gives(path, w=W):
    onnx.checker.check_model(path)
    assert path.stat().st_size < w.nbytes
    np.testing.assert_array_equal(session(path).run(None, {})[0], w * (V > 0))


@pytest.mark.parametrize("flags", [[], ["--inline"]])
def test_expands_a_file(tmp_path, flags):
    assert expand(MLP, tmp_path / "out.json", *flags) == 0  # The name does not choose the format.
    assert list(tmp_path.iterdir()) == [tmp_path / "out.json"]
    model = onnx.load(tmp_path / "out.json", "protobuf")
    assert bool(model.functions) != bool(flags)
    assert_recorded_results(model)


@pytest.mark.parametrize(("one_file", "flags"), [(True, []), (False, []), (True, ["--inline"])])
def test_external_data_follows_the_model(tmp_path, one_file, flags):
    source = save_with_data(tmp_path / "from" / "in.onnx", one_file=one_file)
    assert expand(source, tmp_path / "out.onnx", *flags) == 0
    shutil.rmtree(source.parent)
    assert {path.name for path in tmp_path.iterdir()} == {"out.onnx", "out.onnx.data"}
    assert_gives(tmp_path / "out.onnx")


def test_other_data_is_never_overwritten(tmp_path):
    out = save_with_data(tmp_path / "out.onnx", w=-W)
    shutil.copy(out, tmp_path / "backup.onnx")
    out.chmod(0o640)
    source, before = save_with_data(tmp_path / "in.onnx"), contents(tmp_path)
    for _ in range(2):  # The second run finds its data there already.
        assert expand(source, out) == 0
    assert_gives(out)
    after = contents(tmp_path)
    assert {p.name for p in after if after[p] != before.get(p)} == {"out.onnx", "out.onnx.1.data"}
    assert out.stat().st_mode & 0o777 == 0o640


def test_in_place(tmp_path):
    path = save_with_data(tmp_path / "model.onnx")
    assert expand(path, path) == 0
    assert_gives(path)


@pytest.fixture
def fails(tmp_path, capsys):
    """Run the command over an existing result, and see that it fails and changes nothing."""
    (tmp_path / "out.onnx").write_text("precious")

    def run(source, result=tmp_path / "out.onnx", status=2):
        before = contents(tmp_path)
        assert expand(source, result) == status
        assert contents(tmp_path) == before
        return capsys.readouterr().err

    return run


def test_unknown_operators_are_listed(tmp_path, fails):
    model = onnx.load(MLP)
    next(node for node in model.graph.node if node.op_type == "ReluGrad").op_type = "EluGrad"
    onnx.save(model, tmp_path / "in.onnx")
    error = fails(tmp_path / "in.onnx", status=1)
    assert "com.microsoft.EluGrad at node 'activation_Grad/ReluGrad_0'" in error


def test_truncated_file(tmp_path, fails):
    whole, model = MLP.read_bytes(), onnx.load(MLP)
    del model.opset_import[2:]  # A cut here falls between two fields.
    for length in 0, 2, 100, len(whole) // 2, model.ByteSize(), len(whole) - 1:
        (tmp_path / "in.onnx").write_bytes(whole[:length])
        assert "ONNX model" in fails(tmp_path / "in.onnx")


def test_other_kind_of_file(fails):
    for path in DATA / "mlp_training.inputs.npz", Path(__file__):
        assert f"{path}: not an ONNX model" in fails(path)


def test_bad_paths(tmp_path, fails):
    assert "No such file" in fails(tmp_path / "absent.onnx")
    assert "not a regular file" in fails(MLP, tmp_path)
    assert "does not exist" in fails(MLP, tmp_path / "absent" / "out.onnx")


def test_short_or_missing_data(tmp_path, fails):
    source, data = save_with_data(tmp_path / "in.onnx"), tmp_path / "in.onnx.data"
    data.write_bytes(data.read_bytes()[:-8])
    assert "cannot read the data of 'v'" in fails(source)
    data.unlink()
    assert "cannot read the data of" in fails(source)


def without_lengths(path):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer[0], model.graph.node[0].attribute[0].t:
        assert tensor.external_data.pop().key == "length"
    path.write_bytes(model.SerializeToString())
    return path


def test_data_without_a_length_has_that_of_its_shape(tmp_path, fails):
    source, data = without_lengths(save_with_data(tmp_path / "in.onnx")), tmp_path / "in.onnx.data"
    assert expand(source, tmp_path / "whole.onnx") == 0
    assert_gives(tmp_path / "whole.onnx")
    data.write_bytes(data.read_bytes()[:-8])
    assert "cannot read the data of 'v'" in fails(source)


@pytest.mark.parametrize("name", ["from/in.onnx.data", "from/../alias/in.onnx.data", "link"])
def test_the_inputs_weights_are_never_the_result(tmp_path, fails, name):
    source = save_with_data(tmp_path / "from" / "in.onnx")
    (tmp_path / "alias").symlink_to("from")
    (tmp_path / "link").symlink_to("from/in.onnx.data")
    assert "holds the weights of" in fails(source, tmp_path / name)


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes")
@pytest.mark.parametrize(
    ("model", "data", "wanted"),
    [(0o600, 0o644, [0o600, 0o600]), (0o444, 0o640, [0o644, 0o640]), (0o644, 0o644, [0o644] * 2)],
)
def test_private_weights_stay_private(tmp_path, request, model, data, wanted):
    request.addfinalizer(functools.partial(os.umask, os.umask(0o022)))
    save_with_data(tmp_path / "in.onnx").chmod(model)
    (tmp_path / "in.onnx.data").chmod(data)
    assert expand(tmp_path / "in.onnx", tmp_path / "out") == 0
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("out", "out.data")] == wanted


def test_failure_at_the_last_step(tmp_path, fails, monkeypatch):
    def refuse(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(Path, "replace", refuse)
    assert "the disk is full" in fails(save_with_data(tmp_path / "in.onnx"))
