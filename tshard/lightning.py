"""Strategies for Lightning's `Trainer` and Fabric, on the mesh of their `ModelParallelStrategy`.

Its axes are "data_parallel" and "tensor_parallel". Lightning splits batches over the first.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from lightning.fabric import strategies as fabric
from lightning.pytorch import strategies as trainers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torchmetrics import Metric

from tshard import patches
from tshard.checkpoint.materialize import init_parameters, meta_names
from tshard.integrations.huggingface.model_methods import is_sharded
from tshard.integrations.trainers import (
    data_mesh,
    may_skip_sums,
    plain,
    require_methods,
    seed_alike,
)
from tshard.parallel.state import no_sync

__all__ = ["FabricStrategy", "TrainerStrategy"]

# Lightning's other format would store only the first rank's shards.
_BY_SHARDS = {"save_distributed_checkpoint": True}


def _count_as_distributed() -> None:
    def has_dtensors(usual: Callable[[object], bool], module: object) -> bool:
        return usual(module) or (isinstance(module, nn.Module) and is_sharded(module))

    patches.wrap(fabric.model_parallel, "_has_dtensor_modules", has_dtensors)


def _finish(model: nn.Module, mesh: DeviceMesh, strategy: object) -> None:
    name = type(strategy).__name__
    found = data_mesh(model, name)
    if found.count(found.local_axes) != mesh.size(0):
        raise ValueError(f"{name}: pass local_batch='data_parallel' to shard_module")
    seed_alike(found)
    if meta_names(model):
        init_parameters(model)


def _between_micro_batches(model: nn.Module) -> AbstractContextManager[None]:
    return no_sync(model) if may_skip_sums(model) else nullcontext()


class _SyncControl(fabric.strategy._BackwardSyncControl):  # type: ignore[misc]
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return _between_micro_batches(module) if enabled else nullcontext()


class FabricStrategy(fabric.ModelParallelStrategy):  # type: ignore[misc]
    """A strategy for Lightning Fabric that shards the model with tshard.

    Args:
        parallelize_fn: Called as `parallelize_fn(model, mesh)`. It calls `shard_module` with
            `local_batch="data_parallel"`, and returns the model.
        data_parallel_size: The number of ranks that each run their own batch.
        tensor_parallel_size: The number of ranks that share a batch.
        **options: Passed to Lightning's `ModelParallelStrategy`.

    Raises:
        ValueError: At setup, if the model's `local_batch` is not the data parallel axis.

    Example:
        ```py
        def shard(model, mesh):
            return tshard.shard_module(model, mesh, local_batch="data_parallel")

        fabric = lightning.Fabric(strategy=FabricStrategy(shard, 8))
        ```
    """

    def __init__(
        self,
        parallelize_fn: Callable[[nn.Module, DeviceMesh], nn.Module],
        data_parallel_size: int,
        tensor_parallel_size: int = 1,
        **options: object,
    ) -> None:
        def shard(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
            _finish(model := parallelize_fn(model, mesh), mesh, self)
            return model

        require_methods(
            fabric.ModelParallelStrategy, "lightning", {"__init__": " ".join(_BY_SHARDS)}
        )
        patches.apply(patches.Trigger.STRATEGY)
        super().__init__(shard, data_parallel_size, tensor_parallel_size, **_BY_SHARDS, **options)
        self._backward_sync_control = _SyncControl()

    def all_reduce(self, tensor: object, *args: object, **kwargs: object) -> object:
        return super().all_reduce(plain(tensor), *args, **kwargs)

    def all_gather(self, tensor: object, *args: object, **kwargs: object) -> object:
        return super().all_gather(plain(tensor), *args, **kwargs)


class TrainerStrategy(trainers.ModelParallelStrategy):  # type: ignore[misc]
    """A strategy for Lightning's `Trainer`, whose module shards itself in `configure_model`.

    Args:
        data_parallel_size: The number of ranks that each run their own batch.
        tensor_parallel_size: The number of ranks that share a batch.
        **options: Passed to Lightning's `ModelParallelStrategy`.

    Raises:
        ValueError: At setup, if the model's `local_batch` is not the data parallel axis.

    Example:
        ```py
        def configure_model(self):
            tshard.shard_module(self.net, self.device_mesh, local_batch="data_parallel")

        trainer = lightning.Trainer(strategy=TrainerStrategy(8))
        ```
    """

    optimizers: list[object]

    def __init__(
        self, data_parallel_size: int, tensor_parallel_size: int = 1, **options: object
    ) -> None:
        methods = {"__init__": " ".join(_BY_SHARDS), "block_backward_sync": "", "setup": "trainer"}
        require_methods(trainers.ModelParallelStrategy, "lightning", methods)
        patches.apply(patches.Trigger.STRATEGY)
        super().__init__(data_parallel_size, tensor_parallel_size, **_BY_SHARDS, **options)

    def setup(self, trainer: object) -> None:
        module = self.lightning_module
        _finish(module, self.device_mesh, self)
        # Ranks that share a batch have the same values, so sums must count only one of them.
        group = self.device_mesh.get_group("data_parallel")
        module.log = partial(_log, module, group)
        for metric in module.modules():
            if isinstance(metric, Metric) and metric.process_group is None:
                metric.process_group = group
        super().setup(trainer)

    def load_checkpoint(self, *args: object, **kwargs: object) -> object:
        """Only fitting needs the optimizers, which a checkpoint of weights alone does not hold."""
        optimizers = self.optimizers
        if self.lightning_module.trainer.state.fn != "fit":
            self.optimizers = []
        try:
            return super().load_checkpoint(*args, **kwargs)
        finally:
            self.optimizers = optimizers

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return _between_micro_batches(self.lightning_module)

    def training_step(self, *args: object, **kwargs: object) -> object:
        return plain(super().training_step(*args, **kwargs))

    def validation_step(self, *args: object, **kwargs: object) -> object:
        return plain(super().validation_step(*args, **kwargs))

    def test_step(self, *args: object, **kwargs: object) -> object:
        return plain(super().test_step(*args, **kwargs))

    def predict_step(self, *args: object, **kwargs: object) -> object:
        return plain(super().predict_step(*args, **kwargs))


def _log(
    module: Any, group: object, name: str, value: object, *args: object, **kwargs: object
) -> None:
    """Only the first rank reads what was logged."""
    kwargs["sync_dist_group"] = kwargs.get("sync_dist_group") or group
    type(module).log(module, name, plain(value), *args, **kwargs)
