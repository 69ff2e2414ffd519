"""Saving and resuming a training run."""

from __future__ import annotations

import atexit
import copy
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from tshard._torch import state_dicts
from tshard.checkpoint import job, stages
from tshard.checkpoint.chunks import copy_on_host, require_storable
from tshard.checkpoint.folder import (
    commit,
    data_folders,
    own_checksums,
    read_index,
    remove_unused_data,
    verify_own_share,
)
from tshard.checkpoint.job import CheckpointError, StrPath
from tshard.checkpoint.materialize import materialize, meta_names
from tshard.core.tensor import ShardedTensor
from tshard.propagation.call import leaves

VERSION = 1


class PendingSave:
    """A checkpoint that is being written in the background."""

    _latest: PendingSave | None = None  # Until someone has waited for it.

    def __init__(self, write: Callable[[], None]) -> None:
        thread = ThreadPoolExecutor(1, "tshard-save")
        self._future, PendingSave._latest = thread.submit(write), self
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return once the checkpoint has taken effect, or raise its `CheckpointError`."""
        if PendingSave._latest is self:
            PendingSave._latest = None
        self._future.result()


@atexit.register
def _finish_last_save() -> None:
    if PendingSave._latest is not None:
        PendingSave._latest.wait()


def save_checkpoint(
    folder: StrPath,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: object = None,
    asynchronous: bool = False,
) -> PendingSave | None:
    """Save each rank's shards. A checkpoint already there stays whole until this one is.

    Every rank calls this, with a folder that all can reach. `extra` is anything small that pickles
    and is the same on every rank, such as the step and a scheduler's state.

    If `asynchronous`, it returns once the shards are copied to the host. An error then surfaces at
    the result's `wait()`, or else at the next save or load.
    """
    path, doing = job.local_path(folder), f"save {folder}"
    # In a tuple, torch stores an object whole instead of flattening it.
    state = {"model": model.state_dict(), "tshard": {"version": VERSION, "extra": (extra,)}}
    if optimizer is not None:
        state["optimizer"] = _by_name(optimizer, model)
        state["tshard"]["optimizer"] = type(optimizer).__name__
        state["optimizer"]["param_groups"] = stages.joined_groups(
            state["optimizer"]["param_groups"]
        )

    def prepare() -> int:
        _finish_last_save()
        if unset := meta_names(model):
            raise CheckpointError(f"{job.some(unset)} have no values yet")
        if next(leaves(extra, ShardedTensor), None) is not None:
            raise CheckpointError("`extra` holds a ShardedTensor; store its full_tensor()")
        require_storable(state["model"])
        path.mkdir(parents=True, exist_ok=True)
        return max(data_folders(path), default=0) + 1

    data = path / f"tshard-data-{max(job.gathered(job.on_every_rank(doing, prepare)))}"
    stages.require_one_meaning(doing, dict(model.named_parameters()))
    job.on_first_rank(doing, lambda: remove_unused_data(path))
    if not asynchronous:
        _write(doing, data, state)
        return None
    copies = {id(tensor): copy_on_host(tensor) for tensor in leaves(state, Tensor)}
    snapshot = job.on_every_rank(doing, lambda: copy.deepcopy(state, copies))
    group = job.background_group()

    def write() -> None:
        with job.talking_through(group):
            _write(doing, data, snapshot)

    return PendingSave(write)


def _write(doing: str, data: Path, state: dict[str, Any]) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        # Copying ahead would use GPU 0's stream from a background save's thread.
        options: dict[str, Any] = (
            {} if job.own_group.get() is None else {"per_thread_copy_ahead": 0}
        )
        writer = dcp.FileSystemWriter(data, **options)
        _run(doing, dcp.save, state, storage_writer=writer)
        found = job.gathered(job.on_every_rank(doing, lambda: own_checksums(data)))
        checksums = {name: checksum for own in found for name, checksum in own.items()}
        job.on_first_rank(doing, lambda: commit(data, checksums))
    finally:
        if job.rank() == 0:
            with suppress(OSError):
                remove_unused_data(data.parent)
    job.gathered(None)  # So that every rank sees the folder as it will stay.


def _run(
    doing: str, function: Callable[..., object], state: dict[str, Any], **storage: object
) -> None:
    from torch.distributed.checkpoint import CheckpointException

    warnings.filterwarnings("ignore", "torch.distributed is disabled", module="torch.distributed")
    try:
        function(
            state, process_group=job.own_group.get(), no_dist=not dist.is_initialized(), **storage
        )
    except CheckpointException as error:  # Torch raises it on every rank, as a BaseException.
        who, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"cannot {doing} on rank {who}: {cause}") from cause


def _parameter_names(optimizer: Optimizer, model: nn.Module) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(parameter not in names for group in groups for parameter in group):
        raise CheckpointError("the optimizer has parameters that are not the model's")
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
    job.on_every_rank(doing, _finish_last_save)
    index = job.on_every_rank(doing, lambda: read_index(path))
    job.on_every_rank(doing, lambda: verify_own_share(path, index))

    def read(part: dict[str, Any]) -> dict[str, Any]:
        _run(doing, dcp.load, part, storage_reader=dcp.FileSystemReader(path))
        return part

    def saved(prefix: str) -> dict[str, Any]:
        return {k: v for k, v in index.state_dict_metadata.items() if k.startswith(prefix)}

    # All that is small comes first, so that a mismatch is found before anything is overwritten.
    version = read(dict.fromkeys(saved("tshard.version"))).get("tshard.version", VERSION)
    if version > VERSION:
        raise CheckpointError(f"{folder} has format {version}; upgrade tshard to load it")
    small = saved("tshard.") | saved("optimizer.param_groups.")
    state = read({key: _blank(stored) for key, stored in small.items()})
    keys = job.on_every_rank(doing, lambda: state_dicts.flatten({"model": model.state_dict()})[0])
    everyones = stages.of_all_ranks(keys)
    job.on_every_rank(doing, lambda: _check_model(keys, saved("model."), everyones))
    if optimizer is not None:
        groups = state_dicts.unflatten(state, index.planner_data).get("optimizer", {})
        kind = state.get("tshard.optimizer")
        names = job.on_every_rank(doing, lambda: _parameter_names(optimizer, model))
        joined = stages.joined_groups([{"params": each} for each in names])
        job.on_every_rank(doing, lambda: _check_groups(optimizer, names, joined, groups, kind))

    materialize(model, to_load=set(model.state_dict()))
    own = model.state_dict()
    large, places = state_dicts.flatten({"model": own})
    if optimizer is not None:
        parameters = dict(model.named_parameters())
        for key, stored in saved("optimizer.state.").items():
            _, _, name, field, *_ = index.planner_data[key]
            if name in parameters:  # Else it is another stage's.
                large[key] = _blank(stored, None if field == "step" else parameters[name])
    tree = state_dicts.unflatten(state | read(large), (index.planner_data or {}) | places)
    own.update(tree.get("model", {}))
    model.load_state_dict(own)  # Tensors are in place already, but hooks and extra state are not.
    if optimizer is not None:
        optimizer.load_state_dict({"state": {}} | tree["optimizer"])
    return state.get("tshard.extra", [None])[0]


def _blank(stored: Any, parameter: Tensor | None = None) -> Tensor | None:
    """Somewhere to load an entry. State with its parameter's shape gets its layout too."""
    if not hasattr(stored, "size"):
        return None
    if parameter is not None and parameter.shape == stored.size:
        return torch.empty_like(parameter, dtype=stored.properties.dtype)
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")


