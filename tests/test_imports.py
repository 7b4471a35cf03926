"""Imports point one way and make no circle, counting those inside functions."""

import ast
import graphlib

import pytest

from tests.processes import ROOT

SOURCE = ROOT / "src"
# A package imports only from its own level and from those before it.
LEVELS = [
    {"core", "cpu", "gpu", "extras"},
    {"compiler", "losses", "ops", "heads"},
]
FRAMEWORKS = {"torch", "jax", "paddle", "onnx", "onnx_ir", "transformers"}


def module_name(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in sorted(SOURCE.rglob("*.py"))}


def imported(tree):
    """`from package import module` needs only the module, and not what its package holds."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


IMPORTS = {name: set(imported(ast.parse(path.read_bytes()))) for name, path in MODULES.items()}


def level(module):
    """Every other package is a front end, and so is a loss that is written as a user's is."""
    if module == "dloss.losses" or "dloss.custom" in IMPORTS[module]:
        return len(LEVELS)
    package = [*module.split("."), None][1]
    return next((i for i, names in enumerate(LEVELS) if package in names), len(LEVELS))


def test_no_circle():
    assert "dloss.torch.sharded.dtensors" in IMPORTS["dloss.torch.distributed"]  # a lazy one
    try:
        graphlib.TopologicalSorter(IMPORTS).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_two_folders_import_each_other():
    """A folder and those inside it count as one, to the folders beside it."""
    pairs = set()
    for name in MODULES:
        for other in IMPORTS[name] & MODULES.keys():
            a, b = (MODULES[each].relative_to(SOURCE).parent.parts for each in (name, other))
            split = next(
                (i for i, pair in enumerate(zip(a, b, strict=False)) if len(set(pair)) > 1), None
            )
            if split is not None:
                pairs.add((a[: split + 1], b[: split + 1]))
    assert (("dloss", "core"), ("dloss", "cpu")) in pairs
    assert not [(a, b) for a, b in pairs if (b, a) in pairs]


def test_imports_point_from_front_ends_to_operators_to_the_core():
    pairs = [(name, other) for name in MODULES for other in IMPORTS[name] if other in MODULES]
    assert any(level(name) > level(other) for name, other in pairs)
    assert not [(name, other) for name, other in pairs if level(name) < level(other)]


def test_heads_import_no_framework():
    heads = [IMPORTS[name] for name in MODULES if name.startswith("dloss.heads")]
    assert heads and not FRAMEWORKS & {name.split(".")[0] for name in set().union(*heads)}
