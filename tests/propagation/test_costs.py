"""What a move costs, and that the planner finds the cheapest way to make it."""

import contextlib
import itertools
import math
import random

import pytest
import torch

from tests.propagation.support import PARTIALS, S0, S1, P, R, layouts
from tshard import Partial, Shard
from tshard.propagation import (
    CPU,
    H100_NVLINK,
    INFINIBAND,
    CostProfile,
    LayoutError,
    Link,
    Spec,
    Topology,
    plan_transfer,
    transfer_cost,
)

LARGE = (4096, 4096)
LINE, SQUARE = Topology(4), Topology((2, 2))
CUTS = [R, S0, S1, Shard(0, groups=3), Shard(1, unit=4)]


def cost(mesh, source, target, shape=LARGE):
    return transfer_cost(Spec(mesh, shape, source), Spec(mesh, shape, target))


def steps(mesh, source, target, shape=LARGE):
    plan = plan_transfer(Spec(mesh, shape, source), Spec(mesh, shape, target))
    return [(str(step.collective), step.axes) for step in plan.steps if step.axes]


def test_staying_put_and_leaving_a_replica_are_free():
    for spec in layouts(SQUARE, (12, 8), [*CUTS, *PARTIALS]):
        assert transfer_cost(spec, spec) == 0
        assert transfer_cost(spec.replicated(), spec) == 0


def test_impossible_moves_cost_infinity():
    assert cost(LINE, [S0], [P]) == cost(SQUARE, [R, S1], [P, P]) == math.inf
    here, elsewhere = Spec(LINE, LARGE, [S0]), Spec(Topology(4), LARGE, [S0])
    assert transfer_cost(here, elsewhere) == math.inf
    with pytest.raises(LayoutError, match="same mesh"):
        plan_transfer(here, elsewhere)


def test_each_collective_is_latency_plus_bytes_over_bandwidth():
    mesh = Topology(4, links=[Link(latency=1e-3, bandwidth=1e6)])
    whole = 4 * math.prod(LARGE)
    gather, scatter = cost(mesh, [S0], [R]), cost(mesh, [P], [S0])
    assert gather == scatter == pytest.approx(1e-3 + whole * 3 / 4 / 1e6, rel=1e-12)
    assert cost(mesh, [P], [R]) == pytest.approx(gather + scatter - 1e-3, rel=1e-12)
    assert cost(mesh, [S0], [S1]) == pytest.approx(1e-3 + whole * 3 / 16 / 1e6, rel=1e-12)


@pytest.mark.parametrize("shape", [(4, 8), LARGE])
def test_a_full_reduction_costs_more_than_either_half(shape):
    full = cost(SQUARE, [P, P], [R, R], shape)
    assert full > cost(SQUARE, [S0, S0], [R, R], shape)
    assert full > cost(SQUARE, [P, P], [S0, S0], shape)


@pytest.mark.parametrize(("source", "target"), [(S0, R), (P, S0), (S0, S1), (S1, S0)])
def test_uneven_shards_cost_by_the_largest(source, target):
    five, eight, nine = (cost(LINE, [source], [target], (n, 4096)) for n in (5, 8, 9))
    assert five == eight < nine


def test_an_axis_inside_a_host_is_cheaper():
    by_rows, by_columns = Topology((2, 2), hosts=2), Topology((2, 2), hosts="abab")
    assert cost(by_rows, [R, S0], [R, R]) < cost(by_rows, [S0, R], [R, R])
    assert cost(by_columns, [R, S0], [R, R]) > cost(by_columns, [S0, R], [R, R])
    assert Topology((2, 2), hosts="aaab").links == (H100_NVLINK.across_hosts,) * 2


def test_presets_and_own_profiles():
    own = CostProfile(Link(1.0, 1e3), Link(2.0, 1e2))
    profiles = (H100_NVLINK, INFINIBAND, CPU, own)
    seconds = [cost(Topology(8, profile), [P], [R]) for profile in profiles]
    assert seconds == sorted(set(seconds))


def test_it_narrows_before_it_gathers():
    plan = plan_transfer(Spec(SQUARE, LARGE, [S0, R]), Spec(SQUARE, LARGE, [R, S1]))
    assert plan.bytes_sent((0, 0)) == 4 * math.prod(LARGE) // 4


