"""What the kernel tests share.

A test of values runs on the twins in the main process, on the Triton kernels there too when a GPU
is present, and on Triton's interpreter in the process that test_interpreter.py starts.
"""

import math

import pytest
import torch

from tshard.kernels import backend
from tshard.kernels.boxes import Span, extent

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
GUARD = 64
POISON = 77

if backend.interpreting():
    PLACES = [("cpu", "triton")]
elif torch.cuda.is_available():
    PLACES = [("cpu", "torch"), ("cuda", "torch"), ("cuda", "triton")]
else:
    PLACES = [("cpu", "torch")]


class Allocator:
    """Hands out poisoned tensors between guard bands, in place of torch.empty."""

    def __init__(self):
        self.buffers = []

    def empty(self, *args, **kwargs):
        like = torch.zeros(*args, **kwargs)
        return self.empty_like(like)

    def new_empty(self, tensor, *args, **kwargs):
        return self.empty_like(tensor.new_zeros(*args, **kwargs))

    def empty_like(self, tensor, **kwargs):
        like = torch.zeros_like(tensor, **kwargs)
        size = extent(like.shape, like.stride()) if like.numel() else 0
        buffer = like.new_full((size + 2 * GUARD,), POISON)
        self.buffers.append(buffer)
        return buffer.as_strided(like.shape, like.stride(), GUARD)

    def check(self):
        for buffer in self.buffers:
            guards = torch.cat([buffer[:GUARD], buffer[-GUARD:]])
            assert torch.equal(guards, torch.full_like(guards, POISON)), "wrote out of bounds"


@pytest.fixture(params=PLACES, ids="-".join)
def device(request, monkeypatch):
    """The device to test on, with the back end chosen and every output poisoned and guarded."""
    name, kernels = request.param
    monkeypatch.setenv("TSHARD_KERNELS", kernels)
    allocator = Allocator()
    monkeypatch.setattr(torch, "empty", allocator.empty)
    monkeypatch.setattr(torch, "empty_like", allocator.empty_like)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: allocator.new_empty(*a, **k))
    torch.manual_seed(0)
    with backend.record() as launches:
        yield torch.device(name)
    allocator.check()
    if not request.node.name.startswith("test_twin"):
        assert kernels in {launch.backend for launch in launches}


def assert_close(actual, expected, slack=1.0):
    """`actual` is the float64 `expected`, to within its dtype's rounding and fp32 arithmetic."""
    eps = torch.finfo(actual.dtype).eps
    noise = 1e-13 if actual.dtype == torch.float64 else 4e-6
    expected = expected.detach().cpu()
    finite = expected[expected.isfinite()].abs()
    size = finite.max().item() if finite.numel() else 0.0
    torch.testing.assert_close(
        actual.cpu().double(),
        expected.double(),
        rtol=slack * (0.51 * eps + noise),
        atol=slack * (noise * size + torch.finfo(actual.dtype).tiny * eps),
        equal_nan=True,
    )


def strided(tensor):
    """The same values with reversed dim order, gaps and an odd storage offset."""
    shape = tensor.shape
    strides = [2 * math.prod(size + 1 for size in shape[:d]) for d in range(len(shape))]
    buffer = tensor.new_full((2 * math.prod(size + 1 for size in shape) + 1,), POISON)
    return buffer.as_strided(shape, strides, 1).copy_(tensor)


def chunk_spans(size, parts):
    """The spans of each rank for a dim cut as torch.chunk cuts it."""
    block = -(-size // parts)
    starts = [min(rank * block, size) for rank in range(parts)]
    return [(Span(size, start, min(block, size - start)),) for start in starts]


def grouped_spans(groups, size, parts):
    """The same for a dim of several groups, each cut on its own."""
    return [(Span(groups, 0, groups), *spans) for spans in chunk_spans(size, parts)]
