"""One file knows PyTorch's private names, and says which one a release lacks."""

import ast
import importlib.util
import re

import pytest
import torch

import dloss.torch as L
from dloss.torch import private
from tests.test_imports import IMPORTS, MODULES

OTHERS = {name: path for name, path in MODULES.items() if name != private.__name__}
PRIVATE = re.compile(r"(?<![^.:])_(?:C\b|[A-Za-z]\w+)")
NOT_PYTORCHS = {
    "_by_dloss",
    "_fields",
    "_field_defaults",
    "_asdict",
    "_make",
    "_replace",
    "_loss_function",
    "_dloss_patch",
}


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
    """A name that is misspelt, or has moved, would raise only in the calls that need it."""
    paths = re.findall(r'"(torch[\w.]*:[\w.]+)"', MODULES[private.__name__].read_text("utf-8"))
    if torch.__version__ < "2.13":
        paths.remove("torch:_C._remove_obj_from_tls")
    assert len(paths) > 25
    if not importlib.util.find_spec("onnxscript"):  # The exporter imports it.
        paths = [path for path in paths if not path.startswith("torch.onnx")]
    assert not [path for path in paths if isinstance(private._find(path), private.Missing)]


def test_any_use_of_a_missing_name_says_which_it_is():
    uses = {
        "torch._C._gone": lambda: private._find("torch:_C._gone")(1, key=2),
        "torch._gone.Class": lambda: isinstance(1, private._find("torch._gone:Class")),
        "torch.nn._gone": lambda: private._need("torch.nn:_gone"),
        "Module._gone": lambda: private._part(torch.nn.Module(), "_gone"),
    }
    for name, use in uses.items():
        with pytest.raises(RuntimeError, match=re.escape(f"{name}, which PyTorch")):
            use()


def test_a_missing_name_fails_only_the_calls_that_need_it(monkeypatch):
    monkeypatch.setattr(private, "new_wrapper", private._find("torch:Tensor._gone"))
    x, labels = torch.eye(3), torch.arange(3)
    with pytest.raises(RuntimeError, match="needs torch.Tensor._gone"):
        L.deferred_linear(x, x)
    torch.testing.assert_close(L.cross_entropy(x, labels), torch.nn.CrossEntropyLoss()(x, labels))
