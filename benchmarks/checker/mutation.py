"""Change one arithmetic operation in an installed backward pass, in every way that applies."""

import ast
import copy
import importlib
import linecache
import runpy
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

_SUMS = ast.Add, ast.Sub
# Each operation's opposite, and what it is called to take that or to drop an operand.
_CHANGES = {
    ast.Add: (ast.Sub, "sign", "term"),
    ast.Sub: (ast.Add, "sign", "term"),
    ast.Mult: (ast.Div, "inverse", "factor"),
    ast.Div: (ast.Mult, "inverse", "factor"),
}
_NO_VALUE = ("shape", "dtype", "device", "stride", "size", "numel", "dim", "ndim")


class Source:
    """A class, and the functions that its module's `backward` may call."""

    def __init__(self, target: str, helpers: tuple[str, ...]) -> None:
        module, self.name = target.split(":")
        package, _, file = module.partition("/")  # A file is run without importing its package.
        if file:
            self.names = runpy.run_path(str(distribution(package).locate_file(module)))
        else:
            self.names = vars(importlib.import_module(module))
        tree = ast.parse(Path(self.names["__file__"]).read_text("utf-8"))
        names = {self.name, *helpers}
        self.tree = ast.Module([n for n in tree.body if getattr(n, "name", "") in names], [])
        self.helpers = helpers

    def load(self, tree: ast.Module) -> Any:
        """Triton reads a kernel's source again, so that goes into the cache of lines."""
        text = ast.unparse(tree) + "\n"
        path = f"<mutant {hash(text)}>"
        linecache.cache[path] = len(text), None, text.splitlines(True), path
        exec(compile(text, path, "exec"), names := dict(self.names))
        return names[self.name]

    def mutants(self) -> Iterator[tuple[str, ast.Module]]:
        """Each with its kind and place, as "sign@12:8"."""
        for function in ast.walk(self.tree):
            if isinstance(function, ast.FunctionDef) and function.name in (
                "backward",
                *self.helpers,
            ):
                for node, kind, new in _changes(function):
                    place = f"{node.lineno}:{node.col_offset}-{node.end_col_offset}"
                    yield f"{kind}@{place}", copy.deepcopy(self.tree, {id(node): new})


def _values(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below it, but for addresses, indices and sizes: a change there corrupts memory."""
    if isinstance(node, ast.Attribute) and node.attr in _NO_VALUE:
        return
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Subscript):
        children = [node.value]
    elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("tl.load", "tl.store"):
        children = node.args[1:2] if ast.unparse(node.func) == "tl.store" else []
    for child in children:
        yield from _values(child)


def _changes(function: ast.FunctionDef) -> Iterator[tuple[Any, str, ast.expr]]:
    """Only operations on data count: on what a kernel loads, or on another function's arguments."""
    is_kernel = "tl.load" in ast.unparse(function)
    parameters = [a.arg for a in function.args.args]
    data = set() if is_kernel else {p for p in parameters if not p.isupper() or len(p) < 3}

    def holds_data(node: ast.AST) -> bool:
        return any(
            getattr(n, "id", "") in data or ast.unparse(getattr(n, "func", n)) == "tl.load"
            for n in _values(node)
        )

    for node in (n for statement in function.body for n in _values(statement)):
        if isinstance(node, ast.Assign) and holds_data(node.value):
            data |= {n.id for t in node.targets for n in ast.walk(t) if isinstance(n, ast.Name)}
        elif isinstance(node, ast.Name) and function.name == "backward":
            if node.id in parameters[1:] and isinstance(node.ctx, ast.Load):
                yield node, "upstream", ast.parse(f"torch.ones_like({node.id})", mode="eval").body
        elif isinstance(node, ast.BinOp) and type(node.op) in _CHANGES and holds_data(node):
            a, b, op = node.left, node.right, type(node.op)
            opposite, swapped, dropped = _CHANGES[op]
            yield node, swapped, ast.BinOp(a, opposite(), b)
            yield node, dropped, a if holds_data(a) else b
            for inner, outer in (a, b), (b, a):
                if op is ast.Mult and isinstance(inner, ast.BinOp) and type(inner.op) in _SUMS:
                    moved = ast.BinOp(ast.BinOp(outer, op(), inner.left), inner.op, inner.right)
                    yield node, "bracket", moved
