"""The path of a traced op: plan it as eager mode would, move the operands, and run it locally."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tshard._torch import dynamo, subclass
from tshard.comm.mesh import Mesh, common_mesh
from tshard.compiling import shapes, sizes
from tshard.compiling.site import TracedSite, function_for
from tshard.compiling.sizes import SYMBOLS, Sizes, Untraceable
from tshard.compiling.transfer import Held, copy_of, move, transfer
from tshard.compiling.value import Traced, settle, value_of, whole, wrap
from tshard.core import gradients
from tshard.core.conversions import packed
from tshard.core.operands import (
    Args,
    Kwargs,
    axes_to_settle,
    returned_arguments,
    runs_as_is,
    takes_gaps,
    useful_decomposition,
    wrap_results,
)
from tshard.core.tensor import ShardedTensor, mesh_in
from tshard.core.value import is_dense
from tshard.local import Deferred
from tshard.propagation.call import Call, InvalidCall, leaves, map_leaves
from tshard.propagation.propagate import Selection, select, stands_for_parameter, whole_part
from tshard.propagation.registry import parts_of
from tshard.propagation.rules.pointwise import is_pointwise
from tshard.propagation.schemas import Op, schema_of
from tshard.propagation.spec import Spec


def dispatch(op: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    from tshard.compiling.special import handler_for  # Its handlers call back into this module.

    dynamo.keep_collectives_in_forward()
    return (handler_for(op) or run)(op, args, kwargs or {})


def run(op: Op, args: Args, kwargs: Kwargs, wanted: Spec | None = None) -> Any:
    """`wanted` is a layout in which the result would be most useful."""
    tensors = list(leaves((args, kwargs), Tensor))
    values = [value_of(t).freshen() if isinstance(t, ShardedTensor) else None for t in tensors]
    meshes = list(dict.fromkeys(mesh_in(value.spec) for value in values if value))
    if len(meshes) > 1:
        return _run_lifted(op, args, kwargs, meshes)
    operands = []
    for tensor, value in zip(tensors, values, strict=True):
        if value is None and tensor.requires_grad:
            gradients.watch_plain(tensor)
        operands.append(value.now if value else whole(tensor, meshes[0]))
    call = _example_call(op, args, kwargs, [held.spec for held in operands])
    with dynamo.untraced():
        selection = _plan(call, wanted)
    if selection is None and (function := useful_decomposition(call)):
        result = function(*args, **kwargs)
        if result is not NotImplemented:
            return result if any(call.schema.returned) else _own(result, call)
    targets = selection.input_specs if selection else [s.replicated() for s in call.operands]
    settles = [
        (value, axes)
        for i, value in enumerate(values)
        if value and (axes := axes_to_settle(call, i, targets[i]))
    ]
    if settles:
        settle(settles)
        return run(op, args, kwargs, wanted)
    if call.schema.is_view and values[0] and targets[0] is not operands[0].spec:
        values[0] = values[0].mirrored(targets[0])
        operands[0] = values[0].now
    moved = _moved(call, operands, values, targets)
    return _Execution(call, selection, args, kwargs, moved).run(operands, values)


def _example_call(op: Op, args: Args, kwargs: Kwargs, specs: Sequence[Spec]) -> Call:
    def example(number: Any) -> Any:
        known = dynamo.example_of(number)
        if known is None and is_pointwise(op):  # Nothing is linear in a number that may be NaN.
            return {torch.SymFloat: math.nan, torch.SymInt: 0}.get(type(number), False)
        if isinstance(number, torch.SymInt) or known is None:
            return sizes.hint(number)
        matters = not is_pointwise(op) or any(spec.partial_axes for spec in specs)
        return type(known)(number) if matters else known

    remaining = iter(specs)
    tree = map_leaves(lambda _: next(remaining), (args, kwargs), Tensor)
    return Call(op, *map_leaves(example, tree, SYMBOLS))


def _plan(call: Call, wanted: Spec | None) -> Selection | None:
    """None stands for a decomposition, or else for making every operand whole."""
    if call.schema.outs or runs_as_is(call, wanted):
        return None
    try:
        parts = parts_of(call)
        if parts or call.schema.is_view:
            return select(call, parts or [whole_part(call)], wanted)
    except (NotImplementedError, InvalidCall):  # If the call is invalid, the op itself says so.
        pass
    return None


def _own(result: Any, call: Call) -> Any:
    """The op itself would return new tensors, with its own choice of strides."""
    try:
        with dynamo.untraced():
            specs = call.results
    except (NotImplementedError, InvalidCall):
        specs = ()
    expected = iter(specs if len(specs) == len(list(leaves(result, Tensor))) else ())

    mesh = mesh_in(call.operands[0])

    def own(tensor: Tensor) -> Tensor:
        is_sharded = isinstance(tensor, ShardedTensor)
        held = value_of(tensor).freshen().now if is_sharded else whole(tensor, mesh)
        like = next(expected, held.spec)
        strides = packed(like if like.shape == held.spec.shape else held.spec).strides
        return wrap(Traced(copy_of(held, held.spec.replace(strides=strides, is_parameter=False))))

    return map_leaves(own, result, Tensor)


def _run_lifted(op: Op, args: Args, kwargs: Kwargs, meshes: Sequence[Mesh]) -> Any:
    with dynamo.untraced():
        mesh = common_mesh(meshes)
    if mesh is None:
        shown = " and ".join(f"a {mesh}" for mesh in meshes)
        raise ValueError(
            f"{op} got operands on unrelated meshes: {shown}. Use one mesh, or slices of one"
        )
    writes = bool(schema_of(op).written)

    def lift(tensor: Tensor) -> Tensor:
        value = value_of(tensor)
        return tensor if value.spec.mesh is mesh else wrap(value.lifted(mesh, writes))

    wide_args, wide_kwargs = map_leaves(lift, (args, kwargs), ShardedTensor)
    result = dispatch(op, (), wide_args, wide_kwargs)
    return args[0] if writes and result is wide_args[0] else result


def _moved(
    call: Call, operands: list[Held], values: list[Traced | None], targets: Sequence[Spec]
) -> list[Held]:
    results, moving = list(operands), []
    for i, (held, value, target) in enumerate(zip(operands, values, targets, strict=True)):
        last = value.scattered if value else None
        if value and last and (last[0], last[1].spec) == (value.root.version, target):
            results[i] = last[1]
        elif held.spec is not target:
            moving.append(i)
    arrivals = transfer([operands[i] for i in moving], [targets[i] for i in moving])
    for i, held in zip(moving, arrivals, strict=True):
        if is_dense(held.spec) and not takes_gaps(call):
            held = held._replace(shard=sizes.fit(held.shard, held.spec))
        results[i] = held
        if (value := values[i]) and operands[i].spec.partial_axes:
            value.scattered = value.root.version, held
    return results


class _Execution:
    """The local op on operands that are in place, and the wrapping of its results."""

    def __init__(
        self, call: Call, selection: Selection | None, args: Args, kwargs: Kwargs, moved: list[Held]
    ) -> None:
        self.call, self.selection, self.moved = call, selection, moved
        self.args, self.kwargs, self.mesh = args, kwargs, mesh_in(call.operands[0])
        self.function: Callable[..., Any] = subclass.kernel_of(call.op)
        if selection is None:
            return
        geometry = shapes.result_geometry(call, args, kwargs)
        if not call.schema.returned:
            geometry = [(held.shape, ()) for held in moved][: len(selection.output_specs)]
        self.strides = [strides for _, strides in geometry]
        self.outputs = [
            (spec, sizes.conformed(spec, shape))
            for spec, (shape, _) in zip(selection.output_specs, geometry, strict=True)
        ]
        inputs = [held[:2] for held in moved]
        for strategy in selection.considered.cheapest():
            assert strategy.part is not None
            part, unread = strategy.part, strategy.part.rule.unread
            read = [inputs[operand] for i, operand in enumerate(part.operands) if i not in unread]
            shapes.require_alignment(call, read + [self.outputs[i] for i in part.results])
        self.function = function_for(
            TracedSite(call, selection, inputs, self.outputs), args, kwargs
        )

    def _apply(self, shards: Sequence[Tensor]) -> Any:
        remaining = iter(shards)
        args, kwargs = map_leaves(lambda _: next(remaining), (self.args, self.kwargs), Tensor)
        return self.function(*args, **kwargs)

    def run(self, operands: list[Held], values: list[Traced | None]) -> Any:
        call = self.call
        result = self._apply([held.shard for held in self.moved])
        for i in call.written:
            if self.moved[i] is not operands[i]:
                operands[i].shard.copy_(move(self.moved[i], operands[i].spec).shard)
            if value := values[i]:
                value.note_write()
        if any(call.schema.returned):
            return returned_arguments(call, self.args, self.kwargs)
        if self.selection is None:
            return map_leaves(self._wrap_whole, result, Tensor)
        viewed = values[0] if call.schema.is_view else None
        return wrap_results(call, result, lambda shard, i: self._wrap(shard, i, viewed))

    def _wrap_whole(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        held = whole(tensor, self.mesh, stands_for_parameter(self.call))
        return wrap(Traced(held, tensor.stride()))

    def _wrap(self, result: Tensor | Deferred, index: int, viewed: Traced | None) -> Tensor:
        shard = result() if isinstance(result, Deferred) else result
        (spec, shape), strides = self.outputs[index], self.strides[index]
        if spec.is_replicated and spec.shape != sizes.hints(shard.shape):
            return self._wrap_whole(shard)  # A meta kernel may misjudge a scratch result.
        spec = spec.replace(strides=sizes.hints(strides))
        self._require_shape(shard, spec, shape)
        if viewed is None:
            value = Traced(Held(spec, shape, sizes.fit(shard, spec)), strides)
            value.deferred = result if isinstance(result, Deferred) else None
            return wrap(value)

        def redo(base: Tensor) -> Tensor:
            return list(leaves(self._apply([base]), Tensor))[index]  # type: ignore[no-any-return]

        return wrap(viewed.view(Held(spec, shape, shard), strides, redo), self.args[0])

    def _require_shape(self, shard: Tensor, spec: Spec, shape: Sizes) -> None:
        assert self.mesh.coordinate is not None
        expected = sizes.local_shape(spec, shape, self.mesh.coordinate)
        if shard.ndim != len(expected):
            raise Untraceable(f"{self.call}, whose shard has the shape {list(shard.shape)}")
        for pair in zip(shard.shape, expected, strict=True):
            sizes.require_equal(*pair, self.call)
