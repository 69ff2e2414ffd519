"""Weights in a quantised format, such as torchao's, whose shards stay in that format.

The engine never meets one. A linear layer runs on the format's own kernel, and any other op on
the decoded shard.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tshard._torch import subclass
from tshard.comm.agreement import gather_objects, together
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core import redistribution
from tshard.core.tensor import ShardedTensor, spec_of, wrap
from tshard.core.value import Value
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import REPLICATE, Partial, Placement, Shard
from tshard.propagation.regions import runs
from tshard.propagation.schemas import Op, schema_of
from tshard.propagation.spec import Spec

_KEEP_FORMAT = ("_to_copy", "alias", "clone", "detach")
_CAUSE = "sharding a quantised weight"


class QuantisedTensor(ShardedTensor):
    """Its shard is of the format's class. It is read-only, and needs no gradient."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is F.linear and not kwargs and isinstance(args[1], cls):
            return _linear(*args)
        with subclass.without_subclass_functions():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        schema, kwargs = schema_of(op), kwargs or {}
        if schema.name in _KEEP_FORMAT:
            shard = op(args[0]._value.local, **kwargs)
            return _wrap(shard, spec_of(args[0]).replace(dtype=shard.dtype))
        given = dict(zip(schema.arguments, args, strict=False)) | kwargs
        for tensor in leaves([given.get(name) for name in schema.written], cls):
            raise TypeError(f"{op} cannot write to {describe(tensor)}; change it before sharding")
        args, kwargs = map_leaves(decoded, (args, kwargs), cls)
        return op(*args, **kwargs)

    def full_tensor(self, **options: Any) -> Tensor:
        return decoded(self).full_tensor(**options)

    def redistribute(self, *args: Any, **options: Any) -> ShardedTensor:
        return decoded(self).redistribute(*args, **options)


def describe(tensor: ShardedTensor) -> str:
    return f"the {type(tensor._value.local).__name__} {spec_of(tensor)}"


def _wrap(shard: Tensor, spec: Spec) -> ShardedTensor:
    tensor = wrap(Value(spec, shard))
    tensor.__class__ = QuantisedTensor
    return tensor


def _numbers(codes: Tensor) -> Tensor:
    if type(codes).dequantize is not Tensor.dequantize:
        return codes.dequantize()
    return torch.empty(codes.shape, dtype=codes.dtype, device=codes.device).copy_(codes)


def decoded(tensor: ShardedTensor) -> ShardedTensor:
    value = tensor._value
    return wrap(Value(value.spec, Value.fit(_numbers(value.local), value.spec)))


def _linear(x: Tensor, weight: ShardedTensor, bias: Tensor | None = None) -> Tensor:
    """The weight stays where it is, and the input comes to it."""
    spec, last = spec_of(weight), x.ndim - 1
    mesh = mesh_in(spec)
    x = x if isinstance(x, ShardedTensor) else ShardedTensor.from_local(x, mesh.device_mesh)
    if spec_of(x).mesh is not mesh or spec.ndim != 2 or x.shape[-1] != spec.shape[1]:
        return F.linear(x, decoded(weight), bias)
    layouts: list[tuple[Placement, Placement, Placement]] = []  # Input, its gradient, result.
    for own, its in zip(spec.placements, spec_of(x).placements, strict=True):
        if isinstance(own, Shard):
            cut = Shard(last, own.groups, own.unit)
            layouts.append((cut, cut, Partial()) if own.dim else (REPLICATE, Partial(), cut))
        else:
            kept = its if its.is_shard() and not its.is_shard(last) else REPLICATE
            layouts.append((kept, kept, kept))
    wanted, of_gradient, of_result = zip(*layouts, strict=True)
    local = redistribution.to_local(redistribution.redistribute(x, mesh, wanted), of_gradient)
    shape = (*x.shape[:-1], spec.shape[0])
    product = F.linear(local, weight._value.local)
    result = ShardedTensor.from_local(product, mesh.device_mesh, of_result, shape=shape)
    return result if bias is None else result + bias


def distribute(whole: Tensor, spec: Spec, source: int | None) -> ShardedTensor:
    """Let the format cut itself, and check that the cut changed no number."""
    mesh = mesh_in(spec)
    whole = whole.detach()
    whole = whole if whole.device == mesh.device else whole.to(mesh.device)
    if source is not None and mesh.coordinate is not None and not mesh.is_fake:
        whole = _sent_from(
            source * sum(mesh.count(mesh.axes[a + 1 :]) for a in mesh.axes), whole, mesh
        )
    return _wrap(together(_CAUSE, mesh, lambda: _cut(whole, spec)), spec)


def _sent_from(position: int, whole: Any, mesh: Mesh) -> Any:
    if not hasattr(whole, "__tensor_flatten__"):
        whole = whole.clone(memory_format=torch.contiguous_format)
        Channel(mesh, mesh.axes, _CAUSE).broadcast(whole.view(-1), position)
        return whole
    names, settings = whole.__tensor_flatten__()
    inner = {name: _sent_from(position, getattr(whole, name), mesh) for name in names}
    settings = gather_objects(settings, mesh, _CAUSE)[position]
    return type(whole).__tensor_unflatten__(inner, settings, whole.shape, whole.stride())


def _cut(whole: Tensor, spec: Spec) -> Tensor:
    def refusal(why: str) -> LayoutError:
        return LayoutError(
            f"a {type(whole).__name__} cannot be cut as {spec}: {why}. Shard another dim, choose a "
            "`unit` that its blocks divide, or replicate it"
        )

    here = mesh_in(spec).coordinate
    if here is None:
        raise refusal("this rank is outside the mesh")
    shard, expected = whole, _numbers(whole)
    for dim in filter(spec.axes_of, range(spec.ndim)):
        (start, length), *others = runs(spec.spans(dim, here)) or [(0, 0)]
        if others:
            raise refusal("a shard would have several parts")
        if dim == spec.ndim - 1 and getattr(whole, "act_quant_kwargs", None):
            raise refusal("it scales each input by its largest feature, which no shard sees")
        try:
            shard = torch.ops.aten.slice.Tensor(shard, dim, start, start + length).clone()
            expected = expected.narrow(dim, start, length)
            is_exact = type(shard) is type(whole) and torch.equal(_numbers(shard), expected)
        except Exception as error:  # Each format refuses in its own way.
            raise refusal(f"slicing dim {dim} at {start} fails with {error!r}") from error
        if not is_exact:
            raise refusal(f"slicing dim {dim} at {start} changes its values or its format")
    return shard
