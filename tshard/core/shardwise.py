"""A planned op at run time: move the operands, run it on the shards, and wrap the results."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tshard import events, local
from tshard.comm.mesh import Mesh
from tshard.core import gradients
from tshard.core.conversions import fit
from tshard.core.operands import (
    Args,
    Kwargs,
    axes_to_settle,
    returned_arguments,
    takes_gaps,
    wrap_results,
)
from tshard.core.tensor import ShardedTensor, mesh_in, wrap, wrap_alias
from tshard.core.value import Value, is_dense, settle
from tshard.propagation.call import Call
from tshard.propagation.propagate import Selection, stands_for_parameter
from tshard.propagation.schemas import Op
from tshard.propagation.spec import Spec, dense_strides
from tshard.transfer import move, transfer_of

WARNING_BYTES = 16 << 20

Slot = tuple[int | str, int | None]  # An argument, and a position in it if it is a list.

warned: set[Op] = set()


class GatherWarning(UserWarning):
    """An op had no sharding rule, so a large tensor was gathered."""


class Form(Enum):
    """All but the last move nothing, so dispatch runs them itself."""

    FRESH = auto()  # One new result.
    VIEW = auto()
    WHOLE = auto()  # Replicated operands, and whatever new results the op gives.
    IN_PLACE = auto()
    GENERAL = auto()


class OpPlan:
    form = Form.GENERAL
    local_op: Callable[..., Any]
    spec: Spec  # Of the first result, as are `strides` of its shard.
    strides: tuple[int, ...]

    def run(self, args: Args, kwargs: Kwargs, local_args: list[Any], local_kwargs: Kwargs) -> Any:
        """The op's result, or NotImplemented if an operand changed and the op must start again."""
        raise NotImplementedError

    def wrap_result(self, shard: Tensor, index: int) -> Tensor:
        raise NotImplementedError

    def wrap_whole(self, result: Any) -> Any:
        raise NotImplementedError


