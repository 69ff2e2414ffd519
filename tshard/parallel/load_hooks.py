"""Whole tensors that take the place of sharded ones, or sit beside them, get their layout."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from tshard._torch import objects
from tshard.comm.mesh import mesh_in
from tshard.core.creation import distribute_tensor
from tshard.core.dispatch import local_batch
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
    local_batch.move_to_variant(part, mesh)
    return part.cpu() if parameter._settings.offload else part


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


class _OptimizerWatch:
    """An optimizer's state may date from before its parameters were sharded."""

    def __init__(self) -> None:
        self.shardings = 0  # How often a sharded parameter has been put on a module.
        self._seen = WeakIdKeyDictionary()  # For each optimizer, that count at its last step.

    def before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        local_batch.optimizer_step.is_running = True
        if self._seen.get(optimizer) == self.shardings:
            return
        self._seen[optimizer] = self.shardings
        for parameter, state in optimizer.state.items():
            for name, item in state.items() if isinstance(state, dict) else ():
                if isinstance(item, Tensor):
                    state[name] = _state_like_parameter(item, parameter)

    def after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            local_batch.optimizer_step.is_running = False


_optimizers = _OptimizerWatch()


def note_sharded_parameter(module: nn.Module) -> None:
    _optimizers.shardings += 1
    objects.before_loading(module, _before_assigning)


def install() -> None:
    register_optimizer_step_pre_hook(_optimizers.before_step)
    register_optimizer_step_post_hook(_optimizers.after_step)
    objects.on_loading_optimizer_state(_state_like_parameter)
