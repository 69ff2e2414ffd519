"""How one signature of an op runs: by a rule, by a decomposition, or by gathering."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tshard import events, gradients, local
from tshard.conversions import fit, lifted, packed
from tshard.kernels.boxes import extent
from tshard.mesh import Mesh, common_mesh
from tshard.propagation.call import Call, InvalidCall, leaves, map_leaves
from tshard.propagation.placements import REPLICATE
from tshard.propagation.propagate import Selection, select, stands_for_parameter, whole_part
from tshard.propagation.registry import parts_of
from tshard.propagation.rules.pointwise import is_pointwise, is_random_fill
from tshard.propagation.schemas import Op, decomposition, schema_of
from tshard.propagation.spec import Spec
from tshard.tensor import ShardedTensor, mesh_in, wrap, wrap_alias
from tshard.transfer import move, transfer_of
from tshard.value import Value, is_dense, settle

WARNING_BYTES = 16 << 20
_TAKE_GAPS = ("addmm", "baddbmm", "bmm", "cat", "mm", "stack")

Args = Sequence[Any]
Kwargs = dict[str, Any]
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


def plan_op(op: Op, args: Args, kwargs: Kwargs, wanted: Spec | None = None) -> OpPlan:
    tensors = list(leaves((args, kwargs), Tensor))
    specs = [tensor._value.spec for tensor in tensors if isinstance(tensor, ShardedTensor)]
    meshes = list(dict.fromkeys(map(mesh_in, specs)))
    mesh = meshes[0] if len(meshes) == 1 else common_mesh(meshes)
    if mesh is None:
        shown = " and ".join(f"{spec} on a {spec.mesh}" for spec in dict.fromkeys(specs))
        raise ValueError(
            f"{op} got operands on unrelated meshes: {shown}. Use one mesh, or slices of one"
        )
    if len(meshes) > 1:
        return _Lift(op, mesh)

    call = Call(op, *map_leaves(lambda tensor: _spec_for(tensor, mesh), (args, kwargs), Tensor))
    is_whole = all(spec.is_replicated for spec in specs) and wanted is None
    # Whole operands need no rule and no meta kernel, unless strides or random numbers matter.
    runs_as_is = is_whole and not (call.schema.is_view or is_random_fill(op))
    if call.schema.outs or not all(map(_is_strided, tensors)):
        return ShardwisePlan(call, None)
    if runs_as_is and mesh.coordinate is not None:
        return ShardwisePlan(call, None)
    try:
        parts = parts_of(call)
        if parts or call.schema.is_view:
            return ShardwisePlan(call, select(call, parts or [whole_part(call)], wanted))
    except NotImplementedError:  # There is no meta kernel.
        pass
    except InvalidCall:
        _try_on_zeros(call, next(leaves(tensors, ShardedTensor)).device)
        return ShardwisePlan(call, None)
    decomposed = decomposition(op)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if decomposed and any(spec.shard_axes for spec in specs) and not is_random:
        return _Decompose(call, decomposed)
    return ShardwisePlan(call, None)


def _try_on_zeros(call: Call, device: torch.device) -> None:
    """Raise torch's own error before communicating. Some meta kernels are just too strict."""

    def zeros(spec: Spec) -> Tensor:
        size = extent(spec.shape, spec.strides) if spec.numel else 0
        memory = torch.zeros(size, dtype=spec.dtype, device=device if spec.ndim else "cpu")
        return memory.as_strided(spec.shape, spec.strides)

    args, kwargs = map_leaves(zeros, (call.args, call.kwargs), Spec)
    try:
        call.op(*args, **kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        error.args = (f"{error}\nThis was in {call}",)
        raise error from None


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _spec_for(tensor: Tensor, mesh: Mesh) -> Spec:
    if isinstance(tensor, ShardedTensor):
        return tensor._value.spec
    if hasattr(tensor, "placements"):
        raise TypeError("a torch DTensor cannot meet a ShardedTensor; convert with from_dtensor")
    if not _is_strided(tensor):
        return Spec(mesh, (), None, tensor.dtype)
    return Spec(mesh, tensor.shape, None, tensor.dtype, tensor.stride())


class _Lift(OpPlan):
    """Operands lie on slices of one mesh."""

    def __init__(self, op: Op, mesh: Mesh) -> None:
        self.op, self.mesh = op, mesh

    def run(self, args: Args, kwargs: Kwargs, local_args: list[Any], local_kwargs: Kwargs) -> Any:
        writes = bool(schema_of(self.op).written)

        def lift(tensor: ShardedTensor) -> ShardedTensor:
            value = tensor._value
            return (
                tensor if value.spec.mesh is self.mesh else wrap(lifted(value, self.mesh, writes))
            )

        wide_args, wide_kwargs = map_leaves(lift, (args, kwargs), ShardedTensor)
        result = self.op(*wide_args, **wide_kwargs)
        return args[0] if writes and result is wide_args[0] else result


class _Decompose(OpPlan):
    def __init__(self, call: Call, function: Callable[..., Any]) -> None:
        self.call, self.function = call, function
        self.fallback = ShardwisePlan(call, None)
        try:
            self.expected = call.results
        except (NotImplementedError, InvalidCall):
            self.expected = ()

    def run(self, args: Args, kwargs: Kwargs, local_args: list[Any], local_kwargs: Kwargs) -> Any:
        result = self.function(*args, **kwargs)
        if result is NotImplemented:  # The decomposition declines these arguments.
            return self.fallback.run(args, kwargs, local_args, local_kwargs)
        if events.fallback_observers:
            events.announce_fallback("decomposition", self.call)
        if any(self.call.schema.returned):
            return result
        taken = {t._value.root or t._value for t in leaves((args, kwargs), ShardedTensor)}
        matches = len(list(leaves(result, Tensor))) == len(self.expected)
        expected = iter(self.expected if matches else ())
        return map_leaves(lambda t: self._own(t, next(expected, None), taken), result, Tensor)

    def _own(self, tensor: Tensor, expected: Spec | None, taken: set[Value]) -> Tensor:
        """The op itself would return new tensors, with its own choice of strides."""
        if not isinstance(tensor, ShardedTensor):
            return wrap_whole(tensor.clone(), self.fallback.mesh)
        value = tensor._value.freshen()
        spec, root = packed(value.spec), value.root or value
        if expected is not None and expected.shape == spec.shape:
            spec = spec.replace(strides=packed(expected).strides)
        if root in taken or value.mirror or spec is not value.spec or spec.is_parameter:
            spec = spec.replace(is_parameter=False)
            return wrap(Value(spec, fit(value.local.clone(), spec)))
        taken.add(root)
        return tensor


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
    """Move the operands, run the op on the shards, and wrap the results.

    Without a selection every operand is made whole, and the results are whatever the op gives.
    """

    def __init__(self, call: Call, selection: Selection | None) -> None:
        self.call, self.selection = call, selection
        self.mesh, self.slots = mesh_in(call.operands[0]), list(_slots(call))
        self.targets = (
            selection.input_specs if selection else [s.replicated() for s in call.operands]
        )
        self.moved = [i for i, spec in enumerate(call.operands) if spec is not self.targets[i]]
        self.settles = [(i, axes) for i in self.moved if (axes := self._axes_to_settle(i))]
        self.is_parameter = stands_for_parameter(call)
        if self.settles:
            return
        self.local_op = local.function_for(call, selection)
        # A narrowed view has gaps, and some kernels count on their absence from the whole.
        takes_gaps = is_pointwise(call.op) or call.schema.name in _TAKE_GAPS
        self.needs_dense = {i for i in self.moved if not takes_gaps and is_dense(call.operands[i])}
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

    def _axes_to_settle(self, operand: int) -> tuple[int, ...]:
        """Reductions to carry out for every alias, rather than on a copy for this op alone."""
        source, target = self.call.operands[operand], self.targets[operand]
        if operand in self.call.written or self.call.schema.is_view:
            return source.partial_axes
        axes = tuple(axis for axis in source.partial_axes if target.placements[axis] is REPLICATE)
        shrinks = len(target.shard_axes) > len(source.shard_axes)
        return () if shrinks else axes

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
            given = dict(zip(call.schema.arguments, args, strict=False)) | kwargs
            written = [given[name] for name in call.schema.returned if name]
            return written[0] if len(written) == 1 else tuple(written)
        if self.selection is None:
            return self.wrap_whole(result)
        return self._wrap_results(result, self.wrap_result)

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
            local_args[0] = value.local
        return self._wrap_results(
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

    def _wrap_results(self, result: Any, wrap_one: Callable[[Any, int], Tensor]) -> Any:
        if result is None:
            return None
        tree = self.call.result_tree
        if isinstance(tree, Spec):
            return wrap_one(result, 0)
        items, index = [], 0
        for expected, item in zip(tree, result, strict=True):
            if isinstance(expected, Spec):
                item = None if item is None else wrap_one(item, index)
                index += 1
            items.append(None if expected is None else item)
        return items if isinstance(tree, list) else tuple(items)

    def wrap_result(self, shard: Tensor, index: int) -> Tensor:
        spec = self.outputs[index]
        if isinstance(shard, local.Deferred):
            return wrap(Value.later(spec, shard.like, shard))
        if spec.is_replicated and spec.shape != shard.shape and self.mesh.coordinate is not None:
            return wrap_whole(shard, self.mesh)  # A meta kernel may misjudge a scratch result.
        return wrap(Value(spec, fit(shard, spec)))
