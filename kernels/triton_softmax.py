# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels behind softmax.py. rows.py describes their first arguments."""

import triton
import triton.language as tl

from tshard.kernels.triton_common import INF, kernel, load, loop, program, store, to_local
from tshard.kernels.triton_rows import RANKS, at, columns_of, plane, row_sum, rows_of, tiles_of


@triton.jit
def absorb(largest, total, values, weights):
    """Add weights * exp(values) to sums that are kept relative to their running maximum."""
    after = tl.maximum(largest, tl.max(values, 1, keep_dims=True))
    shift = tl.where(tl.abs(after) < INF, after, 0.0)
    return after, total * tl.exp(largest - shift) + row_sum(weights * tl.exp(values - shift))


@kernel
def row_stats(x, shape, strides, groups: tl.int64, step: tl.int64, stats, TILE: tl.constexpr):
    """Before the exchange: each row's maximum and sum of exponentials, by group of tiles."""
    rows, is_row = rows_of(program() // groups, shape, TILE)
    group = program() % groups
    largest = tl.full((TILE.rows, 1), -INF, tl.float32)
    total = tl.zeros_like(largest)
    first, end = tiles_of(group, step, shape, TILE)
    for tile in loop(first, end):
        columns, is_column = columns_of(tile, shape, TILE)
        values = load(x + at(rows, columns, shape, strides[0], TILE), is_row & is_column, -INF)
        largest, total = absorb(largest, total, values, 1.0)
    # A maximum may skip NaN; the sum never does.
    tl.store(plane(stats, 2 * group, rows, shape), tl.where(total != total, total, largest), is_row)
    tl.store(plane(stats, 2 * group + 1, rows, shape), total, is_row)


@kernel
def finish(
    x, out, shape, strides, groups: tl.int64, step: tl.int64, gathered, ranks: tl.int64,
    LOG: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """After the exchange: merge the ranks' statistics, and normalise one tile."""
    rows, is_row = rows_of(program() // groups, shape, TILE)
    columns, is_column = columns_of(program() % groups, shape, TILE)
    values = load(x + at(rows, columns, shape, strides[0], TILE), is_row & is_column)
    largest = tl.full((TILE.rows, 1), -INF, tl.float32)
    total = tl.zeros_like(largest)
    for start in loop(0, ranks, RANKS):
        rank = (start + tl.arange(0, RANKS))[None, :]
        maxima = load(plane(gathered, 2 * rank, rows, shape), is_row & (rank < ranks), -INF)
        sums = load(plane(gathered, 2 * rank + 1, rows, shape), is_row & (rank < ranks))
        largest, total = absorb(largest, total, maxima, sums)
    # A row with an infinite maximum is NaN, as in torch.
    values -= tl.where(tl.abs(largest) < INF, largest, float("nan"))
    values = values - tl.log(total) if LOG else tl.exp(values) * (1 / total)
    store(out + at(rows, columns, shape, strides[1], TILE), values, is_row & is_column)


@kernel
def backward_stats(
    grad, output, shape, strides, groups: tl.int64, step: tl.int64, sums,
    LOG: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Before the exchange: each row's sum of grad * output, or of grad for log-softmax."""
    rows, is_row = rows_of(program() // groups, shape, TILE)
    total = tl.full((TILE.rows, 1), 0.0, tl.float32)
    first, end = tiles_of(program() % groups, step, shape, TILE)
    for tile in loop(first, end):
        columns, is_column = columns_of(tile, shape, TILE)
        terms = load(grad + at(rows, columns, shape, strides[0], TILE), is_row & is_column)
        if not LOG:
            terms *= load(output + at(rows, columns, shape, strides[1], TILE), is_row & is_column)
        total += row_sum(terms)
    tl.store(plane(sums, program() % groups, rows, shape), total, is_row)


@kernel
def backward(
    grad, output, out, shape, strides, groups: tl.int64, step: tl.int64, sums,
    LOG: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """After the exchange: the input's gradient, from the sums over whole rows."""
    rows, is_row = rows_of(program() // groups, shape, TILE)
    columns, is_column = columns_of(program() % groups, shape, TILE)
    mask = is_row & is_column
    g = load(grad + at(rows, columns, shape, strides[0], TILE), mask)
    y = load(output + at(rows, columns, shape, strides[1], TILE), mask)
    total = load(sums + rows, is_row)
    values = g - tl.exp(y) * total if LOG else y * (g - total)
    store(out + at(rows, columns, shape, strides[2], TILE), values, mask)


@kernel
def cross_entropy_backward(
    log_probs, out, shape, strides, groups: tl.int64, step: tl.int64,
    target, picked_grad, uniform_grad, spans, classes: tl.int64, TILE: tl.constexpr,
):  # fmt: skip
    """The logits' gradient from that of each row's loss, with no one-hot tensor and no exchange."""
    rows, is_row = rows_of(program() // groups, shape, TILE)
    columns, is_column = columns_of(program() % groups, shape, TILE)
    mask = is_row & is_column
    probs = tl.exp(load(log_probs + at(rows, columns, shape, strides[0], TILE), mask))
    column, held, valid = to_local(tl.load(target + rows, is_row, 0), spans)
    total = tl.where(valid, load(picked_grad + rows, is_row), 0.0)
    grad = tl.where(held & (columns == column), total, 0.0)
    if uniform_grad is not None:  # Label smoothing gives every class a share.
        uniform = load(uniform_grad + rows, is_row)
        total += uniform * classes
        grad += uniform
    store(out + at(rows, columns, shape, strides[1], TILE), grad - probs * total, mask)
