"""Context parallel: `scaled_dot_product_attention` on queries that are sharded by position.

Over n ranks, query, key and value are each [B, H, S/n, D], and so is the result.

    Ulysses              all-to-all to [B, H/n, S, D], torch's own attention, all-to-all back
    chunked all-gather   keys and values arrive in chunks; see `all_gather_kv`
    replicated K and V   torch's own attention on each rank's queries; dK and dV are pending sums

The call is caught above autograd, so that backward finds the operands where forward put them, and
need not move them again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tshard._torch import autograd, dynamo, subclass
from tshard._torch.attention import AttentionChunk
from tshard._torch.autograd import Context, Function
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Lane, Mesh, mesh_in
from tshard.core.redistribution import join, on_mesh, redistribute, redistribute_all, to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.kernels.graph_ops import registered_kernels
from tshard.parallel.context.all_gather_kv import ChunkedAllGather
from tshard.propagation.context import (
    AttentionStrategy,
    ContextParallelMethod,
    choose_strategy,
    result_layout,
)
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
    """Run attention by the cheapest context parallel method, if its queries are sharded by
    position.

    `usual` is torch's own attention, which gets every other call unchanged. The remaining arguments
    are those of `scaled_dot_product_attention`; `options` holds `scale` and `enable_gqa`.
    """
    if not (type(query) is ShardedTensor and query.ndim == 4 and spec_of(query).axes_of(2)):
        return usual(query, key, value, attn_mask, dropout_p, is_causal, **options)
    mesh, given = mesh_in(spec_of(query)), [query, key, value]
    if attn_mask is not None:
        # A mask broadcasts from the right, so it gains leading dims of size 1.
        given.append(attn_mask[(None,) * (4 - attn_mask.ndim)])
    given = _after_autocast(given)
    strategy = None
    if _is_supported(given, mesh, is_causal, options.get("enable_gqa", False)):
        tensors = [_lift_to_mesh(mesh, tensor, query) for tensor in given]
        # The chunked all-gather can neither draw dropout's mask again in backward, nor give a
        # trainable bias its gradient. Those calls need Ulysses.
        queries_may_stay = not (dropout_p or any(mask.requires_grad for mask in given[3:]))
        with dynamo.untraced():
            strategy = choose_strategy(tuple(map(spec_of, tensors)), is_causal, queries_may_stay)
    if strategy is None:
        return usual(query, key, value, attn_mask, dropout_p, is_causal, **options)
    # For Ulysses this is the all-to-all from positions to heads, and the last line the one back.
    placed = redistribute_all(tensors, [spec.placements for spec in strategy.inputs])
    if strategy.method is ContextParallelMethod.ULYSSES:
        placed_mask = placed[3] if attn_mask is not None else None
        result = usual(*placed[:3], placed_mask, dropout_p, is_causal, **options)
    else:
        result = _attend_with_local_queries(placed, strategy, is_causal, options)
    assert isinstance(result, ShardedTensor)
    return redistribute_all([result], [result_layout(spec_of(query))])[0]


def _after_autocast(tensors: list[Tensor]) -> list[Tensor]:
    """Cast the operands now as autocast would later, so that they travel in the narrow dtype."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    # Autocast leaves float64 alone.
    return [t.to(dtype) if t.is_floating_point() and t.itemsize < 8 else t for t in tensors]


def _is_supported(tensors: Sequence[Tensor], mesh: Mesh, is_causal: bool, is_grouped: bool) -> bool:
    """Whether the call is valid, and of a kind that the context parallel methods handle.

    Any other call goes to torch's own attention, which also explains what is wrong with it.
    """
    if mesh.coordinate is None or mesh.local_axes or autograd.is_transforming():
        return False
    meshes = [mesh_in(spec_of(t)) for t in tensors if isinstance(t, ShardedTensor)]
    if any(t.ndim != 4 for t in tensors) or any(m.axes_within(mesh) is None for m in meshes):
        return False
    query, key, value, *masks = (sizes.hints(tensor.shape) for tensor in tensors)
    dtype, scores = tensors[0].dtype, (*query[:3], key[2])
    return (
        # No operand is empty, and all have one floating dtype.
        0 not in (*query, *key, *value)
        and dtype.is_floating_point
        and dtype == tensors[1].dtype == tensors[2].dtype
        # Queries match keys in batch and head dim; keys match values in all but the last dim.
        and (query[0], query[3], key[:3]) == (key[0], key[3], value[:3])
        and (query[1] % key[1] == 0 if is_grouped else query[1] == key[1])
        # A mask excludes `is_causal`, and must broadcast to the scores, [B, H, queries, keys].
        and not (masks and is_causal)
        and all(mask.dtype in (dtype, torch.bool) for mask in tensors[3:])
        and all(n in (1, full) for mask in masks for n, full in zip(mask, scores, strict=True))
    )


