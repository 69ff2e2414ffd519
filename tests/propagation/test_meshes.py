"""Comparing tensors, ranks outside a mesh, and slices of a mesh."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist

from tests.propagation.support import S0, S1, P, R, assert_holds, randn, sharded
from tshard import DeviceMesh, Partial, Shard, distribute_tensor, events

WHOLE = torch.arange(20.0).view(4, 5)


def changed(index, amount=1.0):
    other = WHOLE.clone()
    other[index] += amount
    return other


@pytest.mark.distributed(3, (2, 2))
def test_equal_and_allclose_judge_the_whole_for_any_two_layouts(mesh):
    layouts = [[R], [S0], [S1], [P], [Shard(0, groups=2)], [Partial("max")]]
    if mesh.ndim == 2:
        layouts = [[S0, S0], [S1, R], [P, S1], [R, P]]
    corners = itertools.cycle([(0, 0), (3, 4), (0, 4), (3, 0), (1, 2)])  # Each rank holds some.
    for first, second in itertools.product(layouts, repeat=2):
        for other in (WHOLE, changed(next(corners))):
            for compare in (torch.equal, torch.allclose):
                answer = compare(sharded(WHOLE, mesh, first), sharded(other, mesh, second, seed=1))
                assert answer is (other is WHOLE), (compare, first, second)


@pytest.mark.distributed(3)
def test_comparisons_agree_with_torch_on_edge_cases(mesh):
    nan, near = changed((3, 4), math.nan), changed((3, 4), 1e-3)
    for compare, first, second, options in [
        (torch.equal, WHOLE, WHOLE[:, :4].clone(), {}),
        (torch.equal, WHOLE, WHOLE.long(), {}),
        (torch.equal, nan, nan, {}),
        (torch.equal, WHOLE[:0], WHOLE[:0], {}),
        (torch.allclose, nan, nan, {}),
        (torch.allclose, nan, nan, {"equal_nan": True}),
        (torch.allclose, WHOLE, near, {}),
        (torch.allclose, WHOLE, near, {"atol": 1e-2}),
        (torch.allclose, torch.ones(4, 5), torch.ones(1, 5), {}),
    ]:
        expected = compare(first, second, **options)
        tensor = sharded(first, mesh, [S1])
        assert compare(tensor, sharded(second, mesh, [S0]), **options) is expected
        assert compare(tensor, second.to(mesh.device_type), **options) is expected


@pytest.mark.distributed(3)
def test_ranks_outside_a_mesh_run_the_same_program_on_metadata(mesh):
    part = DeviceMesh(mesh.device_type, [0, 2])
    is_member = dist.get_rank() != 1
    x, w = distribute_tensor(WHOLE, part, [S0]), distribute_tensor(randn(5, 6), part, [S1])
    w.requires_grad_()
    with events.watch() as seen:
        y = torch.stack([(x @ w).softmax(-1)] * 2).redistribute(part, [Shard(2)]).transpose(0, 2)
        loss = y.square().sum()
        loss.backward()
    assert bool(seen) is is_member
    assert (y.shape, y.placements, w.grad.shape, w.grad.placements) == (
        (6, 4, 2),
        (S0,),
        (5, 6),
        (S1,),
    )
    assert (y.to_local().numel() > 0) is is_member

    expected = 2 * (WHOLE @ randn(5, 6)).softmax(-1).square().sum().item()
    assert loss.item() == (pytest.approx(expected) if is_member else None)
    largest = x.max()
    if is_member:
        assert float(largest) == 19
    else:  # Python does not let `float` give None.
        with pytest.raises(RuntimeError, match="this rank is outside"):
            float(largest)
    for other in (WHOLE, changed((3, 4)), WHOLE, changed((0, 0))):
        tensor = distribute_tensor(other, part, [S1])
        assert torch.equal(x, tensor) is torch.allclose(x, tensor) is (other is WHOLE)


@pytest.mark.distributed((2, 2))
def test_a_slice_compares_within_itself_and_waits_for_no_other(mesh):
    row, is_first = mesh["y"], mesh.get_coordinate()[0] == 0
    x, other = sharded(WHOLE, row, [S0]), WHOLE if is_first else changed((3, 4))
    assert torch.equal(x, sharded(other, row, [S1])) is is_first
    if is_first:  # Meanwhile the other slice is stuck in the barrier.
        assert torch.allclose(x, sharded(WHOLE, row, [P])) is True
    dist.barrier()


@pytest.mark.distributed((2, 2))
def test_operands_on_a_mesh_and_on_its_slices_combine(mesh):
    wholes = [randn(4, 5).requires_grad_(), randn(5, 3).requires_grad_(), randn(3).requires_grad_()]
    places = [(mesh, [S0, R]), (mesh["y"], [S1]), (mesh["x"], [S0])]
    x, w, bias = (distribute_tensor(t, *place) for t, place in zip(wholes, places, strict=True))
    with events.watch() as seen:
        product = x @ w
    assert (product.device_mesh, product.placements, seen) == (mesh, (S0, S1), [])
    result, expected = (product + bias).tanh(), (wholes[0] @ wholes[1] + wholes[2]).tanh()
    assert_holds(result.detach(), expected.detach())
    result.sum().backward()
    expected.sum().backward()
    for tensor, whole in zip((x, w, bias), wholes, strict=True):
        assert tensor.grad.device_mesh == tensor.device_mesh
        assert_holds(tensor.grad, whole.grad)

    by_column, by_row = sharded(WHOLE, mesh["x"], [S1]), sharded(WHOLE, mesh["y"], [P])
    assert_holds(by_column * by_row, WHOLE * WHOLE)
    assert torch.equal(by_column, sharded(WHOLE, mesh, [S0, S1])) is True
    assert torch.equal(by_row, sharded(changed((3, 4)), mesh, [S0, S1])) is False


@pytest.mark.distributed(3)
def test_unrelated_meshes_are_refused_on_every_rank(mesh):
    backwards = DeviceMesh(mesh.device_type, [2, 1, 0])
    with pytest.raises(ValueError, match="unrelated meshes"):
        torch.equal(sharded(WHOLE, mesh, [S0]), sharded(WHOLE, backwards, [S0]))
