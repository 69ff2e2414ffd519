"""Bad input gets one clear error on every rank, and the mesh works afterwards."""

import gc
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import tshard
from tests.oracle import assert_same, data, place
from tshard import (
    Partial,
    RanksDisagree,
    Replicate,
    Shard,
    ShardedTensor,
    distribute_tensor,
    events,
)


@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ([Shard(0), Shard(1)], "2 placements.*one per mesh axis"),
        ([Shard(2)], "out of range"),
        ([Shard(0, groups=3)], "3 divides, not 4"),
        (["rows"], "not a placement"),
    ],
)
def test_bad_placements(mesh, placements, message):
    whole = data(mesh, 4, 2)
    x = place(whole, mesh, [Shard(0)])
    for call in (
        lambda: distribute_tensor(whole, mesh, placements),
        lambda: x.redistribute(mesh, placements),
        lambda: ShardedTensor.from_local(whole, mesh, placements, shape=(4, 2)),
        lambda: tshard.zeros(4, 2, device_mesh=mesh, placements=placements),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert_same(x, whole)


@pytest.mark.distributed(3)
def test_ranks_that_pass_different_things(mesh):
    is_odd_one = mesh.get_rank() == 2
    for odd in (data(mesh, 2, 4), data(mesh, 8), data(mesh, 4, 2).float()):
        with pytest.raises(RanksDisagree, match=r"ranks \[0, 1\] have.*ranks \[2\] have"):
            distribute_tensor(odd if is_odd_one else data(mesh, 4, 2), mesh, [Shard(1)])
    piece = data(mesh, [1, 3, 2][mesh.get_rank()], 2)
    with pytest.raises(ValueError, match=r"torch\.chunk"):
        ShardedTensor.from_local(piece, mesh, [Shard(0)], run_check=True)


@pytest.mark.distributed(2)
def test_unrelated_meshes(mesh):
    other = tshard.DeviceMesh(mesh.device_type, [1, 0])
    x, y = place(data(mesh, 4), mesh, [Shard(0)]), place(data(mesh, 4), other, [Shard(0)])
    with pytest.raises(ValueError, match=r"aten\.add.*unrelated meshes"):
        x + y
    with pytest.raises(ValueError, match="unrelated"):
        x.redistribute(other, [Replicate()])
    assert_same(y, x)


@pytest.mark.distributed(3)
def test_invalid_calls_fail_before_communicating(mesh):
    x, y = place(data(mesh, 4, 2), mesh, [Shard(0)]), place(data(mesh, 3, 4), mesh, [Partial()])
    with events.watch() as seen:
        with pytest.raises(RuntimeError, match=r"(?s)cannot be multiplied.*aten\.mm.*S\(0\)"):
            x @ y
        with pytest.raises(IndexError):
            x.sum(5)
    assert not seen


@pytest.mark.distributed(3)
@pytest.mark.parametrize("bad", [4, -1])
def test_an_index_outside_a_sharded_table(mesh, bad):
    if mesh.device_type != "cpu":
        pytest.skip("a device assert ends the process, as it does in torch")
    for dim in (0, 1):
        table = place(data(mesh, 4, 2), mesh, [Shard(dim)])
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([0, bad]), table)
    with pytest.raises(IndexError, match="out of range"):
        F.cross_entropy(place(data(mesh, 2, 4), mesh, [Shard(1)]), torch.tensor([0, bad]))


@pytest.mark.distributed(2)
def test_calls_that_need_one_block_of_memory(mesh):
    x = place(data(mesh, 4), mesh, [Shard(0)])
    for call in (x.__dlpack__, x.share_memory_, lambda: x.apply_(abs), lambda: dist.all_reduce(x)):
        with pytest.raises(TypeError, match=r"to_local\(\) or full_tensor"):
            call()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        (nn.Parameter(data(mesh, 4)) * 2).data = x  # Only a leaf can become sharded.
    total = x.sum()
    dist.all_reduce(total)
    assert_same(total, 2 * data(mesh, 4).sum())


@pytest.mark.distributed(2)
def test_a_large_gather_warns_once(mesh, monkeypatch):
    monkeypatch.setattr("tshard.core.dispatch.execution.warned", set())
    x = tshard.zeros(17 << 20, dtype=torch.uint8, device_mesh=mesh, placements=[Shard(0)])
    with pytest.warns(tshard.GatherWarning, match=r"nonzero.*17 MiB") as caught:
        x.nonzero()
        x.nonzero()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"0.weight": Shard(0), "*.wieght": Shard(0)}, "matches no parameter"),
        ({"*.weight": Shard(0), "1.*t": Shard(1)}, "narrow one of the patterns"),
        ({"0.weight": Shard(0), "1.weight": Shard(1)}, "tied"),
        ({"0.*": Shard(1)}, r"0\.bias.*out of range"),
    ],
)
def test_a_bad_plan_leaves_the_model_untouched(mesh, plan, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=message):
        tshard.shard_module(model, mesh, plan)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    assert tshard.shard_module(model, mesh, {"1.weight": Shard(1)}) is model
    assert model[0].weight is model[1].weight
    assert [p.placements for p in model.parameters()] == [(Shard(1),), *[(Replicate(),)] * 2]


