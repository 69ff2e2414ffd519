"""`linear_cross_entropy`, on plain or sharded tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from tshard._torch import dynamo, subclass
from tshard._torch.autograd import Context, Function
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh, common_mesh, mesh_in
from tshard.core.redistribution import join, on_whole_mesh, redistribute, to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.kernels import boxes, loss
from tshard.kernels.boxes import Span
from tshard.propagation.call import leaves
from tshard.propagation.placements import REPLICATE, SUM, Placement, Shard
from tshard.propagation.spec import Spec

_MOST_PIECES = 16  # Each adds to the whole of the weight's gradient.


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias).float(), target)`, without all the logits.

    Any of the tensors may be sharded. A head that is split by vocabulary stays so, as do tokens
    that are split by sample or position. It cannot be differentiated twice.

    Args:
        hidden: The head's input, `[..., features]`.
        weight: `[classes, features]`. Its gradient is summed in float32.
        target: The class of each token, `[...]`.
        bias: `[classes]`.
        ignore_index: Tokens with this target have no loss, and do not count in a mean.
        reduction: "mean", "sum" or "none". With "none" the result is minus each token's
            log-probability, and backward makes the logits again.
        label_smoothing: As in torch's `cross_entropy`.
        logit_scale: Multiplies the logits.
        softcap: Then bounds them, as `softcap * tanh(logits / softcap)`.

    Raises:
        ValueError: If the shapes do not fit, or an option is out of range.

    Example:
        ```py
        loss = tshard.linear_cross_entropy(hidden, model.head.weight, next_tokens)
        log_probs = -tshard.linear_cross_entropy(hidden, weight, tokens, reduction="none")
        ```
    """
    if weight.ndim != 2 or hidden.ndim < 2 or hidden.shape != (*target.shape, weight.shape[1]):
        shapes = [list(tensor.shape) for tensor in (hidden, weight, target)]
        raise ValueError(f"linear_cross_entropy takes [..., H], [V, H] and [...], not {shapes}")
    if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"linear_cross_entropy: {reduction=} must be 'mean', 'sum' or 'none', and "
            f"{label_smoothing=} must be from 0 to 1"
        )
    scale = logit_scale if softcap is None else logit_scale / softcap
    scoring = loss.Scoring(scale, softcap, 1 - label_smoothing, label_smoothing / len(weight))
    total = scored(hidden, weight, bias, target, scoring, ignore_index, reduction == "none")
    return total / (target != ignore_index).sum() if reduction == "mean" else total


def scored(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    scoring: loss.Scoring,
    ignore_index: int,
    per_token: bool,
) -> Tensor:
    """Each token's loss, or their sum."""
    device = hidden.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and weight.itemsize < 8:
        dtype = torch.get_autocast_dtype(device)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    hidden = hidden.to(weight.dtype)
    bias = None if bias is None else bias.to(weight.dtype)
    weight, bias = (_as_own(tensor) for tensor in (weight, bias))
    meshes = [mesh_in(spec_of(t)) for t in leaves((hidden, weight, bias, target), ShardedTensor)]
    classes, is_recorded = len(weight), torch.is_grad_enabled()
    job = _Job(scoring, ignore_index, per_token, is_recorded, classes, [Span(classes, 0, classes)])
    if not meshes:
        found: Tensor = _FusedLoss.apply(hidden, weight, bias, target, job)
        return found
    mesh = common_mesh(meshes)
    if mesh is None or mesh.coordinate is None:
        raise ValueError(f"linear_cross_entropy: this rank is on no mesh that has all of {meshes}")
    return _on_shards(mesh, hidden, weight, bias, target, job)


def _as_own(weight: Any) -> Any:
    """A parameter that meets a rank's own batch outside its block is gathered."""
    is_shared = isinstance(weight, ShardedTensor) and mesh_in(spec_of(weight)).local_axes
    return weight.full_tensor() if is_shared else weight


class _Job(NamedTuple):
    scoring: loss.Scoring
    ignore_index: int
    per_token: bool
    is_recorded: bool  # By autograd.
    classes: int
    spans: Sequence[Span]  # This rank's classes.
    channel: Channel | None = None  # The ranks that have the others.


def _on_shards(
    mesh: Mesh, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, job: _Job
) -> Tensor:
    def shard(tensor: ShardedTensor, layout: list[Placement], others: list[Placement]) -> Tensor:
        """Where the `others` are split, each rank's gradient is a term of a sum."""
        terms = [SUM if its.is_shard() else own for own, its in zip(layout, others, strict=True)]
        return to_local(redistribute(tensor, None, layout), terms)

    rows, head = on_whole_mesh(hidden, mesh), on_whole_mesh(weight, mesh)
    by_class = [p if p.is_shard(0) else REPLICATE for p in head.placements]
    by_token: list[Placement] = [
        own if isinstance(own, Shard) and own.dim < target.ndim and its is REPLICATE else REPLICATE
        for own, its in zip(rows.placements, by_class, strict=True)
    ]
    assert mesh.coordinate is not None
    spans = Spec(mesh, weight.shape, by_class).spans(0, mesh.coordinate)
    axes = tuple(axis for axis in mesh.axes if by_class[axis].is_shard())
    channel = Channel(mesh, axes, "merging the ranks' statistics of the logits") if axes else None
    own = _FusedLoss.apply(
        shard(rows, by_token, by_class),
        shard(head, by_class, by_token),
        None if bias is None else shard(on_whole_mesh(bias, mesh), by_class, by_token),
        to_local(redistribute(on_whole_mesh(target, mesh), None, by_token)),
        job._replace(spans=[Span(*span) for span in spans], channel=channel),
    )
    if job.per_token:
        return join(own, Spec(mesh, target.shape, by_token, own.dtype))
    terms = [SUM if placement.is_shard() else REPLICATE for placement in by_token]
    return redistribute(join(own, Spec(mesh, (), terms, own.dtype)))


