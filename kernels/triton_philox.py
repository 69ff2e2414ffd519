# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels behind philox.py. A tile is [n, VECTOR]: n runs of neighbours in the shard."""

import triton
import triton.language as tl

from tshard.kernels.triton_common import (
    count,
    kernel,
    load,
    multiple,
    narrow,
    offset,
    program,
    reveal,
    store,
    widen,
)


@triton.jit
def _tile(sizes, strides, SIZE: tl.constexpr, VECTOR: tl.constexpr):
    """The flat index of each run's first element, the lanes, their offsets, and which exist."""
    first = (program() * SIZE + tl.arange(0, SIZE // VECTOR) * VECTOR)[:, None]
    lanes = tl.arange(0, VECTOR)[None, :]
    places = multiple(offset(first, sizes, strides), VECTOR) + lanes
    return first, lanes, places, first < count(sizes, 1)


@triton.jit
def _uniform(word):
    return word.to(tl.float32) * 2.0**-32 + 2.0**-33


@triton.jit
def _words(seed, counter, thread):
    counter, thread = tl.broadcast(counter, thread)
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    return tl.philox(seed.to(tl.int64), low, high, thread.to(tl.uint32), tl.zeros_like(low))


@triton.jit
def _pair(index, seed, counter, threads, RUN: tl.constexpr):
    """The two uniforms that each index's value lies among, and whether it is the second."""
    turn = index // RUN // threads
    word = turn * RUN + index % RUN
    a, b, c, d = _words(seed, counter + (word >> 2), index // RUN - turn * threads)
    upper = (word & 2) != 0
    return _uniform(tl.where(upper, c, a)), _uniform(tl.where(upper, d, b)), (word & 1) != 0


@triton.jit
def _runs(run, seed, counter, threads, RUN: tl.constexpr):
    """[n, RUN]: the uniforms of whole runs, four from each call of Philox."""
    turn = run // threads
    counter += turn * (RUN // 4) + tl.arange(0, RUN // 4)[None, :]
    a, b, c, d = _words(seed, counter, run - turn * threads)
    return _uniform(tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (run.shape[0], RUN)))


@triton.jit
def _sine(turns):
    """sin(2 pi turns). tl.sin keeps a table on the stack, for angles that never occur here."""
    turns -= tl.floor(turns + 0.25)
    x = tl.where(turns > 0.25, 0.5 - turns, turns) * 6.283185307179586
    series = tl.full(x.shape, 1.0, tl.float32)
    for n in tl.static_range(12, 0, -2):
        series = 1 - series * (x * x) * (1 / (n * (n + 1)))
    return x * series


@kernel
def fill(
    out, sizes, strides, whole_strides, base: tl.int64,
    seed: tl.int64, counter: tl.int64, threads: tl.int64, a, b, span,
    KIND: tl.constexpr, SIZE: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    first, lanes, places, mask = _tile(sizes, strides, SIZE, VECTOR)
    index = base + offset(first, sizes, whole_strides) + lanes * reveal(whole_strides[0])
    u, v, second = _pair(index, seed, counter, threads, 1)
    if KIND == "normal":
        values = tl.sqrt_rn(-2 * tl.log(u)) * _sine(tl.where(second, v + 0.25, v)) * span + a
    elif KIND == "uniform":
        values = tl.where(second, v, u) * span + a
        values = tl.where(widen(narrow(values, out.dtype.element_ty)) == b, a, values)
    else:
        values = tl.where(tl.where(second, v, u) < a, 1.0, 0.0)
    store(out + places, values, mask)


@kernel
def dropout(
    x, sizes, strides, whole_strides, base: tl.int64,
    seed: tl.int64, counter: tl.int64, threads: tl.int64, out, kept, keep, scale,
    RUN: tl.constexpr, WHOLE_RUNS: tl.constexpr, SIZE: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    first, lanes, places, mask = _tile(sizes, strides, SIZE, VECTOR)
    values = load(x + places, mask)
    index = base + offset(first, sizes, whole_strides)
    if WHOLE_RUNS:
        stays = _runs(index // RUN, seed, counter, threads, RUN) < keep
    else:
        u, v, second = _pair(index + lanes * reveal(whole_strides[0]), seed, counter, threads, RUN)
        stays = tl.where(second, v, u) < keep
    store(out + (first + lanes), values * stays.to(tl.float32) * scale, mask)
    tl.store(kept + (first + lanes), stays.to(tl.uint8), mask)
