"""The hooks by which a model's modules drive its scheduler."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tshard._torch import autograd, dynamo, objects
from tshard._torch.subclass import pytree
from tshard.core.interop.export import refuse_export
from tshard.parallel.fsdp import outputs
from tshard.parallel.fsdp.options import Options
from tshard.parallel.fsdp.scheduler import FSDPScheduler
from tshard.parallel.hooks import ModelHooks
from tshard.propagation.call import leaves


class Owner(Protocol):
    """The model's state. The hooks hold it, since a scheduler is replaced and is not pickled."""

    options: Options
    is_optional: bool
    current_scheduler: FSDPScheduler | None

    def scheduler(self) -> FSDPScheduler | None: ...


def attach(owner: Owner, module: nn.Module, hooks: ModelHooks) -> None:
    hooks.before(module, partial(_before, owner), first=True)
    hooks.after(module, partial(_after, owner))
    # Torch runs no hook after Ctrl-C, so the whole call is guarded.
    hooks.set(module, objects.CALL_SLOT, _GuardedModule(owner, module).call)
    if compiled := vars(module).get(objects.COMPILED_CALL_SLOT):
        hooks.set(module, objects.COMPILED_CALL_SLOT, partial(_guarded, owner, compiled))


class _GuardedModule:
    """`Module.compile` would trace a `partial` whole, hooks and all. Of a method it skips those."""

    def __init__(self, owner: Owner, module: nn.Module) -> None:
        self._owner, self._module = owner, module

    def call(self, /, *args: object, **kwargs: object) -> object:
        return _guarded(self._owner, objects.call_module, self._module, *args, **kwargs)


def run_as_forward(
    owner: Owner, module: nn.Module, method: Callable[..., object], args: object, kwargs: object
) -> object:
    """Run one of a module's other methods with its weights gathered."""

    def run() -> object:
        moved: Any = _before(owner, module, args, kwargs) or (args, kwargs)
        output = method(*moved[0], **moved[1])
        tied = _after(owner, module, args, output)
        return output if tied is None else tied

    return _guarded(owner, run)


def _guarded(
    owner: Owner, call: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    if torch.compiler.is_compiling():
        refuse_export()
        if owner.is_optional:
            return call(*args, **kwargs)
    depth = _depth(owner)
    try:
        return call(*args, **kwargs)
    except BaseException:
        _unwind(owner, depth)
        raise


def _depth(owner: Owner) -> int:
    return 0 if owner.current_scheduler is None else owner.current_scheduler.depth


def _unwind(owner: Owner, depth: int) -> None:
    if owner.current_scheduler is not None:
        owner.current_scheduler.unwind(depth)


def _before(owner: Owner, module: nn.Module, args: object, kwargs: object) -> object:
    if owner.is_optional and torch.compiler.is_compiling():
        return None
    return _enter(owner, module, args, kwargs)


def _after(owner: Owner, module: nn.Module, args: object, output: object) -> object:
    if owner.is_optional and torch.compiler.is_compiling():
        return None
    return _exit(owner, module, output)


def _enter(owner: Owner, module: nn.Module, args: object, kwargs: object) -> object:
    if autograd.is_transforming():  # Each weight is then gathered where it is used.
        return None
    scheduler, options = owner.scheduler(), owner.options
    if scheduler is None or module not in scheduler.groups:
        return None
    group, tensors = scheduler.groups[module], [*leaves((args, kwargs), Tensor)]
    if options.casts:
        is_first = not (group.runs or scheduler.depth)  # Looking into objects takes longer.
        scheduler.note_floats(group, outputs.tensors_in((args, kwargs)) if is_first else tensors)
    scheduler.enter(module, any(tensor.requires_grad for tensor in tensors))
    # Only if one moves, since the blocks may share a dict that this would copy.
    if options.offload and any(tensor.device != scheduler.device for tensor in tensors):
        return pytree.tree_map_only(Tensor, lambda t: t.to(scheduler.device), (args, kwargs))
    return None


def _exit(owner: Owner, module: nn.Module, output: object) -> object:
    scheduler = owner.current_scheduler
    return (
        None if scheduler is None or autograd.is_transforming() else scheduler.exit(module, output)
    )


dynamo.skip_own_frame(_guarded)
dynamo.skip_own_frame(_GuardedModule.call)
dynamo.skip_own_frame(objects.call_module)
dynamo.never_compile_alone(_before)
dynamo.never_compile_alone(_after)
for _function in (_depth, _unwind, _enter, _exit):
    dynamo.keep_from_dynamo(_function)
