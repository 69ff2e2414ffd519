"""What a sharded tensor holds, and how pending reductions are settled for all its aliases."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol
from weakref import WeakSet, ref

import torch
from torch import Tensor

from tshard._torch import subclass
from tshard.comm.mesh import Axes, Lane, Mesh
from tshard.events import Cause
from tshard.local.site import Deferred
from tshard.propagation.placements import Layout
from tshard.propagation.spec import Shape, Spec
from tshard.transfer.eager import fit, transfer_of

BUCKET_BYTES = 32 << 20

Maker = Callable[[Spec, Tensor], "Value"]
Flip = tuple[str, torch.dtype]  # "conj" or "neg", and the dtype that it acted on.

_NO_CHANGE = nullcontext()
_replicated_spec = lru_cache(maxsize=1024)(Spec)


class Followers(Protocol):
    """A root's mirrors; see mirrors.py."""

    def add(self, mirror: Value) -> None: ...

    def catch_up(self, root: Value) -> None: ...


@dataclass
class GradientRecord:
    """What a root holds once it is a parameter's gradient."""

    wire_dtype: torch.dtype | None = None  # In which the user wants its terms summed.
    bucket: dict[Value, None] | None = None  # The gradients that settle together with it.
    on_settled: Callable[[], None] | None = None


class Loan:
    """A shard that `to_local` has lent. tshard sees no write to it, but its version counter does.

    tshard's own writes move that counter too, so they `reset` the loan.
    """

    # How far the counter may move with no write from outside. Up to that, the values decide.
    _allowance: float = 0
    _values: Tensor | None = None
    mirror: Value | None = None  # A copy of the mirror whose shard it is.

    def __init__(self, alias: Tensor) -> None:
        self._alias, self._version = alias, alias._version

    def reset(self, allowance: float = 0) -> None:
        self._version, self._allowance = self._alias._version, allowance
        self._values = self._alias.detach().clone() if allowance else None

    def was_written(self) -> bool:
        moves = self._alias._version - self._version
        if moves == 0 or moves > self._allowance or self._values is None:
            return moves > 0
        now, then = self._alias.detach(), self._values
        if bool(((now != then) & ((now == now) | (then == then))).any()):  # NaN equals NaN here.
            return True
        self._version, self._allowance = self._alias._version, self._allowance - moves
        return False