def wrap_whole(tensor: Tensor, mesh: Mesh, is_parameter: bool = False) -> Tensor:
    """A replicated result. Sparse and nested ones stay plain, which counts as replicated too."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    spec = _spec(mesh, tensor.shape, None, tensor.dtype, tensor.stride(), is_parameter)
    return wrap(Value(spec, tensor))


_spec = lru_cache(maxsize=1024)(Spec)


def _slots(call: Call) -> Iterator[Slot]:
    arguments: dict[int | str, Any] = {**dict(enumerate(call.args)), **call.kwargs}  # type: ignore[dict-item]
    for place, argument in arguments.items():
        if isinstance(argument, Spec):
            yield place, None
        elif isinstance(argument, (list, tuple)):
            yield from ((place, i) for i, item in enumerate(argument) if isinstance(item, Spec))


def _fetch(slot: Slot, args: Args, kwargs: Kwargs) -> Any:
    place, position = slot
    argument = kwargs[place] if isinstance(place, str) else args[place]
    return argument if position is None else argument[position]


def _store(slot: Slot, args: list[Any], kwargs: Kwargs, tensor: Tensor) -> None:
    place, position = slot
    holder: Any = kwargs if isinstance(place, str) else args
    if position is None:
        holder[place] = tensor
    else:
        holder[place][position] = tensor


class ShardwisePlan(OpPlan):
    """Without a selection every operand is made whole, and the results are what the op gives."""

    def __init__(self, call: Call, selection: Selection | None) -> None:
        self.call, self.selection = call, selection
        self.mesh, self.slots = mesh_in(call.operands[0]), list(_slots(call))
        self.targets = (
            selection.input_specs if selection else [s.replicated() for s in call.operands]
        )
        self.moved = [i for i, spec in enumerate(call.operands) if spec is not self.targets[i]]
        self.settles = [
            (i, axes) for i in self.moved if (axes := axes_to_settle(call, i, self.targets[i]))
        ]
        self.is_parameter = stands_for_parameter(call)
        if self.settles:
            return
        self.local_op = local.function_for(call, selection)
        self.needs_dense = {
            i for i in self.moved if is_dense(call.operands[i]) and not takes_gaps(call)
        }
        here = self.mesh.coordinate
        self.outputs = selection.output_specs if selection else ()
        if self.moved or here is None:
            return
        if call.written:
            if call.written == (0,) and call.schema.returned == call.schema.arguments[:1]:
                self.form = Form.IN_PLACE
        elif selection is None:
            self.form = Form.GENERAL if call.schema.is_view else Form.WHOLE
        elif isinstance(call.result_tree, Spec):
            self.spec, self.strides = self.outputs[0], self.outputs[0].local_strides(here)
            if call.schema.is_view:
                self.form = Form.VIEW
            elif not self.spec.dtype.is_complex:  # Else it might be lazily conjugated.
                self.form = Form.FRESH

    def run(self, args: Args, kwargs: Kwargs, local_args: list[Any], local_kwargs: Kwargs) -> Any:
        call, slots = self.call, self.slots
        events.cause = self
        if self.settles:
            if not (call.op is torch.ops.aten.add_.Tensor and gradients.reopen(*args[:2])):
                settle([(_fetch(slots[i], args, kwargs)._value, axes) for i, axes in self.settles])
            return NotImplemented
        if call.schema.is_view:
            return self._run_view(args[0], local_args, local_kwargs)
        if self.moved:
            self._move_operands(args, kwargs, local_args, local_kwargs)
        result = self.local_op(*local_args, **local_kwargs)
        for i in call.written:
            self._write_back(
                i, _fetch(slots[i], args, kwargs), _fetch(slots[i], local_args, local_kwargs)
            )
        if any(call.schema.returned):
            return returned_arguments(call, args, kwargs)
        if self.selection is None:
            return self.wrap_whole(result)
        return wrap_results(call, result, self.wrap_result)

    def wrap_whole(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            return wrap_whole(result, self.mesh, self.is_parameter)
        if type(result) in (list, tuple):
            return type(result)([self.wrap_whole(item) for item in result])
        return result

    def _run_view(self, base: ShardedTensor, local_args: list[Any], local_kwargs: Kwargs) -> Any:
        value = base._value
        if self.moved:
            value = value.mirrored(self.targets[0])
        if value.mirror and value.mirror.is_spread and self.call.schema.name == "view":
            spec = value.spec.replace(strides=dense_strides(value.spec.shape))
            value = value.mirrored(
                spec, partial(Tensor.clone, memory_format=torch.contiguous_format)
            )
        local_args[0] = value.local
        return wrap_results(
            self.call,
            self.local_op(*local_args, **local_kwargs),
            lambda shard, i: wrap_alias(value.view(self.outputs[i], shard), base),
        )

    def _move_operands(
        self, args: Args, kwargs: Kwargs, local_args: list[Any], local_kwargs: Kwargs
    ) -> None:
        operands, slots = self.call.operands, self.slots
        if self.selection is None:
            self._warn_of_gather()
            if events.fallback_observers:
                events.announce_fallback("gather", self.call)
        moving: dict[int, Value | None] = {}
        for i in self.moved:
            value = _fetch(slots[i], args, kwargs)._value if operands[i].partial_axes else None
            state = value and (self.targets[i], (value.root or value).version)
            if value and value.scattered and value.scattered[:2] == state:
                _store(slots[i], local_args, local_kwargs, value.scattered[2])
            else:
                moving[i] = value
        if not moving:
            return
        transfer = transfer_of(*[(operands[i], self.targets[i]) for i in moving])
        shards = [_fetch(slots[i], local_args, local_kwargs) for i in moving]
        # Lazy flags would be lost on the wire. Only plain tensors can have them.
        shards = [shard.resolve_conj() if shard.is_conj() else shard for shard in shards]
        for (i, value), shard in zip(moving.items(), transfer(shards, borrow=True), strict=True):
            if i in self.needs_dense:
                shard = fit(shard, self.targets[i])
            _store(slots[i], local_args, local_kwargs, shard)
            if value:
                value.scattered = self.targets[i], (value.root or value).version, shard

    def _warn_of_gather(self) -> None:
        call = self.call
        size = sum(spec.nbytes for spec in call.operands if spec.shard_axes)
        if size > WARNING_BYTES and call.op not in warned:
            warned.add(call.op)
            warnings.warn(
                f"{call} has no sharding rule, so {size / 2**20:,.0f} MiB are gathered on every "
                "rank. The result is right; to make it cheap, see tshard.register_rule",
                GatherWarning,
                stacklevel=events.user_frame()[1],
            )

    def _write_back(self, operand: int, tensor: Tensor, shard: Tensor) -> None:
        source, target = self.targets[operand], self.call.operands[operand]
        value = tensor._value if isinstance(tensor, ShardedTensor) else None
        if source is not target and self.mesh.coordinate is not None:
            (value.local if value else tensor).copy_(move(shard, source, target, borrow=True))
        if value and self.mesh.coordinate is not None:
            value.note_write()

    def wrap_result(self, shard: Tensor, index: int) -> Tensor:
        spec = self.outputs[index]
        if isinstance(shard, local.Deferred):
            return wrap(Value.later(spec, shard.like, shard))
        if spec.is_replicated and spec.shape != shard.shape and self.mesh.coordinate is not None:
            return wrap_whole(shard, self.mesh)  # A meta kernel may misjudge a scratch result.
        return wrap(Value(spec, fit(shard, spec)))
