"""The choices worth trying for each op along one mesh axis.

Any factor can be cut plainly. Cuts with groups or a unit come from elsewhere in the graph, as the
three groups of a fused weight come from the split after it, so they spread to a fixed point.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tshard.propagation.choices import all_choices, followed_cuts
from tshard.propagation.factors import LayoutError
from tshard.propagation.graph.graph import Node, Role
from tshard.propagation.placements import REPLICATE, Partial, Placement, Shard
from tshard.propagation.rule import Choice
from tshard.propagation.spec import Spec
from tshard.propagation.topology import Topology


class _Unlimited(Topology):
    most_ranks = math.inf


# No dim divides evenly among this many ranks, so specs on it keep each cut's groups and unit.
_ANY_AXIS = _Unlimited(2**61 - 1)


class Edge(NamedTuple):
    """A result of one kind of node, read as an operand of another."""

    producer: int
    result: int
    reader: int
    slot: int


def menus_of(
    nodes: Sequence[Node], edges: Iterable[Edge], given: Mapping[int, Sequence[Choice]]
) -> list[list[Choice]]:
    """For each node, its choices; replication comes first. Those in `given` have just theirs."""
    # Per node: a tensor of its own, and the same tensor as a neighbour counts it.
    links: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for producer, result, reader, slot in edges:
        made = len(nodes[producer].operation.operands) + result
        links[producer].append((made, reader, slot))
        links[reader].append((slot, producer, made))
    menus: list[dict[Choice, None]] = [{} for _ in nodes]
    pending = [
        (index, choice)
        for index, node in enumerate(nodes)
        for choice in given.get(index) or _plain_choices(node)
    ][::-1]
    while pending:
        index, choice = pending.pop()
        if choice in menus[index]:
            continue
        menus[index][choice] = None
        placements = (*choice.inputs, *choice.outputs)
        for tensor, other, there in links[index]:
            if other not in given:
                found = _following(nodes[other], there, placements[tensor])
                pending += [(other, new) for new in found if new not in menus[other]]
    return [sorted(menu, key=_simplest_first) for menu in menus]


def _simplest_first(choice: Choice) -> tuple[bool, str, int, str]:
    placements = (*choice.inputs, *choice.outputs)
    detail = sum(p.groups * p.unit for p in placements if isinstance(p, Shard))
    return any(p is not REPLICATE for p in placements), choice.factor or "", detail, str(choice)


def _on_any_axis(spec: Spec, placement: Placement = REPLICATE) -> Spec:
    return Spec(_ANY_AXIS, spec.shape, [placement], spec.dtype)


def _plain_choices(node: Node) -> list[Choice]:
    """Replication, and each cut without groups or a unit that gives more than one piece."""
    operation = node.operation
    layouts = [[_on_any_axis(spec)] for spec in operation.operands]
    replicate, *others = all_choices(operation.rule, 0, layouts, operation.results)
    return [replicate, *(choice for choice in others if choice.factor and _divides(node, choice))]


def _following(node: Node, tensor: int, placement: Placement) -> list[Choice]:
    """How the node can go along with a neighbour that gives one of its tensors this placement."""
    operation, rule = node.operation, node.operation.rule
    if placement is REPLICATE:
        return []
    try:
        spec = _on_any_axis((*operation.operands, *operation.results)[tensor], placement)
    except LayoutError:
        return []
    if isinstance(placement, Shard):
        choices = [rule.shard(*cut) for cut in followed_cuts(rule, tensor, spec, 0)]
        return [choice for choice in choices if _divides(node, choice)]
    assert isinstance(placement, Partial)
    return [
        rule.pass_through(linear, placement)
        for linear in rule.linear
        if tensor in linear.operands
        and placement.reduce_op in linear.reduce_ops
        and node.role in (Role.OP, Role.HOLD)
    ]


def _divides(node: Node, choice: Choice) -> bool:
    """Whether there is more than one piece to deal out."""
    specs = (*node.operation.operands, *node.operation.results)
    return all(
        spec.shape[shard.dim] > shard.groups * shard.unit
        for spec, shard in zip(specs, (*choice.inputs, *choice.outputs), strict=True)
        if isinstance(shard, Shard)
    )
