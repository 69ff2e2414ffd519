"""Saving and resuming a training run.

The folder is an ordinary torch.distributed.checkpoint. Each save writes its data to a new
subfolder, and takes effect when `.metadata`, which points there, is replaced in one step.
"""

from __future__ import annotations

import dataclasses
import pickle
import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from tshard._torch import state_dicts
from tshard.checkpoint import job
from tshard.checkpoint.job import CheckpointError, StrPath
from tshard.checkpoint.materialize import materialize, meta_names
from tshard.core.tensor import ShardedTensor
from tshard.propagation.call import leaves

VERSION = 1
_INDEX = ".metadata"
_DATA_FOLDER = re.compile(r"tshard-data-(\d+)")


def save_checkpoint(
    folder: StrPath, model: nn.Module, optimizer: Optimizer | None = None, *, extra: Any = None
) -> None:
    """Save each rank's shards. A checkpoint already there stays whole until this one is.

    Every rank calls this, with a folder that all can reach. `extra` is anything small that pickles
    and is the same on every rank, such as the step and a scheduler's state.
    """
    import torch.distributed.checkpoint as dcp

    path, doing = job.local_path(folder), f"save {folder}"
    # In a tuple, torch stores an object whole instead of flattening it.
    state = {"model": model.state_dict(), "tshard": {"version": VERSION, "extra": (extra,)}}
    if optimizer is not None:
        state["optimizer"] = _by_name(optimizer, model)
        state["tshard"]["optimizer"] = type(optimizer).__name__

    def prepare() -> int:
        if unset := meta_names(model):
            raise CheckpointError(f"{job.some(unset)} have no values yet")
        if next(leaves(extra, ShardedTensor), None) is not None:
            raise CheckpointError("`extra` holds a ShardedTensor; store its full_tensor()")
        path.mkdir(parents=True, exist_ok=True)
        return max(_data_folders(path), default=0) + 1

    data = path / f"tshard-data-{max(job.gathered(job.on_every_rank(doing, prepare)))}"
    _run(doing, dcp.save, state, storage_writer=dcp.FileSystemWriter(data))
    job.on_first_rank(doing, lambda: _commit(data))


def _data_folders(path: Path) -> dict[int, Path]:
    found = ((_DATA_FOLDER.fullmatch(entry.name), entry) for entry in path.iterdir())
    return {int(match[1]): entry for match, entry in found if match}


def _commit(data: Path) -> None:
    index = _read_index(data)  # This also shows that all ranks wrote to one folder.
    index.storage_meta.checkpoint_id = None  # It would record the path.
    for stored in index.storage_data.values():
        stored.relative_path = f"{data.name}/{stored.relative_path}"
    (data / _INDEX).write_bytes(pickle.dumps(index))
    for written in (data / _INDEX, data, data.parent):
        job.flush(written)
    (data / _INDEX).replace(data.parent / _INDEX)
    job.flush(data.parent)
    for other in _data_folders(data.parent).values():
        if other != data:
            shutil.rmtree(other, ignore_errors=True)  # Whatever stays goes with the next save.


def _run(doing: str, function: Callable[..., Any], state: dict[str, Any], **storage: Any) -> None:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            function(state, no_dist=not dist.is_initialized(), **storage)
    except CheckpointException as error:  # Torch raises it on every rank, as a BaseException.
        who, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"cannot {doing} on rank {who}: {cause}") from cause


def _parameter_names(optimizer: Optimizer, model: nn.Module) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(parameter not in names for group in groups for parameter in group):
        raise CheckpointError(
            "the optimizer has parameters that are not the model's; make it after sharding the "
            "model and giving it values"
        )
    return [[names[parameter] for parameter in group] for group in groups]


