"""Planning a redistribution: the cheapest steps between two layouts, and which share a collective.

One step can change any set of mesh axes with one collective (see `steps`). Several steps can be
cheaper: shrinking a tensor along a fast axis first leaves less for a slow one to carry. So this is
a shortest-path search, through layouts in which some axes already have their target's placement.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import REPLICATE, Shard
from tshard.propagation.spec import Coordinate, Spec
from tshard.propagation.steps import Collective, Step, bytes_sent, can_sum, plan_step

_EXHAUSTIVE_AXES = 3  # Up to this many changing axes, every order and grouping is tried.


class TransferPlan(NamedTuple):
    """The steps that take a tensor from one layout to another, as `plan_transfer` returns them.

    Attributes:
        steps: The steps in order. Each has a `source`, a `target`, and at most one `collective`.
        cost: The predicted seconds of all of them.

    Example:
        ```python
        plan = plan_transfer(spec, spec.replicated())
        print(plan, plan.cost, plan.bytes_sent((0,)))
        ```
    """

    steps: tuple[Step, ...]
    cost: float  # Seconds.

    def bytes_sent(self, coordinate: Coordinate) -> int:
        """Count exactly what one rank sends to others.

        Args:
            coordinate: The rank's index along each mesh axis.

        Returns:
            The bytes, with any padding. An all-reduce counts as a ring.
        """
        return sum(bytes_sent([step], coordinate) for step in self.steps)

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps)) or "nothing to do"


class Batch(NamedTuple):
    """Steps of several transfers that run as one collective."""

    members: tuple[int, ...]  # Which transfers.
    steps: tuple[Step, ...]

    @property
    def cost(self) -> float:
        first = self.steps[0]
        if not first.axes:
            return 0.0
        volume = math.fsum(step.volume for step in self.steps)  # Exact, so order cannot matter.
        return first.source.mesh.link(first.axes).seconds(volume, first.collective.value)


def is_reachable(source: Spec, target: Spec) -> bool:
    """Whether one transfer can lead from `source` to `target`."""
    is_alike = source.mesh is target.mesh and source.shape == target.shape
    return is_alike and not (target.partial_axes and detour(source, target))


def detour(source: Spec, target: Spec) -> Spec | None:
    """A shard becomes partial only by way of being whole. That layout, if the move needs one."""
    axes = [axis for axis in target.partial_axes if source.ownership[axis]]
    return target.replicated(axes) if axes else None


def transfer_cost(source: Spec, target: Spec) -> float:
    """Predict the time that it takes to move a tensor from one layout to another.

    Args:
        source: The tensor as it lies.
        target: The same tensor as it should lie.

    Returns:
        The seconds of `plan_transfer`'s plan. They are infinite if there is none, as from `Shard`
            to `Partial`, or between different meshes or shapes.

    Example:
        ```python
        spec = Spec(Topology(8), (4096, 4096), [Partial()])
        transfer_cost(spec, spec.with_placements([Shard(0)]))  # One reduce-scatter.
        ```
    """
    return plan_transfer(source, target).cost if is_reachable(source, target) else math.inf


@lru_cache(maxsize=4096)
def plan_transfer(source: Spec, target: Spec) -> TransferPlan:
    """Find the cheapest steps that move a tensor from one layout to another.

    Args:
        source: The tensor as it lies.
        target: The same tensor as it should lie.

    Returns:
        The plan, which has no steps if nothing changes.

    Raises:
        LayoutError: If the specs differ in mesh or shape, or an axis goes from `Shard` to
            `Partial`.

    Example:
        ```python
        spec = Spec(Topology(8), (4096, 4096), [Shard(0)])
        print(plan_transfer(spec, spec.with_placements([Shard(1)])))  # One all-to-all.
        ```
    """
    if not is_reachable(source, target):
        raise LayoutError(
            f"no transfer leads from {source} to {target}: they need the same mesh and shape, "
            "and a shard becomes partial only by way of Replicate()"
        )
    if source.placements == target.placements and source.shard_dtype == target.shard_dtype:
        return TransferPlan((), 0.0)
    joining = [a for a in target.partial_axes if source.placements[a] is not target.placements[a]]
    if joining:  # Becoming partial is local, and comes last.
        whole = target.replicated(joining)
        steps, cost = plan_transfer(source, whole)
        if steps and not steps[-1].axes:
            whole, steps = steps[-1].source, steps[:-1]
        return TransferPlan((*steps, Step(whole, target, Collective.NONE)), cost)

    best = _hop(source, target)
    if best.cost <= 2 * min(link.least_latency for link in source.mesh.links):
        return best  # Two collectives could not even start in that time.
    changing = [
        axis
        for axis, (old, new) in enumerate(zip(source.placements, target.placements, strict=True))
        if old is not new
    ]
    for order, may_merge in _orders(source, target, changing):
        best = _improve(best, order, may_merge)
    return best


def _orders(source: Spec, target: Spec, changing: list[int]) -> list[tuple[Sequence[int], bool]]:
    """Orders in which to finish the axes, and whether to try merging neighbours into one step."""
    if len(changing) <= _EXHAUSTIVE_AXES:
        return [(order, True) for order in itertools.permutations(changing)]

    def urgency(axis: int) -> tuple[int, float]:
        """Shrink first and grow last, so that slow axes carry the tensor at its smallest."""
        was, will = source.placements[axis], target.placements[axis]
        growth = isinstance(was, Shard) - isinstance(will, Shard) - (was is REPLICATE)
        return growth, growth * source.mesh.links[axis].bandwidth

    return [(sorted(changing, key=urgency), True), (changing, False), (changing[::-1], False)]


def _improve(best: TransferPlan, order: Sequence[int], may_merge: bool) -> TransferPlan:
    """A cheaper plan if there is one through layouts in which a prefix of `order` is finished."""
    source, target = best.steps[0].source, best.steps[-1].target
    stays_sharded = source.shard_axes and target.shard_axes
    # `reached` has the cheapest plan to each stop so far. A hop may skip stops, which merges their
    # axes into one collective.
    stop, reached = source, {source: TransferPlan((), 0.0)}
    for done in range(1, len(order) + 1):
        placements = list(target.placements)
        for axis in order[done:]:
            placements[axis] = stop.placements[axis]
        try:
            stop = target.with_placements(placements)
        except LayoutError:
            continue
        if source.sum_dtype and source.dtype is target.dtype and stop is not target:
            stop = stop.replace(sum_dtype=source.sum_dtype)
        # A tensor that starts and ends sharded must never be whole on one rank in between.
        if stays_sharded and stop is not target and stop.largest_shard == stop.shape:
            continue
        cheapest, route = best.cost, None
        for start, plan in reached.items():
            if plan.cost < cheapest and plan.cost + (hop := _hop(start, stop)).cost < cheapest:
                cheapest, route = plan.cost + hop.cost, plan.steps + hop.steps
        if not may_merge:
            reached.clear()
        if route is not None:
            reached[stop] = TransferPlan(route, cheapest)
        if not reached:
            break
    return reached.get(target, best)


@lru_cache(maxsize=256)
def _hop(source: Spec, target: Spec) -> TransferPlan:
    """One step. Or, in place of gathering all terms of a reduction: reduce a part each, gather."""
    step = plan_step(source, target)
    direct = TransferPlan((step,), step.cost)
    copied = [axis for axis in step.reduced_axes if target.placements[axis] is REPLICATE]
    if not copied or can_sum(step.reduction, target.dtype) or not source.ndim:
        return direct
    dim = max(range(source.ndim), key=target.largest_shard.__getitem__)
    try:
        scattered = target.with_placements(
            [Shard(dim) if axis in copied else p for axis, p in enumerate(target.placements)]
        )
    except LayoutError:
        return direct
    steps = (plan_step(source, scattered), plan_step(scattered, target))
    cost = steps[0].cost + steps[1].cost
    return TransferPlan(steps, cost) if cost < direct.cost else direct


def plan_batches(moves: Sequence[tuple[Spec, Spec]]) -> list[Batch]:
    """Plan several transfers, in running order, so that steps of one kind share a collective."""
    plans = [plan_transfer(source, target).steps for source, target in moves]
    batches = []
    for steps in itertools.zip_longest(*plans):
        groups: dict[Any, dict[int, Step]] = {}
        for member, step in enumerate(steps):
            if step is not None:
                groups.setdefault(_kind(member, step), {})[member] = step
        batches += [Batch(tuple(group), tuple(group.values())) for group in groups.values()]
    return batches


def _kind(member: int, step: Step) -> object:
    """A key that is equal for steps that can share a collective. Local steps share none."""
    if not step.axes:
        return member
    terms = [step.source.placements[axis] for axis in step.reduced_axes]
    dtypes = (step.source.shard_dtype, step.wire_dtype, step.target.shard_dtype)
    return step.source.mesh, step.collective, step.axes, step.reduced_axes, *terms, *dtypes


def joint_cost(moves: Sequence[tuple[Spec, Spec]]) -> float:
    """Seconds for several transfers that share their collectives."""
    moves = [(source, target) for source, target in moves if source is not target]
    if len(moves) == 1:
        return transfer_cost(*moves[0])
    if not all(is_reachable(source, target) for source, target in moves):
        return math.inf
    return math.fsum(batch.cost for batch in plan_batches(moves))