checked = pytest.mark.distributed(2, env={"TSHARD_CHECK": "1"})


@checked
def test_check_mode_finds_replicas_that_differ(mesh):
    x, own = place(data(mesh, 4, 2), mesh, [Shard(0)]), data(mesh, 2, seed=mesh.get_rank())
    for other in (own, ShardedTensor.from_local(own, mesh, [Replicate()])):
        with pytest.raises(RanksDisagree, match=r"test_errors.py:\d+: operand 1.*ranks 0 and 1"):
            x * other


@checked
def test_check_mode_finds_different_ops(mesh):
    x, rank = place(data(mesh, 4), mesh, [Shard(0)]), mesh.get_rank()
    for call in ([x.sin, x.cos][rank], [x.full_tensor, x.sum][rank], lambda: x * rank):
        with pytest.raises(RanksDisagree, match=r"different ops at \S*test_errors.py"):
            call()


@checked
def test_check_mode_shares_an_error_of_one_rank(mesh):
    if mesh.device_type != "cpu":
        pytest.skip("a device assert ends the process, as it does in torch")
    indices = place(torch.tensor([0, 9]), mesh, [Shard(0)])
    with pytest.raises(RanksDisagree, match="failed on rank 1: IndexError"):
        F.embedding(indices, data(mesh, 4, 2))


@checked
def test_check_mode_compares_generators_every_time(mesh):
    x = place(data(mesh, 4), mesh, [Shard(0)]).normal_()
    torch.rand(mesh.get_rank(), device=mesh.device_type)
    with pytest.raises(RanksDisagree, match="generator"):
        x.normal_()


@checked
def test_check_mode_passes_a_correct_program(mesh):
    def train(model):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW(model.parameters())
        model(data(mesh, 3, 4, dtype=torch.float32)).square().mean().backward()
        optimizer.step()
        return list(model.parameters())

    def build():
        torch.manual_seed(0)
        layers = nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4), nn.LayerNorm(4)
        return nn.Sequential(*layers).to(mesh.device_type)

    sharded = tshard.shard_module(build(), mesh, {"0.*": Shard(0), "2.weight": Shard(1)})
    assert_same(train(sharded), train(build()))


def _outlive_a_rank(rank, store):
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    x = tshard.ones(4, device_mesh=tshard.init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    x.sum().item()
    if rank:
        os._exit(0)
    with pytest.raises(RuntimeError):
        x.sum().item()


def test_a_rank_that_dies_makes_the_others_fail(tmp_path):
    arguments = ((tmp_path / "store").as_uri(),)
    ranks = torch.multiprocessing.spawn(_outlive_a_rank, arguments, 2, join=False)
    while not ranks.join():
        pass
    assert [process.exitcode for process in ranks.processes] == [0, 0]


@pytest.mark.slow
@pytest.mark.distributed(2, timeout=900)
def test_changing_shapes_and_scalars_hold_memory_flat(mesh, monkeypatch):
    def step(i):
        x = tshard.ones(i, 2, device_mesh=mesh, placements=[Shard(0)])
        (x.T * (i + 0.5)).redistribute(mesh, [Shard(0)]).sum(1).view(2, 1).exp()

    def live_objects():
        for _ in range(5):  # Each pass stops tracking one more level of nested tuples.
            gc.collect()
        return len(gc.get_objects())

    monkeypatch.setattr("tshard.core.dispatch.eager.MOST_PLANS", 64)
    monkeypatch.setattr("tshard.core.dispatch.eager.plans", {})
    monkeypatch.setattr("tshard.propagation.policy._MOST_KINDS", 16)
    monkeypatch.setattr("tshard.propagation.policy._free_choices", {})
    monkeypatch.setattr("tshard.propagation.elementwise_meta._MOST_KINDS", 16)
    monkeypatch.setattr("tshard.propagation.elementwise_meta._known", {})
    for i in range(10, 1400):  # Fills every cache.
        step(i)
    before = live_objects()
    for i in range(1400, 10_000):
        step(i)
    assert live_objects() - before < 200
