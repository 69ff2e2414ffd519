"""Sharding keeps all that a model carries, and a sharded model stays sharded."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import tshard
from tests.oracle import assert_same, data, place
from tshard import Shard, ShardedTensor

pytestmark = pytest.mark.distributed(3)
PLAN = {"0.*": Shard(0), "2.weight": Shard(1)}


class Slow(nn.Parameter):
    scale = 0.25

    def rate(self, base):
        return base * self.scale


def mlp(mesh, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 2)
    return nn.Sequential(*layers).to(mesh.device_type, torch.float64)


def step(mesh, model, optimizer):
    model(data(mesh, 5, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def is_split(tensor):
    return isinstance(tensor, ShardedTensor) and tensor.to_local().numel() < tensor.numel()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.Adafactor])
def test_an_optimizer_goes_on_where_it_was(mesh, kind):
    def run(shard):
        model = mlp(mesh)
        optimizer, weak = kind(model.parameters(), lr=0.1), weakref.ref(model[0].bias)
        step(mesh, model, optimizer)
        kept = model(data(mesh, 3, 4)).sum()  # A gradient, and a graph that is still alive.
        kept.backward(retain_graph=True)
        step(mesh, shard(model), optimizer)
        assert weak() is model[0].bias
        return model, optimizer.state[weak()], kept

    model, state, kept = run(lambda model: tshard.shard_module(model, mesh, PLAN))
    assert_same(list(model.parameters()), list(run(lambda model: model)[0].parameters()))
    assert all(is_split(item) for item in state.values() if item.ndim)
    with pytest.raises(RuntimeError, match="sharded between forward and backward"):
        kept.backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_hooks_classes_and_attributes_stay(mesh, compiled):
    def run(shard):
        model = mlp(mesh)
        weight = model[0].weight = Slow(model[0].weight.detach())
        weight.note, model[0].bias.grad_dtype = "kept", torch.float32
        weight.register_hook(lambda gradient: gradient * 3)
        handle = weight.register_hook(torch.zeros_like)
        model[2].bias.register_post_accumulate_grad_hook(lambda p: p.grad.add_(1) is None or None)
        shard(model)
        handle.remove()
        forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        forward(data(mesh, 5, 4)).sin().sum().backward()
        for each in (weight, copy.deepcopy(model)[0].weight):
            assert isinstance(each, Slow) and each.rate(2) == 0.5
        assert weight.note == "kept"
        return [parameter.grad for parameter in model.parameters()]

    assert_same(run(lambda model: tshard.shard_module(model, mesh, PLAN)), run(lambda model: model))


def test_meta_parameters_stay_the_same_objects(mesh):
    with torch.device("meta"):
        model = nn.Linear(4, 7)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    model.weight.register_hook(torch.ones_like)
    tshard.init_parameters(tshard.shard_module(model, mesh, {"*": Shard(0)}))
    before = model.weight.detach().clone()
    model(data(mesh, 2, 4).float()).sum().backward()
    optimizer.step()
    assert_same(model.weight, before - 1)
    assert is_split(model.weight)


def test_a_lazy_parameter_is_refused_by_name(mesh):
    with pytest.raises(ValueError, match=r"0.weight has no shape yet"):
        tshard.shard_module(nn.Sequential(nn.LazyLinear(2)), mesh, {})


def test_whole_states_are_cut_as_they_load(mesh):
    plain, model = mlp(mesh, seed=1), tshard.shard_module(mlp(mesh), mesh, PLAN)
    theirs = torch.optim.Adam(plain.parameters(), lr=0.1)
    step(mesh, plain, theirs)
    model.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    ours = torch.optim.Adam(model.parameters())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert is_split(model[0].weight) and is_split(ours.state[model[0].weight]["exp_avg"])
    step(mesh, plain, theirs)
    step(mesh, model, ours)
    assert_same(list(model.parameters()), list(plain.parameters()))


def test_torch_broadcasts_into_a_meta_model(mesh):
    from torch.distributed.checkpoint import state_dict as dsd

    plain, model = mlp(mesh), tshard.shard_module(mlp(mesh).to("meta"), mesh, PLAN)
    options = dsd.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    dsd.set_model_state_dict(model, {} if dist.get_rank() else plain.state_dict(), options=options)
    assert_same(list(model.parameters()), list(plain.parameters()))
    assert is_split(model[2].weight)


@pytest.mark.parametrize("make", [nn.Parameter, lambda tensor: tensor])
def test_a_plain_tensor_takes_sharded_data(mesh, make):
    tensor, source = make(data(mesh, 2)), place(data(mesh, 5, 3), mesh, [Shard(0)])
    tensor.data = source
    source.mul_(2)
    assert_same(tensor, data(mesh, 5, 3) * 2)
    assert is_split(tensor)
    assert isinstance(tensor, nn.Parameter) == tensor.requires_grad == (make is nn.Parameter)


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return F.linear(x, weight * 2)

    @staticmethod
    def backward(ctx, gradient):
        return None, (ctx.saved_tensors[0].T @ gradient).T * 2


@pytest.mark.parametrize("before", [lambda w: w, lambda w: w.T.contiguous().T])
def test_a_plain_gradient_through_a_custom_function(mesh, before):
    def run(x):
        weight = nn.Parameter(data(mesh, 2, 3, seed=1))
        for _ in range(2):
            Project.apply(x, before(weight)).sin().sum().backward()
            assert type(weight.grad) is torch.Tensor
        return weight.grad

    assert_same(run(place(data(mesh, 5, 3), mesh, [Shard(0)])), run(data(mesh, 5, 3)))
