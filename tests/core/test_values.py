"""Pending reductions, odd values and data-dependent shapes give what one device gives."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.oracle import assert_same, check, data, everywhere, place, with_gradients
from tshard import Partial, Replicate, Shard, ShardedTensor, events

on_meshes = pytest.mark.distributed(3, (2, 2))


@on_meshes
def test_a_partial_is_never_read_as_a_value(mesh):
    programs = [
        lambda x: (x + 7, 7 - x, x * x, 1 / x, x.abs(), x > 0, x.norm(), x.max()),
        lambda x: (x * math.inf, x / 0, x.add(x, alpha=math.inf), x * 0, x.long(), x.bool()),
        lambda x: (x.sum(0).clamp_(-1, 1), x.mean() * -3, x.amax(0) * -2, x.norm() * -1),
        lambda x: (x.fill_(2), x.sum(0).exp_(), x.prod(0) + 1, x.amin(1).half()),
    ]
    for program in programs:
        check(program, mesh, data(mesh, 4, 3))


@on_meshes
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64])
def test_exact_dtypes(mesh, dtype):
    def program(x):
        total = x.sum(0)
        extremes = x.amax(0), x.amin(), x.max(0), x.any(0), x.all(), x.sum(0, dtype=dtype)
        return *extremes, total // 3, total % 5, total / 2, total + total.new_ones(3), x.prod(0)

    check(program, mesh, data(mesh, 2, 3, dtype=torch.int64).to(dtype), partial=False)


@on_meshes
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
def test_one_odd_value(mesh, odd):
    def program(x):
        by_row = x.softmax(0), x.log_softmax(0), x.logsumexp(0), x.var(0), x.max(0), x.topk(1, 0)
        return *by_row, x.max(), x.min(), x.argmax(), x.argmin(), x.nansum(), x.norm(), x.mean()

    for row in (0, 3):
        x = data(mesh, 4, 2)
        x[row, 1] = odd
        check(program, mesh, x, partial=False)


@on_meshes
def test_ties_go_to_the_lowest_index(mesh):
    x = (torch.arange(48, device=mesh.device_type).view(8, 6) * 7 % 5 // 2).double()
    check(lambda x: (x.argmax(), x.argmin(1), x.max(0), x.min(1)), mesh, x)
    for cut in (Shard(0), Shard(0, groups=2)):
        ranked = [part[:2] for part in x.sort(dim=0, descending=True, stable=True)]
        assert_same(place(x, mesh, everywhere(mesh, cut)).topk(2, 0), ranked)


@on_meshes
@pytest.mark.parametrize("shape", [(1, 2), (0, 3)])
def test_empty_shards(mesh, shape):
    def program(x):
        joined = torch.cat([x, x]), x.T @ x, x.flatten(), x.softmax(0)
        return *joined, x.sum(0), x.mean(), x.prod(0), x.amax(1), (x > 0).all(), x.norm()

    check(program, mesh, data(mesh, *shape))


@on_meshes
def test_data_dependent_shapes(mesh):
    def program(x):
        rounded = x.round().unique(return_inverse=True, return_counts=True)
        return *rounded, x[x > 0], x[:, x[0] > 0], (x > 0).nonzero(), x.masked_select(x < 0)

    check(program, mesh, data(mesh, 5, 3))
    check(with_gradients(lambda x: x[x > 0]), mesh, data(mesh, 5, 3))


@on_meshes
def test_writes_through_views(mesh):
    def program(x, y):
        rows, flat = x[1:4], x.view(-1)
        x[0] = 1
        x[[4, 2]] = y[:2]
        x[x < -1] = 0
        rows[:, 1].mul_(3)
        x.T[2].copy_(y[:, 0])
        x.data[3].add_(1)
        torch.mul(y, flat[4], out=y)
        torch.cumsum(y[:3], 0, out=rows)
        x.expand(2, 5, 3)[:, 1][0].sub_(2)
        return rows, flat, x.diagonal(), x.as_strided((2, 2), (4, 1), 3)

    check(program, mesh, data(mesh, 5, 3), data(mesh, 5, 3, seed=1))


@on_meshes
def test_changes_of_shape_in_place(mesh):
    def program(x, y):
        alias = x.detach()
        x.squeeze_(0).t_().unsqueeze_(2)
        alias.add_(1)
        out = torch.sum(x, 0, out=y.new_empty(0))
        y.data = alias[0] * 2
        return alias, out, y + 1, x.clone().contiguous().resize_(2, 2)

    check(program, mesh, data(mesh, 1, 4, 3), data(mesh, 2))


@on_meshes
def test_conjugate_views(mesh):
    def program(x):
        z = torch.complex(x, x.cos())
        flipped = z.conj()
        flipped.imag[0].add_(1)
        z.mul_(2)
        return z, flipped, z.mH @ z

    check(program, mesh, data(mesh, 4, 3))


@pytest.mark.distributed(3)
def test_a_reduction_settles_once_for_all_aliases(mesh):
    whole = data(mesh, 4, 3)
    term = place(whole, mesh, [Partial()]).to_local()
    given = term.clone()
    x = ShardedTensor.from_local(term, mesh, [Partial()])
    views = x.T, x[1], x.detach()
    assert x.redistribute(mesh, [Replicate()]).placements != x.placements
    with events.watch() as seen:
        results = [view.sin() for view in (*views, x)]
    assert [traffic.collective for traffic in seen] == ["all_reduce"]
    assert all(view.placements == (Replicate(),) for view in views)
    assert_same(results, [view.sin() for view in (whole.T, whole[1], whole, whole)])
    assert_same(term, given)


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy(mesh, reduction, smoothing):
    def loss(logits, target):
        options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 4}
        return F.cross_entropy(logits, target, data(mesh, 7).abs(), **options)

    target = torch.tensor([6, 4, 0, 3, 6], device=mesh.device_type)
    check(with_gradients(loss), mesh, data(mesh, 5, 7), target)


@pytest.mark.distributed(2, (2, 2))
def test_views_of_overlapping_windows_merge_dims_as_on_one_device(mesh):
    def program(x):
        windows = x.unfold(0, 2, 1)
        merged = windows.view(3, 20, 2)
        second = windows[:, 1:].permute(3, 1, 2, 0)[..., 0].view(2, 8)
        first = windows[..., 0].view(3, 20)
        x.mul_(2)
        first[1].add_(1)
        return merged, first, second

    check(program, mesh, torch.arange(72.0, device=mesh.device_type).view(6, 3, 4))
