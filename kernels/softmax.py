"""Softmax, log-softmax, logsumexp and cross-entropy along a dim of which a rank holds a part.

A "rows" tensor has the keepdim shape of the reduction and the compute dtype. `gathered` holds
the `row_stats` of all ranks, stacked on a new first dim. Tensors are real floating point.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tshard.kernels import backend, rows
from tshard.kernels.boxes import Span, flat_spans, global_size, to_local
from tshard.kernels.rows import check_rows, reduced_dims, rows_shape

_TWIN_BLOCK = 2**20  # Elements that a twin widens at a time.


@backend.traceable
def row_stats(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    """[2, *rows]: the maximum, and the sum of exp(x - maximum), or of exp(x) if that is infinite.

    An empty shard gives (-inf, 0).
    """
    dims = reduced_dims(x, dims)
    dtype = backend.compute_dtype(x.dtype)
    if x.numel() == 0:
        zeros = x.new_zeros(rows_shape(x, dims), dtype=dtype)
        return torch.stack([zeros - math.inf, zeros])
    if triton := backend.use_triton(x):
        groups = rows.reduce_rows("softmax.row_stats", [x], dims, 2)
        stats = groups[0] if len(groups) == 1 else torch.stack(_merge(groups))
    else:
        largest = x.amax(dims, keepdim=True).to(dtype)
        stats = torch.stack([largest, (x - _finite(largest)).exp_().sum(dims, keepdim=True)])
    backend.note("softmax.row_stats", triton, [x], [stats])
    return stats


def _finite(largest: Tensor) -> Tensor:
    """The maximum as a shift for `exp`: 0 where it is not finite, since inf - inf is NaN."""
    return largest.nan_to_num(0.0, 0.0, 0.0)


def _merge(gathered: Tensor) -> tuple[Tensor, Tensor]:
    """The whole rows' maximum and sum, as in online softmax: sums are rescaled to the maximum."""
    maxima, sums = gathered.unbind(1)
    largest = maxima.amax(0)
    return largest, (maxima - _finite(largest)).exp_().mul_(sums).sum(0)


def logsumexp(gathered: Tensor) -> Tensor:
    """Rows: the log-sum-exp over all ranks' parts."""
    largest, total = _merge(gathered)
    return total.log_().add_(_finite(largest))


def _use_triton(result: torch.dtype, x: Tensor, *others: Tensor | None) -> bool:
    return result in backend.TRITON_DTYPES and backend.use_triton(x, *others) and x.numel() > 0


@backend.traceable
def finish(x: Tensor, dim: int, gathered: Tensor, log: bool, dtype: torch.dtype) -> Tensor:
    """This rank's part of the softmax, or of the log-softmax."""
    if triton := _use_triton(dtype, x, gathered):
        dims, ranks = reduced_dims(x, dim), len(gathered)
        gathered, out = check_rows(gathered, (ranks, 2), x, dims), x.new_empty(x.shape, dtype=dtype)
        rows.map_rows("softmax.finish", [x, out], dims, gathered, ranks, LOG=log)
    else:
        maxima, sums = gathered.unbind(1)
        largest = maxima.amax(0)
        total = (maxima - largest).exp_().mul_(sums).sum(0)  # NaN if the maximum is not finite.
        out = torch.sub(x, largest, out=x.new_empty(x.shape, dtype=gathered.dtype))
        out = (out.sub_(total.log_()) if log else out.exp_().div_(total)).to(dtype)
    backend.note("softmax.finish", triton, [x, gathered], [out])
    return out


@backend.traceable
def backward_stats(grad: Tensor, output: Tensor, dim: int, log: bool) -> Tensor:
    """Rows: this rank's part of the sums that `backward` needs."""
    dtype = backend.compute_dtype(output.dtype)
    if triton := _use_triton(dtype, grad, output):
        operands, dims = [grad, grad if log else output], reduced_dims(grad, dim)
        groups = rows.reduce_rows("softmax.backward_stats", operands, dims, 1, LOG=log)
        sums = rows.summed(groups)[0]
    else:
        terms = grad if log else grad.to(dtype) * output
        sums = terms.sum(dim, keepdim=True, dtype=dtype).contiguous()
    backend.note("softmax.backward_stats", triton, [grad, None if log else output], [sums])
    return sums


