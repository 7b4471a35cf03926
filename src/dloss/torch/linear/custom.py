"""A rowwise loss's `linear`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dloss.compiler.rowwise import columns
from dloss.heads import rowwise as of_head
from dloss.torch import custom, distributed, private
from dloss.torch import namespace as xp
from dloss.torch.linear import calls

OP = calls.defined(of_head.OP)
private.while_tracing(columns.moving)
private.while_tracing(columns.row_condition)


def run_on_head(describe: Callable[[Tensor], Any], x: Tensor, weight: Tensor, bias: Any) -> Any:
    shape, name = of_head.check(x, weight, bias)
    dtype = getattr(torch, name)
    scores = torch.zeros((), dtype=dtype, device=x.device).expand(shape)
    rows, _, outputs = custom.bound(describe(scores))
    spec = rows.options.spec(rows.arrays)
    if not columns.has_columns(spec):
        head: Any = [a if a is None else a.to(dtype) for a in (x, weight, bias)]
        return custom.run_loss_function(describe(F.linear(*head)))
    call = of_head.in_range(calls.prepare(OP, of_head.bind(xp, rows, x, weight, bias), None, None))
    is_sharded = distributed.any_distributed(call.arrays)
    value = distributed.run(call, calls.run) if is_sharded else calls.run(call)
    parts = columns.results(xp, value, spec, rows.options.reduction)
    return custom.results(rows, outputs, [a.clone() for a in parts])  # A view takes no `+=`.
