"""Plain tensors and generators count as replicated, and are checked at any step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tshard
from tests.oracle import assert_same, data, place
from tshard import RanksDisagree, Replicate, Shard, ShardedTensor

pytestmark = pytest.mark.distributed(2)
PLAN = {"1.*": Shard(0), "3.weight": Shard(1)}
WITHIN = 70  # Calls. A GPU's verdict comes at the second check.


def mlp(mesh, plan=PLAN, dropout=0.0):
    model = nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    return tshard.shard_module(model.to(mesh.device_type, torch.float64), mesh, plan)


def train(model, x, target, steps):
    for _ in range(steps):
        F.mse_loss(model(x), target).backward()


@pytest.mark.parametrize("plan", [PLAN, {}], ids=["tensor", "replicated"])
@pytest.mark.parametrize("steady_steps", [0, 5])
def test_inputs(mesh, plan, steady_steps):
    model, same = mlp(mesh, plan), data(mesh, 3, 4)
    train(model, same, same, steady_steps)
    with pytest.raises(RanksDisagree, match="local_batch=0"):
        train(model, data(mesh, 3, 4, seed=mesh.get_rank()), same, WITHIN)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("differs", ["inputs", "targets"])
def test_a_compiled_model_is_checked_too(mesh, in_place, differs):
    model = tshard.shard_module(Layer().to(mesh.device_type, torch.float64), mesh, {"*": Shard(0)})
    if in_place:
        model.compile(backend="aot_eager", fullgraph=True)
    else:
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    same, own = data(mesh, 3, 4), data(mesh, 3, 4, seed=mesh.get_rank())
    train(model, same, same, 5)
    with pytest.raises(RanksDisagree, match="local_batch=0"):
        train(model, *((own, same) if differs == "inputs" else (same, own)), WITHIN)


def test_targets_are_named_by_their_line(mesh):
    model, same = mlp(mesh), data(mesh, 3, 4)
    train(model, same, same, 5)
    with pytest.raises(RanksDisagree, match=r"test_ranks_that_differ.py:\d+"):
        train(model, same, data(mesh, 3, 4, seed=mesh.get_rank()), WITHIN)


@pytest.mark.parametrize("steady_steps", [0, 5])
def test_noise_from_a_seed_for_each_rank(mesh, steady_steps):
    model, same = mlp(mesh, dropout=0.5), data(mesh, 3, 4)
    train(model, same, same, steady_steps)
    torch.manual_seed(mesh.get_rank())
    with pytest.raises(RanksDisagree, match="manual_seed"):
        train(model, same, same, WITHIN)


def test_seeds_may_differ_if_nothing_is_drawn(mesh):
    model, same = mlp(mesh), data(mesh, 3, 4)
    torch.manual_seed(mesh.get_rank())
    train(model, same, same, WITHIN)
    assert model[1].weight.grad.placements == (Shard(0),)


def test_generators_that_part_after_the_first_draw(mesh):
    x = place(data(mesh, 3, 4), mesh, [Replicate()])
    F.dropout(x)
    torch.rand(mesh.get_rank(), device=mesh.device_type)
    with pytest.raises(RanksDisagree, match="moved apart"):
        [F.dropout(x) for _ in range(WITHIN)]


@pytest.mark.parametrize("rows", [1, 5])
def test_uneven_shards_need_no_shape(mesh, rows):
    whole = data(mesh, rows, 3)
    own = whole.tensor_split(2)[mesh.get_rank()]
    assert_same(ShardedTensor.from_local(own, mesh, [Shard(0)]).mean(0), whole.mean(0))


def test_a_trained_subclass_that_cannot_be_sharded_is_refused(mesh):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = convert_to_float8_training(nn.Sequential(nn.Linear(16, 16)), config=config)
    with pytest.raises(TypeError, match=r"0\.weight"):
        tshard.shard_module(model, mesh, {"0.weight": Shard(0)})
