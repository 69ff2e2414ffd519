"""Runs planned moves on this rank's shards: a pack, a collective, and an unpack or reduce."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from tshard import events
from tshard._torch import subclass
from tshard.comm import collectives
from tshard.comm.mesh import Mesh
from tshard.kernels.backend import is_deterministic
from tshard.kernels.boxes import Box
from tshard.kernels.move import Reduce
from tshard.propagation.regions import overlap
from tshard.propagation.spec import Coordinate, Shape, Spec
from tshard.propagation.steps import Collective, Step, can_sum
from tshard.propagation.transfers import plan_batches
from tshard.transfer.wire import Wire, local_copy

# The value that leaves a reduction unchanged. To the other kinds every rank can give the value.
NEUTRAL = {"sum": 0, "norm": 0, "product": 1}


def scatters_natively(step: Step, mesh: Mesh, counts: Sequence[int]) -> bool:
    """Gloo's reduce-scatter is a whole all-reduce, and NCCL's takes only equal pieces."""
    return (
        step.collective is Collective.REDUCE_SCATTER
        and can_sum(step.reduction, step.wire_dtype)
        and len(set(counts)) == 1
        and mesh.device_type == "cuda"
        and "nccl" in dist.get_backend(mesh.device_mesh.get_group(step.axes[0]))
    )


class LocalMove:
    """A step that needs no other rank: narrowing, casting, or becoming a term of a reduction."""

    def __init__(self, step: Step, coordinate: Coordinate) -> None:
        source, target = step.source, step.target
        self.dtype = target.dtype
        self.shape, self.strides = target.local_shape(coordinate), target.local_strides(coordinate)
        self.blocks = overlap(source, coordinate, target, coordinate)
        self.neutral = None
        for axis in target.partial_axes:
            kind = target.placements[axis]
            if kind is not source.placements[axis] and coordinate[axis] and self.neutral is None:
                self.neutral = NEUTRAL.get(kind.reduce_op)  # type: ignore[attr-defined]
        self.narrowings = None
        if len(self.blocks) == 1 and source.dtype == target.dtype:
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
        self._copy(local.stride())([local], [result])
        return result


class Exchange:
    """Steps that share one collective."""

    def __init__(self, steps: tuple[Step, ...], mesh: Mesh, coordinate: Coordinate) -> None:
        first = steps[0]
        self.steps, self.mesh, self.axes, self.kind = steps, mesh, first.axes, first.collective
        self.wire_dtype, self.dtype, self.scale = first.wire_dtype, first.target.dtype, first.scale
        self.wire = wire = Wire(steps, coordinate)
        shapes = [step.target.local_shape(coordinate) for step in steps]
        self.geometry = list(zip(shapes, wire.target_strides, strict=True))
        self.send_size, self.receive_size = sum(wire.send_counts), sum(wire.receive_counts)
        self._pack, self._unpack = lru_cache(4)(wire.pack), lru_cache(2)(wire.unpack)
        self._sums = self.kind is Collective.ALL_REDUCE
        self._gathers = self.kind is Collective.ALL_GATHER
        self.scatters_natively = scatters_natively(first, mesh, wire.send_counts)

    def start(
        self, sources: Sequence[Tensor], may_read: bool = True, may_write: bool = False
    ) -> Callable[[], list[Tensor]]:
        """Pack and start the collective. The flags let it use a source as its buffer."""
        pack, first = self._pack(tuple(map(Tensor.stride, sources))), sources[0]
        may_use = (may_write if self._sums else may_read) and not self.wire.is_padded
        if may_use and pack.is_identity and first.dtype is self.wire_dtype:
            sent = first.as_strided((self.send_size,), (1,))
        else:
            sent = first.new_empty(self.send_size, dtype=self.wire_dtype)
            pack(sources, [sent])
        return self.send(sent)

    def send(self, sent: Tensor, is_named: bool = False) -> Callable[[], list[Tensor]]:
        """Start the collective on a packed buffer. The function returned waits for the targets."""
        if subclass.profiler._is_profiler_enabled and not is_named:
            return events.in_profiler(self.steps, partial(self.send, sent, True))
        where, reduced = (self.mesh, self.axes, self.steps), False
        if self._sums:
            received, reduced = sent, True
            if is_deterministic():
                work = _sum_in_rank_order(sent, *where)
            else:
                work = collectives.all_reduce(sent, *where)
        elif self.scatters_natively and not is_deterministic():
            received, reduced = sent.new_empty(self.wire.receive_counts[0]), True
            work = collectives.reduce_scatter(received, sent, *where)
        elif self._gathers:
            received = sent.new_empty(self.receive_size)
            work = collectives.all_gather(received, sent, *where)
        else:
            received = sent.new_empty(self.receive_size)
            counts = self.wire.receive_counts, self.wire.send_counts
            work = collectives.all_to_all(received, sent, counts, *where)
        return partial(self._finish, work, sent, received, reduced)

    def _finish(
        self, work: collectives.Work, sent: Tensor, received: Tensor, reduced: bool
    ) -> list[Tensor]:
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


def _sum_in_rank_order(
    buffer: Tensor, mesh: Mesh, axes: tuple[int, ...], steps: tuple[Step, ...]
) -> collectives.Work:
    """An all-reduce whose result does not depend on the algorithm that the back end picks."""
    ranks, size = mesh.count(axes), buffer.numel()
    block = -(-size // ranks)
    counts = [max(0, min(block, size - rank * block)) for rank in range(ranks)]
    own = counts[mesh.position(axes)]
    terms, total = buffer.new_empty(own * ranks), buffer.new_empty(block)
    collectives.all_to_all(terms, buffer, ([own] * ranks, counts), mesh, axes).wait()
    parts = tuple(rank * own for rank in range(ranks))
    Reduce([Box((own,), 0, (1,), 0, (1,), parts=parts)], "sum")([terms], [total])
    buffer.copy_(collectives.stack_of(total, mesh, axes).flatten()[:size])
    return collectives.DONE


class Transfer:
    """Several moves of (source, target) on one mesh, which share collectives where they can."""

    def __init__(self, moves: Sequence[tuple[Spec, Spec]]) -> None:
        mesh = moves[0][0].mesh
        assert isinstance(mesh, Mesh)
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
        self, shards: Sequence[Tensor], borrow: bool = False, donate: bool = False
    ) -> list[Tensor]:
        """With `borrow` a result may be a view of its source. With `donate` it may overwrite it."""
        if self._only is not None:
            return self._only.start(shards, True, donate)()
        if self.is_outside:
            return [shards[0].new_empty(0, dtype=target.dtype) for _, target in self.moves]
        return self._run(self.stages, list(shards), borrow, donate)

    def _run(
        self,
        stages: Sequence[tuple[tuple[int, ...], LocalMove | Exchange]],
        shards: list[Tensor],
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
                results = stage.start([shards[i] for i in members], may_write=may_write)()
                for member, result in zip(members, results, strict=True):
                    shards[member] = result
                ours.update(members)
        return shards

    def start(self, shard: Tensor, donate: bool = False) -> Callable[[], Tensor]:
        """Begin a single move, leaving its last collective in flight until the result is called."""
        exchanges = [i for i, (_, stage) in enumerate(self.stages) if isinstance(stage, Exchange)]
        if not exchanges:
            (result,) = self([shard])
            return lambda: result
        last = exchanges[-1]
        shards = self._run(self.stages[:last], [shard], True, donate)
        stage = self.stages[last][1]
        assert isinstance(stage, Exchange)
        # Unless it is ours, the source may change before the collective has read it.
        finish = stage.start(shards, may_read=donate, may_write=donate)
        return lambda: self._run(self.stages[last + 1 :], finish(), True, True)[0]


@lru_cache(maxsize=1024)
def transfer_of(*moves: tuple[Spec, Spec]) -> Transfer:
    return Transfer(moves)


def move(shard: Tensor, source: Spec, target: Spec, borrow: bool = False) -> Tensor:
    return transfer_of((source, target))([shard], borrow)[0]


def in_order(local: Tensor, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """The tensor with exactly these strides and this dtype, copied only if it must be."""
    own = local.stride()
    if local.dtype == dtype and not (local.is_conj() or local.is_neg()):
        if own == strides:
            return local
        if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, own, strides, strict=True)):
            return local.as_strided(shape, strides)
    return local.new_empty_strided(shape, strides, dtype=dtype).copy_(local)
