"""What a sharded tensor holds, and how its aliases stay in step.

Values that share memory on one device have the same root, and it counts their writes. Most views
simply view the root's shard. Three kinds of value are `fragile`, and need `freshen()` before use:

- a view that needed communication, and so views a `Mirror` of its base;
- a view of a pending reduction, which may have been settled since;
- a value that is still on its way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from tshard import events
from tshard.propagation.spec import Spec, dense_strides, stride_order
from tshard.transfer import move, transfer_of

BUCKET_BYTES = 32 << 20


class Value:
    # Defaults live on the class, so that making a value sets just two attributes.
    is_traced = False
    root: Value | None = None  # None for a root itself.
    fragile = False
    mirror: Mirror | None = None
    anchor: tuple[Spec, Tensor] | None = None  # The root, as this view of it last saw it.
    pending: Callable[[], Tensor] | None = None
    scattered: tuple[Spec, int, Tensor] | None = None  # The last reduce-scatter, and its version.

    # Of roots only.
    version = 0
    exposed = False  # The user holds the shard, so settling must not overwrite it.
    is_gradient = False
    mirrors: WeakSet[Mirror] | None = None
    bucket: dict[Value, None] | None = None  # Gradients that settle together.

    def __init__(self, spec: Spec, local: Tensor) -> None:
        self.spec = spec
        self.local = local

    @classmethod
    def later(cls, spec: Spec, like: Tensor, pending: Callable[[], Tensor]) -> Value:
        value = cls(spec, like.new_empty(0))
        value.pending, value.fragile = pending, True
        return value

    def view(self, spec: Spec, local: Tensor) -> Value:
        """A value whose shard is a view of this one's."""
        view = Value(spec, local)
        view.root = root = self.root or self
        if self.mirror is not None:
            view.mirror, view.fragile = self.mirror, True
        elif root.spec.partial_axes:
            view.anchor, view.fragile = (root.spec, root.local), True
        return view

    def mirrored(self, spec: Spec, flip: Callable[[Tensor], Tensor] | None = None) -> Value:
        """An alias in another layout. `flip` changes the values, and is its own inverse."""
        assert not self.spec.partial_axes
        mirror = Mirror(self, spec, flip)
        alias = Value(spec, mirror.local)
        alias.root, alias.mirror, alias.fragile = mirror.root, mirror, True
        return alias

    def freshen(self) -> Value:
        if self.mirror is not None:
            self.mirror.refresh()
        elif self.anchor is not None:
            self._follow_root(*self.anchor)
        elif self.pending is not None:
            self.local = self.pending()
            self.pending, self.fragile = None, False
        return self

    def _follow_root(self, old_spec: Spec, old_local: Tensor) -> None:
        root, local = self.root, self.local
        assert root is not None
        if root.spec is old_spec:
            return
        self.spec = _reduced(
            self.spec, frozenset(old_spec.partial_axes) - {*root.spec.partial_axes}
        )
        if local.numel() and root.local is not old_local:
            offset = local.storage_offset() - old_local.storage_offset()
            offset += root.local.storage_offset()
            self.local = root.local.as_strided(local.shape, local.stride(), offset)
        self.fragile = bool(root.spec.partial_axes)
        self.anchor = (root.spec, root.local) if self.fragile else None

    def note_write(self) -> None:
        """Call after changing the shard in place."""
        (self.root or self).version += 1
        written = self
        while (mirror := written.mirror) is not None:
            mirror.write_back(written)
            written = mirror.source


