"""The hooks that put a model under a scheduler, and `no_sync`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tshard._torch import autograd, dynamo, state_dicts
from tshard._torch.subclass import pytree
from tshard.comm.mesh import Mesh, mesh_like
from tshard.parallel.fsdp.adopt_params import adopt
from tshard.parallel.fsdp.all_gather import Options
from tshard.parallel.fsdp.param_groups import divide
from tshard.parallel.fsdp.scheduler import Scheduler
from tshard.parallel.hooks import as_pin
from tshard.propagation.call import leaves


class _Registrations:
    """Counts changes to the structure of the modules that it watches."""

    def __init__(self) -> None:
        self.count = 0
        self.watched: WeakSet[nn.Module] = WeakSet()
        nn.modules.module.register_module_parameter_registration_hook(self._note)
        nn.modules.module.register_module_module_registration_hook(self._note)

    def _note(self, module: nn.Module, name: str, item: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and module in self.watched:
            self.count += 1


_registrations = _Registrations()


class Hooks:
    """Lives in a model's hooks, and is copied and pickled with it. The scheduler is made anew."""

    def __init__(
        self, model: nn.Module, members: list[nn.Module], mesh: Mesh, options: Options
    ) -> None:
        self.model, self.members, self.options = model, members, options
        self._mesh = mesh.device_type, mesh.shape, mesh.ranks, mesh.names
        self._handles: dict[nn.Module, list[RemovableHandle]] = {}
        self._scheduler: Scheduler | None = None
        self._registrations = -1
        # Without the scheduler a joined batch is still right, so a graph need not break for it.
        self.is_optional = not (options.local_axes or options.param_dtype or options.offload)
        self._rebuild(mesh)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_scheduler": None}

    @property
    def scheduler(self) -> Scheduler:
        known = self._scheduler
        if known is None:
            mesh = mesh_like(*self._mesh)
            return self._rebuild(mesh.with_local_axes(self.options.local_axes))
        if self._registrations != _registrations.count and known.is_idle:
            return self._rebuild(known.mesh)
        return known

    def _rebuild(self, mesh: Mesh) -> Scheduler:
        with torch.inference_mode(False), torch.no_grad():
            adopt(self.model, mesh, self.options)
        self._registrations = _registrations.count
        _registrations.watched.update(self.model.modules())
        blocks = divide(self.model, self.members)
        if self._scheduler is None or not self._scheduler.has_blocks(blocks):
            self._scheduler = Scheduler(blocks, mesh, self.options)
        before, after = as_pin(partial(_before, self)), as_pin(partial(_after, self))
        for module in blocks.keys() - self._handles.keys():
            self._handles[module] = [
                state_dicts.run_first(module, before),
                module.register_forward_hook(after, always_call=True),
            ]
        return self._scheduler

    def remove(self) -> None:
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()


def _before(hooks: Hooks, module: nn.Module, args: object, kwargs: object) -> object:
    if hooks.is_optional and torch.compiler.is_compiling():
        return None
    return _enter(hooks, module, args, kwargs)


def _after(hooks: Hooks, module: nn.Module, args: object, output: object) -> object:
    if hooks.is_optional and torch.compiler.is_compiling():
        return None
    return _exit(hooks, module, output)


def _enter(hooks: Hooks, module: nn.Module, args: object, kwargs: object) -> object:
    if autograd.is_transforming():  # Each weight is then gathered where it is used.
        return None
    scheduler, dtype = hooks.scheduler, hooks.options.param_dtype
    if module not in scheduler.blocks:
        return None
    scheduler.enter(module, any(tensor.requires_grad for tensor in leaves((args, kwargs), Tensor)))
    if dtype is None and not hooks.options.offload:
        return None

    def prepared(tensor: Tensor) -> Tensor:
        device = scheduler.device if hooks.options.offload else None
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    return pytree.tree_map_only(Tensor, prepared, (args, kwargs))


def _exit(hooks: Hooks, module: nn.Module, output: object) -> object:
    return None if autograd.is_transforming() else hooks.scheduler.exit(module, output)


dynamo.never_compile_alone(_before)
dynamo.never_compile_alone(_after)
dynamo.keep_from_dynamo(_enter)
dynamo.keep_from_dynamo(_exit)


def schedule(model: nn.Module, members: list[nn.Module], mesh: Mesh, options: Options) -> None:
    if mesh.coordinate is None:
        return
    if options.gathered_axes or options.param_dtype or options.offload:
        Hooks(model, members, mesh, options)
    else:
        adopt(model, mesh, options)


def hooks_in(model: nn.Module) -> list[Hooks]:
    found = (
        hook.args[0]
        for module in model.modules()
        for hook in state_dicts.forward_hooks(module)[0].values()
        if isinstance(hook, partial) and hook.func is _before
    )
    return list(dict.fromkeys(found))


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Backward passes inside it leave each rank's gradients unsummed, at their whole size.

    The first pass after it sums them with its own. Reading a gradient earlier is right too.
    """
    schedulers = [hooks.scheduler for hooks in hooks_in(model)]
    before = [scheduler.may_hold_gradients for scheduler in schedulers]
    for scheduler in schedulers:
        scheduler.may_hold_gradients = True
    try:
        yield
    finally:
        for scheduler, held in zip(schedulers, before, strict=True):
            scheduler.may_hold_gradients = held
