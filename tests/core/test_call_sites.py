"""Ordinary torch calls reach the kernels, and move only row statistics."""

import pytest
import torch
import torch.nn.functional as F

import tshard
from tests.oracle import TRITON, assert_same, data, place, with_gradients
from tshard import Replicate, Shard, events
from tshard.core.dispatch import eager
from tshard.kernels import backend
from tshard.kernels.matmul import may_fuse

pytestmark = [pytest.mark.distributed(3), pytest.mark.distributed(2, env=TRITON)]

ROWS, WIDTH = 6, 301


def target(x):
    return torch.tensor([0, 300, -100, 150, 151, 7], device=x.device)


def layer_norm(x):
    return F.layer_norm(x, [WIDTH], x.detach()[0], x.detach()[1])


CASES = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(1),
    "cross_entropy": lambda x: F.cross_entropy(x, target(x)),
    "smoothed_cross_entropy": lambda x: F.cross_entropy(x, target(x), label_smoothing=0.1),
    "layer_norm": layer_norm,
    "rms_norm": lambda x: F.rms_norm(x, [WIDTH], x.detach()[0]),
    "variance": lambda x: x.var(1),
}


def assert_kernels_ran(launches, mesh, ignored=("copy", "reduce")):
    expected = "triton" if backend.use_triton(data(mesh, 1, dtype=torch.float32)) else "torch"
    assert {launch.backend for launch in launches if launch.name not in ignored} == {expected}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_stay_sharded(mesh, name, dtype):
    whole, program = data(mesh, ROWS, WIDTH, dtype=dtype), with_gradients(CASES[name])
    x = place(whole, mesh, [Shard(1)])
    with events.watch() as seen, backend.record() as launches:
        actual = program(x)
    assert max(traffic.nbytes for traffic in seen) <= ROWS * 3 * 4 * (mesh.size() - 1)
    assert actual[1].placements == (Shard(1),)
    if name != "rms_norm" or mesh.device_type == "cuda":  # For CPUs torch unfolds it into `mean`.
        assert_kernels_ran(launches, mesh)
    tolerance = 1e-4 if dtype == torch.float32 else 0.15
    assert_same(actual, program(whole), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_backward_is_one_pass_and_sends_nothing(mesh, smoothing):
    x = place(data(mesh, ROWS, WIDTH, dtype=torch.float32), mesh, [Shard(1)]).requires_grad_()
    loss = F.cross_entropy(x, target(x), label_smoothing=smoothing)
    with events.watch() as seen, backend.record() as launches:
        loss.backward()
    assert (seen, len(launches)) == ([], 1)


def test_the_ops_that_rms_norm_is_on_a_gpu(mesh):
    x, weight, gradient = (
        data(mesh, *shape, seed=seed, dtype=torch.float32)
        for seed, shape in enumerate([(ROWS, WIDTH), (WIDTH,), (ROWS, WIDTH)])
    )
    sharded, aten = place(x, mesh, [Shard(1)]), torch.ops.aten
    with backend.record() as launches:
        y, rstd = eager.run(aten._fused_rms_norm.default, (sharded, [WIDTH], weight, None), {})
        gradients = aten._fused_rms_norm_backward(gradient, sharded, [WIDTH], rstd, weight, [1, 1])
    assert_kernels_ran(launches, mesh)
    expected = F.rms_norm(x.requires_grad_(), [WIDTH], weight.requires_grad_())
    assert_same([y, gradients], [expected, torch.autograd.grad(expected, [x, weight], gradient)])


def test_embedding_on_a_row_sharded_table(mesh):
    def program(table):
        return F.embedding(torch.tensor([[9, 0, 4], [4, 4, 1]], device=table.device), table, 1)

    whole = data(mesh, 10, 8, dtype=torch.float32)
    with events.watch() as seen, backend.record() as launches:
        actual = with_gradients(program)(place(whole, mesh, [Shard(0)]))
    assert [traffic.collective for traffic in seen] == ["all_reduce"]
    assert_kernels_ran(launches, mesh)
    assert_same(actual, with_gradients(program)(whole))


@pytest.mark.parametrize("result", [Shard(0), Shard(1), Shard(2), Replicate()])
@pytest.mark.parametrize("length", [5, 6])
def test_matmul(mesh, length, result):
    a, b, bias = (data(mesh, *s, dtype=torch.float32) for s in [(2, length, 33), (33, 20), (20,)])
    operands = place(a, mesh, [Shard(2)]), place(b, mesh, [Shard(0)]), bias

    def product(a, b, bias):
        with events.watch() as seen, backend.record() as launches:
            y = tshard.matmul(a, b, placements=[result], bias=bias)
        assert (y.placements, len(seen)) == ((result,), 1)
        packs = result in (Shard(1), Shard(2))
        # NCCL takes uneven pieces only with padding, which the kernel does not write.
        may_be_padded = packs and mesh.device_type == "cuda" and y.size(result.dim) % mesh.size()
        if packs and not may_be_padded and may_fuse(bias.dtype, bias.device):
            # The ranks' terms are summed by NCCL, or else by one more launch.
            assert [n.name for n in launches if n.name != "reduce"] == ["matmul.scattered_matmul"]
        return y

    expected = with_gradients(lambda a, b, bias: a @ b + bias)(a, b, bias)
    assert_same(with_gradients(product)(*operands), expected, atol=1e-4, rtol=1e-4)
