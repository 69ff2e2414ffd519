"""Finds repeated layers, from the order of the ops alone.

Repeated layers share their variables, so the search's size does not grow with a model's depth.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from tshard.propagation.graph.completion import Annotations
from tshard.propagation.graph.graph import Graph, Node, Role

# Shorter repeats, such as three projections in a row, are few and may well want different layouts.
_SHORTEST_PERIOD = 24
_LONGEST_PERIOD = 4096  # In nodes. Each period that is tried takes a pass over the graph.


def first_counterparts(graph: Graph, annotations: Annotations) -> dict[Node, Node]:
    """For each node, the one that does its job in the first of its repeated layers."""
    learned: set[Node] = set()
    for node in graph.nodes:
        if node.role in (Role.PARAMETER, Role.SEED) or any(
            v.node in learned for v in node.operands
        ):
            learned.add(node)
    counterparts: dict[Node, Node] = {}
    # Masks and position tables are often made by the first layer only, so they count apart.
    for is_learned, shortest in ((True, _SHORTEST_PERIOD), (False, 1)):
        nodes = [node for node in graph.nodes if (node in learned) == is_learned]
        kinds = [(n.operation.signature, n.role, tuple(annotations.get(n, ()))) for n in nodes]
        firsts = first_occurrences(kinds, shortest)
        counterparts |= {node: nodes[first] for node, first in zip(nodes, firsts, strict=True)}
    return counterparts


def first_occurrences(items: Sequence[Hashable], shortest: int) -> list[int]:
    """For each item, the index of its counterpart in the first period of its repeat, or its own."""
    codes: dict[Hashable, int] = {}
    sequence = np.array([codes.setdefault(item, len(codes)) for item in items])
    first = list(range(len(items)))
    pending = [(0, len(items))]
    while pending:
        low, high = pending.pop()
        length, period, start = _longest_repeat(sequence[low:high], shortest)
        if length:
            start += low
            for index in range(start + period, start + period + length):
                first[index] = index - period
            # The first period may hold repeats of its own.
            pending += [(low, start + period), (start + period + length, high)]
    for index, earlier in enumerate(first):
        first[index] = first[earlier]
    return first


def _longest_repeat(sequence: np.ndarray, shortest: int) -> tuple[int, int, int]:
    """How many items in a row equal the one a period later, that period, and where they start."""
    best = (0, 0, 0)
    for period in range(shortest, min(len(sequence) // 2, _LONGEST_PERIOD) + 1):
        if len(sequence) - period <= best[0]:
            break
        breaks = np.flatnonzero(np.r_[True, sequence[period:] != sequence[:-period], True])
        lengths = np.diff(breaks) - 1
        run = int(lengths.argmax())
        # The first and last layers often differ a little, so most of a period will do.
        if lengths[run] > best[0] and lengths[run] >= max(period // 2, _SHORTEST_PERIOD):
            best = (int(lengths[run]), period, int(breaks[run]))
    return best
