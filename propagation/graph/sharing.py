"""Rewrites a recorded step so that each of its costs belongs to one node or to one edge.

Every edge reshards by itself. So a value with several readers gets a `HOLD` node, whose layout
they share, and a value that backward needs gets one for the layout in which it waits. Backward
makes its views anew, so that a plan can gather a tensor twice in place of keeping it gathered.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from tshard.propagation.graph.graph import Graph, Node, Operations, Output, Role
from tshard.propagation.topology import Topology


def build_graph(mesh: Topology, forward: Sequence[Node], backward: Sequence[Node]) -> Graph:
    """The graph of these nodes, which it takes over."""
    operations = Operations()
    forward, backward = _drop_unused(forward, backward)
    forward = _delay_sources(forward)
    saved, backward = _remake_views(set(forward), backward)
    forward = _hold_saved(operations, forward, backward, saved)
    forward, backward = _merge_views(forward), _merge_views(backward)
    forward, backward = _drop_unused(forward, backward)
    return Graph(mesh, _hold_shared(operations, forward), _hold_shared(operations, backward))


def _is_view(node: Node) -> bool:
    return node.role is Role.OP and node.operation.is_view


def _drop_unused(*phases: Sequence[Node]) -> list[list[Node]]:
    """Dead code elimination. Random ops stay, since each one advances the generator."""
    needed: set[Node] = set()
    for node in reversed([node for phase in phases for node in phase]):
        draws = torch.Tag.nondeterministic_seeded in node.operation.op.tags
        if node in needed or draws or node.role not in (Role.OP, Role.HOLD, Role.CONSTANT):
            needed.update([node], [value.node for value in node.operands])
    return [[node for node in phase if node in needed] for phase in phases]


def _delay_sources(forward: Sequence[Node]) -> list[Node]:
    """Put each parameter and buffer before its first reader, so that it repeats with its layer."""
    waiting = dict.fromkeys(n for n in forward if n.role in (Role.PARAMETER, Role.BUFFER))
    nodes: dict[Node, None] = {}
    for node in forward:
        if node not in waiting:
            read = [node.like, *(value.node for value in node.operands)]
            nodes |= dict.fromkeys([*(source for source in read if source in waiting), node])
    return list(nodes | waiting)


def _remake_views(forward: set[Node], backward: Sequence[Node]) -> tuple[set[Output], list[Node]]:
    """The values that backward takes from forward, none of them a view, and the new backward."""
    saved: set[Output] = set()
    nodes: list[Node] = []

    def recall(value: Output) -> Output:
        if value.node not in forward:
            return value
        if not _is_view(value.node):
            saved.add(value)
            return value
        nodes.append(replace(value.node, operands=tuple(map(recall, value.node.operands))))
        return Output(nodes[-1], value.index)

    for node in backward:
        node.operands = tuple(map(recall, node.operands))
        nodes.append(node)
    return saved, nodes


def _hold_saved(
    operations: Operations, forward: Sequence[Node], backward: Sequence[Node], saved: set[Output]
) -> list[Node]:
    """Add a `HOLD` node after each value that backward reads, and have all readers use it."""
    nodes, held = [], dict[Output, Output]()
    for node in forward:
        node.operands = tuple(held.get(value, value) for value in node.operands)
        nodes.append(node)
        for value in node.results:
            if value in saved and node.role in (Role.OP, Role.PARAMETER):
                nodes.append(operations.marker(Role.HOLD, value))
                held[value] = Output(nodes[-1])
    for node in backward:
        node.operands = tuple(held.get(value, value) for value in node.operands)
    return nodes


def _merge_views(phase: Sequence[Node]) -> list[Node]:
    """Point the readers of equal views at the first of them."""
    first: dict[object, Node] = {}
    merged: dict[Node, Node] = {}
    for node in phase:
        node.operands = tuple(Output(merged.get(v.node, v.node), v.index) for v in node.operands)
        if _is_view(node):
            merged[node] = first.setdefault((node.operation, node.operands), node)
    return list(phase)


def _hold_shared(operations: Operations, phase: Sequence[Node]) -> list[Node]:
    """Add a `HOLD` node for each value with several readers, so that they share one reshard."""
    readers = Counter(value for node in phase for value in node.operands)
    nodes, held = [], dict[Output, Output]()
    for node in phase:
        for value in node.operands:
            # A view of the whole tensor does the job already.
            holds = _is_view(value.node) and value.spec.numel == value.node.operands[0].spec.numel
            if readers[value] > 1 and not holds and value not in held:
                nodes.append(operations.marker(Role.HOLD, value))
                held[value] = Output(nodes[-1])
        node.operands = tuple(held.get(value, value) for value in node.operands)
        nodes.append(node)
    return nodes
