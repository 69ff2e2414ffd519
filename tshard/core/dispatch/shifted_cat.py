"""`cat` of a long, split sequence with a few tokens. It stays split, and shifts to make room.

Gathering it would send little more, but every rank would then repeat all the work that follows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tshard.comm.mesh import mesh_in
from tshard.core.redistribution import laid_out_like, moved
from tshard.core.tensor import ShardedTensor, value_of, wrap
from tshard.propagation.placements import REPLICATE

_MOST_PARTS = 7  # A longer list is a stack of like pieces, and looking through it would take time.
_pad = torch.ops.aten.constant_pad_nd


def find_long(tensors: Sequence[Tensor], dim: int) -> int | None:
    """The index of a tensor that is cut in plain chunks along `dim`, and is most of the result."""
    for index, tensor in enumerate(tensors if len(tensors) <= _MOST_PARTS else ()):
        if type(tensor) is ShardedTensor and -(spec := tensor._value.spec).ndim <= dim < spec.ndim:
            factors = spec.factors[dim]
            if factors[0].axes and len(factors) == 1 and _can_shift(tensor, tensors, dim):
                return index
    return None


def _can_shift(long: ShardedTensor, tensors: Sequence[Tensor], dim: int) -> bool:
    spec = long._value.spec
    mesh, dim = mesh_in(spec), dim % spec.ndim
    if spec.partial_axes or not spec.numel or mesh.coordinate is None or mesh.local_axes:
        return False
    for other in tensors:
        # A shift is planned for exact sizes, so a dynamic graph would be compiled anew for each.
        if not all(isinstance(size, int) for size in other.shape):
            return False
        if other.ndim != spec.ndim or other.dtype is not spec.dtype:
            return False
        if any(other.shape[d] != long.shape[d] for d in range(spec.ndim) if d != dim):
            return False
        if isinstance(other, ShardedTensor) and other._value.spec.mesh is not mesh:
            return False
    rest = sum(other.shape[dim] for other in tensors) - long.shape[dim]
    return bool(0 < rest < long.shape[dim])


def join(tensors: Sequence[Any], long: int, dim: int) -> Tensor:
    """Pad the long tensor, which shifts its shards, and put the others into the padding."""
    dim %= tensors[long].ndim
    sizes = [tensor.shape[dim] for tensor in tensors]
    result = _padded(tensors[long], dim, sum(sizes[:long]), sum(sizes))
    for index, tensor in enumerate(tensors):
        if index != long and sizes[index]:
            insert = _select_into if result._value.is_traced else _copy_into
            result = insert(result, tensor, dim, sum(sizes[:index]))
    joined: Tensor = result
    return joined


def _padded(tensor: Tensor, dim: int, offset: int, total: int) -> Any:
    after = total - offset - tensor.shape[dim]
    return _pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [offset, after])


def _copy_into(result: ShardedTensor, short: Tensor, dim: int, offset: int) -> ShardedTensor:
    """Each rank writes those of the positions that it holds."""
    spec, local = value_of(result).spec, result._value.local
    here = mesh_in(spec).coordinate
    assert here is not None
    ((_, first, count),) = spec.spans(dim, here)
    layout = [REPLICATE if own.is_shard(dim) else own for own in spec.placements]
    value = value_of(laid_out_like(short, spec.replicated()))
    part = moved(value, value.spec.with_placements(layout)).local
    start, end = max(offset, first), min(offset + short.shape[dim], first + count)
    if start < end:
        own = part.narrow(dim, start - offset, end - start)
        local.narrow(dim, start - first, end - start).copy_(own)
    return result


def _select_into(result: ShardedTensor, short: Tensor, dim: int, offset: int) -> Any:
    """The same with no write, for a graph. The compiler fuses the padding away."""
    spec, total = result._value.spec, result.shape[dim]
    if isinstance(short, ShardedTensor):
        value = value_of(short)
        layout = [REPLICATE if own.is_shard(dim) else own for own in spec.placements]
        short = wrap(moved(value, value.spec.with_placements(layout)))
    places = torch.arange(total, device=result.device).view(total, *[1] * (spec.ndim - 1 - dim))
    is_short = (places >= offset) & (places < offset + short.shape[dim])
    return torch.ops.aten.where.self(is_short, _padded(short, dim, offset, total), result)
