"""What a sharded tensor holds while it is traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from tshard._torch import autograd, dynamo
from tshard.comm.mesh import Mesh
from tshard.compiling.inputs import Input
from tshard.core.tensor import ShardedTensor
from tshard.core.value import Maker, Value, spec_after
from tshard.events import Cause
from tshard.propagation.schemas import Op
from tshard.propagation.spec import Spec
from tshard.transfer import sizes
from tshard.transfer.sizes import Sizes, Untraceable
from tshard.transfer.traced import Held, transfer

Redo = Callable[[Tensor], Tensor]


class ViewOp(NamedTuple):
    """One step from a tensor to a view of it."""

    op: Op
    args: tuple[Any, ...]  # Without the tensor.
    result: int  # Among the op's results.


class Traced(Value):
    """A value whose shard is fake, and whose sizes may be symbolic. Its spec has the example's.

    Torch runs the program several times, and expects the same layouts at the graph's edges each
    time. So settling never changes the layout that a graph input shows, nor, during backward, that
    of a forward result. Ops read `spec` and `local`, while torch and the user see `shown()`.

    Torch also looks at shards while it is not recording, so nothing here is lazy.
    """

    is_traced = needs_refresh = True
    input: Input | None = None  # Of a root that the graph is given.
    signature: object = None  # Of the same: how torch described it.
    as_given: tuple[Sizes, Sizes] | None = None  # Likewise: the shape and strides that torch gave.
    path: tuple[ViewOp, ...] = ()  # From the root.

    def __init__(
        self, spec: Spec, local: Tensor, shape: Sizes, strides: Sizes | None = None
    ) -> None:
        super().__init__(spec, local)
        dynamo.guard_as_recording_would(local)
        self._shape = sizes.conformed(spec, shape)
        self._strides = sizes.dense_strides(self._shape, spec) if strides is None else strides
        self._strides = dynamo.plain_if_constant(self._strides)
        self._shown = spec, local
        self.born: int | None = autograd.backward_pass_id()  # None for inputs and their views.
        self._views: list[tuple[Traced, Traced, Redo]] = []  # To redo when the root settles.
        self.outputs: WeakValueDictionary[int, ShardedTensor] = (
            WeakValueDictionary()
        )  # See outputs.py.

    @property
    def origin(self) -> Traced:
        """The root, which may be this value."""
        return traced(self.root or self)

    @property
    def shape(self) -> Sizes:
        return self._shape

    @property
    def strides(self) -> Sizes:
        return self._strides

    @property
    def maker(self) -> Maker:
        shape, strides, example = self._shape, self._strides, self.spec.strides
        return lambda spec, local: Traced(
            spec, local, shape, strides if spec.strides == example else None
        )

    def maker_for(self, shape: Sequence[int]) -> Maker:
        return lambda spec, local: Traced(spec, local, tuple(shape))

    @classmethod
    def whole(cls, tensor: Tensor, mesh: Mesh, is_parameter: bool = False) -> Traced:
        shape, strides = sizes.hints(tensor.shape), sizes.hints(tensor.stride())
        spec = Spec(mesh, shape, None, tensor.dtype, strides, is_parameter)
        return Traced(spec, tensor, tuple(tensor.shape), tensor.stride())

    @staticmethod
    def fit(local: Tensor, spec: Spec) -> Tensor:
        return sizes.fit(local, spec)

    @staticmethod
    def transfer(
        values: Sequence[Value],
        targets: Sequence[Spec],
        cause: Cause,
        borrow: bool = False,
        donate: bool = False,
    ) -> list[Tensor]:
        moved = transfer([Held(value.spec, value.shape, value.local) for value in values], targets)
        if borrow or donate:
            return [held.shard for held in moved]
        # The compiler drops a clone that nothing needs.
        return [sizes.fit(held.shard.clone(), held.spec) for held in moved]

    def shown(self) -> tuple[Spec, Tensor]:
        return self._shown

    def lend(self, wrapper: Tensor) -> Tensor:
        return self._shown[1].view_as(self._shown[1])

    def freshen(self) -> Traced:
        if self.origin.input is not None:
            self.origin.input.read()
        return self

    def hold(self, spec: Spec, local: Tensor) -> None:
        old = self.spec.placements
        if self.born != autograd.backward_pass_id():
            self.terms = self._shown
        self._show(spec, local)
        for view, viewed, redo in self._views:
            view._show(spec_after(view.spec, old, spec), redo(viewed.local))
        if not spec.partial_axes:
            self._views = []

    def _show(self, spec: Spec, local: Tensor) -> None:
        self.spec, self.local, self.scattered = spec, local, None
        if self.born == autograd.backward_pass_id():
            self._shown = spec, local

    def view(self, spec: Spec, local: Tensor, offset: int) -> Traced:
        view = Traced(spec, local, self._shape, self._strides)
        return self.adopt(view, offset, lambda shard: shard)

    def adopt(self, view: Traced, offset: int, redo: Redo) -> Traced:
        """Make a new value a view of this one. Its shard is `redo` of this one's."""
        root = self.origin
        view.root, view.offset, view.path = root, offset, self.path
        view.born = None if self.born is None else view.born
        if self.is_mirror:
            view.follow(root, self.flips)
        elif self.spec.partial_axes:
            root._views.append((view, self, redo))
        return view


def traced(value: Value) -> Traced:
    if not isinstance(value, Traced):
        raise Untraceable(
            f"an op on {value.spec}, which torch did not trace as an input",
            "pass it as an argument",
        )
    return value
