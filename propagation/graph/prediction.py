"""What a graph will cost with given strategies."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tshard.propagation.graph.costs import op_seconds, reshard_seconds, route, statistics_bytes
from tshard.propagation.graph.graph import Graph, Node, Role
from tshard.propagation.spec import Coordinate, Spec
from tshard.propagation.steps import Collective, bytes_sent
from tshard.propagation.strategies import Strategy
from tshard.propagation.transfers import plan_transfer


class Traffic(NamedTuple):
    """The collectives of one kind along some mesh axes, over one step of one rank."""

    collective: str
    axes: tuple[int, ...]
    calls: int
    bytes_sent: int


def step_seconds(graph: Graph, strategies: Mapping[Node, Strategy]) -> float:
    ops = Counter((node.operation, id(strategies[node])) for node in graph.with_role(Role.OP))
    by_id = {id(strategy): strategy for strategy in strategies.values()}
    return math.fsum(
        [count * op_seconds(operation, by_id[key]) for (operation, key), count in ops.items()]
        + [count * reshard_seconds(*pair) for pair, count in _reshards(graph, strategies).items()]
    )


def traffic(graph: Graph, strategies: Mapping[Node, Strategy], here: Coordinate) -> list[Traffic]:
    """Exactly what the rank at `here` takes part in."""
    calls, sent = Counter[tuple[str, tuple[int, ...]]](), Counter[tuple[str, tuple[int, ...]]]()
    for pair, count in _reshards(graph, strategies).items():
        for step in (step for move in route(*pair) for step in plan_transfer(*move).steps):
            if step.axes:
                calls[str(step.collective), step.axes] += count
                sent[str(step.collective), step.axes] += count * bytes_sent([step], here)
    for node, strategy in strategies.items():
        if size := statistics_bytes(node.operation, strategy, here):
            calls[str(Collective.ALL_GATHER), strategy.exchange_axes] += 1
            sent[str(Collective.ALL_GATHER), strategy.exchange_axes] += size
    return [Traffic(*kind, calls[kind], sent[kind]) for kind in sorted(calls)]


def _reshards(graph: Graph, strategies: Mapping[Node, Strategy]) -> Counter[tuple[Spec, Spec]]:
    return Counter(
        (strategies[value.node].output_specs[value.index], strategies[reader].input_specs[slot])
        for value, reader, slot in graph.edges()
    )
