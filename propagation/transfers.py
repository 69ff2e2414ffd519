"""The cheapest sequence of steps between two layouts, and which steps can share a collective."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import REPLICATE, Shard
from tshard.propagation.spec import Coordinate, Spec
from tshard.propagation.steps import Collective, Step, bytes_sent, plan_step

_EXHAUSTIVE_AXES = 3  # Up to this many changing axes, every order and grouping is tried.


class TransferPlan(NamedTuple):
    steps: tuple[Step, ...]
    cost: float  # Seconds.

    def bytes_sent(self, coordinate: Coordinate) -> int:
        """Exactly what the rank at `coordinate` sends to others."""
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
        return first.source.mesh.link(first.axes).seconds(volume)


def is_reachable(source: Spec, target: Spec) -> bool:
    return (source.mesh is target.mesh and source.shape == target.shape) and not any(
        source.ownership[axis] for axis in target.partial_axes
    )


def transfer_cost(source: Spec, target: Spec) -> float:
    """Seconds for the plan that would run; infinite for Shard -> Partial and unrelated meshes."""
    return plan_transfer(source, target).cost if is_reachable(source, target) else math.inf


@lru_cache(maxsize=4096)
def plan_transfer(source: Spec, target: Spec) -> TransferPlan:
    if not is_reachable(source, target):
        raise LayoutError(
            f"no transfer leads from {source} to {target}: they need the same mesh and shape, "
            "and a shard becomes partial only by way of Replicate()"
        )
    if source.placements == target.placements and source.dtype == target.dtype:
        return TransferPlan((), 0.0)
    joining = [a for a in target.partial_axes if source.placements[a] is not target.placements[a]]
    if joining:  # Becoming partial is local, and comes last.
        whole = target.replicated(joining)
        steps, cost = plan_transfer(source, whole)
        return TransferPlan((*steps, Step(whole, target, Collective.NONE)), cost)

    direct = plan_step(source, target)
    best = TransferPlan((direct,), direct.cost)
    if not direct.axes or direct.cost <= 2 * min(link.latency for link in source.mesh.links):
        return best  # Two collectives could not even start in that time.
    return min(best, _by_stages(source, target), *_by_scatter(direct), key=lambda plan: plan.cost)


def _by_stages(source: Spec, target: Spec) -> TransferPlan:
    """The shortest path through layouts in which some axes already have their final placement."""
    changing = [
        axis
        for axis, (old, new) in enumerate(zip(source.placements, target.placements, strict=True))
        if old is not new
    ]
    stays_sharded = source.shard_axes and target.shard_axes
    reached = [(frozenset[int](), source, TransferPlan((), 0.0))]
    for done in _stages(source, target, changing):
        try:
            stop = target.with_placements(
                [target.placements[a] if a in done else p for a, p in enumerate(source.placements)]
            )
        except LayoutError:
            continue
        if stays_sharded and not stop.shard_axes:
            continue
        routes = []
        for earlier, start, (steps, cost) in reached:
            if earlier < done:
                step = plan_step(start, stop)
                routes.append(TransferPlan((*steps, step), cost + step.cost))
        reached.append((done, stop, min(routes, key=lambda plan: plan.cost)))
    return reached[-1][2]


def _stages(source: Spec, target: Spec, changing: list[int]) -> list[frozenset[int]]:
    """The sets of finished axes worth stopping at, smallest first."""
    sizes = range(1, len(changing) + 1)
    if len(changing) <= _EXHAUSTIVE_AXES:
        return [frozenset(done) for n in sizes for done in itertools.combinations(changing, n)]

    def urgency(axis: int) -> tuple[int, float]:
        """Shrink first and grow last, so that slow axes carry the tensor at its smallest."""
        was, will = source.placements[axis], target.placements[axis]
        growth = isinstance(was, Shard) - isinstance(will, Shard) - (was is REPLICATE)
        return growth, growth * source.mesh.links[axis].bandwidth

    orders = (sorted(changing, key=urgency), changing, changing[::-1])
    return list(dict.fromkeys(frozenset(order[:n]) for n in sizes for order in orders))


def _by_scatter(direct: Step) -> list[TransferPlan]:
    """In place of gathering all terms of a reduction: reduce a part each, then gather."""
    source, target = direct.source, direct.target
    if not (direct.collective is Collective.ALL_GATHER and direct.reduced_axes and source.ndim):
        return []
    dim = max(range(source.ndim), key=source.largest_shard.__getitem__)
    try:
        scattered = target.with_placements(
            [
                Shard(dim) if axis in direct.reduced_axes else placement
                for axis, placement in enumerate(source.placements)
            ]
        )
    except LayoutError:
        return []
    steps = (plan_step(source, scattered), plan_step(scattered, target))
    return [TransferPlan(steps, steps[0].cost + steps[1].cost)]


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


def _kind(member: int, step: Step) -> Any:
    if not step.axes:
        return member
    terms = [step.source.placements[axis] for axis in step.reduced_axes]
    dtypes = (step.source.dtype, step.target.dtype)
    return step.source.mesh, step.collective, step.axes, step.reduced_axes, *terms, *dtypes


def joint_cost(moves: Sequence[tuple[Spec, Spec]]) -> float:
    """Seconds for several transfers that share their collectives."""
    moves = [(source, target) for source, target in moves if source is not target]
    if not all(is_reachable(source, target) for source, target in moves):
        return math.inf
    return math.fsum(batch.cost for batch in plan_batches(moves))
