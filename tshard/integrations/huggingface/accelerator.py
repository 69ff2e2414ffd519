"""An accelerate `Accelerator` whose processes are the data axes' positions, not the job's ranks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer

from tshard.checkpoint.export import full_state_dict, save_safetensors
from tshard.comm.agreement import gather_objects
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh
from tshard.integrations.huggingface import accelerate_state
from tshard.integrations.huggingface.model_methods import as_plain, is_replicated, is_sharded
from tshard.integrations.trainers import (
    data_mesh,
    extend,
    may_skip_sums,
    plain,
    require_methods,
    seed_alike,
)
from tshard.parallel.state import no_sync
from tshard.parallel.wrappers import by_plain_name

_CAUSE = "gathering for accelerate"
_METHODS = {
    "prepare_model": "model device_placement evaluation_mode",
    "prepare_optimizer": "optimizer device_placement",
    "gather_for_metrics": "input_data use_gather_object",
    "save_state": "output_dir",
    "register_load_state_pre_hook": "hook",
}


def prepare_accelerator(accelerator: Accelerator, model: nn.Module) -> None:
    require_methods(accelerator, "accelerate", _METHODS)
    state = accelerator.state
    for plugin in ("fsdp_plugin", "deepspeed_plugin", "megatron_lm_plugin", "parallelism_config"):
        if getattr(state, plugin, None) is not None:
            raise ValueError(f"tshard.prepare: tshard does the sharding, so leave out the {plugin}")
    mesh = data_mesh(model, "tshard.prepare")
    if state.num_processes != mesh.size:
        raise ValueError(
            f"tshard.prepare: accelerate sees {state.num_processes} process, but the model is on a "
            f"{mesh}. Start the job with torchrun, and on CPUs pass cpu=True or use_cpu=True"
        )
    extend(accelerator, _Sharded)
    accelerator.tshard_mesh = mesh
    seed_alike(mesh)
    if mesh.count(mesh.inner_axes) > 1:  # A dispatcher would give every rank another slice.
        accelerator.dataloader_config.dispatch_batches = False


class _Scheduler(AcceleratedScheduler):  # type: ignore[misc]
    """accelerate steps a scheduler once for each process."""

    processes = 1

    def step(self, *args: object, **kwargs: object) -> None:
        repeats = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self.processes if repeats else 1):
            end = getattr(self.scheduler, "total_steps", None)
            if end is None or self.scheduler._step_count <= end:
                super().step(*args, **kwargs)


class _Sharded(Accelerator):  # type: ignore[misc]
    tshard_mesh: Mesh

    @property
    def num_processes(self) -> int:
        return self.tshard_mesh.count(self.tshard_mesh.local_axes)

    @property
    def process_index(self) -> int:
        return self.tshard_mesh.position(self.tshard_mesh.local_axes)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> object:
        if is_sharded(model):  # For evaluation accelerate adds autocast, and no wrapper.
            device_placement, evaluation_mode = False, True
        return super().prepare_model(model, device_placement, evaluation_mode)

    def prepare_optimizer(
        self, optimizer: Optimizer, device_placement: bool | None = None
    ) -> object:
        if accelerate_state.has_shards(optimizer):  # Its state may be offloaded.
            device_placement = False
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_scheduler(self, scheduler: object) -> object:
        prepared = super().prepare_scheduler(scheduler)
        if not prepared.split_batches:
            extend(prepared, _Scheduler)
            prepared.split_batches, prepared.processes = True, self.num_processes
        return prepared

    def prepare_data_loader(self, data_loader: Any, *args: object, **kwargs: object) -> object:
        seed = data_loader.worker_init_fn
        if isinstance(seed, partial) and "rank" in seed.keywords:  # As transformers seeds them.
            data_loader.worker_init_fn = partial(seed, rank=self.process_index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        if not is_sharded(model):
            usual: AbstractContextManager[None] = super().no_sync(model)
            return usual
        return no_sync(model) if may_skip_sums(model) else nullcontext()

    def clip_grad_norm_(self, *args: object, **kwargs: object) -> object:
        return plain(super().clip_grad_norm_(*args, **kwargs))

    def _over_processes(self, tree: object, join: Any) -> object:
        channel = Channel(self.tshard_mesh, self.tshard_mesh.local_axes, _CAUSE)

        def one(tensor: Tensor) -> object:
            return join(channel.stack(plain(tensor).detach()))

        return recursively_apply(one, tree, error_on_other_type=True)

    def gather(self, tensor: object) -> object:
        return self._over_processes(
            tensor, lambda all: all.flatten(0, min(1, all.ndim - 1)).clone()
        )

    def reduce(self, tensor: object, reduction: str = "sum", scale: float = 1.0) -> object:
        if reduction == "none":
            return plain(tensor)
        joins: dict[str, Callable[[Tensor, int], Tensor]] = {
            "sum": Tensor.sum,
            "max": Tensor.amax,
            "mean": lambda all, dim: all.sum(dim) / len(all),
        }
        return self._over_processes(tensor, lambda all: joins[reduction](all, 0))

    def pad_across_processes(self, tensor: object, *args: object, **kwargs: object) -> object:
        return super().pad_across_processes(plain(tensor), *args, **kwargs)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> object:
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if not use_gather_object:
            return super().gather_for_metrics(input_data)
        items, state = self.gather_object(input_data), self.gradient_state
        return (
            items[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else items
        )

    def gather_object(self, items: Any) -> list[object]:
        """As accelerate's function of this name, over the data axes."""
        mesh, parts = self.tshard_mesh, [plain(items)]
        if self.num_processes > 1:
            parts = gather_objects(parts[0], mesh, _CAUSE, mesh.local_axes)
        return [item for part in parts for item in part]

    def split_between_processes(self, inputs: object, apply_padding: bool = False) -> object:
        """The state's method reads only `num_processes`, `process_index` and `device`."""
        return PartialState.split_between_processes(self, inputs, apply_padding)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> object:
        if not is_sharded(model):
            return super().get_state_dict(model, unwrap)
        model = self.unwrap_model(model, keep_torch_compile=False)
        state = model.state_dict()
        if accelerate_state.is_saving_shards.get():  # Only hooks will see it.
            return accelerate_state.StoredApart(state)
        if is_replicated(state):  # One rank alone may ask for it.
            # accelerate removes tied weights only from an OrderedDict.
            return OrderedDict(by_plain_name(as_plain(state)) if unwrap else as_plain(state))
        return full_state_dict(model)

    def save_model(
        self, model: nn.Module, save_directory: str, *args: object, **kwargs: object
    ) -> None:
        if is_sharded(model):
            save_safetensors(save_directory, self.unwrap_model(model, keep_torch_compile=False))
        else:
            super().save_model(model, save_directory, *args, **kwargs)

    def save_state(self, *args: object, **kwargs: object) -> object:
        return accelerate_state.save(self, partial(super().save_state, *args, **kwargs))

    def load_state(self, *args: object, **kwargs: object) -> None:
        accelerate_state.load(self, partial(super().load_state, *args, **kwargs))
