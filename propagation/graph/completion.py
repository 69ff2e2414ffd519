"""From a few annotated tensors to a strategy for every op, with no search.

Along each mesh axis, a shard spreads through the rules, forwards and in reverse, until it has
reached every op that it can. An op keeps the first cut that reaches it, so where two annotations
meet, the edge between them reshards.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from tshard.propagation.choices import combine, followed_cuts, partial_choices
from tshard.propagation.factors import LayoutError
from tshard.propagation.graph.graph import Graph, Node, Operation, Output, Role
from tshard.propagation.placements import REPLICATE, Partial, Placement, Shard
from tshard.propagation.policy import stays_small
from tshard.propagation.rule import Choice
from tshard.propagation.spec import Spec
from tshard.propagation.strategies import Strategy

Annotations = Mapping[Node, Sequence[Placement]]


@lru_cache(maxsize=1 << 15)
def strategy_of(operation: Operation, choices: tuple[Choice, ...]) -> Strategy | None:
    """The strategy that makes one choice per mesh axis, or None if they do not go together."""
    if operation.call is None:
        return Strategy((), operation.results, choices=choices, part=operation.part)
    layouts = [[spec] for spec in operation.operands]
    return combine(operation.part, choices, layouts, operation.results)


def keeping(node: Node, placement: Placement) -> Choice:
    """The choice by which a node that computes nothing has this placement."""
    rule = node.operation.rule
    if isinstance(placement, Shard):
        return rule.shard(str(rule.inputs[0][placement.dim]), placement.groups, placement.unit)
    if isinstance(placement, Partial):
        return rule.pass_through(rule.linear[0], placement)
    return rule.replicate()


def complete(graph: Graph, annotations: Annotations) -> dict[Node, Strategy]:
    """A strategy for every node, from the annotated ones. Each mesh axis is completed by itself."""
    per_axis = [_complete_axis(graph, annotations, axis) for axis in range(graph.mesh.ndim)]
    return {node: _fit(node, [chosen[node] for chosen in per_axis]) for node in graph.nodes}


def _fit(node: Node, choices: list[Choice]) -> Strategy:
    """Where the axes' choices clash, the last axes give theirs up."""
    whole = node.operation.rule.replicate()
    attempts = ((*choices[:n], *[whole] * (len(choices) - n)) for n in range(len(choices), -1, -1))
    return next(filter(None, (strategy_of(node.operation, attempt) for attempt in attempts)))


def _complete_axis(graph: Graph, annotations: Annotations, axis: int) -> dict[Node, Choice]:
    """Spread the annotations along one axis, breadth first. A gradient follows its parameter."""
    chosen = {node: keeping(node, placements[axis]) for node, placements in annotations.items()}
    followers = {node.like: node for node in graph.nodes if node.like}
    chosen |= {followers[node]: chosen[node] for node in annotations if node in followers}
    # Data goes first: where an axis shards both a batch and a parameter, the parameter yields.
    for parameters in (False, True):
        starts = [n for n in chosen if ((n.like or n).role is Role.PARAMETER) == parameters]
        queue = deque(starts)
        while queue:
            node = queue.popleft()
            for other, choice in _reached(graph, node, chosen, axis):
                for alike in filter(None, (other, other.like, followers.get(other))):
                    if alike not in chosen:
                        chosen[alike] = choice
                        queue.append(alike)
    for node in graph.nodes:
        if node not in chosen:
            chosen[node] = _unsharded(node, chosen, axis)
    return chosen


def _reached(
    graph: Graph, node: Node, chosen: Mapping[Node, Choice], axis: int
) -> Iterator[tuple[Node, Choice]]:
    """The undecided neighbours that can follow one of the node's shards, and how."""
    neighbours: list[tuple[Node, int, Output, Placement]] = []
    for value, placement in zip(node.results, chosen[node].outputs, strict=True):
        neighbours += [(reader, slot, value, placement) for reader, slot in graph.readers[value]]
    for value, placement in zip(node.operands, chosen[node].inputs, strict=False):
        tensor = len(value.node.operation.operands) + value.index
        neighbours.append((value.node, tensor, value, placement))
    for other, tensor, value, placement in neighbours:
        if isinstance(placement, Shard) and other not in chosen:
            rule = other.operation.rule
            for cut in followed_cuts(rule, tensor, _along(value.spec, axis, placement), axis):
                yield other, rule.shard(*cut)


def _along(spec: Spec, axis: int, placement: Placement) -> Spec:
    """The spec with just this placement on `axis`, or the spec itself if that does not fit."""
    try:
        return spec.with_placements(
            [placement if other == axis else REPLICATE for other in range(spec.mesh.ndim)]
        )
    except LayoutError:
        return spec


def _unsharded(node: Node, chosen: Mapping[Node, Choice], axis: int) -> Choice:
    """As in eager mode, a pending reduction passes through little, and settles once."""
    rule = node.operation.rule
    arriving = [chosen[value.node].outputs[value.index] for value in node.operands]
    if node.role is Role.OP:
        for choice in partial_choices(rule, arriving):
            specs = [_along(v.spec, axis, p) for v, p in zip(node.operands, arriving, strict=True)]
            if stays_small(choice, axis, specs, node.operation.results):
                return choice
    return rule.replicate()


def fallbacks(graph: Graph, strategies: Mapping[Node, Strategy]) -> Iterator[str]:
    """A line for each op that has no rule, and for each shard that an op's rule cannot follow."""
    for node in graph.with_role(Role.OP):
        if not node.operation.has_rule:
            yield f"{node} has no sharding rule, so it runs replicated"
    for value, node, slot in graph.edges():
        spec = strategies[value.node].output_specs[value.index]
        target = strategies[node].input_specs[slot]
        for axis in spec.shard_axes if node.operation.has_rule else ():
            follows = any(followed_cuts(node.operation.rule, slot, spec, axis))
            if not follows and target.placements[axis] is REPLICATE:
                yield f"{node} cannot run on shards of {spec}, so that is replicated first"
