"""Layer norm, embedding and classification loss, where their inner dim is sharded."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tshard._torch import dynamo, subclass
from tshard.kernels import backend, embedding, norms, softmax
from tshard.kernels.boxes import Span, global_size, to_local
from tshard.local.site import Deferred, Function, Site, local
from tshard.propagation.rules.networks import MEAN, NO_REDUCTION


@local("_fused_rms_norm native_layer_norm")
def layer_norm(site: Site) -> Function | None:
    if not site.exchange_axes:
        return site.skip if site.is_empty else None
    call, ndim = site.call, site.inputs[0].ndim
    ndims, centred = len(call.normalized_shape), call.schema.name == "native_layer_norm"
    eps = torch.finfo(backend.compute_dtype(call.input.dtype)).eps if call.eps is None else call.eps

    def run(shard: Tensor, shape: Any, weight: Tensor | None, *rest: Any) -> Any:
        gathered = site.stack(norms.moments(shard, list(range(ndim - ndims, ndim)), centred))
        bias = rest[0] if centred else None
        result, mean, rstd = norms.normalize(shard, ndims, gathered, weight, bias, eps)
        return (result, mean, rstd) if centred else (result, rstd)

    return run


@local("_fused_rms_norm_backward native_layer_norm_backward")
def layer_norm_backward(site: Site) -> Function | None:
    call = site.call
    ndims, centred = len(call.normalized_shape), call.schema.name == "native_layer_norm_backward"
    if not site.exchange_axes:
        if site.is_empty:
            return site.skip
        return _with_cpu_statistics(site) if centred and site.mesh.device_type == "cpu" else None
    count, mask = math.prod(call.normalized_shape), [*call.output_mask, False][:3]

    def run(gradient: Tensor, shard: Tensor, shape: Any, *rest: Any) -> Any:
        mean, (rstd, weight, *_) = rest[0] if centred else None, rest[centred:]
        sums = None
        if mask[0]:
            sums = site.stack(norms.backward_stats(gradient, shard, ndims, mean, rstd, weight)).sum(
                0
            )
        gradients = norms.backward(gradient, shard, ndims, mean, rstd, weight, sums, count, mask)
        return gradients if centred else gradients[:2]

    return run


def _with_cpu_statistics(site: Site) -> Function:
    """The CPU kernel wants statistics in the parameters' dtype, whatever its meta kernel says."""

    def run(
        gradient: Tensor, shard: Tensor, shape: Any, mean: Tensor, rstd: Tensor, *rest: Any
    ) -> Any:
        dtype = next(item for item in (*rest[:2], shard) if item is not None).dtype
        return site.op(gradient, shard, shape, mean.to(dtype), rstd.to(dtype), *rest)

    return run


def _check_range(site: Site, indices: Tensor, size: int, ignored: int | None = None) -> None:
    """A masked lookup would pass over a bad index. On a GPU, asking would stall the stream."""
    if indices.is_meta or not indices.numel():
        return
    bad = (indices < 0) | (indices >= size)
    if ignored is not None:
        bad &= indices != ignored
    if indices.device.type != "cpu" or dynamo.is_traced(indices):
        subclass.assert_later(
            ~bad.any(), f"{site.call.op}: index out of range; use 0 to {size - 1}"
        )
    elif bad.any():
        raise IndexError(
            f"{site.call}: index {indices[bad][0].item()} is out of range; use 0 to {size - 1}"
        )


@local("embedding")
def lookup(site: Site) -> Function | None:
    table = site.inputs[0]
    spans, is_masked = site.spans(table, 0), bool(table.axes_of(0))
    if not (is_masked or site.is_empty):
        return None

    def run(shard: Tensor, indices: Tensor, *_: Any) -> Tensor:
        if indices.device.type == "cpu":  # Elsewhere the kernel checks.
            _check_range(site, indices, table.shape[0])
        return embedding.lookup(shard, indices, spans)

    return run


@local("embedding_dense_backward")
def lookup_backward(site: Site) -> Function | None:
    if not site.outputs[0].axes_of(0):
        return None
    spans, padding = site.spans(site.outputs[0], 0), site.call.padding_idx
    return lambda gradient, indices, *_: embedding.lookup_backward(
        gradient, indices, spans, padding
    )


def _class_weights(site: Site, target: Tensor, weight: Tensor | None, like: Tensor) -> Tensor:
    """What each sample counts for: nothing if it is ignored."""
    counted: Tensor = target != site.call.ignore_index
    dtype = backend.compute_dtype(like.dtype)
    if weight is None:
        return counted.to(dtype)
    return weight.take(target.long() * counted).to(dtype).where(counted, 0)


@local("nll_loss_forward")
def nll_loss(site: Site) -> Function | None:
    call, scores = site.call, site.inputs[0]
    if not (scores.axes_of(scores.ndim - 1) or site.exchange_axes):
        return None
    spans = site.spans(scores, -1)

    def run(shard: Tensor, target: Tensor, weight: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
        _check_range(site, target, global_size(spans), call.ignore_index)
        weights = _class_weights(site, target, weight, shard)
        losses = torch.zeros_like(weights)
        if shard.shape[-1]:
            column, held = to_local(target, spans)
            picked = shard.gather(-1, column.unsqueeze(-1)).squeeze(-1)
            losses = (-picked * weights).where(held & (target != call.ignore_index), 0)
        if call.reduction == NO_REDUCTION and scores.ndim > 1:
            return losses, weights.new_zeros(())
        loss, total = losses.sum(), weights.sum()
        if site.exchange_axes:
            loss, total = site.stack(torch.stack([loss, total])).sum(0)
        return (loss / total if call.reduction == MEAN else loss), total.clone()

    return run


class PickedGradient(Deferred):
    """The gradient of log-probabilities: in each row, one value at the target's class.

    Label smoothing adds one more value, at every class.
    """

    uniform: Tensor | None = None

    def __init__(
        self, shard: Tensor, target: Tensor, picked: Tensor, spans: Sequence[Span]
    ) -> None:
        self.like, self.shape = shard.new_empty(0), shard.shape
        self.target, self.picked, self.spans = target, picked, spans

    def __call__(self) -> Tensor:
        gradient = self.like.new_zeros(self.shape)
        if not gradient.numel():
            return gradient
        column, held = to_local(self.target, self.spans)
        picked = self.picked.where(held, 0).to(gradient.dtype)
        gradient.scatter_(-1, column.unsqueeze(-1), picked.unsqueeze(-1))
        return gradient if self.uniform is None else gradient.add_(self.uniform.unsqueeze(-1))

    def smoothed(self, uniform: Tensor) -> PickedGradient:
        total = copy.copy(self)
        total.uniform = uniform.clone() if self.uniform is None else self.uniform + uniform
        return total

    def through_log_softmax(self, log_probs: Tensor, dtype: torch.dtype) -> Tensor:
        return softmax.cross_entropy_backward(
            log_probs, log_probs.ndim - 1, self.target, self.picked, self.spans, dtype, self.uniform
        )


@local("nll_loss_backward")
def nll_loss_backward(site: Site) -> Function | None:
    call, scores = site.call, site.outputs[0]
    if not scores.axes_of(scores.ndim - 1):
        return None
    spans = site.spans(scores, -1)

    def run(gradient: Tensor, shard: Tensor, target: Tensor, weight: Any, *rest: Any) -> Deferred:
        picked = -gradient * _class_weights(site, target, weight, shard)
        if call.reduction == MEAN:
            picked = picked / rest[-1]
        picked = picked.where(target != call.ignore_index, 0)
        return PickedGradient(shard, target.clone(), picked, spans)

    return run
