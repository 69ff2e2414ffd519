"""One collective in eager mode, with the kernels that pack for it and unpack after it.

    shards --pack--> flat send buffer --collective--> flat receive buffer --unpack--> shards

`wire` says where each element lies in the buffers. The pack is skipped if a shard already lies as
its buffer would, and the unpack if the targets can be views of what arrived. A tensor that needs
neither, nor any flattening, travels *bare*, in its own shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from torch import Tensor

from tshard import events
from tshard._torch import subclass
from tshard.comm.collectives import DONE, Channel, Work
from tshard.comm.mesh import Lane, Mesh
from tshard.events import Cause
from tshard.kernels.backend import is_deterministic, note
from tshard.kernels.boxes import Box
from tshard.kernels.move import Reduce
from tshard.propagation.spec import Coordinate, Shape, dense_strides
from tshard.propagation.steps import Collective, Step
from tshard.transfer.wire import Wire


class Exchange:
    """Steps that share one collective, with all that can be worked out before the data is known."""

    def __init__(self, steps: tuple[Step, ...], mesh: Mesh, coordinate: Coordinate) -> None:
        first = steps[0]
        self.steps, self.mesh, self.axes, self.kind = steps, mesh, first.axes, first.collective
        self.wire_dtype, self.dtype, self.scale = (
            first.wire_dtype,
            first.target.shard_dtype,
            first.scale,
        )
        self.wire = wire = Wire(steps, coordinate)
        shapes = [step.target.local_shape(coordinate) for step in steps]
        self.geometry = list(zip(shapes, wire.target_strides, strict=True))
        self.send_size, self.receive_size = sum(wire.send_counts), sum(wire.receive_counts)
        self._pack, self._unpack = lru_cache(4)(wire.pack), lru_cache(2)(wire.unpack)
        self._sums = self.kind is Collective.ALL_REDUCE
        self._gathers = self.kind is Collective.ALL_GATHER
        self.scatters_natively = first.scatters_natively
        self._bare_strides = self._find_bare_strides(first.source.local_shape(coordinate))

    def _find_bare_strides(self, held: Shape) -> Shape | None:
        """The strides with which a source can travel bare, or None if it never can.

        It then travels in its own shape, and what arrives is the target itself.
        """
        (shape, strides), first = self.geometry[0], self.steps[0]
        is_as_sent = self.scale == 1 and self.wire_dtype is self.dtype and first.source.is_even
        if len(self.steps) > 1 or not (is_as_sent and held and strides == dense_strides(shape)):
            return None
        ranks = self.mesh.count(self.axes) if self._gathers else 1
        if not (self._sums or self._gathers) or shape != (ranks * held[0], *held[1:]):
            return None
        if self.send_size != math.prod(held) or self._unpack(self._sums)[1] != [0]:
            return None
        return dense_strides(held) if self._pack((dense_strides(held),)).is_identity else None

    def start(
        self,
        sources: Sequence[Tensor],
        cause: Cause,
        may_read: bool = True,
        may_write: bool = False,
        lane: Lane | None = None,
    ) -> Callable[[], list[Tensor]]:
        """Pack and start the collective. It may read a source in place, or write to it, if told.

        With a `lane` it runs beside the compute.
        """
        if len(sources) > 1 and len({source.dtype for source in sources}) > 1:
            sources = [source.to(self.wire_dtype) for source in sources]  # A pack reads one dtype.
        strides, first = tuple(map(Tensor.stride, sources)), sources[0]
        # An all-reduce overwrites its buffer; the other collectives only read it.
        may_use = may_write if self._sums else may_read
        is_bare = strides[0] == self._bare_strides and first.dtype is self.wire_dtype
        if is_bare and not first.is_meta:  # A dry run would take a term's clone for the sum.
            return self.send(first if may_use else _cloned(first), cause, lane, True)
        pack = self._pack(strides)
        if may_use and pack.is_identity and first.dtype is self.wire_dtype:
            sent = first.as_strided((self.send_size,), (1,))
        else:
            sent = first.new_empty(self.send_size, dtype=self.wire_dtype)
            pack(sources, [sent])
        return self.send(sent, cause, lane)

    def send(
        self, sent: Tensor, cause: Cause, lane: Lane | None = None, is_bare: bool = False
    ) -> Callable[[], list[Tensor]]:
        """Start the collective on a packed buffer. The function returned waits for the targets."""
        channel = Channel(self.mesh, self.axes, cause, self.steps, lane)
        if subclass.profiler._is_profiler_enabled:
            return events.in_profiler(self.steps, partial(self._send, sent, channel, is_bare))
        return self._send(sent, channel, is_bare)

    def _send(self, sent: Tensor, channel: Channel, is_bare: bool) -> Callable[[], list[Tensor]]:
        """Issue the collective. `reduced` notes whether the back end has summed the terms."""
        reduced = False
        if self._sums:
            received, reduced = sent, True
            is_ordered = is_deterministic()
            work = _sum_in_rank_order(sent, channel) if is_ordered else channel.all_reduce(sent)
        elif self.scatters_natively and not is_deterministic():
            received, reduced = sent.new_empty(self.wire.receive_counts[0]), True
            work = channel.reduce_scatter(received, sent)
        elif self._gathers:
            received = sent.new_empty(self.geometry[0][0] if is_bare else self.receive_size)
            work = channel.all_gather(received, sent)
        else:  # Any terms arrive unreduced, and the unpack combines them in rank order.
            received = sent.new_empty(self.receive_size)
            counts = self.wire.receive_counts, self.wire.send_counts
            work = channel.all_to_all(received, sent, counts)
        if is_bare:
            return partial(_arrived, work, sent, received)
        return partial(self._finish, work, sent, received, reduced)

    def _finish(self, work: Work, sent: Tensor, received: Tensor, reduced: bool) -> list[Tensor]:
        """Wait for the collective, and turn its buffer into the target shards."""
        work.wait()  # `sent` had to live until now.
        unpack, offsets = self._unpack(reduced)
        targets = []
        # The targets lie ready in the buffer, so views of it will do.
        if offsets is not None and self.wire_dtype == self.dtype:
            if self.scale != 1:
                received.mul_(self.scale)
            start = received.storage_offset()
            for index, (shape, strides) in enumerate(self.geometry):
                targets.append(received.as_strided(shape, strides, start + offsets[index]))
            return targets
        for shape, strides in self.geometry:
            targets.append(received.new_empty_strided(shape, strides, dtype=self.dtype))
        unpack([received], targets, self.scale)
        return targets


def _cloned(source: Tensor) -> Tensor:
    """A plain copy needs no kernel of ours."""
    clone = source.clone()
    note("clone", False, [source], [clone])
    return clone


def _arrived(work: Work, sent: Tensor, received: Tensor) -> list[Tensor]:
    work.wait()  # `sent` had to live until now.
    return [received]


def _sum_in_rank_order(buffer: Tensor, channel: Channel) -> Work:
    """An all-reduce whose result does not depend on the algorithm that the back end picks.

    An all-to-all gives each rank all terms of one part. It sums those in rank order, and an
    all-gather shares the sums.
    """
    buffer, channel = buffer.view(-1), channel._replace(steps=(), lane=None)
    ranks, size = channel.ranks, buffer.numel()
    block = -(-size // ranks)
    counts = [max(0, min(block, size - rank * block)) for rank in range(ranks)]
    own = counts[channel.mesh.position(channel.axes)]
    terms, total = buffer.new_empty(own * ranks), buffer.new_zeros(block)
    channel.all_to_all(terms, buffer, ([own] * ranks, counts))
    parts = tuple(rank * own for rank in range(ranks))
    Reduce([Box((own,), 0, (1,), 0, (1,), parts=parts)], "sum")([terms], [total])
    buffer.copy_(channel.stack(total).flatten()[:size])
    return DONE
