# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Pieces that all Triton kernels share. Only triton_*.py import Triton at the top."""

import inspect

import triton
import triton.language as tl

from tshard.kernels.backend import interpreting

# The interpreter's own bf16 conversions are wrong, so there they are done on the bits.
INTERPRETED = tl.constexpr(interpreting())
INF = tl.constexpr(float("inf"))


def _interpreted_range(*bounds):
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))


# For loops with run-time bounds: Triton 3.6 cannot interpret those of `range` on NumPy 2.4.
loop = _interpreted_range if interpreting() else tl.range


def kernel(function):
    """Like triton.jit, but the values of `tl.int64` arguments never cause a recompile."""
    parameters = inspect.signature(function).parameters.values()
    sizes = [p.name for p in parameters if p.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


@triton.jit
def program():
    return tl.program_id(0).to(tl.int64)


@triton.jit
def multiple(x, VECTOR: tl.constexpr):
    """`x`, which the host found to be a multiple of VECTOR, in a form the compiler sees that in."""
    if VECTOR > 1:
        x = x // VECTOR * VECTOR
    return x


@triton.jit
def widen(x):
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Round fp32 to `dtype`, to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True).to(tl.int64)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def booleans(mask):
    """The interpreter makes integers of a broadcast scalar comparison, and 3.9 rejects them."""
    if INTERPRETED:
        mask = mask != 0
    return mask


@triton.jit
def load(pointers, mask, other=0.0):
    return tl.where(mask, widen(tl.load(pointers, booleans(mask))), other)


@triton.jit
def store(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), booleans(mask))


@triton.jit
def reveal(code):
    """One of the numbers that backend.opaque was given."""
    return (code >> 1) - (1 << 61)


@triton.jit
def count(sizes, VECTOR: tl.constexpr):
    total = reveal(sizes[0])
    for d in tl.static_range(1, len(sizes)):
        total *= reveal(sizes[d])
    return multiple(total, VECTOR)


@triton.jit
def offset(index, sizes, strides):
    """Where the element of a flat, row-major index lies. Dims are listed innermost first."""
    total = tl.zeros_like(index)
    for d in tl.static_range(len(sizes) - 1):
        rest = index // reveal(sizes[d])
        total += (index - rest * reveal(sizes[d])) * reveal(strides[d])
        index = rest
    return total + index * reveal(strides[len(sizes) - 1])


@triton.jit
def to_local(index, spans):
    """As boxes.to_local, for spans as boxes.flat_spans lists them. Also: is it in the dim?"""
    rest = index
    local = tl.zeros_like(index)
    stride = local + 1
    held = index >= 0
    for d in tl.static_range(0, len(spans), 3):
        digit = rest % reveal(spans[d]) - reveal(spans[d + 1])
        held &= (digit >= 0) & (digit < reveal(spans[d + 2]))
        local += digit * stride
        stride *= reveal(spans[d + 2])
        rest //= reveal(spans[d])
    valid = (index >= 0) & (rest == 0)
    return local, held & valid, valid
