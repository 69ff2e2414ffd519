"""One step of a transfer: a pack, at most one collective, and an unpack or reduce.

Along one axis of n ranks, for a tensor of N elements:

    Shard -> Replicate       all-gather       each rank sends N * (n - 1) / n
    Partial -> Shard         reduce-scatter   N * (n - 1) / n
    Partial -> Replicate     all-reduce       2 * N * (n - 1) / n
    Shard(a) -> Shard(b)     all-to-all       N / n * (n - 1) / n
    Replicate -> any other   nothing; the rank narrows its copy, or makes it one term

A step that changes several axes at once, and is none of the first three, is an all-to-all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch

from tshard.propagation.placements import REPLICATE, SUM, Partial, describe
from tshard.propagation.regions import count_elements, overlap
from tshard.propagation.spec import Coordinate, Spec

# What NCCL and gloo both sum correctly. Other reductions gather the terms and combine them locally.
_SUMMABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}


class Collective(str, Enum):
    NONE = "local"
    ALL_GATHER = "all_gather"
    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"

    def __str__(self) -> str:
        return self.value


class Step(NamedTuple):
    """Ranks that differ only along `axes` give each other what they hold of `target`."""

    source: Spec
    target: Spec
    collective: Collective
    axes: tuple[int, ...] = ()
    reduced_axes: tuple[int, ...] = ()
    volume: float = 0.0  # Bytes that the busiest rank sends or receives, by the largest shards.
    cost: float = 0.0  # Seconds.

    @property
    def reduction(self) -> Partial | None:
        """The reduction that the step carries out, if any. An average is a sum with a `scale`."""
        if not self.reduced_axes:
            return None
        partial = self.source.placements[self.reduced_axes[0]]
        assert isinstance(partial, Partial)
        return partial.family

    @property
    def scale(self) -> float:
        """What turns the sum of the terms into their average."""
        placements = self.source.placements
        averaged = [axis for axis in self.reduced_axes if placements[axis].is_partial("avg")]
        return 1 / self.source.mesh.count(averaged)

    @property
    def wire_dtype(self) -> torch.dtype:
        """The dtype in which the data travels."""
        return _wire_dtype(self.source, self.target, bool(self.reduced_axes))

    @property
    def scatters_natively(self) -> bool:
        """Whether it is the back end's own reduce-scatter, for which uneven pieces are padded."""
        return (
            self.collective is Collective.REDUCE_SCATTER
            and can_sum(self.reduction, self.wire_dtype)
            and self.source.mesh.has_reduce_scatter
        )

    def peers(self, coordinate: Coordinate) -> list[Coordinate]:
        return self.source.mesh.peers(coordinate, self.axes)

    def __str__(self) -> str:
        where = f" over axes {list(self.axes)}, {self.volume:,.0f} B" if self.axes else ""
        source, target = describe(self.source.placements), describe(self.target.placements)
        return f"{source} -> {target}: {self.collective}{where}"


def can_sum(reduction: Partial | None, dtype: torch.dtype) -> bool:
    """Whether the back ends themselves may carry out this reduction."""
    return reduction is SUM and dtype in _SUMMABLE


def _wire_dtype(source: Spec, target: Spec, reduces: bool) -> torch.dtype:
    """Widen after a move, but before a reduction, which was asked for in the wider type."""
    if reduces:
        return (
            source.sum_dtype if source.sum_dtype and source.dtype is target.dtype else target.dtype
        )
    old, new = source.shard_dtype, target.shard_dtype
    return old if old.itemsize < new.itemsize else new


def plan_step(source: Spec, target: Spec) -> Step:
    """The single step between two layouts. Only axes that hold missing data take part."""
    mesh = source.mesh
    gathered_dims: set[int] = set()
    axes: tuple[int, ...] = ()
    reduced: tuple[int, ...] = ()
    # `wanted` is what a rank's group wants: narrowing along other axes comes first.
    wanted = list(target.largest_shard)
    ranks = 1  # How many take part.
    terms = 1  # How many values are reduced into each element of the target.
    copies = 1  # How many of the ranks want the same part of the target.
    is_displaced = False
    for axis, count in enumerate(mesh.shape):
        old, new = source.ownership[axis], target.ownership[axis]
        if count == 1:
            continue
        if old and old != new:
            gathered_dims.add(old[0])
            is_displaced = is_displaced or _passes_to_another_axis(axis, source, target)
        elif axis in source.partial_axes and source.placements[axis] is not target.placements[axis]:
            reduced += (axis,)
            terms *= count
        else:
            continue
        axes += (axis,)
        ranks *= count
        if new:
            wanted[new[0]] *= count
        else:
            copies *= count
    if not axes or source.numel == 0:
        return Step(source, target, Collective.NONE)

    # The volume is the larger of what the busiest rank sends and what it receives. `foreign` is the
    # share of either that is not the rank's own.
    offered = copies
    for dim, held in enumerate(source.largest_shard):
        offered *= held if dim in gathered_dims else min(held, wanted[dim])
    result, foreign = math.prod(target.largest_shard), (ranks - 1) / ranks
    elements = max(offered * foreign, result * terms * (1 if is_displaced else foreign))

    # An all-to-all can do any step. Take a more special collective where one fits.
    collective = Collective.ALL_TO_ALL
    if copies == 1 and not gathered_dims:
        collective = Collective.REDUCE_SCATTER
    elif copies == ranks:
        kind = source.placements[reduced[0]] if reduced else None
        if not gathered_dims and isinstance(kind, Partial) and can_sum(kind.family, target.dtype):
            collective, elements = Collective.ALL_REDUCE, 2 * result * foreign
        elif not _narrows(source, target, gathered_dims):  # Else most pieces would be padding.
            collective = Collective.ALL_GATHER
    volume = elements * _wire_dtype(source, target, bool(reduced)).itemsize
    cost = mesh.link(axes).seconds(volume, collective.value)
    return Step(source, target, collective, axes, reduced, volume, cost)


def _passes_to_another_axis(axis: int, source: Spec, target: Spec) -> bool:
    """Then some rank holds none of what it needs, as when a 2-D layout is transposed."""
    cut = source.ownership[axis][:2]
    for other in target.shard_axes:
        if target.ownership[other][:2] == cut and other != axis and target.mesh.shape[other] > 1:
            return True
    return False


def _narrows(source: Spec, target: Spec, dims: set[int]) -> bool:
    """Whether an axis that was replicated now cuts one of the gathered `dims`."""
    return any(
        source.placements[axis] is REPLICATE and target.ownership[axis][0] in dims
        for axis in target.shard_axes
    )


def bytes_sent(steps: Sequence[Step], coordinate: Coordinate) -> int:
    """Exactly what one rank sends to others when `steps` share a collective, padding included.

    An all-reduce counts as a ring: a reduce-scatter and an all-gather.
    """
    first = steps[0]
    peers, itemsize = first.peers(coordinate), first.wire_dtype.itemsize

    def size(sender: Coordinate, receiver: Coordinate) -> int:
        blocks = [overlap(step.source, sender, step.target, receiver) for step in steps]
        return sum(map(count_elements, blocks)) * itemsize

    if first.collective is Collective.ALL_REDUCE:
        return 2 * size(coordinate, coordinate) * (len(peers) - 1) // len(peers)
    if first.collective is Collective.ALL_GATHER:
        return max(size(peer, coordinate) for peer in peers) * (len(peers) - 1)
    if first.scatters_natively:
        return max(size(coordinate, peer) for peer in peers) * (len(peers) - 1)
    return sum(size(coordinate, peer) for peer in peers if peer != coordinate)
