"""The memory planner: which allocations a rank holds while each node of a graph runs.

This is a liveness analysis. An allocation's lifetime depends only on the graph, and its size only
on the strategies. So lifetimes are found once, and the search then prices many plans with them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tshard.propagation.graph.graph import Graph, Node, Output, Role
from tshard.propagation.spec import Spec
from tshard.propagation.strategies import Strategy

_RESIDENT = (Role.PARAMETER, Role.BUFFER, Role.CONSTANT, Role.INPUT)
HANDED_OUT = (Role.OUTPUT, Role.GRADIENT, Role.UPDATE)


class Allocation(NamedTuple):
    """A shard of `value`, or with a `reader`, the copy that resharding it for that reader makes."""

    value: Output
    start: int
    stop: int  # The last position at which it exists.
    copies: int = 1
    reader: tuple[Node, int] | None = None


def copy_bytes(source: Spec, target: Spec) -> int:
    """The memory that resharding takes: a shard of the target, unless the layout is the same."""
    return 0 if source.placements == target.placements else target.largest_shard_bytes


def allocations_of(graph: Graph, optimizer_states: int) -> list[Allocation]:
    """Every allocation of one training step, with its lifetime.

    Parameters and their optimizer state stay throughout; gradients and outputs stay once they are
    made. If they are offloaded, one copy of a parameter stays while the graph reads it, and no
    state.
    """
    end = len(graph.nodes) - 1
    trained = {node.like for node in graph.with_role(Role.GRADIENT)}
    spare = spare_values(graph)
    views = {node for node in graph.nodes if _borrows(node, spare)}
    needed: dict[Output, int] = {}  # Until when; by itself, or through a view of it.
    allocations = []
    # Walk backwards, so that a value's last reader is known by the time its producer is reached.
    for position in range(end, -1, -1):
        node = graph.nodes[position]
        is_offloaded = graph.offloads and node.role in (Role.PARAMETER, Role.GRADIENT)
        stays = node.role in (*_RESIDENT, *HANDED_OUT, Role.SEED) and not is_offloaded
        stops = [end if stays else needed.get(value, position) for value in node.results]
        # The operand of a view must live as long as the view does.
        last = max(stops) if node in views else position
        for slot, value in enumerate(node.operands):
            needed[value] = max(needed.get(value, 0), last)
            if slot not in node.operation.rule.unread:
                allocations.append(Allocation(value, position, last, reader=(node, slot)))
        if node in views:
            continue
        # A view that takes over its operand's memory starts one node later, so that it counts once.
        takes_over = node.operation.is_view and bool(node.operands)
        start = 0 if node.role in _RESIDENT else min(position + takes_over, end)
        count = 1 + optimizer_states * (node in trained and node.role is Role.PARAMETER)
        if is_offloaded and node.role is Role.PARAMETER:
            readers = graph.readers[node.results[0]]
            start, count = min((graph.position[by] for by, _ in readers), default=position), 1
        allocations += [
            Allocation(v, start, stop, count) for v, stop in zip(node.results, stops, strict=True)
        ]
    return allocations


def spare_values(graph: Graph) -> set[Output]:
    """The values whose memory is their only reader's to take over, or to overwrite."""
    spare: set[Output] = set()
    for node in graph.nodes:
        if node.role in (Role.OP, Role.HOLD) and not _borrows(node, spare):
            spare.update(value for value in node.results if len(graph.readers[value]) == 1)
    return spare


def _borrows(node: Node, spare: set[Output]) -> bool:
    """Whether the node's results live in the memory of an operand that goes on existing."""
    if not (node.operation.is_view and node.operands) or node.role in HANDED_OUT:
        return False
    source = node.operands[0]
    is_whole = [value.spec.numel for value in node.results] == [source.spec.numel]
    return not (is_whole and source in spare)


def allocation_bytes(allocation: Allocation, strategies: Mapping[Node, Strategy]) -> int:
    """An allocation's size on the first rank, which holds the largest shards."""
    spec = strategies[allocation.value.node].output_specs[allocation.value.index]
    if allocation.reader is None:
        return allocation.copies * spec.largest_shard_bytes
    reader, slot = allocation.reader
    return copy_bytes(spec, strategies[reader].input_specs[slot])


def usage(starts: np.ndarray, stops: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The bytes in use at each position."""
    # Add each size where its lifetime starts and subtract it after the end; then take running sums.
    changes = np.zeros(stops.max() + 2, dtype=np.int64)
    np.add.at(changes, starts, sizes)
    np.subtract.at(changes, stops + 1, sizes)
    return changes.cumsum()[:-1]


def peak_bytes(graph: Graph, strategies: Mapping[Node, Strategy], optimizer_states: int) -> int:
    """The most memory that the first rank holds at any node, under these strategies."""
    allocations = allocations_of(graph, optimizer_states)
    columns = np.array([(a.start, a.stop, allocation_bytes(a, strategies)) for a in allocations]).T
    return int(usage(*columns).max())
