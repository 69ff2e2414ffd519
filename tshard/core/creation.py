"""Making sharded tensors: from a whole tensor, from each rank's batch, or from nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch import dynamo
from tshard.comm.agreement import gather_objects, require_same
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh, mesh_of
from tshard.core.from_shards import even_whole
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
    """Shard a whole tensor over a mesh, into new memory.

    Every rank of the mesh must make this call, with a tensor of the same shape and dtype.

    Args:
        tensor: A dense leaf tensor. A `ShardedTensor` is redistributed instead.
        device_mesh: The mesh. By default, that of the enclosing `with mesh:`.
        placements: One for each mesh axis. By default, all are `Replicate()`.
        src_data_rank: The values are those of the rank with this index on every mesh axis. With
            None, each rank keeps a part of its own tensor, and nothing is sent.

    Returns:
        A leaf that requires a gradient if `tensor` does.

    Raises:
        TypeError: If `tensor` is not a dense tensor, or is one of torch's DTensors.
        RuntimeError: If `tensor` is not a leaf, since no gradient would reach its inputs.
        ValueError: If the placements do not fit, or `src_data_rank` is not on the mesh.
        RanksDisagree: If the ranks differ in shape, dtype, placements or source rank.

    Example:
        ```python
        weight = tshard.distribute_tensor(torch.randn(8, 4), mesh, [Shard(0)])
        weight.to_local().shape  # [4, 4] on each of two ranks
        ```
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
    """Shard a tensor subclass that wraps plain tensors, such as a quantised weight."""
    kind = type(tensor).__name__
    if hasattr(tensor, "placements"):
        raise TypeError(f"distribute_tensor cannot take a {kind}; convert with from_dtensor")
    spec = make_spec("distribute_tensor", mesh, tensor.shape, layout, tensor.dtype)
    if tensor.requires_grad or spec.partial_axes:
        raise TypeError(f"a {kind} can be sharded only if it is frozen, and not as Partial")
    return quantised.distribute(tensor, spec, source)


def _scatter(whole: Tensor, spec: Spec, mesh: Mesh, source: int) -> Tensor:
    """Send the source's tensor: scatter along the sharding axes, broadcast along the others."""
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
    """Join each rank's own batch into one that is sharded by sample.

    Ranks that differ only along other mesh axes must pass the same batch. No sample moves.

    Args:
        batch: A tensor, or a nest of lists, tuples and dicts of them. Samples lie along dim 0.
        device_mesh: The mesh. By default, that of the enclosing `with mesh:`.
        axis: The data parallel mesh axis, by index or by name, or several.
        run_check: Whether to compare the ranks' shapes first, which allows for a short last batch.
            Without it nothing is sent, and the shapes must be equal.

    Returns:
        The same nest with a `ShardedTensor` for each tensor. A mapping becomes a plain dict.

    Raises:
        ValueError: If the mesh has no such axis.
        RanksDisagree: If the ranks' samples differ in shape or dtype.

    Example:
        ```python
        for batch in loader:  # Each rank loads its own samples.
            loss = model(**tshard.shard_batch(batch, mesh, "dp")).loss
        ```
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
        shape = None if is_uneven else even_whole(tensor.shape, layout, mesh)
        return ShardedTensor.from_local(
            tensor, mesh.device_mesh, layout, run_check=is_uneven, shape=shape
        )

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
    """The body of every factory: allocate this rank's shard, and let `fill` set the values."""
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


def _leave_unset(tensor: Tensor) -> None:
    pass


def _fill_with_ones(tensor: Tensor) -> None:
    tensor.fill_(1)


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[object] | None = None,
) -> ShardedTensor:
    """Make a sharded tensor without setting its values, as `torch.empty` does.

    Args:
        *size: The shape of the whole tensor, as separate ints or as one sequence.
        dtype: The tensor's dtype. By default, torch's default dtype.
        layout: Only `torch.strided` is supported.
        requires_grad: Whether autograd records ops on the tensor.
        device_mesh: The mesh. By default, that of the enclosing `with mesh:`.
        placements: One for each mesh axis. By default, all are `Replicate()`.

    Returns:
        A leaf tensor, of which this rank holds only its own shard.

    Raises:
        ValueError: If the placements do not fit the mesh or the tensor, or `layout` is not strided.

    Example:
        ```python
        x = tshard.empty(8, 4, device_mesh=mesh, placements=[Shard(0)])
        ```
    """
    return _make("empty", size, _leave_unset, dtype, layout, requires_grad, device_mesh, placements)


