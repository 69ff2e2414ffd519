# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernel behind attention.py."""

import triton.language as tl

from tshard.kernels.triton_common import INF, kernel, load, loop, multiple, offset, program, store


@kernel
def merge(
    total, total_lse, part, part_lse, out, lse, sizes, total_strides, part_strides,
    count: tl.int64, width: tl.int64, total_across: tl.int64, part_across: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Join attention over two sets of keys. Each output is weighted by its share of the softmax."""
    rows = (program() * ROWS + tl.arange(0, ROWS))[:, None]
    is_row = rows < count
    one, other = load(total_lse + rows, is_row), load(part_lse + rows, is_row)
    # The shares come from the log-sum-exps, relative to the larger, so that nothing overflows.
    top = tl.maximum(one, other)
    top = tl.where(top == -INF, 0.0, top)
    first, second = tl.exp(one - top), tl.exp(other - top)
    store(lse + rows, top + tl.log(first + second), is_row)
    first, second = first / (first + second), second / (first + second)
    total += multiple(offset(rows, sizes, total_strides), VECTOR)
    part += multiple(offset(rows, sizes, part_strides), VECTOR)
    for start in loop(0, width, COLUMNS):
        columns = (multiple(start, VECTOR) + tl.arange(0, COLUMNS))[None, :]
        exists = is_row & (columns < multiple(width, VECTOR))
        kept = load(total + (columns if VECTOR > 0 else columns * total_across), exists)
        added = load(part + (columns if VECTOR > 0 else columns * part_across), exists)
        # A row that saw no key may hold NaN, which a weight of 0 would not clear.
        merged = tl.where(one == -INF, 0.0, kept * first)
        merged += tl.where(other == -INF, 0.0, added * second)
        store(out + (rows * multiple(width, VECTOR) + columns), merged, exists)
