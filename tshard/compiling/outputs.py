"""Outputs that share memory with an input, or with each other, do so after the call too.

Torch finds such outputs by asking for their storages. Views of an input, and views that need a
gradient, it makes again from their base with `as_strided`: the offset that it passes there is a
`Replay` of the real view ops. The rest it leaves apart, and they become mirrors of one new root.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import SymInt, Tensor

from tshard._torch import dynamo
from tshard.comm.mesh import mesh_in
from tshard.compiling.value import Traced, ViewOp, traced
from tshard.core import mirrors
from tshard.core.tensor import ShardedTensor
from tshard.core.value import Flip, Value, settled
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.schemas import SHAPED_VIEWS
from tshard.propagation.spec import Spec
from tshard.transfer import sizes


class _Size:
    """A symbolic argument: `shift` more than a size of the base, or of the final view."""

    def __init__(self, place: int, shift: int) -> None:
        self.place, self.shift = place, shift


class Steps(NamedTuple):
    """From a base of this dtype to a view: each `ViewOp`, with its op by name."""

    dtype: torch.dtype
    ops: tuple[tuple[str, tuple[object, ...], int], ...]


class Sibling(NamedTuple):
    """Where an output lies in the memory that it shares with others."""

    group: str
    member: int
    offset: int
    flips: tuple[Flip, ...]


def same_place(dtype: torch.dtype) -> Steps:
    """For an output like `x.detach()`, which torch would look for at the start of x's root."""
    return Steps(dtype, (("alias.default", (), 0),))


def note_asked(tensor: ShardedTensor) -> None:
    traced(tensor._value).origin.outputs[id(tensor)] = tensor


def describe(tensor: ShardedTensor) -> tuple[Steps | None, Sibling | None]:
    """How to make an output again from its base, or else how it lies among the others."""
    value = traced(tensor._value)
    root = value.origin
    asked = list(root.outputs.values())
    if root.input is not None:
        return _steps(value, root) if id(tensor) in root.outputs and value.path else None, None
    if len(asked) < 2:
        return None, None
    if (base := _regenerated_from(tensor)) is not None:
        return _steps(value, traced(base._value)) if id(tensor) in root.outputs else None, None
    kept = {id(each): each for each in (_either(_regenerated_from(t), t) for t in asked)}
    others = [traced(t._value) for key, t in kept.items() if key != id(tensor)]
    if id(tensor) not in kept or all(_are_apart(value, other) for other in others):
        return None, None
    group = vars(root).setdefault("group", uuid.uuid4().hex)
    return None, Sibling(
        group, list(kept).index(id(tensor)), sizes.fixed(value.offset), value.flips
    )


def _either(first: ShardedTensor | None, second: ShardedTensor) -> ShardedTensor:
    return second if first is None else first


def _regenerated_from(tensor: Tensor) -> ShardedTensor | None:
    base = tensor._base
    is_tracked = tensor.requires_grad and base is not None and base.requires_grad
    return base if is_tracked and isinstance(base, ShardedTensor) else None


def _are_apart(one: Traced, other: Traced) -> bool:
    """Whether they come from different pieces of one `split` or `unbind`."""
    for first, second in zip(one.path, other.path, strict=False):
        if first is not second:
            return first.args is second.args and first.result != second.result
    return False


def _steps(view: Traced, base: Traced) -> Steps:
    known = [*base.shape, *view.shape]

    def portable(number: SymInt) -> _Size | int | None:
        for place, size in enumerate(known):
            if isinstance(size, SymInt) and dynamo.is_constant(shift := number - size):
                return _Size(place, sizes.hint(shift))
        return None

    def arguments(step: ViewOp) -> tuple[object, ...]:
        unknown = [n for n in leaves(step.args, SymInt) if portable(n) is None]
        is_inferred = step.op in SHAPED_VIEWS and view.spec.numel
        if is_inferred and len(unknown) == 1 and -1 not in sizes.hints(step.args[0]):
            return tuple(map_leaves(lambda n: portable(n) or -1, step.args, SymInt))
        return tuple(map_leaves(lambda n: portable(n) or sizes.fixed(n), step.args, SymInt))

    path = view.path[len(base.path) :]
    return Steps(base.spec.dtype, tuple((s.op.__name__, arguments(s), s.result) for s in path))


class Replay(int):
    """The storage offset of an output that torch is about to make again from its base."""

    steps: Steps

    def __radd__(self, offset_of_base: int) -> Replay:
        """Torch 2.14 adds it. The steps start from the base, wherever that lies."""
        return self

    def on(self, base: Tensor, shape: Sequence[int]) -> Tensor:
        if base.is_complex() != self.steps.dtype.is_complex:  # Torch has converted it.
            base = torch.view_as_real(base) if base.is_complex() else torch.view_as_complex(base)
        known = [*base.shape, *shape]
        for name, args, index in self.steps.ops:
            op = attrgetter(name)(torch.ops.aten)
            result = op(base, *map_leaves(lambda n: known[n.place] + n.shift, args, _Size))
            base = result if isinstance(result, Tensor) else result[index]
        return base


def offer_replay(tensor: ShardedTensor, steps: Steps) -> None:
    offset = Replay(tensor.storage_offset())
    offset.steps = steps
    vars(tensor)["storage_offset"] = lambda: offset


class _SharedMemory:
    """Stands for a root that no graph returned. It is put together at the first write."""

    def __init__(self) -> None:
        self.parts: dict[int, Value] = {}  # Copies of the values, which do not refer to the root.

    def __call__(self) -> Tensor:
        first = next(iter(self.parts.values()))
        memory = first.local.new_zeros(self.size(), dtype=torch.uint8)
        for part in self.parts.values():
            memory = mirrors.written_into(memory, part, "joining a graph's outputs")
        return memory.view(torch.uint8)

    def size(self) -> int:
        ends = [
            (p.offset + mirrors.memory_size(p)) * p.spec.dtype.itemsize for p in self.parts.values()
        ]
        return max(ends) + -max(ends) % mirrors.WIDEST_ITEM


_latest: weakref.WeakValueDictionary[str, Value] = weakref.WeakValueDictionary()  # By group.


def join_siblings(value: Value, sibling: Sibling) -> None:
    """Called for each output of a group in turn. A member that comes again starts a new call."""
    value, root = settled(value), _latest.get(sibling.group)
    memory = root.pending if root else None
    known = memory.parts.get(sibling.member) if isinstance(memory, _SharedMemory) else None
    is_next_call = known is not None and known.local is not value.local
    if root is None or not isinstance(memory, _SharedMemory) or is_next_call:
        memory = _SharedMemory()
        root = _latest[sibling.group] = Value.later(value.spec, value.local, memory)
        mirrors.mirrors_of(root)
    part = memory.parts[sibling.member] = Value(value.spec, value.local)
    part.offset = value.offset = sibling.offset
    part.flips = sibling.flips
    root.spec = Spec(mesh_in(value.spec), (memory.size(),), None, torch.uint8)
    value.follow(root, sibling.flips)
