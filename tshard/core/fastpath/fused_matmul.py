"""A matrix product that ends in a given layout, fused with its reduce-scatter where that pays.

In tensor parallel with sequence parallel, a row-parallel layer multiplies [B, S, K/n] by [K/n, N]
and reduce-scatters the [B, S, N] terms to [B, S/n, N]. The collective needs each rank's piece to be
contiguous, which usually takes a copy (a pack). The fused kernel writes the product in that order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tshard._torch.autograd import Context, Function
from tshard.comm.mesh import mesh_in
from tshard.core.layouts import as_placements, make_spec
from tshard.core.tensor import ShardedTensor, spec_of, value_of, wrap
from tshard.core.value import Value
from tshard.kernels.matmul import may_fuse, scattered_matmul
from tshard.propagation.placements import REPLICATE, SUM, Placement, Shard
from tshard.propagation.spec import Spec, shard_on
from tshard.propagation.steps import Collective
from tshard.transfer.eager import transfer_of
from tshard.transfer.exchange import Exchange


def matmul(
    a: Tensor, b: Tensor, placements: Sequence[object] | None = None, bias: Tensor | None = None
) -> Tensor:
    """Compute `a @ b + bias`, and redistribute it to `placements`.

    A row-parallel product that is reduce-scattered is written straight into the send buffer, where
    timing shows that this beats cuBLAS and a pack.

    Args:
        a: The left operand.
        b: The right operand.
        placements: The result's layout. By default, the one that `a @ b + bias` gives.
        bias: What to add to the product, if anything.

    Returns:
        The result, which is sharded if any operand is.

    Raises:
        TypeError: If there are `placements`, but no operand is a `ShardedTensor`.
        ValueError: If the placements do not fit the result.

    Example:
        ```python
        # x is [B, S, K] as Shard(2), and w is [K, N] as Shard(0).
        y = tshard.matmul(x, w, [Shard(1)])  # [B, S, N], sharded by position
        ```
    """
    sharded = [t for t in (a, b, bias) if isinstance(t, ShardedTensor)]
    if placements is not None and not sharded:
        raise TypeError("matmul needs a ShardedTensor among its operands to give it placements")
    is_eager = placements is not None and not torch.compiler.is_compiling()
    exchange = _fused_exchange(a, b, bias, placements) if is_eager else None
    if exchange is not None:
        result: ShardedTensor = _ScatteredProduct.apply(a, b, bias, exchange)
        return result
    product: Any = a @ b if bias is None else a @ b + bias
    return product if placements is None else product.redistribute(None, placements)  # type: ignore[no-any-return]


def _fused_exchange(
    a: Tensor, b: Tensor, bias: Tensor | None, placements: object
) -> Exchange | None:
    """The reduce-scatter of a row-parallel product, if the fused kernel should feed it."""
    if not (isinstance(a, ShardedTensor) and isinstance(b, ShardedTensor)):
        return None
    left, right = spec_of(a), spec_of(b)
    mesh = mesh_in(left)
    fits = left.ndim in (2, 3) and right.ndim == 2 and left.shape[-1] == right.shape[0]
    if not fits or right.mesh is not mesh or right.dtype != left.dtype or mesh.coordinate is None:
        return None
    if torch.is_autocast_enabled(mesh.device_type) or not _is_plain_bias(bias, right):
        return None
    # Neither operand may have to move, and exactly one axis must shard the contracted dim.
    layout = [found for axis in mesh.axes if (found := _product_placement(left, right, axis))]
    if len(layout) < mesh.ndim or layout.count(SUM) != 1:
        return None
    shape, axis = (*left.shape[:-1], right.shape[1]), layout.index(SUM)
    source = Spec(mesh, shape, layout, left.dtype)
    target = make_spec("matmul", mesh, shape, as_placements(placements, mesh), left.dtype)
    cut = target.placements[axis]
    # That axis must end as a plain shard, of a dim that no other axis shards.
    if not isinstance(cut, Shard) or cut is not Shard(cut.dim) or source.axes_of(cut.dim):
        return None
    # No other axis may change.
    if target.replicated([axis]) is not source.replicated([axis]) or not source.numel:
        return None
    (_, stage), *rest = transfer_of((source, target)).stages
    if rest or not isinstance(stage, Exchange) or stage.kind is not Collective.REDUCE_SCATTER:
        return None
    if stage.wire.is_padded:  # The kernel writes its pieces without gaps.
        return None
    # By the largest shard, so that all ranks agree. Cutting the outermost dim needs no pack.
    packs = math.prod(source.largest_shard[: cut.dim]) > 1
    return stage if packs and may_fuse(left.dtype, a.device) else None


def _is_plain_bias(bias: Tensor | None, right: Spec) -> bool:
    """Whether the kernel can add the bias: there is none, or it is [N] in the weight's dtype."""
    if bias is None:
        return True
    elsewhere = isinstance(bias, ShardedTensor) and spec_of(bias).mesh is not right.mesh
    return not elsewhere and (bias.shape, bias.dtype) == (right.shape[1:], right.dtype)


def _product_placement(left: Spec, right: Spec, axis: int) -> Placement | None:
    """What an axis does with the product, if neither operand has to move."""
    own, other = left.placements[axis], right.placements[axis]
    if own.is_shard(left.ndim - 1):
        alike = other.is_shard(0) and left.factors[-1] == right.factors[0]
        return SUM if alike else None
    return own if other is REPLICATE and not own.is_partial() else None


class _ScatteredProduct(Function):
    """The fused product and reduce-scatter. Backward is an all-gather and two plain products."""

    @staticmethod
    def forward(ctx: Context, a: Any, b: Any, bias: Any, exchange: Exchange) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.has_plain_bias = not isinstance(bias, ShardedTensor)
        (step,), (axis,), mesh = exchange.steps, exchange.axes, exchange.mesh
        if isinstance(bias, ShardedTensor):
            value = value_of(bias)
            bias = value.moved_shard(value.spec.replicated(), "tshard.matmul", borrow=True)
        buffer = scattered_matmul(
            value_of(a).local,
            value_of(b).local,
            None if mesh.position((axis,)) else bias,  # It counts once.
            shard_on(step.target, axis).dim,
            mesh.shape[axis],
        )
        ctx.whole = step.target.replicated([axis]).placements
        return wrap(Value(step.target, exchange.send(buffer, "tshard.matmul")()[0]))

    @staticmethod
    def backward(ctx: Context, gradient: Any) -> Any:
        a, b = ctx.saved_tensors
        if isinstance(gradient, ShardedTensor):  # Both products need it gathered; do that once.
            gradient = gradient.redistribute(a.device_mesh, ctx.whole)
        rows, needs = gradient.flatten(0, -2), ctx.needs_input_grad
        for_bias = rows.sum(0) if needs[2] else None
        if ctx.has_plain_bias and isinstance(for_bias, ShardedTensor):
            for_bias = for_bias.full_tensor()
        for_a = gradient @ b.mH if needs[0] else None
        return for_a, a.flatten(0, -2).mH @ rows if needs[1] else None, for_bias, None
