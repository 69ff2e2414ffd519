"""Transfers in eager mode, packed and unpacked by the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from tshard import events
from tshard._torch import subclass
from tshard.comm.collectives import DONE, Channel, Work
from tshard.comm.mesh import Mesh, mesh_in
from tshard.events import Cause
from tshard.kernels.backend import is_deterministic
from tshard.kernels.boxes import Box
from tshard.kernels.move import Reduce
from tshard.propagation.regions import overlap
from tshard.propagation.spec import Coordinate, Shape, Spec, partial_on
from tshard.propagation.steps import Collective, Step, can_sum, plan_step
from tshard.propagation.transfers import plan_batches
from tshard.transfer.wire import Wire, local_copy

# The value that leaves a reduction unchanged. To the other kinds every rank can give the value.
NEUTRAL = {"sum": 0, "norm": 0, "product": 1}


def scatters_natively(step: Step, mesh: Mesh, counts: Sequence[int]) -> bool:
    """NCCL's reduce-scatter takes only equal pieces."""
    return (
        step.collective is Collective.REDUCE_SCATTER
        and can_sum(step.reduction, step.wire_dtype)
        and len(set(counts)) == 1
        and mesh.has_reduce_scatter
    )


class LocalMove:
    """A step that needs no other rank: narrowing, casting, or becoming a term of a reduction."""

    def __init__(self, step: Step, coordinate: Coordinate) -> None:
        source, target = step.source, step.target
        self.dtype = target.shard_dtype
        self.shape, self.strides = target.local_shape(coordinate), target.local_strides(coordinate)
        self.blocks = overlap(source, coordinate, target, coordinate)
        self.neutral = None
        for axis in target.partial_axes:
            kind = partial_on(target, axis)
            if kind is not source.placements[axis] and coordinate[axis] and self.neutral is None:
                self.neutral = NEUTRAL.get(kind.reduce_op)
        self.narrowings = None
        if len(self.blocks) == 1 and source.shard_dtype == target.shard_dtype:
            pieces, held = self.blocks[0], source.local_shape(coordinate)
            if all(piece.repeats == 1 for piece in pieces):
                self.narrowings = [
                    (dim, piece.source_start, piece.length)
                    for dim, piece in enumerate(pieces)
                    if piece.length != held[dim]
                ]
        self._copy = lru_cache(4)(partial(local_copy, self.blocks, target_strides=self.strides))

    def __call__(self, local: Tensor, borrow: bool = False) -> Tensor:
        if borrow and self.narrowings is not None and self.neutral is None:
            for narrowing in self.narrowings:
                local = local.narrow(*narrowing)
            return local
        result = local.new_empty_strided(self.shape, self.strides, dtype=self.dtype)
        if self.neutral is not None:
            return result.fill_(self.neutral)
        if local.is_meta and self.narrowings is not None:  # A dry run follows some values.
            return result.copy_(self(local, borrow=True))
        self._copy(local.stride())([local], [result])
        return result


class Exchange:
    """Steps that share one collective."""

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
        self.scatters_natively = scatters_natively(first, mesh, wire.send_counts)

    def start(
        self,
        sources: Sequence[Tensor],
        cause: Cause,
        may_read: bool = True,
        may_write: bool = False,
        overlaps: bool = False,
    ) -> Callable[[], list[Tensor]]:
        """Pack and start the collective. It may read a source in place, or write to it, if told."""
        if len(sources) > 1 and len({source.dtype for source in sources}) > 1:
            sources = [source.to(self.wire_dtype) for source in sources]  # A pack reads one dtype.
        pack, first = self._pack(tuple(map(Tensor.stride, sources))), sources[0]
        may_use = (may_write if self._sums else may_read) and not self.wire.is_padded
        if may_use and pack.is_identity and first.dtype is self.wire_dtype:
            sent = first.as_strided((self.send_size,), (1,))
        else:
            sent = first.new_empty(self.send_size, dtype=self.wire_dtype)
            pack(sources, [sent])
        return self.send(sent, cause, overlaps)

    def send(
        self, sent: Tensor, cause: Cause, overlaps: bool = False
    ) -> Callable[[], list[Tensor]]:
        """Start the collective on a packed buffer. The function returned waits for the targets."""
        channel = Channel(self.mesh, self.axes, cause, self.steps, overlaps)
        if subclass.profiler._is_profiler_enabled:
            return events.in_profiler(self.steps, partial(self._send, sent, channel))
        return self._send(sent, channel)

    def _send(self, sent: Tensor, channel: Channel) -> Callable[[], list[Tensor]]:
        reduced = False
        if self._sums:
            received, reduced = sent, True
            is_ordered = is_deterministic()
            work = _sum_in_rank_order(sent, channel) if is_ordered else channel.all_reduce(sent)
        elif self.scatters_natively and not is_deterministic():
            received, reduced = sent.new_empty(self.wire.receive_counts[0]), True
            work = channel.reduce_scatter(received, sent)
        elif self._gathers:
            received = sent.new_empty(self.receive_size)
            work = channel.all_gather(received, sent)
        else:
            received = sent.new_empty(self.receive_size)
            counts = self.wire.receive_counts, self.wire.send_counts
            work = channel.all_to_all(received, sent, counts)
        return partial(self._finish, work, sent, received, reduced)

    def _finish(self, work: Work, sent: Tensor, received: Tensor, reduced: bool) -> list[Tensor]:
        work.wait()  # `sent` had to live until now.
        unpack, offsets = self._unpack(reduced)
        targets = []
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


