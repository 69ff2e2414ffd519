# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernel behind loss.py. rows.py describes its first arguments."""

import triton
import triton.language as tl

from tshard.kernels.triton_common import INF, kernel, load, loop, program, store
from tshard.kernels.triton_rows import at, columns_of, plane, row_sum, rows_of, tiles_of
from tshard.kernels.triton_softmax import absorb


@triton.jit
def _scores(logits, scale, cap, CAPPED: tl.constexpr):
    """The scores that the softmax sees, and their derivative by the logits."""
    if CAPPED:
        tanh = 2 / (1 + tl.exp(-2 * scale * logits)) - 1
        return cap * tanh, cap * scale * (1 - tanh * tanh)
    else:
        return scale * logits, scale


@kernel
def cross_entropy(
    x, shape, strides, groups: tl.int64, step: tl.int64, targets, weights, known, stats,
    scale, cap, on_target, on_each, CAPPED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program has whole rows. It goes over them twice, the second time from the cache."""
    rows, is_row = rows_of(program(), shape, TILE)
    first, end = tiles_of(0, step, shape, TILE)
    target = tl.load(targets + rows, is_row, -1)
    if known is None:
        # Online softmax: the sum of exponentials is kept relative to the running maximum.
        largest = tl.full((TILE.rows, 1), -INF, tl.float32)
        total, picked, summed = (
            tl.zeros_like(largest),
            tl.zeros_like(largest),
            tl.zeros_like(largest),
        )
        for tile in loop(first, end):
            columns, is_column = columns_of(tile, shape, TILE)
            mask = is_row & is_column
            logits = load(x + at(rows, columns, shape, strides[0], TILE), mask)
            scores, _ = _scores(logits, scale, cap, CAPPED)
            largest, total = absorb(largest, total, tl.where(mask, scores, -INF), 1.0)
            picked += row_sum(tl.where(mask & (columns == target), scores, 0.0))
            summed += row_sum(tl.where(mask, scores, 0.0))
        log_total = tl.log(total) + tl.where(tl.abs(largest) < INF, largest, 0.0)
        tl.store(plane(stats, 0, rows, shape), log_total, is_row)
        tl.store(plane(stats, 1, rows, shape), picked, is_row)
        tl.store(plane(stats, 2, rows, shape), summed, is_row)
    else:
        log_total = load(known + rows, is_row)
    if weights is not None:
        weight = load(weights + rows, is_row)
        for tile in loop(first, end):
            columns, is_column = columns_of(tile, shape, TILE)
            place = x + at(rows, columns, shape, strides[0], TILE)
            scores, slope = _scores(load(place, is_row & is_column), scale, cap, CAPPED)
            wanted = tl.where(columns == target, on_target, 0.0) + on_each
            gradient = (tl.exp(scores - log_total) - wanted) * slope * weight
            store(place, gradient, is_row & is_column)
