"""From DTensors to each process's own part of a call, and back.

One axis of the mesh may shard the classes. Along the others, a call stays sharded as its input is,
wherever its parts are independent. All else is gathered or summed first. A plain tensor stands for
one that every process holds alike.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dloss.core.errors import BadValue
from dloss.core.operator import Arrays

# Before 2.12, `to_local`'s backward pass cuts the graph, so higher derivatives would lack terms.
_FIRST_ORDER_ONLY = torch.__version__ < "2.12"


def _refuse_higher_order(gradient: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph=True through a DTensor needs PyTorch 2.12 or later")


def cuts(a: Any, axes: Sequence[int]) -> dict[int, int]:
    """Each axis of the mesh that cuts one of these axes of the array, and which."""
    shards = [(i, p) for i, p in enumerate(getattr(a, "placements", ())) if type(p) is Shard]
    return {i: axis for i, p in shards for axis in axes if p.dim == axis}


class Layout:
    def __init__(self, arrays: Arrays, free: Sequence[int], vocabulary: int | None = None) -> None:
        """The first array's `free` axes stay sharded. `vocabulary` is an axis of the mesh."""
        self.mesh, *others = [a.device_mesh for a in arrays if isinstance(a, DTensor)]
        for other in others:
            if other is not self.mesh and other != self.mesh:
                raise BadValue(f"the DTensors must share one mesh, got {self.mesh} and {other}")
        self.vocabulary, self.shape = vocabulary, arrays[0].shape
        self.batch = {i: axis for i, axis in cuts(arrays[0], free).items() if i != vocabulary}

    def _placements(self, sharded: dict[int, int], others: Placement) -> list[Placement]:
        """`others` is for the axes of the mesh that cut the call, but not this array."""
        divided = [*self.batch, self.vocabulary]
        return [
            Shard(sharded[i]) if i in sharded else others if i in divided else Replicate()
            for i in range(self.mesh.ndim)
        ]

    def _cuts(self, shape: Sequence[int], axes: Sequence[Any]) -> dict[int, int]:
        """`self.batch` for an array that has these axes of the input, or broadcasts along them."""
        own = {i: axes.index(axis) for i, axis in self.batch.items() if axis in axes}
        return {i: k for i, k in own.items() if shape[k] == self.shape[axes[k]]}

    def local(
        self, a: Any, classes: int | None = None, shift: int | None = None, axes: Sequence[int] = ()
    ) -> Any:
        """This process's part of an array whose classes are on axis `classes`, and whose other
        axes are the input's moved by `shift`, or are these `axes` of the input. Where it is not
        cut, its gradient is partial."""
        if a is None:
            return None
        if not isinstance(a, DTensor):
            a = DTensor.from_local(a, self.mesh, self._placements({}, Replicate()), run_check=False)
        sharded = self._cuts(a.shape, axes if shift is None else range(-shift, a.ndim - shift))
        if classes is not None and self.vocabulary is not None:
            sharded[self.vocabulary] = classes
        held = a.redistribute(self.mesh, self._placements(sharded, Replicate()))
        own = held.to_local(grad_placements=self._placements(sharded, Partial()))
        if _FIRST_ORDER_ONLY and own.requires_grad and not torch.compiler.is_compiling():
            own.register_hook(_refuse_higher_order)
        return own

    def joined(
        self, own: Tensor, shape: Sequence[int], axes: Sequence[Any] | None = None
    ) -> DTensor:
        """The whole of a result that has these `axes` of the input. By default it has the free
        ones, or none if all hold it alike."""
        free = self.batch if len(shape) else {}
        placements = self._placements(
            free if axes is None else self._cuts(shape, axes), Replicate()
        )
        stride = [1] * len(shape)
        for i in reversed(range(1, len(shape))):
            stride[i - 1] = stride[i] * shape[i]
        return DTensor.from_local(
            own.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=tuple(stride)
        )

    def combined(self, own: Tensor, axes: Sequence[int], how: str = "sum") -> Tensor:
        """The reduction of every process's tensor along these axes of the mesh."""
        parts = [Partial(how) if i in axes else Replicate() for i in range(self.mesh.ndim)]
        return DTensor.from_local(own, self.mesh, parts).full_tensor()
