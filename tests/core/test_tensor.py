"""The tensor API that `torch.distributed.tensor` also has, and everyday use of a tensor."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import tensor as theirs
from torch.utils.checkpoint import checkpoint

import tshard
from tests.oracle import assert_same, check, data, everywhere, layouts, place, with_gradients
from tshard import Partial, Replicate, Shard, ShardedTensor, distribute_tensor, events

on_meshes = pytest.mark.distributed(2, 3, (2, 2))


@on_meshes
def test_shards_are_torch_chunks(mesh):
    for size in (7, 1):
        whole = expected = data(mesh, 2, size)
        for axis in range(mesh.ndim):
            chunks = [*expected.chunk(mesh.size(axis), 1), *[expected[:, :0]] * 3]
            expected = chunks[mesh.get_local_rank(axis)]
        tensor = distribute_tensor(whole, mesh, everywhere(mesh, theirs.Shard(-1)))
        assert tensor.placements == (Shard(1),) * mesh.ndim
        assert (tensor.device_mesh, tensor.shape, type(tensor)) == (
            mesh,
            whole.shape,
            tshard.DTensor,
        )
        assert_same(tensor.to_local(), expected)


@pytest.mark.distributed(2)
@pytest.mark.reads_values
def test_groups_shard_each_part(mesh):
    whole = torch.arange(12, device=mesh.device_type)
    local = distribute_tensor(whole, mesh, [Shard(0, groups=3)]).to_local()
    assert local.tolist() == [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]][mesh.get_rank()]


@on_meshes
def test_values_come_from_the_source_rank(mesh):
    own = data(mesh, 5, 3, seed=mesh.get_rank())
    last = mesh.mesh[(1,) * mesh.ndim].item()
    for layout in layouts(mesh, 2):
        assert_same(distribute_tensor(own, mesh, layout), data(mesh, 5, 3, seed=0))
        tensor = distribute_tensor(own, mesh, layout, src_data_rank=1)
        assert_same(tensor, data(mesh, 5, 3, seed=last))


@on_meshes
def test_some_constructors_never_communicate(mesh):
    layout = everywhere(mesh, Shard(0))
    with events.watch() as seen:
        tensor = distribute_tensor(data(mesh, 12, 2), mesh, layout, src_data_rank=None)
        again = ShardedTensor.from_local(tensor.to_local(), mesh, layout, shape=(12, 2))
        assert "[12, 2]" in f"{again}"
    assert not seen
    assert_same(again, data(mesh, 12, 2))


@on_meshes
@pytest.mark.reads_values
def test_run_check_finds_the_shape_of_uneven_shards(mesh):
    for layout in layouts(mesh, 2, partial=False):
        local = place(data(mesh, 5, 2), mesh, layout).to_local()
        assert_same(ShardedTensor.from_local(local, mesh, layout, run_check=True), data(mesh, 5, 2))


@on_meshes
@pytest.mark.reads_values
def test_factories(mesh):
    for layout in layouts(mesh, 2):
        where = {"device_mesh": mesh, "placements": layout}
        device = mesh.device_type
        assert_same(tshard.zeros(5, 2, **where), torch.zeros(5, 2, device=device))
        assert_same(tshard.ones((5, 2), **where), torch.ones(5, 2, device=device))
        assert_same(tshard.full((5, 2), 7, **where), torch.full((5, 2), 7, device=device))
        empty = tshard.empty(5, 2, dtype=torch.half, requires_grad=True, **where)
        assert (empty.placements, empty.dtype, empty.is_leaf) == (layout, torch.half, True)
    with mesh:
        assert tshard.ones(()).item() == 1


@on_meshes
@pytest.mark.reads_values
def test_python_values_are_global(mesh):
    whole = data(mesh, 5, 2)
    for layout in layouts(mesh, 2):
        x = place(whole, mesh, layout)
        assert x.sum().item() == pytest.approx(whole.sum().item())
        assert float(x.max()) == pytest.approx(float(whole.max()))
        assert int(x.argmax()) == int(whole.argmax())
        assert bool((x > 1).any())
        assert f"{x.mean():.2f}" == f"{whole.mean():.2f}"
        np.testing.assert_allclose(x.tolist(), whole.tolist())
        if mesh.device_type == "cpu":
            np.testing.assert_allclose(np.asarray(x), x.numpy())
            np.testing.assert_allclose(x.numpy(), whole.numpy())
        assert_same(list(x), list(whole))


def saved(item):
    file = io.BytesIO()
    torch.save(item, file)
    file.seek(0)
    return file


@on_meshes
def test_copies(mesh):
    for layout in layouts(mesh, 2, partial=False):
        parameter = nn.Parameter(place(data(mesh, 5, 2), mesh, layout))
        with tshard.pickle_shards():
            twins = pickle.loads(pickle.dumps(parameter)), torch.load(saved(parameter))
        for twin in (copy.deepcopy(parameter), *twins):
            assert isinstance(twin, nn.Parameter)
            assert (twin.placements, twin.requires_grad) == (layout, True)
            twin.data.add_(1)
            assert_same([twin, parameter], [data(mesh, 5, 2) + 1, data(mesh, 5, 2)])


@pytest.mark.distributed(2)
@pytest.mark.reads_values
def test_another_ranks_pickle_is_refused(mesh):
    both = [None, None]
    with tshard.pickle_shards():
        dist.all_gather_object(both, pickle.dumps(place(data(mesh, 4), mesh, [Shard(0)])))
    with pytest.raises(ValueError, match="each rank load the file that it saved"):
        pickle.loads(both[1 - mesh.get_rank()])


@pytest.mark.distributed(2)
def test_files_of_format_1_load(mesh):
    path = Path(__file__).parent / "fixtures" / f"tensor-v1-rank{mesh.get_rank()}.pt"
    tensor = torch.load(path)
    assert tensor.placements == (Shard(1, groups=2),)
    own = torch.arange(12.0).view(2, 2, 3).chunk(2, 2)[mesh.get_rank()]
    assert (tensor.shape, tensor.to_local().tolist()) == ((2, 6), own.flatten(1).tolist())


@on_meshes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mesh, mode):
    def program(x, weight):
        weight = nn.Parameter(weight)
        with mode():
            y = nn.functional.linear(x, weight).reshape(-1)
            y[1:].mul_(2)
            x[0].add_(1)
            vector = nn.functional.linear(x[1], weight)
        assert not y.requires_grad
        return y, vector, y[2] + 1

    check(program, mesh, data(mesh, 3, 5), data(mesh, 4, 5, seed=1))


@pytest.mark.distributed(2, 3)
def test_autocast(mesh):
    def program(x, weight):
        with torch.autocast(mesh.device_type, torch.bfloat16):
            y = x @ weight
            assert y.dtype == torch.bfloat16
            return y.softmax(-1).float()

    inputs = data(mesh, 3, 5, dtype=torch.float32), data(mesh, 5, 4, dtype=torch.float32)
    check(with_gradients(program), mesh, *inputs, atol=0.05, rtol=0.05)


@on_meshes
@pytest.mark.parametrize("reentrant", [False, True])
def test_hooks_and_activation_checkpointing(mesh, reentrant):
    def program(x, weight):
        y = checkpoint(lambda x, w: (x @ w).tanh() @ w.T, x, weight, use_reentrant=reentrant)
        y.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        return y

    check(with_gradients(program), mesh, data(mesh, 3, 5), data(mesh, 5, 4, seed=1))


@on_meshes
def test_plain_tensors_count_as_replicated(mesh):
    def program(x):
        leaf = data(mesh, 3, seed=1).requires_grad_()
        (x * leaf.exp()).sin().sum().backward()
        total = torch.zeros_like(leaf).add_(x.sum(0))
        assert type(leaf.grad) is type(total) is torch.Tensor
        return leaf.grad, total

    check(program, mesh, data(mesh, 5, 3))


@on_meshes
def test_second_derivatives_through_conversions(mesh):
    def derivatives(x, move):
        (first,) = torch.autograd.grad(move(x**2).sin().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    def through_shards(y):
        local = y.to_local()
        return ShardedTensor.from_local(local, mesh, y.placements, shape=y.shape)

    expected = derivatives(data(mesh, 5, 3).requires_grad_(), lambda y: y)
    for layout in layouts(mesh, 2):
        x = place(data(mesh, 5, 3), mesh, everywhere(mesh, Shard(0))).requires_grad_()
        for then in (lambda y: y, through_shards, ShardedTensor.full_tensor):
            actual = derivatives(x, lambda y: then(y.redistribute(mesh, layout)))  # noqa: B023
            assert_same(actual, expected, layout)


@pytest.mark.distributed(3)
@pytest.mark.reads_values
def test_gradients_of_local_tensors(mesh):
    rank = mesh.get_rank()
    for reduce_op, expected in [("sum", 2.0), ("avg", 2 / 3)]:
        term = data(mesh, 2, seed=rank).requires_grad_()
        (ShardedTensor.from_local(term, mesh, [Partial(reduce_op)]) * 2).sum().backward()
        assert_same(term.grad, torch.full_like(term, expected))
    shared = place(data(mesh, 2), mesh, [Replicate()]).requires_grad_()
    (shared.to_local(grad_placements=[Partial()]) * rank).sum().backward()
    assert shared.grad.tolist() == [3, 3]


@pytest.mark.distributed(2, (2, 2))
def test_a_leafs_gradient_has_its_layout(mesh):
    for layout in layouts(mesh, 2, partial=False):
        x = place(data(mesh, 4, 6), mesh, layout).requires_grad_()
        (
            x.full_tensor() @ place(data(mesh, 6, 3), mesh, everywhere(mesh, Shard(1)))
        ).sum().backward()
        assert x.grad.placements == layout


@pytest.mark.distributed(2)
def test_asynchronous_moves_keep_the_values_at_the_call(mesh):
    x = place(data(mesh, 4, 6), mesh, [Shard(0)])
    y = x.redistribute(mesh, [Replicate()], async_op=True)
    assert "in flight" in repr(y)
    x.zero_()
    assert_same(y + 1, data(mesh, 4, 6) + 1)


@pytest.mark.distributed(2)
def test_casts_while_moving(mesh):
    whole = data(mesh, 4, 6, dtype=torch.float32)
    x = place(whole, mesh, [Shard(0)]).requires_grad_()
    with events.watch() as seen:
        y = x.redistribute(
            mesh, [Shard(1)], forward_dtype=torch.bfloat16, backward_dtype=torch.half
        )
        (y * y).sum().backward()
    assert [traffic.nbytes for traffic in seen] == [6 * 2, 4, 6 * 2]  # With the scalar's sum.
    assert_same([y, x.grad], [whole.bfloat16(), 2 * whole.bfloat16().float()])


@pytest.mark.distributed(2)
def test_shortcuts_count_versions_and_yield_to_modes(mesh):
    x = place(data(mesh, 4), mesh, [Shard(0)]).requires_grad_()
    y = x.exp()
    with torch.no_grad():
        y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    calls = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **(kwargs or {}))

    z = x.detach()
    with Recorder():
        z.neg()
    assert "neg" in calls


@pytest.mark.distributed(2)
def test_a_redistribute_with_nothing_to_do_keeps_a_cut_dim_of_size_one(mesh):
    row = distribute_tensor(torch.ones(1, 3), mesh, [Shard(0)]).requires_grad_()
    assert row.redistribute(mesh, [Shard(0)]).placements == (Shard(0),)
