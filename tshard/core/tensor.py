"""The tensor subclass: the shape of the whole, around one rank's shard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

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


class ParamSettings(NamedTuple):
    """What `shard_module` decided for one parameter. Its `ModelState` holds the original."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    offload: bool = False
    expert_axes: tuple[int, ...] = ()  # Along these it is never gathered: tokens travel instead.
    extension: Any = None  # See parallel/fsdp/extensions.py.

    @property
    def wire_dtype(self) -> torch.dtype | None:
        """The one in which its gradients are summed, if not its own."""
        return self.reduce_dtype or self.param_dtype


class GradientCollector(Protocol):
    """Takes the place of a leaf's usual gradient hooks; see parallel/fsdp/ddp.py."""

    def before_accumulating(
        self, leaf: ShardedTensor, gradient: Tensor | None
    ) -> Tensor | None: ...

    def after_accumulating(self, leaf: ShardedTensor) -> None: ...


class ShardedTensor(Tensor):
    """A tensor spread over a mesh, on which every op gives what it would on one device.

    It has the shape, strides and dtype of the whole, and each rank holds a part. Its `placements`
    say which, for each axis of the mesh: a chunk of a dim (`Shard`), all of it (`Replicate`), or a
    term of a pending reduction (`Partial`). They change what an op costs, and never its result. A
    plain tensor that meets a sharded one counts as replicated.

    Make one with `distribute_tensor`, `from_local` or a factory such as `tshard.zeros`. `DTensor`
    is another name for the class.

    Example:
        ```py
        x = tshard.distribute_tensor(torch.ones(8, 4), mesh, [tshard.Shard(0)])
        x.to_local().shape  # [4, 4] on each of two ranks
        (x @ torch.ones(4, 2)).sum().item()  # 64.0, as on one device
        ```
    """

    # It has no memory of its own: all that is sharded lies in its value. The members that need the
    # engine are declared below, and tensor_methods.py attaches their code.
    _value: Value
    _is_marked_parameter = False
    _has_gradient_hook = False
    _has_averaging_hook = False
    _holds_gradient = False  # Inside `no_sync` its gradient stays a pending sum.
    _settings = ParamSettings()
    _collector: GradientCollector | None = None
    _given_gradient: Callable[[], Tensor | None] = staticmethod(lambda: None)  # A weak reference.

    __torch_function__ = subclass.no_torch_function  # type: ignore[assignment]

    def __new__(cls, data: object = None, *args: object, **options: bool) -> ShardedTensor:
        """Libraries remake a parameter as `type(parameter)(data, requires_grad=...)`."""
        if args or not isinstance(data, ShardedTensor) or options.keys() != {"requires_grad"}:
            raise TypeError(
                "make a ShardedTensor with distribute_tensor or ShardedTensor.from_local"
            )
        parameter: Any = torch.nn.Parameter(data, **options)
        return parameter  # type: ignore[no-any-return]

    @property
    def placements(self) -> Layout:
        """One per mesh axis. A Partial turns into Replicate once an op has needed its value."""
        return spec_of(self).placements

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh over which it is spread."""
        return mesh_in(self._value.spec).device_mesh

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
    ) -> ShardedTensor:
        """Join each rank's shard into one tensor, which shares the shard's memory.

        Args:
            local_tensor: This rank's shard. A dim is split as `torch.chunk` splits it.
            device_mesh: By default, the mesh that was entered with `with`.
            placements: One for each mesh axis. By default it is replicated.
            run_check: Also give replicas the first one's values.
            shape: The whole's shape. Without it the ranks compare their shards' shapes, which makes
                the host wait; in a compiled or captured graph the shards must then be equal.
            stride: The whole's strides. By default it is contiguous.
            grad_placements: The layout in which `local_tensor` gets its gradient.

        Raises:
            LayoutError: The shards are not those of any one tensor.
            RanksDisagree: The ranks passed other dtypes or placements.

        Example:
            ```py
            batch = ShardedTensor.from_local(own_rows, mesh, [tshard.Shard(0)])
            ```
        """
        raise NotImplementedError

    def to_local(self, *, grad_placements: Sequence[object] | None = None) -> Tensor:
        """This rank's shard, as a plain tensor that shares its memory. Nothing is sent.

        Args:
            grad_placements: How the ranks' gradients of the result make up this tensor's.

        Example:
            ```py
            own_rows = x.to_local()
            ```
        """
        raise NotImplementedError

    def full_tensor(self, *, grad_placements: Sequence[Any] | None = None) -> Tensor:
        """The whole, as a plain tensor. Unless it is replicated, every rank must call this.

        Args:
            grad_placements: How the ranks' gradients of the result make up this tensor's.

        Raises:
            RanksDisagree: The other ranks have gone on without calling it.

        Example:
            ```py
            weight = model.lm_head.weight.full_tensor()
            ```
        """
        raise NotImplementedError

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[object] | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> ShardedTensor:
        """The same values in another layout, by the cheapest collectives.

        Args:
            device_mesh: By default its own. Its own may be a slice of this one.
            placements: One for each mesh axis.
            async_op: Return at once, and wait for the values at their first use.
            forward_dtype: Casts the result, before it travels if that sends less.
            backward_dtype: The dtype in which the gradient travels.

        Raises:
            LayoutError: The placements do not fit the tensor.

        Example:
            ```py
            columns = rows.redistribute(mesh, [tshard.Shard(1)])
            ```
        """
        raise NotImplementedError

    def requires_grad_(self, requires_grad: bool = True) -> ShardedTensor:
        raise NotImplementedError


def users_attributes(tensor: ShardedTensor) -> dict[str, Any]:
    """What the user, or another library, has set on the tensor."""
    own = vars(tensor)
    return {name: own[name] for name in own if name != "_value" and name not in _CLASS_MEMBERS}


_CLASS_MEMBERS = vars(ShardedTensor)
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
    return value.freshen() if value.needs_refresh else value


def spec_of(tensor: ShardedTensor) -> Spec:
    """The spec that the user sees, without communicating."""
    return tensor._value.shown()[0]


def shard_of(tensor: ShardedTensor) -> Tensor:
    """The shard as it is, without waiting for it. For looking at its memory, not for reading it."""
    return tensor._value.shown()[1]
