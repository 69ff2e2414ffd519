"""A planned op at run time: move the operands, run it on the shards, and wrap the results."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tshard import events
from tshard._torch import autograd
from tshard.comm.mesh import mesh_in
from tshard.core import mirrors
from tshard.core.autograd import leaf_hooks
from tshard.core.dispatch.op_plan import OpPlan, needs_dense, repeating_axes
from tshard.core.tensor import ShardedTensor, wrap, wrap_alias, wrap_whole
from tshard.core.value import Value, settle
from tshard.local.site import Deferred, Function, Site, function_for, fusers
from tshard.propagation.call import Call, InvalidCall, leaves, map_leaves
from tshard.propagation.propagate import stands_for_parameter
from tshard.propagation.schemas import Op
from tshard.propagation.spec import Spec, packed

WARNING_BYTES = 16 << 20

Args = Sequence[Any]
Kwargs = dict[str, Any]
Slot = tuple[int | str, int | None]  # An argument, and a position in it if it is a list.

warned: set[Op] = set()


class GatherWarning(UserWarning):
    """An op had no sharding rule, so a large tensor was gathered."""


class Execution:
    """A plan, made ready for this rank. Eager mode caches it; a trace makes one for each op.

    While torch traces, a subclass overrides the methods marked "protocol".
    """

    kind: type[Value] = Value

    def __init__(self, plan: OpPlan) -> None:
        self.plan, self.call = plan, plan.call
        self.mesh, self.slots = mesh_in(plan.call.operands[0]), list(_slots(plan.call))
        self.cause = events.OpCause(plan.call, plan.selection)
        self.outputs = plan.selection.output_specs if plan.selection else ()
        self.is_parameter = stands_for_parameter(plan.call)
        self._dense = {i for i in plan.moved if needs_dense(plan.call, plan.call.operands[i])}

    @cached_property
    def function(self) -> Function:
        """Protocol: what runs on the shards."""
        function, axes = function_for(self.call, self.plan.selection), repeating_axes(self.plan)
        if not axes:
            return function

        def announced(*args: object, **kwargs: object) -> object:
            for observer in events.repeat_observers:
                observer(self.call, axes)
            return function(*args, **kwargs)

        return announced

    def site(self) -> Site:
        """Protocol."""
        assert self.plan.selection is not None and self.mesh.coordinate is not None
        return Site(self.call, self.plan.selection, self.mesh, self.mesh.coordinate)

    def apply(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Protocol: call a local form."""
        return function(*args, **kwargs)

    def result(self, shard: Tensor | Deferred, index: int) -> Value:
        """Protocol: a new result, by its index in `call.results`."""
        spec = self.outputs[index]
        if isinstance(shard, Deferred):
            value = Value.later(spec, shard.like, shard)
            value.deferred = shard
            return value
        if spec.is_replicated and spec.shape != shard.shape and self.mesh.coordinate is not None:
            return Value.whole(shard, self.mesh)  # A meta kernel may misjudge a scratch result.
        return Value(spec, Value.fit(shard, spec))

    def view(self, base: Value, shard: Tensor, index: int) -> Value:
        """Protocol: a result that views `base`."""
        spec = self.outputs[index]
        offset = base.offset * base.spec.dtype.itemsize // spec.dtype.itemsize
        return base.view(spec, shard, offset + self.call.shifts[index])

    def run(self, args: Args, kwargs: Kwargs, shards: list[Any], local_kwargs: Kwargs) -> Any:
        """The op's result, or NotImplemented if an operand changed and the op must start again.

        The last two are the arguments with shards for tensors, and are changed in place.
        """
        plan, call = self.plan, self.call
        if plan.decomposition is not None:
            result = plan.decomposition(*args, **kwargs)
            if result is not NotImplemented:  # It may decline these arguments.
                return self._as_own(result, args, kwargs)
        if plan.settles or (plan.settles_in_forward and autograd.backward_pass_id() < 0):
            self._settle(args, kwargs)
            return NotImplemented
        function = self._take_deferred(args, shards)
        if call.schema.is_view:
            return self._run_view(args[0], shards, local_kwargs)
        if plan.moved:
            self._move_operands(args, kwargs, shards, local_kwargs)
        result = self.apply(function, shards, local_kwargs)
        if call.written:
            self._write_back(args, kwargs, shards, local_kwargs)
        if any(call.schema.returned):
            return _returned_arguments(call, args, kwargs)
        if plan.selection is None:
            return self.wrap_whole(result)
        return _wrap_results(call, result, lambda shard, i: wrap(self.result(shard, i)))

    def wrap_whole(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            return wrap_whole(result, self.kind, self.mesh, self.is_parameter)
        if type(result) in (list, tuple):
            return type(result)([self.wrap_whole(item) for item in result])
        return result

    def _operand(self, index: int, args: Args, kwargs: Kwargs) -> Value:
        tensor = _fetch(self.slots[index], args, kwargs)
        if isinstance(tensor, ShardedTensor):
            return tensor._value
        return self.kind.whole(tensor, self.mesh)

    def _settle(self, args: Args, kwargs: Kwargs) -> None:
        if self.call.op is torch.ops.aten.add_.Tensor and leaf_hooks.reopen(args[0], args[1]):
            return
        wanted = self.plan.settles or [(0, self.call.operands[0].partial_axes)]
        settle([(self._operand(i, args, kwargs), axes) for i, axes in wanted], self.cause)

    def _take_deferred(self, args: Args, shards: list[Any]) -> Function:
        """Build each deferred operand, unless a fused form takes it as it is."""
        function = None
        for i, item in enumerate(args):
            if isinstance(item, ShardedTensor) and item._value.deferred is not None:
                fuser, value = fusers.get(self.call.schema.name), item._value
                if fuser and not function and self.plan.selection and i not in self.plan.moved:
                    function = fuser(self.site(), i)
                    if function:
                        shards[i] = value.deferred
                        continue
                shards[i] = value.freshen().local
        return function or self.function

    def _run_view(self, tensor: ShardedTensor, shards: list[Any], local_kwargs: Kwargs) -> object:
        base, call = tensor._value, self.call
        # Terms cannot be reinterpreted, so neither can what may become terms again.
        changes_dtype = self.outputs[0].dtype is not base.spec.dtype if self.outputs else False
        if self.plan.moved or (changes_dtype and (base.root or base).may_reopen):
            target = self.plan.targets[0]
            copy = base.maker(target, base.moved_shard(target, self.cause))
            base = mirrors.as_mirror(copy, base, base.offset)
        elif self.plan.is_copy:
            base = mirrors.as_mirror(base.maker(base.spec, base.local), base, base.offset)
        # A mirror's elements may lie otherwise than the whole's.
        regroups = base.is_mirror and call.schema.name.endswith(("view", "view_as_complex"))
        shards[0] = base.local.contiguous() if regroups else base.local
        is_part = self.plan.moved and sum(s.numel for s in self.outputs) < base.spec.numel

        def wrap_view(shard: Tensor, index: int) -> Tensor:
            own = shard.clone() if is_part else shard  # So that the rest can be freed.
            return wrap_alias(self.view(base, own, index), tensor)

        return _wrap_results(call, self.apply(self.function, shards, local_kwargs), wrap_view)

    def _move_operands(
        self, args: Args, kwargs: Kwargs, shards: list[Any], local_kwargs: Kwargs
    ) -> None:
        targets, moving = self.plan.targets, {}
        if self.plan.selection is None:
            self._report_gather()
        for i in self.plan.moved:
            value = self._operand(i, args, kwargs).freshen()
            last = value.scattered
            if last and last[0] is targets[i] and last[1] == self._version_of(i, args, kwargs):
                _store(self.slots[i], shards, local_kwargs, last[2])
            elif value.local.is_conj():  # Lazy flags would be lost on the wire.
                moving[i] = value.maker(value.spec, value.local.resolve_conj())
            else:
                moving[i] = value
        if not moving:
            return
        wanted = [targets[i] for i in moving]
        arrivals = self.kind.transfer(list(moving.values()), wanted, self.cause, borrow=True)
        for (i, value), shard in zip(moving.items(), arrivals, strict=True):
            if i in self._dense:
                shard = self.kind.fit(shard, targets[i])
            _store(self.slots[i], shards, local_kwargs, shard)
            if value.spec.partial_axes:
                value.scattered = targets[i], self._version_of(i, args, kwargs), shard

    def _version_of(self, index: int, args: Args, kwargs: Kwargs) -> object:
        """It changes with each write. Only torch's counter sees those through `to_local`."""
        value, tensor = self._operand(index, args, kwargs), _fetch(self.slots[index], args, kwargs)
        return (value.root or value).version, value.is_traced or autograd.version_of(tensor)

    def _report_gather(self) -> None:
        call = self.call
        events.announce_fallback("gather", call)
        size = sum(spec.nbytes for spec in call.operands if spec.shard_axes)
        if size > WARNING_BYTES and call.op not in warned:
            warned.add(call.op)
            warnings.warn(
                f"{call} has no sharding rule, so {size / 2**20:,.0f} MiB are gathered on every "
                "rank. The result is right; to make it cheap, see tshard.register_rule",
                GatherWarning,
                stacklevel=events.user_frame()[1],
            )

    def _write_back(
        self, args: Args, kwargs: Kwargs, shards: list[Any], local_kwargs: Kwargs
    ) -> None:
        if self.mesh.coordinate is None:
            return
        written = []
        for i in self.call.written:
            value = self._operand(i, args, kwargs)
            if i in self.plan.moved:
                moved = value.maker(
                    self.plan.targets[i], _fetch(self.slots[i], shards, local_kwargs)
                )
                value.local.copy_(moved.moved_shard(value.spec, self.cause, borrow=True))
            written.append(value)
        mirrors.note_writes(written)

    def _as_own(self, result: object, args: Args, kwargs: Kwargs) -> object:
        """The op itself would return new tensors, with its own choice of strides."""
        events.announce_fallback("decomposition", self.call)
        if any(self.call.schema.returned):
            return result
        taken = {t._value.root or t._value for t in leaves((args, kwargs), ShardedTensor)}
        matches = len(list(leaves(result, Tensor))) == len(self._expected)
        expected = iter(self._expected if matches else ())

        def own(tensor: Tensor) -> Tensor:
            like = next(expected, None)
            if not isinstance(tensor, ShardedTensor):
                return wrap_whole(tensor.clone(), self.kind, self.mesh)
            value = tensor._value.freshen()
            spec, root = packed(value.spec).replace(is_parameter=False), value.root or value
            if like is not None and like.shape == spec.shape:
                spec = spec.replace(strides=packed(like).strides)
            if root in taken or value is not root or spec is not value.spec:
                return wrap(value.maker(spec, value.fit(value.local.clone(), spec)))
            taken.add(root)
            return tensor

        return map_leaves(own, result, Tensor)

    @cached_property
    def _expected(self) -> Sequence[Spec]:
        try:
            return self.call.results
        except (NotImplementedError, InvalidCall):
            return ()


def _slots(call: Call) -> Iterator[Slot]:
    arguments: list[tuple[int | str, object]] = [*enumerate(call.args), *call.kwargs.items()]
    for place, argument in arguments:
        if isinstance(argument, Spec):
            yield place, None
        elif isinstance(argument, (list, tuple)):
            yield from ((place, i) for i, item in enumerate(argument) if isinstance(item, Spec))


def _fetch(slot: Slot, args: Args, kwargs: Kwargs) -> Tensor:
    place, position = slot
    argument = kwargs[place] if isinstance(place, str) else args[place]
    tensor: Tensor = argument if position is None else argument[position]
    return tensor


def _store(slot: Slot, args: list[Any], kwargs: Kwargs, tensor: Tensor) -> None:
    place, position = slot
    holder: Any = kwargs if isinstance(place, str) else args
    if position is None:
        holder[place] = tensor
    else:
        holder[place] = [*holder[place]] if isinstance(holder[place], tuple) else holder[place]
        holder[place][position] = tensor


def _returned_arguments(call: Call, args: Args, kwargs: Kwargs) -> object:
    """The result of an op that returns the tensors that it wrote to."""
    given = dict(zip(call.schema.arguments, args, strict=False)) | kwargs
    written = [given[name] for name in call.schema.returned if name]
    return written[0] if len(written) == 1 else tuple(written)


def _wrap_results(call: Call, result: Any, wrap_one: Callable[[Tensor, int], Tensor]) -> Any:
    """Apply `wrap_one` to each shard that an op gave, and to its index in `call.results`."""
    if result is None:
        return None
    tree = call.result_tree
    if isinstance(tree, Spec):
        return wrap_one(result, 0)
    items, index = [], 0
    for expected, item in zip(tree, result, strict=True):
        if isinstance(expected, Spec):
            item = None if item is None else wrap_one(item, index)
            index += 1
        items.append(None if expected is None else item)
    return items if isinstance(tree, list) else tuple(items)
