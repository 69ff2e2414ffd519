"""A graph as an optimisation problem: one variable for each set of nodes that are solved alike."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tshard.propagation.graph.completion import Annotations, complete, keeping, strategy_of
from tshard.propagation.graph.costs import op_seconds, reshard_seconds
from tshard.propagation.graph.graph import Graph, Node, Role
from tshard.propagation.graph.memory import Allocation, allocations_of, copy_bytes, usage
from tshard.propagation.graph.menus import Edge, menus_of
from tshard.propagation.graph.repeats import first_counterparts
from tshard.propagation.graph.solver import Tables
from tshard.propagation.rule import Choice
from tshard.propagation.spec import Spec
from tshard.propagation.strategies import Strategy

Assignment = list[Strategy]  # One per variable.
Options = Sequence[Sequence[Strategy]]  # Several per variable.
Groups = tuple[tuple[int, ...], ...]  # Of mesh axes. The axes of a group make the same choice.


class Space:
    """The variables of a graph, their options, and the tables of time and memory over those."""

    def __init__(self, graph: Graph, annotations: Annotations, optimizer_states: int) -> None:
        self.graph, self.annotations = graph, annotations
        self.nodes: list[Node] = []  # The first of each variable.
        self.variable: dict[Node, int] = {}
        counterparts = first_counterparts(graph, annotations)
        for node in graph.nodes:
            leader = node.like or counterparts[node]
            if leader is node:
                self.variable[node] = len(self.nodes)
                self.nodes.append(node)
            self.variable[node] = self.variable[leader]
        self._counts = Counter(self.variable.values())
        self._edges = Counter(
            Edge(self.variable[value.node], value.index, self.variable[reader], slot)
            for value, reader, slot in graph.edges()
        )
        self._fixed = {
            self.variable[node]: [keeping(node, placement) for placement in placements]
            for node, placements in annotations.items()
        }
        self._menus = menus_of(self.nodes, self._edges, self._fixed)
        self._reshard_seconds = cache(reshard_seconds)

        # Allocations whose sizes follow from the same variables share one term, which is priced
        # once.
        allocations = allocations_of(graph, optimizer_states)
        terms: dict[Edge | tuple[int, int], int] = {}
        self._starts, self._stops, self._copies, self._term_of = np.array(
            [
                (a.start, a.stop, a.copies, terms.setdefault(self._term(a), len(terms)))
                for a in allocations
            ]
        ).T
        self._terms = list(terms)

    def _term(self, allocation: Allocation) -> Edge | tuple[int, int]:
        """What decides an allocation's size: a variable's result, or the two ends of an edge."""
        result = self.variable[allocation.value.node], allocation.value.index
        if allocation.reader is None:
            return result
        return Edge(*result, self.variable[allocation.reader[0]], allocation.reader[1])

    def completed(self) -> Assignment:
        strategies = complete(self.graph, self.annotations)
        return [strategies[node] for node in self.nodes]

    def expand(self, assignment: Assignment) -> dict[Node, Strategy]:
        return {node: assignment[variable] for node, variable in self.variable.items()}

    def count_pairs(self) -> int:
        """At most how many columns it takes to solve all axes together."""
        axes = sum(size > 1 for size in self.graph.mesh.shape)
        sizes = [1 if v in self._fixed else len(menu) ** axes for v, menu in enumerate(self._menus)]
        return sum(sizes[edge.producer] * sizes[edge.reader] for edge in self._edges)

    def options(self, around: Sequence[Assignment], free: Groups) -> Options:
        """These strategies, and all that differ from them only along the `free` axes."""
        return [
            self._options(variable, [assignment[variable] for assignment in around], free)
            for variable in range(len(self.nodes))
        ]

    def _options(self, variable: int, around: list[Strategy], free: Groups) -> list[Strategy]:
        if variable in self._fixed:
            return around[:1]
        operation, menu = self.nodes[variable].operation, self._menus[variable]
        found = {(s.input_specs, s.output_specs): s for s in around}
        for current in around if free else ():
            others = {
                (axis,): self._spellings(variable, axis, choice)
                for axis, choice in enumerate(current.choices)
                if not any(axis in group for group in free)
            }
            menus = dict.fromkeys(free, menu) | others
            for picks in itertools.product(*menus.values()):
                by_axis = {a: pick for group, pick in zip(menus, picks, strict=True) for a in group}
                choices = tuple(by_axis[axis] for axis in sorted(by_axis))
                if strategy := strategy_of(operation, choices):
                    found.setdefault((strategy.input_specs, strategy.output_specs), strategy)
        return list(found.values())

    def _spellings(self, variable: int, axis: int, choice: Choice) -> list[Choice]:
        """Choices that act alike along this axis, but go together with different ones elsewhere."""
        operation, axes = self.nodes[variable].operation, range(self.graph.mesh.ndim)
        whole = operation.rule.replicate()

        def effect(other: Choice) -> object:
            alone = strategy_of(operation, tuple(other if a == axis else whole for a in axes))
            return alone and (alone.input_specs, alone.output_specs)

        others = [c for c in self._menus[variable] if c.factor == choice.factor and c != choice]
        return [choice, *(other for other in others if effect(other) == effect(choice))]

    def time_tables(self, options: Options) -> Tables:
        """Seconds by option: a vector for each op, and a matrix for each edge's reshard."""
        tables = Tables()
        for variable, node in enumerate(self.nodes):
            if node.role is Role.OP:
                times = [op_seconds(node.operation, strategy) for strategy in options[variable]]
                tables.add((variable,), self._counts[variable] * np.array(times))
        for edge, count in self._edges.items():
            table = _edge_table(edge, options, self._reshard_seconds)
            tables.add((edge.producer, edge.reader), count * table)
        return tables

    def memory_tables(self, options: Options, position: int) -> Tables:
        """The bytes in use while the node at `position` runs."""
        live = (self._starts <= position) & (position <= self._stops)
        counts = np.bincount(self._term_of[live], self._copies[live])
        tables = Tables()
        for index in np.flatnonzero(counts):
            variables, table = _term_table(self._terms[index], options)
            tables.add(variables, counts[index] * table)
        return tables

    def seconds(self, assignment: Assignment) -> float:
        tables = self.time_tables([[strategy] for strategy in assignment])
        return math.fsum(table.item() for table in tables.values())

    def usage(self, assignment: Assignment) -> np.ndarray:
        options = [[strategy] for strategy in assignment]
        sizes = np.array([_term_table(term, options)[1].item() for term in self._terms])
        return usage(self._starts, self._stops, sizes[self._term_of] * self._copies)


def _term_table(
    term: Edge | tuple[int, int], options: Options
) -> tuple[tuple[int, ...], np.ndarray]:
    if isinstance(term, Edge):
        return (term.producer, term.reader), _edge_table(term, options, copy_bytes)
    variable, result = term
    sizes = [strategy.output_specs[result].largest_shard_bytes for strategy in options[variable]]
    return (variable,), np.array(sizes)


def _edge_table(edge: Edge, options: Options, price: Callable[[Spec, Spec], float]) -> np.ndarray:
    """[producer's options, reader's options]: the price of resharding between the two."""
    sources = [strategy.output_specs[edge.result] for strategy in options[edge.producer]]
    targets = [strategy.input_specs[edge.slot] for strategy in options[edge.reader]]
    return np.array([[price(source, target) for target in targets] for source in sources])