def _check_model(own: dict[str, Any], saved: dict[str, Any], everyones: set[str]) -> None:
    require_storable(own)
    if missing := [key for key in own if key not in saved]:
        raise CheckpointError(f"it lacks {job.some(missing)}")
    if unexpected := [key for key in saved if key not in everyones]:
        raise CheckpointError(f"it has {job.some(unexpected)}, which the model lacks")
    for key, item in own.items():
        shape = getattr(saved[key], "size", None)
        if isinstance(item, Tensor) and shape != item.shape:
            raise CheckpointError(f"{key} is {shape} there, but {item.shape} in the model")


def _check_groups(
    optimizer: Optimizer,
    own: list[list[str]],
    joined: list[dict[str, Any]],
    saved: dict[str, Any],
    kind: str | None,
) -> None:
    if not saved:
        raise CheckpointError("it was saved without an optimizer")
    theirs = saved["param_groups"]
    if len(own) != len(theirs):
        raise CheckpointError(f"it has {len(theirs)} parameter groups, not {len(own)}")
    for i, (names, group) in enumerate(zip(own, theirs, strict=True)):
        if odd := sorted(set(joined[i]["params"]) ^ set(group["params"])):
            raise CheckpointError(f"parameter group {i} differs in {job.some(odd)}")
        # Missing options alone prove nothing: torch adds new ones, and fills them in.
        if kind not in (None, type(optimizer).__name__) and optimizer.defaults.keys() - group:
            raise CheckpointError(f"it was saved with {kind}, not {type(optimizer).__name__}")
        group["params"][:] = names  # Torch pairs parameters by position.