class _Pieces:
    """One rank's rows on their way through its part of the head, and the gradients so far."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Any, target: Tensor, job: _Job
    ) -> None:
        self.rows, self.weight, self.bias, self.job = hidden.flatten(0, -2), weight, bias, job
        target = target.flatten()
        self.counts = target != job.ignore_index
        if not target.is_meta:
            is_class = (target >= 0) & (target < job.classes)
            subclass.assert_later(
                (is_class | ~self.counts).all(), "a target is no class of the head"
            )
        columns, is_held = boxes.to_local(target, job.spans)
        self.columns = columns.where(is_held, -1)
        self.wide = torch.promote_types(weight.dtype, torch.float32)
        self.gradients: list[Tensor | None] = [None, None, None]

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        """A piece's logits are about as large as all the rows."""
        share = self.job.classes // (self.job.channel.ranks if self.job.channel else 1)
        pieces = min(max(share // max(self.rows.shape[1], 1), 1), _MOST_PIECES)
        step = max(-(-len(self.rows) // pieces), 1)
        for some in (slice(start, start + step) for start in range(0, len(self.rows), step)):
            yield some, linear(self.rows[some], self.weight, self.bias)

    def begin_gradients(self, wanted: Sequence[bool]) -> None:
        if wanted[0]:
            self.gradients[0] = torch.empty_like(self.rows, memory_format=torch.contiguous_format)
        for index, tensor in enumerate((self.weight, self.bias), 1):
            if wanted[index]:
                self.gradients[index] = tensor.new_zeros(tensor.shape, dtype=self.wide)

    def add_gradients(self, some: slice, of_logits: Tensor) -> None:
        of_rows, of_weight, of_bias = self.gradients
        if of_rows is not None:
            torch.mm(of_logits, self.weight, out=of_rows[some])
        if of_weight is not None:
            _add_product(of_weight, of_logits.t(), self.rows[some])
        if of_bias is not None:
            of_bias += of_logits.sum(0, dtype=self.wide)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype is left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # Only cuBLAS adds to a wider sum. Parts keep the product's own result small.
        for into, part in zip(total.chunk(8), left.chunk(8), strict=True):
            into += part.mm(right)


class _FusedLoss(Function):
    """For a sum, the gradients are found in forward, so that no product is repeated."""

    @staticmethod
    def forward(
        ctx: Context, hidden: Tensor, weight: Tensor, bias: Any, target: Tensor, job: _Job
    ) -> Tensor:
        pieces, scoring = _Pieces(hidden, weight, bias, target, job), job.scoring
        is_early = job.is_recorded and not job.per_token and any(ctx.needs_input_grad)
        pieces.begin_gradients(ctx.needs_input_grad if is_early else [False] * 3)
        stats = hidden.new_empty((3, len(pieces.rows)), dtype=pieces.wide)
        with subclass.without_autocast():
            for some, logits in pieces:
                columns = pieces.columns[some]
                weights = pieces.counts[some].to(pieces.wide) if is_early else None
                if job.channel is None:
                    stats[:, some] = loss.cross_entropy_(logits, columns, scoring, weights)
                else:
                    ranks = job.channel.stack(loss.cross_entropy_(logits, columns, scoring))
                    stats[0, some], stats[1:, some] = ranks[:, 0].logsumexp(0), ranks[:, 1:].sum(0)
                    if is_early:
                        loss.cross_entropy_(logits, columns, scoring, weights, stats[0, some])
                if is_early:
                    pieces.add_gradients(some, logits)
        losses = stats[0] - scoring.on_target * stats[1]
        losses = losses - scoring.on_each * stats[2] if scoring.on_each else losses
        losses = losses.where(pieces.counts, 0)
        ctx.job, ctx.like = job, (hidden.shape, weight.dtype)
        ctx.early = pieces.gradients if is_early else None  # A second backward makes them again.
        ctx.save_for_backward(hidden, weight, bias, target, stats[0].clone())
        return losses.view(target.shape) if job.per_token else losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        early, ctx.early = ctx.early, None
        if early is not None:
            return *_finished(early, gradient, ctx.like), None, None
        hidden, weight, bias, target, log_total = ctx.saved_tensors
        pieces = _Pieces(hidden, weight, bias, target, ctx.job)
        pieces.begin_gradients(ctx.needs_input_grad)
        weights = gradient.expand(target.shape).flatten().where(pieces.counts, 0)
        largest = weights.abs().amax().clamp(min=1e-30) if len(weights) else weights.new_ones(())
        with subclass.without_autocast():
            for some, logits in pieces:
                scaled = (weights[some] / largest).to(pieces.wide)
                loss.cross_entropy_(
                    logits, pieces.columns[some], ctx.job.scoring, scaled, log_total[some]
                )
                pieces.add_gradients(some, logits)
        return *_finished(pieces.gradients, largest, ctx.like), None, None


def _finished(
    gradients: list[Tensor | None], factor: Tensor, like: tuple[torch.Size, torch.dtype]
) -> list[Tensor | None]:
    """They are scaled last, so that float16 does not flush a mean's small terms to zero."""
    shape, dtype = like
    for index, each in enumerate(gradients):
        gradients[index] = None if each is None else each.mul_(factor).to(dtype)
    return [None if gradients[0] is None else gradients[0].view(shape), *gradients[1:]]


dynamo.keep_from_dynamo(scored)
