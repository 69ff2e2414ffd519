"""What a sharded tensor holds while it is traced, and how its aliases stay in step.

Torch runs the program several times, and expects the same layouts at the graph's edges each time.
So settling never changes the layout that a graph input shows, nor, during backward, that of a
forward result. Such a value keeps its settled form beside the one it shows, and ops read that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from tshard._torch import autograd, subclass
from tshard.comm.mesh import Mesh
from tshard.compiling import sizes
from tshard.compiling.sizes import Sizes, Untraceable
from tshard.compiling.transfer import Held, copy_of, move, transfer
from tshard.core.tensor import ShardedTensor, mesh_in
from tshard.core.value import overlaps_itself
from tshard.propagation.placements import REPLICATE
from tshard.propagation.spec import Spec

Function = Callable[[Tensor], Tensor]


class Traced:
    is_traced = True
    anchor = pending = None  # Read by code that also serves eager values.
    mirror: Mirror | None = None
    deferred: object = None  # What the shard was built from, if a reader may prefer that.
    scattered: tuple[int, Held] | None = None  # The last reduce-scatter, after its version.

    # Of roots only.
    version = 0
    has_eager_mirrors = False

    def __init__(self, held: Held, strides: Sizes | None = None, is_input: bool = False) -> None:
        self.shown = self.now = held
        self.strides = sizes.dense_strides(held.shape, held.spec) if strides is None else strides
        self.born = None if is_input else autograd.backward_pass_id()
        self.base: Traced | None = None  # The root, unless this is one.
        self.views: list[tuple[Traced, Traced, Function]] = []  # To redo when the root settles.

    @property
    def root(self) -> Traced:
        return self.base or self

    @property
    def spec(self) -> Spec:
        return self.shown.spec

    @property
    def local(self) -> Tensor:
        return self.shown.shard

    def view(self, held: Held, strides: Sizes, redo: Function) -> Traced:
        """A value whose shard is `redo` of this one's."""
        view = Traced(held, strides, is_input=self.born is None)
        view.base, view.mirror = self.root, self.mirror
        if self.now.spec.partial_axes:
            self.root.views.append((view, self, redo))
        return view

    def mirrored(self, spec: Spec, flip: Function | None = None) -> Traced:
        """An alias in another layout. `flip` changes the values, and is its own inverse."""
        mirror = Mirror(self, spec, flip)
        alias = Traced(mirror.held, self.strides)
        alias.base, alias.mirror = self.root, mirror
        return alias

    def lifted(self, mesh: Mesh, to_write: bool = False) -> Traced:
        """A value on a slice of `mesh`, seen as replicated along the other axes."""
        spec, shape, shard = (settled(self) if to_write else self.freshen()).now
        own = dict(zip(mesh_in(spec).axes_within(mesh) or (), spec.placements, strict=True))
        wider = spec.replace(mesh=mesh, placements=[own.get(axis, REPLICATE) for axis in mesh.axes])
        if spec.partial_axes:  # Settling counts axes on one mesh, so the two cannot share a root.
            return Traced(copy_of(Held(wider, shape, shard), wider))
        return self.view(Held(wider, shape, shard), self.strides, lambda shard: shard)

    def freshen(self) -> Traced:
        if self.mirror is not None:
            self.mirror.refresh()
        return self

    def become(self, held: Held) -> None:
        self.now, self.scattered = held, None
        if self.born == autograd.backward_pass_id():
            self.shown = held

    def note_write(self) -> None:
        """Call after changing `now` in place."""
        root, written = self.root, self
        if root.has_eager_mirrors:
            raise Untraceable(
                f"a write to the input {root.spec}, which has an alias in another layout",
                "clone() the view that needed communication, or write outside the function",
            )
        root.version, self.deferred = root.version + 1, None
        while (mirror := written.mirror) is not None:
            mirror.write_back()
            written = mirror.source
        if root.now is not root.shown:
            root.shown.shard.copy_(move(root.now, root.shown.spec).shard)


class Mirror:
    """A copy of `source` in another layout. Stale reads refresh it, and writes go back."""

    def __init__(self, source: Traced, spec: Spec, flip: Function | None) -> None:
        self.source, self.flip, self.version = source, flip, source.root.version
        self.held = self._convert(source.now, spec)

    def _convert(self, held: Held, target: Spec) -> Held:
        moved = copy_of(held, target)
        return moved._replace(shard=self.flip(moved.shard)) if self.flip else moved

    def refresh(self) -> None:
        if self.version != self.source.root.version:
            self.held.shard.copy_(self._convert(self.source.freshen().now, self.held.spec).shard)
            self.version = self.source.root.version

    def write_back(self) -> None:
        source = self.source.now
        self.version += 1
        if self.version != self.source.root.version or overlaps_itself(source.spec):
            raise Untraceable(
                f"a write to overlapping views of {source.spec} that needed communication",
                "clone() the view first",
            )
        source.shard.copy_(self._convert(self.held, source.spec).shard)


def settle(requests: Iterable[tuple[Traced, tuple[int, ...]]]) -> None:
    """Carry out pending reductions along some axes, once, for all aliases of each value."""
    wanted: dict[Traced, set[int]] = {}
    for value, axes in requests:
        wanted.setdefault(value.root, set()).update(axes)
    targets = [root.now.spec.replicated(tuple(axes)) for root, axes in wanted.items()]
    for root, held in zip(wanted, transfer([root.now for root in wanted], targets), strict=True):
        root.become(held)
        for view, viewed, redo in root.views:
            spec = view.now.spec.replicated(tuple(wanted[root]))
            view.become(Held(spec, view.now.shape, redo(viewed.now.shard)))
        if not held.spec.partial_axes:
            root.views = []


def settled(value: Traced) -> Traced:
    if value.freshen().now.spec.partial_axes:
        settle([(value, value.now.spec.partial_axes)])
    return value


def value_of(tensor: Tensor) -> Traced:
    value = tensor._value  # type: ignore[attr-defined]
    if not isinstance(value, Traced):
        raise Untraceable(
            f"an op on {value.spec}, which torch did not trace as an input",
            "pass it as an argument",
        )
    return value


def wrap(value: Traced, base: Tensor | None = None) -> ShardedTensor:
    """An alias of `base` is an inference tensor only if that is."""
    from tshard.compiling.dispatch import dispatch  # It builds on this module.

    if base is not None and base.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(base.is_inference()):
            return wrap(value)
    spec, shape, shard = value.shown
    tensor = subclass.make_wrapper(
        ShardedTensor, shape, value.strides, None, None, spec.dtype, torch.strided, shard.device
    )
    # Torch looks this up on the instance, so eager tensors pay nothing for the choice.
    vars(tensor).update(_value=value, _has_gradient_hook=True, __torch_dispatch__=dispatch)
    return tensor


def whole(tensor: Tensor, mesh: Mesh, is_parameter: bool = False) -> Held:
    """A plain tensor, which counts as replicated."""
    shape, strides = sizes.hints(tensor.shape), sizes.hints(tensor.stride())
    spec = Spec(mesh, shape, None, tensor.dtype, strides, is_parameter)
    return Held(spec, tuple(tensor.shape), tensor)
