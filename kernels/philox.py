"""Random values that depend on an element's place in the whole tensor, not on who holds it.

The mapping is that of torch's CUDA kernels. Each of `threads` threads owns a Philox subsequence,
and the threads take turns at runs of `vector` elements: 1 for a fill, up to 8 for dropout.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tshard.kernels import backend
from tshard.kernels.boxes import (
    Span,
    extent,
    global_indices,
    global_size,
    local_size,
    merge_dims,
    vector_width,
)

KINDS = ("uniform", "normal", "bernoulli")
_BLOCK = 256  # Threads in a block of torch's kernels.
_BLOCKS_WITHOUT_A_GPU = 1024
_TWIN_BLOCK = 2**16  # Elements that the twin draws at a time on CPU, to stay in cache.
_TILE = 2048
_LOW = 2**32 - 1

SpansPerDim = Sequence[Sequence[Span]]


class Stream(NamedTuple):
    """The random numbers of one op. `offset` counts 32-bit words and is a multiple of 4.

    In a CUDA graph the seed and a further offset lie on the device, and each replay sets them.
    """

    seed: int
    offset: int
    threads: int
    on_device: tuple[Tensor, Tensor] | None = None


def reserve(
    generator: torch.Generator | None,
    device: torch.device | str,
    numel: int,
    dtype: torch.dtype = torch.float32,
    dropout: bool = False,
) -> Stream:
    """Take from a generator the stream for a fill, or a dropout, of `numel` elements in all.

    A CUDA generator advances as for torch's own kernel. Any other gives a fresh seed.
    """
    device = torch.device(device)
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(
            f"Expected a '{device.type}' device type for generator "
            f"but found '{generator.device.type}'"
        )
    if numel == 0:
        return Stream(0, 0, _BLOCK)
    if device.type != "cuda":
        seed = torch.randint(2**63 - 1, (), generator=generator, device="cpu")
        return Stream(int(seed), 0, launch_threads(numel, _BLOCKS_WITHOUT_A_GPU))
    gpu = torch.cuda.get_device_properties(device)
    if generator is None:
        index = torch.cuda.current_device() if device.index is None else device.index
        generator = torch.cuda.default_generators[index]
    blocks = gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // _BLOCK)
    threads = launch_threads(numel, blocks)
    words = words_used(numel, threads, dtype, dropout)
    if not backend.is_capturing(device):
        stream = Stream(generator.initial_seed(), generator.get_offset(), threads)
        generator.set_offset(stream.offset + words)
        return stream
    if hasattr(generator, "philox_state"):
        seed, offset, within_graph = generator.philox_state(words)
        return Stream(0, int(within_graph), threads, (seed, offset))
    # Before torch 2.14 Python cannot see the state that a replay sets, so draw a seed from it.
    seed, offset = torch.randint(2**62, (2,), generator=generator, device=device)
    return Stream(0, 0, threads, (seed, offset))


def launch_threads(numel: int, resident_blocks: int) -> int:
    return _BLOCK * min(backend.ceil_div(numel, _BLOCK), resident_blocks)


def words_used(numel: int, threads: int, dtype: torch.dtype, dropout: bool) -> int:
    """How far an op advances each thread's subsequence."""
    per_call = 2 if dtype == torch.float64 and not dropout else 4
    return backend.ceil_div(numel, threads * per_call) * 4


