"""What each rank holds of a whole tensor, worked out by plain indexing. For checking, not speed."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tshard.propagation.placements import Partial
from tshard.propagation.spec import Coordinate, Spec

# Weights for the two ranks that share an element, and for the rest. All but a norm's are exact.
_WEIGHTS = {"sum": (2, -1, 0), "avg": (4, -2, 1), "norm": (0.25, 0.75, 0)}


def region_of(whole: Tensor, spec: Spec, coordinate: Coordinate) -> Tensor:
    """The elements that the rank at `coordinate` holds, or holds a term of."""
    for dim in range(spec.ndim):
        if spec.axes_of(dim):
            indices = [0]
            for size, start, length in spec.spans(dim, coordinate):
                indices = [i * size + j for i in indices for j in range(start, start + length)]
            chosen = torch.tensor(indices, dtype=torch.int64, device=whole.device)
            whole = whole.index_select(dim, chosen)
    return whole


def shard_of(whole: Tensor, spec: Spec, coordinate: Coordinate, seed: int = 0) -> Tensor:
    """A new shard. Its pending terms differ between ranks, between elements, and with `seed`."""
    values = region_of(whole, spec, coordinate)
    for axis in spec.partial_axes:
        kind, ranks = spec.placements[axis], spec.mesh.shape[axis]
        assert isinstance(kind, Partial)
        if ranks > 1:
            generator = torch.Generator().manual_seed(seed * spec.mesh.ndim + axis)
            turns = torch.randint(ranks, values.shape, generator=generator, device="cpu")
            values = _term(values, kind, ((turns + coordinate[axis]) % ranks).to(values.device))
    return values.new_empty_strided(values.shape, spec.local_strides(coordinate)).copy_(values)


def _term(values: Tensor, kind: Partial, role: Tensor) -> Tensor:
    """Ranks in role 0 and 1 have most to do with an element; the others add little or nothing."""
    name, dtype = kind.reduce_op, values.dtype
    if dtype == torch.bool:
        return values & (role == 0) if name in ("sum", "max") else values | (role != 0)
    if name in ("max", "min"):
        beaten = values - 1 if name == "max" else values + 1
        beaten = beaten.minimum(values) if name == "max" else beaten.maximum(values)  # Wrap-around.
        return values.where(role == 0, beaten)
    if name == "product":
        factor = 2 if dtype.is_floating_point or dtype.is_complex else 1
        first, second = values * -factor, torch.ones_like(values).neg()
        second = second / factor if factor > 1 else second
        first, second = first.where(first.isfinite(), values), second.where(first.isfinite(), 1)
        return first.where(role == 0, second.where(role == 1, 1))
    weights = [w ** (1 / kind.p) if kind.p else w for w in _WEIGHTS[name]]
    first, second, rest = (values * weight for weight in weights)
    shared = first.where(role == 0, second.where(role == 1, rest))
    alone = values if name == "avg" else values.where(role == 0, 0)
    return shared.where((values * 8).isfinite(), alone)


def settled(shards: dict[Coordinate, Tensor], spec: Spec) -> dict[Coordinate, Tensor]:
    """From every rank's shard, the reduced ones of the ranks that come first on partial axes."""
    for axis in spec.partial_axes:
        kind = spec.placements[axis]
        assert isinstance(kind, Partial)
        shards = {
            here: _reduced([shards[peer] for peer in spec.mesh.peers(here, [axis])], kind)
            for here in shards
            if here[axis] == 0
        }
    return shards


def _reduced(terms: Sequence[Tensor], kind: Partial) -> Tensor:
    name, dtype = kind.reduce_op, terms[0].dtype
    if name in ("max", "min"):
        return functools.reduce(torch.maximum if name == "max" else torch.minimum, terms)
    wide = torch.float64 if dtype.is_floating_point else dtype
    terms = [term.to(wide) for term in terms]
    if kind.p:
        powers = functools.reduce(torch.add, [term.sign() * term.abs() ** kind.p for term in terms])
        return (torch.sign(powers) * torch.abs(powers) ** (1 / kind.p)).to(dtype)
    total = functools.reduce(torch.mul if name == "product" else torch.add, terms)
    return (total / len(terms) if name == "avg" else total).to(dtype)
