"""Collectives for pieces of tensors that move without a change of layout.

Spatial parallel sends its halos this way, and context parallel its chunks of keys and values. Each
works both in eager mode and in a traced graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tshard._torch import dynamo
from tshard.comm.collectives import DONE, Channel, Work
from tshard.kernels import graph_ops

Shape = Sequence[int]


class Delivery:
    """One all-to-all, started when it is made. Lists have an entry for each rank of the channel.

    `like` gives the dtype and device. A graph sees the collective depend on it, as on ranks that
    have something to send.
    """

    def __init__(
        self,
        channel: Channel,
        outgoing: Sequence[Sequence[Tensor]],
        incoming: Sequence[Sequence[Shape]],
        like: Tensor,
    ) -> None:
        self._shapes = incoming
        counts = (
            [sum(map(math.prod, shapes)) for shapes in incoming],
            [sum(piece.numel() for piece in pieces) for pieces in outgoing],
        )
        flat = [piece.reshape(-1) for pieces in outgoing for piece in pieces]
        self._sent = torch.cat(flat) if flat else like.new_empty(0)
        self._work: Work = DONE
        if dynamo.is_traced(like):
            sent = self._sent if self._sent.numel() else tied(self._sent, [like])
            self.received = channel.traced_all_to_all(sent, counts)
        else:
            self.received = like.new_empty(sum(counts[0]))
            self._work = channel.all_to_all(self.received, self._sent, counts)

    def wait(self) -> list[list[Tensor]]:
        """For each rank, the pieces that it sent to this one, in the `incoming` shapes."""
        self._work.wait()
        sizes = [math.prod(shape) for shapes in self._shapes for shape in shapes]
        flat = iter(self.received.split_with_sizes(sizes) if sizes else ())
        return [[next(flat).view(shape) for shape in shapes] for shapes in self._shapes]


def tied(result: Tensor, others: Sequence[Tensor]) -> Tensor:
    """`result`, which in a traced graph now also depends on `others`. Eager mode needs no tie.

    A graph would else drop a collective on just those ranks that do not read what it brings.
    """
    return graph_ops.after(result, others) if others and dynamo.is_traced(result) else result


def start_gather(channel: Channel, part: Tensor) -> Callable[[], Tensor]:
    """Start an all-gather. The function returned waits, and gives [ranks, *part.shape]."""
    if dynamo.is_traced(part) or not part.numel():
        gathered = channel.stack(part)
        return lambda: gathered
    buffers = part.new_empty(channel.ranks, *part.shape), part.contiguous()
    work = channel.all_gather(*(buffer.view(-1) for buffer in buffers))

    def wait() -> Tensor:
        work.wait()
        return buffers[0]

    return wait
