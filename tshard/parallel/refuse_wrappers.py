"""Torch's data parallel wrappers take a sharded parameter for a whole one, so they are refused."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor, nn

from tshard._torch import objects
from tshard.core.tensor import ShardedTensor
from tshard.parallel import state
from tshard.parallel.wrappers import DataParallelWrapper


def _refuse(wrapper: str, parameters: Iterable[Tensor]) -> None:
    if any(isinstance(parameter, ShardedTensor) for parameter in parameters):
        raise TypeError(
            f"{wrapper} cannot take a model that tshard has sharded. Import it from tshard, or "
            "pass local_batch to shard_module. Under a trainer, also call "
            "tshard.prepare(trainer) or tshard.prepare(accelerator, model), or take the strategy "
            "from tshard.lightning"
        )


def _on_submodule(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel
    is_torchs = isinstance(module, wrappers) and not isinstance(module, DataParallelWrapper)
    if is_torchs and submodule is not None:
        _refuse(type(module).__name__, submodule.parameters())
    state.note_submodule(module, name, submodule)


def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_submodule)
    objects.before_fully_sharding(lambda parameters: _refuse("torch's fully_shard", parameters))
