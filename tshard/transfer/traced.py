"""The planner's transfers as graph ops: slices, one functional collective, and concatenations.

The compiler fuses the packing into its neighbours. Every rank's graph has the same dependencies,
even where a rank has nothing to give, so that no pass treats one rank's collectives differently.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tshard.comm.collectives import Channel
from tshard.comm.mesh import mesh_in
from tshard.kernels import graph_ops
from tshard.kernels.backend import is_deterministic
from tshard.propagation.placements import SUM
from tshard.propagation.regions import Piece, overlap
from tshard.propagation.spec import Coordinate, Spec, partial_on, stride_order
from tshard.propagation.steps import Collective, Step
from tshard.propagation.transfers import plan_batches
from tshard.transfer import sizes
from tshard.transfer.eager import NEUTRAL
from tshard.transfer.sizes import Sizes


class Held(NamedTuple):
    """This rank's shard of a tensor."""

    spec: Spec  # With the example's sizes.
    shape: Sizes
    shard: Tensor


class _Runs(NamedTuple):
    """`repeats` runs of `length` indices along one dim, which begin `step` apart."""

    start: int
    step: int
    repeats: int
    length: int


Region = tuple[tuple[_Runs, ...], ...]  # The indices along each dim of a shard.


def _here(spec: Spec) -> Coordinate:
    here = mesh_in(spec).coordinate
    assert here is not None
    return here


