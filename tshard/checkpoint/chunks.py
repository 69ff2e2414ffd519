"""A shard as boxes of the whole, which is how torch.distributed.checkpoint and files see it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tshard.checkpoint.job import CheckpointError
from tshard.comm.mesh import mesh_in
from tshard.core import mirrors
from tshard.core.interop import quantised
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.core.value import settled
from tshard.propagation.regions import runs
from tshard.propagation.spec import Shape

if TYPE_CHECKING:  # Torch's package takes a second to import.
    from torch.distributed.checkpoint import ChunkStorageMetadata, WriteItem


def chunks(tensor: Tensor) -> Iterator[tuple[Shape, Tensor]]:
    """Views of this rank's memory, and where each starts in the whole. Groups make several."""
    if not isinstance(tensor, ShardedTensor):
        yield (0,) * tensor.ndim, tensor.detach()
        return
    require_storable({"a tensor": tensor})
    value = settled(tensor._value)
    spec, here = value.spec, mesh_in(value.spec).coordinate
    if here is None:
        return
    if spec.numel == 0:  # It still needs an entry.
        yield (0,) * spec.ndim, value.local.new_empty(spec.shape)
        return
    per_dim = []
    for dim in range(spec.ndim):
        held = runs(spec.spans(dim, here))
        places = itertools.accumulate((length for _, length in held), initial=0)
        per_dim.append(
            [(start, slice(at, at + n)) for (start, n), at in zip(held, places, strict=False)]
        )
    for box in itertools.product(*per_dim):
        yield tuple(start for start, _ in box), value.local[tuple(place for _, place in box)]


def chunks_to_fill(tensor: Tensor) -> list[tuple[Shape, Tensor]]:
    """`chunks`, for writing. Every rank calls this, even one that holds nothing."""
    if tensor.is_meta:
        raise RuntimeError("a meta tensor cannot be loaded into; call init_parameters first")
    found = list(chunks(tensor))
    if isinstance(tensor, ShardedTensor):
        if tensor._value.is_mirror:
            raise RuntimeError(  # Torch would hide a ValueError behind one of its own.
                f"cannot load into {spec_of(tensor)}, a view that needed communication; "
                "load into its base or into a clone"
            )
        mirrors.note_unseen_write(tensor._value)
    return found


def require_storable(state: Mapping[str, object]) -> None:
    for name, item in state.items():
        if isinstance(item, quantised.QuantisedTensor):
            raise CheckpointError(
                f"{name} is {quantised.describe(item)}, and files hold only plain numbers; keep "
                "its source, and store what trains with save_pretrained or torch.save"
            )


def _described(start: Shape, view: Tensor) -> ChunkStorageMetadata:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size(start), view.shape)


def write_items(tensor: ShardedTensor, name: str) -> list[WriteItem]:
    """Replicas offer equal items, and torch lets one rank write each."""
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    return [
        WriteItem(
            MetadataIndex(name, start),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(
                _described(start, view), TensorProperties.create_from_tensor(view), tensor.shape
            ),
        )
        for start, view in chunks(tensor)
    ]


def chunk_list(tensor: ShardedTensor) -> list[ChunkStorageMetadata]:
    return [_described(start, view) for start, view in chunks_to_fill(tensor)]


def chunk_at(tensor: ShardedTensor, index: Any) -> Tensor:
    for start, view in chunks(tensor):
        if start == tuple(index.offset):
            return view
    raise ValueError(f"this rank holds no chunk of {index.fqn} at {tuple(index.offset)}")
