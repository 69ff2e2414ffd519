"""How the shards of one dim fit together.

A dim is a row-major product of factors. `Shard(d, groups, unit)` chunks the middle factor of
`[groups, size / (groups * unit), unit]`. Mesh axes that cut the same factor form a chain: each
chunks what the one before it left. A rank's shard is therefore one range of every factor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tshard.propagation.placements import Shard


class LayoutError(ValueError):
    """The `ValueError` for placements that do not describe a layout of the tensor.

    Example:
        ```python
        Spec(Topology(2), (8,), [Shard(1)])  # Raises it: a vector has no dim 1.
        ```
    """


class Factor(NamedTuple):
    """One factor of a dim: its size, and the chain of mesh axes that chunk it, in order."""

    size: int
    axes: tuple[int, ...] = ()


def chunk(size: int, counts: Sequence[int], indices: Sequence[int]) -> tuple[int, int]:
    """The start and length left after taking chunk `indices[i]` of `counts[i]`, in turn."""
    start = 0
    for count, index in zip(counts, indices, strict=True):
        block = (size + count - 1) // count
        offset = min(block * index, size)
        start, size = start + offset, min(block, size - offset)
    return start, size


def factorise(size: int, cuts: dict[int, Shard], mesh_shape: Sequence[int]) -> tuple[Factor, ...]:
    """The fewest factors that describe a dim which the axes in `cuts` shard."""
    chains: dict[tuple[int, int], list[int]] = {}
    for axis, shard in cuts.items():
        chains.setdefault((shard.groups, shard.unit), []).append(axis)
    # The usual case: only plain shards, which form one chain over the whole dim.
    if list(chains) == [(1, 1)] or size == 0:
        return (Factor(size, tuple(cuts)),)
    # Take the chains from the outermost inwards. `covered` is the product of the factors so far.
    factors, covered = [], 1
    for (groups, unit), axes in sorted(chains.items(), key=lambda item: (item[0][0], -item[0][1])):
        if size % (groups * unit):
            raise LayoutError(
                f"{cuts[axes[0]]!r} needs a size that {groups * unit} divides, not {size}"
            )
        if groups % covered:
            raise LayoutError(f"{list(cuts.values())} overlap; give them the same groups and unit")
        factors += [Factor(groups // covered), Factor(size // (groups * unit), tuple(axes))]
        covered = size // unit
    factors.append(Factor(size // covered))
    return _merge([factor for factor in factors if factor != (1, ())], mesh_shape)


def _merge(factors: list[Factor], mesh_shape: Sequence[int]) -> tuple[Factor, ...]:
    """Join neighbours wherever that leaves every rank with the same indices."""
    merged: list[Factor] = []
    for inner in factors:
        while merged and _can_join(merged[-1], inner, mesh_shape):
            outer = merged.pop()
            inner = Factor(outer.size * inner.size, outer.axes + inner.axes)
        merged.append(inner)
    return tuple(merged)


def _can_join(outer: Factor, inner: Factor, mesh_shape: Sequence[int]) -> bool:
    """Whether chunking two neighbouring factors as one gives each rank the same indices."""
    counts = [mesh_shape[axis] for axis in outer.axes]
    if inner.axes:  # A chain continues if each rank holds exactly one index of the outer factor.
        return bool(counts) and outer.size == math.prod(counts) and outer.axes[-1] < inner.axes[0]
    # The inner factor is whole. At each axis of the chain, and for each length that a rank may have
    # by then, the joined factor's chunks must end where the outer factor's do.
    lengths = {outer.size}
    for count in counts:
        blocks = {length: (length + count - 1) // count for length in lengths if length}
        if any((n * inner.size + count - 1) // count != b * inner.size for n, b in blocks.items()):
            return False
        lengths = {*blocks.values(), *(length % block for length, block in blocks.items())}
    return True


def shards_of(dim: int, factors: Sequence[Factor]) -> dict[int, Shard]:
    """The placement of each axis that cuts one of the factors: the inverse of `factorise`."""
    if len(factors) == 1:
        return dict.fromkeys(factors[0].axes, Shard(dim))
    sizes = [factor.size for factor in factors]
    return {
        axis: Shard(dim, math.prod(sizes[:i]), math.prod(sizes[i + 1 :]))
        for i, factor in enumerate(factors)
        for axis in factor.axes
    }


def reconcile(size: int, cuts: dict[int, Shard], mesh_shape: Sequence[int]) -> dict[int, Shard]:
    """Make overlapping cuts one chain that respects all their groups and units."""
    try:
        factorise(size, cuts, mesh_shape)
    except LayoutError:
        groups = math.lcm(*(shard.groups for shard in cuts.values()))
        unit = math.lcm(*(shard.unit for shard in cuts.values()))
        return {axis: Shard(shard.dim, groups, unit) for axis, shard in cuts.items()}
    return cuts