def _by_name(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """The optimizer's state, keyed as torch's `get_optimizer_state_dict` keys it."""
    own = optimizer.state_dict()
    groups = list(zip(own["param_groups"], _parameter_names(optimizer, model), strict=True))
    name_of = {i: n for group, names in groups for i, n in zip(group["params"], names, strict=True)}
    return {
        "state": {name_of[i]: state for i, state in own["state"].items()},
        "param_groups": [group | {"params": names} for group, names in groups],
    }


def load_checkpoint(folder: StrPath, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Load a checkpoint from any mesh and layout, and return its `extra`.

    The model may be sharded, plain or on the meta device. Checkpoints hold pickles, so load only
    those that you trust.
    """
    import torch.distributed.checkpoint as dcp

    path, doing = job.local_path(folder), f"load {folder}"
    index = job.on_every_rank(doing, lambda: _read_index(path))

    def read(part: dict[str, Any]) -> dict[str, Any]:
        _run(doing, dcp.load, part, storage_reader=_reader(path))
        return part

    def saved(prefix: str) -> dict[str, Any]:
        return {k: v for k, v in index.state_dict_metadata.items() if k.startswith(prefix)}

    # All that is small comes first, so that a mismatch is found before anything is overwritten.
    version = read(dict.fromkeys(saved("tshard.version"))).get("tshard.version", VERSION)
    if version > VERSION:
        raise CheckpointError(f"{folder} has format {version}; upgrade tshard to load it")
    small = saved("tshard.") | saved("optimizer.param_groups.")
    state = read({key: _blank(stored) for key, stored in small.items()})
    job.on_every_rank(doing, lambda: _check_model(model, saved("model.")))
    if optimizer is not None:
        groups = state_dicts.unflatten(state, index.planner_data).get("optimizer", {})
        kind = state.get("tshard.optimizer")
        job.on_every_rank(doing, lambda: _check_groups(optimizer, model, groups, kind))

    materialize(model, to_load=set(model.state_dict()))
    own = model.state_dict()
    large, places = state_dicts.flatten({"model": own})
    if optimizer is not None:
        parameters = dict(model.named_parameters())
        for key, stored in saved("optimizer.state.").items():
            _, _, name, field, *_ = index.planner_data[key]
            large[key] = _blank(stored, None if field == "step" else parameters.get(name))
    tree = state_dicts.unflatten(state | read(large), (index.planner_data or {}) | places)
    own.update(tree.get("model", {}))
    model.load_state_dict(own)  # Tensors are in place already, but hooks and extra state are not.
    if optimizer is not None:
        optimizer.load_state_dict({"state": {}} | tree["optimizer"])
    return state.get("tshard.extra", [None])[0]


def _read_index(path: Path) -> Any:
    """Torch's metadata, once the files that it points to are known to be all there."""
    import torch.distributed.checkpoint as dcp

    if not (path / _INDEX).is_file():
        raise CheckpointError(f"{path / _INDEX} does not exist, so no save has finished there")
    try:
        index = dcp.FileSystemReader(path).read_metadata()
        pieces = [(s.relative_path, s.offset + s.length) for s in index.storage_data.values()]
    except Exception as error:  # Unpickling can raise anything.
        raise CheckpointError(f"{path / _INDEX} is damaged ({error!r})") from error
    for name, needed in dict(sorted(pieces)).items():
        if not (path / name).is_file():
            raise CheckpointError(f"{path / name} is missing; all ranks must see one folder")
        if (size := (path / name).stat().st_size) < needed:
            raise CheckpointError(f"{path / name} is truncated: {size} of {needed} bytes")
    return index


def _reader(path: Path) -> Any:
    """Torch's reader, but one that says which file it could not read."""
    import torch.distributed.checkpoint as dcp

    class Reader(dcp.FileSystemReader):
        def read_data(self, plan: Any, planner: Any) -> Any:
            by_file: dict[str, list[Any]] = {}
            for item in plan.items:
                name = self.storage_data[item.storage_index].relative_path
                by_file.setdefault(name, []).append(item)
            for name, items in by_file.items():
                try:
                    super().read_data(dataclasses.replace(plan, items=items), planner).wait()
                except Exception as error:
                    raise CheckpointError(f"{path / name} is damaged") from error
            return super().read_data(dataclasses.replace(plan, items=[]), planner)

    return Reader(path)


def _blank(stored: Any, parameter: Tensor | None = None) -> Tensor | None:
    """Somewhere to load an entry. State with its parameter's shape gets its layout too."""
    if not hasattr(stored, "size"):
        return None
    if parameter is not None and parameter.shape == stored.size:
        return torch.empty_like(parameter, dtype=stored.properties.dtype)
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")


def _check_model(model: nn.Module, saved: dict[str, Any]) -> None:
    own, _ = state_dicts.flatten({"model": model.state_dict()})
    if missing := [key for key in own if key not in saved]:
        raise CheckpointError(f"it lacks {job.some(missing)}")
    if unexpected := [key for key in saved if key not in own]:
        raise CheckpointError(f"it has {job.some(unexpected)}, which the model lacks")
    for key, item in own.items():
        shape = getattr(saved[key], "size", None)
        if isinstance(item, Tensor) and shape != item.shape:
            raise CheckpointError(f"{key} is {shape} there, but {item.shape} in the model")


def _check_groups(
    optimizer: Optimizer, model: nn.Module, saved: dict[str, Any], kind: str | None
) -> None:
    if not saved:
        raise CheckpointError("it was saved without an optimizer")
    if unset := meta_names(model):
        raise CheckpointError(
            f"{job.some(unset)} will be replaced, and the optimizer would keep the old ones; "
            "call init_parameters before making the optimizer"
        )
    own, theirs = _parameter_names(optimizer, model), saved["param_groups"]
    if len(own) != len(theirs):
        raise CheckpointError(f"it has {len(theirs)} parameter groups, not {len(own)}")
    for i, (names, group) in enumerate(zip(own, theirs, strict=True)):
        if odd := sorted(set(names) ^ set(group["params"])):
            raise CheckpointError(f"parameter group {i} differs in {job.some(odd)}")
        # Missing options alone prove nothing: torch adds new ones, and fills them in.
        if kind not in (None, type(optimizer).__name__) and optimizer.defaults.keys() - group:
            raise CheckpointError(f"it was saved with {kind}, not {type(optimizer).__name__}")
        group["params"][:] = names  # Torch pairs parameters by position.
