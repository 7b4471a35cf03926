"""Order the eager steps of a pass around its blocks.

Steps for each class run on a block that fits in the cache. Of long rows that holds only a few, so
wherever they can, the steps for the row run before or after many blocks, on all their rows at once.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from dloss.compiler.expressions import Symbol
from dloss.compiler.rowwise.eager_lowering import program
from dloss.compiler.rowwise.graph import ancestors
from dloss.compiler.rowwise.spec import CLASS, ROW, Spec

# Each step, with its arguments, and those of them that nothing reads afterwards.
Stage = list[tuple[Symbol, list[int], list[int]]]


class Plan(NamedTuple):
    before: Stage
    within: Stage
    after: Stage
    outputs: list[list[int]]  # as `program` gives them
    sliced: set[int]  # the earlier steps that a block reads
    joined: set[int]  # a block's steps that are read after it
    saved: list[int]  # what forward leaves to backward


def _arguments(steps: Iterable[Symbol]) -> set[int]:
    return {a.index for u in steps for a in u.args}


def _stage(steps: Sequence[Symbol], later: Collection[int]) -> Stage:
    own = {u.index for u in steps}.difference(later)
    last = {a.index: u.index for u in steps for a in u.args if a.index in own}
    args = [[a.index for a in u.args] for u in steps]
    return [
        (u, a, [i for i in set(a) if last.get(i) == u.index])
        for u, a in zip(steps, args, strict=True)
    ]


def _needed(outputs: Iterable[list[Symbol]], known: Collection[int]) -> list[Symbol]:
    return ancestors([u for output in outputs for u in output], lambda u: u.index in known)


@functools.lru_cache(1024)
def _program(spec: Spec, dtype: str, mean: bool) -> tuple[list, dict, list[Symbol]]:
    """And forward's steps for the row that a gradient reads. A maximum of computed values is taken
    anew, as it must equal one of them to the bit."""
    results, gradients = program(spec, dtype, mean)
    rows = {
        u.index
        for u in _needed(results, ())
        if u.args and not u.per_class and u.op != "float"
        if u.op not in ("max", "row_max") or u.args[0].op == "float"
    }
    return results, gradients, [u for u in _needed(gradients.values(), rows) if u.index in rows]


@functools.lru_cache(1024)
def plan(spec: Spec, dtype: str, mean: bool, wanted: tuple[int, ...] | None) -> Plan:
    """Of backward for the arrays that are `wanted`, or for None of forward."""
    results, gradients, saved = _program(spec, dtype, mean)
    if wanted is None:
        outputs, wide, known = results, [kind == CLASS for kind in spec.results], set()
    else:
        outputs, wide = [gradients[i] for i in wanted], [spec.roles[i] != ROW for i in wanted]
        known = {u.index for u in saved}
    steps = [u for u in _needed([*outputs, saved * (not known)], known) if u.index not in known]
    late: set[int] = set()
    for u in steps:
        if (u.per_class and u.op != "array") or _arguments([u]) & late:
            late.add(u.index)
    written = [u for output, each in zip(outputs, wide, strict=False) if each for u in output]
    walks = [u for u in steps if any(a.per_class for a in (u, *u.args))]
    inside = {u.index for u in ancestors(walks + written, lambda u: u.index not in late)} & late
    within = [u for u in steps if u.index in inside]
    after = [u for u in steps if u.index in late and u.index not in inside]
    narrow = [output for output, each in zip(outputs, [*wide, False], strict=False) if not each]
    kept = {u.index for output in (*narrow, saved * (not known)) for u in output}
    in_blocks = _arguments(within) | {u.index for u in written}
    later = kept | _arguments(after)
    return Plan(
        _stage([u for u in steps if u.index not in late], in_blocks | later),
        _stage(within, later | {u.index for u in written}),
        _stage(after, kept),
        [[u.index for u in output] for output in outputs],
        in_blocks - inside,
        later & inside,
        [u.index for u in saved],
    )
