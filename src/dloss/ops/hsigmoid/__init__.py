"""Hierarchical sigmoid: a class's probability is that of the turns on its path through a tree."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dloss.core import checks
from dloss.core.errors import BadType, BadValue
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array
from dloss.ops.hsigmoid import formula
from dloss.ops.hsigmoid.tree import Tree, complete_depth


class Options(NamedTuple):
    dtype: str
    reduction: str
    ignore_index: int
    clip: float | None
    sparse: bool
    classes: int  # 0 with a path table
    depth: int  # the longest path; 0 with a path table


def results(arrays: Arrays, options: Options) -> list[Result]:
    """The loss; each step of each path and the loss's derivative there; the divisor."""
    x, _, weight, bias, _, table, _ = arrays
    steps = (x.shape[0], options.depth if table is None else table.shape[1])
    return [
        Result(steps[:1] if options.reduction == "none" else (), options.dtype),
        Result(steps, "int64"),
        Result(steps, checks.work_dtype(x, weight, bias)),
        Result((), "float64"),
    ]


OP = Operator(
    "hsigmoid_loss",
    __name__,
    ("input", "target", "weight", "bias", "links", "path_table", "path_code"),
    Options,
    results,
    formula,
    formula.check_indices,
    sparse=("weight", "bias"),
)


def check_layer(input: Array, weight: Array, bias: Array | None, tree: Tree | None) -> str:
    """Return the dtype of the loss."""
    dtype = checks.promote(
        checks.check_array("input", input, checks.FLOATS),
        checks.check_array("weight", weight, checks.FLOATS),
        None if bias is None else checks.check_array("bias", bias, checks.FLOATS),
    )
    if input.ndim != 2:
        raise BadValue(f"input has shape {tuple(input.shape)}; expected [N, D]")
    if tree is not None and not isinstance(tree, Tree):
        raise BadType(f"tree must be a dloss.Tree, got {type(tree).__name__}")
    nodes = 1 if tree is None else tree.num_nodes
    if weight.ndim != 2 or weight.shape[1] != input.shape[1] or weight.shape[0] < nodes:
        raise BadValue(
            f"weight has shape {tuple(weight.shape)}; expected [nodes, {input.shape[1]}] "
            f"with a row for each node of the tree, which has at least {nodes}"
        )
    if bias is not None:
        checks.check_shape("bias", bias, weight.shape[:1], "one for each row of weight")
    return dtype


def _check_paths(input: Array, table: Array, code: Array, tree: Tree | None) -> None:
    if table is None or code is None or tree is not None:
        raise BadValue("path_table and path_code go together, and in place of a tree")
    checks.check_array("path_table", table, checks.INDICES)
    checks.check_array("path_code", code, ("bool", *checks.INDICES))
    if table.ndim != 2 or table.shape[0] != input.shape[0]:
        raise BadValue(
            f"path_table has shape {tuple(table.shape)}; expected [{input.shape[0]}, L], "
            "with one row a sample (Tree.from_paths takes one row a class)"
        )
    checks.check_shape("path_code", code, table.shape, "the shape of path_table")


def bind(
    input: Array,
    target: Array | None,
    weight: Array,
    bias: Array | None,
    tree: Tree | None,
    path_table: Array | None,
    path_code: Array | None,
    ignore_index: int,
    reduction: str,
    clip: float | None,
    sparse: bool,
    links_of: Callable[[Tree], Array],
) -> Call:
    """`links_of` gives a tree's links as the framework's array, on the input's device."""
    dtype, links = check_layer(input, weight, bias, tree), None
    if path_table is not None or path_code is not None:
        _check_paths(input, path_table, path_code, tree)
        classes = depth = 0
    elif tree is None:
        classes = int(weight.shape[0]) + 1
        depth = complete_depth(classes)
    else:
        classes, depth = tree.num_classes, tree.depth
        links = None if tree.links is None else links_of(tree)
    if target is not None or path_table is None:
        checks.check_array("target", target, checks.INDICES)
        checks.check_shape("target", target, input.shape[:1], "one for each row of input")
    options = Options(
        dtype,
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        checks.check_integer("ignore_index", ignore_index),
        None if clip is None else checks.check_number("clip", clip, 0, math.inf),
        bool(sparse),
        classes,
        depth,
    )
    return Call(OP, (input, target, weight, bias, links, path_table, path_code), options)
