# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels behind embedding.py."""

import triton
import triton.language as tl

from tshard.kernels.triton_common import (
    kernel,
    load,
    loop,
    multiple,
    offset,
    program,
    store,
    to_local,
)


@triton.jit
def _columns(width, COLUMNS: tl.constexpr, VECTOR: tl.constexpr):
    """This program's block of rows, its columns, and which of those exist."""
    tiles = tl.cdiv(width, COLUMNS)
    columns = (program() % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return program() // tiles, columns, columns < multiple(width, VECTOR)


@kernel
def lookup(
    table, indices, out, spans, tokens: tl.int64, width: tl.int64,
    row_stride: tl.int64, column_stride: tl.int64,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Copy each token's row if this rank holds it, and else zeros. The ranks' results add up."""
    block, columns, is_column = _columns(width, COLUMNS, VECTOR)
    token = (block * TOKENS + tl.arange(0, TOKENS))[:, None]
    row, held, valid = to_local(tl.load(indices + token, token < tokens, 0).to(tl.int64), spans)
    tl.device_assert(valid, "index out of range in a sharded embedding table")
    across = columns if VECTOR > 0 else columns * column_stride
    values = load(table + (row * multiple(row_stride, VECTOR) + across), held & is_column)
    store(out + (token * multiple(width, VECTOR) + columns), values, (token < tokens) & is_column)


@kernel
def lookup_backward(
    grad, order, bounds, out, sizes, strides, width: tl.int64, column_stride: tl.int64,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Row r of the table's gradient sums those of the tokens order[bounds[r]:bounds[r + 1]]."""
    row, columns, is_column = _columns(width, COLUMNS, VECTOR)
    across = columns if VECTOR > 0 else columns * column_stride
    total = tl.zeros((1, COLUMNS), tl.float32)
    end = tl.load(bounds + row + 1)
    for start in loop(tl.load(bounds + row), end, TOKENS):
        places = (start + tl.arange(0, TOKENS))[:, None]
        token = tl.load(order + places, places < end, 0)
        down = multiple(offset(token, sizes, strides), VECTOR)
        total += tl.sum(load(grad + (down + across), (places < end) & is_column), 0, keep_dims=True)
    store(out + (row * multiple(width, VECTOR) + columns), total, is_column)
