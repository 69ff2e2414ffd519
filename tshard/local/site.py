"""One rank's view of a planned call, and the choice of the function that it runs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tshard import events
from tshard._torch import subclass
from tshard.comm import collectives
from tshard.comm.mesh import Mesh
from tshard.kernels.boxes import Span
from tshard.propagation.call import Call, leaves, map_leaves
from tshard.propagation.placements import Partial
from tshard.propagation.propagate import Selection
from tshard.propagation.rules.pointwise import is_pointwise, is_random_fill
from tshard.propagation.spec import Coordinate, Shape, Spec

Function = Callable[..., Any]  # Takes the op's own arguments, with shards for tensors.
Builder = Callable[["Site"], Function | None]  # None: the op itself will do.

_builders: dict[str, Builder] = {}


def local(names: str) -> Callable[[Builder], Builder]:
    """Register what builds the shard-local form of some ops, once for each plan."""

    def register(builder: Builder) -> Builder:
        _builders.update(dict.fromkeys(names.split(), builder))
        return builder

    return register


class Deferred(ABC):
    """A result whose reader may have a cheaper way than to build it."""

    like: Tensor

    @abstractmethod
    def __call__(self) -> Tensor: ...

    def stride(self) -> None:
        """Not the strides that any plan expects, which takes dispatch off its hot path."""
        return None


class Site:
    def __init__(self, call: Call, selection: Selection, mesh: Mesh, here: Coordinate) -> None:
        self.call, self.selection, self.mesh, self.here = call, selection, mesh, here
        self.inputs, self.outputs = selection.input_specs, selection.output_specs
        self.op = subclass.kernel_of(call.op)
        self.strategy = selection.considered.cheapest()[0]
        self.exchange_axes = self.strategy.exchange_axes

    def shape(self, spec: Spec) -> Shape:
        return spec.local_shape(self.here)

    def spans(self, spec: Spec, dim: int) -> list[Span]:
        return [Span(*span) for span in spec.spans(dim % spec.ndim, self.here)]

    def input(self, name: str) -> Spec:
        return self.inputs[self.call.owners.index(name)]

    @property
    def is_empty(self) -> bool:
        """Whether this rank holds none of some factor that is sharded."""
        return any(
            size == 0 and spec.axes_of(dim)
            for spec in (*self.strategy.input_specs, *self.strategy.output_specs)
            for dim, size in enumerate(self.shape(spec))
        )

    def with_arguments(self, **changes: Any) -> Function:
        """The op, with some of its arguments replaced."""
        op, names, count = self.op, self.call.schema.arguments, len(self.call.args)
        by_position = [(names.index(k), v) for k, v in changes.items() if k in names[:count]]
        by_name = {k: v for k, v in changes.items() if k not in names[:count]}

        def run(*args: Any, **kwargs: Any) -> Any:
            changed = list(args)
            for position, value in by_position:
                changed[position] = value
            return op(*changed, **kwargs | by_name)

        return run

    def stack(self, statistics: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
        """The statistics of all ranks that share these rows, or `axes`, along a new first dim."""
        events.cause = self
        return collectives.stack_of(statistics, self.mesh, axes or self.exchange_axes)

    def blank(self, spec: Spec, like: Tensor, device: Any = None) -> Tensor:
        """What an empty shard contributes to a result: nothing, or a reduction's identity."""
        shard = like.new_empty_strided(
            self.shape(spec), spec.local_strides(self.here), dtype=spec.dtype, device=device
        )
        return shard.fill_(self.filler(spec))

    def filler(self, spec: Spec) -> float:
        kinds = [p.reduce_op for p in spec.placements if isinstance(p, Partial)]
        return identity(kinds[0], spec.dtype) if kinds else 0

    def skip(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the op on an empty shard, which many kernels refuse."""
        if self.call.written:
            return args[0]
        like, specs = next(leaves((args, kwargs), Tensor)), iter(self.outputs)
        return map_leaves(
            lambda _: self.blank(next(specs), like, kwargs.get("device")),
            self.call.result_tree,
            Spec,
        )


def identity(reduce_op: str, dtype: torch.dtype) -> float:
    if reduce_op not in ("max", "min"):
        return int(reduce_op == "product")
    if dtype == torch.bool:
        return reduce_op == "min"
    if dtype.is_floating_point:
        return math.inf if reduce_op == "min" else -math.inf
    return torch.iinfo(dtype).max if reduce_op == "min" else torch.iinfo(dtype).min


def function_for(call: Call, selection: Selection | None) -> Function:
    """What this rank runs once the operands are in the selection's layouts, or else whole."""
    mesh = call.mesh
    assert isinstance(mesh, Mesh)
    if mesh.coordinate is None:
        return _from_outside(call, mesh)
    if selection is None:
        return subclass.kernel_of(call.op)
    return function_at(Site(call, selection, mesh, mesh.coordinate))


def has_local_form(call: Call) -> bool:
    return call.schema.name in _builders


def function_at(site: Site) -> Function:
    call = site.call
    builder = _builders.get("random_fill" if is_random_fill(call.op) else call.schema.name)
    function = builder and builder(site)
    if function:
        return function
    # These take empty shards, and so can check their scalars on every rank, or add their bias.
    part = site.strategy.part
    takes_empty = part and (part.rule.addends or len(part.operands) < len(call.operands))
    takes_empty = takes_empty or call.schema.name.startswith(("_foreach_", "_fused_", "_amp_"))
    return site.skip if site.is_empty and not (takes_empty or is_pointwise(call.op)) else site.op


def _from_outside(call: Call, mesh: Mesh) -> Function:
    """A rank outside the mesh holds empty tensors, and knows no values."""
    try:
        returns_nothing_new = call.written or not call.schema.returned
        tree = None if returns_nothing_new else call.result_tree
    except (NotImplementedError, RuntimeError) as error:
        raise RuntimeError(
            f"this rank is outside the {mesh}, so it cannot know what {call} returns; "
            "run the op only where device_mesh.get_coordinate() is not None"
        ) from error

    def run(*args: Any, **kwargs: Any) -> Any:
        like = next(leaves((args, kwargs), Tensor))
        if is_random_fill(call.op) and not like.is_meta:  # Keeps the generator in step.
            whole = like.new_empty_strided(call.operands[0].shape, call.operands[0].strides)
            call.op(whole, *args[1:], **kwargs)
        device = kwargs.get("device")
        return map_leaves(lambda s: like.new_empty(0, dtype=s.dtype, device=device), tree, Spec)

    return run
