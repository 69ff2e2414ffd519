"""The tensor subclass: the shape of the whole, around one rank's shard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_inference_mode_enabled, strided
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch import subclass
from tshard._torch.subclass import make_wrapper
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core import captures
from tshard.core.value import Value
from tshard.propagation.placements import Layout
from tshard.propagation.spec import Spec


class ShardedTensor(Tensor):
    """A tensor spread over a mesh, on which every op gives what it would on one device.

    Make one with `distribute_tensor`, `from_local` or a factory.
    """

    # It has one device's shape, strides, offset and dtype, and no memory of its own. All that is
    # sharded lies in its value. tshard/tensor_methods.py attaches the members that need the engine.
    _value: Value
    _is_marked_parameter = False
    _has_gradient_hook = False
    _has_averaging_hook = False
    _holds_gradient = False  # Inside `no_sync` its gradient stays a pending sum.
    _reduce_dtype: torch.dtype | None = None
    _is_offloaded = False
    _kept_axes: tuple[int, ...] = ()  # Along these a scheduler leaves it sharded, as experts are.
    _given_gradient: Callable[[], Tensor | None] = staticmethod(lambda: None)  # A weak reference.

    __torch_function__ = subclass.no_torch_function  # type: ignore[assignment]

    def __new__(cls, *args: object, **kwargs: object) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with distribute_tensor or ShardedTensor.from_local")

    @property
    def placements(self) -> Layout:
        """One per mesh axis. A Partial turns into Replicate once an op has needed its value."""
        return spec_of(self).placements

    @property
    def device_mesh(self) -> DeviceMesh:
        return mesh_in(self._value.spec).device_mesh

    if TYPE_CHECKING:

        @staticmethod
        def from_local(
            local_tensor: Tensor,
            device_mesh: DeviceMesh | None = None,
            placements: Sequence[object] | None = None,
            *,
            run_check: bool = False,
            shape: Sequence[int] | None = None,
            stride: Sequence[int] | None = None,
            grad_placements: Sequence[object] | None = None,
        ) -> ShardedTensor: ...

        def requires_grad_(self, requires_grad: bool = True) -> ShardedTensor: ...

        def to_local(self, *, grad_placements: Sequence[object] | None = None) -> Tensor: ...

        def full_tensor(self, *, grad_placements: Sequence[Any] | None = None) -> Tensor: ...

        def redistribute(
            self,
            device_mesh: DeviceMesh | None = None,
            placements: Sequence[object] | None = None,
            *,
            async_op: bool = False,
            forward_dtype: torch.dtype | None = None,
            backward_dtype: torch.dtype | None = None,
        ) -> ShardedTensor: ...


# These give each traced tensor members of its own, so that eager ones pay nothing for them.
on_traced: list[Callable[[ShardedTensor], None]] = []
_captures = captures.state


def wrap(value: Value) -> ShardedTensor:
    if value.is_traced:
        return _wrap_traced(value)
    spec, offset = value.spec, value.offset or None  # Torch parses None faster.
    tensor: ShardedTensor = make_wrapper(
        ShardedTensor, spec.shape, spec.strides, offset, None, spec.dtype, strided,
        value.local.device,
    )  # fmt: skip
    tensor._value = value
    if _captures.current is not None:
        _captures.current.meet(value, is_new=True)
    return tensor


def _wrap_traced(value: Value) -> ShardedTensor:
    tensor: ShardedTensor = make_wrapper(
        ShardedTensor, value.shape, value.strides, value.offset, None, value.spec.dtype, strided,
        value.local.device,
    )  # fmt: skip
    tensor._value = value
    for dress in on_traced:
        dress(tensor)
    return tensor


def wrap_alias(value: Value, base: Tensor) -> ShardedTensor:
    """An alias is an inference tensor only if its base is."""
    if is_inference_mode_enabled() == base.is_inference():
        return wrap(value)
    with torch.inference_mode(base.is_inference()):
        return wrap(value)


def wrap_whole(tensor: Tensor, kind: type[Value], mesh: Mesh, is_parameter: bool = False) -> Tensor:
    """A replicated result. Sparse and nested ones stay plain, which counts as replicated too."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return wrap(kind.whole(tensor, mesh, is_parameter))


def become(tensor: ShardedTensor, other: ShardedTensor) -> None:
    """Make a tensor an alias of another, of any shape."""
    subclass.copy_metadata(tensor, wrap_alias(other._value, tensor))
    tensor._value = other._value


def value_of(tensor: ShardedTensor) -> Value:
    """The value, ready to be read."""
    value = tensor._value
    if _captures.current is not None:
        _captures.current.meet(value)
    return value.freshen() if value.fragile else value


def spec_of(tensor: ShardedTensor) -> Spec:
    """The spec that the user sees, without communicating."""
    return tensor._value.shown()[0]


def shard_of(tensor: ShardedTensor) -> Tensor:
    """The shard as it is, without waiting for it. For looking at its memory, not for reading it."""
    return tensor._value.shown()[1]
