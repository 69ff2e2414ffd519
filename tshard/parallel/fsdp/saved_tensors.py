"""Hooks by which autograd saves where a gathered weight was, and not the weight.

Its memory is then freed after forward, and yet a view of it that the user keeps stays valid.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tshard._torch import autograd, objects, state_dicts, subclass
from tshard.core.tensor import ShardedTensor, wrap
from tshard.core.value import Value
from tshard.parallel.fsdp.casting import usual_type
from tshard.propagation.spec import Shape, Spec

# A tensor and its version: under hooks, autograd leaves that check to them. There is one for each
# saved tensor, and a named tuple takes longer to make.
_Kept = tuple[Tensor, int]


class _Place(NamedTuple):
    weight: Callable[[], Tensor]
    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype
    spec: Spec | None


class _Parts(NamedTuple):
    """A tensor subclass that has a weight inside."""

    join: Callable[[dict[str, Tensor]], Tensor]
    parts: dict[str, Any]


Saved = _Kept | _Place | _Parts


def without_weights(
    shards: Sequence[Tensor], gather_again: Callable[[int], Tensor]
) -> AbstractContextManager[object]:
    """A context for a block's forward. The shards must stay alive as long as it is open.

    It does nothing inside other hooks, such as an activation checkpoint's, which must see all.
    """
    outer = autograd.current_pack_hook()
    if outer is not None and not isinstance(outer, _Pack):
        return nullcontext()
    weights = dict(outer.weights) if outer else {}
    for index, shard in enumerate(shards):
        if shard.numel():
            by_dtype = weights.setdefault(objects.storage_id(shard), {})
            by_dtype[shard.dtype] = partial(gather_again, index)
    pack = _Pack(weights)
    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


@dataclass
class _Pack:
    # By the id of its storage and its dtype, how to get each one again.
    weights: dict[int, dict[torch.dtype, Callable[[], Tensor]]]

    def __call__(self, tensor: Tensor) -> Saved:
        if type(tensor) is not Tensor:
            return self._pack_subclass(tensor)
        if tensor.layout is torch.strided and objects.storage_id(tensor) in self.weights:
            return self._place(tensor, None) or _kept(tensor)
        return _kept(tensor)

    def _pack_subclass(self, tensor: Tensor) -> Saved:
        if not isinstance(tensor, ShardedTensor) and (inner := state_dicts.inner_tensors(tensor)):
            parts = {name: self(part) for name, part in inner.items()}  # As of a float8 weight.
            if any(isinstance(part, _Place) for part in parts.values()):
                return _Parts(state_dicts.maker_like(tensor), parts)
        with subclass.without_torch_function():
            place = self._place(tensor, None) if usual_type(tensor) is Tensor else None
            if isinstance(tensor, ShardedTensor) and usual_type(tensor) is ShardedTensor:
                value = tensor._value
                if type(value.local) is Tensor and not (value.needs_refresh or value.offset):
                    place = self._place(value.local, value.spec)
            return place or _kept(tensor)

    def _place(self, shard: Tensor, spec: Spec | None) -> _Place | None:
        by_dtype = self.weights.get(objects.storage_id(shard), {})
        # Float8 travels as bytes.
        weight = by_dtype.get(shard.dtype) or (shard.itemsize == 1 and by_dtype.get(torch.uint8))
        if not weight or shard.is_nested or shard.is_conj() or shard.is_neg():
            return None
        geometry = shard.shape, shard.stride(), int(shard.storage_offset())
        return _Place(weight, *geometry, shard.dtype, spec)


def _kept(tensor: Tensor) -> _Kept:
    """A node that held its own output would never be freed."""
    return tensor.detach() if tensor.requires_grad else tensor, tensor._version


def _unpack(saved: Saved) -> Tensor:
    if isinstance(saved, _Parts):
        return saved.join({name: _unpack(part) for name, part in saved.parts.items()})
    if isinstance(saved, _Place):
        shard = saved.weight().as_strided(saved.shape, saved.strides, saved.offset)
        shard = shard if shard.dtype is saved.dtype else shard.view(saved.dtype)
        return shard if saved.spec is None else wrap(Value(saved.spec, shard))
    tensor, version = saved
    if tensor._version != version:
        raise changed_in_place(f"a tensor of shape {list(tensor.shape)}")
    return tensor


def changed_in_place(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what} changed between forward and backward. Change a clone() of it, or do "
        "so after backward"
    )