def zeros(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[object] | None = None,
) -> ShardedTensor:
    """Make a sharded tensor of zeros, as `torch.zeros` does.

    Args:
        *size: The shape of the whole tensor, as separate ints or as one sequence.
        dtype: The tensor's dtype. By default, torch's default dtype.
        layout: Only `torch.strided` is supported.
        requires_grad: Whether autograd records ops on the tensor.
        device_mesh: The mesh. By default, that of the enclosing `with mesh:`.
        placements: One for each mesh axis. By default, all are `Replicate()`.

    Returns:
        A leaf tensor, of which this rank holds only its own shard.

    Raises:
        ValueError: If the placements do not fit the mesh or the tensor, or `layout` is not strided.

    Example:
        ```python
        x = tshard.zeros(8, 4, device_mesh=mesh, placements=[Shard(0)])
        ```
    """
    return _make("zeros", size, Tensor.zero_, dtype, layout, requires_grad, device_mesh, placements)


def ones(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[object] | None = None,
) -> ShardedTensor:
    """Make a sharded tensor of ones, as `torch.ones` does.

    Args:
        *size: The shape of the whole tensor, as separate ints or as one sequence.
        dtype: The tensor's dtype. By default, torch's default dtype.
        layout: Only `torch.strided` is supported.
        requires_grad: Whether autograd records ops on the tensor.
        device_mesh: The mesh. By default, that of the enclosing `with mesh:`.
        placements: One for each mesh axis. By default, all are `Replicate()`.

    Returns:
        A leaf tensor, of which this rank holds only its own shard.

    Raises:
        ValueError: If the placements do not fit the mesh or the tensor, or `layout` is not strided.

    Example:
        ```python
        x = tshard.ones(8, 4, device_mesh=mesh, placements=[Shard(0)])
        ```
    """
    return _make(
        "ones", size, _fill_with_ones, dtype, layout, requires_grad, device_mesh, placements
    )


def rand(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[object] | None = None,
) -> ShardedTensor:
    """Make a sharded tensor of uniform random numbers from 0 to 1, as `torch.rand` does.

    With the same seed on every rank, the values do not depend on the placements.

    Args:
        *size: The shape of the whole tensor, as separate ints or as one sequence.
        dtype: The tensor's dtype. By default, torch's default dtype.
        layout: Only `torch.strided` is supported.
        requires_grad: Whether autograd records ops on the tensor.
        device_mesh: The mesh. By default, that of the enclosing `with mesh:`.
        placements: One for each mesh axis. By default, all are `Replicate()`.

    Returns:
        A leaf tensor, of which this rank holds only its own shard.

    Raises:
        ValueError: If the placements do not fit the mesh or the tensor, or `layout` is not strided.

    Example:
        ```python
        x = tshard.rand(8, 4, device_mesh=mesh, placements=[Shard(0)])
        ```
    """
    return _make(
        "rand", size, Tensor.uniform_, dtype, layout, requires_grad, device_mesh, placements
    )


def randn(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[object] | None = None,
) -> ShardedTensor:
    """Make a sharded tensor of standard normal random numbers, as `torch.randn` does.

    With the same seed on every rank, the values do not depend on the placements.

    Args:
        *size: The shape of the whole tensor, as separate ints or as one sequence.
        dtype: The tensor's dtype. By default, torch's default dtype.
        layout: Only `torch.strided` is supported.
        requires_grad: Whether autograd records ops on the tensor.
        device_mesh: The mesh. By default, that of the enclosing `with mesh:`.
        placements: One for each mesh axis. By default, all are `Replicate()`.

    Returns:
        A leaf tensor, of which this rank holds only its own shard.

    Raises:
        ValueError: If the placements do not fit the mesh or the tensor, or `layout` is not strided.

    Example:
        ```python
        x = tshard.randn(8, 4, device_mesh=mesh, placements=[Shard(0)])
        ```
    """
    return _make(
        "randn", size, Tensor.normal_, dtype, layout, requires_grad, device_mesh, placements
    )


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
    """Make a sharded tensor that is filled with one value, as `torch.full` does.

    Args:
        size: The shape of the whole tensor.
        fill_value: The value of every element.
        dtype: The tensor's dtype. By default, the one that torch infers from `fill_value`.
        layout: Only `torch.strided` is supported.
        requires_grad: Whether autograd records ops on the tensor.
        device_mesh: The mesh. By default, that of the enclosing `with mesh:`.
        placements: One for each mesh axis. By default, all are `Replicate()`.

    Returns:
        A leaf tensor, of which this rank holds only its own shard.

    Raises:
        ValueError: If the placements do not fit the mesh or the tensor, or `layout` is not strided.

    Example:
        ```python
        x = tshard.full((8, 4), 0.5, device_mesh=mesh, placements=[Shard(0)])
        ```
    """
    dtype = torch.full((), fill_value, dtype=dtype, device="meta").dtype

    def fill(tensor: Tensor) -> None:
        tensor.fill_(fill_value)

    return _make("full", [size], fill, dtype, layout, requires_grad, device_mesh, placements)
