"""torch's pipelines, with stages that tshard shards, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import tshard
from tests.oracle import assert_same, data
from tshard import Shard

LAYERS, MICRO = 4, 4
OPTIONS = {
    "tensor": {"plan": {"*.0.*": Shard(0), "*.2.weight": Shard(1)}},
    "cut results": {"plan": {"*.2.*": Shard(0)}},
    "fully sharded": {"fully_shard": 0, "local_batch": 0},
    "replicated": {"local_batch": 0},
    "joined": {"plan": {}, "fully_shard": 0},
}
FREES_NODES = pytest.mark.xfail(
    torch.__version__ < "2.13", reason="torch frees a custom Function's node between the two halves"
)


class Layers(nn.ModuleDict):
    """A stage keeps the names that its layers have in the whole model."""

    def __init__(self, stage=0, stages=1):
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)) for _ in range(LAYERS)]
        own = torch.arange(LAYERS).chunk(stages)[stage].tolist()
        super().__init__({f"layer{i}": layers[i].double() for i in own})

    def forward(self, x):
        for layer in self.values():
            x = layer(x)
        return x


def optimizer_of(model):
    return torch.optim.Adam(model.parameters(), 0.1, eps=0.1)


def alone(mesh, steps):
    model = Layers().to(mesh.device_type)
    optimizer = optimizer_of(model)
    for step in range(steps):
        x = data(mesh, 16, 6, seed=step)
        nn.functional.mse_loss(model(x), x.cos()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def stage_on(mesh, kind):
    model = Layers(mesh.get_local_rank("pp"), mesh.size(0)).to(mesh.device_type)
    return tshard.shard_module(model, mesh["inner"], **OPTIONS[kind])


def train(mesh, model, optimizer, kind, steps, schedule=pipelining.Schedule1F1B):
    index, device = mesh.get_local_rank("pp"), next(model.parameters()).device
    stage = pipelining.PipelineStage(model, index, mesh.size(0), device, group=mesh.get_group("pp"))
    stages = stage if schedule is pipelining.Schedule1F1B else [stage]
    run = schedule(stages, MICRO, nn.functional.mse_loss)
    for step in steps:
        x = data(mesh, 16, 6, seed=step)
        x = x.chunk(mesh.size(1))[mesh.get_local_rank(1)] if "local_batch" in OPTIONS[kind] else x
        run.step(*[x] * stage.is_first, **{"target": x.cos()} if stage.is_last else {})
        optimizer.step()
        optimizer.zero_grad()


def assert_as_alone(mesh, model, steps):
    expected = alone(mesh, steps).state_dict()
    for name, parameter in model.named_parameters():
        assert_same(parameter.detach(), expected[name], name)


@pytest.mark.distributed((2, 2), names=("pp", "inner"), timeout=40)
@pytest.mark.parametrize("kind", OPTIONS)
def test_one_forward_one_backward(mesh, kind):
    model = stage_on(mesh, kind)
    train(mesh, model, optimizer_of(model), kind, range(2))
    assert_as_alone(mesh, model, 2)


@pytest.mark.distributed((2, 2), names=("pp", "inner"), timeout=40)
@pytest.mark.parametrize("kind", ["tensor", pytest.param("fully sharded", marks=FREES_NODES)])
def test_a_schedule_that_splits_backward(mesh, kind):
    model = stage_on(mesh, kind)
    train(
        mesh, model, optimizer_of(model), kind, range(2), pipelining.ScheduleInterleavedZeroBubble
    )
    assert_as_alone(mesh, model, 2)


@pytest.mark.distributed((2, 2), names=("pp", "inner"), timeout=40)
def test_one_checkpoint_loads_on_other_stages(mesh, tmp_path):
    model = stage_on(mesh, "fully sharded")
    train(mesh, model, optimizer := optimizer_of(model), "fully sharded", [0])
    tshard.save_checkpoint(tmp_path, model, optimizer)
    four = tshard.init_device_mesh(mesh.device_type, (4, 1), mesh_dim_names=("pp", "inner"))
    model = stage_on(four, "tensor")
    tshard.load_checkpoint(tmp_path, model, optimizer := optimizer_of(model))
    train(four, model, optimizer, "tensor", [1])
    assert_as_alone(mesh, model, 2)
    tshard.load_checkpoint(tmp_path, whole := Layers().to(mesh.device_type), optimizer_of(whole))
    assert_as_alone(mesh, whole, 1)
    with pytest.raises(tshard.CheckpointError, match="which the model lacks"):
        tshard.load_checkpoint(tmp_path, Layers(0, 2))


@pytest.mark.distributed((2, 2), names=("pp", "inner"), timeout=40)
def test_stages_that_use_one_name_for_two_weights_are_refused(mesh, tmp_path):
    torch.manual_seed(dist.get_rank())
    model = tshard.shard_module(nn.Linear(4, 4), mesh["inner"], {"weight": Shard(0)})
    with pytest.raises(tshard.CheckpointError, match="names that they have in the whole model"):
        tshard.save_checkpoint(tmp_path, model)


@pytest.mark.distributed((2, 2), names=("pp", "inner"), timeout=40)
@pytest.mark.parametrize("kind", ["tensor", "fully sharded"])
def test_gradients_are_clipped_by_the_norm_of_all_stages(mesh, kind):
    """The manual's recipe."""
    model, plain, x = stage_on(mesh, kind), Layers().to(mesh.device_type), data(mesh, 16, 6)
    nn.functional.mse_loss(plain(x), x.cos()).backward()
    nn.utils.clip_grad_norm_(plain.parameters(), 0.01)
    optimizer_of(plain).step()

    def clip(*_):
        gradients = [parameter.grad for parameter in model.parameters()]
        squared = nn.utils.get_total_norm(gradients).full_tensor() ** 2
        dist.all_reduce(squared, group=mesh.get_group("pp"))
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, squared.sqrt())

    optimizer = optimizer_of(model)
    optimizer.register_step_pre_hook(clip)
    train(mesh, model, optimizer, kind, range(1))
    for name, parameter in model.named_parameters():
        assert_same(parameter.detach(), plain.state_dict()[name], name)