class Mirror:
    """A copy of `source` in another layout. Stale reads refresh it, and writes go back."""

    def __init__(self, source: Value, spec: Spec, flip: Callable[[Tensor], Tensor] | None) -> None:
        self.source, self.spec, self.flip = source, spec, flip
        self.root = source.root or source
        self.root.mirrors = self.root.mirrors or WeakSet()
        self.root.mirrors.add(self)
        self.version = self.root.version
        # Elements that shared memory lie apart here, so a view that fits the whole may not fit.
        self.is_spread: bool = overlaps_itself(spec) or bool(
            source.mirror and source.mirror.is_spread
        )
        self.local = self._convert(source.local, source.spec, spec)

    def _convert(self, local: Tensor, source: Spec, target: Spec) -> Tensor:
        moved = move(local, source, target)
        return self.flip(moved) if self.flip else moved

    def refresh(self) -> None:
        if self.version != self.root.version:
            source = self.source.freshen()
            events.cause = "refreshing a view after a write to its base"
            with torch.inference_mode(self.local.is_inference()), torch.no_grad():
                self.local.copy_(self._convert(source.local, source.spec, self.spec))
            self.version = self.root.version

    def write_back(self, written: Value) -> None:
        """Pass on just the elements that `written` covers: the rest may be out of date."""
        source = self.source.freshen()
        events.cause = "writing a view back to its base"
        values = self._convert(self.local, self.spec, source.spec)
        overlaps = overlaps_itself(source.spec)
        if written.spec.nbytes == self.spec.nbytes and not (
            overlaps or overlaps_itself(written.spec)
        ):
            source.local.copy_(values)
        else:
            here, there = (spec.replace(dtype=torch.bool) for spec in (self.spec, source.spec))
            _assign_where(source.local, move(self._covered(written.local), here, there), values)
        if self.version == self.root.version - 1 and not overlaps:
            self.version = self.root.version

    def _covered(self, view: Tensor) -> Tensor:
        """Which of the mirror's elements a view touches. It may have another dtype."""
        local, size = self.local, view.itemsize
        flags = local.new_zeros(local.nbytes, dtype=torch.bool)
        if view.numel():
            start = view.storage_offset() * size - local.storage_offset() * local.itemsize
            strides = [stride * size for stride in view.stride()]
            flags.as_strided((*view.shape, size), (*strides, 1), start).fill_(True)
        return flags.view(-1, local.itemsize).any(1).as_strided(local.shape, local.stride())


@lru_cache(maxsize=1024)
def _reduced(spec: Spec, axes: frozenset[int]) -> Spec:
    return spec.replicated(tuple(axes))


def overlaps_itself(spec: Spec) -> bool:
    """Whether two indices may share memory, as after `expand` or `unfold`."""
    reach = 0
    for stride, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size > 1 and stride <= reach:
            return spec.numel > 0
        reach += (size - 1) * stride
    return False


def is_dense(spec: Spec) -> bool:
    packed = dense_strides(spec.shape, stride_order(spec.strides))
    return all(n <= 1 or a == b for n, a, b in zip(spec.shape, spec.strides, packed, strict=True))


def _assign_where(target: Tensor, chosen: Tensor, values: Tensor) -> None:
    """Write by address, because several indices of the target may share one."""
    if target.numel() and not target.is_meta:
        reach = sum((n - 1) * s for n, s in zip(target.shape, target.stride(), strict=True)) + 1
        addresses = torch.arange(reach, device=target.device)
        addresses = addresses.as_strided(target.shape, target.stride())
        target.as_strided((reach,), (1,))[addresses[chosen]] = values[chosen]


def settle(requests: Iterable[tuple[Value, tuple[int, ...]]]) -> None:
    """Carry out pending reductions along some axes, once, for all aliases of each value."""
    wanted: dict[Value, set[int]] = {}
    for value, axes in requests:
        root = value.root or value
        bucket = root.bucket
        while bucket:
            mate, _ = bucket.popitem()
            mate.bucket = None
            wanted.setdefault(mate, set()).update(mate.spec.partial_axes)
        wanted.setdefault(root, set()).update(axes)
    batches: dict[Any, list[list[Value]]] = {}
    filled: dict[Any, int] = {}
    for root in wanted:
        kind, size = (root.spec.mesh, root.local.device), root.spec.largest_shard_bytes
        if kind not in batches or filled[kind] + size > BUCKET_BYTES:
            batches.setdefault(kind, []).append([])
            filled[kind] = 0
        batches[kind][-1].append(root)
        filled[kind] += size
    for roots in (batch for kind in batches.values() for batch in kind):
        targets = [_reduced(root.freshen().spec, frozenset(wanted[root])) for root in roots]
        transfer = transfer_of(*zip([root.spec for root in roots], targets, strict=True))
        donate = not any(root.exposed for root in roots)
        shards = transfer([root.local for root in roots], donate=donate)
        for root, spec, shard in zip(roots, targets, shards, strict=True):
            root.spec, root.local, root.scattered = spec, shard, None


def settled(value: Value) -> Value:
    """The same value, with nothing pending."""
    if value.freshen().spec.partial_axes:
        events.cause = "settling a pending reduction before it is aliased"
        settle([(value, value.spec.partial_axes)])
    return value.freshen()