class Value:
    """One rank's shard of a tensor, and the spec that says how it relates to the whole.

    - All ranks hold values with the same specs, and take the same decisions from them.
    - Values that share memory on one device have the same `root`, which counts their writes.
      `offset` and the spec's strides say where a value would lie in that memory.
    - A view's shard views the root's, unless it `is_mirror`: then it needed communication, and
      holds a copy that every write brings up to date.
    - A value that `needs_refresh` must be passed through `freshen()` before its shard is read.

    A value is of just one of these kinds, and the fields of the others keep their defaults:

        kind      root     own fields            needs_refresh
        root      None     "Of roots", below     while a mirror's shard is on loan
        pending   None     pending, deferred     until its shard has arrived; then it is a root
        view      a root   offset, anchor        while its root may yet be settled
        mirror    a root   offset, flips         always

    While torch traces, values are of a subclass that overrides the methods marked "protocol".
    """

    # Defaults live on the class, so that making a value sets just two attributes.
    is_traced = False
    needs_refresh = False
    scattered: tuple[Spec, object, Tensor] | None = (
        None  # The last reduce-scatter, and its version.
    )
    is_borrowed = False  # The shard came from outside, where autograd may have saved it.
    lent: tuple[ref[Tensor], Tensor] | None = None  # A wrapper, and the shard as graphs get it.

    # Of views and mirrors.
    root: Value | None = None
    offset = 0  # In elements.
    anchor: tuple[Spec, Tensor] | None = None  # The root, as this view of it last saw it.
    is_mirror = False
    flips: tuple[Flip, ...] = ()  # What a mirror does to the root's numbers.

    # Of pending values.
    pending: Callable[[], Tensor] | None = None
    deferred: Deferred | None = None  # What the shard is built from, if a reader may prefer that.

    # Of roots.
    version = 0
    exposed = False  # Someone else holds the shard, so settling must not overwrite it.
    may_reopen = False  # Once settled it may become pending again, so views keep their anchors.
    terms: tuple[Spec, Tensor] | None = None  # The pending form in which a graph knows it.
    in_cuda_graph = False
    mirrors: Followers | None = None  # None only if no rank has any.
    gradient: GradientRecord | None = None
    total: tuple[int, Tensor] | None = (
        None  # Of a pending scalar, with its version; see scalars.py.
    )
    loan: Loan | None = None  # The latest, of its own shard or of an alias's.

    def __init__(self, spec: Spec, local: Tensor) -> None:
        self.spec = spec
        self.local = local

    @property
    def shape(self) -> Shape:
        """Protocol: the whole's shape, as are its `strides`."""
        return self.spec.shape

    @property
    def strides(self) -> Shape:
        return self.spec.strides

    @property
    def maker(self) -> Maker:
        """Protocol: makes a root of this kind and shape. It does not keep the shard alive."""
        return Value

    def maker_for(self, shape: Sequence[int]) -> Maker:
        """Protocol: the same for another shape."""
        return Value

    @classmethod
    def whole(cls, tensor: Tensor, mesh: Mesh, is_parameter: bool = False) -> Value:
        """Protocol: a plain tensor, which counts as replicated."""
        geometry = tensor.shape, None, tensor.dtype, tensor.stride()
        return Value(_replicated_spec(mesh, *geometry, is_parameter), tensor)

    @staticmethod
    def fit(local: Tensor, spec: Spec) -> Tensor:
        """Protocol: the shard with the strides and dtype that the spec promises."""
        return fit(local, spec)

    @staticmethod
    def transfer(
        values: Sequence[Value],
        targets: Sequence[Spec],
        cause: Cause,
        borrow: bool = False,
        donate: bool = False,
    ) -> list[Tensor]:
        """Protocol: the values' shards in other layouts.

        With `borrow` a result may be a view of its source. With `donate` it may overwrite it.
        """
        if len(values) == 1:
            if values[0].total is not None and targets[0].is_replicated:
                total = values[0].known_total()
                if total is not None:
                    return [total.to(targets[0].shard_dtype, copy=True)]
            transfer = transfer_of((values[0].sent_spec(), targets[0]))
            return transfer([values[0].local], cause, borrow, donate)
        transfer = transfer_of(*zip([value.sent_spec() for value in values], targets, strict=True))
        return transfer([value.local for value in values], cause, borrow, donate)

    def sent_spec(self) -> Spec:
        """It may name a wider dtype than the shard has, since the pack does that cast."""
        gradient = (self.root or self).gradient
        wire = None if gradient is None else gradient.wire_dtype
        is_summed = (
            wire is not None and self.spec.partial_axes and self.spec.dtype.is_floating_point
        )
        return self.spec.replace(sum_dtype=wire) if is_summed else self.spec

    def known_total(self) -> Tensor | None:
        """A pending scalar's value, unless the scalar has been written since it was reduced."""
        if self.total is None or self.total[0] != self.version:
            return None
        return None if self.loan is not None and self.loan.was_written() else self.total[1]

    def as_gradient(self) -> GradientRecord:
        if self.gradient is None:
            self.gradient = GradientRecord()
        return self.gradient

    def moved_shard(self, target: Spec, cause: Cause, borrow: bool = False) -> Tensor:
        return self.transfer([self], [target], cause, borrow)[0]

    def shown(self) -> tuple[Spec, Tensor]:
        """Protocol: the spec and shard that the user sees. It neither communicates nor waits."""
        if self.anchor is not None:
            self._follow_root(*self.anchor)
        return self.spec, self.local

    def lend(self, wrapper: Tensor) -> Tensor:
        """Protocol: the shard, for someone who may keep it, or save it for backward."""
        (self.root or self).exposed = True
        return subclass.alias_counted_with(self.freshen().local, wrapper)

    def hold(self, spec: Spec, local: Tensor) -> None:
        """Protocol: make a root hold the same tensor with other reductions pending."""
        self.spec, self.local, self.scattered, self.lent = spec, local, None, None
        if self.total is not None or self.loan is not None:
            self.total = self.loan = None

    @staticmethod
    def later(spec: Spec, like: Tensor, pending: Callable[[], Tensor]) -> Value:
        """A value whose shard is computed, or waited for, at its first use."""
        value = Value(spec, like.new_empty(0))
        value.pending, value.needs_refresh = pending, True
        return value

    def view(self, spec: Spec, local: Tensor, offset: int) -> Value:
        """Protocol: a value whose shard is a view of this one's."""
        view = Value(spec, local)
        view.root = root = self.root or self
        view.offset = offset
        if self.is_mirror:
            view.follow(root, self.flips)
        elif root.spec.partial_axes or root.may_reopen:
            view.anchor, view.needs_refresh = (root.spec, root.local), True
        return view

    def follow(self, root: Value, flips: tuple[Flip, ...]) -> None:
        """Become one of the root's mirrors."""
        assert root.mirrors is not None
        self.root, self.flips, self.is_mirror, self.needs_refresh = root, flips, True, True
        root.mirrors.add(self)

    def freshen(self) -> Value:
        if self.anchor is not None:
            self._follow_root(*self.anchor)
        elif self.pending is not None:
            with in_mode_of(self.local):
                self.local = self.pending()
            self.pending, self.deferred, self.needs_refresh = None, None, False
        elif self.is_mirror and self.root and self.root.mirrors:
            self.root.mirrors.catch_up(self.root)
        elif self.mirrors is not None and self.loan is not None:  # A mirror's shard has been lent.
            self.mirrors.catch_up(self)
        return self

    def _follow_root(self, old_spec: Spec, old_local: Tensor) -> None:
        root, local = self.root, self.local
        assert root is not None
        if root.spec is old_spec and root.local is old_local:
            return
        self.spec, self.lent = spec_after(self.spec, old_spec.placements, root.spec), None
        if not local.numel():
            self.local = local.to(root.local.dtype)
        elif root.local is not old_local:
            offset = local.storage_offset() - old_local.storage_offset()
            offset += root.local.storage_offset()
            self.local = root.local.as_strided(local.shape, local.stride(), offset)
        self.needs_refresh = bool(root.spec.partial_axes) or root.may_reopen
        self.anchor = (root.spec, root.local) if self.needs_refresh else None


