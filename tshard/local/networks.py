"""Norms whose features are sharded, and the vocabulary parallel embedding.

layer norm, RMS norm   one all-gather of each row's moments, [3, rows]; in backward, one of two
                       sums for each row, [2, rows]
group norm             the same for each sample and group, where space is sharded
embedding              each rank looks up the rows that it holds of [V/n, D], and zeros for the
                       rest; the result is a pending sum, and backward needs no collective
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tshard._torch import dynamo, subclass
from tshard.kernels import backend, embedding, norms
from tshard.local.site import Function, Site, local


@local("_fused_rms_norm native_layer_norm", any_size=True)
def layer_norm(site: Site) -> Function | None:
    site.fix_sizes()
    if not site.exchange_axes:
        return site.skip if site.is_empty else None
    call, ndim = site.call, site.inputs[0].ndim
    ndims, centred = len(call.normalized_shape), call.schema.name == "native_layer_norm"
    eps = torch.finfo(backend.compute_dtype(call.input.dtype)).eps if call.eps is None else call.eps

    def run(shard: Tensor, shape: object, weight: Tensor | None, *rest: Any) -> Any:
        gathered = site.stack(norms.moments(shard, list(range(ndim - ndims, ndim)), centred))
        bias = rest[0] if centred else None
        result, mean, rstd = norms.normalize(shard, ndims, gathered, weight, bias, eps)
        return (result, mean, rstd) if centred else (result, rstd)

    return run


@local("_fused_rms_norm_backward native_layer_norm_backward", any_size=True)
def layer_norm_backward(site: Site) -> Function | None:
    site.fix_sizes()
    call = site.call
    ndims, centred = len(call.normalized_shape), call.schema.name == "native_layer_norm_backward"
    if not site.exchange_axes:
        if site.is_empty:
            return site.skip
        return _with_cpu_statistics(site) if centred and site.mesh.device_type == "cpu" else None
    count, mask = math.prod(call.normalized_shape), [*call.output_mask, False][:3]

    def run(gradient: Tensor, shard: Tensor, shape: object, *rest: Any) -> Any:
        # RMS norm's backward has no `mean` among its arguments.
        mean = rest[0] if centred else None
        rstd, weight, *_ = rest[1:] if centred else rest
        sums = None
        if mask[0]:
            own = norms.backward_stats(gradient, shard, ndims, mean, rstd, weight)
            sums = site.stack(own).sum(0)
        gradients = norms.backward(gradient, shard, ndims, mean, rstd, weight, sums, count, mask)
        return gradients if centred else gradients[:2]

    return run


def _with_cpu_statistics(site: Site) -> Function:
    """The CPU kernel wants statistics in the parameters' dtype, whatever its meta kernel says."""

    def run(
        gradient: Tensor, shard: Tensor, shape: object, mean: Tensor, rstd: Tensor, *rest: Any
    ) -> Any:
        dtype = next(item for item in (*rest[:2], shard) if item is not None).dtype
        return site.op(gradient, shard, shape, mean.to(dtype), rstd.to(dtype), *rest)

    return run


@local("native_group_norm native_group_norm_backward")
def group_norm(site: Site) -> Function | None:
    call, (samples, channels, *space) = site.call, site.shape(site.input("input"))
    groups = call.group * channels // call.C
    if not (site.exchange_axes and samples * channels):
        return None if site.is_empty else site.with_arguments(N=samples, C=channels, group=groups)

    def run(shard: Tensor, weight: Tensor | None, bias: Tensor | None, *_: object) -> Any:
        grouped, column = shard.unflatten(1, (groups, -1)), (groups, -1, *[1] * len(space))
        moments = norms.moments(grouped, list(range(2, grouped.ndim)))
        count, mean, squares = norms.merge(site.stack(moments))
        rstd = (squares / count + call.eps).rsqrt()
        result = (grouped - mean) * (rstd if weight is None else rstd * weight.view(column))
        result = result if bias is None else result.add_(bias.view(column))
        return result.flatten(1, 2), mean.view(samples, groups), rstd.view(samples, groups)

    return run


def check_range(site: Site, indices: Tensor, size: int, ignored: int | None = None) -> None:
    """Fail on an index outside the whole dim, which a masked lookup would silently pass over.

    On a GPU, reading the answer would be a host sync, so the check is a device-side assert.
    """
    if indices.is_meta or not indices.numel():
        return
    bad = (indices < 0) | (indices >= size)
    if ignored is not None:
        bad &= indices != ignored
    if indices.device.type != "cpu" or dynamo.is_traced(indices):
        message = f"{site.call.op}: index out of range; use 0 to {size - 1}"
        subclass.assert_later(~bad.any(), message)
    elif bad.any():
        raise IndexError(
            f"{site.call}: index {indices[bad][0].item()} is out of range; use 0 to {size - 1}"
        )


@local("embedding", any_size=True)
def lookup(site: Site) -> Function | None:
    table = site.inputs[0]
    spans, is_masked = site.spans(table, 0), bool(table.axes_of(0))
    if not (is_masked or site.is_empty):
        return None

    def run(shard: Tensor, indices: Tensor, *_: object) -> Tensor:
        if indices.device.type == "cpu":  # Elsewhere the kernel checks.
            check_range(site, indices, table.shape[0])
        return embedding.lookup(shard, indices, spans)

    return run


@local("embedding_dense_backward", any_size=True)
def lookup_backward(site: Site) -> Function | None:
    if not site.outputs[0].axes_of(0):
        return None
    spans, padding = site.spans(site.outputs[0], 0), site.call.padding_idx
    return lambda gradient, indices, *_: embedding.lookup_backward(
        gradient, indices, spans, padding
    )
