"""Hooks by which autograd saves where a gathered weight was, and not the weight.

Its memory is then freed after forward, and yet a view of it that the user keeps stays valid.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tshard._torch import autograd, objects, subclass
from tshard.core.tensor import ShardedTensor, wrap
from tshard.core.value import Value
from tshard.parallel.fsdp.casting import usual_type
from tshard.propagation.spec import Shape, Spec


class _Kept(NamedTuple):
    tensor: Tensor
    version: int  # Under hooks, autograd leaves this check to them.


class _Place(NamedTuple):
    weight: Callable[[], Tensor]
    shape: Shape
    strides: Shape
    offset: int
    spec: Spec | None


def without_weights(
    shards: Sequence[Tensor], gather_again: Callable[[int], Tensor]
) -> AbstractContextManager[object]:
    """A context for a block's forward. The shards must stay alive as long as it is open.

    It does nothing inside other hooks, such as an activation checkpoint's, which must see all.
    """
    outer = autograd.current_pack_hook()
    if outer is not None and not isinstance(outer, _Pack):
        return nullcontext()
    own = {_memory_of(s): partial(gather_again, i) for i, s in enumerate(shards) if s.numel()}
    pack = _Pack({**outer.weights, **own} if outer else own)
    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def _memory_of(shard: Tensor) -> object:
    return objects.storage_id(shard), shard.dtype


@dataclass
class _Pack:
    weights: Mapping[object, Callable[[], Tensor]]  # By its memory, how to get each one again.

    def __call__(self, tensor: Tensor) -> _Kept | _Place:
        with subclass.without_torch_function():
            shard, spec = tensor, None
            if isinstance(tensor, ShardedTensor) and usual_type(tensor) is ShardedTensor:
                value = tensor._value
                if not (value.needs_refresh or value.offset):
                    shard, spec = value.local, value.spec
            is_dense = shard.layout is torch.strided and not shard.is_nested
            if is_dense and usual_type(shard) is Tensor:
                weight = self.weights.get(_memory_of(shard))
                if weight is not None and not (shard.is_conj() or shard.is_neg()):
                    offset = int(shard.storage_offset())
                    return _Place(weight, shard.shape, shard.stride(), offset, spec)
            # A node that held its own output would never be freed.
            return _Kept(tensor.detach() if tensor.requires_grad else tensor, tensor._version)


def _unpack(saved: _Kept | _Place) -> Tensor:
    if isinstance(saved, _Place):
        shard = saved.weight().as_strided(saved.shape, saved.strides, saved.offset)
        return shard if saved.spec is None else wrap(Value(saved.spec, shard))
    if saved.tensor._version != saved.version:
        raise changed_in_place(f"a tensor of shape {list(saved.tensor.shape)}")
    return saved.tensor


def changed_in_place(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what} changed between forward and backward. Change a clone() of it, or do "
        "so after backward"
    )
