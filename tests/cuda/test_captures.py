"""What a CUDA graph holds, and what is left to the host. tests/gpu checks the values."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers

import tshard
from tests.cuda.support import collectives, llama, logged, mlp, put, tokens
from tshard import Shard

pytestmark = pytest.mark.filterwarnings("ignore")


def capturing(step, graph=None):
    def run():
        with torch.cuda.graph(graph or torch.cuda.CUDAGraph()):
            return step()

    return run


@torch.no_grad()
def test_each_replays_sum_is_reduced_once(mesh):
    model, x, graph = mlp(mesh), torch.ones(8, 64, device="cuda"), torch.cuda.CUDAGraph()
    model(x).full_tensor()
    y = capturing(lambda: model(x), graph)()
    for _ in range(3):
        graph.replay()
        assert [len(collectives(y.relu)) for _ in range(2)] == [1, 0]


FIRST_USE = """
import torch, torch.distributed as dist
from tests.cuda.support import LoneStore, collectives
from torch.distributed.device_mesh import init_device_mesh
from tshard import Partial, ShardedTensor
from tshard.patches import PATCHES

store = LoneStore()
dist.init_process_group("nccl", store=store, rank=0, world_size=2)
mesh = init_device_mesh("cuda", (2,))
term, graph = torch.ones(8, 64, device="cuda"), torch.cuda.CUDAGraph()
assert not any(patch.is_applied for patch in PATCHES)
with torch.cuda.graph(graph):
    y = ShardedTensor.from_local(2 * term, mesh, [Partial()], shape=(8, 64), stride=(64, 1))
for _ in range(3):
    graph.replay()
    assert [len(collectives(y.relu)) for _ in range(2)] == [1, 0]
"""


def test_the_first_use_may_be_inside_a_capture():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)


def test_no_graph_relies_on_anothers_upload(mesh):
    x = put(mesh, (18, 64), 1, grad=False)
    x.sum().item()
    first, second = (logged(capturing(x.full_tensor), "copy p", "kernel") for _ in range(2))
    assert first == second and not any(line.startswith("copy") for line in first)


@pytest.mark.parametrize(
    "draw",
    [F.dropout, torch.rand_like, lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)],
)
def test_random_ops_are_captured_and_each_replay_moves_the_generator(mesh, draw):
    x, graph = put(mesh, (4, 2, 64, 64), 0, grad=False), torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[x.device.index]
    draw(x)
    assert not collectives(capturing(lambda: draw(x), graph))
    offsets = [(graph.replay(), generator.get_offset())[1] for _ in range(3)]
    assert offsets[0] < offsets[1] < offsets[2]


def test_a_training_step_holds_its_reduction(mesh):
    model = tshard.shard_module(torch.nn.Linear(64, 64).cuda(), mesh, {})
    x = put(mesh, (8, 64), 0, torch.float32, False)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    for _ in range(2):  # The first calls also compare the ranks.
        step()
    gradients = [("all_reduce", 4 * 65 * 64)]
    assert collectives(capturing(step)) == gradients
    assert collectives(step) == [("all_reduce", 4), *gradients]  # One rank may read the loss.


@pytest.fixture
def decode(mesh):
    model = llama().eval().requires_grad_(False)
    tshard.shard_module(model, mesh, {**model.tp_plan, "*.embed_tokens.weight": Shard(0)})
    cache, token = transformers.StaticCache(config=model.config, max_cache_len=64), tokens(1)
    model(tokens(16), past_key_values=cache)
    assert {layer.keys.placements for layer in cache.layers} == {(Shard(1),)}
    return model, lambda forward: forward(token, past_key_values=cache).logits


def test_decoding_with_a_static_cache_sends_only_sums(decode):
    model, step = decode
    assert collectives(capturing(lambda: step(model))) == [("all_reduce", 2 * 256 * 2)] * 5


@pytest.mark.parametrize("mesh", ["nccl"], indirect=True)
@torch.no_grad()
def test_reduce_overhead_leaves_only_a_replay(mesh):
    model, x = mlp(mesh).append(torch.nn.ReLU()), torch.ones(8, 64, device="cuda")
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    calls = [logged(lambda: compiled(x), "nccl ", "replay", "sync") for _ in range(4)]
    assert calls[-1] == ["replay"]


@pytest.mark.slow
@torch.no_grad()
def test_reduce_overhead_writes_the_cache_in_place(decode):
    model, step = decode
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    calls = [logged(lambda: step(compiled), "nccl ", "replay", "sync") for _ in range(4)]
    assert calls[-1] == ["replay"]
