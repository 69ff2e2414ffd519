"""Offsets past 2^31 elements. The memory between the rows is never touched, so it costs nothing."""

import pytest
import torch

from tshard.kernels import backend, embedding, matmul, norms, philox, softmax
from tshard.kernels.boxes import Box, Span
from tshard.kernels.move import Copy

STEP = 2**30 + 8  # Fits in 32 bits, and twice it does not.


@pytest.mark.parametrize("far", ["rows", "columns"])
def test_far_apart_elements_give_what_near_ones_do(device, far):
    near = torch.randn(3, 16).to(device, torch.bfloat16)
    storage = torch.UntypedStorage(2 * (2 * STEP + 16), device=device)
    spread = near.new_zeros(0).set_(storage, 0, (3, 16), (STEP, 1)).copy_(near)
    if far == "columns":
        near, spread = near.T, spread.T
    height, width = near.shape
    layout, stream = [[Span(size, 0, size)] for size in near.shape], philox.Stream(1, 0, 256)
    indices = torch.arange(height, device=device)
    with backend.twins():
        stats, moments = softmax.row_stats(near, 1)[None], norms.moments(near, 1)[None]

    def results(x):
        packed = torch.empty_like(near, memory_format=torch.contiguous_format)
        Copy([Box(x.shape, 0, x.stride(), 0, (width, 1))])([x], [packed])
        return [
            packed,
            softmax.row_stats(x, 1),
            softmax.finish(x, 1, stats, True, x.dtype),
            norms.moments(x, 1),
            norms.normalize(x, 1, moments, None, None, 1e-5),
            embedding.lookup(x, indices, layout[0]),
            embedding.lookup_backward(x, indices, layout[0], None),
            philox.dropout(x, layout, (width, 1), 0.5, stream),
        ]

    torch.testing.assert_close(results(spread), results(near))
    if backend.use_triton(near):  # cuBLAS and MKL refuse such strides.
        products = [matmul.scattered_matmul(x, x.T, None, 1, 2) for x in (spread, near)]
        torch.testing.assert_close(*products)
    for x in (spread, near):
        philox.fill(x, layout, (width, 1), "uniform", 0, 1, stream)
    assert torch.equal(spread, near)