def _lift_to_mesh(mesh: Mesh, tensor: Tensor, like: ShardedTensor) -> ShardedTensor:
    """A plain tensor, or one on a slice of the mesh, as a sharded tensor on the whole mesh."""
    found = on_mesh(tensor, mesh, like._value.maker_for(tensor.shape))
    return found if spec_of(found).mesh is mesh else redistribute(found, mesh)


def _attend_with_local_queries(
    tensors: Sequence[ShardedTensor],
    strategy: AttentionStrategy,
    is_causal: bool,
    options: dict[str, Any],
) -> Tensor:
    """The two methods in which queries stay: chunked all-gather, and replicated keys and values."""
    shards = []
    for tensor, spec in zip(tensors, strategy.inputs, strict=True):
        # Where ranks use one replicated operand for different work, each gets a term of its
        # gradient.
        terms = [a for a in strategy.divided_axes if spec.placements[a] is REPLICATE]
        grad_layout = [SUM if axis in terms else own for axis, own in enumerate(spec.placements)]
        shards.append(to_local(tensor, grad_layout if tensor.requires_grad else None))
    query, key, value, *masks = shards
    if strategy.method is ContextParallelMethod.REPLICATED_KV and query.numel():
        local = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, masks[0] if masks else None, **options
        )
    elif (
        strategy.method is ContextParallelMethod.REPLICATED_KV
        or not query.shape[0] * query.shape[1]
    ):
        # This rank's shard is empty, as are those of all ranks that it would exchange with. The
        # empty result is still computed from all three operands, so that backward reaches them.
        local = (
            query.sum(3, keepdim=True) + value.new_zeros(value.shape[3]) + (key.sum() + value.sum())
        )
    else:
        # The chunks are worked out from the sizes, so a compiled graph must treat them as fixed.
        for tensor in tensors:
            for size in tensor.shape:
                sizes.fixed(size)
        scale = options.get("scale")
        scale = sizes.fixed(query.shape[3]) ** -0.5 if scale is None else scale
        mask = _additive_mask(masks[0], query.dtype, tensors[1].shape[2]) if masks else None
        local = _ChunkedAttention.apply(
            _chunked_all_gather(strategy, is_causal, scale), query, key, value, mask
        )
    maker = tensors[0]._value.maker_for((*tensors[0].shape[:3], tensors[2].shape[3]))
    return join(local, packed(strategy.result), maker)


def _additive_mask(mask: Tensor, dtype: torch.dtype, keys: int) -> Tensor:
    """The mask as values to add to the scores, with a column for each key of the whole sequence."""
    if mask.dtype is torch.bool:
        mask = torch.where(mask, mask.new_zeros((), dtype=dtype), -torch.inf)
    return mask.expand(-1, -1, -1, keys)


def _chunked_all_gather(
    strategy: AttentionStrategy, is_causal: bool, scale: float
) -> ChunkedAllGather:
    """Set up one call among the ranks that share this rank's sequence."""
    query, key = strategy.inputs[:2]
    mesh, axes = mesh_in(query), query.axes_of(2)
    assert mesh.coordinate is not None
    peers = mesh.peers(mesh.coordinate, axes)
    queries, keys = ([spec.local_shape(peer)[2] for peer in peers] for spec in (query, key))
    channel = Channel(
        mesh, axes, "all-gathering attention's keys and values", lane=Lane.ACTIVATIONS
    )
    return ChunkedAllGather(channel, queries, keys, is_causal, scale)


def _kernels_for(tensor: Tensor) -> Any:
    """A context in which tshard's kernels are operators that a graph can hold, if one is traced."""
    return registered_kernels() if dynamo.is_traced(tensor) else nullcontext()


class _ChunkedAttention(Function):
    """The chunked all-gather under autograd. It saves only this rank's shards, result and lse."""

    @staticmethod
    def forward(
        ctx: Context, runner: ChunkedAllGather, query: Tensor, key: Tensor, value: Tensor, mask: Any
    ) -> Tensor:
        # The fused kernels need the head dim to be contiguous.
        tensors = [t if t.stride(3) == 1 else t.contiguous() for t in (query, key, value)]
        with _kernels_for(query), subclass.without_autocast():
            result, lse = runner.forward(tensors[0], tensors[1], tensors[2], mask)
        # If the queries lie as [B, S, H, D], the result will have to as well. Laying it out so
        # before it is saved means that only one copy is kept.
        if query.stride(1) < query.stride(2):
            result = result.transpose(1, 2).contiguous().transpose(1, 2)
        ctx.runner = runner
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
            return None, *ctx.runner.backward(AttentionChunk(*tensors), gradient, result, lse), None
