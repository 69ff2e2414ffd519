"""LayerNorm, RMSNorm and variance along dims of which a rank holds a part.

A "rows" tensor has the keepdim shape of the reduction and the compute dtype. `gathered` holds
the `moments` of all ranks, stacked on a new first dim. Tensors are real floating point.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tshard.kernels import backend, rows
from tshard.kernels.rows import check_rows, reduced_dims, rows_shape

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


@backend.traceable
def moments(x: Tensor, dims: int | Sequence[int], centred: bool = True) -> Tensor:
    """[3, *rows]: the count, the mean (0 if not `centred`) and the summed squares around it."""
    dims = reduced_dims(x, dims)
    dtype = backend.compute_dtype(x.dtype)
    if x.numel() == 0:
        return x.new_zeros((3, *rows_shape(x, dims)), dtype=dtype)
    if triton := backend.use_triton(x):
        groups = rows.reduce_rows("norms.moments", [x], dims, 3, CENTRED=centred)
        stats = groups[0] if len(groups) == 1 else torch.stack(merge(groups))
    else:
        if centred:
            mean = x.mean(dims, keepdim=True, dtype=dtype)
            m2 = (x - mean).square_().sum(dims, keepdim=True)
        else:
            m2 = x.to(dtype).square().sum(dims, keepdim=True)
            mean = torch.zeros_like(m2)
        stats = torch.stack([torch.full_like(m2, math.prod(x.shape[d] for d in dims)), mean, m2])
    backend.note("norms.moments", triton, [x], [stats])
    return stats


def merge(gathered: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and M2 of the whole, by Chan's formula: no large squares cancel."""
    counts, means, squares = gathered.unbind(1)
    count = counts.sum(0)
    mean = (counts / count.clamp(min=1)).mul_(means).sum(0)
    gaps = means - mean
    return count, mean, torch.addcmul(squares, counts * gaps, gaps).sum(0)


