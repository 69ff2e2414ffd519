# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The device side of rows.py. Row indices have shape [n, 1] and column indices [1, n]."""

import triton
import triton.language as tl

from tshard.kernels.triton_common import count, multiple, offset

RANKS = tl.constexpr(8)  # How many ranks' statistics a program reads at a time.


@triton.jit
def rows_of(block, shape, TILE: tl.constexpr):
    """The indices of a block of rows, and which of those exist."""
    rows = (block * TILE.rows + tl.arange(0, TILE.rows))[:, None]
    return rows, rows < count(shape[0], TILE.row_vector)


@triton.jit
def columns_of(tile, shape, TILE: tl.constexpr):
    """The indices of a tile's columns, and which of those exist."""
    columns = (tile * TILE.columns + tl.arange(0, TILE.columns))[None, :]
    return columns, columns < count(shape[1], TILE.column_vector)


@triton.jit
def tiles_of(group, step, shape, TILE: tl.constexpr):
    """The first tile of a group, and the one after its last."""
    return group * step, tl.minimum((group + 1) * step, tl.cdiv(count(shape[1], 1), TILE.columns))


@triton.jit
def _along(index, sizes, strides, VECTOR: tl.constexpr, ACROSS: tl.constexpr):
    """Offsets along one side of a tile, in a form that shows Triton which are neighbours."""
    if VECTOR > 0 and len(sizes) == 1:
        return index
    elif VECTOR > 1:
        return multiple(offset(multiple(index, VECTOR), sizes, strides), VECTOR) + index % VECTOR
    else:
        return multiple(offset(index, sizes, strides), ACROSS)


@triton.jit
def at(rows, columns, shape, strides, TILE: tl.constexpr):
    """The offsets of a tile in a tensor with these strides."""
    down = _along(rows, shape[0], strides[0], TILE.row_vector, TILE.column_vector)
    return down + _along(columns, shape[1], strides[1], TILE.column_vector, TILE.row_vector)


@triton.jit
def plane(stats, number, rows, shape):
    """Pointers to these rows in one of several stacked rows tensors."""
    return stats + number * count(shape[0], 1) + rows


@triton.jit
def row_sum(x):
    return tl.sum(x, 1, keep_dims=True)
