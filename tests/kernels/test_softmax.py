import itertools
import math

import pytest
import torch

from tests.kernels.support import FLOATS, assert_close, chunk_spans, grouped_spans, strided
from tshard.kernels import backend, softmax
from tshard.kernels.boxes import global_indices

INF, NAN = math.inf, math.nan
# The shape, the dim, each rank's share of it, and how the shards lie in memory.
CASES = [
    ((3, 40), 1, [24, 16, 0], torch.clone),
    ((2, 3, 13), -1, [5, 0, 8], strided),
    ((2, 9, 16), 1, [8, 1], torch.clone),
    ((7, 3), 0, [3, 4], strided),
    ((2, 9000), 1, [8200, 800], torch.clone),
    ((5,), 0, [1, 4], torch.clone),
]


def check(x, dim, sizes, lay, log, dtype):
    function = torch.log_softmax if log else torch.softmax
    shards = [lay(shard) for shard in x.split(sizes, dim)]
    gathered = torch.stack([softmax.row_stats(shard, (dim,)) for shard in shards])
    assert_close(softmax.logsumexp(gathered), x.double().logsumexp(dim, keepdim=True))
    outputs = [softmax.finish(shard, dim, gathered, log, dtype) for shard in shards]
    assert all(out.is_contiguous() and out.dtype == dtype for out in outputs)
    output = torch.cat(outputs, dim)
    assert_close(output, function(x.double(), dim))

    grad = torch.randn_like(output)
    pairs = [(lay(g), out) for g, out in zip(grad.split(sizes, dim), outputs, strict=True)]
    sums = sum(softmax.backward_stats(g, out, dim, log) for g, out in pairs)
    grads = [softmax.backward(g, out, dim, sums, log, x.dtype) for g, out in pairs]
    assert all(g.is_contiguous() and g.dtype == x.dtype for g in grads)
    g, y = grad.double(), output.double()
    if log:
        assert_close(torch.cat(grads, dim), g - y.exp() * g.sum(dim, keepdim=True))
    else:
        assert_close(torch.cat(grads, dim), y * (g - (g * y).sum(dim, keepdim=True)))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("case", range(len(CASES)))
def test_forward_and_backward(device, case, log):
    shape, dim, sizes, lay = CASES[case]
    dtype = FLOATS[(case + log) % 3]
    x = (torch.randn(shape) * 2 + 100).to(device, dtype)
    check(x, dim, sizes, lay, log, torch.float32 if case == 1 else dtype)


@pytest.mark.parametrize("log", [False, True])
def test_inf_and_nan_follow_torch(device, log):
    x = torch.tensor(list(itertools.product([NAN, INF, -INF, 200.0, -200.0], repeat=3)))
    check(x.to(device), 1, [2, 0, 1], torch.clone, log, torch.float32)


def test_more_ranks_than_a_program_merges_at_once(device):
    x = torch.randn(2, 11, device=device) * 30
    with backend.twins():
        gathered = torch.stack([softmax.row_stats(shard, 1) for shard in x.split(1, 1)])
    assert_close(softmax.finish(x, 1, gathered, True, x.dtype), x.double().log_softmax(1))


def test_the_running_maximum_may_be_infinite(device):
    x = torch.randn(4, 9000, device=device)
    x[0, :8500], x[1, 0], x[2, -1], x[3, 5000] = -INF, INF, INF, NAN
    x[2, 0] = 300.0
    assert_close(softmax.logsumexp(softmax.row_stats(x, 1)[None]), x.double().logsumexp(1, True))


@pytest.mark.parametrize(
    ("shape", "dims"), [((3, 4, 5, 8), (0, 2)), ((3, 4, 5, 8), (1, 3)), ((300, 257), (0, 1))]
)
def test_logsumexp_over_several_dims(device, shape, dims):
    x = torch.randn(shape, device=device)
    for shard in (x, strided(x)):
        stats = softmax.row_stats(shard, dims)
        assert stats.is_contiguous()
        assert_close(softmax.logsumexp(stats[None]), x.double().logsumexp(dims, keepdim=True))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("smooth", [False, True])
def test_cross_entropy_backward(device, dtype, smooth):
    for layout, rows in [
        (chunk_spans(48, 2), (5,)),
        (grouped_spans(3, 4, 3), (5,)),
        (chunk_spans(5, 4), ()),
    ]:
        classes = math.prod(span.size for span in layout[0])
        log_probs = torch.randn(*rows, classes).log_softmax(-1).to(device, dtype)
        target = torch.tensor([0, classes - 1, -100, classes, 6] if rows else 3, device=device)
        picked, uniform = torch.randn(2, *rows, device=device)
        hot = target[..., None] == torch.arange(classes, device=device)
        grad = hot * picked.double()[..., None] + smooth * uniform.double()[..., None]
        expected = grad - log_probs.double().exp() * grad.sum(-1, keepdim=True)
        got = torch.zeros_like(log_probs)
        for rank, spans in enumerate(layout):
            held = global_indices(spans, device)
            shard = strided(log_probs[..., held]) if rank else log_probs[..., held]
            got[..., held] = softmax.cross_entropy_backward(
                shard, -1, target, picked, spans, dtype, uniform if smooth else None
            )
        assert_close(got, expected)


def test_twin_keeps_float64_and_takes_empty_rows(device):
    for log in (False, True):
        x = torch.randn(3, 9, dtype=torch.float64, device=device)
        check(x, 1, [4, 5, 0], strided, log, torch.float64)
        check(x[:0].float(), 1, [4, 5], torch.clone, log, torch.float32)


def test_bad_dims_are_refused():
    x = torch.zeros(2, 3)
    with pytest.raises(ValueError, match="over dims"):
        softmax.row_stats(x, (2,))
    with pytest.raises(ValueError, match="classes last"):
        softmax.cross_entropy_backward(x, 0, x, x, chunk_spans(2, 1)[0], x.dtype)
