"""CUDA graphs and CUDA's own ops give one device's values. `make test-gpu` runs these."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tshard
from tests.oracle import assert_same, data, place, whole, with_gradients
from tshard import Replicate, Shard
from tshard.tools.techniques import capture

pytestmark = [pytest.mark.distributed(2), pytest.mark.filterwarnings("ignore")]

PLAN = {"0.*": Shard(0), "2.weight": Shard(1)}
CLOSE = {"atol": 1e-4, "rtol": 1e-3}


def twins(mesh, plan=PLAN):
    single = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).cuda()
    return single, tshard.shard_module(copy.deepcopy(single), mesh, plan)


def floats(mesh, *shape, seed=0):
    return data(mesh, *shape, seed=seed, dtype=torch.float32)


@torch.no_grad()
def test_a_pending_sum_is_read_after_each_replay(mesh):
    (single, sharded), x = twins(mesh), floats(mesh, 8, 64)
    graph, y = capture(lambda: sharded(x))
    for seed in range(3):
        x.copy_(floats(mesh, 8, 64, seed=seed))
        graph.replay()
        assert_same(y.relu(), single(x).relu(), **CLOSE)


def test_the_second_graph_of_a_move_may_be_replayed_first(mesh):
    x = floats(mesh, 12, 40)
    sharded = place(x, mesh, [Shard(1)])
    sharded.sum().item()  # NCCL cannot set itself up in a capture.
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(sharded.full_tensor())
    graphs[1].replay()
    assert_same(results[1], x)


@pytest.mark.parametrize(
    "draw", [lambda x: F.dropout(x, 0.5), torch.rand_like], ids=["drop", "fill"]
)
def test_each_replay_draws_what_one_device_does(mesh, draw):
    x, found = torch.ones(64, 64, device="cuda"), []
    for tensor in (x, place(x, mesh, [Shard(1)])):
        graph, y = capture(lambda tensor=tensor: draw(tensor))
        torch.manual_seed(0)
        found.append([(graph.replay(), whole(y).clone())[1] for _ in range(3)])
    assert_same(*found)


@pytest.mark.parametrize("technique", ["tensor", "data"])
def test_a_training_step(mesh, technique):
    models, x = twins(mesh, PLAN if technique == "tensor" else {}), floats(mesh, 8, 64)
    inputs = x, x if technique == "tensor" else place(x, mesh, [Shard(0)])
    for model, batch in zip(models, inputs, strict=True):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, capturable=True)

        def step(model=model, batch=batch, optimizer=optimizer):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        graph, _ = capture(step)
        for _ in range(3):
            graph.replay()
    assert_same(*([*model.parameters()] for model in models), **CLOSE)


@pytest.mark.parametrize("way", ["graph", "reduce-overhead"])
@torch.no_grad()
def test_decoding_with_a_static_cache(mesh, way):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 128}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)
    single = transformers.LlamaForCausalLM(config).cuda().eval()
    sharded = tshard.shard_module(copy.deepcopy(single), mesh, single.tp_plan)
    token, found = torch.tensor([[3], [5]]).cuda(), []
    for model in (single, sharded):
        cache = transformers.StaticCache(config=config, max_cache_len=32)
        model(torch.tensor([[1, 2], [4, 6]]).cuda(), past_key_values=cache)
        compiles = way == "reduce-overhead" and model is sharded
        forward = torch.compile(model, mode=way, fullgraph=True) if compiles else model

        def step(forward=forward, cache=cache):
            return forward(token, past_key_values=cache).logits

        if way == "graph":
            graph, logits = capture(step)
            found.append([(graph.replay(), whole(logits).clone())[1] for _ in range(4)])
        else:
            found.append([whole(step()).clone() for _ in range(4)])
    assert cache.layers[0].keys.placements == (Shard(1),)
    assert_same(*found, **CLOSE)


@pytest.mark.parametrize("back_end", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_attention_with_dropout_by_sample(mesh, back_end):
    @with_gradients
    def attend(x):
        torch.manual_seed(0)
        with sdpa_kernel(getattr(SDPBackend, back_end)):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.25)

    x = data(mesh, 4, 2, 64, 32, dtype=torch.bfloat16)
    assert_same(attend(place(x, mesh, [Shard(0)])), attend(x), atol=0.1, rtol=0.1)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_fused_cells(mesh, kind):
    single, x = kind(16, 16).cuda(), floats(mesh, 5, 16)
    sharded, found = tshard.shard_module(copy.deepcopy(single), mesh, {}), []
    for cell, batch in [(single, x), (sharded, place(x, mesh, [Shard(0)]))]:
        state = cell(batch)[0] if kind is nn.LSTMCell else cell(batch)
        state.sin().sum().backward()
        found.append([state, *(parameter.grad for parameter in cell.parameters())])
    assert_same(*found, **CLOSE)


@pytest.mark.parametrize("dims", [(0, None), (None, 1), (1, 0)], ids=["m", "n", "k"])
@pytest.mark.parametrize("by_row", [False, True])
def test_fp8_products(mesh, dims, by_row):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU lacks fp8 products with these scales")
    a, b = floats(mesh, 32, 64), floats(mesh, 96, 64, seed=1).t()
    scales = [floats(mesh, *(s if by_row else ())).abs() for s in [(32, 1), (1, 96)]]

    def product(a, b):
        fp8 = torch.float8_e4m3fn
        return torch._scaled_mm(a.to(fp8), b.to(fp8), *scales, out_dtype=torch.bfloat16)

    layouts = [[Replicate() if dim is None else Shard(dim)] for dim in dims]
    actual = product(place(a, mesh, layouts[0]), place(b, mesh, layouts[1]))
    assert actual.placements != (Replicate(),)
    assert_same(actual, product(a, b), atol=0.5, rtol=0.05)
