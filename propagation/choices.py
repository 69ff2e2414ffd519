"""From a rule to its choices along one mesh axis, and from a choice per axis to a strategy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import SUM, Partial, Placement, Shard
from tshard.propagation.rule import Choice, Part, Rule
from tshard.propagation.spec import Spec
from tshard.propagation.strategies import Strategy
from tshard.propagation.transfers import joint_cost, transfer_cost

Cut = tuple[str, int, int]  # A factor, and the groups and unit within it.

_STATISTICS_BYTES = 8  # Per row: two fp32 numbers.


def followed_cuts(rule: Rule, tensor: int, spec: Spec, axis: int) -> Iterator[Cut]:
    """The cut of the rule's factors that comes closest to how `axis` already shards a tensor.

    `tensor` counts through the rule's operands and then its results, so a rule reads both ways.
    """
    shard = spec.placements[axis]
    if not isinstance(shard, Shard) or spec.shape[shard.dim] == 0:
        return
    # The product of everything outside the cut, earlier axes of its chain included.
    depth = spec.shape[shard.dim] // spec.ownership[axis][1]
    for name, (dim, outer, inner) in rule.places[tensor].items():
        if dim != shard.dim:
            continue
        # A factor can take over the cut if the cut falls within it. Its groups and unit are then
        # counted again within the factor, and are dropped if they do not divide it.
        size = spec.shape[dim] // (outer * inner)
        if outer <= depth and (depth < outer * size or inner == 1):
            groups = 1 if shard.groups % outer else shard.groups // outer
            unit = math.lcm(shard.unit, inner) // inner
            yield (name, 1, 1) if size % (groups * unit) else (name, groups, unit)


def partial_choices(rule: Rule, partials: Iterable[Placement]) -> list[Choice]:
    """The choices that let any of these pending reductions pass through the op."""
    kinds = sorted({p for p in partials if isinstance(p, Partial)}, key=str)
    return [
        rule.pass_through(linear, kind)
        for linear in rule.linear
        for kind in kinds
        if kind.reduce_op in linear.reduce_ops
    ]


def all_choices(
    rule: Rule, axis: int, layouts: Sequence[Sequence[Spec]], results: Sequence[Spec]
) -> list[Choice]:
    """Every way to run along `axis`, given the layouts in which each operand may arrive."""
    tensors = [*(specs[0] for specs in layouts), *results]
    empty = {
        name
        for places, spec in zip(rule.places, tensors, strict=True)
        for name, place in places.items()
        if spec.shape[place.dim] == 0
    }
    # Any factor can be cut plainly. Groups and units are tried only where an operand has them.
    cuts = {(name, 1, 1) for name in rule.factors if name not in empty}
    for operand, specs in enumerate(layouts):
        for spec in specs:
            cuts.update(followed_cuts(rule, operand, spec, axis))
    partials = [SUM, *(spec.placements[axis] for specs in layouts for spec in specs)]
    shards = [rule.shard(*cut) for cut in sorted(cuts)]
    return [rule.replicate(), *shards, *partial_choices(rule, partials)]


def combine(
    part: Part,
    choices: Sequence[Choice],
    layouts: Sequence[Sequence[Spec]],
    results: Sequence[Spec],
) -> Strategy | None:
    """The strategy that makes one choice per mesh axis, or None if they do not go together."""
    rule = part.rule
    try:
        inputs = tuple(
            specs[0].with_placements([choice.inputs[i] for choice in choices])
            for i, specs in enumerate(layouts)
        )
        outputs = tuple(
            spec.with_placements([choice.outputs[i] for choice in choices])
            for i, spec in enumerate(results)
        )
    except LayoutError:
        return None
    # The seconds from each layout in which an operand may arrive. The cheapest of them is taken.
    costs = tuple(
        tuple(0.0 if i in rule.unread else transfer_cost(spec, inputs[i]) for spec in specs)
        for i, specs in enumerate(layouts)
    )
    moves = [
        (specs[row.index(min(row))], target)
        for specs, row, target in zip(layouts, costs, inputs, strict=True)
        if min(row)
    ]
    # Several operands' moves may share a collective, and so pay its latency once.
    cost = joint_cost(moves) if len(moves) > 1 else sum(map(min, costs))
    # Sharding an exchanged factor, such as softmax's dim, adds an all-gather of row statistics.
    mesh = inputs[0].mesh
    axes = tuple(
        axis
        for axis, choice in enumerate(choices)
        if choice.factor and choice.factor in rule.exchanged
    )
    exchange = 0.0
    if mesh.count(axes) > 1:
        rows = count_rows(rule, inputs[0])
        volume = rows * _STATISTICS_BYTES * (mesh.count(axes) - 1)
        exchange = mesh.link(axes).seconds(volume, "all_gather")
    return Strategy(inputs, outputs, costs, cost + exchange, axes, exchange, tuple(choices), part)


def count_rows(rule: Rule, first_operand: Spec) -> int:
    """How many rows of statistics an exchange carries, for the largest shard."""
    along = {place.dim for name, place in rule.places[0].items() if name in rule.exchanged}
    return math.prod(n for dim, n in enumerate(first_operand.largest_shard) if dim not in along)
