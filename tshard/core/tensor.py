"""The tensor subclass: the shape of the whole, around one rank's shard."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch import subclass
from tshard.comm.mesh import Mesh
from tshard.core.value import Value
from tshard.propagation.placements import Placement
from tshard.propagation.spec import Spec


class ShardedTensor(Tensor):
    """A tensor spread over a mesh, on which every op gives what it would on one device.

    Make one with `distribute_tensor`, `from_local` or a factory.
    """

    _value: Value
    _is_marked_parameter = False
    _has_gradient_hook = False

    __torch_function__ = subclass.no_torch_function  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with distribute_tensor or ShardedTensor.from_local")

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One per mesh axis. A Partial turns into Replicate once an op has needed its value."""
        return spec_of(self).placements

    @property
    def device_mesh(self) -> DeviceMesh:
        return mesh_in(self._value.spec).device_mesh

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Any] | None = None,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        grad_placements: Sequence[Any] | None = None,
    ) -> ShardedTensor:
        """Join each rank's shard into one tensor, without communicating.

        Uneven shards need `shape`, or `run_check`, which compares the ranks' shards and gives
        replicas the first one's values.
        """
        join = compiling.from_local if torch.compiler.is_compiling() else joining.from_local
        return join(
            local_tensor, device_mesh, placements, run_check, shape, stride, grad_placements
        )

    def to_local(self, *, grad_placements: Sequence[Any] | None = None) -> Tensor:
        """This rank's shard, sharing its memory. `grad_placements` describe its gradient."""
        if self._value.is_traced:
            return compiling.to_local(self, grad_placements)
        return conversions.to_local(self, grad_placements)

    def full_tensor(self, *, grad_placements: Sequence[Any] | None = None) -> Tensor:
        """The whole tensor, as a plain one. Every rank of the mesh must call this."""
        if self._value.is_traced:
            return compiling.full_tensor(self, grad_placements)
        return conversions.to_local(conversions.redistribute(self), grad_placements)

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Any] | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> ShardedTensor:
        """The same values in another layout. With `async_op` they arrive at their first use.

        `forward_dtype` casts the result, and `backward_dtype` the gradient while it travels.
        """
        if placements is None:
            raise ValueError(f"redistribute of {spec_of(self)} needs placements")
        move = compiling.redistribute if self._value.is_traced else conversions.redistribute
        return move(self, device_mesh, placements, async_op, forward_dtype, backward_dtype)

    def item(self) -> Any:
        """The value of the whole, on every rank of the mesh. Outside it, None."""
        return None if mesh_in(self._value.spec).coordinate is None else super().item()

    # Tensor's own versions of these read memory directly.

    def tolist(self) -> Any:
        return self.detach().full_tensor().tolist()  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> Any:
        """A copy: an array cannot share memory with several ranks."""
        return self.full_tensor().clone().numpy(force=force)

    def _needs_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{spec_of(self)} has no single block of memory to share or walk through; "
            "use to_local() or full_tensor()"
        )

    __dlpack__ = apply_ = share_memory_ = _needs_memory

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec and not self.ndim else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        """Never communicates, so one rank may print alone."""
        value = self._value
        local = "<in flight>" if value.pending else repr(value.local)
        notes = ", requires_grad=True" * self.requires_grad
        return f"ShardedTensor({spec_of(self)} on a {value.spec.mesh}{notes}, local={local})"

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, ShardedTensor):
            other = conversions.laid_out_like(other, spec_of(self))
        become(self, other._value)
        if self._is_marked_parameter:
            self._is_param = True

    @property
    def _is_param(self) -> bool:
        """`nn.Parameter` sets this on subclasses, and `isinstance` reads it."""
        return self._is_marked_parameter

    @_is_param.setter
    def _is_param(self, flag: bool) -> None:
        value = self._value.freshen()
        if value.spec.is_parameter != flag:
            self._value = value.view(value.spec.replace(is_parameter=flag), value.local)
        self._is_marked_parameter = flag
        gradients.watch_leaf(self)

    def requires_grad_(self, requires_grad: bool = True) -> ShardedTensor:
        super().requires_grad_(requires_grad)
        if requires_grad:
            gradients.watch_leaf(self)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        if not self.is_leaf:
            raise RuntimeError("only leaf tensors can be deep-copied; detach() this one first")
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        if self._is_param:
            twin._is_param = True
        elif self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        extras = {name: item for name, item in vars(self).items() if name not in _OWN_ATTRIBUTES}
        vars(twin).update(copy.deepcopy(extras, memo))
        return twin  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pickling.reduce(self)

    # The protocol of torch.distributed.checkpoint.

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        return chunks.write_items(self, fqn)

    def __create_chunk_list__(self) -> list[Any]:
        return chunks.chunk_list(self)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return chunks.chunk_at(self, index)


_OWN_ATTRIBUTES = ("_value", "_is_marked_parameter", "_has_gradient_hook")


def wrap(value: Value) -> ShardedTensor:
    spec = value.spec
    tensor = subclass.make_wrapper(
        ShardedTensor, spec.shape, spec.strides, None, None, spec.dtype, torch.strided,
        value.local.device,
    )  # fmt: skip
    tensor._value = value
    return tensor


def wrap_alias(value: Value, base: Tensor) -> ShardedTensor:
    """An alias is an inference tensor only if its base is."""
    if torch.is_inference_mode_enabled() == base.is_inference():
        return wrap(value)
    with torch.inference_mode(base.is_inference()):
        return wrap(value)


def become(tensor: ShardedTensor, value: Value) -> None:
    """Make a tensor hold another value, of any shape."""
    subclass.copy_metadata(tensor, wrap_alias(value, tensor))
    tensor._value = value


def spec_of(tensor: ShardedTensor) -> Spec:
    """The current spec, without communicating."""
    value = tensor._value
    return (value.freshen() if value.anchor else value).spec


def mesh_in(spec: Spec) -> Mesh:
    return spec.mesh  # type: ignore[return-value]


# These modules build on the class, and its methods call them.
from tshard import pickling  # noqa: E402
from tshard.checkpoint import chunks  # noqa: E402
from tshard.core import (  # noqa: E402
    conversions,
    dispatch,
    gradients,
    joining,
    shortcuts,
)

ShardedTensor.__torch_dispatch__ = classmethod(dispatch.dispatch)  # type: ignore[assignment]
shortcuts.install()
subclass.allow_in_foreach(ShardedTensor)

from tshard import compiling  # noqa: E402

compiling.install()
