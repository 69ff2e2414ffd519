"""One rank's view of a planned call, and the choice of the function that it runs.

A local form has two stages. Its *builder*, registered with `@local`, runs once for each plan. It
gets a `Site`, and returns the function that then runs on the shards at every call, or None if the
op itself will do. So whatever depends only on layouts belongs in the builder.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tshard._torch import subclass
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Axes, Mesh
from tshard.events import OpCause
from tshard.kernels.boxes import Span
from tshard.propagation.call import Call, leaves, map_leaves
from tshard.propagation.placements import Partial
from tshard.propagation.propagate import Selection
from tshard.propagation.registry import user_rules
from tshard.propagation.rules.pointwise import is_pointwise, is_random_fill
from tshard.propagation.spec import Coordinate, Shape, Spec
from tshard.propagation.windows import SPATIAL
from tshard.transfer.eager import narrowed

Function = Callable[..., Any]  # Takes the op's own arguments, with shards for tensors.
Builder = Callable[["Site"], Function | None]  # None: the op itself will do.
Fuser = Callable[["Site", int], Function | None]


class LocalForm(NamedTuple):
    build: Builder
    any_size: bool


_forms: dict[str, LocalForm] = {}
fusers: dict[str, Fuser] = {}


def local(names: str, any_size: bool = False) -> Callable[[Builder], Builder]:
    """Register what builds the shard-local form of some ops, once for each plan.

    A compiled form holds only for the example's sizes, unless it is for `any_size`. Such a form
    takes sizes from the site's methods alone, or else calls `Site.fix_sizes`.
    """

    def register(builder: Builder) -> Builder:
        _forms.update(dict.fromkeys(names.split(), LocalForm(builder, any_size)))
        return builder

    return register


def fuses(names: str) -> Callable[[Fuser], Fuser]:
    """Register a form that takes one operand, whose index it is given, as a `Deferred`."""

    def register(fuser: Fuser) -> Fuser:
        fusers.update(dict.fromkeys(names.split(), fuser))
        return fuser

    return register


def form_of(call: Call) -> LocalForm | None:
    """The op's local form, if it has one. A user's comes before the built-in one."""
    own = user_rules.get(call.op)
    if own and own.local:
        function = own.local
        return LocalForm(lambda site: partial(function, site.stack), any_size=True)
    name = "spatial" if SPATIAL.fullmatch(call.schema.name) else call.schema.name
    return _forms.get("random_fill" if is_random_fill(call.op) else name)


class Deferred(ABC):
    """A result whose reader may have a cheaper way than to build it."""

    like: Tensor

    @abstractmethod
    def __call__(self) -> Tensor: ...

    def stride(self) -> None:
        """Not the strides that any plan expects, which takes dispatch off its hot path."""
        return None


class Site:
    """A planned call as the rank at `here` sees it. Local forms ask it all that they need.

    `inputs` and `outputs` are the specs in which the op reads its operands and leaves its results.
    While torch traces, a subclass answers with symbolic sizes.
    """

    is_traced = False

    def __init__(self, call: Call, selection: Selection, mesh: Mesh, here: Coordinate) -> None:
        self.call, self.selection, self.mesh, self.here = call, selection, mesh, here
        self.inputs, self.outputs = selection.input_specs, selection.output_specs
        self.op = subclass.kernel_of(call.op)
        self.strategy = selection.considered.cheapest()[0]
        self.exchange_axes = self.strategy.exchange_axes

    def shape(self, spec: Spec) -> Shape:
        """The shape of this rank's shard."""
        return spec.local_shape(self.here)

    def strides(self, spec: Spec) -> Shape:
        return spec.local_strides(self.here)

    def whole_shape(self, spec: Spec) -> Shape:
        return spec.shape

    def fix_sizes(self, dim: int | None = None) -> None:
        """Say that the form holds only for these integer arguments, and this size of `dim`."""

    def share(self, spec: Spec, dims: Iterable[int]) -> float:
        """This rank's part of some dims, which is the same at any size that a graph allows."""
        held = spec.local_shape(self.here)
        return math.prod(held[dim] / spec.shape[dim] for dim in dims if spec.axes_of(dim))

    def narrowed(self, whole: Tensor, spec: Spec, borrow: bool = False) -> Tensor:
        return narrowed(whole, spec, self.here, borrow)

    def spans(self, spec: Spec, dim: int) -> list[Span]:
        """The range that this rank holds of each factor of `dim`."""
        return [Span(*span) for span in spec.spans(dim % spec.ndim, self.here)]

    def input(self, name: str) -> Spec:
        """The spec in which the op reads its argument of this name."""
        return self.inputs[self.call.owners.index(name)]

    @property
    def is_empty(self) -> bool:
        """Whether this rank holds none of some factor that is sharded."""
        return any(
            size == 0 and spec.axes_of(dim)
            for spec in (*self.strategy.input_specs, *self.strategy.output_specs)
            for dim, size in enumerate(spec.local_shape(self.here))
        )

    def with_arguments(self, **changes: object) -> Function:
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

    def stack(self, statistics: Tensor, axes: Axes | None = None) -> Tensor:
        """The statistics of all ranks that share these rows, or `axes`, along a new first dim."""
        cause = OpCause(self.call, self.selection, exchanges_statistics=True)
        return Channel(self.mesh, axes or self.exchange_axes, cause).stack(statistics)

    def blank(self, spec: Spec, like: Tensor, device: torch.device | None = None) -> Tensor:
        """What an empty shard contributes to a result: nothing, or a reduction's identity."""
        kinds = [p.reduce_op for p in spec.placements if isinstance(p, Partial)]
        shape, strides = self.shape(spec), self.strides(spec)
        shard = like.new_empty_strided(shape, strides, dtype=spec.shard_dtype, device=device)
        return shard.fill_(identity(kinds[0], spec.dtype) if kinds else 0)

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
    """The value that leaves a reduction unchanged, such as 0 for a sum and -inf for a max."""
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


def function_at(site: Site) -> Function:
    """The op's local form; or else the op itself, or a stand-in if this rank's shard is empty."""
    call = site.call
    form = form_of(call)
    function = form and form.build(site)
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
