"""Reductions that leave a pending result: each rank computes its term of the whole."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from tshard.local.site import Function, Site, local
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.rules.networks import MEAN
from tshard.propagation.rules.reductions import ELEMENTWISE_LOSSES, reduced_dims


def _in_shard_dtype(site: Site) -> Function:
    """The op, but with fp32 terms where the result is to keep those."""
    wide = next((s.shard_dtype for s in site.outputs if s.shard_dtype is not s.dtype), None)
    if wide is None:
        return site.op
    if "dtype" in site.call.schema.arguments and site.call.get("dtype") in (
        None,
        site.inputs[0].dtype,
    ):
        return site.with_arguments(dtype=wide)
    dtype = site.outputs[0].dtype
    op = site.with_arguments(dtype=wide) if site.call.get("dtype") else site.op
    return lambda *args, **kwargs: op(
        *map_leaves(lambda operand: operand.to(dtype).to(wide), args, Tensor), **kwargs
    )


def _term(site: Site, share: float = 1) -> Function | None:
    """A shard's mean, weighted by its share of the elements, is its term of the whole mean."""
    if site.is_empty:
        return None
    op = _in_shard_dtype(site)
    return op if share == 1 else lambda *args, **kwargs: op(*args, **kwargs).mul_(share)


@local("linalg__powsum linalg_vector_norm nansum prod sum", any_size=True)
def total(site: Site) -> Function | None:
    return _term(site)


@local("mean", any_size=True)
def mean(site: Site) -> Function | None:
    return _term(site, site.share(site.inputs[0], reduced_dims(site.call)))


@local(ELEMENTWISE_LOSSES, any_size=True)
@local("binary_cross_entropy_backward huber_loss_backward mse_loss_backward", any_size=True)
@local("smooth_l1_loss_backward soft_margin_loss_backward", any_size=True)
def loss(site: Site) -> Function | None:
    source = site.input("self")
    is_mean = site.call.reduction == MEAN and source.numel > 0
    return _term(site, site.share(source, range(source.ndim)) if is_mean else 1)


@local("_foreach_max _foreach_norm _foreach_powsum", any_size=True)
def each_reduced(site: Site) -> Function | None:
    """Reduce each shard of a list, leaving out the empty ones, which some of these ops refuse."""
    held = [spec.numel == 0 or math.prod(spec.local_shape(site.here)) for spec in site.inputs]
    op = _in_shard_dtype(site) if len({spec.dtype for spec in site.inputs}) == 1 else site.op
    if all(held):
        return op

    def run(shards: list[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
        kept = [shard for shard, is_held in zip(shards, held, strict=True) if is_held]
        results = leaves(op(kept, *args, **kwargs) if kept else [], Tensor)
        return [
            next(results) if is_held else site.blank(spec, shards[0])
            for spec, is_held in zip(site.outputs, held, strict=True)
        ]

    return run
