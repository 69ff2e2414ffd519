import pytest
import torch
import torch.distributed as dist
from torch import nn

import tshard
from tests.models import llama
from tshard import Replicate, Shard, dry_run, simulate
from tshard.propagation import CPU, H100_NVLINK

MIB = 2**20


def test_it_reports_the_traffic_of_the_real_job():
    def step(mesh):
        model = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 5))
        plan = {"0.weight": [Shard(1), Shard(0)], "2.weight": [Shard(0), Shard(1)]}
        tshard.shard_module(model, mesh, plan, src_data_rank=None)
        optimizer = torch.optim.AdamW(model.parameters())
        model(tshard.shard_batch(torch.ones(3, 6), mesh)).square().sum().backward()
        optimizer.step()

    def real(mesh):
        with tshard.explain() as report:
            step(mesh)
        return report

    reports = simulate(real, (2, 2), device_type="cpu")
    for rank in (0, 3):
        dry = dry_run(step, (2, 2), profile="cpu", rank=rank)
        assert dry.collectives == reports[rank].collectives and dry.nbytes > 0
    assert not dist.is_initialized()


def test_memory_and_links_of_a_thousand_ranks():
    def job(mesh):
        model = nn.Linear(2**16, 2**16, bias=False).bfloat16()  # The whole 8 GiB do not count.
        tshard.shard_module(model, mesh, {"weight": [Shard(0), Shard(1)]})
        for _ in range(3):  # Each is freed before the next.
            model.weight.detach().redistribute(mesh, [Replicate(), Shard(1)])
        tshard.zeros(8, device_mesh=mesh["tp"], placements=[Shard(0)]).full_tensor()

    report = dry_run(job, (128, 8), mesh_dim_names=("dp", "tp"))
    assert report.peak_bytes == 8 * MIB + 1024 * MIB
    assert "Peak memory: 1.0 GiB" in str(report)
    *across, within = report.collectives
    assert [(entry.axes, entry.nbytes) for entry in across] == [(("dp",), 127 * 8 * MIB)] * 3
    assert across[0].cost == H100_NVLINK.across_hosts.seconds(127 * 8 * MIB)
    assert within.cost == H100_NVLINK.within_host.seconds(28)
    spread = dry_run(job, (128, 8), mesh_dim_names=("dp", "tp"), ranks_per_host=4, profile=CPU)
    assert spread.collectives[-1].cost == CPU.across_hosts.seconds(28)


def test_random_values_take_only_a_shards_memory():
    def job(mesh):
        x = tshard.randn(2**18, 1024, device_mesh=mesh, placements=[Shard(0)])
        assert torch.rand_like(x).to_local().shape == (256, 1024)

    assert 2 * MIB <= dry_run(job, 1024).peak_bytes <= 3 * MIB


def test_attention_keeps_no_matrix_of_scores():
    def job(mesh):
        q = tshard.zeros(1, 8, 8192, 32, device_mesh=mesh, placements=[Shard(1)])
        q.requires_grad_()
        nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()

    report = dry_run(job, 8)
    assert 5 * MIB <= report.peak_bytes < 10 * MIB  # The scores alone would be 256 MiB.
    assert [entry.kind for entry in report.collectives] == ["all_reduce"]  # The scalar's sum.


def test_positions_have_values_but_weights_have_none():
    def positions(mesh):
        steps = torch.arange(6).view(2, 3)
        steps[1] += torch.tensor([10, 20, 30])
        assert steps.is_meta and steps.sum().item() == 75

    assert dry_run(positions, 2).collectives == []
    with pytest.raises(RuntimeError, match="a dry run has no values"):
        dry_run(lambda mesh: tshard.shard_batch(torch.randn(3), mesh).sum().item(), 2)
    with pytest.raises(RuntimeError, match="a dry run has no values"):
        dry_run(lambda mesh: torch.zeros(()).add_(torch.randn(3).sum()).item(), 2)


def test_one_ranks_term_is_not_taken_for_the_sum():
    def count_tokens(mesh):
        terms = tshard.ShardedTensor.from_local(torch.arange(3), mesh, [tshard.Partial()])
        return terms.full_tensor().sum().item()

    with pytest.raises(RuntimeError, match="a dry run has no values"):
        dry_run(count_tokens, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 4}, "no rank 4"),
        ({"ranks_per_host": 0}, "positive"),
        ({"profile": "x"}, "neither"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        dry_run(lambda mesh: None, 4, **options)


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize(
    "spread", [tshard.shard_batch, lambda x, mesh: tshard.distribute_tensor(x, mesh, Shard(0))]
)
def test_a_model_may_branch_on_a_sharded_mask(spread, padding):
    def step(mesh):
        model = tshard.shard_module(llama(), mesh, {})
        mask = torch.ones(4, 8, dtype=torch.long)
        mask[0, :padding] = 0
        ids = spread(mask, mesh)
        assert bool(ids.all()) == (padding == 0)
        model(input_ids=ids, attention_mask=ids, labels=ids).loss.backward()

    assert tshard.dry_run(step, 2).peak_bytes > 0


@pytest.mark.parametrize("heads", [1, 8])
def test_attention_by_position_divides_its_memory(heads):
    def step(mesh):
        options = {"device_mesh": mesh, "placements": [tshard.Shard(2)], "requires_grad": True}
        q, k, v = (tshard.empty(1, heads, 1 << 16, 64, **options) for _ in "qkv")
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).sum().backward()

    few, many = (tshard.dry_run(step, ranks).peak_bytes for ranks in (2, 8))
    assert many < few / 3 and few < 16 * heads * (1 << 16) * 64 * 4
