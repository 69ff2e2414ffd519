"""Context parallel: attention whose queries are sharded by position.

It is caught above autograd, so that backward finds the operands where forward put them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tshard._torch import autograd, dynamo, subclass
from tshard._torch.attention import Block
from tshard._torch.autograd import Context, Function
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Lane, Mesh, mesh_in
from tshard.core.redistribution import join, on_mesh, redistribute, redistribute_all, to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.kernels.graph_ops import registered_kernels
from tshard.parallel.context.all_gather_kv import Passing
from tshard.propagation.context import Division, Way, divide, home_of
from tshard.propagation.placements import REPLICATE, SUM
from tshard.propagation.spec import packed
from tshard.transfer import sizes


def attend(
    usual: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if not (type(query) is ShardedTensor and query.ndim == 4 and spec_of(query).axes_of(2)):
        return usual(query, key, value, attn_mask, dropout_p, is_causal, **options)
    mesh, given = mesh_in(spec_of(query)), [query, key, value]
    if attn_mask is not None:
        given.append(attn_mask[(None,) * (4 - attn_mask.ndim)])
    given = _after_autocast(given)
    division = None
    if _is_regular(given, mesh, is_causal, options.get("enable_gqa", False)):
        tensors = [_on(mesh, tensor, query) for tensor in given]
        # Passing can neither draw a mask again in backward, nor give a bias its gradient.
        may_stay = not (dropout_p or any(mask.requires_grad for mask in given[3:]))
        with dynamo.untraced():
            division = divide(tuple(map(spec_of, tensors)), is_causal, may_stay)
    if division is None:
        return usual(query, key, value, attn_mask, dropout_p, is_causal, **options)
    placed = redistribute_all(tensors, [spec.placements for spec in division.inputs])
    if division.way is Way.TRADE:
        result = usual(*[*placed, None][:4], dropout_p, is_causal, **options)
    else:
        result = _on_own_queries(placed, division, is_causal, options)
    assert isinstance(result, ShardedTensor)
    return redistribute_all([result], [home_of(spec_of(query))])[0]


def _after_autocast(tensors: list[Tensor]) -> list[Tensor]:
    """It would come only after they had travelled."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [t.to(dtype) if t.is_floating_point() and t.itemsize < 8 else t for t in tensors]


def _is_regular(tensors: Sequence[Tensor], mesh: Mesh, is_causal: bool, is_grouped: bool) -> bool:
    """Any other call takes the usual way, on which torch also explains what is wrong with it."""
    if mesh.coordinate is None or mesh.local_axes or autograd.is_transforming():
        return False
    meshes = [mesh_in(spec_of(t)) for t in tensors if isinstance(t, ShardedTensor)]
    if any(t.ndim != 4 for t in tensors) or any(m.axes_within(mesh) is None for m in meshes):
        return False
    query, key, value, *masks = (sizes.hints(tensor.shape) for tensor in tensors)
    dtype, scores = tensors[0].dtype, (*query[:3], key[2])
    return (
        0 not in (*query, *key, *value)
        and dtype.is_floating_point
        and dtype == tensors[1].dtype == tensors[2].dtype
        and (query[0], query[3], key[:3]) == (key[0], key[3], value[:3])
        and (query[1] % key[1] == 0 if is_grouped else query[1] == key[1])
        and not (masks and is_causal)
        and all(mask.dtype in (dtype, torch.bool) for mask in tensors[3:])
        and all(n in (1, full) for mask in masks for n, full in zip(mask, scores, strict=True))
    )


def _on(mesh: Mesh, tensor: Tensor, like: ShardedTensor) -> ShardedTensor:
    found = on_mesh(tensor, mesh, like._value.maker_for(tensor.shape))
    return found if spec_of(found).mesh is mesh else redistribute(found, mesh)


def _on_own_queries(
    tensors: Sequence[ShardedTensor], division: Division, is_causal: bool, options: dict[str, Any]
) -> Tensor:
    shards = []
    for tensor, spec in zip(tensors, division.inputs, strict=True):
        terms = [a for a in division.divided_axes if spec.placements[a] is REPLICATE]
        layout = [SUM if axis in terms else own for axis, own in enumerate(spec.placements)]
        shards.append(to_local(tensor, layout if tensor.requires_grad else None))
    query, key, value, *masks = shards
    if division.way is Way.STAY and query.numel():
        local = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, masks[0] if masks else None, **options
        )
    elif division.way is Way.STAY or not query.shape[0] * query.shape[1]:
        # As are all ranks that it would exchange with. Backward must still reach the operands.
        local = (
            query.sum(3, keepdim=True) + value.new_zeros(value.shape[3]) + (key.sum() + value.sum())
        )
    else:
        for tensor in tensors:
            for size in tensor.shape:
                sizes.fixed(size)
        scale = options.get("scale")
        scale = sizes.fixed(query.shape[3]) ** -0.5 if scale is None else scale
        mask = _additive(masks[0], query.dtype, tensors[1].shape[2]) if masks else None
        local = _Pass.apply(_passing(division, is_causal, scale), query, key, value, mask)
    maker = tensors[0]._value.maker_for((*tensors[0].shape[:3], tensors[2].shape[3]))
    return join(local, packed(division.result), maker)


def _additive(mask: Tensor, dtype: torch.dtype, keys: int) -> Tensor:
    if mask.dtype is torch.bool:
        mask = torch.where(mask, mask.new_zeros((), dtype=dtype), -torch.inf)
    return mask.expand(-1, -1, -1, keys)


def _passing(division: Division, is_causal: bool, scale: float) -> Passing:
    query, key = division.inputs[:2]
    mesh, axes = mesh_in(query), query.axes_of(2)
    assert mesh.coordinate is not None
    peers = mesh.peers(mesh.coordinate, axes)
    queries, keys = ([spec.local_shape(peer)[2] for peer in peers] for spec in (query, key))
    channel = Channel(mesh, axes, "passing attention's keys and values", lane=Lane.ACTIVATIONS)
    return Passing(channel, queries, keys, is_causal, scale)


def _kernels_for(tensor: Tensor) -> Any:
    return registered_kernels() if dynamo.is_traced(tensor) else nullcontext()


class _Pass(Function):
    @staticmethod
    def forward(
        ctx: Context, passing: Passing, query: Tensor, key: Tensor, value: Tensor, mask: Any
    ) -> Tensor:
        tensors = [t if t.stride(3) == 1 else t.contiguous() for t in (query, key, value)]
        with _kernels_for(query), subclass.without_autocast():
            result, lse = passing.forward(tensors[0], tensors[1], tensors[2], mask)
        if query.stride(1) < query.stride(2):  # As it will lie in the end, so it is kept once.
            result = result.transpose(1, 2).contiguous().transpose(1, 2)
        ctx.passing = passing
        ctx.save_for_backward(*tensors, mask, result, lse)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, result, lse = ctx.saved_tensors
        if dynamo.is_traced(gradient):
            dynamo.keep_collectives_in_forward()
        gradient = gradient if gradient.stride(3) == 1 else gradient.contiguous()
        with subclass.without_autocast():
            return None, *ctx.passing.backward(Block(*tensors), gradient, result, lse), None
