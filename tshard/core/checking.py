"""`TSHARD_CHECK=1`: extra collectives that catch ranks which disagree."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tshard import events
from tshard.comm import collectives
from tshard.comm.mesh import Mesh
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.propagation.placements import REPLICATE

enabled = os.environ.get("TSHARD_CHECK", "0") not in ("", "0")


class RanksDisagree(ValueError):
    """Raised on every rank of a mesh, when they did not all do or hold the same."""


def where() -> str:
    frame, _ = events.user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def fingerprint(tensor: Tensor) -> str:
    if tensor.is_meta or tensor.layout != torch.strided:
        return ""
    plain = tensor.detach().resolve_conj().resolve_neg()
    data = torch.empty(plain.numel(), dtype=plain.dtype, device="cpu").copy_(plain.flatten())
    return hashlib.sha1(data.view(torch.uint8).numpy().tobytes()).hexdigest()


def require_same(what: str, items: Sequence[Any], mesh: Mesh, fix: str) -> None:
    """`items` holds what each rank of the mesh has."""
    if any(item != items[0] for item in items):
        ranks: dict[Any, list[int]] = {}
        for rank, item in zip(mesh.ranks, items, strict=True):
            ranks.setdefault(item, []).append(rank)
        shown = "; ".join(f"ranks {who} have {item}" for item, who in ranks.items())
        raise RanksDisagree(f"{what} at {where()}: {shown}. To fix it, {fix}")


def before(call: str, tensors: Sequence[Tensor], mesh: Mesh, unread: Sequence[Tensor] = ()) -> None:
    """Check that all ranks make this call, and that replicas of its operands are equal."""
    if mesh.coordinate is None:
        return
    specs = [spec_of(t) if isinstance(t, ShardedTensor) else None for t in tensors]
    names = [
        str(spec or f"plain {tensor.dtype}{list(tensor.shape)}")
        for spec, tensor in zip(specs, tensors, strict=True)
    ]
    prints = [
        ""
        if any(tensor is other for other in unread)
        else fingerprint(tensor._value.local if isinstance(tensor, ShardedTensor) else tensor)
        for tensor in tensors
    ]
    events.cause = "TSHARD_CHECK"
    found = collectives.gather_objects((f"{call} on {', '.join(names)}", where(), prints), mesh)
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


def together(call: str, mesh: Mesh, function: Callable[[], Any]) -> Any:
    """Run a function on every rank. If it raises on any, raise on all."""
    if mesh.coordinate is None:
        return function()
    result = failure = None
    try:
        result = function()
    except RanksDisagree:
        raise
    except Exception as error:
        failure = error
    events.cause = "TSHARD_CHECK"
    reports = collectives.gather_objects(failure and f"{type(failure).__name__}: {failure}", mesh)
    if failure is not None and all(reports):
        raise failure
    for rank, report in zip(mesh.ranks, reports, strict=True):
        if report:
            raise RanksDisagree(f"{call} at {where()} failed on rank {rank}: {report}") from failure
    return result
