"""The members of `ShardedTensor` that need the engine, or a layer above it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta
from torch.distributed.device_mesh import DeviceMesh

from tshard import pickling
from tshard._torch import autograd, dynamo, subclass
from tshard.checkpoint import chunks
from tshard.comm.mesh import mesh_in, mesh_of
from tshard.compiling import dispatch as traced_dispatch
from tshard.compiling import joining as traced_joining
from tshard.compiling import protocol
from tshard.core import creation, from_shards, redistribution, scalars
from tshard.core.autograd import functorch, leaf_hooks
from tshard.core.dispatch import eager
from tshard.core.fastpath import arithmetic, linear
from tshard.core.interop import data_ptr, higher_order
from tshard.core.shard_in_place import mark_parameter
from tshard.core.tensor import ShardedTensor, become, on_traced, spec_of, users_attributes
from tshard.parallel.context import attention

_F = TypeVar("_F", bound=Callable[..., Any])


def _method(function: _F) -> _F:
    function.__qualname__ = f"ShardedTensor.{function.__name__}"
    declared = vars(ShardedTensor).get(function.__name__)
    function.__doc__ = function.__doc__ or (declared.__doc__ if declared else None)
    setattr(ShardedTensor, function.__name__, function)
    return function


@_method
def from_local(
    local_tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Any] | None = None,
    *,
    run_check: bool = False,
    shape: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
    grad_placements: Sequence[object] | None = None,
) -> ShardedTensor:
    if torch.compiler.is_compiling():
        join = traced_joining.from_local
    else:
        join = functorch.from_local if autograd.is_transforming() else from_shards.from_local
    return join(local_tensor, device_mesh, placements, run_check, shape, stride, grad_placements)


@_method
def to_local(self: ShardedTensor, *, grad_placements: Sequence[object] | None = None) -> Tensor:
    if autograd.is_transforming():
        return functorch.to_local(self, grad_placements=grad_placements)
    return redistribution.to_local(self, grad_placements)


@_method
def full_tensor(self: ShardedTensor, *, grad_placements: Sequence[Any] | None = None) -> Tensor:
    if autograd.is_transforming():
        return functorch.full_tensor(self, grad_placements=grad_placements)
    if not torch.compiler.is_compiling():
        scalars.before_full_tensor(self._value)
    return redistribution.to_local(redistribution.redistribute(self), grad_placements)


@_method
def redistribute(
    self: ShardedTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[object] | None = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> ShardedTensor:
    if placements is None:
        raise ValueError(f"redistribute of {spec_of(self)} needs placements")
    if autograd.is_transforming():
        return functorch.redistribute(self, device_mesh, placements, forward_dtype=forward_dtype)
    mesh = mesh_in(self._value.spec)
    if device_mesh is not None and device_mesh is not mesh.device_mesh:
        mesh = (traced_joining.mesh_in_graph if self._value.is_traced else mesh_of)(device_mesh)
    return redistribution.redistribute(
        self, mesh, placements, async_op, forward_dtype, backward_dtype
    )


@_method
def item(self: ShardedTensor) -> complex | None:
    """The value of the whole, on every rank of the mesh. Outside it, None."""
    return None if mesh_in(self._value.spec).coordinate is None else Tensor.item(self)


# Tensor's own versions of these read memory directly.


@_method
def tolist(self: ShardedTensor) -> object:
    scalars.before_host_read(self._value, "tolist()")
    with torch.no_grad():
        return self.full_tensor().tolist()


@_method
def numpy(self: ShardedTensor, *, force: bool = False) -> object:
    """An array cannot share memory with several ranks, so it is a copy, and refuses writes."""
    scalars.before_host_read(self._value, "numpy()")
    array = self.full_tensor().clone().numpy(force=force)
    array.flags.writeable = False
    return array


@_method
def __copy__(self: ShardedTensor) -> Tensor:
    twin = self.detach().requires_grad_(self.requires_grad)
    if self._is_marked_parameter:
        twin = torch.nn.Parameter(twin, self.requires_grad)
    vars(twin).update(users_attributes(self))
    return twin


def _lacks_memory(tensor: ShardedTensor) -> str:
    return (
        f"{spec_of(tensor)} has no single block of memory to share or walk through; "
        "use to_local() or full_tensor()"
    )


def _needs_memory(self: ShardedTensor, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError(_lacks_memory(self))


def _no_array_interface(self: ShardedTensor) -> NoReturn:
    raise AttributeError(_lacks_memory(self))


@_method
def __format__(self: ShardedTensor, format_spec: str) -> str:
    return format(self.item(), format_spec) if format_spec and not self.ndim else repr(self)


@_method
def __repr__(self: ShardedTensor) -> str:
    """Never communicates, so one rank may print alone."""
    spec, shard = self._value.shown()
    local = "<in flight>" if self._value.pending else repr(shard)
    notes = ", requires_grad=True" if self.requires_grad else ""
    return f"ShardedTensor({spec} on a {spec.mesh}{notes}, local={local})"


def _set_data(self: ShardedTensor, other: Tensor) -> None:
    become(self, redistribution.resized_like(other, spec_of(self)))
    if self._is_marked_parameter:
        mark_parameter(self, True)


def _set_gradient(self: ShardedTensor, gradient: Tensor | None = None) -> None:
    subclass.set_gradient(self, gradient)
    if gradient is not None:
        self._given_gradient = weakref.ref(gradient)


@_method
def requires_grad_(self: ShardedTensor, requires_grad: bool = True) -> ShardedTensor:
    Tensor.requires_grad_(self, requires_grad)
    if requires_grad:
        leaf_hooks.watch_leaf(self)
    return self


@_method
def __deepcopy__(self: ShardedTensor, memo: dict[int, object]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("only leaf tensors can be deep-copied; detach() this one first")
    twin: Any = self.detach().clone().requires_grad_(self.requires_grad)
    twin.__class__, memo[id(self)] = type(self), twin
    if self._is_marked_parameter:
        mark_parameter(twin, True)
    elif self.grad is not None:
        twin.grad = copy.deepcopy(self.grad, memo)
    twin._settings = self._settings
    vars(twin).update(copy.deepcopy(users_attributes(self), memo))
    result: Tensor = twin
    return result


def _dress_traced(tensor: ShardedTensor) -> None:
    weak = weakref.ref(tensor)
    vars(tensor).update(
        __torch_dispatch__=traced_dispatch.dispatch,
        _has_gradient_hook=True,
        size=partial(protocol.measure, Tensor.size, weak),
        stride=partial(protocol.measure, Tensor.stride, weak),
    )


_MEMBERS: dict[str, object] = {
    "__torch_dispatch__": classmethod(eager.dispatch),
    **arithmetic.METHODS,
    "from_local": staticmethod(from_local),
    "data": property(subclass.get_data, _set_data),
    "grad": property(subclass.get_gradient, _set_gradient, _set_gradient),
    "_is_param": property(lambda self: self._is_marked_parameter, mark_parameter),
    "__reduce_ex__": pickling.reduce,
    # Memory.
    **dict.fromkeys(("__dlpack__", "apply_", "share_memory_"), _needs_memory),
    "__cuda_array_interface__": property(_no_array_interface),
    "data_ptr": data_ptr.data_ptr,
    # The protocol of torch.distributed.checkpoint.
    "__create_write_items__": lambda self, name, item: chunks.write_items(self, name),
    "__create_chunk_list__": chunks.chunk_list,
    "__get_tensor_shard__": chunks.chunk_at,
    # The protocol of torch.compile.
    "_shard": property(protocol.lend_shard, protocol.replace_shard),
    "__tensor_flatten__": protocol.flatten,
    "__tensor_unflatten__": subclass.HiddenFromModuleTo(protocol.unflatten_as),
    "__coerce_tangent_metadata__": protocol.guess_gradient,
    "_stable_hash_for_caching": protocol.cache_key,
    "_is_view": protocol.is_view,
    "as_strided": protocol.as_strided,
    "storage_offset": protocol.storage_offset,
    "untyped_storage": protocol.untyped_storage,
}
for _name, _member in _MEMBERS.items():
    setattr(ShardedTensor, _name, _member)
on_traced.append(_dress_traced)
subclass.allow_in_foreach(ShardedTensor)
protocol.allow_in_graphs()


def install_context_parallel() -> None:
    op = torch.ops.aten.scaled_dot_product_attention.default
    subclass.catch_for_subclasses(op, attention.attend)


def _functions_of(module: ModuleType) -> Iterator[Callable[..., object]]:
    for member in vars(module).values():
        if getattr(member, "__module__", None) == module.__name__:
            if isinstance(member, FunctionMeta):
                yield vars(member)["backward"].__func__
            elif isinstance(member, FunctionType):
                yield member


# After a graph break Dynamo would try to compile the engine itself, from wherever it is entered.
for _module in (
    data_ptr,
    attention,
    redistribution,
    creation,
    eager,
    leaf_hooks,
    higher_order,
    from_shards,
    linear,
    protocol,
):
    for _function in _functions_of(_module):
        dynamo.keep_from_dynamo(_function)
for _function in (to_local, full_tensor, redistribute, _set_data, _set_gradient, mark_parameter):
    dynamo.never_compile_alone(_function)
