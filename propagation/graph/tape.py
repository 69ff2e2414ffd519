"""Functionalization: turns a run of ops, with views and writes, into nodes that change nothing.

A write becomes a node that returns the new value. A write to a view is also carried back to its
base by the view's inverse, and other views of that base are made again when they are next read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tshard.propagation.call import Call, leaves, map_leaves
from tshard.propagation.graph.graph import Node, Operations, Output, Role
from tshard.propagation.schemas import Op, functional_form, schema_of
from tshard.propagation.spec import Spec

aten = torch.ops.aten

# For each view, the op that returns its base with the viewed part replaced.
_SCATTERS = {
    "as_strided": aten.as_strided_scatter.default,
    "diagonal": aten.diagonal_scatter.default,
    "select": aten.select_scatter.default,
    "slice": aten.slice_scatter.default,
}
# Views that keep the order of the elements, so that a plain `view` undoes them.
_KEEP_ORDER = ("_reshape_alias", "_unsafe_view", "expand", "squeeze", "unsqueeze", "view")


def _windows_overlap(unfold: Call) -> bool:
    whole = unfold.self
    return bool(
        whole.ndim and whole.numel and unfold.step < unfold.size < whole.shape[unfold.dimension]
    )


@dataclass(eq=False)
class Cell:
    """What a tensor of the program holds now. A view remembers how to read its `base` again."""

    value: Output
    base: Cell | None = None
    read_from: Output | None = None  # What the base held when `value` was made.


class Tape:
    """The nodes so far, in running order. A write makes a new node, and changes no old one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._operations = Operations()

    def mark(self, role: Role, of: Cell | Spec, name: str = "", like: Node | None = None) -> Cell:
        """Add a node that computes nothing, such as a parameter, an input or an output."""
        source = self.read(of) if isinstance(of, Cell) else of
        self.nodes.append(self._operations.marker(role, source, name, like))
        return Cell(Output(self.nodes[-1]))

    def record(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], returned: object
    ) -> list[Cell]:
        """Note a call on cells that returned these specs. Gives a cell for each spec."""
        schema = schema_of(op)
        if schema.name in ("alias", "detach"):
            return [args[0]]
        if schema.name in ("lift_fresh", "lift_fresh_copy"):
            return [Cell(self.read(args[0]))]
        if schema.name == "as_strided" and args[0].base is not None:
            raise NotImplementedError("a plan cannot follow as_strided of a view; clone() it first")
        if torch.Tag.inplace_view in op.tags:
            return self.record(self._functional(op), args, kwargs, returned)
        if schema.name.startswith("_foreach_") and len(args[0]) > 1:
            return self._record_each(op, args, kwargs, returned)
        given = dict(zip(schema.arguments, args, strict=False)) | dict(kwargs)
        written = list(leaves([given.get(name) for name in schema.written], Cell))
        args, kwargs = map_leaves(self.read, (args, kwargs), Cell)
        if not written:
            base = given[schema.arguments[0]] if schema.is_view else None
            results = self._emit(op, args, kwargs, returned)
            return [Cell(value, base, args[0] if base else None) for value in results]
        if schema.written != schema.arguments[:1] or not isinstance(returned, Spec):
            op, returned = self._functional(op), None
            kwargs = {name: item for name, item in kwargs.items() if name not in schema.outs}
        for cell, value in zip(written, self._emit(op, args, kwargs, returned), strict=True):
            if not schema.outs or cell.value.spec.numel:  # An empty `out` takes any shape.
                value = self._stored_as(value, cell.value.spec)
            self._write(cell, value)
        return written

    def read(self, cell: Cell) -> Output:
        """The cell's value now. A view whose base has been written since is made again."""
        if cell.base is not None and (source := self.read(cell.base)) != cell.read_from:
            self.nodes.append(Node(cell.value.node.operation, (source,)))
            cell.value, cell.read_from = Output(self.nodes[-1], cell.value.index), source
        return cell.value

    def _emit(
        self, op: Op, args: Sequence[object], kwargs: Mapping[str, object], returned: object = None
    ) -> list[Output]:
        self.nodes.append(self._operations.node(op, args, kwargs, returned))
        return self.nodes[-1].results

    def _stored_as(self, value: Output, destination: Spec) -> Output:
        """A write keeps its destination's dtype and strides, and views count on them."""
        if value.spec.shape != destination.shape:  # An `out` that is resized has new strides.
            destination = value.spec.replace(dtype=destination.dtype)
        if (value.spec.dtype, value.spec.strides) == (destination.dtype, destination.strides):
            return value
        options = {"dtype": destination.dtype}
        return self._emit(aten._to_copy.default, (value,), options, destination)[0]

    def _record_each(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, object], returned: object
    ) -> list[Cell]:
        """A foreach op becomes one node per element, since each has its own strategy."""

        def element(item: object, i: int) -> object:
            return item[i : i + 1] if isinstance(item, (list, tuple)) else item

        cells = []
        for i in range(len(args[0])):
            named = {name: element(item, i) for name, item in kwargs.items()}
            cells += self.record(op, [element(a, i) for a in args], named, element(returned, i))
        return cells

    def _write(self, cell: Cell, value: Output) -> None:
        """Give a tensor a new value. A view passes it to its base, and so becomes stale."""
        if cell.base is None:
            cell.value = value
            return
        call, base = cell.value.node.operation.call, self.read(cell.base)
        assert call is not None
        name, rest, index = call.schema.name, call.args[1:], cell.value.index
        is_same_size = (value.spec.numel, value.spec.dtype) == (base.spec.numel, base.spec.dtype)
        if name in _SCATTERS:
            inverse = _SCATTERS[name], (base, value, *rest)
        elif name == "unbind":
            inverse = _SCATTERS["select"], (base, value, call.dim, index)
        elif "split" in name:
            sizes = [spec.shape[call.dim] for spec in call.results[: index + 1]]
            inverse = _SCATTERS["slice"], (base, value, call.dim, sum(sizes[:-1]), sum(sizes))
        elif name in ("_conj", "_neg_view", "t", "transpose"):
            inverse = call.op, (value, *rest)
        elif name == "permute":
            dims = [dim % base.spec.ndim for dim in call.dims]
            inverse = call.op, (value, [dims.index(dim) for dim in range(len(dims))])
        elif name == "unfold" and is_same_size and not _windows_overlap(call):
            inverse = aten.unfold_backward.default, (value, list(base.spec.shape), *rest)
        elif name in _KEEP_ORDER and is_same_size:
            inverse = aten.view.default, (value, list(base.spec.shape))
        else:
            raise NotImplementedError(
                f"a plan cannot follow a write through {call.op}; write to a copy instead"
            )
        self._write(cell.base, self._emit(*inverse, {}, base.spec)[0])

    @staticmethod
    def _functional(op: Op) -> Op:
        functional = functional_form(op)
        if functional is None:
            raise NotImplementedError(
                f"a plan cannot follow the writes of {op}; use an op that returns its result"
            )
        return functional
