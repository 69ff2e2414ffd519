"""Ops that only CUDA reaches stay sharded."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tshard
from tests import operators
from tests.cuda.support import BF16, both_ways, collectives, put
from tshard import Partial, Shard

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.parametrize("mesh", ["nccl"], indirect=True),
]

FP32, FP8 = torch.float32, torch.float8_e4m3fn


@pytest.mark.parametrize("back_end", ["FLASH", "EFFICIENT", "CUDNN"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dropout", [0.0, 0.125])  # cuDNN takes only sixteenths.
def test_attention(mesh, back_end, dim, dropout):
    q, k, v = (put(mesh, (4, 8, 128, 64), dim) for _ in "qkv")
    attend = both_ways(lambda: F.scaled_dot_product_attention(q, k, v, dropout_p=dropout))
    with sdpa_kernel(getattr(SDPBackend, f"{back_end}_ATTENTION")):
        assert not collectives(attend)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(
    ("left", "right", "result"), [(0, None, Shard(0)), (None, 0, Shard(1)), (1, 1, Partial())]
)
def test_fp8_products(mesh, version, by_row, left, right, result):
    a, b = put(mesh, (32, 64), left, FP8, False), put(mesh, (128, 64), right, FP8, False).t()
    one, other = (torch.ones(s if by_row else (), device="cuda") for s in [(32, 1), (1, 128)])
    recipe = F.ScalingType.RowWise if by_row else F.ScalingType.TensorWise

    def multiply():
        if version == 1:
            product = torch._scaled_mm(a, b, one, other, out_dtype=BF16)
        else:
            product = F.scaled_mm(a, b, one, recipe, other, recipe)
        assert product.placements[0].is_partial() or product.placements[0].is_shard(result.dim)

    assert not collectives(multiply)


def test_a_product_with_its_activation(mesh):
    a, b = put(mesh, (32, 64), None, grad=False), put(mesh, (128, 64), 0, grad=False).t()
    assert not collectives(lambda: torch._addmm_activation(b[0], a, b))


def test_cudnns_grid_sampler(mesh):
    image, grid = put(mesh, (8, 4, 16, 16), 0, FP32), put(mesh, (8, 4, 4, 2), 0, FP32)
    assert not collectives(both_ways(lambda: F.grid_sample(image, grid, align_corners=True)))


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM])
def test_recurrent_layers(mesh, kind):
    is_cell = issubclass(kind, nn.RNNCellBase)
    with torch.backends.cudnn.flags(enabled=False):  # The double cannot lay out its weights.
        layer = tshard.shard_module(kind(16, 16).cuda(), mesh, {})
    x = put(mesh, (8, 16), 0, FP32) if is_cell else put(mesh, (3, 8, 16), 1, FP32)
    assert not collectives(both_ways(lambda: layer(x) if kind is nn.GRUCell else layer(x)[0]))


@pytest.mark.parametrize(
    ("dtype", "part"),
    [(FP32, "nn.functional"), *(pytest.param(d, "", marks=pytest.mark.slow) for d in (FP32, BF16))],
)
def test_no_operator_gathers_that_stays_sharded_on_a_cpu(mesh, monkeypatch, dtype, part):
    monkeypatch.setenv("TSHARD_KERNELS", "torch")  # Nothing to compile.
    # Torch's kernel reads sizes back from the device, so here it fails at random on plain tensors.
    lost, tried = operators.lost(mesh, dtype, part, without={"matrix_exp"})
    if dtype is BF16:  # A tiny sample may then take fewer bytes than its fp32 row statistics.
        lost = {name: gathered for name, (_, gathered) in lost.items() if gathered}
    assert not lost and tried > 60
