"""Files name a tensor as the bare model does, whatever wrappers are around its modules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from tshard._torch import state_dicts

_T = TypeVar("_T")


def plain_name(name: str) -> str:
    """The name without the parts that `torch.compile` and `checkpoint_wrapper` add."""
    added = state_dicts.wrapper_attributes()
    return ".".join(part for part in name.split(".") if part not in added)


def by_plain_name(items: Mapping[str, _T]) -> dict[str, _T]:
    return {plain_name(name): item for name, item in items.items()}


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers. Its own submodules may still be wrapped."""
    for name, child in module.named_children():
        if name in state_dicts.wrapper_attributes():
            return unwrapped(child)
    return module