def _dropout_vector(numel: int, dtype: torch.dtype) -> int:
    return math.gcd(numel, 16 // max(dtype.itemsize, 2))


def fill(
    out: Tensor,
    spans_per_dim: SpansPerDim,
    whole_strides: Sequence[int],
    kind: str,
    a: float,
    b: float,
    stream: Stream,
) -> None:
    """Fill a shard: uniform in [a, b), normal with mean a and deviation b, or 1 with chance a.

    `whole_strides` are those of the whole tensor, which must be dense.
    """
    if kind not in KINDS:
        raise ValueError(f"cannot fill with {kind!r}: use one of {', '.join(KINDS)}")
    if out.is_complex() or not (kind == "bernoulli" or out.is_floating_point()):
        raise TypeError(f"cannot fill {out.dtype} with {kind} values: use a real floating dtype")
    _check(out, spans_per_dim, stream)
    if out.numel() == 0:
        return
    span = b
    if kind == "uniform":  # Torch rounds the bounds, and their difference, to the dtype.
        a, b = _rounded(a, out.dtype), _rounded(b, out.dtype)
        span = _rounded(b - a, out.dtype)
    if triton := backend.use_triton(out):
        shard = _Shard.of(out, spans_per_dim, whole_strides)
        shard.draw(stream, kind, 1, float(a), float(b), float(span), None, None)
    else:
        index = _whole_index(spans_per_dim, whole_strides, out.device)
        wide = torch.float64 if out.dtype == torch.float64 else torch.float32
        values = _draw(index, stream, 1, wide, kind == "normal")
        if kind == "bernoulli":
            out.copy_(values < a)
        else:  # In float64, to round once as the GPU's fused multiply-add does.
            values = values.double().mul_(_rounded(span, wide)).add_(_rounded(a, wide))
            out.copy_(values.to(wide))
        if kind == "uniform":
            out.masked_fill_(out == b, a)
    backend.note("philox.fill", triton, [], [out])


def _rounded(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(value, dtype=dtype, device="cpu").item()


def dropout(
    x: Tensor, spans_per_dim: SpansPerDim, whole_strides: Sequence[int], p: float, stream: Stream
) -> tuple[Tensor, Tensor]:
    """Zero each element with chance p and scale the rest. The mask is True where one is kept.

    Both results nest their dims as the whole does.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    _check(x, spans_per_dim, stream)
    if p == 1 or x.numel() == 0:
        return x.new_zeros(x.shape), x.new_zeros(x.shape, dtype=torch.bool)
    vector = _dropout_vector(math.prod(map(global_size, spans_per_dim)), x.dtype)
    wide = backend.compute_dtype(x.dtype)
    keep = 1 - p if wide.to_real() == torch.float64 else _rounded(1 - p, torch.float32)
    order = _outermost_first(whole_strides)
    shape, back = [x.shape[dim] for dim in order], [order.index(dim) for dim in range(x.ndim)]
    out, mask = (x.new_empty(shape, dtype=kind).permute(back) for kind in (x.dtype, torch.bool))
    if triton := backend.use_triton(x):
        shard = _Shard.of(x, spans_per_dim, whole_strides)
        shard.draw(stream, "dropout", vector, keep, 1 / keep, 0.0, out, mask.view(torch.uint8))
    else:
        index = _whole_index(spans_per_dim, whole_strides, x.device)
        mask.copy_(_draw(index, stream, vector, torch.float32, False).to(wide.to_real()) < keep)
        out.copy_(mask.to(wide).mul_(x).mul_(1 / keep))
    backend.note("philox.dropout", triton, [x], [out, mask])
    return out, mask


def _check(shard: Tensor, spans_per_dim: SpansPerDim, stream: Stream) -> None:
    if shard.shape != tuple(map(local_size, spans_per_dim)):
        raise ValueError(f"a shard of shape {tuple(shard.shape)} does not hold {spans_per_dim}")
    if stream.offset % 4 or stream.threads < 1:
        raise ValueError(f"{stream} needs an offset that 4 divides and at least one thread")


def _outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


class _Bands(NamedTuple):
    """A band is the rows of the outermost dim in which each thread has one element of the whole.

    Four bands in a row make a turn, and take the four words of the same calls.
    """

    rows: int
    row_size: int  # In the shard.
    tiles: int  # Programs for one turn.
    first_turn: int
    first_row: int  # Of the shard, in the whole.
    first_thread: int
    turns: int


class _Shard(NamedTuple):
    """A shard as a strided block, of its own memory and of the whole tensor at once."""

    tensor: Tensor
    dims: list[tuple[int, ...]]  # Size, stride and stride in the whole, innermost first.
    base: int  # The whole's index of the first element.
    vector: int

    @staticmethod
    def of(tensor: Tensor, spans_per_dim: SpansPerDim, whole_strides: Sequence[int]) -> "_Shard":
        factors, base = [], 0
        for dim in _outermost_first(whole_strides):
            spans, stride, whole = spans_per_dim[dim], tensor.stride(dim), whole_strides[dim]
            for i, span in enumerate(spans, 1):
                step = whole * global_size(spans[i:])
                factors.append((span.length, stride * local_size(spans[i:]), step))
                base += span.start * step
        dims = merge_dims(factors, 2)
        vector = vector_width([dim[:2] for dim in dims], [], tensor.itemsize)
        return _Shard(tensor, dims, base, max(vector, 1))

    def way(self, threads: int, run: int) -> tuple[str, int, _Bands | None]:
        """How the kernel draws, and its vector width.

        A call of Philox gives four words. In "runs" they go to four neighbours, and in "fours" to
        elements that lie `threads` apart in the whole. If the shard does not hold such groups,
        each element makes its own call and uses "one" word.
        """
        size, stride, whole_stride = self.dims[0]
        steps = math.gcd(self.base, size, *(step for dim in self.dims[1:] for step in dim[1:]))
        if run >= 4 and stride == whole_stride == 1 and steps % run == 0:
            return "runs", run, None
        bands = self._bands(threads) if run == 1 else None
        if bands is None or bands.turns * bands.rows * bands.row_size >= self.tensor.numel():
            return "one", self.vector, None
        is_aligned = math.gcd(bands.rows, bands.first_row) * bands.row_size % self.vector == 0
        return "fours", self.vector if is_aligned else 1, bands

    def _bands(self, threads: int) -> _Bands | None:
        held, _, pitch = self.dims[-1]
        if not pitch or threads % pitch:
            return None
        rows, row_size = threads // pitch, self.tensor.numel() // held
        first_row, first_thread = divmod(self.base, pitch)
        first_turn, last_turn = (row // (4 * rows) for row in (first_row, first_row + held - 1))
        tiles, turns = backend.ceil_div(rows * row_size, _TILE), last_turn - first_turn + 1
        return _Bands(rows, row_size, tiles, first_turn, first_row, first_thread, turns)

    def draw(self, stream: Stream, kind: str, run: int, *args: object) -> None:
        seed = (stream.seed + 2**63) % 2**64 - 2**63  # The same bits, as an int64.
        way, vector, bands = self.way(stream.threads, run)
        tiles = backend.ceil_div(self.tensor.numel(), _TILE)
        sizes, strides, whole_strides = zip(*self.dims, strict=True)
        backend.launch(
            "philox.draw", bands.turns * bands.tiles if bands else tiles, self.tensor,
            *map(backend.opaque, (sizes, strides, whole_strides, bands or (0,))), self.base,
            seed, stream.offset // 4, stream.threads, *(stream.on_device or (None, None)), *args,
            KIND=kind, RUN=run, WAY=way, SIZE=_TILE, VECTOR=vector, num_warps=8,
            HUGE=self.base + extent(sizes, whole_strides) + _TILE >= 2**31,
        )  # fmt: skip


def _whole_index(
    spans_per_dim: SpansPerDim, strides: Sequence[int], device: torch.device
) -> Tensor:
    """For each element of the shard, its place in the memory of the whole tensor."""
    index = torch.zeros((), dtype=torch.int64, device=device)
    for spans, stride in zip(spans_per_dim, strides, strict=True):
        index = index.unsqueeze(-1) + global_indices(spans, device) * stride
    return index


def _draw(index: Tensor, stream: Stream, vector: int, dtype: torch.dtype, normal: bool) -> Tensor:
    """cuRAND's value for each index: uniform in (0, 1], or standard normal."""
    if index.is_cpu and index.numel() > _TWIN_BLOCK:
        blocks = index.view(-1).split(_TWIN_BLOCK)
        return torch.cat([_draw(i, stream, vector, dtype, normal) for i in blocks]).view_as(index)
    # One call of Philox gives four 32-bit words: four floats, or two doubles.
    lanes = 2 if dtype == torch.float64 else 4
    run = index // vector
    draw = run // stream.threads * vector + index % vector
    seed, more = [state.view(()) for state in stream.on_device or ()] or (stream.seed, 0)
    words = _philox(seed, draw // lanes + (stream.offset // 4 + more // 4), run % stream.threads)
    odd = (draw & 1).bool()
    if dtype == torch.float64:
        first, second, unit = words[0] ^ (words[1] << 21), words[2] ^ (words[3] << 21), 2.0**-53
    else:
        upper = (draw & 2).bool()
        first, second, unit = (
            words[2].where(upper, words[0]),
            words[3].where(upper, words[1]),
            2**-32,
        )
    if not normal:
        return second.where(odd, first).to(dtype).mul_(unit).add_(unit / 2)
    # Box-Muller: two uniform numbers give two normal ones, for the even and the odd draw.
    radius = first.to(dtype).mul_(unit).add_(unit / 2).log_().mul_(-2).sqrt_()
    angle = second.to(dtype).mul_(unit).add_(unit / 2).mul_(2 * math.pi)
    return radius.mul_(angle.cos().where(odd, angle.sin()))


def _philox(seed: int | Tensor, counter: Tensor, subsequence: Tensor) -> tuple[Tensor, ...]:
    """Philox4x32-10, with each 32-bit word in an int64. Products wrap, which keeps their bits."""
    a, b, c, d = counter & _LOW, counter >> 32, subsequence & _LOW, subsequence >> 32
    low_key, high_key = seed & _LOW, seed >> 32 & _LOW
    # The multipliers and the key's increments are the algorithm's own, as in cuRAND.
    for _ in range(10):
        left, right = a.mul_(0xD2511F53), c.mul_(0xCD9E8D57)
        a = (right >> 32).bitwise_xor_(b).bitwise_xor_(low_key).bitwise_and_(_LOW)
        c = (left >> 32).bitwise_xor_(d).bitwise_xor_(high_key).bitwise_and_(_LOW)
        b, d = right, left
        low_key, high_key = low_key + 0x9E3779B9 & _LOW, high_key + 0xBB67AE85 & _LOW
    return a, b & _LOW, c, d & _LOW
