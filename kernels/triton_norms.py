# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels behind norms.py. rows.py describes their first arguments."""

import triton
import triton.language as tl

from tshard.kernels.triton_common import count, kernel, load, loop, program, store
from tshard.kernels.triton_rows import RANKS, at, columns_of, plane, row_sum, rows_of, tiles_of


@triton.jit
def _join(seen, mean, m2, size, centre, squares):
    """Chan's formula: the count, mean and M2 of two sets of values together."""
    gap = centre - mean
    share = tl.where(seen == 0, 1.0, size / (seen + size))  # `/` is not exact, even for x / x.
    return seen + size, mean + gap * share, m2 + squares + seen * share * gap * gap


@kernel
def moments(
    x, shape, strides, groups: tl.int64, step: tl.int64, stats,
    CENTRED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each tile is centred on its own mean, in registers, before it joins the rest."""
    rows, is_row = rows_of(program() // groups, shape, TILE)
    group = program() % groups
    mean = tl.full((TILE.rows, 1), 0.0, tl.float32)
    m2 = tl.zeros_like(mean)
    seen = tl.zeros_like(mean)
    first, end = tiles_of(group, step, shape, TILE)
    for tile in loop(first, end):
        columns, is_column = columns_of(tile, shape, TILE)
        values = load(x + at(rows, columns, shape, strides[0], TILE), is_row & is_column)
        centre = tl.zeros_like(mean)
        size = centre + tl.minimum(count(shape[1], 1) - tile * TILE.columns, TILE.columns)
        if CENTRED:
            centre = tl.div_rn(row_sum(values), size)
            values = tl.where(is_column, values - centre, 0.0)
        seen, mean, m2 = _join(seen, mean, m2, size, centre, row_sum(values * values))
    tl.store(plane(stats, 3 * group, rows, shape), seen, is_row)
    tl.store(plane(stats, 3 * group + 1, rows, shape), mean, is_row)
    tl.store(plane(stats, 3 * group + 2, rows, shape), m2, is_row)


@triton.jit
def _of_ranks(gathered, moment, start, ranks, rows, is_row, shape):
    """One moment of a few ranks, as [rows, RANKS]: 0 is the count, 1 the mean and 2 the M2."""
    rank = (start + tl.arange(0, RANKS))[None, :]
    return load(plane(gathered, 3 * rank + moment, rows, shape), is_row & (rank < ranks))


@triton.jit
def _merge(gathered, ranks, rows, is_row, shape):
    """The mean and the variance of the whole rows."""
    total = tl.zeros(rows.shape, tl.float32)
    mean = tl.zeros_like(total)
    for start in loop(0, ranks, RANKS):
        sizes = _of_ranks(gathered, 0, start, ranks, rows, is_row, shape)
        total += row_sum(sizes)
        mean += row_sum(sizes * _of_ranks(gathered, 1, start, ranks, rows, is_row, shape))
    mean = tl.div_rn(mean, total)
    m2 = tl.zeros_like(total)
    for start in loop(0, ranks, RANKS):
        sizes = _of_ranks(gathered, 0, start, ranks, rows, is_row, shape)
        gaps = _of_ranks(gathered, 1, start, ranks, rows, is_row, shape) - mean
        squares = _of_ranks(gathered, 2, start, ranks, rows, is_row, shape)
        m2 += row_sum(squares + sizes * gaps * gaps)
    return mean, m2 / total


@kernel
def normalize(
    x, out, shape, strides, groups: tl.int64, step: tl.int64,
    gathered, ranks: tl.int64, weight, bias, eps, means, rstds, TILE: tl.constexpr,
):  # fmt: skip
    """After the exchange: merge the ranks' moments, and normalise, scale and shift one tile."""
    rows, is_row = rows_of(program() // groups, shape, TILE)
    columns, is_column = columns_of(program() % groups, shape, TILE)
    values = load(x + at(rows, columns, shape, strides[0], TILE), is_row & is_column)
    mean, variance = _merge(gathered, ranks, rows, is_row, shape)
    rstd = tl.rsqrt(variance + eps)
    values = (values - mean) * rstd
    if weight is not None:
        values *= load(weight + columns, is_column)
    if bias is not None:
        values += load(bias + columns, is_column)
    store(out + at(rows, columns, shape, strides[1], TILE), values, is_row & is_column)
    # Backward needs these. Every tile of a row has the same, so the first stores them.
    store(means + rows, mean, is_row & (program() % groups == 0))
    store(rstds + rows, rstd, is_row & (program() % groups == 0))


@triton.jit
def _standardized(pointers, mask, means, rstd, rows, is_row):
    """The normalised input, made again from the saved statistics. RMS norm has no `means`."""
    values = load(pointers, mask)
    if means is not None:
        values -= load(means + rows, is_row)
    return tl.where(mask, values * rstd, 0.0)


@kernel
def backward_stats(
    grad, x, shape, strides, groups: tl.int64, step: tl.int64, sums, means, rstds, weight,
    TILE: tl.constexpr,
):  # fmt: skip
    """Before the exchange: the rows' sums of g and of g * standardized x, for g = grad * weight."""
    rows, is_row = rows_of(program() // groups, shape, TILE)
    group = program() % groups
    rstd = load(rstds + rows, is_row)
    plain = tl.full((TILE.rows, 1), 0.0, tl.float32)
    weighted = tl.zeros_like(plain)
    first, end = tiles_of(group, step, shape, TILE)
    for tile in loop(first, end):
        columns, is_column = columns_of(tile, shape, TILE)
        mask = is_row & is_column
        g = load(grad + at(rows, columns, shape, strides[0], TILE), mask)
        if weight is not None:
            g *= load(weight + columns, is_column)
        if means is not None:
            plain += row_sum(g)
        pointers = x + at(rows, columns, shape, strides[1], TILE)
        weighted += row_sum(g * _standardized(pointers, mask, means, rstd, rows, is_row))
    tl.store(plane(sums, 2 * group, rows, shape), plain, is_row)
    tl.store(plane(sums, 2 * group + 1, rows, shape), weighted, is_row)


@kernel
def backward(
    grad, x, grad_x, shape, strides, groups: tl.int64, step: tl.int64, blocks: tl.int64,
    means, rstds, weight, sums, scale, weight_parts, bias_parts, TILE: tl.constexpr,
):  # fmt: skip
    """A program takes one tile of columns down `blocks` blocks of rows, and sums over them."""
    columns, is_column = columns_of(program() % groups, shape, TILE)
    part = program() // groups
    for_weight = tl.full((TILE.rows, TILE.columns), 0.0, tl.float32)
    for_bias = tl.zeros_like(for_weight)
    end = tl.minimum((part + 1) * blocks, tl.cdiv(count(shape[0], 1), TILE.rows))
    for block in loop(part * blocks, end):
        rows, is_row = rows_of(block, shape, TILE)
        mask = is_row & is_column
        rstd = load(rstds + rows, is_row)
        g = load(grad + at(rows, columns, shape, strides[0], TILE), mask)
        pointers = x + at(rows, columns, shape, strides[1], TILE)
        unit = _standardized(pointers, mask, means, rstd, rows, is_row)
        for_weight += g * unit
        for_bias += g
        # The input's gradient, if wanted: g less its parts along x and along the row's mean.
        if sums is not None:
            if weight is not None:
                g *= load(weight + columns, is_column)
            g -= unit * (load(plane(sums, 1, rows, shape), is_row) * scale)
            if means is not None:
                g -= load(sums + rows, is_row) * scale
            store(grad_x + at(rows, columns, shape, strides[2], TILE), g * rstd, mask)
    # Each program stores its own partial sums. Atomics would make their order vary.
    places = part * count(shape[1], TILE.column_vector) + columns
    if weight_parts is not None:
        tl.store(weight_parts + places, tl.sum(for_weight, 0, keep_dims=True), is_column)
    if bias_parts is not None:
        tl.store(bias_parts + places, tl.sum(for_bias, 0, keep_dims=True), is_column)
