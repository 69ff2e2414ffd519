"""Making sharded tensors: from a whole tensor, from each rank's batch, or from nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch import dynamo
from tshard.comm.agreement import gather_objects, require_same
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh, mesh_of
from tshard.core.interop import quantised
from tshard.core.layouts import as_placements, make_spec
from tshard.core.redistribution import moved
from tshard.core.tensor import ShardedTensor, wrap
from tshard.core.value import Value
from tshard.propagation.placements import REPLICATE, Layout, Shard, describe
from tshard.propagation.spec import Spec, packed
from tshard.transfer.eager import fit, narrowed


def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[object] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> ShardedTensor:
    """Shard a whole tensor, into new memory. The result is a leaf.

    The values are those of the rank with index `src_data_rank` on every mesh axis. With None,
    each rank keeps a part of its own tensor, and nothing is sent.
    """
    mesh = mesh_of(device_mesh)
    layout = as_placements(placements, mesh)
    if isinstance(tensor, ShardedTensor):
        return tensor.redistribute(mesh.device_mesh, layout)
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"distribute_tensor takes a dense tensor, not {tensor!r}")
    if not tensor.is_leaf:
        raise RuntimeError(
            "distribute_tensor makes a leaf, so no gradient would reach this tensor's inputs; "
            "detach() it, or use ShardedTensor.from_local and redistribute"
        )
    if hasattr(tensor, "__tensor_flatten__") and not dynamo.is_traced(tensor):
        return _distribute_subclass(tensor, mesh, layout, src_data_rank)
    whole = tensor.detach().resolve_conj().resolve_neg()
    strides = packed(Spec(mesh, whole.shape, None, whole.dtype, whole.stride())).strides
    sends = src_data_rank is not None and not whole.is_meta and not mesh.is_fake
    if sends and mesh.coordinate is not None:
        call = f"{whole.dtype}{list(whole.shape)} as {describe(layout)} from rank {src_data_rank}"
        calls, orders = zip(
            *gather_objects((call, strides), mesh, "distribute_tensor"), strict=True
        )
        require_same("distribute_tensor", calls, mesh, "pass the same on every rank")
        strides = orders[0]
    if src_data_rank is not None and not 0 <= src_data_rank < min(mesh.shape):
        raise ValueError(f"distribute_tensor: src_data_rank={src_data_rank} is not on a {mesh}")
    target = make_spec("distribute_tensor", mesh, whole.shape, layout, whole.dtype, strides)
    spec = target.without_terms()
    device = whole.device if whole.is_meta else mesh.device
    if mesh.coordinate is None:
        local = whole.new_empty(0, device=device)
    elif sends and spec.numel:
        local = _scatter(whole, spec, mesh, src_data_rank or 0)
    else:
        local = narrowed(whole, spec, mesh.coordinate).to(device)
    return wrap(moved(Value(spec, local), target)).requires_grad_(tensor.requires_grad)


def _distribute_subclass(
    tensor: Tensor, mesh: Mesh, layout: Layout, source: int | None
) -> ShardedTensor:
    kind = type(tensor).__name__
    if hasattr(tensor, "placements"):
        raise TypeError(f"distribute_tensor cannot take a {kind}; convert with from_dtensor")
    spec = make_spec("distribute_tensor", mesh, tensor.shape, layout, tensor.dtype)
    if tensor.requires_grad or spec.partial_axes:
        raise TypeError(f"a {kind} can be sharded only if it is frozen, and not as Partial")
    return quantised.distribute(tensor, spec, source)


def _scatter(whole: Tensor, spec: Spec, mesh: Mesh, source: int) -> Tensor:
    """Deal the shards out along the sharding axes, then copy them along the others."""
    here, dealing = mesh.coordinate, spec.shard_axes
    assert here is not None
    copying = tuple(axis for axis in mesh.axes if axis not in dealing)
    local = whole.new_empty_strided(
        spec.local_shape(here), spec.local_strides(here), device=mesh.device
    )

    def position(axes: tuple[int, ...]) -> int:
        return sum(source * mesh.count(axes[i + 1 :]) for i in range(len(axes)))

    def flat(shard: Tensor) -> Tensor:
        return shard.as_strided((shard.numel(),), (1,))

    if all(here[axis] == source for axis in copying):
        ranges = [range(n) if a in dealing else [source] for a, n in enumerate(mesh.shape)]
        is_source = mesh.position(dealing) == position(dealing)
        shards = [
            flat(narrowed(whole, spec, peer)) if is_source else whole.new_empty(0)
            for peer in itertools.product(*ranges)
        ]
        sent = torch.cat(shards).to(mesh.device)
        received = [local.numel() * (i == position(dealing)) for i in range(len(shards))]
        if len(shards) == 1:
            flat(local).copy_(sent)
        else:
            counts = received, [shard.numel() for shard in shards]
            Channel(mesh, dealing, "distribute_tensor").all_to_all(flat(local), sent, counts)
    if mesh.count(copying) > 1 and local.numel():
        Channel(mesh, copying, "distribute_tensor").broadcast(flat(local), position(copying))
    return local


def shard_batch(
    batch: object,
    device_mesh: DeviceMesh | None = None,
    axis: int | str | Sequence[int | str] = 0,
    *,
    run_check: bool = True,
) -> Any:
    """Join each rank's own batch into one that is sharded by sample along a mesh axis, or several.

    `batch` is a tensor, or a list, tuple or dict of them. Ranks on other axes pass the same batch.
    One small collective compares the ranks' shapes, and allows for a short last batch. Without
    `run_check` nothing is sent, and the shapes must be equal.
    """
    mesh = mesh_of(device_mesh)
    axes = mesh.axes_named("shard_batch", axis)
    layout = [Shard(0) if a in axes else REPLICATE for a in mesh.axes]
    is_uneven = False
    if run_check and mesh.coordinate is not None:
        own: list[tuple[str, int]] = []
        _map_batch(lambda t: own.append((f"{t.dtype}{list(t.shape[1:])}", t.numel())), batch)
        found = gather_objects(own, mesh, "shard_batch")
        samples = [f"samples of {', '.join(sample for sample, _ in each)}" for each in found]
        require_same("shard_batch", samples, mesh, "pad them to one shape on all ranks")
        is_uneven = any(each != own for each in found)

    def join(tensor: Tensor) -> Tensor:
        return ShardedTensor.from_local(tensor, mesh.device_mesh, layout, run_check=is_uneven)

    return _map_batch(join, batch)


def _map_batch(function: Callable[[Tensor], object], item: object) -> Any:
    if isinstance(item, Tensor):
        return function(item)
    if isinstance(item, Mapping):
        return {name: _map_batch(function, part) for name, part in item.items()}
    if isinstance(item, (list, tuple)):
        parts = [_map_batch(function, part) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return item


def _make(
    name: str,
    size: Sequence[Any],
    fill: Callable[[Tensor], object],
    dtype: torch.dtype | None,
    layout: torch.layout,
    requires_grad: bool,
    device_mesh: DeviceMesh | None,
    placements: Sequence[object] | None,
) -> ShardedTensor:
    if layout != torch.strided:
        raise ValueError(f"{name}: only torch.strided tensors can be sharded, not {layout}")
    mesh = mesh_of(device_mesh)
    like = torch.empty(*size or [()], dtype=dtype, device="meta")
    target = make_spec(name, mesh, like.shape, as_placements(placements, mesh), like.dtype)
    spec = target.without_terms()
    shape = (0,) if mesh.coordinate is None else spec.local_shape(mesh.coordinate)
    device = "meta" if torch.get_default_device().type == "meta" else mesh.device
    tensor = wrap(Value(spec, fit(torch.empty(shape, dtype=spec.dtype, device=device), spec)))
    fill(tensor)
    return wrap(moved(tensor._value, target)).requires_grad_(requires_grad)


class _Factory(Protocol):
    def __call__(
        self,
        *size: int | Sequence[int],
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[object] | None = None,
    ) -> ShardedTensor: ...


def _factory(name: str, fill: Callable[[Tensor], object]) -> _Factory:
    def factory(
        *size: int | Sequence[int],
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[object] | None = None,
    ) -> ShardedTensor:
        return _make(name, size, fill, dtype, layout, requires_grad, device_mesh, placements)

    factory.__name__ = factory.__qualname__ = name
    factory.__doc__ = f"`torch.{name}`, sharded. The values do not depend on the placements."
    return factory


empty = _factory("empty", lambda tensor: None)
zeros = _factory("zeros", Tensor.zero_)
ones = _factory("ones", lambda tensor: tensor.fill_(1))
rand = _factory("rand", Tensor.uniform_)
randn = _factory("randn", Tensor.normal_)


def full(
    size: Sequence[int],
    fill_value: complex,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[object] | None = None,
) -> ShardedTensor:
    """`torch.full`, sharded."""
    dtype = torch.full((), fill_value, dtype=dtype, device="meta").dtype

    def fill(tensor: Tensor) -> None:
        tensor.fill_(fill_value)

    return _make("full", [size], fill, dtype, layout, requires_grad, device_mesh, placements)
