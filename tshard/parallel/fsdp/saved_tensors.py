"""Hooks by which autograd saves where a gathered weight was, and not the weight.

Its memory is then freed after forward, and yet a view of it that the user keeps stays valid.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tshard.core.tensor import ShardedTensor, wrap
from tshard.core.value import Value
from tshard.propagation.spec import Shape, Spec


class _Kept(NamedTuple):
    tensor: Tensor
    version: int  # Under hooks, autograd leaves this check to them.


class _Place(NamedTuple):
    weight: int
    shape: Shape
    strides: Shape
    offset: int
    spec: Spec | None


def without_weights(
    shards: Sequence[Tensor], gather_again: Callable[[int], Tensor]
) -> torch.autograd.graph.saved_tensors_hooks:
    """A context for a block's forward. The shards must stay alive as long as it is open."""
    places = {(s.untyped_storage()._cdata, s.dtype): i for i, s in enumerate(shards) if s.numel()}

    def pack(tensor: Tensor) -> _Kept | _Place:
        shard, spec = tensor, None
        if type(tensor) is ShardedTensor and not (
            tensor._value.needs_refresh or tensor._value.offset
        ):
            shard, spec = tensor._value.local, tensor._value.spec
        if type(shard) is Tensor and shard.layout is torch.strided and not shard.is_nested:
            weight = places.get((shard.untyped_storage()._cdata, shard.dtype))
            if weight is not None and not (shard.is_conj() or shard.is_neg()):
                return _Place(
                    weight, shard.shape, shard.stride(), int(shard.storage_offset()), spec
                )
        # A node that held its own output would never be freed.
        return _Kept(tensor.detach() if tensor.requires_grad else tensor, tensor._version)

    def unpack(saved: _Kept | _Place) -> Tensor:
        if isinstance(saved, _Place):
            shard = gather_again(saved.weight).as_strided(saved.shape, saved.strides, saved.offset)
            return shard if saved.spec is None else wrap(Value(saved.spec, shard))
        if saved.tensor._version != saved.version:
            raise changed_in_place(f"a tensor of shape {list(saved.tensor.shape)}")
        return saved.tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def changed_in_place(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what} changed between forward and backward. Change a clone() of it, or do "
        "so after backward"
    )
