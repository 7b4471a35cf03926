"""Each public name has a whole docstring whose example runs, and the pages use no other name."""

import ast
import doctest
import importlib
import inspect
import re
import zipfile
from importlib.util import find_spec

import numpy as np
import pytest

import dloss
from tests.processes import ROOT

MODULES = ["dloss"] + [
    f"dloss.{name}"
    for name in ("losses", "torch", "jax", "paddle", "transformers", "onnx", "testing")
]
STANDS_FOR = {"dloss.torch": "torch.nn.functional", "dloss.paddle": "paddle.nn.functional"}
every_module = pytest.mark.parametrize(
    "name", [name for name in MODULES if name != "dloss.paddle" or find_spec("paddle")]
)


def exported(name):
    module = importlib.import_module(name)
    return {key: getattr(module, key) for key in module.__all__}


def borrowed(name):
    """The names of the module that a front end stands in for."""
    return set(dir(importlib.import_module(STANDS_FOR[name]))) if name in STANDS_FOR else set()


def methods(kind):
    """The public methods and properties that a class adds to those of its bases."""
    inherited = {key for base in kind.__mro__[1:] for key in vars(base)}
    added = {key: a for key, a in vars(kind).items() if key[0] != "_" and key not in inherited}
    return {key for key, a in added.items() if hasattr(a, "__get__")}


def sections(thing):
    parts = re.split(r"(?m)^(\w+):\n", inspect.cleandoc(thing.__doc__))
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@every_module
def test_every_argument_result_and_method_is_described(name):
    for key, thing in exported(name).items():
        found = sections(thing)
        listed = re.findall(r"(?m)^    \**(\w+): \S", found.get("Args", ""))
        if inspect.isclass(thing):
            assert all(getattr(thing, method).__doc__ for method in methods(thing)), key
        if inspect.isfunction(thing) or hasattr(thing, "state_dict"):
            assert listed == list(inspect.signature(thing).parameters), key
            assert "Returns" in found or not listed, key


@every_module
def test_every_example_runs(name):
    known = {"dloss": dloss, "np": np}
    for module in {"torch", name.removeprefix("dloss.")} & {"torch", "jax", "paddle", "onnx"}:
        known[module] = importlib.import_module(module)
    known["jnp"] = getattr(known.get("jax"), "numpy", None)
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for key, thing in exported(name).items():
        example = doctest.DocTestParser().get_doctest(thing.__doc__, known, key, None, 0)
        assert runner.run(example, out=report.append).attempted, key
    assert not report, "".join(report)


def test_the_wheel_holds_the_whole_text_for_editors(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    wheel = zipfile.ZipFile(tmp_path / pytest.importorskip("hatchling.build").build_wheel(tmp_path))
    names = wheel.namelist()
    assert len(set(names)) == len(names) and "dloss/py.typed" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)
    for thing in [*exported("dloss").values(), *exported("dloss.torch").values()]:
        tree = ast.parse(wheel.read(thing.__module__.replace(".", "/") + ".py"))
        (node,) = (node for node in tree.body if getattr(node, "name", "") == thing.__name__)
        assert ast.get_docstring(node).strip() == inspect.getdoc(thing).strip()
        assert "described" not in "".join(map(ast.unparse, node.decorator_list))


@every_module
def test_every_name_that_a_page_takes_from_a_module_is_public(name):
    listed = set()
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        for prefix in name, *re.findall(rf"import {name} as (\w+)", text):
            listed |= set(re.findall(rf"(?<![\w.]){re.escape(prefix)}\.(\w+)", text))
        for names in re.findall(rf"from {name} import (.*)", text):
            listed |= set(names.split(", "))
    listed -= {module.partition(".")[2] for module in MODULES}
    listed -= borrowed(name)
    assert listed and listed <= exported(name).keys()


@every_module
def test_a_module_shows_no_other_operator_or_class(name):
    shown = vars(importlib.import_module(name)).items()
    public = {key for key, a in shown if key[0] != "_" and not inspect.ismodule(a)}
    assert public - {"require"} - (borrowed(name) - exported(name).keys()) == exported(name).keys()
