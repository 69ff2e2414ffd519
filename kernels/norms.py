"""LayerNorm, RMSNorm and variance along dims of which a rank holds a part.

A "rows" tensor has the keepdim shape of the reduction and the compute dtype. `gathered` holds
the `moments` of all ranks, stacked on a new first dim. Tensors are real floating point.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tshard.kernels import backend
from tshard.kernels.rows import reduced_dims, rows_shape


def moments(x: Tensor, dims: int | Sequence[int], centred: bool = True) -> Tensor:
    """[3, *rows]: the count, the mean (0 if not `centred`) and the summed squares around it."""
    dims = reduced_dims(x, dims)
    dtype = backend.compute_dtype(x.dtype)
    if x.numel() == 0:
        return x.new_zeros((3, *rows_shape(x, dims)), dtype=dtype)
    triton = False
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


def normalize(
    x: Tensor, ndims: int, gathered: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's part of the norm over the last `ndims` dims, and the rows' mean and 1/std."""
    triton = False
    count, mean, m2 = merge(gathered)
    rstd = m2.div_(count).add_(eps).rsqrt_()
    out = torch.sub(x, mean, out=x.new_empty(x.shape, dtype=mean.dtype)).mul_(rstd)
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
    out = x.new_empty(x.shape, dtype=rstd.dtype)
    if mean is None:
        return torch.mul(x, rstd, out=out)
    return torch.sub(x, mean, out=out).mul_(rstd)


def _as_rows(stats: Tensor, x: Tensor) -> Tensor:
    return stats.to(backend.compute_dtype(x.dtype)).contiguous()


def backward_stats(
    grad: Tensor, x: Tensor, ndims: int, mean: Tensor | None, rstd: Tensor, weight: Tensor | None
) -> Tensor:
    """[2, *rows]: this rank's sums of grad * weight, and of that times the standardized x.

    `mean` is None for RMSNorm, which has no use for the first sum and gets 0 there.
    """
    dims = _last(x, ndims)
    mean, rstd = None if mean is None else _as_rows(mean, x), _as_rows(rstd, x)
    triton = False
    scaled = grad if weight is None else grad * weight.to(rstd.dtype)
    second = _standardized(x, mean, rstd).mul_(scaled).sum(dims, keepdim=True)
    if mean is None:
        first = torch.zeros_like(second)
    else:
        first = scaled.sum(dims, keepdim=True, dtype=rstd.dtype)
    sums = torch.stack([first, second])
    backend.note("norms.backward_stats", triton, [grad, x, mean, rstd, weight], [sums])
    return sums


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
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of x, weight and bias that `mask` asks for, the last two over local rows.

    `sums` is `backward_stats` summed over the ranks, and `count` the length of a whole row.
    Only the gradient of x needs them.
    """
    want_x, want_weight, want_bias = mask
    if want_x and sums is None:
        raise ValueError("the gradient of a norm's input needs the sums of backward_stats")
    sums = sums if want_x else None
    mean, rstd = None if mean is None else _as_rows(mean, x), _as_rows(rstd, x)
    shape, dtype = x.shape[x.dim() - ndims :], (x if weight is None else weight).dtype
    triton = False

    def over_rows(terms: Tensor) -> Tensor:
        terms = terms.reshape(rstd.numel(), *shape)
        return terms.sum(0, dtype=rstd.dtype).to(dtype).contiguous()

    grad_x = grad_weight = None
    grad_bias = over_rows(grad) if want_bias else None
    if want_x or want_weight:
        unit = _standardized(x, mean, rstd)
        if want_weight:
            grad_weight = over_rows(unit * grad)
        if sums is not None:
            first, second = (sums / -count).unbind()
            unit.mul_(second)
            if mean is not None:
                unit.add_(first)
            grad_x = unit.add_(grad) if weight is None else unit.addcmul_(grad, weight)
            grad_x = grad_x.mul_(rstd).to(x.dtype)
    grads = grad_x, grad_weight, grad_bias
    backend.note("norms.backward", triton, [grad, x, mean, rstd, weight, sums], grads)
    return grads
