"""Keeping what a module writes to its own weight in forward, as `max_norm` and clamping do.

The module sees a gathered copy, so the change must go back to the parameter. Ranks with their own
batches may each change other elements, and those changes are merged: an all-reduce of [2, N, K].
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tshard._torch import autograd, objects
from tshard.comm.collectives import Channel
from tshard.comm.mesh import mesh_in
from tshard.core import mirrors
from tshard.core.tensor import ShardedTensor, value_of
from tshard.core.value import Value
from tshard.propagation.spec import Spec
from tshard.transfer.eager import fit


class WriteWatch:
    """Finds the weights that were written between its making and `written`, with no host sync."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights, self._marks = weights, [*map(_mark_of, weights)]
        self._storages = [objects.storage_id(w) if type(w) is Tensor else 0 for w in weights]
        self._aliases: dict[int, list[Tensor | None]] = {key: [] for key in self._storages}
        objects.data_aliases.update(self._aliases)

    def close(self) -> None:
        for key in self._aliases:
            objects.data_aliases.pop(key, None)

    def written(self) -> list[int]:
        """Their indices. A write through `.data` counts for all weights in that buffer."""
        through_data = {
            key
            for key, aliases in self._aliases.items()
            if aliases and any(alias is None or autograd.version_of(alias) for alias in aliases)
        }
        return [
            index
            for index, weight in enumerate(self._weights)
            if _mark_of(weight) != self._marks[index] or self._storages[index] in through_data
        ]


def _mark_of(weight: Tensor) -> object:
    """It changes with each write that torch or tshard counts."""
    if isinstance(weight, ShardedTensor):
        return weight._value, weight._value.version
    return autograd.version_of(weight)


def local_part(weight: Tensor) -> Tensor:
    return value_of(weight).local if isinstance(weight, ShardedTensor) else weight.detach()


def _differs(new: Tensor, old: Tensor) -> Tensor:
    return (new != old) & ~(new.isnan() & old.isnan())


def merged(spec: Spec, new: Tensor, old: Tensor | None) -> Tensor:
    """Each element's mean over the ranks that changed it. Without `old`, all count as changed."""
    mesh = mesh_in(spec)
    axes = tuple(axis for axis in mesh.local_axes if axis not in spec.shard_axes)
    if mesh.count(axes) == 1 or not new.is_floating_point():
        return new
    wide = new.to(torch.promote_types(new.dtype, torch.float32))
    changed = torch.ones_like(new, dtype=torch.bool) if old is None else _differs(new, old)
    sums = torch.stack([torch.where(changed, wide, 0), changed.to(wide.dtype)]).contiguous()
    Channel(mesh, axes, "merging the ranks' writes to a weight").all_reduce(sums)
    total, writers = sums
    return torch.where(writers > 0, total / writers, wide).to(new.dtype)


def write_back(parameter: ShardedTensor, spec: Spec, gathered: Tensor) -> Tensor:
    """Keep what changed in this rank's part of a gathered weight. Says whether anything did.

    The other elements keep their precision, which `param_dtype` may have lowered.
    """
    value = value_of(parameter)
    own_layout = spec.with_placements(value.spec.placements)
    part = Value(spec, fit(gathered, spec)).moved_shard(own_layout, "narrowing", borrow=True)
    own = value.local.to(part.device)
    is_new = _differs(part, own.to(part.dtype))
    # Through `.data`, since under DDP autograd may have saved this very memory as the weight.
    value.local.data.copy_(torch.where(is_new, part, own))
    if not mesh_in(spec).local_axes:  # Else only this rank may be here.
        mirrors.note_writes([value])
    return is_new.any()
