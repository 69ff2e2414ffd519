# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernel behind move.Copy and move.Reduce. move._table describes its table of boxes."""

import triton
import triton.language as tl

from tshard.kernels.triton_common import booleans, kernel, load, loop, program, reveal, store


@triton.jit
def _sign(x):
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))


@triton.jit
def _part(source, parts, i, mask, VECTOR: tl.constexpr):
    return load(source + tl.load(parts + i) // VECTOR * VECTOR, mask)


@triton.jit
def _combine(source, parts, mask, p, KIND: tl.constexpr, PARTS: tl.constexpr, VECTOR: tl.constexpr):
    """Reduce the ranks' parts of these elements, in the ranks' order."""
    total = _part(source, parts, 0, mask, VECTOR)
    if KIND == "norm":
        total = tl.abs(total)
    for i in range(1, PARTS):
        x = _part(source, parts, i, mask, VECTOR)
        if KIND == "max":
            total = tl.maximum(total, x, propagate_nan=tl.PropagateNan.ALL)
        elif KIND == "min":
            total = tl.minimum(total, x, propagate_nan=tl.PropagateNan.ALL)
        elif KIND == "norm":
            total = tl.maximum(total, tl.abs(x), propagate_nan=tl.PropagateNan.ALL)
        elif KIND == "product":
            total *= x
        else:
            total += x
    if KIND == "avg":
        total = tl.div_rn(total, tl.full(total.shape, PARTS, tl.float32))
    if KIND == "norm":
        # `total` is now the largest part. Powers of ratios to it cannot overflow.
        powers = tl.zeros_like(total)
        for i in range(PARTS):
            x = _part(source, parts, i, mask, VECTOR)
            ratio = tl.where(tl.abs(x) == total, 1.0, tl.div_rn(tl.abs(x), total))
            powers += _sign(x) * tl.exp2(p * tl.log2(ratio))
        total *= _sign(powers) * tl.exp2(tl.log2(tl.abs(powers)) / p)
    return total


@triton.jit
def _tile(
    source,
    target,
    box,
    start,
    scale,
    p,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
    DIMS: tl.constexpr,
    HUGE: tl.constexpr,
    SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Move SIZE elements of a box, VECTOR neighbours at a time."""
    first = start + tl.arange(0, SIZE // VECTOR) * VECTOR
    mask = (first < tl.load(box + 1))[:, None]
    rest = first if HUGE else first.to(tl.int32)  # 64-bit division is several times slower.
    source_at = tl.zeros_like(first)
    target_at = tl.zeros_like(first)
    # Split the flat index into one for each dim, innermost first, and apply both sets of strides.
    for d in tl.static_range(DIMS):
        dim = box + 7 + 3 * d
        index = rest
        if d < DIMS - 1:
            size = tl.load(dim).to(rest.dtype)
            rest = index // size
            index -= rest * size
        source_at += index * tl.load(dim + 1)
        target_at += index * tl.load(dim + 2)
    lanes = tl.arange(0, VECTOR)[None, :]
    sources = source + ((source_at // VECTOR * VECTOR)[:, None] + lanes)
    targets = target + ((target_at // VECTOR * VECTOR)[:, None] + lanes)
    has_source = tl.load(box + 3) >= 0
    parts = box + 7 + 3 * DIMS
    if KIND == "bits":
        BITS: tl.constexpr = (
            tl.int16 if source.dtype.element_ty.primitive_bitwidth == 16 else tl.int32
        )
        part = sources + tl.load(parts) // VECTOR * VECTOR
        bits = tl.load(part, booleans(mask & has_source)).to(BITS, bitcast=True)
        bits = tl.where(has_source, bits, 0).to(BITS)
        tl.store(targets, bits.to(target.dtype.element_ty, bitcast=True), booleans(mask))
    else:
        total = _combine(sources, parts, mask & has_source, p, KIND, PARTS, VECTOR)
        store(targets, tl.where(has_source, total * scale, 0.0), mask)


@triton.jit
def _pick(addresses, index):
    """`addresses[index]`, for an index that is known only at run time."""
    code = index * 0
    for i in tl.static_range(len(addresses)):
        code = tl.where(index == i, addresses[i], code)
    return reveal(code)


@kernel
def move(
    source,
    target,
    table,
    addresses,
    address_table,
    boxes: tl.int64,
    sources: tl.int64,
    scale,
    p,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
    DIMS: tl.constexpr,
    HUGE: tl.constexpr,
    TILE: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Copy or reduce one tile of one box. A single launch serves all of a transfer's boxes."""
    # A row of the table has 7 numbers, then 3 for each dim, then the parts. The first number is the
    # box's first tile, so a binary search finds the box that this program serves.
    WIDTH: tl.constexpr = 7 + 3 * DIMS + PARTS
    low = program() * 0
    high = low + boxes
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * WIDTH) <= program()
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    box = table + low * WIDTH
    start = (program() - tl.load(box)) * TILE

    # The buffers' addresses come as arguments or in a table, or there is just one pair.
    if addresses is not None:
        source_at = _pick(addresses, tl.maximum(tl.load(box + 3), 0))
        target_at = _pick(addresses, sources + tl.load(box + 4))
    elif address_table is not None:
        source_at = tl.load(address_table + tl.maximum(tl.load(box + 3), 0))
        target_at = tl.load(address_table + sources + tl.load(box + 4))
    else:
        source_at = source.to(tl.int64)
        target_at = target.to(tl.int64)
    source_at += tl.load(box + 5) * (source.dtype.element_ty.primitive_bitwidth // 8)
    target_at += tl.load(box + 6) * (target.dtype.element_ty.primitive_bitwidth // 8)

    # Decided per box at run time: one odd tensor in a bucket slows only itself, and a new
    # size or alignment needs no new binary.
    if (tl.load(box + 2) != 0) & ((source_at | target_at) % 16 == 0):
        read = tl.multiple_of(source_at.to(source.dtype), 16)
        write = tl.multiple_of(target_at.to(target.dtype), 16)
        _tile(read, write, box, start, scale, p, KIND, PARTS, DIMS, HUGE, TILE, VECTOR)
    else:
        for at in loop(start, tl.minimum(start + TILE, tl.load(box + 1)), TILE // 8):
            read, write = source_at.to(source.dtype), target_at.to(target.dtype)
            _tile(read, write, box, at, scale, p, KIND, PARTS, DIMS, HUGE, TILE // 8, 1)


@kernel
def write_table(table, numbers):
    """Fill a table from the launch's own arguments, which needs no copy from the host."""
    for i in tl.static_range(len(numbers)):
        tl.store(table + i, reveal(numbers[i]))
