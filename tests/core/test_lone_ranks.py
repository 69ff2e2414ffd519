"""Lines that only one rank runs: they work, or raise, and never spoil the other ranks' work."""

import copy
import io
import time
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn

import tshard
from tests.models import llama
from tests.oracle import assert_same, data, place
from tshard import RanksDisagree, Shard
from tshard.comm.mesh import mesh_of

pytestmark = pytest.mark.distributed(3)

READS = {
    "item": lambda x: x.item(),
    "format": lambda x: float(f"{x:.12f}"),
    "scaled": lambda x: (x.detach() * 4).item() / 4,
    "on the host": lambda x: x.detach().cpu().numpy().item(),
    "tolist": lambda x: x.tolist(),
}


def mlp(mesh):
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5))
    return model.to(mesh.device_type, torch.float64)


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("reader", [0, 2])
def test_one_rank_reads_a_loss_an_accuracy_and_a_norm(mesh, read, reader):
    plain = mlp(mesh)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, {}, fully_shard=0)

    def step(model, x):
        logits = model(x)
        loss, accuracy = logits.square().mean(), (logits.argmax(1) == 1).double().mean()
        loss.backward()
        return loss, accuracy, nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    for seed in range(3):
        x = data(mesh, 5, 4, seed=seed)
        expected, found = step(plain, x), step(model, place(x, mesh, [Shard(0)]))
        if mesh.get_rank() == reader:
            assert [*map(READS[read], found)] == pytest.approx([each.item() for each in expected])
    assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_one_rank_reads_a_running_total(mesh):
    x = data(mesh, 5, 4)
    sharded, total = place(x, mesh, [Shard(0)]), 0
    for step in range(1, 4):
        total += (sharded * step).mean()
        if mesh.get_rank() == 0:
            assert total.item() == pytest.approx(x.mean().item() * step * (step + 1) / 2)
    assert_same(total, x.mean() * 6)


@pytest.mark.parametrize("gather", ["full_tensor", "tolist"])
def test_a_lone_gather_raises_once_the_others_go_on(mesh, gather):
    x = data(mesh, 5, 4)
    sharded = place(x, mesh, [Shard(0)])
    if mesh.get_rank() == 1:
        with pytest.raises(RanksDisagree, match=r"test_lone_ranks.py:\d+ needs every rank"):
            getattr(sharded, gather)()
    dist.barrier()
    assert_same(sharded, x)


def test_a_lone_gather_raises_on_a_line_that_all_ran_before(mesh):
    sharded = place(data(mesh, 5, 4), mesh, [Shard(0)])
    for step in range(3):
        if step < 2 or mesh.get_rank() == 1:
            with pytest.raises(RanksDisagree) if step == 2 else nullcontext():
                sharded.full_tensor()
    dist.barrier()
    assert_same(sharded, data(mesh, 5, 4))


def test_a_lone_evaluation_of_a_trained_model_raises(mesh):
    plan = {"0.*": Shard(0), "2.weight": Shard(1)}
    model, x = tshard.shard_module(mlp(mesh).append(nn.Tanh()), mesh, plan), data(mesh, 5, 4)

    def evaluate():
        return model(x)

    for _ in range(4):
        evaluate().sum().backward()
    if mesh.get_rank() == 0:
        with pytest.raises(RanksDisagree, match="needs every rank"):
            evaluate()
    dist.barrier()


@pytest.mark.parametrize("lone_step", [1, 5, 7])
def test_a_lone_evaluation_raises_on_a_path_that_all_took_before(mesh, lone_step):
    plan = {"0.*": Shard(0), "2.weight": Shard(1)}
    model, x = tshard.shard_module(mlp(mesh).append(nn.Tanh()), mesh, plan), data(mesh, 5, 4)
    for step in range(lone_step + 1):
        model(x).sum().backward()
        is_alone = step == lone_step
        if step % 4 == 0 or (is_alone and mesh.get_rank() == 0):
            with pytest.raises(RanksDisagree) if is_alone else nullcontext():
                model(x)
    dist.barrier()


def test_steady_nested_loops_meet_nobody(mesh):
    x, weight = place(data(mesh, 5, 4), mesh, [Shard(1)]), data(mesh, 4, 4)
    meetings = mesh_of(mesh).world.watchdog.meetings
    held = []
    for _step in range(8):
        for _micro_batch in range(3):
            for _layer in range(4):
                (x @ weight).tanh()
                (x @ weight).relu()
            (x @ weight).exp()
        (x @ weight).sin()
        held.append(meetings.total())
    assert held[0] < held[3] == held[-1]


def test_a_slow_rank_is_waited_for(mesh):
    sharded = place(data(mesh, 5, 4), mesh, [Shard(0)])
    time.sleep(2.5 * (mesh.get_rank() == 2))  # The others ask where it is after a second.
    assert sharded.tolist() == data(mesh, 5, 4).tolist()


def test_one_rank_saves_a_replicated_model_and_its_optimizer(mesh):
    model = tshard.shard_module(mlp(mesh), mesh, local_batch=0)
    optimizer = torch.optim.Adam(model.parameters())
    model(data(mesh, 2, 4, seed=mesh.get_rank())).sum().backward()
    optimizer.step()
    expected = tshard.full_state_dict(model)
    if mesh.get_rank() == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        weights, moments = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        found = [*weights.values(), *moments["state"][0].values()]
        assert {type(tensor) for tensor in found} == {torch.Tensor}
        torch.testing.assert_close(dict(weights), dict(expected))
        stored = safetensors.torch.save(dict(model.state_dict()))
        torch.testing.assert_close(safetensors.torch.load(stored), dict(expected))


def test_one_rank_saves_a_replicated_pretrained_model(mesh, tmp_path):
    plain = llama(num_hidden_layers=1)
    model = tshard.shard_module(copy.deepcopy(plain).to(mesh.device_type), mesh, local_batch=0)
    if mesh.get_rank() == 0:
        model.save_pretrained(tmp_path)
        found = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
        torch.testing.assert_close(found.state_dict(), plain.state_dict())


def test_no_rank_saves_shards_as_if_they_were_whole(mesh, tmp_path):
    model = llama(num_hidden_layers=1).to(mesh.device_type)
    tshard.shard_module(model, mesh, local_batch=0, fully_shard=0)
    if mesh.get_rank() == 0:
        with pytest.raises(TypeError, match="save_checkpoint"):
            torch.save(model.state_dict(), io.BytesIO())
        with pytest.raises(RanksDisagree, match="every rank"):
            model.save_pretrained(tmp_path)
    dist.barrier()
