"""Transfers in eager mode: local moves and exchanges, in their planned order.

`propagation.transfers` plans the steps. Here each becomes a *stage* that is built once and run
often: a `LocalMove` if it needs no other rank, and else an `Exchange`, which has one collective.
All sizes come from specs, so none has to be read from the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from tshard.comm.mesh import Lane, mesh_in
from tshard.events import Cause
from tshard.propagation.regions import overlap
from tshard.propagation.spec import Coordinate, Shape, Spec, partial_on
from tshard.propagation.steps import Step, plan_step
from tshard.propagation.transfers import plan_batches
from tshard.transfer.exchange import Exchange
from tshard.transfer.wire import local_copy

# The value that leaves a reduction unchanged. To the other kinds every rank can give the value.
NEUTRAL = {"sum": 0, "norm": 0, "product": 1}


class LocalMove:
    """A step that needs no other rank: narrowing, casting, or becoming a term of a reduction."""

    def __init__(self, step: Step, coordinate: Coordinate) -> None:
        source, target = step.source, step.target
        self.dtype = target.shard_dtype
        self.shape, self.strides = target.local_shape(coordinate), target.local_strides(coordinate)
        self.regions = overlap(source, coordinate, target, coordinate)
        # When a replicated value becomes a pending sum, the first rank keeps it and the others hold
        # zeros.
        self.neutral = None
        for axis in target.partial_axes:
            kind = partial_on(target, axis)
            if kind is not source.placements[axis] and coordinate[axis] and self.neutral is None:
                self.neutral = NEUTRAL.get(kind.reduce_op)
        # If the target is a plain slice of the source: the `narrow` calls that give it as a view.
        self.narrowings = None
        if len(self.regions) == 1 and source.shard_dtype == target.shard_dtype:
            pieces, held = self.regions[0], source.local_shape(coordinate)
            if all(piece.repeats == 1 for piece in pieces):
                self.narrowings = [
                    (dim, piece.source_start, piece.length)
                    for dim, piece in enumerate(pieces)
                    if piece.length != held[dim]
                ]
        self._copy = lru_cache(4)(partial(local_copy, self.regions, target_strides=self.strides))

    def __call__(self, local: Tensor, borrow: bool = False) -> Tensor:
        """The target's shard. With `borrow` it may be a view of `local`."""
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
        """Run stages to their end. A stage's `members` index the shards that it moves."""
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
        self, shards: Sequence[Tensor], cause: Cause, lane: Lane, donate: bool = False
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
        wait = stage.start([moved[i] for i in members], cause, donate, donate, lane)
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

    def __init__(
        self, transfer: Transfer, shards: Sequence[Tensor], cause: Cause, lane: Lane
    ) -> None:
        self._lane = lane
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
                wait = stage.start(sources, self._cause, True, may_write, self._lane)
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
    """The transfer for these (source, target) pairs, built once."""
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
