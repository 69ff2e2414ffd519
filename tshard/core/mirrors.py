"""Writes, and the views that needed communication and so hold copies.

After a write, the root is laid out whole, as on one device. The write goes into that memory, and
the root and each mirror take their shards from it. The architecture page has a diagram.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tshard._torch import subclass
from tshard.comm.agreement import gather_objects
from tshard.comm.meetings import meet
from tshard.comm.mesh import mesh_in
from tshard.core import captures
from tshard.core.value import Flip, Loan, Value, in_mode_of, settled
from tshard.kernels.boxes import extent
from tshard.transfer.sizes import hint

_FLIPS = {"conj": torch.conj_physical, "neg": torch.neg}
WIDEST_ITEM = 16  # Bytes.


class Mirrors:
    """The live mirrors of one root, which may be other ones on each rank.

    A write that the engine sees refreshes them at once, so that reading one never communicates.
    A graph, a checkpoint or the holder of a lent shard writes unseen, and then the next read
    catches up.
    """

    def __init__(self, is_traced: bool) -> None:
        self._alive: weakref.WeakKeyDictionary[Value, None] = weakref.WeakKeyDictionary()
        self._kept: list[Value] | None = [] if is_traced else None  # No trace depends on timing.
        self._lent: dict[int, tuple[weakref.ref[Tensor], int | None]] = {}
        self._replays = captures.state.replays
        self.is_stale = False

    def add(self, mirror: Value) -> None:
        self._alive[mirror] = None
        if self._kept is not None:
            self._kept.append(mirror)

    def alive(self) -> list[Value]:
        return list(self._alive)

    def lend(self, tensor: Tensor) -> None:
        """Note that a compiled graph gets this alias. Torch counts the graph's writes to it."""
        known = self._lent.get(id(tensor))
        if known is None:
            self._lent[id(tensor)] = weakref.ref(tensor), _version(tensor)
        elif known[0]() is not tensor:
            self._lent[id(tensor)] = weakref.ref(tensor), None

    def catch_up(self, root: Value) -> None:
        if (loan := root.loan) is not None and loan.was_written():
            mesh = mesh_in(root.spec)
            what = f"passing a write to a shard of {root.spec} on to its views"
            meet(
                mesh, mesh.axes, what, what, "write on every rank, or to the sharded tensor itself"
            )
            root.version += 1
            self.refresh(root, [loan.mirror] if loan.mirror is not None else ())
            loan.reset()
        is_stale = self.is_stale or (root.in_cuda_graph and self._replays != captures.state.replays)
        for reference, version in self._lent.values():
            tensor = reference()
            is_stale = is_stale or tensor is None or version is None or version != _version(tensor)
        if is_stale:
            self.refresh(root, ())

    def refresh(self, root: Value, written: Sequence[Value]) -> None:
        """Pass on what was written to these mirrors, and bring all of them up to date."""
        self._lent.clear()
        _renew_loan(root)
        self.is_stale = False
        self._replays = captures.state.replays
        cause = "writing a view back to its base" if written else "refreshing views after a write"
        if mesh_in(root.spec).coordinate is None:
            return
        with in_mode_of(root.local):
            memory = whole_memory(root, cause)
            for mirror in written:
                memory = written_into(memory, mirror, cause)
            if written:
                _take_from(memory, root)
        for mirror in self.alive():
            with in_mode_of(mirror.local):
                _take_from(flipped(memory, mirror.flips), mirror)


def note_loan(value: Value, alias: Tensor) -> None:
    """Call when a user gets a value's shard, and may write to it."""
    if alias.is_inference():  # It has no version counter.
        return
    root = value.root or value
    if root.mirrors is not None and root.loan is not None and root.loan.was_written():
        return  # That write has yet to be passed on, and its counter sees the next one too.
    if root.total is not None and root.known_total() is None:
        root.total = None
    root.loan = loan = Loan(alias)
    if value.is_mirror and root.pending is None:
        loan.mirror = Value(value.spec, value.local)  # Which does not count as a live mirror.
        loan.mirror.offset, loan.mirror.flips = value.offset, value.flips
        loan.reset(math.inf)  # A stale copy must never be taken for a write.
        root.needs_refresh = True


def _renew_loan(root: Value) -> None:
    """All aliases are about to agree. Torch counts a write of ours only once we have returned."""
    if root.loan is not None and root.loan.mirror is not None:
        root.loan, root.needs_refresh = None, root.pending is not None
    elif root.loan is not None:
        root.loan.reset(1)


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def mirrors_of(root: Value) -> Mirrors:
    if not isinstance(root.mirrors, Mirrors):
        root.mirrors = Mirrors(root.is_traced)
        if root.loan is not None:  # The first mirror has whatever was written until now.
            root.loan.reset()
    return root.mirrors