def test_one_collective_spans_several_axes_where_that_is_cheaper():
    assert steps(SQUARE, [S0, S1], [R, R]) == [("all_gather", (0, 1))]
    assert steps(SQUARE, [P, P], [R, R]) == [("all_reduce", (0, 1))]
    hosts = Topology((4, 8), hosts=8)
    assert steps(hosts, [S0, S1], [R, R], (32, 32)) == [("all_gather", (0, 1))]
    # A large tensor crosses the network while it is smallest.
    assert steps(hosts, [S0, S1], [R, R]) == [("all_gather", (0,)), ("all_gather", (1,))]
    assert steps(hosts, [P, P], [S0, S1]) == [("reduce_scatter", (1,)), ("reduce_scatter", (0,))]


def test_nested_and_grouped_shards_take_one_collective():
    assert steps(LINE, [S0], [Shard(0, groups=4)]) == [("all_to_all", (0,))]
    assert steps(SQUARE, [S0, S0], [S0, R]) == [("all_gather", (1,))]
    assert steps(SQUARE, [S0, R], [S0, S0]) == []
    assert len(steps(SQUARE, [S0, S0], [S1, S1])) == 1


def test_a_large_maximum_is_scattered_and_then_gathered():
    kinds = [name for name, _ in steps(Topology(8), [Partial("max")], [R])]
    assert kinds == ["reduce_scatter", "all_gather"]


def moves(mesh_shape, hosts, count):
    mesh, rng = Topology(mesh_shape, hosts=hosts), random.Random(0)
    placements = [*CUTS, Shard(2), P, Partial("max")]
    while count:
        shape = rng.choice([(12, 8, 6), (3, 20, 5), (1536, 1024, 64), (1539, 1020, 7)])
        with contextlib.suppress(LayoutError):
            source, target = (Spec(mesh, shape, rng.choices(placements, k=mesh.ndim)) for _ in "st")
            if transfer_cost(source, target) < math.inf:
                count -= 1
                yield source, target


def axis_by_axis(source, target, order):
    """Infinite for routes through the whole tensor, which a plan avoids at any cost."""
    total, here = 0.0, source
    stays_sharded = source.shard_axes and target.shard_axes
    for axis in order:
        placements = list(here.placements)
        placements[axis] = target.placements[axis]
        try:
            stop = here.with_placements(placements)
        except LayoutError:
            return math.inf
        if stays_sharded and stop is not target and stop.largest_shard == stop.shape:
            return math.inf
        total, here = total + transfer_cost(here, stop), stop
    return total if here is target else math.inf


MESHES = [((2, 2), None), ((3, 4), 4), ((2, 3, 4), 4), ((2, 2, 2, 4), 8), ((2, 2, 2, 2, 2), 8)]


@pytest.mark.parametrize(("shape", "hosts"), MESHES)
def test_no_plan_costs_more_than_going_axis_by_axis(shape, hosts):
    axes = list(range(len(shape)))
    orders = list(itertools.permutations(axes)) if len(axes) <= 3 else [axes, axes[::-1]]
    for source, target in moves(shape, hosts, 300):
        plan = plan_transfer(source, target)
        stops = [source, *(step.target for step in plan.steps)]
        assert [step.source for step in plan.steps] == stops[:-1] and stops[-1] is target
        assert plan.cost == transfer_cost(source, target)
        assert plan.cost == pytest.approx(sum(step.cost for step in plan.steps))
        best = min(axis_by_axis(source, target, order) for order in orders)
        # Where latency is nearly all of the cost, the planner does not look for a few bytes less.
        assert plan.cost <= best * 1.01, f"{source} -> {target}\n{plan}"


@pytest.mark.parametrize(("shape", "hosts"), MESHES)
def test_no_plan_between_sharded_layouts_stops_at_the_whole_tensor(shape, hosts):
    for source, target in moves(shape, hosts, 300):
        if max(source.largest_shard_bytes, target.largest_shard_bytes) < source.nbytes:
            for step in plan_transfer(source, target).steps:
                assert step.target.largest_shard_bytes < source.nbytes, f"{source} -> {target}"


def test_a_cast_happens_on_the_side_that_keeps_the_wire_narrow():
    def sent(old, before, new, after):
        source, target = Spec(LINE, LARGE, [old], before), Spec(LINE, LARGE, [new], after)
        return plan_transfer(source, target).bytes_sent((0,))

    wide, narrow = torch.float32, torch.bfloat16
    assert sent(S0, wide, R, narrow) == sent(S0, narrow, R, wide) == sent(S0, wide, R, wide) / 2
    assert sent(P, narrow, S0, wide) == sent(P, wide, S0, wide)  # The sum was asked for in fp32.
