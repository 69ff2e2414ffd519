"""A training step as pure ops on specs: forward, then backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import torch

from tshard.propagation.call import Call, leaves, map_leaves
from tshard.propagation.propagate import whole_part
from tshard.propagation.registry import parts_of
from tshard.propagation.rule import Part, Rule
from tshard.propagation.schemas import Op, schema_of
from tshard.propagation.spec import Spec
from tshard.propagation.topology import Topology

ALIAS = torch.ops.aten.alias.default


class Role(Enum):
    """What a node is for. All but `OP` compute nothing, and only fix a tensor's layout."""

    OP = "op"
    HOLD = "hold"  # Lets several readers share one reshard.
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    INPUT = "input"
    OUTPUT = "output"
    SEED = "seed"  # The gradient of an output.
    GRADIENT = "gradient"
    UPDATE = "update"  # The new value of a buffer.


class Operation:
    """An op and its arguments, with replicated specs as tensors. Equal calls share one."""

    def __init__(
        self, op: Op, args: Sequence[object], kwargs: Mapping[str, object], returned: object
    ):
        self.op, self.args, self.kwargs = op, args, kwargs
        self.is_view = schema_of(op).is_view
        self.operands: tuple[Spec, ...] = tuple(leaves((args, kwargs), Spec))
        self.call = Call(op, args, kwargs) if self.operands else None  # A factory has none.
        if self.call and returned is None:
            returned = self.call.result_tree
        self.results: tuple[Spec, ...] = tuple(leaves(returned, Spec))
        self.has_rule = True
        if self.call is None:
            rule = Rule([], [[""] * spec.ndim for spec in self.results])
            self.part = Part(rule, (), tuple(range(len(self.results))))
        else:
            self.call.result_tree = returned  # The device's strides, which meta kernels may miss.
            parts = parts_of(self.call) or ()
            self.has_rule = len(parts) == 1
            self.part = parts[0] if self.has_rule else whole_part(self.call)
        self.rule = self.part.rule

    @cached_property
    def signature(self) -> str:
        """All that strategies depend on. It is the same in every process."""
        return f"{self.op} {self.operands} {self.results} {self.rule} {self.rule.sizes}"


@dataclass(eq=False)
class Node:
    """One op. An op that writes to its first operand stands for that op on a copy."""

    operation: Operation
    operands: tuple[Output, ...] = ()
    role: Role = Role.OP
    name: str = ""
    like: Node | None = None  # The node whose layout this one must have.

    @property
    def results(self) -> list[Output]:
        return [Output(self, index) for index in range(len(self.operation.results))]

    def __repr__(self) -> str:
        return str(self.operation.op) if self.role is Role.OP else f"{self.role.value} {self.name}"


@dataclass(frozen=True)
class Output:
    """One of a node's results."""

    node: Node
    index: int = 0

    @property
    def spec(self) -> Spec:
        return self.node.operation.results[self.index]


class Operations:
    """Makes nodes, so that a call that recurs in every layer is analysed once."""

    def __init__(self) -> None:
        self._known: dict[Any, Operation] = {}

    def node(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], returned: object = None
    ) -> Node:
        """A call on values. `returned` has specs as tensors; by default a meta kernel tells."""
        operands = tuple(leaves((args, kwargs), Output))
        args, kwargs = map_leaves(lambda value: value.spec, (args, kwargs), Output)
        return Node(self._operation(op, args, kwargs, returned), operands)

    def marker(
        self, role: Role, of: Output | Spec, name: str = "", like: Node | None = None
    ) -> Node:
        """A node that brings in a tensor of some spec, or passes on a value."""
        spec, operands = (of.spec, (of,)) if isinstance(of, Output) else (of, ())
        return Node(self._operation(ALIAS, (spec,), {}, spec), operands, role, name, like)

    def _operation(self, op: Op, args: Any, kwargs: Any, returned: object) -> Operation:
        key = (op, _freeze(args), _freeze(kwargs), _freeze(returned))
        if key not in self._known:
            self._known[key] = Operation(op, args, kwargs, returned)
        return self._known[key]


def _freeze(tree: object) -> object:
    if isinstance(tree, (list, tuple, dict)):
        return tuple(map(_freeze, tree.items() if isinstance(tree, dict) else tree))
    return repr(tree) if isinstance(tree, (int, float, complex)) else tree  # 1 is not 1.0.


class Graph:
    """Nodes in running order. Those from `backward_start` on make up the backward pass."""

    def __init__(self, mesh: Topology, forward: Sequence[Node], backward: Sequence[Node]) -> None:
        self.mesh = mesh
        self.offloads = False  # Parameters, gradients and optimizer state rest on the host.
        self.nodes = [*forward, *backward]
        self.backward_start = len(forward)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.readers: dict[Output, list[tuple[Node, int]]] = defaultdict(list)
        for node in self.nodes:
            for slot, value in enumerate(node.operands):
                self.readers[value].append((node, slot))

    def with_role(self, *roles: Role) -> list[Node]:
        return [node for node in self.nodes if node.role in roles]

    def edges(self) -> Iterator[tuple[Output, Node, int]]:
        """Each value that is read, with its reader and its place among that one's operands."""
        for node in self.nodes:
            for slot, value in enumerate(node.operands):
                if slot not in node.operation.rule.unread:
                    yield value, node, slot
