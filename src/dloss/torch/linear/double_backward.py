"""A backward pass that is itself differentiated, a chunk of tokens at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core import checks
from dloss.core.operator import Arrays, Operator, replaced
from dloss.core.primitives import Namespace, unreduce
from dloss.heads import chunks
from dloss.heads.linear import is_by_token
from dloss.torch import routes

_ARRAYS = 14  # of the logits' size, that differentiating a head's backward pass holds at once
# glibc gives arrays of this many bytes back to the system. Smaller ones stay in its heap, which the
# graph's own small blocks keep from being reused.
_MAPPED = 32 << 20


def _size(arrays: Arrays, options: Any) -> int:
    heads = chunks.heads_of(arrays, options)
    row = heads[0].width * chunks.BYTES[heads[0].work]
    most = chunks.most_tokens(_ARRAYS * len(heads) * row, arrays[0].shape[-1], arrays[0].is_cpu)
    return options.chunk or max(most, _MAPPED // max(1, row) + 1)


class Chunked(Operator):
    """Each chunk is a checkpoint, so that the graph of the gradients holds no logits."""

    def differentiate(
        self, xp: Namespace, g: Tensor, arrays: Arrays, options: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        whole, lead = super().differentiate, arrays[0].ndim - 1
        if routes.transformed() or torch.compiler.is_compiling() or routes.is_fake(g):
            return whole(xp, g, arrays, options, wanted)
        tokens, size = math.prod(arrays[0].shape[:-1]), _size(arrays, options)
        work = getattr(torch, checks.work_dtype(*arrays))
        objective = self.driver.formula.objective(xp, arrays, options, work)
        shared = [
            i
            for i, a in enumerate(arrays)
            if not is_by_token(self.arrays[i], a, arrays[0], options)
        ]
        # Class weights also have a gradient through a mean's divisor, which no chunk knows.
        if tokens <= size or any(wanted[i] for i in shared if self.arrays[i] == "weight"):
            return whole(xp, g, arrays, options, wanted)
        from torch.utils.checkpoint import checkpoint

        def prepared(i: int, a: Any) -> Any:
            if a is None or i not in shared:
                return a if a is None else a.reshape(tokens, *a.shape[lead:])
            return a.to(work)  # Its gradient adds up over the chunks.

        if options.reduction == "none":
            g, each = g.reshape(tokens, *g.shape[lead:]), options
        else:
            g = unreduce(xp, g.to(work), options.reduction, objective.count())
            each = replaced(options, reduction="sum")
        flat = [prepared(i, a) for i, a in enumerate(arrays)]
        parts: dict[int, list[Tensor]] = {i: [] for i, want in enumerate(wanted) if want}
        for cut in chunks.cuts(tokens, size):
            own = [a if a is None or i in shared else a[cut] for i, a in enumerate(flat)]
            own_g = g[cut] if options.reduction == "none" else g
            found = checkpoint(
                lambda g, *own: whole(xp, g, own, each, wanted), own_g, *own,
                use_reentrant=False, preserve_rng_state=False,
            )  # fmt: skip
            for i, before in parts.items():
                before.append(before.pop() + found[i] if before and i in shared else found[i])
        whole_of = {i: some[0] if i in shared else torch.cat(some) for i, some in parts.items()}
        return [
            whole_of[i].reshape(a.shape).to(a.dtype) if i in parts else None
            for i, a in enumerate(arrays)
        ]