class _Move:
    """One tensor's part in a step.

    The step was planned for the example's sizes. A symbolic dim is cut only at multiples of a
    *grain*, so an index of the example scales to any size that the guards allow.
    """

    def __init__(self, held: Held, step: Step) -> None:
        self.step, self.shard, self.here = step, held.shard, _here(step.source)
        self.shape = sizes.conformed(step.target, held.shape)
        self.order = stride_order(step.source.strides)
        self.grains: list[tuple[int, Any]] = []  # Each dim is cut at multiples of these.
        for dim, (size, example) in enumerate(zip(self.shape, step.source.shape, strict=True)):
            if isinstance(size, int):
                self.grains.append((1, 1))
                continue
            parts = math.lcm(*(sizes.even_parts(spec, dim) or 1 for spec in step[:2]))
            sizes.require_equal(size % parts, 0, step)
            self.grains.append((example // parts, size // parts))

    def scaled(self, dim: int, example: int) -> Any:
        """An index or length along a dim, from its value in the example."""
        in_example, grain = self.grains[dim]
        return example // in_example * grain

    def regions(self, sender: Coordinate, receiver: Coordinate) -> tuple[Region, Region] | None:
        """Where what one rank gives another lies in the source, and in the target."""
        shared = overlap(self.step.source, sender, self.step.target, receiver)
        if not shared:
            return None
        dims: list[list[Piece]] = [list(dict.fromkeys(dim)) for dim in zip(*shared, strict=True)]
        return (
            tuple(tuple(_Runs(p.source_start, p.source_step, *p[:2]) for p in d) for d in dims),
            tuple(tuple(_Runs(p.target_start, p.target_step, *p[:2]) for p in d) for d in dims),
        )

    def lengths(self, region: Region) -> list[Any]:
        totals = [sum(runs.repeats * runs.length for runs in along) for along in region]
        return [self.scaled(dim, total) for dim, total in enumerate(totals)]

    def count(self, sender: Coordinate, receiver: Coordinate) -> Any:
        regions = self.regions(sender, receiver)
        return math.prod(self.lengths(regions[0])) if regions else 0

    def _indices(self, dim: int, along: Sequence[_Runs]) -> Tensor:
        device = self.shard.device
        return _joined(
            [
                (
                    torch.arange(repeats, device=device).unsqueeze(1) * self.scaled(dim, step)
                    + torch.arange(self.scaled(dim, length), device=device)
                    + self.scaled(dim, start)
                ).flatten()
                for start, step, repeats, length in along
            ]
        )

    def take(self, region: Region) -> Tensor:
        """A region of this rank's shard: a view where it is one run, and else a copy."""
        part, held = self.shard, self.step.source.local_shape(self.here)
        for dim, along in enumerate(region):
            if len(along) > 1 or along[0].repeats > 1:
                part = part.index_select(dim, self._indices(dim, along))
            elif along[0].length != held[dim]:
                start, _, _, length = along[0]
                part = part.narrow(dim, self.scaled(dim, start), self.scaled(dim, length))
        return part

    def message(self, receiver: Coordinate) -> Tensor:
        """What this rank gives another, flat, with its dims nested as in the source."""
        regions = self.regions(self.here, receiver)
        if regions is None:
            return self.shard.new_empty(0)
        return sizes.nested(self.take(regions[0]), self.order).reshape(-1)

    def shaped(self, flat: Tensor, lengths: Sequence[Any]) -> Tensor:
        """The inverse of the flattening in `message`."""
        return sizes.unnested(flat.view([lengths[dim] for dim in self.order]), self.order)

    @property
    def target_shape(self) -> Sizes:
        return sizes.local_shape(self.step.target, self.shape, self.here)

    def assembled(self, parts: dict[Region, Tensor], dim: int = 0) -> Tensor:
        """The target from its regions, which form a grid."""
        if len(parts) == 1:
            return next(iter(parts.values()))
        slices = sorted({region[dim] for region in parts})
        rows = [{r: part for r, part in parts.items() if r[dim] == along} for along in slices]
        joined = _joined([self.assembled(row, dim + 1) for row in rows], dim)
        if all(len(along) == 1 and along[0].repeats == 1 for along in slices):
            return joined
        indices = self._indices(dim, [runs for along in slices for runs in along])
        return torch.empty_like(joined).index_copy(dim, indices, joined)

    def is_concatenation(self, regions: Sequence[Region]) -> bool:
        """Whether these regions, one after another, already are the target."""
        held = self.step.target.local_shape(self.here)
        outermost, end = next((dim for dim in self.order if held[dim] > 1), None), 0
        for region in regions:
            for dim, ((start, _, repeats, length), *others) in enumerate(region):
                if others or repeats > 1 or (dim != outermost and length != held[dim]):
                    return False
                if dim == outermost:
                    if start != end:
                        return False
                    end += length
        return True

    def result(self, shard: Tensor) -> Held:
        if self.step.scale != 1:
            shard = shard * self.step.scale
        return Held(self.step.target, self.shape, shard)


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _move_locally(move: _Move) -> Held:
    source, target = move.step[:2]
    regions = move.regions(move.here, move.here)
    part = move.take(regions[0]) if regions else move.shard.new_empty(move.target_shape)
    if part.dtype != target.shard_dtype:
        part = part.to(target.shard_dtype)
    joining = [a for a in target.partial_axes if target.placements[a] is not source.placements[a]]
    neutral = NEUTRAL.get(partial_on(target, joining[0]).reduce_op) if joining else None
    if neutral is not None:
        # Every rank traces the same ops, and only a constant says which one keeps the value.
        is_first = not any(move.here[axis] for axis in joining)
        keeps = part.new_full((), is_first, dtype=torch.bool)
        part = torch.where(keeps, part, part.new_full((), neutral))
    return move.result(part)


def _exchange(moves: Sequence[_Move]) -> list[Held]:
    """Pack the moves into one flat buffer, run their functional collective, and unpack."""
    step, here = moves[0].step, moves[0].here
    mesh, kind, peers = mesh_in(step.source), step.collective, step.peers(here)
    channel = Channel(mesh, step.axes, "a compiled graph")
    receivers = [here] if kind in (Collective.ALL_REDUCE, Collective.ALL_GATHER) else peers
    incoming = [sum(move.count(peer, here) for move in moves) for peer in peers]
    outgoing = [sum(move.count(here, peer) for move in moves) for peer in receivers]
    scatters = step.scatters_natively and not is_deterministic()
    takes_equal_pieces = scatters or kind is Collective.ALL_GATHER
    longest = max(*incoming, *outgoing, key=sizes.hint)
    pieces = []
    for peer, count in zip(receivers, outgoing, strict=True):
        pieces += [move.message(peer) for move in moves]
        if takes_equal_pieces and sizes.hint(count) < sizes.hint(longest):
            pieces.append(pieces[-1].new_zeros(longest - count))
    sent = _joined(pieces).to(step.wire_dtype).contiguous()
    if kind is Collective.ALL_REDUCE:
        return _unpack(moves, _all_reduce(sent, channel), [here], outgoing)
    if kind is Collective.ALL_GATHER:
        received = channel.traced("all_gather_into_tensor", sent, len(peers))
        return _unpack(moves, received, peers, [longest] * len(peers))
    if scatters:
        received = channel.traced("reduce_scatter_tensor", sent, "sum", len(peers))
        return _unpack(moves, received, [here], [longest])
    received = channel.traced_all_to_all(sent, (incoming, outgoing))
    return _unpack(moves, received, peers, incoming)


def _all_reduce(flat: Tensor, channel: Channel) -> Tensor:
    if is_deterministic():
        return graph_ops.reduce(channel.stack(flat), "sum", 2.0, flat.dtype)
    return channel.traced("all_reduce", flat, "sum")


def _unpack(
    moves: Sequence[_Move], received: Tensor, senders: Sequence[Coordinate], slots: Sequence[Any]
) -> list[Held]:
    """Each sender has a slot of the buffer, in which the tensors follow one another."""
    terms: list[dict[Region, list[Tensor]]] = [{} for _ in moves]
    slot_start = 0
    for sender, slot in zip(senders, slots, strict=True):
        start, slot_start = slot_start, slot_start + slot
        for move, own in zip(moves, terms, strict=True):
            if regions := move.regions(sender, move.here):
                count = move.count(sender, move.here)
                is_alone = len(moves) == len(senders) == 1
                is_all = is_alone and sizes.hint(count) == sizes.hint(slot)
                flat = received if is_all else received.narrow(0, start, count)
                own.setdefault(regions[1], []).append(flat)
                start = start + count
    results = []
    for move, own in zip(moves, terms, strict=True):
        shape = move.target_shape
        fills = sizes.hint(math.prod(shape)) == sizes.hint(received.numel())
        if not own:
            shard = received.new_empty(shape)
        elif (
            len(moves) == 1 and fills and not move.step.reduction and move.is_concatenation([*own])
        ):
            shard = move.shaped(received, shape)
        else:
            shard = move.assembled(
                {r: move.shaped(_reduced(own[r], move.step), move.lengths(r)) for r in own}
            )
        results.append(move.result(sizes.fit(shard, move.step.target)))
    return results


def _reduced(terms: list[Tensor], step: Step) -> Tensor:
    """Combine the terms that arrived for one region, in rank order and in at least fp32."""
    kind = step.reduction
    if len(terms) == 1 or kind is None:
        return terms[0]
    if kind is SUM and step.wire_dtype in (torch.float32, torch.float64):
        return sum(terms[1:], terms[0])
    return graph_ops.reduce(
        torch.stack(terms), kind.reduce_op, kind.p or 2.0, step.target.shard_dtype
    )


def transfer(sources: Sequence[Held], targets: Sequence[Spec]) -> list[Held]:
    """Several moves, which share collectives as in eager mode. A result may view its source."""
    results = list(sources)
    moves = [(held.spec, target) for held, target in zip(sources, targets, strict=True)]
    for members, steps in plan_batches(moves):
        batch = [_Move(results[i], step) for i, step in zip(members, steps, strict=True)]
        moved = _exchange(batch) if steps[0].axes else [_move_locally(batch[0])]
        for member, held in zip(members, moved, strict=True):
            results[member] = held
    return [held._replace(spec=target) for held, target in zip(results, targets, strict=True)]