def _sum_in_rank_order(buffer: Tensor, channel: Channel) -> Work:
    """An all-reduce whose result does not depend on the algorithm that the back end picks."""
    channel = channel._replace(steps=(), overlaps=False)
    ranks, size = channel.ranks, buffer.numel()
    block = -(-size // ranks)
    counts = [max(0, min(block, size - rank * block)) for rank in range(ranks)]
    own = counts[channel.mesh.position(channel.axes)]
    terms, total = buffer.new_empty(own * ranks), buffer.new_empty(block)
    channel.all_to_all(terms, buffer, ([own] * ranks, counts))
    parts = tuple(rank * own for rank in range(ranks))
    Reduce([Box((own,), 0, (1,), 0, (1,), parts=parts)], "sum")([terms], [total])
    buffer.copy_(channel.stack(total).flatten()[:size])
    return DONE


class Transfer:
    """Several moves of (source, target) on one mesh, which share collectives where they can."""

    def __init__(self, moves: Sequence[tuple[Spec, Spec]]) -> None:
        mesh = mesh_in(moves[0][0])
        self.moves, self.is_outside = moves, mesh.coordinate is None
        self.stages: list[tuple[tuple[int, ...], LocalMove | Exchange]] = []
        if mesh.coordinate is not None:
            for members, steps in plan_batches(moves):
                if steps[0].axes:
                    self.stages.append((members, Exchange(steps, mesh, mesh.coordinate)))
                else:
                    self.stages.append((members, LocalMove(steps[0], mesh.coordinate)))
        self._only: Exchange | None = None  # The usual case, which needs no bookkeeping.
        if len(self.stages) == 1 and len(self.stages[0][0]) == len(moves):
            stage = self.stages[0][1]
            self._only = stage if isinstance(stage, Exchange) else None

    def __call__(
        self, shards: Sequence[Tensor], cause: Cause, borrow: bool = False, donate: bool = False
    ) -> list[Tensor]:
        """With `borrow` a result may be a view of its source. With `donate` it may overwrite it."""
        if self._only is not None:
            return self._only.start(shards, cause, True, donate)()
        if self.is_outside:
            return [shards[0].new_empty(0, dtype=target.shard_dtype) for _, target in self.moves]
        return self._run(self.stages, list(shards), cause, borrow, donate)

    def _run(
        self,
        stages: Sequence[tuple[tuple[int, ...], LocalMove | Exchange]],
        shards: list[Tensor],
        cause: Cause,
        borrow: bool,
        donate: bool,
    ) -> list[Tensor]:
        ours = set(range(len(shards)) if donate else ())  # Buffers that nobody else can see.
        for members, stage in stages:
            if isinstance(stage, LocalMove):
                keeps_all = members[0] in ours and stage.narrowings == []
                shards[members[0]] = stage(shards[members[0]], borrow or keeps_all)
            else:
                may_write = ours.issuperset(members)
                results = stage.start([shards[i] for i in members], cause, True, may_write)()
                for member, result in zip(members, results, strict=True):
                    shards[member] = result
                ours.update(members)
        return shards

    def start(
        self, shards: Sequence[Tensor], cause: Cause, donate: bool = False
    ) -> Callable[[], list[Tensor]]:
        """Leave the last collective in flight until the function returned is called."""
        exchanges = [i for i, (_, stage) in enumerate(self.stages) if isinstance(stage, Exchange)]
        if not exchanges:
            results = self(shards, cause)
            return lambda: results
        last = exchanges[-1]
        moved = self._run(self.stages[:last], list(shards), cause, True, donate)
        members, stage = self.stages[last]
        assert isinstance(stage, Exchange)
        # Unless it is ours, a source may change before the collective has read it.
        wait = stage.start([moved[i] for i in members], cause, donate, donate, overlaps=True)
        others = {i: shard for i, shard in enumerate(moved) if i not in members}

        def finish() -> list[Tensor]:
            arrived = others | dict(zip(members, wait(), strict=True))
            results = [arrived[i] for i in range(len(arrived))]
            return self._run(self.stages[last + 1 :], results, cause, True, True)

        return finish


class Flight:
    """A transfer whose collectives all run in the background, in rounds.

    A round is all that needs no result of another collective. Every rank calls the same methods.
    """

    def __init__(self, transfer: Transfer, shards: Sequence[Tensor], cause: Cause) -> None:
        self._stages, self._shards, self._cause = transfer.stages, list(shards), cause
        self._running: list[tuple[tuple[int, ...], Callable[[], list[Tensor]]]] = []
        self._ours: set[int] = set()
        self.advance()

    @property
    def has_more_rounds(self) -> bool:
        return any(isinstance(stage, Exchange) for _, stage in self._stages)

    def advance(self) -> None:
        """Wait for this round, and start the next."""
        shards = self._shards
        for members, wait in self._running:
            for member, result in zip(members, wait(), strict=True):
                shards[member] = result
            self._ours.update(members)
        stages, self._stages, self._running = self._stages, [], []
        busy: set[int] = set()
        for members, stage in stages:
            if busy.intersection(members):
                self._stages.append((members, stage))
                busy.update(members)
            elif isinstance(stage, LocalMove):
                shards[members[0]] = stage(shards[members[0]])
            else:
                sources, may_write = [shards[i] for i in members], self._ours.issuperset(members)
                wait = stage.start(sources, self._cause, True, may_write, overlaps=True)
                self._running.append((members, wait))
                busy.update(members)
                for member in members:  # Its buffer holds what the collective needs.
                    shards[member] = _GONE

    def finish(self) -> list[Tensor]:
        while self._running:
            self.advance()
        return self._shards


_GONE = torch.empty(0, device="meta")


@lru_cache(maxsize=1024)
def transfer_of(*moves: tuple[Spec, Spec]) -> Transfer:
    return Transfer(moves)


def narrowed(whole: Tensor, spec: Spec, here: Coordinate, borrow: bool = False) -> Tensor:
    """The shard of a whole tensor that the rank at `here` holds."""
    return _narrowing(spec, here)(whole, borrow)


@lru_cache(maxsize=1024)
def _narrowing(spec: Spec, here: Coordinate) -> LocalMove:
    return LocalMove(plan_step(spec.replicated(), spec), here)


def padded(local: Tensor, source: Spec, target: Spec) -> Tensor:
    """A shard as one term of a sum: in its place among zeros."""
    here = mesh_in(source).coordinate
    assert here is not None
    strides = target.local_strides(here)
    term = local.new_empty_strided(target.local_shape(here), strides).zero_()
    local_copy(overlap(source, here, target, here), local.stride(), strides)([local], [term])
    return term


def fit(local: Tensor, spec: Spec) -> Tensor:
    """A shard with the strides and dtype that its spec promises."""
    geometry = _geometry(spec)
    return in_order(local, *geometry) if geometry else local.new_empty(0)


@lru_cache(maxsize=1024)
def _geometry(spec: Spec) -> tuple[Shape, Shape, torch.dtype] | None:
    here = mesh_in(spec).coordinate
    if here is None:
        return None
    return spec.local_shape(here), spec.local_strides(here), spec.shard_dtype


def in_order(local: Tensor, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """The tensor with exactly these strides and this dtype, copied only if it must be."""
    own = local.stride()
    if local.dtype == dtype and not (local.is_conj() or local.is_neg()):
        if own == strides:
            return local
        if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, own, strides, strict=True)):
            return local.as_strided(shape, strides)
    return local.new_empty_strided(shape, strides, dtype=dtype).copy_(local)
