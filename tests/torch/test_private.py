"""One file knows PyTorch's private names, and dloss survives the loss of any."""

import ast
import importlib.util
import json
import os
import re

import pytest
import torch

from dloss.torch import private
from tests import processes
from tests.test_imports import IMPORTS, MODULES

OTHERS = {name: path for name, path in MODULES.items() if name != private.__name__}
PRIVATE = re.compile(r"(?<![^.:])_(?:C\b|[A-Za-z]\w+)")
NOT_PYTORCHS = {"_fields", "_asdict", "_make", "_replace", "_loss_function", "_dloss_patch"}
_TREE = ast.parse(MODULES[private.__name__].read_bytes())
# Each string by which `private.py` asks for something.
NAMES = sorted(
    {
        node.value
        for node in ast.walk(_TREE)
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and re.fullmatch(
            r"(torch[.:]|_[a-z]|fake_mode|from_functional|one_graph)[\w.:]*", node.value
        )
    }
)
EAGER = ["eager", "forward_mode", "transforms", "virtual_tensors"]
USES = [*EAGER, "recorded", "compiled", "layer", "fx", "patched"]
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def named(tree):
    """Attributes, imports, overriding methods, and strings that could be given to `getattr`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield node.name
        elif isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.ClassDef):
            yield from (each.name for each in node.body if isinstance(each, ast.FunctionDef))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            yield str(node.value)


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def private_names(source, own=()):
    tree = ast.parse(source)
    inherited = {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(torch)}
    allowed = ({*defined(tree), *own} - inherited) | NOT_PYTORCHS
    return {part for name in named(tree) for part in PRIVATE.findall(name)} - allowed


def test_the_search_finds_every_way_to_name_one():
    source = """
from torch._subclasses import FakeTensor
from torch.utils import _pytree
class Layer(Module):
    def _apply(self):
        self._own = torch._C, self._buffers, getattr(self, "_mark"), modules["torch._dynamo"]
"""
    found = private_names(source)
    assert found == {"_subclasses", "_pytree", "_apply", "_C", "_buffers", "_mark", "_dynamo"}


def test_no_other_file_names_a_private_api():
    users = [name for name in OTHERS if "torch" in re.split(r"\W", " ".join(IMPORTS[name]))]
    own = {each for name in users for each in defined(ast.parse(OTHERS[name].read_bytes()))}
    found = {name: private_names(OTHERS[name].read_bytes(), own) for name in users}
    # These are TRL's, and patch_trl tries them first.
    found["dloss.transformers.trl"] -= {
        "_ChunkedLogProbFunction",
        "_use_triton",
        "_chunked_divergence_loss",
    }
    assert len(users) > 20 and not {name: each for name, each in found.items() if each}


def test_this_release_lacks_none():
    """A twin would hide that a name is misspelt, or has moved."""
    paths = [name for name in NAMES if ":" in name]
    assert len(paths) > 25
    if not importlib.util.find_spec("onnxscript"):  # The exporter imports it.
        paths = [path for path in paths if not path.startswith("torch.onnx")]
    assert not [path for path in paths if isinstance(private._find(path), private.Missing)]


def outcomes(trials):
    code = "import json, sys; from tests.torch.lacking import main; main(json.loads(sys.argv[1]))"
    printed = processes.run(code, json.dumps(trials)).splitlines()
    return [json.loads(line) for line in printed if line.startswith('{"')]


def assert_right_or_clear(found, names):
    for use, outcome in found.items():
        clear = "which PyTorch" in outcome or "No ONNX function found" in outcome
        assert outcome == "right" or (clear and use not in EAGER), (names, use, outcome)


@pytest.mark.exhaustive
@needs_fork
def test_with_none_of_them_it_imports_and_with_one_it_runs():
    """A call that may be recorded needs that one."""
    rest = [name for name in NAMES if "BelowAutograd" not in name]
    none, one = outcomes([(NAMES, ["eager"]), (rest, [*EAGER, "recorded", "layer", "fx"])])
    assert "needs torch._C._AutoDispatchBelowAutograd" in none["eager"]
    assert_right_or_clear(one, "all but one")
    assert "which PyTorch" in one["layer"]


@pytest.mark.exhaustive
@needs_fork
@pytest.mark.parametrize("part", range(4))
def test_without_each_a_call_is_right_or_says_what_it_lacks(part):
    trials = [([name], ["exported_to_onnx"] if "onnx" in name else USES) for name in NAMES[part::4]]
    for (names, _), found in zip(trials, outcomes(trials), strict=True):
        assert_right_or_clear(found, names)
