"""Plans and files name a tensor as the bare model does, whatever wrappers are around it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from tshard._torch import state_dicts

_T = TypeVar("_T")


class DataParallelWrapper:
    """Marks tshard's `DistributedDataParallel`."""

    module: nn.Module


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
    return unwrapped(module.module) if isinstance(module, DataParallelWrapper) else module


def outermost_wrappers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each submodule, what stands in its place: the last wrapper around it, or itself."""
    found: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        found.setdefault(module, module)
        for name, child in module.named_children():
            if name in state_dicts.wrapper_attributes() and module is not model:
                found[child] = found[module]
    return found
