"""How one signature of an op runs: by a rule, by a decomposition, or by gathering."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tshard import events
from tshard.comm.mesh import Mesh, common_mesh
from tshard.core.conversions import fit, lifted, packed
from tshard.core.operands import (
    Args,
    Kwargs,
    runs_as_is,
    useful_decomposition,
)
from tshard.core.shardwise import OpPlan, ShardwisePlan, wrap_whole
from tshard.core.tensor import ShardedTensor, mesh_in, wrap
from tshard.core.value import Value
from tshard.kernels.boxes import extent
from tshard.propagation.call import Call, InvalidCall, leaves, map_leaves
from tshard.propagation.propagate import select, whole_part
from tshard.propagation.registry import parts_of
from tshard.propagation.schemas import Op, schema_of
from tshard.propagation.spec import Spec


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
    if call.schema.outs or not all(map(_is_strided, tensors)):
        return ShardwisePlan(call, None)
    if runs_as_is(call, wanted) and mesh.coordinate is not None:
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
    if decomposed := useful_decomposition(call):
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
