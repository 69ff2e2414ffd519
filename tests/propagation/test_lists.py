"""Ops on lists of tensors, on real ranks: stack, cat, foreach, fused optimizers and clipping."""

import itertools
import math
from collections import Counter

import pytest
import torch

from tests.propagation.support import S0, S1, P, R, assert_holds, names, randn, sharded
from tshard import Partial, Shard, events

MAX = Partial("max")


def join(function, mesh, layouts, dim=0, shape=(4, 8)):
    """Stack or cat, checked against plain torch. Returns the placements and the collectives."""
    wholes = [randn(*shape, seed=i) for i in range(len(layouts))]
    tensors = [
        sharded(w, mesh, own, i) for i, (w, own) in enumerate(zip(wholes, layouts, strict=True))
    ]
    with events.watch() as seen:
        result = function(tensors, dim)
    placements = result.placements
    assert_holds(result, function(wholes, dim))
    return placements, names(seen)


@pytest.mark.distributed((2, 2))
def test_stacking_pending_sums_sends_nothing(mesh):
    assert join(torch.stack, mesh, [(P, R), (P, P)]) == ((P, P), [])
    assert join(torch.cat, mesh, [(P, P), (R, P)]) == ((P, P), [])
    assert join(torch.stack, mesh, [(S0, R), (P, P)]) == ((S1, P), ["reduce_scatter"])


@pytest.mark.distributed(2, 3)
def test_stack_shifts_the_dim_of_the_result_only(mesh):
    for dim, shard in [(0, 2), (1, 2), (2, 1), (-1, 1), (-2, 2), (-3, 2)]:
        assert join(torch.stack, mesh, [[S1], [S1]], dim, (8, 8)) == ((Shard(shard),), [])


@pytest.mark.distributed(3)
@pytest.mark.parametrize(("function", "dim"), [(torch.stack, -1), (torch.cat, 0), (torch.cat, -2)])
def test_joining_follows_the_cheapest_common_layout_in_any_order(mesh, function, dim):
    for placements, common, collectives in [
        ((P, R), P, []),
        ((P, P), P, []),
        ((MAX, R, MAX), MAX, []),
        ((S1, R), S1, []),
        ((S1, P), S1, ["reduce_scatter"]),
        ((S1, P, P), S1, ["reduce_scatter"]),
        ((S1, S1, S0), S1, ["all_to_all"]),
    ]:
        for order in dict.fromkeys(itertools.permutations(placements)):
            found = join(function, mesh, [[placement] for placement in order], dim, (6, 7))
            assert found == ((common,), collectives), order


@pytest.mark.distributed(2)
def test_pending_norms_join_only_if_their_p_is_the_same(mesh):
    one, two = Partial("norm", p=1), Partial("norm", p=2)
    assert join(torch.stack, mesh, [[two], [two]]) == ((two,), [])
    for order in itertools.permutations([[one], [two], [two]]):
        placements, collectives = join(torch.stack, mesh, order)
        assert (placements, len(collectives)) == ((two,), 1)


@pytest.mark.distributed(3)
def test_split_and_unbind_keep_other_dims_sharded(mesh):
    whole = randn(4, 5)
    for placement, function in itertools.product((S1, P), (torch.unbind, lambda t: t.split(3))):
        tensor = sharded(whole, mesh, [placement])
        with events.watch() as seen:
            pieces = function(tensor)
        assert not seen and not any(piece.placements == (R,) for piece in pieces)
        for piece, expected in zip(pieces, function(whole), strict=True):
            assert_holds(piece, expected)


SHAPES = [(5, 4), (2, 7), (6, 1), (3, 3)]


def tensors(mesh, placements, seed):
    wholes = [randn(*shape, seed=seed + i) for i, shape in enumerate(SHAPES)]
    layouts = [own if isinstance(own, tuple) else (own,) * mesh.ndim for own in placements]
    return wholes, [sharded(w, mesh, own) for w, own in zip(wholes, layouts, strict=True)]


@pytest.mark.distributed(3, (2, 2))
def test_a_list_may_mix_layouts_and_its_transfers_share_a_collective(mesh):
    mixed = [S0, S1, S0, R]
    for others, collectives in [
        (mixed, []),
        ([S1, S0, S1, R], ["all_to_all"]),
        ([P, P, P, R], ["reduce_scatter"]),
        ([S1, P, P, S0], ["all_gather", "all_to_all", "reduce_scatter"]),
    ]:
        (wholes, own), (other_wholes, other) = tensors(mesh, mixed, 0), tensors(mesh, others, 9)
        with events.watch() as seen:
            torch._foreach_add_(own, other, alpha=2)
        assert sorted(names(seen)) == collectives
        assert [tensor.placements[0] for tensor in own] == mixed
        for tensor, whole, other_whole in zip(own, wholes, other_wholes, strict=True):
            assert_holds(tensor, whole + 2 * other_whole)


@pytest.mark.distributed(3)
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_optimizers_step_mixed_layouts_with_one_collective(mesh, options):
    wholes, own = tensors(mesh, [S0, S1, R, R], 0)
    gradients = tensors(mesh, [S0, S1, P, P], 9)
    for parameters, grads in zip((wholes, own), gradients, strict=True):
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        with events.watch() as seen:
            torch.optim.AdamW(parameters, lr=0.1, **options).step()
    assert names(seen) == ["all_reduce"]
    for tensor, whole in zip(own, wholes, strict=True):
        assert_holds(tensor, whole)


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize("foreach", [True, False])
def test_clipping_mixed_layouts_takes_one_collective_per_axis(mesh, foreach):
    mixed = [S0, S1, S0, R] if mesh.ndim == 1 else [(S0, S1), (R, S0), (S1, R), (R, R)]
    for p in (2, 1, 3.5, math.inf):
        wholes, own = tensors(mesh, mixed, 0)
        norms = []
        for parameters, grads in zip((wholes, own), tensors(mesh, mixed, 9), strict=True):
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad
            with events.watch() as seen:
                norms.append(
                    torch.nn.utils.clip_grad_norm_(parameters, 0.5, p, foreach=foreach).item()
                )
        assert Counter(axis for each in seen for axis in each.axes) == Counter(range(mesh.ndim))
        assert norms[1] == pytest.approx(norms[0], rel=1e-5)
        for tensor, whole in zip(own, wholes, strict=True):
            assert_holds(tensor.grad, whole.grad)
