"""Finding and replacing the tensors in whatever a model returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from types import FunctionType, MethodType, ModuleType

from torch import Tensor, nn

from tshard._torch.subclass import pytree

_DEPTH = 4  # Of objects within objects. Containers do not count.
_NO_RESULTS = Tensor, nn.Module, type, FunctionType, MethodType, ModuleType


def map_tensors(change: Callable[[Tensor], Tensor], output: object) -> object:
    """The output with `change` applied. Objects that torch's pytree cannot rebuild are changed."""
    return _Walk(change).visit(output, _DEPTH)


class _Walk:
    """It makes no reference cycle, which would keep a step's logits until the collector runs."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        self._change = change
        self._seen: dict[int, object] = {}

    def visit(self, tree: object, depth: int) -> object:
        items, structure = pytree.tree_flatten(tree)
        new = [self._change(i) if isinstance(i, Tensor) else self._object(i, depth) for i in items]
        is_same = all(one is other for one, other in zip(items, new, strict=True))
        items.clear()  # Torch's flattening leaves this list in a cycle.
        return tree if is_same else pytree.tree_unflatten(new, structure)

    def _object(self, item: object, depth: int) -> object:
        if depth and id(item) not in self._seen and not isinstance(item, _NO_RESULTS):
            self._seen[id(item)] = item
            for name, member in _attributes_of(item).items():
                if (new := self.visit(member, depth - 1)) is not member:
                    object.__setattr__(item, name, new)  # It may be frozen.
            if isinstance(item, (dict, list)):  # A subclass of the user's.
                for key in [*item] if isinstance(item, dict) else range(len(item)):
                    item[key] = self.visit(item[key], depth - 1)
        return item


def tensors_in(tree: object) -> list[Tensor]:
    found = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def _attributes_of(item: object) -> dict[str, object]:
    if is_dataclass(item):  # It may have slots.
        return {field.name: getattr(item, field.name, None) for field in fields(item)}
    return dict(getattr(item, "__dict__", {}))