@backend.traceable
def backward(
    grad: Tensor, output: Tensor, dim: int, sums: Tensor, log: bool, dtype: torch.dtype
) -> Tensor:
    """The gradient of the input. `sums` is `backward_stats`, summed over the ranks."""
    if triton := _use_triton(dtype, grad, output, sums):
        dims = reduced_dims(grad, dim)
        sums, out = check_rows(sums, (), grad, dims), grad.new_empty(grad.shape, dtype=dtype)
        rows.map_rows("softmax.backward", [grad, output, out], dims, sums, LOG=log)
    else:
        out = grad.new_empty(grad.shape, dtype=sums.dtype)
        if log:
            torch.addcmul(grad, _exp(output, out), sums, value=-1, out=out)
        else:
            torch.sub(grad, sums, out=out).mul_(output)
        out = out.to(dtype)
    backend.note("softmax.backward", triton, [grad, output, sums], [out])
    return out


def _exp(x: Tensor, out: Tensor) -> Tensor:
    """exp(x), computed in the dtype of `out`."""
    return torch.exp(x, out=out) if x.dtype == out.dtype else out.copy_(x).exp_()


@backend.traceable
def cross_entropy_backward(
    log_probs: Tensor,
    dim: int,
    target: Tensor,
    picked_grad: Tensor,
    spans: Sequence[Span],
    dtype: torch.dtype,
    uniform_grad: Tensor | None = None,
) -> Tensor:
    """The gradient of the logits, without building the gradient of `log_probs`.

    That gradient is `picked_grad[row]` at the class `target[row]` of the whole dim, plus
    `uniform_grad[row]` at every class. A target that is no class picks nothing.
    """
    if log_probs.dim() not in (1, 2) or dim not in (-1, log_probs.dim() - 1):
        raise ValueError(
            "cross_entropy_backward needs the classes last in 1 or 2 dims, "
            f"not at dim {dim} of {tuple(log_probs.shape)}"
        )
    out = log_probs.new_empty(log_probs.shape, dtype=dtype)
    if out.numel() == 0:
        return out
    wide = backend.compute_dtype(log_probs.dtype)
    shape = (out.numel() // out.shape[-1], out.shape[-1])

    def per_row(values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.to(dtype).reshape(-1, 1).expand(shape[0], 1).contiguous()

    target, picked = per_row(target, torch.int64), per_row(picked_grad, wide)
    uniform = None if uniform_grad is None else per_row(uniform_grad, wide)
    if triton := _use_triton(dtype, log_probs, picked, uniform):
        rows.map_rows(
            "softmax.cross_entropy_backward", [log_probs, out], (out.dim() - 1,),
            target, picked, uniform, backend.opaque(flat_spans(spans)), global_size(spans),
        )  # fmt: skip
    else:
        _cross_entropy_twin(log_probs.view(shape), out.view(shape), target, picked, uniform, spans)
    reads = [log_probs, target, picked, uniform]
    backend.note("softmax.cross_entropy_backward", triton, reads, [out])
    return out


def _cross_entropy_twin(
    log_probs: Tensor,
    out: Tensor,
    target: Tensor,
    picked: Tensor,
    uniform: Tensor | None,
    spans: Sequence[Span],
) -> None:
    """The twin, for [rows, classes]: `g - softmax * sum(g)`, where `g` is the gradient described.

    16-bit rows are widened a block at a time, so that no fp32 copy of all the logits is made.
    """
    classes = global_size(spans)
    column, held = to_local(target, spans)
    # Minus each row's sum of `g`, over the classes of all ranks.
    scale = picked.neg().where((target >= 0) & (target < classes), 0.0)
    if uniform is not None:
        scale.sub_(uniform, alpha=classes)
    picked = picked.where(held, 0.0)
    direct = out.dtype == picked.dtype
    step = backend.ceil_div(_TWIN_BLOCK, out.shape[1])
    at_once = direct or type(out) is not Tensor  # A compiler fuses the widening away.
    for some in (
        [slice(None)] if at_once else [slice(i, i + step) for i in range(0, len(out), step)]
    ):
        block = out if direct else picked.new_empty(out[some].shape)
        _exp(log_probs[some], block).mul_(scale[some])
        if uniform is not None:
            block.add_(uniform[some])
        block.scatter_add_(1, column[some], picked[some])
        if not direct:
            out[some] = block
