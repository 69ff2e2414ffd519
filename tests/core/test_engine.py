"""State that the engine keeps between ops never shows in a program's values."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tshard
from tests.compiling.graphs import Compiled
from tests.oracle import assert_same, check, data, place, with_gradients
from tshard import Replicate, Shard, events
from tshard.propagation import registry

pytestmark = pytest.mark.distributed(3)


def test_an_alias_of_a_gradient_sees_every_backward_pass(mesh):
    def descend(weight, batch):
        weight.requires_grad_().grad = torch.zeros_like(weight)
        alias = weight.grad.detach()
        for _ in range(2):
            (batch @ weight).cos().sum().backward()
            weight.detach().add_(alias, alpha=-0.5)
            alias.zero_()
        return weight

    weight, batch = data(mesh, 4, 2), data(mesh, 5, 4, seed=1)
    sharded = place(weight, mesh, [Replicate()]), place(batch, mesh, [Shard(0)])
    assert_same(descend(*sharded), descend(weight, batch))


@pytest.mark.parametrize("rows", [6, 4, 2])
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), tshard.Partial()])
def test_a_whole_operand_is_cut_anew_at_each_call(mesh, rows, placement):
    plain, whole = data(mesh, rows, 5), data(mesh, 5, rows, seed=1).t()
    for other in (whole, place(whole, mesh, [Replicate()])):
        for _ in range(2):
            with events.watch() as traffic:
                result = other - place(plain, mesh, [placement])
            assert result.placements == (placement,) and not traffic
            assert_same(result, other - plain)
            other.mul_(2)


def test_plans_follow_the_default_dtype(mesh):
    x = place(torch.arange(5, device=mesh.device_type), mesh, [Shard(0)])
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        torch.set_default_dtype(dtype)
        assert x.sqrt().dtype == x.sqrt().to_local().dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.norm])
def test_16_bit_reductions_accumulate_as_on_one_device(mesh, dtype, reduce):
    x = torch.tensor([2048, 1, -2048, 0.5, 3, 1], dtype=dtype, device=mesh.device_type)
    assert_same(reduce(place(x, mesh, [Shard(0)])) * 16, reduce(x) * 16, atol=0, rtol=0)


def test_a_sum_that_settles_in_inference_mode_can_be_written_afterwards(mesh):
    def program(x):
        total = x.sum(0)
        with torch.inference_mode():
            total.exp()
        return total.mul_(2)

    check(program, mesh, data(mesh, 4, 3))


def test_reading_a_view_after_a_write_sends_nothing(mesh):
    whole = data(mesh, 4, 3)
    x = place(whole, mesh, [Shard(0)])
    row = x[3]
    x.neg_()
    with events.watch() as seen:
        assert_same(row.to_local(), -whole[3])
    assert not seen


def test_a_row_holds_only_itself_and_a_dead_one_costs_nothing(mesh):
    x = place(data(mesh, 50, 8), mesh, [Shard(0)])
    assert x[7].to_local().untyped_storage().nbytes() == 8 * 8
    gc.collect()
    x.add_(1)
    with events.watch() as seen:
        x.add_(1)
    assert not seen


def test_threads_meet_new_shapes_together(mesh):
    tensors = [place(data(mesh, 3, size), mesh, [Shard(0)]) for size in range(100, 160)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            runs = list(pool.map(lambda _: [(-x).t().float() for x in tensors], range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert {result.placements for run in runs for result in run} == {(Shard(1),)}


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers_stay_sharded_by_sample(mesh, kind):
    layer, x = kind(4, 3, 2).to(mesh.device_type), data(mesh, 3, 5, 4, dtype=torch.float32)
    program = with_gradients(lambda x: layer(x)[0])
    actual = program(place(x, mesh, [Shard(1)]))
    assert actual[0].placements == (Shard(1),)
    assert_same(actual, program(x))


@torch.library.custom_op("tshard_tests::share_of_row", mutates_args=())
def share_of_row(x: torch.Tensor) -> torch.Tensor:
    return x / x.sum(1, keepdim=True)


share_of_row.register_fake(torch.empty_like)


def on_shards(exchange, x):
    return x / exchange(x.sum(1, keepdim=True)).sum(0)


@pytest.mark.parametrize("local", [None, on_shards])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_users_rule_exchanges_only_through_its_local_form(mesh, local, compiles):
    before = registry.fingerprint()
    rule = tshard.Rule(["ab"], ["ab"], exchanged="b")
    tshard.register_rule(share_of_row, local=local)(lambda call: rule)
    assert registry.fingerprint() != before
    x = data(mesh, 1, 200).abs()
    function = Compiled(lambda x: share_of_row(x)) if compiles else share_of_row
    actual = function(place(x, mesh, [Shard(1)]))
    assert (actual.placements == (Shard(1),)) == bool(local)
    assert_same(actual, share_of_row(x))
