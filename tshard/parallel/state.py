"""The owner of all that `shard_module` decided for a model.

A `ModelState` is stored on the model, and is copied and pickled with it. It keeps each parameter's
settings by the module and name that hold it, so a parameter that takes another's place gets them
too. What cannot be pickled, the mesh and the scheduler, is made again when it is next needed.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tshard import patches
from tshard._torch import autograd, dynamo
from tshard._torch.state_dicts import parameter_table
from tshard.comm.communicators import prepare_communicators
from tshard.comm.mesh import Axes, Lane, Mesh, mesh_like
from tshard.core.interop.export import refuse_export
from tshard.core.shard_in_place import parameters_made
from tshard.core.tensor import ParamSettings, ShardedTensor, spec_of
from tshard.parallel import load_hooks, place_params
from tshard.parallel.fsdp import casting
from tshard.parallel.fsdp import hooks as fsdp_hooks
from tshard.parallel.fsdp.adopt_params import adopt, adopt_plain
from tshard.parallel.fsdp.options import Options, Unit, units_by_module
from tshard.parallel.fsdp.param_groups import divide
from tshard.parallel.fsdp.passes import Phase
from tshard.parallel.fsdp.scheduler import FSDPScheduler
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.huggingface import in_step, lora
from tshard.parallel.tensor import plain_blocks
from tshard.propagation.placements import Layout

_ATTRIBUTE = "_tshard_state"
_owners = (
    WeakIdKeyDictionary()
)  # For each module of a sharded model, a weak reference to its state.


class _ParamRecord(NamedTuple):
    shape: tuple[int, ...]
    layout: Layout
    settings: ParamSettings


class ModelState:
    """`hooks` has what serves the options, and `pins` what lays out activations."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        options: Options,
        units: dict[nn.Module, Unit],
        blocks: list[nn.Module],
        expert_axes: Mapping[Tensor, Axes],
        extensions: Mapping[Tensor, object],
    ) -> None:
        self.model, self.options, self.units, self.blocks = model, options, units, blocks
        self.users_experts: list[nn.Module] = []  # Those that have the style `ExpertParallel`.
        self.is_optional = options.scheduler_is_optional
        self.mesh_description = mesh.device_type, mesh.shape, mesh.ranks, mesh.names
        self.hooks, self.pins = ModelHooks(), ModelHooks()
        self.on_compile: Callable[[nn.Module], None] | None = (
            None  # Gets `torch.compile`'s wrapper.
        )
        self.current_scheduler: FSDPScheduler | None = None
        self._mesh: Mesh | None = mesh
        self._is_stale = True  # The model's parameters or submodules have changed.
        self._parameters_seen, self._is_removed = 0, False
        self._modules = list(model.modules())
        self._scheduled: dict[nn.Module, ModelHooks] = {}  # The scheduler's hooks on each group.
        self._records: dict[tuple[nn.Module, str], _ParamRecord] = {}
        defaults = self._default_settings()
        for module, name, parameter in self._parameters():
            settings = defaults[parameter]._replace(
                expert_axes=expert_axes.get(parameter, ()), extension=extensions.get(parameter)
            )
            self._record(module, name, parameter, settings)
        vars(model)[_ATTRIBUTE] = self

    def attach(self) -> None:
        """Call once the other hooks are in place, since this one must run before them."""
        for module in self._modules if self.options.casts else ():
            if isinstance(module, nn.RNNBase):
                self.hooks.before(module, casting.before_recurrent_layer)
        self.refresh()
        self.hooks.before(self.model, partial(_before_forward, self), first=True)

    def remove(self) -> None:
        """Take away all hooks and settings. The parameters keep their layouts."""
        if self.current_scheduler is not None:
            self.current_scheduler.restore_parameters()
        for hooks in (*self._scheduled.values(), self.hooks, self.pins):
            hooks.remove()
        for module in self._modules:
            if owner_of(module) is self:
                del _owners[module]
        for _, _, parameter in self._parameters():
            if isinstance(parameter, ShardedTensor):
                parameter._settings, parameter._collector = ParamSettings(), None
        self.current_scheduler, self._is_removed = None, True
        del vars(self.model)[_ATTRIBUTE]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_mesh": None, "current_scheduler": None, "_is_stale": True}

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelState:
        """A copy of one layer, as peft makes of a head, must not drag the model along.

        Its hooks then point here, and do nothing unless it is put into this model.
        """
        copied = (module for module in self._modules if id(module) in memo)
        if id(self.model) not in memo and not any(map(self._has_groups_inside, copied)):
            return self
        state = memo[id(self)] = object.__new__(ModelState)
        state.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return state

    def _has_groups_inside(self, module: nn.Module) -> bool:
        return any(inner in self._scheduled for inner in module.modules() if inner is not module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._claim_modules()  # Which may not be filled in yet, so nothing else can be done here.

    @property
    def mesh(self) -> Mesh | None:
        """None once the model has been unpickled outside its job, as a plain one."""
        if self._mesh is not None or not dist.is_initialized():
            return self._mesh
        if max(self.mesh_description[2]) < dist.get_world_size():
            self._mesh = mesh_like(*self.mesh_description)
            if self._mesh.coordinate is not None:
                self._mesh = self._mesh.with_local_axes(self.options.local_axes)
        return self._mesh

    def scheduler(self) -> FSDPScheduler | None:
        self.refresh()
        return self.current_scheduler

    def note_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        """Call as a module gets a parameter. Sharding a plain one must wait for the other ranks."""
        self._is_stale = True
        record = self._records.get((module, name))
        if isinstance(parameter, ShardedTensor) and record is not None:
            parameter._settings = record.settings

    def note_submodule(self) -> None:
        self._is_stale = True

    def refresh(self) -> None:
        """Bring all up to date with the model's structure, unless a pass is running."""
        is_stale = self._is_stale or self._parameters_seen != parameters_made.count
        if not is_stale or self._is_removed or autograd.backward_pass_id() >= 0:
            return
        scheduler, mesh = self.current_scheduler, self.mesh
        if scheduler is not None and scheduler.phase in (Phase.FORWARD, Phase.RECOMPUTE):
            return
        if scheduler is not None:
            scheduler.restore_parameters()
        if mesh is not None and mesh.coordinate is not None:
            with torch.inference_mode(False), torch.no_grad():
                self._adopt_parameters(mesh)
                self._prepare_communicators(mesh)
            if self.options.needs_scheduler:
                self._schedule(mesh)
        self._modules = list(self.model.modules())
        self._claim_modules()
        self._is_stale, self._parameters_seen = False, parameters_made.count

    def _default_settings(self) -> dict[Tensor, ParamSettings]:
        """What each parameter's unit asks for."""
        unit_of, found = units_by_module(self.model, self.units), {}
        dtypes = filter(None, {unit.param_dtype for unit in self.units.values()})
        kept_wide = {dtype: casting.kept_wide(self.model, dtype) for dtype in dtypes}
        for module, _, parameter in self._parameters():
            unit, dtype = unit_of[module], unit_of[module].param_dtype
            dtype = None if dtype is None or parameter in kept_wide[dtype] else dtype
            found[parameter] = ParamSettings(dtype, unit.reduce_dtype, unit.offload)
        return found

    def _parameters(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for module in self.model.modules():
            for name, parameter in [*parameter_table(module).items()]:
                if isinstance(parameter, nn.Parameter):
                    yield module, name, parameter

    def _record(
        self, module: nn.Module, name: str, parameter: Tensor, settings: ParamSettings
    ) -> None:
        if isinstance(parameter, ShardedTensor) and not place_params.is_quantised(parameter):
            layout, parameter._settings = spec_of(parameter).placements, settings
            self._records[module, name] = _ParamRecord(tuple(parameter.shape), layout, settings)

    def _claim_modules(self) -> None:
        for module in self._modules:
            _owners[module] = weakref.ref(self)

    def _adopt_parameters(self, mesh: Mesh) -> None:
        records, self._records = self._records, {}
        for module, name, parameter in self._parameters():
            record = records.get((module, name))
            is_plain = not isinstance(parameter, ShardedTensor)
            fits = record and record.shape == parameter.shape and len(record.layout) == mesh.ndim
            if record and fits and is_plain and not place_params.is_quantised(parameter):
                # A replicated parameter is pickled as a plain one, equal on all ranks. A new one
                # may come from generators that local batches have moved apart.
                source = 0 if mesh.local_axes and self.current_scheduler is not None else None
                place_params.place(parameter, mesh, record.layout, source)
                module.register_parameter(name, parameter)  # type: ignore[arg-type]
        if mesh.local_axes:  # A plain parameter would learn from only one batch.
            adopt_plain(self.model, mesh)
        defaults, adapted = self._default_settings(), lora.adapted_parameters(self.model)
        for module, name, parameter in self._parameters():
            record = records.get((module, name))
            settings = record.settings if record else defaults[parameter]
            if parameter in adapted:  # The update is for all experts, so all must be there.
                settings = settings._replace(expert_axes=())
            self._record(module, name, parameter, settings)
            if (module, name) in self._records and isinstance(parameter, ShardedTensor):
                adopt(parameter, mesh)

    def _prepare_communicators(self, mesh: Mesh) -> None:
        """Make every group that a step may use."""
        layouts = {r.layout for r in self._records.values() if len(r.layout) == mesh.ndim}
        of_each_weight = {tuple(a for a in mesh.axes if layout[a].is_shard()) for layout in layouts}
        sharding = {axis for axes in of_each_weight for axis in axes}
        gathered = self.options.gathered_axes
        data_axes = tuple(axis for axis in mesh.axes if axis in gathered or axis not in sharding)
        # A gradient's norm, and its experts' tokens, travel along the axes that shard a weight.
        prepare_communicators(mesh, Lane.ACTIVATIONS, [mesh.inner_axes, gathered, *of_each_weight])
        prepare_communicators(mesh, Lane.WEIGHTS, [tuple(a for a in gathered if a in sharding)])
        prepare_communicators(mesh, Lane.GRADIENTS, [gathered if mesh.local_axes else data_axes])

    def _schedule(self, mesh: Mesh) -> None:
        groups, old = divide(self.model, self.blocks, self.units), self.current_scheduler
        if old is None or not old.has_groups(groups):
            self.current_scheduler = FSDPScheduler(self.model, groups, mesh, self.options)
            is_synced = any(unit.syncs_gradients for unit in self.units.values())
            holds = old.may_hold_gradients if old else not is_synced
            self.current_scheduler.may_hold_gradients = holds
        assert self.current_scheduler is not None
        for _, _, parameter in self._parameters():
            if type(parameter) is ShardedTensor and spec_of(parameter).mesh is mesh:
                parameter._collector = self.current_scheduler.ddp
        for module in self._scheduled.keys() - groups.keys():  # It may have been wrapped.
            self._scheduled.pop(module).remove()
        for module in groups:
            if module not in self._scheduled:
                fsdp_hooks.attach(self, module, self._scheduled.setdefault(module, ModelHooks()))
                if self.current_scheduler.needs_every_rank and groups[module].is_root_group:
                    in_step.keep_in_step(self._scheduled[module], module)


def _before_forward(state: ModelState, model: nn.Module, args: object, kwargs: object) -> None:
    refuse_export()
    if not torch.compiler.is_compiling():
        state.refresh()


dynamo.never_compile_alone(_before_forward)


def owner_of(module: nn.Module) -> ModelState | None:
    reference = _owners.get(module)
    state: ModelState | None = reference and reference()
    return state


def states_in(model: nn.Module) -> list[ModelState]:
    """Of the model itself, or of the sharded models that it wraps."""
    return [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]


def schedulers_in(model: nn.Module) -> list[FSDPScheduler]:
    """Also that of a larger sharded model, of which this one is a part."""
    states = dict.fromkeys(filter(None, [owner_of(model), *states_in(model)]))
    return [*filter(None, (state.scheduler() for state in states))]


def _on_parameter(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if isinstance(parameter, ShardedTensor):
        patches.apply(patches.Trigger.MODEL)
        load_hooks.note_sharded_parameter(module)
    if (state := owner_of(module)) is not None:
        state.note_parameter(module, name, parameter)


def note_submodule(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if (state := owner_of(module)) is not None:
        state.note_submodule()
    wrapped = vars(submodule).get(_ATTRIBUTE) if submodule is not None else None
    if name == "_orig_mod" and wrapped is not None and wrapped.on_compile is not None:
        wrapped.on_compile(module)
    if name == "_orig_mod" and submodule is not None:
        plain_blocks.note_compiled(submodule)
    own = parameter_table(submodule).values() if submodule is not None else ()
    if any(isinstance(parameter, ShardedTensor) for parameter in own):
        patches.apply(patches.Trigger.MODEL)  # It may be wrapped by a library imported since.


def watch_parameters() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter)


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """A context in which backward leaves each rank's gradients unsummed, as DDP's does.

    They are held at their whole size. The first backward pass after it sums them with its own.
    Reading a gradient earlier, on every rank, is right too.

    Args:
        model: A model from `shard_module`, or a module that wraps one.

    Example:
        ```py
        with tshard.no_sync(model):
            model(first).sum().backward()
        model(last).sum().backward()  # One reduction for both micro-batches.
        ```
    """
    before = {scheduler: scheduler.may_hold_gradients for scheduler in schedulers_in(model)}
    for scheduler in before:
        scheduler.may_hold_gradients = True
    try:
        yield
    finally:
        for scheduler in schedulers_in(model):  # One may have been replaced meanwhile.
            scheduler.may_hold_gradients = before.get(scheduler, False)
