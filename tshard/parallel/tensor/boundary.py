"""From sharded tensors to their plain shards and back, at the edge of a block."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tshard._torch.autograd import Context, Function
from tshard.comm.mesh import mesh_in
from tshard.core.redistribution import join, on_mesh, redistribute, to_local
from tshard.core.tensor import ShardedTensor, value_of, wrap
from tshard.core.value import Value
from tshard.propagation.placements import SUM
from tshard.propagation.spec import Spec, packed


def shards_of(tensors: Sequence[ShardedTensor], are_terms: Sequence[bool]) -> Sequence[Tensor]:
    """One autograd node for all. Where `are_terms`, the ranks' gradients must be summed."""
    if torch.is_grad_enabled():
        shards: tuple[Tensor, ...] = _Shards.apply(are_terms, *tensors)
        return shards
    return [value_of(tensor).local for tensor in tensors]


def shard_of_whole(tensor: ShardedTensor) -> Tensor:
    return shards_of([tensor], [False])[0] if tensor.requires_grad else value_of(tensor).local


def whole_of_shard(shard: Tensor, spec: Spec) -> ShardedTensor:
    """Nothing else may hold the shard. `spec` is contiguous."""
    if shard.requires_grad:
        tensor: ShardedTensor = _Whole.apply(shard, spec)
        return tensor
    return _holding(shard, spec)


@lru_cache(maxsize=4096)
def _strides(spec: Spec) -> tuple[int, ...]:
    coordinate = mesh_in(spec).coordinate
    assert coordinate is not None
    return spec.local_strides(coordinate)


def _holding(shard: Tensor, spec: Spec) -> ShardedTensor:
    return wrap(Value(spec, shard if shard.stride() == _strides(spec) else Value.fit(shard, spec)))


@lru_cache(maxsize=4096)
def _gradient_spec(spec: Spec, is_term: bool) -> Spec:
    spec = packed(spec.replace(is_parameter=False))
    return spec.with_placements([SUM]) if is_term and spec.is_replicated else spec


class _Shards(Function):
    @staticmethod
    def forward(
        ctx: Context, are_terms: Sequence[bool], *tensors: ShardedTensor
    ) -> tuple[Tensor, ...]:
        values = [*map(value_of, tensors)]
        ctx.specs, ctx.are_terms = [value.spec for value in values], are_terms
        ctx.set_materialize_grads(False)
        for value in values:  # So that autograd sees a write to what the block has saved.
            (value.root or value).is_borrowed = True
        shards = tuple(value.local.detach() for value in values)
        pairs = zip(shards, tensors, strict=True)
        ctx.mark_non_differentiable(*(shard for shard, tensor in pairs if not tensor.requires_grad))
        return shards

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = []
        for gradient, own, is_term in zip(gradients, ctx.specs, ctx.are_terms, strict=True):
            spec, is_weight = _gradient_spec(own, is_term), own.is_parameter
            if gradient is None:
                found.append(None)
            elif gradient.requires_grad or not is_weight:
                found.append(join(gradient, spec))
            else:  # A product's result is new. Any other gradient may be another tensor's too.
                is_product = spec.shard_axes and spec.ndim == 2
                found.append(_holding(gradient if is_product else gradient.clone(), spec))
        return None, *found


class _Whole(Function):
    @staticmethod
    def forward(ctx: Context, shard: Tensor, spec: Spec) -> Tensor:
        ctx.spec = spec
        whole = _holding(shard.detach(), spec)
        whole._value.is_borrowed = True
        return whole

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        spec, whole = ctx.spec, on_mesh(gradient, mesh_in(ctx.spec))
        if value_of(whole).spec.placements != spec.placements:
            whole = redistribute(whole, None, spec.placements)
        return (to_local(whole) if torch.is_grad_enabled() else value_of(whole).local), None
