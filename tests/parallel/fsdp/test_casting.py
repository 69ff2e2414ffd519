"""`param_dtype` changes the weights' precision, and nothing else."""

import copy
import dataclasses

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import tshard
from tests.models import llama, whole
from tests.oracle import assert_same, data
from tshard import Shard

pytestmark = pytest.mark.distributed(2)
BF16 = torch.bfloat16
NARROW = {"local_batch": 0, "fully_shard": 0, "param_dtype": BF16}
ROUGHLY = {"rtol": 0.03, "atol": 0.03}


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    times: torch.Tensor


class Block(nn.Module):
    """`cast` is what a model that was converted as a whole would have to do itself."""

    def __init__(self, is_checkpointed):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 8), nn.Linear(8, 6)
        self.is_checkpointed, self.converted = is_checkpointed, False

    def cast(self, x):
        return x.to(BF16) if self.converted else x

    def mix(self, x):
        return self.down(self.up(self.norm(self.cast(x))).tanh())

    def forward(self, x, times, shared):
        waves = (times[:, None] * torch.linspace(0.1, 1, 8, device=x.device)).sin()
        x = x + self.cast(waves) @ self.down.weight.t() + shared.get("last", 0)
        mixed = (
            checkpoint(self.mix, x, use_reentrant=False) if self.is_checkpointed else self.mix(x)
        )
        shared["last"] = mixed
        return x + mixed


class Denoiser(nn.Module):
    def __init__(self, is_checkpointed):
        super().__init__()
        self.blocks = nn.ModuleList(Block(is_checkpointed) for _ in range(2))
        self.scale = nn.Parameter(torch.eye(6))

    def forward(self, batch):
        x, shared = self.blocks[0].cast(batch.x).mm(self.scale), {}
        for block in self.blocks:
            x = block(x, batch.times, shared)
        return x


@pytest.mark.parametrize("how", ["plain", "checkpointed", "compiled", "tensor parallel"])
def test_a_float_is_cast_where_it_meets_a_weight(mesh, how):
    model = Denoiser(how == "checkpointed").to(mesh.device_type)
    converted = copy.deepcopy(model).to(BF16)
    for block in converted.blocks:
        block.converted = True
    if how == "tensor parallel":
        plan = {"*.up.*": Shard(0), "*.down.weight": Shard(1)}
        tshard.shard_module(model, mesh, plan, param_dtype=BF16)
    else:
        tshard.shard_module(model, mesh, **NARROW)
    for block in model.blocks if how == "compiled" else ():
        block.compile(backend="aot_eager")
    times = torch.tensor([937.0, 833.0, 998.4], device=mesh.device_type)
    batch = Batch(data(mesh, 3, 6).float(), times)
    found, expected = model(batch), converted(batch)
    assert_same(found.detach(), expected.detach(), **ROUGHLY if how == "tensor parallel" else {})
    assert type(whole(found)) is torch.Tensor
    found.float().mean().backward(), expected.float().mean().backward()
    for ours, theirs in zip(model.parameters(), converted.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad.float(), **ROUGHLY)


def test_a_model_without_other_floats_sees_plain_weights(mesh):
    model, seen = tshard.shard_module(llama().to(mesh.device_type), mesh, **NARROW), []
    layer = model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda *_: seen.append((type(layer.weight), layer.weight.dtype)))
    model(torch.tensor([[3, 4]], device=mesh.device_type))
    assert seen == [(torch.Tensor, BF16)]


def test_batch_norm_and_recurrent_layers(mesh):
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.GRU(6, 4)).to(mesh.device_type)
    plain, x = copy.deepcopy(model), data(mesh, 5, 6).float()
    found, _ = tshard.shard_module(model, mesh, **NARROW)(x)
    assert_same(found.detach().float(), plain(x)[0].detach(), **ROUGHLY)
    assert_same(model[1].running_var, plain[1].running_var, **ROUGHLY)
    recurrent = tshard.shard_module(nn.LSTM(6, 4).to(mesh.device_type), mesh, **NARROW)
    assert recurrent(x)[0].dtype is BF16


def test_what_transformers_keeps_in_float32_stays_so(mesh):
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 2, "vocab_size": 9}
    model, seen = hf.T5EncoderModel(hf.T5Config(**sizes)).to(mesh.device_type), []
    tshard.shard_module(model, mesh, **NARROW | {"param_dtype": torch.float16})
    mlp = model.encoder.block[0].layer[1].DenseReluDense
    mlp.register_forward_hook(lambda *_: seen.extend([mlp.wi.weight.dtype, mlp.wo.weight.dtype]))
    model(torch.tensor([[3, 4]], device=mesh.device_type)).last_hidden_state.sum().backward()
    assert seen == [torch.float16, torch.float32]


def test_inner_calls_keep_their_precision(mesh):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3))).to(mesh.device_type)
    (first, second, third), x = copy.deepcopy(model), data(mesh, 3, 6).float()
    tshard.shard_module(model[1], mesh, **NARROW)
    tshard.shard_module(model, mesh, local_batch=0)
    assert [layer.weight.placements[0].is_shard() for layer in model] == [False, True, False]
    assert_same(model(x).detach(), third(second.to(BF16)(first(x).to(BF16)).float()).detach())


def test_the_precision_outlasts_to_empty(mesh):
    model = tshard.shard_module(nn.Linear(6, 6, device="meta"), mesh, **NARROW)
    model.to_empty(device=mesh.device_type).reset_parameters()
    assert model(data(mesh, 3, 6).float()).dtype is BF16
