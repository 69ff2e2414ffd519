"""Softmax and cross-entropy along a sharded dim: vocabulary parallel, or loss parallel.

The logits are [rows, V/n] on each of n ranks, and are never gathered.

    softmax            one all-gather of each row's maximum and sum of exponentials, [2, rows]
    its backward       one all-gather of a sum for each row, [rows]
    nll_loss           the rank with the target's class has the loss; the result is a pending sum
    both backwards     fused, with no collective, and without building the one-hot gradient
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tshard.kernels import backend, softmax
from tshard.kernels.boxes import Span, global_size, to_local
from tshard.local.networks import check_range
from tshard.local.site import Deferred, Function, Site, fuses, local
from tshard.propagation.rules.networks import MEAN, NO_REDUCTION


@local("_log_softmax _safe_softmax _softmax", any_size=True)
def softmax_forward(site: Site) -> Function | None:
    if not site.exchange_axes:
        return None
    name, dim, dtype = site.call.schema.name, site.call.dim, site.outputs[0].dtype
    dim %= site.inputs[0].ndim

    def run(shard: Tensor, *_: Any, **__: Any) -> Tensor:
        if name == "_safe_softmax":
            shard = shard.to(dtype)
        gathered = site.stack(softmax.row_stats(shard, dim))
        result = softmax.finish(shard, dim, gathered, name == "_log_softmax", dtype)
        if name == "_safe_softmax":  # A row that is all masked gives zeros.
            result.masked_fill_(softmax.logsumexp(gathered) == -math.inf, 0)
        return result

    return run


@local("_log_softmax_backward_data _softmax_backward_data", any_size=True)
def softmax_backward(site: Site) -> Function | None:
    if not site.exchange_axes:
        return None
    log, dtype = site.call.schema.name.startswith("_log"), site.outputs[0].dtype
    dim = site.call.dim % site.inputs[0].ndim

    def run(gradient: Tensor, output: Tensor, *_: object) -> Tensor:
        sums = site.stack(softmax.backward_stats(gradient, output, dim, log)).sum(0)
        return softmax.backward(gradient, output, dim, sums, log, dtype)

    return run


def _class_weights(site: Site, target: Tensor, weight: Tensor | None, like: Tensor) -> Tensor:
    """What each sample counts for: nothing if it is ignored."""
    counted: Tensor = target != site.call.ignore_index
    dtype = backend.compute_dtype(like.dtype)
    if weight is None:
        return counted.to(dtype)
    return weight.take(target.long() * counted).to(dtype).where(counted, 0)


@local("nll_loss_forward", any_size=True)
def nll_loss(site: Site) -> Function | None:
    call, scores = site.call, site.inputs[0]
    if not (scores.axes_of(scores.ndim - 1) or site.exchange_axes):
        return None
    spans = site.spans(scores, -1)

    def run(
        shard: Tensor, target: Tensor, weight: Tensor | None, *_: object
    ) -> tuple[Tensor, Tensor]:
        check_range(site, target, global_size(spans), call.ignore_index)
        weights = _class_weights(site, target, weight, shard)
        losses = torch.zeros_like(weights)
        if shard.shape[-1]:
            # Only the rank that holds a target's class picks it. The others' terms are zero.
            column, held = to_local(target, spans)
            picked = shard.gather(-1, column.unsqueeze(-1)).squeeze(-1)
            losses = (-picked * weights).where(held & (target != call.ignore_index), 0)
        if call.reduction == NO_REDUCTION and scores.ndim > 1:
            return losses, weights.new_zeros(())
        loss, total = losses.sum(), weights.sum()
        if site.exchange_axes:
            # The samples are sharded, and a mean divides by the total weight of all ranks'.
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
        """Build the dense gradient, for a reader that has no fused form."""
        gradient = self.like.new_zeros(self.shape)
        if not gradient.numel():
            return gradient
        column, held = to_local(self.target, self.spans)
        picked = self.picked.where(held, 0).to(gradient.dtype)
        gradient.scatter_(-1, column.unsqueeze(-1), picked.unsqueeze(-1))
        return gradient if self.uniform is None else gradient.add_(self.uniform.unsqueeze(-1))

    def smoothed(self, uniform: Tensor) -> PickedGradient:
        """This gradient, plus `uniform[row]` at every class."""
        total = copy.copy(self)
        total.uniform = uniform if self.uniform is None else self.uniform + uniform
        return total

    def through_log_softmax(self, log_probs: Tensor, dtype: torch.dtype) -> Tensor:
        """The gradient of the logits, in one pass over `log_probs`."""
        return softmax.cross_entropy_backward(
            log_probs, log_probs.ndim - 1, self.target, self.picked, self.spans, dtype, self.uniform
        )


@local("nll_loss_backward", any_size=True)
def nll_loss_backward(site: Site) -> Function | None:
    call, scores = site.call, site.outputs[0]
    if not scores.axes_of(scores.ndim - 1):
        return None
    spans = site.spans(scores, -1)

    def run(gradient: Tensor, shard: Tensor, target: Tensor, weight: Any, *rest: Any) -> Deferred:
        picked = -gradient * _class_weights(site, target, weight, shard)
        if call.reduction == MEAN:
            picked = picked / rest[-1]  # The op's `total_weight`.
        picked = picked.where(target != call.ignore_index, 0)
        return PickedGradient(shard, target.clone(), picked, spans)

    return run


@fuses("_log_softmax_backward_data")
def cross_entropy_backward(site: Site, deferred: int) -> Function | None:
    """Straight from a loss, the gradient is one number per row, and every rank knows it."""
    ndim = site.inputs[0].ndim
    if deferred != 0 or site.call.dim % ndim != ndim - 1:
        return None
    return lambda picked, log_probs, _, dtype: picked.through_log_softmax(log_probs, dtype)


@fuses("add")
def add_smoothing(site: Site, deferred: int) -> Function | None:
    """Autograd adds label smoothing's gradient to the loss's. The sum too needs no building."""
    call = site.call
    if call.written or call.kwargs or len(call.operands) != 2:
        return None
    own, other = call.operands[deferred], call.operands[1 - deferred]
    # A last stride of 0 shows that the other gradient is the same at every class.
    if (other.shape, other.dtype, other.strides[-1:]) != (own.shape, own.dtype, (0,)):
        return None
    return lambda *args: args[deferred].smoothed(args[1 - deferred][..., :1].sum(-1))
