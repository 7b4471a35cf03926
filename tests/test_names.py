"""Each front end's public names are those that its pages list."""

import importlib
import inspect
import re
from importlib.util import find_spec

import pytest

from tests.processes import ROOT

PAGES = {
    "dloss": ["operators"],
    "dloss.torch": ["pytorch", "language-models", "hsigmoid"],
    "dloss.jax": ["jax"],
    "dloss.paddle": ["paddle"],
    "dloss.transformers": ["transformers"],
    "dloss.onnx": ["onnx"],
    "dloss.testing": ["checker"],
}
every_module = pytest.mark.parametrize(
    "name", [name for name in PAGES if name != "dloss.paddle" or find_spec("paddle")]
)


def pages(*stems):
    return "\n".join((ROOT / "docs" / f"{stem}.md").read_text("utf-8") for stem in stems)


def exported(name):
    module = importlib.import_module(name)
    return {key: getattr(module, key) for key in module.__all__}


def methods(kind):
    """The public methods and properties that a class adds to those of its bases."""
    inherited = {key for base in kind.__mro__[1:] for key in vars(base)}
    added = {key: a for key, a in vars(kind).items() if key[0] != "_" and key not in inherited}
    return {key for key, a in added.items() if hasattr(a, "__get__")}


@every_module
def test_every_public_name_is_documented(name):
    code = re.findall(r"(?ms)^```.*?^```|`[^`]+`|^## \w+$", pages(*PAGES[name]))
    words, public = set(re.findall(r"\w+", " ".join(code))), exported(name)
    classes = {key: kind for key, kind in public.items() if inspect.isclass(kind)}
    members = {f"{key}.{method}" for key, kind in classes.items() for method in methods(kind)}
    names = public.keys() | members
    assert not {key for key in names if key.split(".")[-1] not in words}


@every_module
def test_every_documented_name_is_public(name):
    """Those in a table of names, and those that any page takes from the module."""
    own, listed = pages(*PAGES[name]), set()
    for head, rows in re.findall(r"(?m)^\| (?:name|function) \| (.*) \|\n((?:\|.*\n)+)", own):
        for row in rows.splitlines():
            cells = row.split("|")[1 : 3 if head == "module" else 2]
            listed |= set(re.findall(r"`(\w+)[`(]", " ".join(cells)))
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        for prefix in name, *re.findall(rf"import {name} as (\w+)", text):
            listed |= set(re.findall(rf"(?<![\w.]){re.escape(prefix)}\.(\w+)", text))
        for names in re.findall(rf"from {name} import (.*)", text):
            listed |= set(names.split(", "))
    listed -= {module.partition(".")[2] for module in PAGES}
    if name == "dloss.torch":
        listed -= vars(importlib.import_module("torch.nn.functional")).keys()
    assert listed and listed <= exported(name).keys()


@every_module
def test_a_module_shows_no_other_operator_or_class(name):
    shown = vars(importlib.import_module(name)).items()
    public = {key for key, a in shown if key[0] != "_" and not inspect.ismodule(a)}
    stock = vars(importlib.import_module("torch.nn.functional")) if name == "dloss.torch" else {}
    assert public - {"require"} - (stock.keys() - exported(name).keys()) == exported(name).keys()


def test_documented_methods_of_a_tree_exist():
    tree = exported("dloss")["Tree"].complete(2)
    listed = set(re.findall(r"\b[Tt]ree\.(\w+)", pages("operators", "pytorch")))
    assert listed and listed <= set(dir(tree))