def as_mirror(copy: Value, base: Value, offset: int, flip: Flip | None = None) -> Value:
    """Make a new value an alias of `base`, of which it holds a copy."""
    root = base.root or base
    mirrors_of(root)
    copy.offset = offset
    copy.follow(root, (*base.flips, flip) if flip else base.flips)
    return copy


def flipped_view(value: Value, kind: str) -> Value:
    """Shards carry no lazy flags, so a conjugate or negative view holds the changed numbers."""
    value = settled(value)
    copy = value.maker(value.spec, _FLIPS[kind](value.local))
    return as_mirror(copy, value, value.offset, (kind, value.spec.dtype))


def memory_size(root: Value) -> int:
    """How many elements the root spans on one device."""
    return extent(root.shape, root.strides) if root.spec.numel else 0


def whole_memory(root: Value, cause: str) -> Tensor:
    """The memory that one device would hold, as a flat tensor."""
    size, step = memory_size(root), WIDEST_ITEM // root.spec.dtype.itemsize
    padded = (size + step - 1) // step * step  # So that any dtype can view it.
    return written_into(root.freshen().local.new_zeros(padded, dtype=root.spec.dtype), root, cause)


def written_into(memory: Tensor, value: Value, cause: str) -> Tensor:
    """The whole memory, with a value's numbers in their places."""
    memory = flipped(memory, value.flips)
    _assign(window(memory, value), value.moved_shard(value.spec.replicated(), cause, borrow=True))
    return flipped(memory, value.flips[::-1])


def window(memory: Tensor, value: Value) -> Tensor:
    """The part of the whole memory that a value is."""
    typed = memory if memory.dtype is value.spec.dtype else memory.view(value.spec.dtype)
    return typed.as_strided(value.shape, value.strides, value.offset if value.spec.numel else 0)


def flipped(memory: Tensor, flips: Iterable[Flip]) -> Tensor:
    for kind, dtype in flips:
        memory = _FLIPS[kind](memory.view(dtype))
    return memory


def _take_from(memory: Tensor, value: Value) -> None:
    whole = value.maker(value.spec.replicated(), window(memory, value))
    _assign(value.local, whole.moved_shard(value.spec, "narrowing", borrow=True))


def _assign(target: Tensor, source: Tensor) -> None:
    """`copy_`, but also into an expanded tensor, whose repeated elements are equal."""
    for dim, stride in enumerate(target.stride()):
        if hint(stride) == 0 and hint(target.shape[dim]) > 1:
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)


def note_writes(values: Iterable[Value]) -> None:
    """Call on every rank after changing these values' shards in place."""
    followed: dict[Value, list[Value]] = {}
    borrowed = []
    for value in values:
        root = value.root or value
        root.version += 1
        if root.is_traced:
            root.deferred = None
        elif root.is_borrowed:
            borrowed.append(root.local)
        if root.mirrors is not None or root.terms is not None:
            followed.setdefault(root, []).extend([value] if value.is_mirror else [])
    if borrowed:  # Ops below dispatch leave a shard's own version alone.
        subclass.increment_version(borrowed)
    if not followed:
        return
    _forget_dead_mirrors([root for root, written in followed.items() if not written])
    for root, written in followed.items():
        if root.mirrors is not None:
            subclass.increment_version([m.local for m in mirrors_of(root).alive() if m.is_borrowed])
            mirrors_of(root).refresh(root, written)
        if root.terms is not None and root.terms[1] is not root.local:
            spec, terms = root.terms
            _assign(terms, root.moved_shard(spec, "keeping a graph's terms up to date", True))


def note_unseen_write(value: Value) -> None:
    """Call on every rank before a shard is filled from outside. Its mirrors catch up when read."""
    root = value.root or value
    root.version += 1
    if root.mirrors is not None:
        mirrors_of(root).is_stale = True


def _forget_dead_mirrors(roots: Sequence[Value]) -> None:
    """Objects die at other times on each rank, so the ranks must agree on which need a refresh."""
    roots = [root for root in roots if root.mirrors and not root.is_traced]
    for mesh in dict.fromkeys(mesh_in(root.spec) for root in roots):
        if mesh.coordinate is not None and captures.state.current is None:
            own = [root for root in roots if root.spec.mesh is mesh]
            has_any = [bool(mirrors_of(root).alive()) for root in own]
            everyone = gather_objects(has_any, mesh, "finding the views that a write reaches")
            for root, answers in zip(own, zip(*everyone, strict=True), strict=True):
                if not any(answers):
                    root.mirrors = None
                    _renew_loan(root)
