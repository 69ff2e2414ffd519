import copy

import pytest
import torch
from torch import nn

import tshard
from tests.oracle import assert_same, data
from tshard import events


def converted(model, gathers):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=gathers)
    return convert_to_float8_training(copy.deepcopy(model), config=config)


@pytest.mark.distributed(2)
@pytest.mark.parametrize("split", [0, None])
def test_float8_weights_travel_in_8_bits(mesh, split):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3))).to(mesh.device_type)
    plain, model = converted(model, False), converted(model, True)
    tshard.shard_module(model, mesh, local_batch=0, fully_shard=split)
    optimizers = [torch.optim.SGD(side.parameters(), 0.1) for side in (model, plain)]
    for step in range(2):
        batches = [data(mesh, 16, 32, seed=2 * step + rank).float() for rank in range(2)]
        with events.watch() as sent:
            model(batches[mesh.get_rank()]).square().mean().backward()
        sum(plain(x).square().mean() / 2 for x in batches).backward()
        assert_same(*([p.grad for p in side.parameters()] for side in (model, plain)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    gathers = [each.nbytes for each in sent if "block's parameters" in str(each.cause)]
    assert gathers == ([] if split is None else [32 * 32 // 2] * 6)
