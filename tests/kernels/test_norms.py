import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.support import FLOATS, assert_close, strided
from tshard.kernels import backend, norms

# The shape, the normalized dims, each rank's share of the last, and how shards lie in memory.
CASES = [
    ((3, 40), 1, [24, 16, 0], torch.clone),
    ((2, 3, 4, 7), 2, [3, 0, 4], strided),
    ((3, 5000), 1, [4200, 800], torch.clone),
    ((300, 9), 1, [8, 1], torch.clone),
    ((6,), 1, [2, 4], strided),
]


def check(x, ndims, sizes, lay, centred, affine=True, mask=(True, True, True)):
    shape, dims = x.shape[-ndims:], range(-ndims, 0)
    weight, bias = torch.randn(2, *shape, device=x.device).to(x.dtype)
    if not affine:
        weight, bias = torch.ones_like(weight), torch.zeros_like(bias)
    grad = torch.randn_like(x)
    leaves = [t.double().clone().requires_grad_() for t in (x, weight, bias)]
    expected = (F.layer_norm if centred else F.rms_norm)(leaves[0], shape, eps=1e-3)
    expected = expected * leaves[1] + leaves[2]
    expected_grads = torch.autograd.grad(expected, leaves, grad.double())

    def cut(tensor, present=True):
        return [lay(shard) if present else None for shard in tensor.split(sizes, -1)]

    ranks = list(zip(cut(grad), cut(x), cut(weight, affine), cut(bias, affine), strict=True))
    gathered = torch.stack([norms.moments(s, dims, centred) for _, s, _, _ in ranks])
    results = [norms.normalize(s, ndims, gathered, w, b, 1e-3) for _, s, w, b in ranks]
    assert all(out.is_contiguous() and out.dtype == x.dtype for out, _, _ in results)
    assert_close(torch.cat([out for out, _, _ in results], -1), expected)
    for _, mean, rstd in results:
        centre = x.double().mean(tuple(dims), keepdim=True) * centred
        assert_close(mean, centre)
        assert_close(rstd, ((x - centre).square().mean(tuple(dims), keepdim=True) + 1e-3).rsqrt())

    mean = mean if centred else None
    sums = sum(norms.backward_stats(g, s, ndims, mean, rstd, w) for g, s, w, _ in ranks)
    count = math.prod(shape)
    grads = [norms.backward(g, s, ndims, mean, rstd, w, sums, count, mask) for g, s, w, _ in ranks]
    for wanted, shards, value in zip(mask, zip(*grads, strict=True), expected_grads, strict=True):
        if wanted:
            assert all(shard.is_contiguous() and shard.dtype == x.dtype for shard in shards)
            assert_close(torch.cat(shards, -1), value)
        else:
            assert shards == (None,) * len(sizes)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("case", range(len(CASES)))
def test_forward_and_backward(device, case, centred):
    shape, ndims, sizes, lay = CASES[case]
    x = (torch.randn(shape) + 1).to(device, FLOATS[(case + centred) % 3])
    check(x, ndims, sizes, lay, centred, affine=(case + centred) % 4 != 3)


def test_more_ranks_than_a_program_merges_at_once(device):
    x = torch.randn(2, 22, device=device)
    with backend.twins():
        gathered = torch.stack([norms.moments(shard, 1) for shard in x.split(2, 1)])
    out, _, _ = norms.normalize(x, 1, gathered, None, None, 1e-5)
    assert_close(out, F.layer_norm(x.double(), (22,)))


def test_only_the_gradients_asked_for(device):
    for mask in itertools.product([False, True], repeat=3):
        check(torch.randn(3, 8, device=device), 1, [8], torch.clone, True, mask=mask)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((6, 4, 5, 8), (0, 2, 3)), ((70, 16), (0,)), ((520, 257), (0, 1)), ((9, 3), (0,))],
)
@pytest.mark.reads_values
def test_variance_is_stable_around_a_large_mean(device, shape, dims):
    x = torch.randn(shape, device=device) + 1000
    shards = [x[:2], x[:0], strided(x[2:4]), x[4:]]
    count, mean, m2 = norms.merge(torch.stack([norms.moments(s, dims) for s in shards]))
    variance, centre = torch.var_mean(x.double(), dims, correction=0, keepdim=True)
    assert torch.all(count == x.numel() // count.numel())
    assert_close(mean, centre)
    assert_close(m2 / count, variance, slack=50)  # Summing squares would be off by 0.1.


@pytest.mark.parametrize("centred", [True, False])
def test_inf_and_nan_follow_torch(device, centred):
    x = torch.tensor(list(itertools.product([math.nan, math.inf, -math.inf, 2.0], repeat=3)))
    shards = x.to(device).split([2, 0, 1], 1)
    gathered = torch.stack([norms.moments(shard, 1, centred) for shard in shards])
    out = torch.cat([norms.normalize(s, 1, gathered, None, None, 1e-3)[0] for s in shards], 1)
    assert_close(out, (F.layer_norm if centred else F.rms_norm)(x.double(), (3,), eps=1e-3))


def test_twin_keeps_float64_and_takes_empty_rows(device):
    for centred in (False, True):
        x = torch.randn(3, 9, dtype=torch.float64, device=device)
        check(x, 1, [4, 5, 0], strided, centred)
        check(x[:0].float(), 1, [4, 5], torch.clone, centred)
