# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernel behind philox.py. A tile is [n, VECTOR]: n runs of neighbours in the shard."""

import triton
import triton.language as tl

from tshard.kernels.triton_common import (
    booleans,
    count,
    kernel,
    load,
    multiple,
    narrow,
    reveal,
    store,
    widen,
)


@triton.jit
def _uniform(word):
    """32 random bits as a float in (0, 1], as cuRAND makes it."""
    return word.to(tl.float32) * 2.0**-32 + 2.0**-33


@triton.jit
def _words(seed, counter, thread):
    """The four words that one of torch's CUDA threads gets from one call of Philox."""
    counter, thread = tl.broadcast(counter, thread)
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    return tl.philox(seed, low, high, thread.to(tl.uint32), tl.zeros_like(low))


@triton.jit
def _places(first, sizes, strides, whole_strides):
    """Where flat indices lie in the shard's memory and in the whole. Divides in their dtype."""
    own, whole = tl.zeros(first.shape, tl.int64), tl.zeros_like(first)
    for d in tl.static_range(len(sizes)):
        digit = first
        if d < len(sizes) - 1:
            size = reveal(sizes[d]).to(first.dtype)
            first = digit // size
            digit -= first * size
        own += digit.to(tl.int64) * reveal(strides[d])
        whole += digit * reveal(whole_strides[d]).to(digit.dtype)
    return own, whole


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


@triton.jit
def _radius(u):
    """Box-Muller's radius. Times the sine of a uniform angle, it is standard normal."""
    return tl.sqrt_rn(-2 * tl.log(u))


@triton.jit
def _write(tensor, places, flat, mask, drawn, a, b, span, out, kept, KIND: tl.constexpr):
    """`drawn` is uniform or standard normal. Dropout keeps with chance `a` and scales by `b`."""
    if KIND == "dropout":
        stays = drawn < a
        store(out + flat, load(tensor + places, mask) * stays.to(tl.float32) * b, mask)
        tl.store(kept + flat, stays.to(tl.uint8), booleans(mask))
    elif KIND == "bernoulli":
        store(tensor + places, tl.where(drawn < a, 1.0, 0.0), mask)
    else:
        values = drawn * span + a
        # Rounding can reach the upper bound, which the range excludes. Torch wraps it too.
        if KIND == "uniform":
            values = tl.where(widen(narrow(values, tensor.dtype.element_ty)) == b, a, values)
        store(tensor + places, values, mask)


@kernel
def draw(
    tensor, sizes, strides, whole_strides, bands, base: tl.int64,
    seed: tl.int64, counter: tl.int64, threads: tl.int64, seed_at, offset_at,
    a, b, span, out, kept,
    KIND: tl.constexpr, RUN: tl.constexpr, WAY: tl.constexpr, HUGE: tl.constexpr,
    SIZE: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """philox._Shard.way explains the three ways, and philox._Bands the tuple `bands`."""
    INDEX: tl.constexpr = tl.int64 if HUGE else tl.int32  # 64-bit division is several times slower.
    seed, counter = seed.to(tl.int64), counter.to(tl.int64)
    if seed_at is not None:  # In a CUDA graph, the generator's state lies on the device.
        seed = tl.load(seed_at)
        counter += tl.load(offset_at) >> 2
    starts = (tl.arange(0, SIZE // VECTOR) * VECTOR)[:, None]
    lanes = tl.arange(0, VECTOR)[None, :]
    steps, total = lanes * reveal(whole_strides[0]).to(INDEX), count(sizes, VECTOR)
    if WAY == "fours":
        rows, row_size, tiles = reveal(bands[0]), reveal(bands[1]), reveal(bands[2]).to(tl.int32)
        turn = reveal(bands[3]) + tl.program_id(0) // tiles
        first = tl.program_id(0) % tiles * SIZE + starts
        places, thread = _places(first, sizes, strides, whole_strides)
        words = _words(seed, counter + turn, thread + reveal(bands[5]).to(tl.int32) + steps)
        for k in tl.static_range(4):
            if KIND == "normal":
                angle = _uniform(words[k // 2 * 2 + 1]) + 0.25 * (k % 2)
                drawn = _radius(_uniform(words[k // 2 * 2])) * _sine(angle)
            else:
                drawn = _uniform(words[k])
            shift = (4 * turn + k) * rows - reveal(bands[4])
            flat = multiple(first + shift * row_size, VECTOR)
            at = multiple(places + shift * reveal(strides[len(sizes) - 1]), VECTOR) + lanes
            held = (first < rows * row_size) & (flat >= 0) & (flat < total)
            _write(tensor, at, flat + lanes, held, drawn, a, b, span, out, kept, KIND)
    else:
        first = tl.program_id(0).to(INDEX) * SIZE + starts
        places, index = _places(first, sizes, strides, whole_strides)
        index += base.to(INDEX)
        if WAY == "runs":
            drawn = _runs(index // RUN, seed, counter, threads.to(INDEX), RUN)
        else:
            u, v, second = _pair(index + steps, seed, counter, threads.to(INDEX), RUN)
            if KIND == "normal":
                drawn = _radius(u) * _sine(tl.where(second, v + 0.25, v))
            else:
                drawn = tl.where(second, v, u)
        at = multiple(places, VECTOR) + lanes
        _write(tensor, at, first + lanes, first < total, drawn, a, b, span, out, kept, KIND)
