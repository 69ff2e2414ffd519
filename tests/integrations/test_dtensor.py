import itertools

import pytest
import torch
from torch import nn
from torch.distributed import tensor as theirs

import tshard
from tshard import Partial, Replicate, Shard, distribute_tensor, events, from_dtensor, to_dtensor


def data(mesh, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(mesh.device_type)


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize("shape", [(5, 7), (1, 4)])
def test_common_layouts_share_memory_both_ways(mesh, shape):
    whole = data(mesh, *shape)
    for layout in itertools.product([Replicate(), Shard(0), Shard(1), Partial()], repeat=mesh.ndim):
        ours = distribute_tensor(whole, mesh, layout)
        with events.watch() as traffic:
            converted = to_dtensor(ours)
            back = from_dtensor(converted)
        assert not traffic
        assert type(converted) is theirs.DTensor
        assert back.placements == layout
        assert len({each.to_local().data_ptr() for each in (ours, converted, back)}) == 1
        assert torch.equal(converted.full_tensor(), whole)
        assert torch.equal(back.full_tensor(), whole)


@pytest.mark.distributed(2)
def test_layouts_that_only_one_side_has_are_converted(mesh):
    whole = data(mesh, 12, 3)
    for placement in (Shard(0, groups=3), Shard(0, unit=4)):
        converted = to_dtensor(distribute_tensor(whole, mesh, [placement]))
        assert converted.placements == (theirs.Shard(0),)
        assert torch.equal(converted.full_tensor(), whole)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    torch.testing.assert_close(to_dtensor(rows.norm()).full_tensor(), whole.norm())
    torch.testing.assert_close(from_dtensor(to_dtensor(rows).norm()).full_tensor(), whole.norm())
    picks = torch.tensor([0, 11], device=mesh.device_type)
    masked = nn.functional.embedding(theirs.distribute_tensor(picks, mesh), to_dtensor(rows))
    assert torch.equal(from_dtensor(masked).full_tensor(), whole[picks])
    transposed = to_dtensor(rows.t())
    assert torch.equal(from_dtensor(transposed * 2).full_tensor(), whole.t() * 2)
    with pytest.raises(TypeError, match="takes a ShardedTensor"):
        to_dtensor(whole)
    with pytest.raises(TypeError, match="takes a torch DTensor"):
        from_dtensor(rows)


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
def test_parameters_of_fsdp2_over_tensor_parallel_share_memory(mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    torch.manual_seed(0)
    layer = nn.Linear(3, 8, device=mesh.device_type)
    whole = layer.weight.detach().clone()
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    ours = from_dtensor(layer.weight)
    back = to_dtensor(ours)
    assert torch.equal(ours.full_tensor(), whole)
    assert back.placements == layer.weight.placements
    assert back.to_local().data_ptr() == layer.weight.to_local().data_ptr()


@pytest.mark.distributed(2, (2, 2))
@pytest.mark.parametrize("placement", [Shard(0), Shard(1, groups=3), Partial()], ids=str)
def test_gradients_cross_in_both_directions(mesh, placement):
    x, w = data(mesh, 5, 6).requires_grad_(), data(mesh, 6, 4).requires_grad_()
    (x @ w).sin().sum().backward()
    ours = distribute_tensor(x, mesh, [placement] * mesh.ndim)
    weight = theirs.distribute_tensor(w.detach(), mesh, [theirs.Shard(0)] * mesh.ndim)
    from_dtensor(to_dtensor(ours) @ weight.requires_grad_()).sin().sum().backward()
    assert type(ours.grad) is tshard.ShardedTensor
    torch.testing.assert_close(ours.grad.full_tensor(), x.grad)
    torch.testing.assert_close(weight.grad.full_tensor(), w.grad)
