# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernel behind matmul.scattered_matmul."""

import triton
import triton.language as tl

from tshard.kernels.triton_common import (
    INTERPRETED,
    kernel,
    load,
    loop,
    multiple,
    offset,
    program,
    store,
    widen,
)

BAND = tl.constexpr(8)  # Programs go down this many blocks of rows first, to reuse b from cache.


@triton.jit
def _piece(index, size, block):
    """The start and length of the chunk that holds each index."""
    start = index // block * block
    return start, tl.minimum(block, size - start)


@kernel
def scattered_matmul(
    a, b, bias, out, a_sizes, a_strides, a_k: tl.int64, b_k: tl.int64, b_n: tl.int64,
    m: tl.int64, n: tl.int64, k: tl.int64, size: tl.int64, block: tl.int64,
    CUTS_COLUMNS: tl.constexpr, A_VECTOR: tl.constexpr, B_K_VECTOR: tl.constexpr,
    B_N_VECTOR: tl.constexpr, OUT_VECTOR: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """a @ b + bias, written straight into the send buffer of a reduce-scatter."""
    per_band = BAND * tl.cdiv(n, COLUMNS)
    top = program() // per_band * BAND
    height = tl.minimum(tl.cdiv(m, ROWS) - top, BAND)
    rows = ((top + program() % per_band % height) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (program() % per_band // height * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    depth = tl.arange(0, DEPTH)

    # The interpreter ignores annotations, so there these two would wrap at 32 bits.
    a_k = 1 if A_VECTOR > 0 else a_k.to(tl.int64)
    b_k = 1 if B_K_VECTOR > 0 else multiple(b_k.to(tl.int64), B_N_VECTOR)
    b_n = 1 if B_N_VECTOR > 0 else multiple(b_n, B_K_VECTOR)
    # Rows and columns past the end read the first ones again, so that only the depth needs a mask.
    is_column = columns < multiple(n, B_N_VECTOR)
    left = a + multiple(offset(tl.where(rows < m, rows, 0), a_sizes, a_strides), A_VECTOR)
    right = b + (columns % multiple(n, B_N_VECTOR)) * b_n
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    left += depth[None, :] * a_k
    right += depth[:, None] * b_k
    for start in loop(0, k, DEPTH):
        rest = tl.minimum(k - start, DEPTH).to(tl.int32)
        x = tl.load(left + start * a_k, depth[None, :] < multiple(rest, A_VECTOR), 0.0)
        y = tl.load(right + start * b_k, depth[:, None] < multiple(rest, B_K_VECTOR), 0.0)
        if INTERPRETED:
            x, y = widen(x), widen(y)
        total = tl.dot(x, y, total, input_precision=PRECISION)
    if bias is not None:
        total += load(bias + columns, is_column)

    # Store each element in its chunk of the send buffer. The dim of `size` is cut every `block`.
    if CUTS_COLUMNS:
        first = multiple(columns, OUT_VECTOR)
        start, length = _piece(first, size, block)
        places = multiple(start * (m - 1) + first, OUT_VECTOR) + columns % OUT_VECTOR
        places += rows * multiple(length, OUT_VECTOR)
    else:
        start, length = _piece(rows % size, size, block)
        row = start * (m // size) + rows // size * length + rows % size - start
        places = row * multiple(n, OUT_VECTOR) + columns
    store(out + places, total, (rows < m) & (columns < multiple(n, OUT_VECTOR)))
