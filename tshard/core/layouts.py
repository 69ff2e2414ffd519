"""From the placements that a user writes to specs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from tshard.propagation.factors import LayoutError, reconcile
from tshard.propagation.placements import REPLICATE, Layout, Partial, Placement, Shard
from tshard.propagation.spec import Shape, Spec
from tshard.propagation.topology import Topology

Placements = Any  # As a user gives them: ours or torch's, in a sequence or alone, or None.


def as_placements(placements: Placements, mesh: Topology) -> Layout:
    """None replicates."""
    if placements is None:
        return (REPLICATE,) * mesh.ndim
    if not isinstance(placements, (list, tuple)):
        placements = [placements]
    for placement in placements:
        if not isinstance(placement, Placement):
            return tuple(p if isinstance(p, Placement) else _from_torch(p) for p in placements)
    return tuple(placements)


def _from_torch(placement: object) -> Placement:
    from torch.distributed import tensor as theirs

    if type(placement) is theirs.Shard:
        return Shard(placement.dim)
    if type(placement) is theirs.Replicate:
        return REPLICATE
    if type(placement) is theirs.Partial:
        return Partial(placement.reduce_op)
    raise LayoutError(f"{placement!r} is not a placement; use Shard, Replicate or Partial")


@lru_cache(maxsize=1024)
def make_spec(
    what: str,
    mesh: Topology,
    shape: Shape,
    placements: Layout,
    dtype: torch.dtype,
    strides: Shape | None = None,
    is_parameter: bool = False,
) -> Spec:
    """`what` names the user's call in errors."""
    try:
        agreed = _reconciled(mesh, shape, placements)
        return Spec(mesh, shape, agreed, dtype, strides, is_parameter)
    except LayoutError as error:
        raise LayoutError(f"{what}: {error}") from None


def _reconciled(mesh: Topology, shape: Shape, placements: Sequence[Placement]) -> list[Placement]:
    """Axes that shard one dim with different groups respect all of them."""
    result = list(placements)
    for dim, size in enumerate(shape if len(result) == mesh.ndim else ()):
        cuts = {
            axis: placement
            for axis, placement in enumerate(result)
            if isinstance(placement, Shard) and placement.dim in (dim, dim - len(shape))
        }
        if len(cuts) > 1:
            for axis, shard in reconcile(size, cuts, mesh.shape).items():
                result[axis] = shard
    return result
