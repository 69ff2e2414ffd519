"""transformers' `Trainer` and its subclasses, such as TRL's, on a sharded model.

Its accelerator already splits, scales and gathers by the data axes. What is left is storage.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from tshard import patches
from tshard.checkpoint import job
from tshard.checkpoint.export import whole_state
from tshard.checkpoint.reading import load_safetensors
from tshard.checkpoint.training import load_checkpoint, save_checkpoint
from tshard.comm.mesh import Mesh
from tshard.core.tensor import ShardedTensor
from tshard.integrations.huggingface.accelerator import prepare_accelerator
from tshard.integrations.huggingface.model_methods import adapter_state, is_sharded
from tshard.integrations.trainers import extend, plain, require_methods
from tshard.model_sharding import shard_module
from tshard.parallel.state import states_in

_OPTIMIZER, _SCHEDULER = "tshard-optimizer", "scheduler.pt"
_stepping: ContextVar[Any] = ContextVar("stepping", default=None)  # A trainer's accelerator.
_METHODS = {
    "_save": "output_dir state_dict",
    "_save_optimizer_and_scheduler": "output_dir",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "get_total_train_batch_size": "args",
}


def prepare_trainer(trainer: Trainer) -> None:
    require_methods(Trainer, "transformers", _METHODS)
    if trainer.model_init is not None:
        raise ValueError("tshard.prepare: give the trainer a sharded model, not a model_init")
    prepare_accelerator(trainer.accelerator, trainer.model)
    mesh: Mesh = trainer.accelerator.tshard_mesh
    sampling = getattr(trainer.args, "train_sampling_strategy", None)
    if mesh.count(mesh.inner_axes) > 1 and sampling == "batch_rebalance":
        raise ValueError(f"tshard.prepare: {sampling} would split batches over all of the {mesh}")
    if hasattr(trainer.args, "generation_batch_size"):
        _count_rollouts_by_batches(trainer.args, mesh)
    extend(trainer, _Sharded)
    reference = getattr(trainer, "ref_model", None)
    if reference is not None and not is_sharded(reference):
        _shard_like(reference, trainer.model, mesh)
    patches.apply(patches.Trigger.PREPARE)


def _count_rollouts_by_batches(arguments: Any, mesh: Mesh) -> None:
    """TRL has sized a rollout for all ranks. Its sampler would then skip some of the prompts."""
    own = arguments.per_device_train_batch_size * arguments.steps_per_generation
    size = own * mesh.count(mesh.local_axes)
    if size % arguments.num_generations:
        raise ValueError(
            f"tshard.prepare: ranks that share a batch generate together, so a rollout has {size} "
            f"completions, which num_generations={arguments.num_generations} does not divide. "
            "Raise per_device_train_batch_size"
        )
    arguments.generation_batch_size = size


def _shard_like(twin: nn.Module, model: nn.Module, mesh: Mesh) -> None:
    shapes = {name: parameter.shape for name, parameter in twin.named_parameters()}
    plan = {
        name: parameter.placements
        for name, parameter in model.named_parameters()
        if isinstance(parameter, ShardedTensor) and shapes.get(name) == parameter.shape
    }
    options: dict[str, Any] = {"local_batch": mesh.local_axes}
    for state in states_in(model):
        unit = state.units[state.model]
        options |= {"param_dtype": unit.param_dtype, "offload": unit.offload}
    shard_module(twin, mesh.device_mesh, plan, **options)


def gather_trl_by_batches() -> None:
    """While a prepared trainer runs a step, gather along its data axes only."""

    def gather(usual: Callable[[object], object], tensor: object) -> object:
        accelerator = _stepping.get()
        return usual(tensor) if accelerator is None else accelerator.gather(tensor)

    def gather_object(usual: Callable[[object], object], items: object) -> object:
        accelerator = _stepping.get()
        return usual(items) if accelerator is None else accelerator.gather_object(items)

    for name in ("grpo", "rloo"):
        trainers = importlib.import_module(f"trl.trainer.{name}_trainer")
        patches.wrap(trainers, "gather", gather)
        patches.wrap(trainers, "gather_object", gather_object)


class _NamesOnly(nn.Module):
    """Names an optimizer's parameters, and stores none of them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def state_dict(self, *args: object, **kwargs: object) -> Any:
        return {}

    def load_state_dict(self, *args: object, **kwargs: object) -> Any:
        pass


class _Sharded(Trainer):  # type: ignore[misc]
    def get_total_train_batch_size(self, args: object) -> int:
        return int(super().get_total_train_batch_size(args)) // self._ranks_per_batch

    def floating_point_ops(self, inputs: object) -> int:
        """The trainer adds these up over all ranks."""
        return int(super().floating_point_ops(inputs)) // self._ranks_per_batch

    @property
    def _ranks_per_batch(self) -> int:
        return int(self.args.world_size // self.accelerator.num_processes)

    def training_step(self, *args: object, **kwargs: object) -> object:
        return self._run_step(super().training_step, *args, **kwargs)

    def prediction_step(self, *args: object, **kwargs: object) -> object:
        return self._run_step(super().prediction_step, *args, **kwargs)

    def _run_step(self, step: Callable[..., object], *args: object, **kwargs: object) -> object:
        token = _stepping.set(self.accelerator)
        try:
            return plain(step(*args, **kwargs))
        finally:
            _stepping.reset(token)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        state = model.state_dict(keep_vars=True) if state_dict is None else state_dict
        if _is_peft(model):
            whole = adapter_state(model, state)
        else:
            whole = whole_state(state, job.rank() if self.args.should_save else -1)
        save = super()._save
        job.on_every_rank(f"write {output_dir}", lambda: save(output_dir, whole))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        model = self.model if model is None else model
        if _is_peft(model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            load_safetensors(resume_from_checkpoint, model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        save_checkpoint(Path(output_dir, _OPTIMIZER), _NamesOnly(self.model), optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _OPTIMIZER).exists():
            super()._load_optimizer_and_scheduler(checkpoint)  # One process may have saved it.
            return
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        load_checkpoint(Path(checkpoint, _OPTIMIZER), _NamesOnly(self.model), optimizer)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, _SCHEDULER)))


def _is_peft(model: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)
