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
    seen: dict[int, object] = {}

    def visit(tree: object, depth: int) -> object:
        items, structure = pytree.tree_flatten(tree)
        new = [change(i) if isinstance(i, Tensor) else visit_object(i, depth) for i in items]
        is_same = all(one is other for one, other in zip(items, new, strict=True))
        return tree if is_same else pytree.tree_unflatten(new, structure)

    def visit_object(item: object, depth: int) -> object:
        if depth and id(item) not in seen and not isinstance(item, _NO_RESULTS):
            seen[id(item)] = item
            for name, member in _attributes_of(item).items():
                if (new := visit(member, depth - 1)) is not member:
                    object.__setattr__(item, name, new)  # It may be frozen.
            if isinstance(item, (dict, list)):  # A subclass of the user's.
                for key in [*item] if isinstance(item, dict) else range(len(item)):
                    item[key] = visit(item[key], depth - 1)
        return item

    return visit(output, _DEPTH)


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
