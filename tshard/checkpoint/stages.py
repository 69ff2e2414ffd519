"""Ranks may hold different parts of a model, as pipeline stages do. A checkpoint has them all."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tshard.checkpoint import job
from tshard.checkpoint.job import CheckpointError
from tshard.comm.agreement import fingerprint
from tshard.comm.mesh import mesh_in
from tshard.core.tensor import ShardedTensor, spec_of, value_of


def of_all_ranks(own: Iterable[str]) -> set[str]:
    return {name for names in job.gathered([*own]) for name in names}


def joined_groups(own: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """An optimizer's parameter groups, each with the names that any rank has in it."""
    found = job.gathered([group["params"] for group in own])
    if len({len(groups) for groups in found}) > 1:
        raise CheckpointError("the ranks' optimizers must have equally many parameter groups")
    return [
        {**group, "params": list(dict.fromkeys(name for groups in found for name in groups[i]))}
        for i, group in enumerate(own)
    ]


def require_one_meaning(doing: str, state: Mapping[str, object]) -> None:
    """Of two weights with one name, only one would be stored."""
    own = {}
    for name, item in state.items():
        if isinstance(item, ShardedTensor) and item._is_marked_parameter and not item.is_meta:
            mesh = mesh_in(spec := spec_of(item))
            if mesh.size < job.size() and mesh.coordinate == (0,) * mesh.ndim:
                own[name] = repr(spec), fingerprint(value_of(item).local)
    seen: dict[str, tuple[str, object]] = {}
    for found in job.gathered(own):
        for name, (spec_text, digest) in found.items():
            first = seen.setdefault(name, (spec_text, digest))
            if first[0] == spec_text and first[1] != digest:
                raise CheckpointError(
                    f"cannot {doing}: ranks on different meshes hold different values of {name}. "
                    "Give a pipeline's layers the names that they have in the whole model"
                )
