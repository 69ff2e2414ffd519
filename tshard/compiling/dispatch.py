"""The path of a traced op: plan it as eager mode would, and guard the sizes that the plan suits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from tshard._torch import autograd, compat, dynamo
from tshard.compiling import shapes
from tshard.compiling.site import TracedSite, function_for
from tshard.compiling.value import Traced, ViewOp, traced
from tshard.core.autograd import leaf_hooks
from tshard.core.dispatch.execution import Args, Execution, Kwargs
from tshard.core.dispatch.handlers import handler_for
from tshard.core.dispatch.op_plan import OpPlan, plan_on_wholes, plan_op
from tshard.core.dispatch.split_call import mesh_of_call, run_in_parts, writes_twice
from tshard.core.tensor import ShardedTensor
from tshard.core.value import Value
from tshard.kernels.graph_ops import registered_kernels
from tshard.local.site import Deferred, Function
from tshard.propagation.call import Call, InvalidCall, leaves, map_leaves
from tshard.propagation.rules.pointwise import is_pointwise
from tshard.propagation.schemas import Op, composite_kernel, schema_of
from tshard.propagation.spec import Spec, packed, stride_order
from tshard.transfer import sizes
from tshard.transfer.sizes import SYMBOLS, Untraceable

aten = torch.ops.aten
_handler_for = cache(handler_for)
_MAY_OVERLAP = ("as_strided", "unfold")


def dispatch(op: Op, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
    dynamo.keep_collectives_in_forward()
    kwargs, first = kwargs or {}, args[0] if args else None
    source = traced(first._value) if isinstance(first, ShardedTensor) else None
    if source and op is aten.embedding.default and source.born is None and args[0].grad_fn:
        autograd.leave_note(args[0], source.spec)  # A graph's inputs are no leaves.
    given = source.origin.input if source else None
    if (
        given
        and given.is_offset
        and op is aten.as_strided.default
        and args[3:] not in ((), (None,))
    ):
        raise Untraceable(f"as_strided with an offset on the input {given.spec}, itself a view")
    handler = _handler_for(op)
    result = handler(run, op, args, kwargs) if handler else run(op, args, kwargs)
    if given and op is aten.clone.default and isinstance(result, ShardedTensor):
        # In some passes torch clones an input that is written, and expects the input's layout.
        traced(result._value).born = None
    if source and schema_of(op).is_view and not composite_kernel(op):
        rest = (*args[1:],)
        for index, view in enumerate(leaves(result, ShardedTensor)):
            if view._value is not source:
                view._value.path = (*source.path, ViewOp(op, rest, index))
    return result


def run(op: Op, args: Args, kwargs: Kwargs, wanted: Spec | None = None) -> Any:
    mesh = mesh_of_call(op, args, kwargs)
    if mesh is None or (schema_of(op).written and writes_twice(op, args)):
        return run_in_parts(op, args, kwargs, one_by_one=mesh is not None)
    operands = []
    for tensor in leaves((args, kwargs), Tensor):
        if isinstance(tensor, ShardedTensor):
            operands.append(traced(tensor._value).freshen())
        else:
            operands.append(Traced.whole(tensor, mesh))
            if tensor.requires_grad:
                leaf_hooks.watch_plain(tensor)
    call = _example_call(op, args, kwargs, [value.spec for value in operands])
    for index in call.written:
        if given := operands[index].origin.input:
            given.write()
            _fix_written_sizes(operands[index].origin)
    with dynamo.untraced():
        try:
            plan = plan_op(call, wanted)
        except InvalidCall:  # The op itself says why.
            plan = plan_on_wholes(call)
    remaining = iter(operands)
    shards = map_leaves(lambda _: next(remaining).local, (list(args), kwargs), Tensor)
    result = TracedExecution(plan, args, kwargs, operands).run(args, kwargs, *shards)
    return run(op, args, kwargs, wanted) if result is NotImplemented else result


def _fix_written_sizes(given: Traced) -> None:
    """Torch counts a written input's symbols in one pass, and a dense copy's in another."""
    is_dense = given.spec.strides == packed(given.spec).strides
    if not is_dense or (torch.is_grad_enabled() and not compat.WRITTEN_INPUTS_MAY_VARY):
        for size in (*given.shape, *given.strides, *given.local.stride()):
            sizes.fixed(size)


def _example_call(op: Op, args: Args, kwargs: Kwargs, specs: Sequence[Spec]) -> Call:
    def example(number: object) -> object:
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


class TracedExecution(Execution):
    """Gives the results symbolic sizes, under guards that are the same on every rank."""

    kind = Traced

    def __init__(self, plan: OpPlan, args: Args, kwargs: Kwargs, operands: list[Traced]) -> None:
        super().__init__(plan)
        self.args, self.kwargs, self.operands = args, kwargs, operands

    @cached_property
    def _geometry(self) -> list[shapes.Geometry]:
        if not self.call.schema.returned:
            return [shapes.Geometry(v.shape, (), 0) for v in self.operands[: len(self.outputs)]]
        return shapes.result_geometry(self.call, self.args, self.kwargs)

    @cached_property
    def _site(self) -> TracedSite:
        selection = self.plan.selection
        assert selection is not None
        inputs, outputs = (
            [(spec, sizes.conformed(spec, each.shape)) for spec, each in zip(*side, strict=True)]
            for side in ((self.plan.targets, self.operands), (self.outputs, self._geometry))
        )
        for strategy in selection.considered.cheapest():
            assert strategy.part is not None
            part, unread = strategy.part, strategy.part.rule.unread
            read = [inputs[operand] for i, operand in enumerate(part.operands) if i not in unread]
            shapes.require_alignment(self.call, read + [outputs[i] for i in part.results])
        numbers = list(leaves((self.args, self.kwargs), torch.SymInt))
        return TracedSite(self.call, selection, inputs, outputs, numbers)

    def site(self) -> TracedSite:
        return self._site

    @cached_property
    def function(self) -> Function:
        return function_for(self._site) if self.plan.selection else super().function

    def apply(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        with registered_kernels():
            if not self._writes_to_permuted:
                return function(*args, **kwargs)
            # Torch would make it `masked_fill`, say, whose result has other strides than the shard.
            # It then fails to undo the `view` by which a shard comes out of a collective's buffer.
            scratch = args[0].clone()
            function(scratch, *args[1:], **kwargs)
            return args[0].copy_(scratch)

    @property
    def _writes_to_permuted(self) -> bool:
        schema, order = self.call.schema, stride_order(self.call.operands[0].strides)
        is_in_place = self.call.written == (0,) and schema.returned == schema.arguments[:1]
        return is_in_place and schema.name != "copy" and list(order) != sorted(order)

    def result(self, shard: Tensor | Deferred, index: int) -> Value:
        built = shard() if isinstance(shard, Deferred) else shard
        spec = self.outputs[index]
        if spec.is_replicated and spec.shape != sizes.hints(built.shape):
            return Traced.whole(built, self.mesh)  # A meta kernel may misjudge a scratch result.
        value = self._value(built, index, sizes.fit)
        value.deferred = shard if isinstance(shard, Deferred) else None
        return value

    def view(self, base: Value, shard: Tensor, index: int) -> Value:
        def redo(viewed: Tensor) -> Tensor:
            results = self.function(viewed, *self.args[1:], **self.kwargs)
            return results if isinstance(results, Tensor) else results[index]

        if base.is_mirror and self.call.schema.name in _MAY_OVERLAP:
            shard = shard.clone()  # A refresh writes to it, and no graph may write to an overlap.
        view = self._value(shard, index, lambda shard, _: shard)
        offset = base.offset * base.spec.dtype.itemsize // view.spec.dtype.itemsize
        return traced(base).adopt(view, offset + self._geometry[index].shift, redo)

    def _value(self, shard: Tensor, index: int, fit: Function) -> Traced:
        (spec, shape), strides = self._site.results[index], self._geometry[index].strides
        spec = spec.replace(strides=sizes.hints(strides))
        expected = sizes.local_shape(spec, shape, self._site.here)
        if shard.ndim != len(expected):
            raise Untraceable(f"{self.call}, whose shard has the shape {list(shard.shape)}")
        for pair in zip(shard.shape, expected, strict=True):
            sizes.require_equal(*pair, self.call)
        return Traced(spec, fit(shard, spec), shape, strides)

    @cached_property
    def _expected(self) -> Sequence[Spec]:
        with dynamo.untraced():
            return super()._expected
