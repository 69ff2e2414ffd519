"""NCCL, streams, addresses and generators are used as a hand-written model uses them."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl

import tshard
from tests.cuda.support import BF16, collectives, llama, logged, mlp, put, tokens
from tshard import Partial, Replicate, Shard, ShardedTensor
from tshard.kernels import tuning


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_products_travel_in_16_bits(mesh, dtype):
    model, ids = llama(dtype), tokens()
    plan = {name: style for name, style in model.tp_plan.items() if ".layers." in name}
    tshard.shard_module(model, mesh, plan)

    def step():
        with torch.autocast("cuda", BF16, enabled=dtype != BF16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()

    for _ in range(2):  # The first calls also compare the ranks' inputs.
        step()
    assert collectives(step) == [("all_reduce", ids.numel() * 256 * 2)] * 8


def test_results_reach_the_host(mesh):
    model, x = mlp(mesh).requires_grad_(False), torch.ones(8, 64, device="cuda")
    assert isinstance(model(x).sum().cpu().item(), float)
    assert model(x).cpu().numpy().shape == (8, 64)
    assert len(model[0].weight.cpu().tolist()) == 128


def test_a_scatter_is_nccls_own(mesh):
    x = ShardedTensor.from_local(torch.ones(64, 64, device="cuda"), mesh, [Partial()])
    assert collectives(lambda: x.redistribute(mesh, [Shard(0)])) == [("reduce_scatter", 8192)]


def test_an_awaited_collective_stays_on_its_stream(mesh):
    x, plain = put(mesh, (8, 64), 0), torch.ones(8, device="cuda")
    x.full_tensor()
    assert logged(x.full_tensor, "nccl ")[0].endswith("default")
    waits = [logged(f, "stream_wait") for f in (x.full_tensor, lambda: dist.all_reduce(plain))]
    assert len(waits[0]) <= len(waits[1])


@triton.jit
def clear(pointer):
    tl.store(pointer, 0.0)


def test_a_users_kernel_is_refused_a_sharded_tensor(mesh):
    x = put(mesh, (8, 64), 0)
    with pytest.raises(TypeError, match=r"to_local\(\) or full_tensor"):
        clear[(1,)](x)
    assert x.data_ptr() not in (0, x.to_local().data_ptr())
    assert not hasattr(x, "__cuda_array_interface__")


def test_a_users_kernel_gets_the_total_of_a_pending_sum(mesh):
    terms = put(mesh, (8, 64), 0).sum(0)
    flat = terms.view(-1)
    clear[(1,)](flat)
    assert terms.placements == (Replicate(),)
    assert flat.data_ptr() == terms.to_local().data_ptr()


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("draw", [F.dropout, torch.rand_like, torch.randn_like])
def test_the_generator_advances_as_on_one_device(mesh, dtype, draw):
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    for size in (1000, 2**20, 3 * 2**20, 2**24):
        offsets = []
        for x in (torch.empty(size, dtype=dtype, device="cuda"), put(mesh, (size,), 0, dtype)):
            torch.manual_seed(0)
            draw(x)
            offsets.append(generator.get_offset())
        assert offsets[0] == offsets[1], size


def test_a_choice_is_timed_once_and_never_in_a_capture(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(tuning, "_milliseconds", lambda way: way())
    timed, x = [], torch.ones(1, device="cuda")
    ways = {"slow": lambda: timed.append(1) or 2.0, "quick": lambda: timed.append(1) or 1.0}
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert (tuning.fastest("a problem", ways, x.device), timed) == ("slow", [])
    for _ in range(2):
        assert tuning.fastest("a problem", ways, x.device) == "quick"
        tuning._chosen.clear()  # As in a new process.
    assert len(timed) == 2

    monkeypatch.setattr(tuning, "_MOST_CHOICES", 1)
    for problem in ("a problem", "another", "a problem"):
        assert tuning.fastest(problem, ways, x.device) == "quick"
    assert (len(tuning._chosen), len(timed)) == (1, 4)  # The dropped choice came back from disk.
