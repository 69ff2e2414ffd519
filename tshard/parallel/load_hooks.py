"""Whole tensors that take the place of sharded ones, or sit beside them, get their layout."""

from __future__ import annotations

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tshard._torch import objects
from tshard.comm.mesh import mesh_in
from tshard.core.creation import distribute_tensor
from tshard.core.dispatch.local_batch import move_to_variant
from tshard.core.tensor import ShardedTensor, spec_of


def like_parameter(tensor: Tensor, parameter: Tensor) -> Tensor:
    """This rank's part of a whole tensor that has a sharded parameter's shape. Nothing is sent."""
    if isinstance(tensor, ShardedTensor) or not isinstance(parameter, ShardedTensor):
        return tensor
    if tensor.shape != parameter.shape or tensor.layout != torch.strided:
        return tensor
    spec = spec_of(parameter).without_terms()
    mesh = mesh_in(spec)
    part = distribute_tensor(tensor.detach(), mesh.device_mesh, spec.placements, src_data_rank=None)
    move_to_variant(part, mesh)
    return part.cpu() if parameter._is_offloaded else part


def _before_assigning(
    module: nn.Module,
    state: dict[str, object],
    prefix: str,
    notes: Mapping[str, object],
    *_: object,
) -> None:
    if notes.get("assign_to_params_buffers"):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(tensor := state.get(prefix + name), Tensor):
                state[prefix + name] = like_parameter(tensor, parameter)


def _state_like_parameter(tensor: Tensor, parameter: Tensor) -> Tensor:
    return like_parameter(tensor, parameter) if tensor.ndim else tensor  # Counters stay plain.


class _Keeper:
    """Optimizers are watched only once some parameter is sharded."""

    def __init__(self) -> None:
        self._registrations = 0
        self._seen: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def on_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if isinstance(parameter, ShardedTensor):
            if not self._registrations:
                register_optimizer_step_pre_hook(self._before_step)
                objects.on_loading_optimizer_state(_state_like_parameter)
            self._registrations += 1
            objects.before_loading(module, _before_assigning)

    def _before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        """Its state may date from before its parameters were sharded."""
        if torch.compiler.is_compiling() or self._seen.get(optimizer) == self._registrations:
            return
        self._seen[optimizer] = self._registrations
        for parameter, state in optimizer.state.items():
            for name, item in state.items() if isinstance(state, dict) else ():
                if isinstance(item, Tensor):
                    state[name] = _state_like_parameter(item, parameter)


def install() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_Keeper().on_parameter)
