"""Changing what a tensor object holds, and what torch's own classes offer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tshard._torch import dynamo

_data = vars(torch._C.TensorBase)["data"]
_HOOK_TABLES = "_backward_hooks", "_post_accumulate_grad_hooks"


def move_into(target: Tensor, source: Tensor, kind: type[Tensor]) -> None:
    """Make a leaf a `kind` that holds what `source` did. It keeps its hooks and their handles.

    Unlike `torch.utils.swap_tensors`, this allows weak references and graphs that are still alive.
    """
    requires_grad, grad_dtype = target.requires_grad, target.grad_dtype
    has_own_grad_dtype = grad_dtype is not target.dtype
    target.__class__, source.__class__ = kind, Tensor
    torch._C._swap_tensor_impl(target, source)
    if requires_grad:
        source._backward_hooks = {0: _too_late}
    target.requires_grad = requires_grad
    if has_own_grad_dtype:
        target.grad_dtype = grad_dtype
    for name in _HOOK_TABLES:
        if (table := getattr(target, name)) is not None:
            setattr(target, name, table)


def _too_late(gradient: Tensor) -> NoReturn:
    raise RuntimeError("a tensor was sharded between forward and backward; run forward again")


def remove_hook(tensor: Tensor, hook: Callable[..., object]) -> None:
    table = tensor._backward_hooks or {}
    for key in [key for key, known in table.items() if known is hook]:
        del table[key]


# By the id of a storage: what `.data` has given out of it, or None for an assignment to `.data`.
# A write through such an alias shows in its own version counter, and in no other.
data_aliases: dict[int, list[Tensor | None]] = {}


storage_id: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]


def _note_alias(tensor: Tensor, alias: Tensor | None) -> None:
    if not hasattr(tensor, "__tensor_flatten__") and torch._C._has_storage(tensor):
        aliases = data_aliases.get(storage_id(tensor))
        if aliases is not None:
            aliases.append(alias)


class _DataProperty(property):
    __name__ = "data"  # By which a TorchFunctionMode tells properties apart.


def intercept_data(kind: type[Tensor], take: Callable[[Tensor, Tensor], None]) -> None:
    """Fill `data_aliases`, and have `plain.data = other` call `take` if `other` is a `kind`."""

    def get_data(tensor: Tensor) -> Tensor:
        alias: Tensor = _data.__get__(tensor)
        if data_aliases:
            _note_alias(tensor, alias)
        return alias

    def set_data(tensor: Tensor, other: Tensor) -> None:
        if isinstance(other, kind) and tensor.is_leaf:
            take(tensor, other)
            return
        if data_aliases:
            _note_alias(tensor, None)
        _data.__set__(tensor, other)

    dynamo.never_compile_alone(get_data)
    dynamo.never_compile_alone(set_data)
    Tensor.data = _DataProperty(get_data, set_data, _data.__delete__)  # type: ignore[assignment]


def add_base_to_tensor(mixin: type) -> None:
    """Dynamo takes every name in `Tensor`'s own dict to exist on each tensor, but not a base's."""
    Tensor.__bases__ = (*Tensor.__bases__, mixin)


def on_loading_optimizer_state(convert: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Pass each tensor that any optimizer loads through `convert(tensor, parameter)`."""
    cast = Optimizer._process_value_according_to_param_policy

    def converted(parameter: Tensor, value: Tensor, *args: object) -> Tensor:
        return cast(parameter, convert(value, parameter), *args)  # type: ignore[arg-type]

    Optimizer._process_value_according_to_param_policy = staticmethod(converted)  # type: ignore[assignment]


def before_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """`register_load_state_dict_pre_hook`, unless the module has this one."""
    known = (getattr(each, "hook", None) for each in module._load_state_dict_pre_hooks.values())
    if hook not in known:
        module.register_load_state_dict_pre_hook(hook)


def before_fully_sharding(check: Callable[[list[Tensor]], None]) -> None:
    """Show `check` each group of parameters that FSDP2 is about to take."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    usual: Callable[..., None] = FSDPParamGroup.__init__

    def start(group: object, params: list[Tensor], *args: object, **kwargs: object) -> None:
        check(params)
        usual(group, params, *args, **kwargs)

    FSDPParamGroup.__init__ = start  # type: ignore[assignment, method-assign]


def is_saved_in_state_dict(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def call_module(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Its hooks and its forward, past anything that stands in for them on the instance."""
    return nn.Module._call_impl(module, *args, **kwargs)


# Where an instance can hold what runs around its hooks. `Module.compile` fills the second.
CALL_SLOT, COMPILED_CALL_SLOT = "_call_impl", "_compiled_call_impl"


def is_inside_module() -> bool:
    """Whether a module is being called on this thread."""
    call = nn.Module._call_impl.__code__
    return any(frame.f_code is call for frame, _ in walk_stack(sys._getframe()))


def has_running_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats


def cast_inputs(tree: object, dtype: torch.dtype) -> object:
    """A copy with its floats cast, in just the containers that FSDP2 looks into."""
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None
