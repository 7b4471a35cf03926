"""Which axes of a mesh split which axes of a sweep.

Only tokens, batches and classes are ever split. A split width would leave each device a part of
every logit to add up, so such an array is gathered before the loop.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dloss.jax.linear.sweep import CLASSES, Names, Sweep

Axes = tuple[str, ...]  # of a mesh
Layout = dict[str, Axes]  # by the name of an array's axis


def _factorings(n: int) -> Iterator[tuple[int, ...]]:
    """Its prime factors, in each order."""
    if n == 1:
        yield ()
    for p in range(2, n + 1):
        if n % p == 0 and all(p % q for q in range(2, p)):
            yield from ((p, *rest) for rest in _factorings(n // p))


def axes_of(entry: Any) -> Axes:
    """Those in one place of a `PartitionSpec`."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def from_type(names: Names, aval: Any) -> Layout:
    return dict(zip(names, map(axes_of, aval.sharding.spec), strict=True))


def _on_mesh(mesh: Mesh, names: Names, sharding: Any) -> Layout:
    """Read from where the first device's neighbours start."""
    parts = sharding.devices_indices_map((mesh.size,) * len(names))
    neighbours = np.eye(mesh.devices.ndim, dtype=int)
    blocks = {
        axis: parts[mesh.devices[tuple(step)]]
        for axis, step in zip(mesh.axis_names, neighbours, strict=True)
    }
    layout = {}
    for k, name in enumerate(names):
        starts = {axis: block[k].start for axis, block in blocks.items() if block[k].start}
        layout[name] = tuple(sorted(starts, key=starts.__getitem__, reverse=True))
    return layout


def from_devices(
    devices: Sequence[Any], names: Sequence[Names], shardings: Sequence[Any]
) -> tuple[Mesh, list[Layout]]:
    """A mesh that has these shardings, and their layouts. XLA does not name the program's own mesh,
    and may use a part of an axis, so this one's axes are primes. If none fits, XLA reshards."""
    for shape in _factorings(len(devices)):
        mesh = Mesh(np.reshape(devices, shape), tuple(f"dloss{k}" for k in range(len(shape))))
        found = [_on_mesh(mesh, *pair) for pair in zip(names, shardings, strict=True)]
        if all(
            NamedSharding(mesh, spec(own, layout)).is_equivalent_to(sharding, len(own))
            for own, layout, sharding in zip(names, found, shardings, strict=True)
        ):
            break
    return mesh, found


def shares(mesh: Any, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def own_sizes(mesh: Any, layout: Layout, sizes: dict[str, int]) -> dict[str, int]:
    return {name: n // shares(mesh, layout.get(name, ())) for name, n in sizes.items()}


def spec(names: Names, *layouts: Layout) -> PartitionSpec:
    """That of an array which is split by each of the `layouts` in turn."""
    axes = (tuple(axis for layout in layouts for axis in layout.get(name, ())) for name in names)
    return PartitionSpec(*(some or None for some in axes))


def summed_axes(layout: Layout, names: Names) -> set[str]:
    """The axes of the mesh along which the devices' results are to be added."""
    return {axis for name, axes in layout.items() if name not in (*names, CLASSES) for axis in axes}


def scattered(mesh: Any, layout: Layout, names: Names, result: Any, wanted: Layout) -> Layout:
    """Those of them along which the sum is `wanted` in parts, as FSDP wants a gradient."""
    summed = summed_axes(layout, names)
    claims = [(name, axis) for name in names for axis in wanted[name] if axis in summed]
    sizes = dict(zip(names, result.shape, strict=True))
    return _granted(mesh, own_sizes(mesh, layout, sizes), claims)


def _granted(mesh: Any, sizes: dict[str, int], claims: Iterable[tuple[str, str]]) -> Layout:
    """Each axis of the mesh goes to the first name that claims it, and that it divides."""
    layout: Layout = {}
    for name, axis in claims:
        axes = (*layout.get(name, ()), axis)
        if (
            all(axis not in taken for taken in layout.values())
            and sizes[name] % shares(mesh, axes) == 0
        ):
            layout[name] = axes
    return layout


def choose(
    sweep: Sweep, mesh: Any, sizes: dict[str, int], given: Sequence[Layout], by_class: bool
) -> Layout:
    """What the arrays have, as far as it can stay. Their other axes of the mesh take tokens."""
    rows = (*sweep.batches, *sweep.tokens)
    held = [(name, axis) for layout in given for name, axes in layout.items() for axis in axes]
    of_rows = [(name, axis) for name, axis in held if name in rows]
    of_classes = [(name, axis) for name, axis in held if name == CLASSES and by_class]
    spare = [(name, axis) for _, axis in held for name in rows]

    def memory(layout: Layout) -> int:
        own = own_sizes(mesh, layout, sizes)
        return sum(math.prod(own[name] for name in names) for names in sweep.inputs)

    # If one axis splits both tokens and classes, the smaller arrays are gathered.
    orders = of_rows + of_classes, of_classes + of_rows
    return min((_granted(mesh, sizes, claims + spare) for claims in orders), key=memory)
