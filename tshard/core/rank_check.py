"""`TSHARD_CHECK=1`: extra collectives around each op, which catch ranks that disagree."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tshard.comm.agreement import fingerprint, gather_objects, require_same, together
from tshard.comm.meetings import RanksDisagree, where
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core import captures
from tshard.core.tensor import ShardedTensor, shard_of, spec_of
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.placements import REPLICATE
from tshard.propagation.schemas import Op, schema_of

_T = TypeVar("_T")


def checked(
    op: Op, args: Sequence[object], kwargs: Mapping[str, object], run: Callable[[], _T]
) -> _T:
    tensors = list(leaves((args, kwargs), Tensor))
    mesh = mesh_in(spec_of(next(leaves(tensors, ShardedTensor))))
    unprintable = Tensor, torch.Generator, torch.ScriptObject  # Their reprs differ by rank.
    shown = map_leaves(lambda _: "_", (*args, *kwargs.values()), unprintable)
    call = f"{op}{map_leaves(lambda device: device.type, shown, torch.device)}"
    # What is about to be viewed, overwritten or only measured may be uninitialised.
    schema = schema_of(op)
    overwrites = (
        schema.name in ("copy", "fill", "zero") or torch.Tag.nondeterministic_seeded in op.tags
    )
    measures = schema.name.endswith("_like") or schema.name.startswith("new_")
    skipped = tensors[:1] if overwrites or measures or schema.is_view else []
    skipped += leaves([kwargs[name] for name in schema.outs], Tensor)
    if "dropout_p" in schema.arguments:  # Each shard of attention has its own seed.
        skipped += [tensor for tensor in tensors if tensor.ndim < 2]
    before(call, tensors, mesh, unread=skipped)
    return together(call, mesh, run)


def before(call: str, tensors: Sequence[Tensor], mesh: Mesh, unread: Sequence[Tensor] = ()) -> None:
    """Check that all ranks make this call, and that replicas of its operands are equal."""
    if mesh.coordinate is None or captures.state.current is not None:
        return
    specs = [spec_of(t) if isinstance(t, ShardedTensor) else None for t in tensors]
    names = [
        str(spec or f"plain {tensor.dtype}{list(tensor.shape)}")
        for spec, tensor in zip(specs, tensors, strict=True)
    ]
    prints = [
        ""
        if any(tensor is other for other in unread)
        else fingerprint(shard_of(tensor) if isinstance(tensor, ShardedTensor) else tensor)
        for tensor in tensors
    ]
    own = f"{call} on {', '.join(names)}", where(), prints
    found = gather_objects(own, mesh, "TSHARD_CHECK")
    if len({call for call, _, _ in found}) > 1:
        calls = [f"{call} at {line}" for call, line, _ in found]
        require_same("the ranks run different ops", calls, mesh, "run the same program on all")
    coordinates = list(itertools.product(*map(range, mesh.shape)))
    for i, spec in enumerate(specs):
        if spec is not None and spec.mesh is not mesh:
            continue
        distinct = [a for a in mesh.axes if spec and spec.placements[a] is not REPLICATE]
        replicas: dict[tuple[int, ...], tuple[int, str]] = {}
        for rank, at, (_, _, held) in zip(mesh.ranks, coordinates, found, strict=True):
            other, expected = replicas.setdefault(tuple(at[a] for a in distinct), (rank, held[i]))
            if expected != held[i]:
                raise RanksDisagree(
                    f"{call} at {where()}: operand {i}, {names[i]}, counts as replicated but "
                    f"differs between ranks {other} and {rank}. Give all ranks the same values, "
                    "or say how they differ with from_local and Shard or Partial"
                )
