"""Context, expert and spatial parallel, and Muon, on CUDA's code paths."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import tshard
from tests.cuda.support import BF16, LocalOps, both_ways, collectives, logged, put, tokens
from tshard import Shard

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.parametrize("mesh", ["nccl"], indirect=True),
]


@pytest.mark.parametrize("back_end", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("heads", [1, 8])
def test_attention_by_position_stays_on_the_fused_kernel(mesh, back_end, heads):
    """One head takes the chunked all-gather, and eight take Ulysses."""
    q, k, v = (put(mesh, (1, heads, 4096, 64), 2) for _ in "qkv")
    attend = both_ways(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True))
    with sdpa_kernel(getattr(SDPBackend, f"{back_end.upper()}_ATTENTION")), LocalOps() as ops:
        assert not logged(attend, "sync")
    kernel = f"_scaled_dot_product_{back_end}_attention"
    assert {name for name in ops.names if "attention" in name} == {kernel, f"{kernel}_backward"}
    assert "bmm" not in ops.names and q.grad.placements == (Shard(2),)
    if heads == 1:  # The first piece is on its way before any block is computed.
        assert ops.names.index("_allgather_base_") < ops.names.index(kernel)


def mixture(mesh):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 100, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
    return tshard.shard_module(model.to("cuda", BF16), mesh, {"*.experts.*": Shard(0)})


def test_tokens_travel_to_their_experts_with_one_wait_for_the_device(mesh, monkeypatch):
    experts, usual = mixture(mesh).model.layers[0].mlp.experts, torch.Tensor.tolist
    # The double has no values: say that each of the two ranks sends and gets 8 tokens.
    monkeypatch.setattr(torch.Tensor, "tolist", lambda counts: usual(counts) and [[8, 8]] * 2)
    x, weights, chosen = put(mesh, (16, 64), 0), put(mesh, (16, 2), 0), tokens(16).t().contiguous()
    step = both_ways(lambda: experts(x, chosen, weights))
    step()
    assert len(logged(step, "sync")) == 1
    sent = [size for name, size in collectives(step) if name == "send"]
    assert sent.count(8 * 64 * 2) == 4 * 2 and experts.down_proj.grad.placements == (Shard(0),)


def test_sharded_experts_run_in_a_graph(mesh):
    experts = mixture(mesh).model.layers[0].mlp.experts.requires_grad_(False)
    x, weights = (put(mesh, shape, 0, grad=False) for shape in [(16, 64), (16, 2)])
    chosen = tokens(16).t().contiguous()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert experts(x, chosen, weights).full_tensor().shape == x.shape


def test_a_convolution_sends_one_row_each_way(mesh):
    image, weight = put(mesh, (2, 8, 64, 32), 2), torch.empty(8, 8, 3, 3, device="cuda", dtype=BF16)
    sent = collectives(both_ways(lambda: F.conv2d(image, weight, padding=1)))
    assert {size for _, size in sent} - {0} == {2 * 8 * 32 * 2}


def test_muon_never_waits_for_the_device(mesh):
    weights = [put(mesh, (64, 32), dim % 2) for dim in range(4)]
    optimizer = torch.optim.Muon(weights)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert not logged(optimizer.step, "sync")
    assert {name for name, _ in collectives(optimizer.step)} == {"send", "recv"}
