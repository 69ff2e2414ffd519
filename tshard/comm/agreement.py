"""Finding out whether the ranks agree, and failing on all of them if not."""

from __future__ import annotations

import hashlib
import os
import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tshard._torch import c10d
from tshard.comm.collectives import Channel
from tshard.comm.meetings import RanksDisagree, where
from tshard.comm.mesh import Axes, Mesh
from tshard.kernels.backend import is_capturing

_T = TypeVar("_T")

CHECKS_EVERY_OP = os.environ.get("TSHARD_CHECK", "0") not in ("", "0")


def gather_objects(
    item: _T, mesh: Mesh, cause: str, axes: Axes | None = None, meets_first: bool = True
) -> list[_T]:
    """Every rank's item, in mesh order. Items that all agree take one small collective."""
    channel = Channel(mesh, mesh.axes if axes is None else axes, cause, meets_first=meets_first)
    if mesh.is_fake:  # A dry run still counts that collective.
        channel.stack(torch.empty(2, dtype=torch.int64, device="meta"))
        return [item] * channel.ranks
    if is_capturing(mesh.device):
        raise RuntimeError(
            f"{cause} makes the host wait for the other ranks, which a CUDA graph cannot hold; do "
            "it before the capture, or pass run_check=False or src_data_rank=None"
        )
    data = pickle.dumps(item)
    digest = int.from_bytes(hashlib.sha1(data).digest()[:7], "big")
    summaries = channel.stack(torch.tensor([len(data), digest], device=mesh.device))
    sizes, digests = zip(*summaries.tolist(), strict=True)
    if len(set(digests)) == 1:
        return [item] * channel.ranks
    padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
    rows = channel.stack(padded.to(mesh.device)).cpu().numpy()
    return [pickle.loads(row.tobytes()) for row in rows]


def fingerprint(tensor: Tensor) -> str:
    if tensor.is_meta or tensor.layout != torch.strided:
        return ""
    plain = tensor.detach().resolve_conj().resolve_neg()
    data = torch.empty(plain.numel(), dtype=plain.dtype, device="cpu").copy_(plain.flatten())
    return hashlib.sha1(data.view(torch.uint8).numpy().tobytes()).hexdigest()


def require_same(what: str, items: Sequence[object], mesh: Mesh, fix: str) -> None:
    """`items` holds what each rank of the mesh has."""
    if any(item != items[0] for item in items):
        ranks: dict[object, list[int]] = {}
        for rank, item in zip(mesh.ranks, items, strict=True):
            ranks.setdefault(item, []).append(rank)
        shown = "; ".join(f"ranks {who} have {item}" for item, who in ranks.items())
        raise RanksDisagree(f"{what} at {where()}: {shown}. To fix it, {fix}")


def together(call: str, mesh: Mesh, function: Callable[[], _T]) -> _T:
    """Run a function on every rank. If it raises on any, raise on all."""
    if mesh.coordinate is None:
        return function()
    failure = None
    try:
        result = function()
    except RanksDisagree:
        raise
    except Exception as error:
        failure = error
    report = failure and f"{type(failure).__name__}: {failure}"
    reports = gather_objects(report, mesh, "checking that no rank failed")
    if failure is not None and all(reports):
        raise failure
    for rank, report in zip(mesh.ranks, reports, strict=True):
        if report:
            raise RanksDisagree(f"{call} at {where()} failed on rank {rank}: {report}") from failure
    return result


def tell_outsiders(answer: bool | None, mesh: Mesh) -> bool | None:
    """Pass the members' answer to the ranks outside a mesh, through the store.

    No member waits, so the ranks outside may just as well be busy with other things.
    """
    outsiders = dist.get_world_size() - mesh.size
    if not outsiders or mesh.is_fake or c10d.root_of(mesh.device_mesh) is not mesh.device_mesh:
        return answer
    mesh.world.answers[mesh.ranks] += 1
    store = c10d.default_store()
    key = f"tshard/answer/{hash(mesh.ranks)}/{mesh.world.answers[mesh.ranks]}"
    if mesh.coordinate is None:
        answer = store.get(key) == b"True"
        if store.add(f"{key}/readers", 1) == outsiders:
            store.delete_key(key)
            store.delete_key(f"{key}/readers")
    elif not any(mesh.coordinate):
        store.set(key, str(answer))
    return answer