@backend.traceable
def normalize(
    x: Tensor, ndims: int, gathered: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's part of the norm over the last `ndims` dims, and the rows' mean and 1/std."""
    if triton := backend.use_triton(x, gathered, weight, bias) and x.numel() > 0:
        dims, ranks = _last(x, ndims), len(gathered)
        gathered, out = check_rows(gathered, (ranks, 3), x, dims), x.new_empty(x.shape)
        mean, rstd = (x.new_empty(gathered.shape[2:], dtype=torch.float32) for _ in range(2))
        rows.map_rows(
            "norms.normalize", [x, out], dims, gathered, ranks,
            _columns(weight, x, ndims), _columns(bias, x, ndims), float(eps), mean, rstd,
        )  # fmt: skip
    else:
        count, mean, m2 = merge(gathered)
        rstd = m2.div_(count).add_(eps).rsqrt_()
        out = _standardized(x, mean, rstd)
        if weight is not None:
            out.mul_(weight)
        if bias is not None:
            out.add_(bias)
        out = out.to(x.dtype)
    backend.note("norms.normalize", triton, [x, gathered, weight, bias], [out, mean, rstd])
    return out, mean, rstd


def _last(x: Tensor, ndims: int) -> tuple[int, ...]:
    return reduced_dims(x, range(-ndims, 0))


def _standardized(x: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
    """(x - mean) * rstd in a new tensor of the compute dtype. RMSNorm has no mean."""
    out = x.new_empty(x.shape, dtype=rstd.dtype)
    if mean is None:
        return torch.mul(x, rstd, out=out)
    return torch.sub(x, mean, out=out).mul_(rstd)


def _columns(parameter: Tensor | None, x: Tensor, ndims: int) -> Tensor | None:
    """A weight or bias as the kernels read it: contiguous, with one value for each column."""
    return None if parameter is None else parameter.expand(x.shape[-ndims:]).contiguous()


def _as_rows(stats: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    return check_rows(stats.to(backend.compute_dtype(x.dtype)), (), x, dims)


@backend.traceable
def backward_stats(
    grad: Tensor, x: Tensor, ndims: int, mean: Tensor | None, rstd: Tensor, weight: Tensor | None
) -> Tensor:
    """[2, *rows]: this rank's sums of grad * weight, and of that times the standardized x.

    `mean` is None for RMSNorm, which has no use for the first sum and gets 0 there.
    """
    dims = _last(x, ndims)
    mean, rstd = None if mean is None else _as_rows(mean, x, dims), _as_rows(rstd, x, dims)
    if triton := backend.use_triton(x, grad, rstd, weight) and x.numel() > 0:
        operands = mean, rstd, _columns(weight, x, ndims)
        sums = rows.summed(rows.reduce_rows("norms.backward_stats", [grad, x], dims, 2, *operands))
    else:
        scaled = grad if weight is None else grad * weight.to(rstd.dtype)
        second = _standardized(x, mean, rstd).mul_(scaled).sum(dims, keepdim=True)
        if mean is None:
            first = torch.zeros_like(second)
        else:
            first = scaled.sum(dims, keepdim=True, dtype=rstd.dtype)
        sums = torch.stack([first, second])
    backend.note("norms.backward_stats", triton, [grad, x, mean, rstd, weight], [sums])
    return sums


@backend.traceable
def backward(
    grad: Tensor,
    x: Tensor,
    ndims: int,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    sums: Tensor | None,
    count: int,
    mask: Sequence[bool],
) -> Gradients:
    """The gradients of x, weight and bias that `mask` asks for, the last two over local rows.

    `sums` is `backward_stats` summed over the ranks, and `count` the length of a whole row.
    Only the gradient of x needs them.
    """
    if mask[0] and sums is None:
        raise ValueError("the gradient of a norm's input needs the sums of backward_stats")
    dims = _last(x, ndims)
    sums = check_rows(sums, (2,), x, dims) if mask[0] and sums is not None else None
    mean, rstd = None if mean is None else _as_rows(mean, x, dims), _as_rows(rstd, x, dims)
    triton = backend.use_triton(x, grad, rstd, weight, sums) and x.numel() > 0
    run = _backward_kernel if triton else _backward_twin
    grad_x, *parts = run(grad, x, ndims, mean, rstd, weight, sums, count, mask)
    dtype = (x if weight is None else weight).dtype
    grad_weight, grad_bias = (
        None if part is None else part.sum(0, dtype=rstd.dtype).to(dtype).contiguous()
        for part in parts
    )
    grads = grad_x, grad_weight, grad_bias
    backend.note("norms.backward", triton, [grad, x, mean, rstd, weight, sums], grads)
    return grads


def _backward_kernel(
    grad: Tensor, x: Tensor, ndims: int, mean: Tensor | None, rstd: Tensor, weight: Tensor | None,
    sums: Tensor | None, count: int, mask: Sequence[bool],
) -> Gradients:  # fmt: skip
    """The gradient of x, and for weight and bias terms to be summed over their first dim."""
    grad_x = None if sums is None else x.new_empty(x.shape)
    tensors = [grad, x, x if grad_x is None else grad_x]
    plan = rows.tiling(tensors, _last(x, ndims))
    # Each program writes a row of partial sums, so it should read many rows for that.
    blocks = backend.ceil_div(plan.row_blocks * plan.column_tiles, rows.PROGRAMS)
    blocks = max(blocks, 32 // plan.tile.rows)
    shape = (backend.ceil_div(plan.row_blocks, blocks), *x.shape[-ndims:])
    for_weight, for_bias = (rstd.new_empty(shape) if wanted else None for wanted in mask[1:])
    rows.launch(
        "norms.backward", tensors, plan, shape[0], 1, blocks,
        mean, rstd, _columns(weight, x, ndims), sums, 1 / count, for_weight, for_bias,
    )  # fmt: skip
    return grad_x, for_weight, for_bias


def _backward_twin(
    grad: Tensor, x: Tensor, ndims: int, mean: Tensor | None, rstd: Tensor, weight: Tensor | None,
    sums: Tensor | None, count: int, mask: Sequence[bool],
) -> Gradients:  # fmt: skip
    shape = (rstd.numel(), *x.shape[-ndims:])
    grad_x = for_weight = None
    if mask[0] or mask[1]:
        unit = _standardized(x, mean, rstd)
        if mask[1]:
            for_weight = (unit * grad).reshape(shape)
        if sums is not None:
            # With g = grad * weight: grad_x = rstd * (g - mean(g) - unit * mean(g * unit)).
            first, second = (sums / -count).unbind()
            unit.mul_(second)
            if mean is not None:
                unit.add_(first)
            grad_x = unit.add_(grad) if weight is None else unit.addcmul_(grad, weight)
            grad_x = grad_x.mul_(rstd).to(x.dtype)
    return grad_x, for_weight, grad.reshape(shape) if mask[2] else None
