"""Where each element of a transfer lies in the flat buffers of its collective.

A buffer holds one message for each peer, in rank order. A message holds its tensors one after
another, and each tensor's regions one after another. A region nests its dims as the whole source
does, so a shard that goes out whole needs no packing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from tshard.kernels.boxes import Box
from tshard.kernels.move import Copy, Reduce, is_identity
from tshard.propagation.regions import SharedRegion, count_elements, overlap
from tshard.propagation.spec import Coordinate, Shape, dense_strides, stride_order
from tshard.propagation.steps import Collective, Step

Message = list[list[SharedRegion]]  # For each tensor, the regions that one rank gives another.


class Side(NamedTuple):
    """Where a region lies in one tensor. Each dim counts twice: its runs, then within a run."""

    offset: int
    strides: Shape


def _shape(region: SharedRegion) -> Shape:
    """A region's shape, with two dims for each of the tensor's: its runs, and their length."""
    return tuple(size for piece in region for size in (piece.repeats, piece.length))


def _in_shard(places: Sequence[tuple[int, int]], strides: Shape) -> Side:
    """Where a region lies in a shard, from the (start, step) of its runs along each dim."""
    pairs = list(zip(places, strides, strict=True))
    return Side(
        sum(start * stride for (start, _), stride in pairs),
        tuple(x for (_, step), stride in pairs for x in (step * stride, stride)),
    )


def _in_source(region: SharedRegion, strides: Shape) -> Side:
    return _in_shard([(piece.source_start, piece.source_step) for piece in region], strides)


def _in_target(region: SharedRegion, strides: Shape) -> Side:
    return _in_shard([(piece.target_start, piece.target_step) for piece in region], strides)


def local_copy(
    regions: Sequence[SharedRegion], source_strides: Shape, target_strides: Shape
) -> Copy:
    """Straight from one shard to another on the same rank."""
    return Copy(
        [
            Box(_shape(b), *_in_source(b, source_strides), *_in_target(b, target_strides))
            for b in regions
        ]
    )


def _is_regular(step: Step) -> bool:
    """Whether each dim is only split further or only joined, into equal chunks."""
    mesh = step.source.mesh
    for size, old, new in zip(
        step.source.shape, step.source.factors, step.target.factors, strict=True
    ):
        if old != new:
            short, long = sorted((old[0].axes, new[0].axes), key=len)
            if len(old) + len(new) > 2 or long[: len(short)] != short or size % mesh.count(long):
                return False
    return True


class Wire:
    """One rank's send and receive buffers for steps that share a collective.

    Where all steps are regular, the messages are equal regions on a grid. Then just the first
    peer's and its neighbours' are worked out, so that thousands of peers take no longer than a few.
    """

    def __init__(self, steps: Sequence[Step], coordinate: Coordinate) -> None:
        self.steps, self._here, first = steps, coordinate, steps[0]
        self.target_strides = [step.target.local_strides(coordinate) for step in steps]
        # How each tensor's regions nest their doubled dims in a message. See `Side`.
        self._orders = [
            [2 * dim + half for dim in stride_order(step.source.strides) for half in (0, 1)]
            for step in steps
        ]
        self._message = cache(lambda a, b: [overlap(s.source, a, s.target, b) for s in steps])
        self._is_grid = all(map(_is_regular, steps))

        sums = first.collective is Collective.ALL_REDUCE
        gathers = first.collective is Collective.ALL_GATHER
        # An all-reduce has one message, in place. An all-gather sends the same message to all.
        self._senders = [coordinate] if sums else first.peers(coordinate)
        self._receivers = [coordinate] if sums or gathers else self._senders

        def count(sender: Coordinate, receiver: Coordinate) -> int:
            return sum(map(count_elements, self._message(sender, receiver)))

        if self._is_grid:
            size = count(coordinate, coordinate)
            self.send_counts = [size] * len(self._receivers)
            self.receive_counts = [size] * len(self._senders)
        else:
            self.send_counts = [count(coordinate, peer) for peer in self._receivers]
            self.receive_counts = [count(peer, coordinate) for peer in self._senders]
        # NCCL's gathers and scatters take only equal pieces, so shorter ones end in zeros.
        self._unpadded_counts = self.send_counts
        if gathers or first.scatters_natively:
            longest = max(*self.send_counts, *self.receive_counts)
            self.send_counts = [longest] * len(self._receivers)
            self.receive_counts = [longest] * len(self._senders)
        self.is_padded = self.send_counts != self._unpadded_counts

    def _lay_out(self, message: Message, start: int) -> list[tuple[int, SharedRegion, Side]]:
        """Place a message's regions from `start` on: each one's tensor, itself, and its place."""
        placed = []
        for tensor, regions in enumerate(message):
            for region in regions:
                shape = _shape(region)
                placed.append(
                    (tensor, region, Side(start, dense_strides(shape, self._orders[tensor])))
                )
                start += math.prod(shape)
        return placed

    def _places(self, axes: Sequence[int]) -> list[int]:
        """Where in the group those ranks are that differ from its first only along `axes`."""
        places, mesh = [0], self.steps[0].source.mesh
        for axis in axes:
            gap = self._gap(axis)
            places = [place + i * gap for place in places for i in range(mesh.shape[axis])]
        return places

    def _gap(self, axis: int) -> int:
        """How far apart in the group two neighbours along `axis` are."""
        first = self.steps[0]
        return first.source.mesh.count([other for other in first.axes if other > axis])

    def _across(self, axes: Sequence[int], boxes_of: Callable[[int], list[Box]]) -> list[Box]:
        """The boxes of all peers along `axes`, given those of one place in the group."""
        if not self._is_grid:
            return [box for place in self._places(axes) for box in boxes_of(place)]
        boxes = boxes_of(0)
        for axis in axes:
            count = self.steps[0].source.mesh.shape[axis]
            boxes = [
                box._replace(
                    shape=(count, *box.shape),
                    source_strides=(beside.source_offset - box.source_offset, *box.source_strides),
                    target_strides=(beside.target_offset - box.target_offset, *box.target_strides),
                )
                for box, beside in zip(boxes, boxes_of(self._gap(axis)), strict=True)
            ]
        return boxes

    def pack(self, source_strides: Sequence[Shape]) -> Copy:
        """The kernel that fills the send buffer, and its padding, from shards of these strides."""
        starts = [0, *itertools.accumulate(self.send_counts)]

        def boxes_of(place: int) -> list[Box]:
            message = self._message(self._here, self._receivers[place])
            return [
                Box(
                    _shape(region),
                    *_in_source(region, source_strides[tensor]),
                    *side,
                    source=tensor,
                )
                for tensor, region, side in self._lay_out(message, starts[place])
            ]

        messages = self._across(self.steps[0].axes if len(self._receivers) > 1 else (), boxes_of)
        slots = zip(starts, self._unpadded_counts, self.send_counts, strict=False)
        zeros = [
            Box((padded - used,), 0, (1,), start + used, (1,), source=-1)
            for start, used, padded in slots
            if padded > used
        ]
        return Copy(messages + zeros)

    def _arrivals(self, already_reduced: bool) -> list[Box]:
        """Ranks that differ only along reduced axes send the same regions: the parts of one box."""
        first, starts = self.steps[0], [0, *itertools.accumulate(self.receive_counts)]
        terms = self._places(() if already_reduced else first.reduced_axes)

        def boxes_of(place: int) -> list[Box]:
            message = self._message(self._senders[place], self._here)
            parts = tuple([starts[place + term] - starts[place] for term in terms])
            return [
                Box(
                    _shape(region),
                    *side,
                    *_in_target(region, self.target_strides[tensor]),
                    target=tensor,
                    parts=parts,
                )
                for tensor, region, side in self._lay_out(message, starts[place])
            ]

        return self._across([a for a in first.axes if a not in first.reduced_axes], boxes_of)

    def unpack(self, already_reduced: bool) -> tuple[Copy | Reduce, list[int] | None]:
        """The kernel that fills the targets, and their offsets if they lie ready in the buffer."""
        boxes = self._arrivals(already_reduced)
        reduction = self.steps[0].reduction
        if reduction and not already_reduced:
            return Reduce(boxes, reduction.reduce_op, reduction.p or 2.0), None
        copy = Copy(boxes)
        by_tensor: list[list[Box]] = [[] for _ in self.steps]
        for box in copy.boxes:
            by_tensor[box.target].append(box)
        offsets = [min((box.source_offset for box in own), default=0) for own in by_tensor]
        is_ready = all(
            is_identity([b._replace(source_offset=b.source_offset - offset, target=0) for b in own])
            for own, offset in zip(by_tensor, offsets, strict=True)
            if own
        )
        return copy, offsets if is_ready else None
