"""torch's Muon needs whole matrices. Each goes to one rank, which orthogonalises it for all."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tshard._torch import muon
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.redistribution import redistribute
from tshard.core.tensor import ShardedTensor, spec_of, value_of, wrap
from tshard.core.value import Value
from tshard.propagation.spec import Coordinate, Spec, packed
from tshard.transfer.parcels import Delivery

_ROUND_ELEMENTS = 1 << 27  # That one rank holds whole at a time, unless one matrix has more.
_DTYPE = torch.bfloat16  # Torch orthogonalises in it, so nothing is lost by sending that.


def _step(
    usual: Callable[..., None],
    parameters: list[Tensor],
    gradients: list[Tensor],
    buffers: list[Tensor],
    **options: object,
) -> None:
    by_mesh: dict[Mesh | None, list[int]] = {}
    for i, parameter in enumerate(parameters):
        mesh = mesh_in(spec_of(parameter)) if type(parameter) is ShardedTensor else None
        is_ours = mesh and mesh.coordinate is not None and not torch.compiler.is_compiling()
        by_mesh.setdefault(mesh if is_ours and muon.is_known(options) else None, []).append(i)
    for mesh, places in by_mesh.items():
        lists: Any = [[each[i] for i in places] for each in (parameters, gradients, buffers)]
        if mesh is None:
            usual(*lists, **options)
            continue
        for owners in _rounds([parameter.shape for parameter in lists[0]], mesh.size):
            _update(
                mesh, [[each[i] for each in lists] for i in owners], [*owners.values()], options
            )


def _rounds(shapes: Sequence[torch.Size], ranks: int) -> Iterator[dict[int, int]]:
    """Each matrix's owner: the dearest first, to the rank with the least work so far."""
    costs = [min(shape) ** 2 * max(shape) for shape in shapes]
    loads, held = [(0, rank) for rank in range(ranks)], [0] * ranks
    owners: dict[int, int] = {}
    for i in sorted(range(len(shapes)), key=lambda i: -costs[i]):
        load, rank = loads[0]
        if held[rank] and held[rank] + shapes[i].numel() > _ROUND_ELEMENTS:
            yield owners
            owners, held = {}, [0] * ranks
        heapq.heapreplace(loads, (load + costs[i], rank))
        owners[i] = rank
        held[rank] += shapes[i].numel()
    yield owners


def _part(whole: Tensor, spec: Spec, where: Coordinate) -> Tensor:
    """A rank's shard as a view, with a dim for each factor."""
    spans = [span for dim in range(spec.ndim) for span in spec.spans(dim, where)]
    factored = whole.view([size for size, _, _ in spans])
    return factored[tuple(slice(start, start + length) for _, start, length in spans)]


def _update(
    mesh: Mesh, states: list[list[Any]], owners: list[int], options: dict[str, Any]
) -> None:
    here = mesh.coordinate
    assert here is not None
    ranks, channel = mesh.peers(here, mesh.axes), Channel(mesh, mesh.axes, "Muon's whole matrices")
    specs = [packed(spec_of(parameter).replace(dtype=_DTYPE)) for parameter, _, _ in states]
    shards = []
    for (_, gradient, buffer), spec in zip(states, specs, strict=True):
        direction = muon.direction(gradient, buffer, options).to(_DTYPE)
        assert isinstance(direction, ShardedTensor)
        shards.append(value_of(redistribute(direction, None, spec.placements)).local)
    owned: list[list[int]] = [[] for _ in ranks]
    for i, owner in enumerate(owners):
        owned[owner].append(i)
    mine = owned[ranks.index(here)]

    def meet(i: int, rank: Coordinate) -> bool:
        """Of the ranks that hold the same shard, only the one nearest to the owner sends it."""
        return all(a in specs[i].shard_axes or rank[a] == here[a] for a in mesh.axes)

    wholes = {i: shards[i].new_empty(specs[i].shape) for i in mine}
    places = [[_part(wholes[i], specs[i], rank) for i in mine if meet(i, rank)] for rank in ranks]
    outgoing = [[shards[i] for i in own if meet(i, r)] for r, own in zip(ranks, owned, strict=True)]
    if any(spec.shard_axes for spec in specs):
        shapes = [[place.shape for place in each] for each in places]
        outgoing = Delivery(channel, outgoing, shapes, shards[0]).wait()
    for each, parts in zip(places, outgoing, strict=True):
        for place, part in zip(each, parts, strict=False):
            place.copy_(part.reshape(place.shape))
    wholes = {i: muon.orthogonalised(whole, options).contiguous() for i, whole in wholes.items()}
    outgoing = [[_part(wholes[i], specs[i], rank) for i in mine] for rank in ranks]
    returned = Delivery(channel, outgoing, [[shards[i].shape for i in o] for o in owned], shards[0])
    for own, parts in zip(owned, returned.wait(), strict=True):
        for i, part in zip(own, parts, strict=True):
            muon.apply(states[i][0], wrap(Value(specs[i], Value.fit(part, specs[i]))), options)


def install() -> None:
    muon.around_step(_step)
