"""Writes that do not go through a sharded tensor's own ops still reach it, or raise."""

import copy

import pytest
import torch
from torch import nn

import tshard
from tests.oracle import assert_same, data, place
from tshard import Shard

pytestmark = pytest.mark.distributed(3)
both_ways = pytest.mark.parametrize("split", [None, 0], ids=["replicated", "fully-sharded"])


@pytest.mark.parametrize("lend", [lambda x: x.to_local(), lambda x: x.data], ids=["local", "data"])
def test_a_write_reaches_a_view_that_holds_a_copy(mesh, lend):
    expected = 2 * data(mesh, 7, 4)
    x = place(data(mesh, 7, 4), mesh, [Shard(0)])
    row = x[0]
    lend(x).mul_(2)
    assert_same(row, expected[0])
    row.add_(1)
    expected[0] += 1
    assert_same(x, expected)


def test_an_array_refuses_writes(mesh):
    array = place(data(mesh, 7, 4), mesh, [Shard(0)]).numpy(force=True)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0


class Decaying(nn.Linear):
    def forward(self, x):
        if self.training:
            self.weight.data.mul_(0.5)
        return super().forward(x)


@both_ways
def test_a_module_begins_to_write_its_weight_in_a_later_call(mesh, split):
    plain = nn.Sequential(Decaying(4, 4), Decaying(4, 4)).to(mesh.device_type, torch.float64)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, local_batch=0, fully_shard=split)
    for is_training in False, False, False, True, True:
        assert_same(*(side.train(is_training)(data(mesh, 2, 4)) for side in (model, plain)))
    assert_same([*model.parameters()], [*plain.parameters()])


@both_ways
def test_each_rank_renormalises_other_rows(mesh, split):
    plain = nn.Sequential(nn.Embedding(7, 4, max_norm=0.5), nn.Linear(4, 4)).to(mesh.device_type)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, local_batch=0, fully_shard=split)
    rows = torch.tensor([6, 3, 0], device=mesh.device_type)
    plain(rows).mean().backward()
    model(rows[mesh.get_rank(), None]).mean().backward()
    assert_same(model[0].weight, plain[0].weight)
    assert_same(model[0].weight.grad, plain[0].weight.grad)


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        self.average.data = 0.5 * self.average + x.detach().mean(0)
        return super().forward(x) + self.average


def test_a_lowered_plan_sees_a_buffer_get_new_data(mesh):
    plain = Averaging().to(mesh.device_type, torch.float64)
    model, x = copy.deepcopy(plain), data(mesh, 6, 4)
    lowered = tshard.make_plan(model, mesh, (x,)).lower(model)
    for _ in range(3):
        assert_same(lowered(x), plain(x))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, plain, sharded):
        return plain * 2 + sharded

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, gradient


def test_grad_gives_a_plain_leaf_a_plain_gradient(mesh):
    leaf = data(mesh, 7, 4).requires_grad_()
    result = Doubling.apply(leaf, place(data(mesh, 7, 4), mesh, [Shard(0)]))
    (gradient,) = torch.autograd.grad(result.square().sum(), leaf)
    assert type(gradient) is torch.Tensor
    assert_same(gradient, 12 * leaf.detach())
