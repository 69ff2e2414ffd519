"""Modules' initialisers and hooks, and the keys of nested state dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from tshard._torch import compat


def flatten(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A nested state dict by the keys that a checkpoint gives it, and each key's path."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    return flatten_state_dict(state)


def unflatten(flat: dict[str, Any], paths: dict[str, Any]) -> dict[str, Any]:
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict(flat, paths)


def reset_parameters(module: torch.nn.Module) -> None:
    """Torch's attention and transformer modules hide this method."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is not None:
        reset()


def forward_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The tables of a module's hooks before and after forward."""
    return [module._forward_pre_hooks, module._forward_hooks]


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """Where a module looks its parameters up. Writing here runs no hook and no check."""
    return module._parameters


def run_first(module: torch.nn.Module, hook: Callable[..., object]) -> RemovableHandle:
    """Register a hook, which takes keyword arguments, ahead of a module's others."""
    handle = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    compat.insert_in_own_order(module._forward_pre_hooks)
    return handle
