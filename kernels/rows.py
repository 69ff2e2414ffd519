"""Sees tensors of any shape and strides as rows (the kept dims) of columns (the reduced dims)."""

from collections.abc import Sequence

from torch import Tensor


def reduced_dims(x: Tensor, dims: int | Sequence[int]) -> tuple[int, ...]:
    dims = (dims,) if isinstance(dims, int) else dims
    ndim = x.dim()
    if not dims or not all(-ndim <= dim < ndim for dim in dims):
        raise ValueError(f"cannot reduce a tensor of shape {tuple(x.shape)} over dims {dims}")
    return tuple(sorted({dim % ndim for dim in dims}))


def rows_shape(x: Tensor, dims: Sequence[int]) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(x.shape)]
