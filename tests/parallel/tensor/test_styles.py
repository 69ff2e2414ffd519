import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

import tshard
from tests.models import whole
from tests.parallel.fsdp.own_batches import compare, square_loss, stack
from tshard import Partial, Replicate, Shard, distribute_tensor, parallel
from tshard.debug import CommDebugMode
from tshard.experimental import implicit_replication, local_map
from tshard.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def network(mesh):
    parts = {"table": nn.Embedding(11, 6), "norm": nn.LayerNorm(6), "up": nn.Linear(6, 10)}
    parts |= {"act": nn.GELU(), "down": nn.Linear(10, 6)}
    return nn.Sequential(OrderedDict(parts)).to(mesh.device_type, torch.float64)


def assert_same_step(model, plain, ids, own=lambda y: y):
    found, expected = model(ids), plain(ids)
    torch.testing.assert_close(found, own(expected))
    for result in (found, expected):
        result.square().sum().backward()
    gradients = ([whole(p.grad) for p in side.parameters()] for side in (model, plain))
    torch.testing.assert_close(*gradients)


@pytest.mark.distributed(2, 3)
def test_columns_and_rows_on_uneven_shards(mesh):
    model, ids = network(mesh), torch.randint(11, (2, 6), device=mesh.device_type)
    plain, styles = copy.deepcopy(model), {"u*": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, mesh, styles | {"table": RowwiseParallel(input_layouts=Replicate())})
    with CommDebugMode() as seen:
        model(ids)
    assert seen.get_comm_counts() == {torch.ops.c10d_functional.all_reduce: 2}
    with parallel.loss_parallel(), implicit_replication():
        assert_same_step(model, plain, ids)


@pytest.mark.distributed(3)
def test_sequence_styles(mesh):
    model, ids = network(mesh), torch.randint(11, (2, 6), device=mesh.device_type)
    plain = copy.deepcopy(model)
    styles = {
        "table": ColwiseParallel(output_layouts=Shard(1)),
        "norm": parallel.SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model, mesh, styles)
    assert_same_step(model, plain, ids, lambda y: y.chunk(3, 1)[mesh.get_rank()])


class Adds(nn.Module):
    def forward(self, x, label, other):
        return x + other, label


@pytest.mark.distributed(2)
def test_prepared_inputs_and_outputs(mesh):
    x, mine = torch.randn(4, 6, device=mesh.device_type), mesh.get_rank()
    style = parallel.PrepareModuleInputOutput(
        input_layouts=(Shard(0), None),
        desired_input_layouts=(Replicate(), None),
        input_kwarg_layouts={"other": Shard(1)},
        desired_input_kwarg_layouts={"other": Replicate()},
        use_local_input=True,
        output_layouts=(Replicate(), None),
        desired_output_layouts=(Shard(1), None),
    )
    model = parallelize_module(Adds(), mesh, style)
    found, label = model(x.chunk(2)[mine], "kept", other=x.chunk(2, 1)[mine])
    assert label == "kept" and torch.equal(found, 2 * x.chunk(2, 1)[mine])
    with pytest.raises(ValueError, match="3 tensors cross here"):
        model(x, 1, x)
    with pytest.warns(UserWarning, match="matches no submodule"):
        parallelize_module(model, mesh, {"missing": style})


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
def test_styles_and_then_fully_sharded(mesh):
    def with_styles(model):
        styles = {"1.*.first": ColwiseParallel(), "1.*.second": RowwiseParallel()}
        return parallelize_module(model, mesh["tp"], styles)

    model = compare(mesh, stack(), square_loss, before=with_styles, fully_shard="dp")
    assert model[1][0].first.weight.placements == (Shard(1), Shard(0))


@pytest.mark.distributed(2)
def test_distribute_module(mesh):
    def partition(name, module, mesh):
        if name == "up":
            module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)]))

    model, ids = network(mesh), torch.randint(11, (2, 6), device=mesh.device_type)
    plain = copy.deepcopy(model)
    tshard.distribute_module(model, mesh, partition, None, lambda m, y, mesh: y.full_tensor())
    assert [p.placements[0].is_shard() for p in model.up.parameters()] == [True, False]
    assert_same_step(model, plain, ids)


@pytest.mark.distributed(3)
@pytest.mark.parametrize("rows", [6, 4])
def test_local_map(mesh, rows):
    a, b = (torch.randn(size, device=mesh.device_type) for size in ((rows, 5), (5, 2)))
    x, y = distribute_tensor(a, mesh, [Shard(0)]), distribute_tensor(b, mesh).requires_grad_()
    layouts = [Shard(0)], [Replicate()]
    product = local_map(torch.mm, [Shard(0)], layouts, ([Shard(0)], [Partial()]))
    product(x, y).sum().backward()
    torch.testing.assert_close(whole(product(x, y)), a @ b)
    torch.testing.assert_close(whole(y.grad), a.sum(0)[:, None].expand(5, 2))
    with pytest.raises(ValueError, match="redistribute_inputs=True"):
        product(x.redistribute(mesh, [Shard(1)]), y)
