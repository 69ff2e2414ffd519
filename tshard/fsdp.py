"""FSDP2's names, with torch's arguments. A program moves to tshard by this import alone.

These are fronts: `fully_shard` asks for what `shard_module(local_batch=..., fully_shard=...)` does,
and the methods of `FSDPModule` set options in that call's state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from tshard._torch import objects
from tshard.comm.mesh import mesh_of
from tshard.parallel.fsdp import hooks
from tshard.parallel.fsdp.options import Unit
from tshard.parallel.fsdp.param_groups import can_run
from tshard.parallel.fsdp.scheduler import FSDPScheduler
from tshard.parallel.sharding import Request, shard
from tshard.parallel.spanning import spanning_mesh
from tshard.parallel.state import ModelState, owner_of

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "UnshardHandle",
    "fully_shard",
    "register_fsdp_forward_method",
]

_M = TypeVar("_M", bound=nn.Module | list[nn.Module])
_NO_CASTS, _NO_OFFLOAD = MixedPrecisionPolicy(), OffloadPolicy()


def fully_shard(
    module: _M,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = _NO_CASTS,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: object = None,
) -> _M:
    """Shard a module's parameters as FSDP2 does, and make it an `FSDPModule`.

    Call it on each layer, and then on the model. All ranks take the first one's values.

    Args:
        module: Its parameters, but for those of earlier calls, are gathered together. Each module
            of a list is gathered by itself.
        mesh: Weights are split along its last axis, and replicated along a second one (HSDP). By
            default it has all ranks. Weights may be tensor parallel on another slice of its mesh.
        reshard_after_forward: If false, the gathered weights stay until backward. The outermost
            module's always do.
        shard_placement_fn: Gives a parameter's `Shard`, or None for dim 0.
        mp_policy: Torch's `MixedPrecisionPolicy`, with all its flags.
        offload_policy: Torch's `CPUOffloadPolicy` keeps shards and gradients on the host.
        ignored_params: Must be empty.
        dp_mesh_dims: Must be None.

    Returns:
        The same module.

    Raises:
        NotImplementedError: It names an argument that tshard cannot honour.
        ValueError: The module cannot be called, or has been given to `fully_shard` before.

    Example:
        ```py
        from tshard.fsdp import MixedPrecisionPolicy, fully_shard

        for module in (*model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        ```
    """
    modules = [module] if isinstance(module, nn.Module) else module
    for each in modules:
        if isinstance(each, FSDPModule) or not can_run(each):
            reason = "it was sharded before" if can_run(each) else "it has no forward"
            raise ValueError(f"fully_shard cannot take this {type(each).__name__}: {reason}")
    mesh = _mesh_of_all_ranks() if mesh is None else mesh
    if mesh_of(mesh).ndim > 2:
        raise ValueError(f"fully_shard takes a mesh of one or two axes, not a {mesh_of(mesh)}")
    is_flag = reshard_after_forward is None or isinstance(reshard_after_forward, bool)
    refused = {
        "ignored_params": ignored_params,
        "dp_mesh_dims": dp_mesh_dims,
        "param_dtype_override_fn": getattr(mp_policy, "param_dtype_override_fn", None),
        "pin_memory=False": not getattr(offload_policy, "pin_memory", True)
        and mesh.device_type != "cpu",
        "a number as reshard_after_forward": not is_flag
        and reshard_after_forward not in (1, mesh.shape[-1]),
    }
    for name, is_given in refused.items():
        if is_given:
            raise NotImplementedError(f"tshard's fully_shard cannot honour {name}; leave it out")
    reshards = reshard_after_forward is not False if is_flag else reshard_after_forward != 1
    offload = isinstance(offload_policy, CPUOffloadPolicy)
    for each in modules:
        whole, axes = spanning_mesh("fully_shard", each, mesh)
        dtypes = mp_policy.param_dtype, mp_policy.reduce_dtype
        unit = Unit(*dtypes, reshards, offload, casts_at_weights=False)
        split_dim = partial(_split_dim, shard_placement_fn)
        shard(each, mesh_of(whole), Request(unit, axes, axes[-1:], blocks=(), split_dim=split_dim))
        if mp_policy.cast_forward_inputs and mp_policy.param_dtype:
            cast = partial(_cast_inputs, mp_policy.param_dtype)
            each.register_forward_pre_hook(cast, with_kwargs=True)
        if mp_policy.output_dtype:
            each.register_forward_hook(partial(_cast_output, mp_policy.output_dtype))
        vars(each)["_tshard_policy"] = mp_policy
        kind: type = type(each)
        each.__class__ = _fsdp_class(kind)
    return module


def _mesh_of_all_ranks() -> DeviceMesh:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_type = "cpu" if accelerator is None else accelerator.type
    if not dist.is_initialized():
        dist.init_process_group()
    return init_device_mesh(device_type, (dist.get_world_size(),))


def _split_dim(choose: Callable[[Any], Any] | None, parameter: Tensor) -> int:
    placement = choose(parameter) if choose else None
    if placement is not None and not hasattr(placement, "dim"):
        raise NotImplementedError(
            f"tshard's fully_shard takes a Shard or None from shard_placement_fn, not {placement!r}"
        )
    return 0 if placement is None else int(placement.dim) % max(parameter.ndim, 1)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: object, kwargs: object) -> Any:
    return objects.cast_inputs((args, kwargs), dtype)


def _cast_output(dtype: torch.dtype, module: nn.Module, args: object, output: object) -> object:
    return objects.cast_inputs(output, dtype)


@cache
def _fsdp_class(kind: type) -> Any:
    """It keeps the name, which transformers and diffusers write into their configs."""
    members = {"__module__": kind.__module__, "_plain_class": kind}
    return type(kind.__name__, (FSDPModule, kind), members)


def _blank_module(kind: type) -> object:
    return object.__new__(_fsdp_class(kind))


def _state_of(module: Any) -> ModelState:
    state = owner_of(module)
    if state is None or module not in state.units:
        raise RuntimeError(
            f"this {type(module).__name__} has lost the options that fully_shard gave it, since "
            "its model was sharded again"
        )
    return state


def _units_of(module: Any, recurse: bool) -> list[Unit]:
    units = _state_of(module).units
    return [units[each] for each in (module.modules() if recurse else [module]) if each in units]


def _scheduler_of(module: Any) -> FSDPScheduler:
    scheduler = _state_of(module).scheduler()
    assert scheduler is not None
    return scheduler


def _without_effect(name: str, reason: str) -> Callable[..., None]:
    def method(self: FSDPModule, *args: object, **kwargs: object) -> None:
        _state_of(self)

    method.__name__, method.__doc__ = name, f"Has no effect: {reason}."
    return method


class UnshardHandle:
    """What `unshard(async_op=True)` returns."""

    def __init__(self, module: FSDPModule) -> None:
        self._module = module

    def wait(self) -> None:
        """Wait for the weights, and give them to the module."""
        self._module.unshard()


class FSDPModule:
    """A module that was given to `fully_shard`. Torch's other methods raise `NotImplementedError`.

    Example:
        ```py
        for index, batch in enumerate(micro_batches):
            model.set_requires_gradient_sync(index == len(micro_batches) - 1)
            model(batch).sum().backward()
        ```
    """

    _plain_class: type[nn.Module]

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """Slicing a `Sequential` calls its class, and must give a module like any other."""
        return cls._plain_class(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickle could not find the class, which was made at run time."""
        return _blank_module, (self._plain_class,), self.__getstate__()

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather this module's own weights, which it then holds until `reshard` or a forward."""
        scheduler = _scheduler_of(self)
        if group := scheduler.group_of(self):  # type: ignore[arg-type]
            scheduler.unshard(group, waits=not async_op)
        return UnshardHandle(self) if async_op else None

    def reshard(self) -> None:
        """Free this module's gathered weights. What was written to them is kept."""
        scheduler = _scheduler_of(self)
        if group := scheduler.group_of(self):  # type: ignore[arg-type]
            scheduler.reshard(group)

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """If false, backward leaves the gradients unsummed, at their whole size."""
        for unit in _units_of(self, recurse):
            unit.syncs_gradients = requires_gradient_sync
        is_synced = any(unit.syncs_gradients for unit in _state_of(self).units.values())
        _scheduler_of(self).may_hold_gradients = not is_synced

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Change that argument of `fully_shard`."""
        for unit in _units_of(self, recurse):
            unit.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """If false, gathered weights stay for the next forward, unless they change."""
        for unit in _units_of(self, recurse):
            unit.reshard_after_backward = reshard_after_backward

    def set_modules_to_forward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Gather these as this module's forward begins, beside the one that is expected next."""
        _units_of(self, False)[0].forward_prefetch = _checked(modules)

    def set_modules_to_backward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Gather these as this module's backward begins, beside the one that comes next."""
        _units_of(self, False)[0].backward_prefetch = _checked(modules)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide the sum of this module's own gradients by this, and not by the number of ranks."""
        _units_of(self, False)[0].divide_factor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Only true is honoured where it matters, under HSDP."""
        if not requires_all_reduce and len(_state_of(self).options.local_axes) > 1:
            _refuse("set_requires_all_reduce(False)", "use set_requires_gradient_sync")

    set_is_last_backward = _without_effect(
        "set_is_last_backward", "every backward leaves the gradients ready to be read"
    )
    set_force_sum_reduction_for_comms = _without_effect(
        "set_force_sum_reduction_for_comms", "tshard's collectives always sum"
    )
    set_reduce_scatter_unused_params = _without_effect(
        "set_reduce_scatter_unused_params", "ranks may always use different parameters"
    )
    reset_iter_state = _without_effect("reset_iter_state", "an exception leaves nothing to reset")


def _checked(modules: Sequence[Any]) -> list[nn.Module]:
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ValueError(f"only an FSDPModule can be prefetched, not a {type(module).__name__}")
    return list(modules)


def _refuse(name: str, fix: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(f"tshard cannot honour FSDPModule.{name}; {fix}")


for _name in dir(torch.distributed.fsdp.FSDPModule):  # They differ between releases of torch.
    if not _name.startswith("_") and not hasattr(FSDPModule, _name):
        setattr(FSDPModule, _name, staticmethod(partial(_refuse, _name, "leave the call out")))


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Have another method of a module run as `forward` does, with its weights gathered.

    Args:
        module: Unless it is an `FSDPModule`, nothing is done.
        method_name: The method's name.

    Raises:
        ValueError: The module has no such method.

    Example:
        ```py
        register_fsdp_forward_method(model, "encode")
        ```
    """
    if not isinstance(module, FSDPModule):
        return
    if not hasattr(module, method_name):
        raise ValueError(f"{type(module).__name__} has no method {method_name}")
    vars(module)[method_name] = partial(_as_forward, module, getattr(module, method_name))


def _as_forward(
    module: nn.Module, method: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    policy: MixedPrecisionPolicy = vars(module)["_tshard_policy"]
    if policy.cast_forward_inputs and policy.param_dtype:
        args, kwargs = _cast_inputs(policy.param_dtype, module, args, kwargs)
    group = _scheduler_of(module).group_of(module)
    scheduled = module if group is None else group.module
    output = hooks.run_as_forward(_state_of(module), scheduled, method, args, kwargs)
    return objects.cast_inputs(output, policy.output_dtype) if policy.output_dtype else output
