"""`prepare` and `from_pretrained`. They import a library only when it is used."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tshard.checkpoint import job
from tshard.checkpoint.reading import load_safetensors
from tshard.comm.mesh import mesh_of
from tshard.model_sharding import shard_module

_T = TypeVar("_T")


def prepare(front_end: _T, model: nn.Module | None = None) -> _T:
    """Make a transformers `Trainer`, or an `Accelerator` with its model, fit the sharding.

    Batches are then split over the model's `local_batch` axes only. Returns the same object.
    """
    kinds = {kind.__name__ for kind in type(front_end).__mro__}
    if "Trainer" in kinds and "transformers.trainer" in sys.modules and hasattr(front_end, "args"):
        from tshard.integrations.huggingface.trainer import prepare_trainer

        prepare_trainer(front_end)
    elif "Accelerator" in kinds and model is not None:
        from tshard.integrations.huggingface.accelerator import prepare_accelerator

        prepare_accelerator(front_end, model)
    else:
        raise TypeError(
            f"tshard.prepare takes a transformers Trainer, or an Accelerator and the model, not a "
            f"{type(front_end).__name__} alone. For Lightning, see tshard.lightning"
        )
    return front_end


def from_pretrained(
    name: job.StrPath,
    mesh: DeviceMesh,
    plan: Any = None,
    *,
    model_class: Any = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    config: Any = None,
    **options: Any,
) -> Any:
    """A transformers model from the hub or a folder, of which each rank reads just its shards.

    With no `plan`, a mesh axis that is not the data's takes the model's own `tp_plan`. The class
    and the dtype default to those in the model's config. `options` go to `shard_module`.
    """
    import transformers

    folder = job.on_every_rank(f"fetch {name}", lambda: _folder_of(name, revision))
    config = config or transformers.AutoConfig.from_pretrained(folder)
    stored = getattr(
        transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel
    )
    kind = model_class or stored
    with torch.device("meta"):
        build = getattr(kind, "from_config", None) or kind._from_config
        model = build(config, dtype=dtype or config.dtype)
    live = mesh_of(mesh)
    named = [options[key] for key in ("local_batch", "fully_shard") if options.get(key) is not None]
    data_axes = {axis for given in named for axis in live.axes_named("from_pretrained", given)}
    if plan is None and live.count(list(data_axes)) == live.size:
        plan = {}
    elif plan is None and model.tp_plan:
        plan = model.tp_plan
    elif plan is None and data_axes:
        raise ValueError(f"from_pretrained: a {type(model).__name__} has no tp_plan; pass a plan")
    shard_module(model, mesh, plan, **options)
    # Another class than the stored one may well have a new head.
    load_safetensors(folder, model, strict=type(model) is stored)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(name)
    return model.eval()


def _folder_of(name: job.StrPath, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    wanted = ["*.json", "model*.safetensors"]
    return Path(snapshot_download(str(name), revision=revision, allow_patterns=wanted))
