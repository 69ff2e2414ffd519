"""torchao's formats stay quantised as shards, or say why they cannot."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tshard
from tests.oracle import assert_same, data
from tshard import Shard

pytestmark = [pytest.mark.distributed(3), pytest.mark.filterwarnings("ignore")]


def quantised(mesh, config, seed=0, **options):
    from torchao import quantization

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 16)).to(mesh.device_type)
    quantization.quantize_(model, getattr(quantization, config)(**options))
    return model


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_weights_stay_quantised(mesh, config, tmp_path):
    plain, model = quantised(mesh, config), quantised(mesh, config, seed=dist.get_rank())
    tshard.shard_module(model, mesh, {"0.*": Shard(0), "2.weight": Shard(1)})
    inputs = [data(mesh, 2, 5, 32).float().requires_grad_() for _ in range(2)]
    outputs = [each(x) for each, x in zip((model, plain), inputs, strict=True)]
    for output in outputs:
        output.sin().sum().backward()
    assert_same([outputs[0], inputs[0].grad], [outputs[1], inputs[1].grad])
    shard = model[0].weight.to_local()
    assert (
        type(shard) is type(plain[0].weight) and shard.qdata.untyped_storage().nbytes() <= 22 * 32
    )
    assert_same(model[2].weight, plain[2].weight.dequantize())
    with pytest.raises(TypeError, match=r"cannot write to the .*8Tensor"):
        model[0].weight.detach().zero_()
    with pytest.raises(tshard.CheckpointError, match=r"0.weight is the .*8Tensor"):
        tshard.save_checkpoint(tmp_path, model)


def test_a_cut_that_would_change_the_numbers_is_refused(mesh):
    model = quantised(mesh, "Int8DynamicActivationInt8WeightConfig")
    with pytest.raises(ValueError, match=r"Int8Tensor cannot be cut .* its largest feature"):
        tshard.shard_module(model, mesh, {"2.weight": Shard(1)})
    model = quantised(mesh, "Int8WeightOnlyConfig")
    with pytest.raises(ValueError, match="several parts"):
        tshard.shard_module(model, mesh, {"0.weight": Shard(0, groups=2)})