in_flight: WeakSet[Value] = WeakSet()  # Values whose collectives may still be running.


def in_mode_of(shard: Tensor) -> AbstractContextManager[object]:
    """What replaces a shard must allow just the writes that it did, in or out of inference mode."""
    is_inference = shard.is_inference()
    if is_inference == torch.is_inference_mode_enabled():
        return _NO_CHANGE
    return torch.inference_mode(is_inference)


def started(value: Value, target: Spec, cause: Cause, lane: Lane = Lane.ACTIVATIONS) -> Value:
    """The value in another layout, which arrives at its first use."""
    finish = transfer_of((value.sent_spec(), target)).start([value.local], cause, lane)
    result = Value.later(target, value.local, lambda: finish()[0])
    in_flight.add(result)
    return result


@lru_cache(maxsize=1024)
def spec_after(view: Spec, old: Layout, root: Spec) -> Spec:
    """A view's spec once its root, which had the layout `old`, has other reductions pending."""
    pairs = zip(view.placements, old, root.placements, strict=True)
    spec = view.with_placements([own if was is now else now for own, was, now in pairs])
    return spec.replace(sum_dtype=root.sum_dtype) if spec.partial_axes else spec


@lru_cache(maxsize=1024)
def _reduced(spec: Spec, axes: frozenset[int]) -> Spec:
    return spec.replicated(tuple(axes))


def settle(requests: Iterable[tuple[Value, Axes]], cause: Cause) -> None:
    """Carry out pending reductions along some axes, once, for all aliases of each value."""
    wanted: dict[Value, set[int]] = {}
    for value, axes in requests:
        root = value.root or value
        while root.gradient is not None and root.gradient.bucket:
            mate, _ = root.gradient.bucket.popitem()
            wanted.setdefault(mate, set()).update(mate.spec.partial_axes)
        wanted.setdefault(root, set()).update(axes)
    for roots in [[*wanted]] if len(wanted) == 1 else batches(wanted):
        targets = [_reduced(root.freshen().spec, frozenset(wanted[root])) for root in roots]
        donate = not any(root.exposed for root in roots)
        with in_mode_of(roots[0].local):
            shards = roots[0].transfer(roots, targets, cause, donate=donate)
        for root, spec, shard in zip(roots, targets, shards, strict=True):
            root.hold(spec, shard)
            if root.gradient is not None:
                root.gradient.bucket = None
                if root.gradient.on_settled is not None:
                    root.gradient.on_settled()


def batches(roots: Iterable[Value]) -> list[list[Value]]:
    """Those that can travel together, up to `BUCKET_BYTES` at a time."""
    found: list[list[Value]] = []
    filling: dict[object, tuple[list[Value], int]] = {}
    for root in roots:
        kind = root.spec.mesh, root.local.device, root.local.is_inference()
        size = root.spec.largest_shard_bytes
        batch, filled = filling.get(kind, ([], 0))
        if not batch or filled + size > BUCKET_BYTES:
            batch, filled = [], 0
            found.append(batch)
        batch.append(root)
        filling[kind] = batch, filled + size
    return found


def settled(value: Value) -> Value:
    """The same value, with nothing pending."""
    if value.freshen().spec.partial_axes:
        cause = "settling a pending reduction before it is aliased"
        settle([(value, value.spec.partial_axes)], cause)
    return value.freshen()
