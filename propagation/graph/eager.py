"""Where eager mode must be told a layout, if its forward pass is to follow a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from tshard.propagation.call import Call, map_leaves
from tshard.propagation.graph.graph import Graph, Node, Operation, Output, Role
from tshard.propagation.placements import Placement
from tshard.propagation.propagate import select
from tshard.propagation.spec import Spec
from tshard.propagation.strategies import Strategy


def needed_pins(
    graph: Graph, strategies: Mapping[Node, Strategy], pinnable: Mapping[Output, Sequence[str]]
) -> dict[str, tuple[Placement, ...]]:
    """Play the eager policy through, and pin each value that it would shard unlike the plan."""
    eager: dict[Output, Spec] = {}
    pins: dict[str, tuple[Placement, ...]] = {}
    results_of = cache(_eager_results)
    for node in graph.nodes[: graph.backward_start]:
        specs = tuple(eager[value] for value in node.operands)
        if not specs:
            is_parameter = node.role is Role.PARAMETER
            specs = tuple(
                s.replace(is_parameter=is_parameter) for s in strategies[node].output_specs
            )
        elif node.role is Role.OP:
            specs = results_of(node.operation, specs)
        for value, spec in zip(node.results, specs, strict=True):
            if value in pinnable:
                wanted = _as_read(graph, strategies, value)
                if wanted.ownership != spec.ownership and not wanted.partial_axes:
                    pins |= dict.fromkeys(pinnable[value], wanted.placements)
                    spec = wanted
            eager[value] = spec
    return pins


def _eager_results(operation: Operation, operands: tuple[Spec, ...]) -> tuple[Spec, ...]:
    assert operation.call is not None
    given = iter(operands)
    call = Call(
        operation.op, *map_leaves(lambda _: next(given), (operation.args, operation.kwargs), Spec)
    )
    call.result_tree = operation.call.result_tree
    return select(call, [operation.part]).output_specs


def _as_read(graph: Graph, strategies: Mapping[Node, Strategy], value: Output) -> Spec:
    """The layout that forward's readers start from, after any reshard that they share."""
    readers = [(n, i) for n, i in graph.readers[value] if graph.position[n] < graph.backward_start]
    if len(readers) != 1:
        return strategies[value.node].output_specs[value.index]
    reader, slot = readers[0]
    if reader.role is Role.HOLD:
        return _as_read(graph, strategies, Output(reader))
    return strategies[reader].input_specs[slot]
