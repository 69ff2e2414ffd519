"""Modules' initialisers and hooks, and the keys of nested state dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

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


def all_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [*forward_hooks(module), module._backward_pre_hooks, module._backward_hooks]


def global_hooks() -> list[dict[int, Any]]:
    """The tables of the hooks that run for every module."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def only_tracks_modules(hook: object) -> bool:
    """Whether it is one by which tools such as `FlopCounterMode` tell which module is running."""
    return isinstance(getattr(hook, "__self__", None), ModuleTracker)


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def hook_table_names() -> tuple[str, str]:
    """The attributes that hold `forward_hooks`."""
    return "_forward_pre_hooks", "_forward_hooks"


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """Where a module looks its parameters up. Writing here runs no hook and no check."""
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def run_first(module: torch.nn.Module, hook: Callable[..., object]) -> RemovableHandle:
    """Register a hook, which takes keyword arguments, ahead of a module's others."""
    handle = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    compat.insert_in_own_order(module._forward_pre_hooks)
    return handle


def wrapper_attributes() -> tuple[str, str]:
    """The names under which `torch.compile` and `checkpoint_wrapper` hold the module they wrap.

    These are the parts that torch's `get_state_dict` drops. Its own function for that needs the
    wrapped model at hand, and misses a compiled module inside a checkpoint wrapper.
    """
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

    return "_orig_mod", checkpoint_wrapper._CHECKPOINT_WRAPPED_MODULE


def module_versions(state: dict[str, Any]) -> dict[str, Any]:
    """The table in which a module's state dict notes each submodule's version, by its name."""
    return getattr(state, "_metadata", {})


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """What a tensor subclass such as torchao's is made of. A plain tensor has nothing."""
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    if not is_traceable_wrapper_subclass(tensor):
        return {}
    names: list[str] = tensor.__tensor_flatten__()[0]
    return {name: getattr(tensor, name) for name in names}


def maker_like(tensor: Any) -> Callable[[dict[str, Any]], torch.Tensor]:
    """Makes a tensor of the same subclass and settings from others. It holds none of this one's."""
    make, (_, settings) = type(tensor).__tensor_unflatten__, tensor.__tensor_flatten__()
    shape, strides = tensor.shape, tensor.stride()
    return lambda inner: make(inner, settings, shape, strides)
