"""Where each element of a transfer lies in the buffers of its collective.

A message holds its tensors one after another, and each tensor's blocks one after another. A block
nests its dims as the whole source does, so a shard that goes out whole needs no packing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tshard.kernels.boxes import Box
from tshard.kernels.move import Copy, Reduce
from tshard.propagation.regions import Block, count_elements, overlap
from tshard.propagation.spec import Coordinate, Shape, dense_strides, stride_order
from tshard.propagation.steps import Collective, Step

Message = list[list[Block]]  # For each tensor, the blocks that one rank gives another.


class Side(NamedTuple):
    """Where a block lies in one tensor. Each dim counts twice: its runs, then within a run."""

    offset: int
    strides: Shape


def _shape(block: Block) -> Shape:
    return tuple(size for piece in block for size in (piece.repeats, piece.length))


def _in_shard(places: Sequence[tuple[int, int]], strides: Shape) -> Side:
    pairs = list(zip(places, strides, strict=True))
    return Side(
        sum(start * stride for (start, _), stride in pairs),
        tuple(x for (_, step), stride in pairs for x in (step * stride, stride)),
    )


def _in_source(block: Block, strides: Shape) -> Side:
    return _in_shard([(piece.source_start, piece.source_step) for piece in block], strides)


def _in_target(block: Block, strides: Shape) -> Side:
    return _in_shard([(piece.target_start, piece.target_step) for piece in block], strides)


def local_copy(blocks: Sequence[Block], source_strides: Shape, target_strides: Shape) -> Copy:
    """Straight from one shard to another on the same rank."""
    return Copy(
        [
            Box(_shape(b), *_in_source(b, source_strides), *_in_target(b, target_strides))
            for b in blocks
        ]
    )


class Wire:
    """One rank's send and receive buffers for steps that share a collective."""

    def __init__(self, steps: Sequence[Step], coordinate: Coordinate) -> None:
        self.steps, first = steps, steps[0]
        self.target_strides = [step.target.local_strides(coordinate) for step in steps]
        self._orders = [
            [2 * dim + half for dim in stride_order(step.source.strides) for half in (0, 1)]
            for step in steps
        ]

        def message(sender: Coordinate, receiver: Coordinate) -> Message:
            return [overlap(step.source, sender, step.target, receiver) for step in steps]

        sums = first.collective is Collective.ALL_REDUCE
        gathers = first.collective is Collective.ALL_GATHER
        self._senders = [coordinate] if sums else first.peers(coordinate)
        receivers = [coordinate] if sums or gathers else self._senders
        self._outgoing = [message(coordinate, peer) for peer in receivers]
        self._incoming = [message(peer, coordinate) for peer in self._senders]
        self.send_counts, self.receive_counts = (
            [sum(map(count_elements, message)) for message in messages]
            for messages in (self._outgoing, self._incoming)
        )
        self.is_padded = gathers and self.send_counts[0] < max(self.receive_counts)
        if gathers:
            self.send_counts = [max(self.receive_counts)]
            self.receive_counts = self.send_counts * len(self._senders)

    def _lay_out(self, message: Message, start: int) -> list[tuple[int, Block, Side]]:
        placed = []
        for tensor, blocks in enumerate(message):
            for block in blocks:
                shape = _shape(block)
                placed.append(
                    (tensor, block, Side(start, dense_strides(shape, self._orders[tensor])))
                )
                start += math.prod(shape)
        return placed

    def pack(self, source_strides: Sequence[Shape]) -> Copy:
        boxes, start = [], 0
        for message, count in zip(self._outgoing, self.send_counts, strict=True):
            for tensor, block, side in self._lay_out(message, start):
                source = _in_source(block, source_strides[tensor])
                boxes.append(Box(_shape(block), *source, *side, source=tensor))
            start += count
        return Copy(boxes)

    def _arrivals(self, senders: int) -> list[Box]:
        """Ranks that differ only along reduced axes send the same blocks: the parts of one box."""
        reduced, start = self.steps[0].reduced_axes, 0
        alike: dict[Coordinate, tuple[Message, list[int]]] = {}
        for i, sender in enumerate(self._senders[:senders]):
            key = tuple(index for axis, index in enumerate(sender) if axis not in reduced)
            alike.setdefault(key, (self._incoming[i], []))[1].append(start)
            start += self.receive_counts[i]
        return [
            Box(
                _shape(block),
                *side,
                *_in_target(block, self.target_strides[tensor]),
                target=tensor,
                parts=tuple(start - starts[0] for start in starts),
            )
            for message, starts in alike.values()
            for tensor, block, side in self._lay_out(message, starts[0])
        ]

    def unpack(self, already_reduced: bool) -> tuple[Copy | Reduce, list[int] | None]:
        """The kernel that fills the targets, and their offsets if they lie ready in the buffer."""
        boxes = self._arrivals(1 if already_reduced else len(self._senders))
        reduction = self.steps[0].reduction
        if reduction and not already_reduced:
            return Reduce(boxes, reduction.reduce_op, reduction.p or 2.0), None
        by_tensor: list[list[Box]] = [[] for _ in self.steps]
        for box in boxes:
            by_tensor[box.target].append(box)
        offsets = [min((box.source_offset for box in own), default=0) for own in by_tensor]
        is_ready = all(
            Copy(
                [box._replace(source_offset=box.source_offset - offset, target=0) for box in own]
            ).is_identity
            for own, offset in zip(by_tensor, offsets, strict=True)
            if own
        )
        return Copy(boxes), offsets if is_ready else None
