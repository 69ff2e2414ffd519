"""Saving and resuming a training run."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tshard._torch import state_dicts
from tshard.checkpoint import extras, job, pickles, stages
from tshard.checkpoint.background import PendingSave, finish_last_save
from tshard.checkpoint.chunks import require_storable
from tshard.checkpoint.folder import (
    Index,
    commit,
    data_folders,
    own_checksums,
    read_index,
    remove_unused_data,
    use_plain_names,
    verify_own_share,
)
from tshard.checkpoint.job import CheckpointError, StrPath
from tshard.checkpoint.materialize import materialize, meta_names
from tshard.core.tensor import ShardedTensor
from tshard.parallel.state import schedulers_in
from tshard.parallel.wrappers import by_plain_name, plain_name, unwrapped
from tshard.propagation.call import leaves

if TYPE_CHECKING:
    from tshard.checkpoint.storage import Writer

__all__ = ["PendingSave", "load_checkpoint", "save_checkpoint"]

VERSION = 2


def save_checkpoint(
    folder: StrPath,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: object = None,
    asynchronous: bool = False,
) -> PendingSave | None:
    """Save each rank's shards. Every rank calls this.

    A checkpoint already in the folder stays whole until this one is. Names are those of the model
    without `torch.compile` and `checkpoint_wrapper`.

    Args:
        folder: A folder that all ranks can reach. It is made if need be.
        model: A sharded or plain model, or this rank's pipeline stage.
        optimizer: An optimizer of the model's parameters.
        extra: Anything small that pickles, such as the step, a scheduler's state and generators'
            states. It may differ between ranks. If `load_checkpoint` would refuse it by default,
            it is saved all the same, and a warning names the class.
        asynchronous: Return once the shards are copied to the host, and let a thread write them.

    Returns:
        A `PendingSave` if `asynchronous`, else None.

    Raises:
        CheckpointError: A rank cannot write, the state cannot be stored, or the last background
            save failed and nobody has waited for it.

    Example:
        ```py
        extra = {"step": step, "rng": torch.get_rng_state()}
        tshard.save_checkpoint("runs/last", model, optimizer, extra=extra)
        ```
    """
    from tshard.checkpoint.storage import Writer

    path, doing, model = job.local_path(folder), f"save {folder}", unwrapped(model)
    job.gathered(None)  # A rank that is alone here must find out before it sends anything.
    for scheduler in schedulers_in(model):  # Forward may have changed them since the last backward.
        scheduler.broadcast_buffers()
    state: dict[str, Any] = {"model": by_plain_name(model.state_dict())}
    state["tshard"] = {"version": VERSION}
    if optimizer is not None:
        state["optimizer"] = _by_name(optimizer, model)
        state["tshard"]["optimizer"] = type(optimizer).__name__
        state["optimizer"]["param_groups"] = stages.joined_groups(
            state["optimizer"]["param_groups"]
        )

    def prepare() -> int:
        finish_last_save()
        if unset := meta_names(model):
            raise CheckpointError(f"{job.some(unset)} have no values yet")
        if next(leaves(extra, ShardedTensor), None) is not None:
            raise CheckpointError("`extra` holds a ShardedTensor; store its full_tensor()")
        require_storable(state["model"])
        path.mkdir(parents=True, exist_ok=True)
        return max(data_folders(path), default=0) + 1

    data = path / f"tshard-data-{max(job.gathered(job.on_every_rank(doing, prepare)))}"
    refusals = job.gathered(job.on_every_rank(doing, lambda: _refusal(state, extra)))
    state["tshard"] |= extras.entry(doing, extra)
    stages.require_one_meaning(doing, by_plain_name(dict(model.named_parameters())))
    job.on_first_rank(doing, lambda: remove_unused_data(path))
    writer, pending = Writer(data, copies=asynchronous), None
    with _removed_on_failure(data):
        writer.plan(doing, state)
    if asynchronous:
        pending = PendingSave(lambda: _write(doing, data, writer))
    else:
        _write(doing, data, writer)
    if refusal := next(filter(None, refusals), None):
        warnings.warn(f"load_checkpoint will refuse this checkpoint: {refusal}", stacklevel=2)
    return pending


def _refusal(state: dict[str, Any], extra: object) -> str | None:
    """Why a default load would refuse the state. Refusing the save would lose the run so far."""
    items = state_dicts.flatten(state)[0] | {"`extra`": (extra,)}
    for name, item in items.items():
        if not isinstance(item, Tensor):
            try:
                pickles.load_item(name, pickles.dump_item(item), weights_only=True, device="cpu")
            except pickles.Refused as error:
                return str(error)
    return None


@contextmanager
def _removed_on_failure(data: Path) -> Iterator[None]:
    """Else retries on a full disk could not recover."""
    try:
        yield
    except BaseException:
        _clear_up(data.parent)
        raise


def _clear_up(path: Path) -> None:
    if job.rank() == 0:
        with suppress(OSError):
            remove_unused_data(path)


def _write(doing: str, data: Path, writer: Writer) -> None:
    def write_own_files() -> tuple[list[Any], dict[str, int]]:
        return writer.write_own_files(), own_checksums(data)

    def take_effect() -> None:
        writer.write_index([written for written, _ in found])
        commit(data, {name: checksum for _, own in found for name, checksum in own.items()})

    with _removed_on_failure(data):
        found = job.gathered(job.on_every_rank(doing, write_own_files))
        job.on_first_rank(doing, take_effect)
    _clear_up(data.parent)
    job.gathered(None)  # So that every rank sees the folder as it will stay.


def _parameter_names(optimizer: Optimizer, model: nn.Module) -> list[list[str]]:
    names = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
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


def load_checkpoint(
    folder: StrPath,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    weights_only: bool = True,
) -> Any:
    """Load a checkpoint from any mesh and layout. Every rank calls this.

    Args:
        folder: What `save_checkpoint` or torch.distributed.checkpoint wrote.
        model: A sharded or plain model, which may be on the meta device.
        optimizer: An optimizer with the saved one's parameter groups.
        weights_only: Run no code from the files. This reads what `torch.load` reads by default,
            and NumPy's arrays and scalars. Pass False only for a checkpoint that you trust.

    Returns:
        The `extra` that this rank saved. On another number of ranks, what all saving ranks agreed
        on comes back as it is, and dicts are compared key by key. Each part that differed is a
        `PerRank`, which raises when it is used as a value and lists the values in `by_rank`.

    Raises:
        CheckpointError: A file is missing or damaged, holds a class that is not allowed, or does
            not fit the model or the optimizer. Neither has then been changed.

    Example:
        ```py
        extra = tshard.load_checkpoint("runs/last", model, optimizer)
        torch.set_rng_state(extra["rng"])
        ```
    """
    from tshard.checkpoint import storage

    path, doing, model = job.local_path(folder), f"load {folder}", unwrapped(model)
    job.on_every_rank(doing, finish_last_save)
    index = job.on_every_rank(doing, lambda: read_index(path, weights_only))
    job.on_every_rank(doing, lambda: verify_own_share(path, index))
    use_plain_names(index)

    def saved(prefix: str) -> dict[str, Any]:
        return {k: v for k, v in index.state_dict_metadata.items() if k.startswith(prefix)}

    def read(part: dict[str, Any]) -> dict[str, Any]:
        pickled = storage.read(doing, path, index, part)
        return part | job.on_every_rank(
            doing, lambda: {k: pickles.load_item(k, v, weights_only) for k, v in pickled.items()}
        )

    # All that is small comes first, so that a mismatch is found before anything is overwritten.
    version = read(dict.fromkeys(saved("tshard.version"))).get("tshard.version", VERSION)
    if version > VERSION:
        raise CheckpointError(f"{folder} has format {version}; upgrade tshard to load it")
    wanted = extras.keys_to_read(saved("tshard."))
    found = storage.read(doing, path, index, dict.fromkeys(wanted))
    extra = job.on_every_rank(
        doing, lambda: extras.restore([found[key] for key in wanted], weights_only)
    )
    keys = job.on_every_rank(doing, lambda: _flat(model.state_dict())[0])
    everyones = stages.of_all_ranks(keys)
    job.on_every_rank(doing, lambda: _check_model(keys, saved("model."), everyones))
    small: dict[str, Any] = {
        key: None for key, item in keys.items() if not isinstance(item, Tensor)
    }
    moments = {} if optimizer is None else _own_moments(saved("optimizer.state."), index, model)
    if optimizer is not None:
        settings = saved("tshard.optimizer") | saved("optimizer.param_groups.")
        small |= {key: _blank(stored) for key, stored in settings.items()}
        small |= {key: None for key, (stored, _) in moments.items() if not hasattr(stored, "size")}
    state = read(small)
    if optimizer is not None:
        groups = {k: v for k, v in state.items() if k.startswith("optimizer.param_groups.")}
        groups = state_dicts.unflatten(groups, index.planner_data).get("optimizer", {})
        kind = state.get("tshard.optimizer")
        names = job.on_every_rank(doing, lambda: _parameter_names(optimizer, model))
        joined = stages.joined_groups([{"params": each} for each in names])
        job.on_every_rank(doing, lambda: _check_groups(optimizer, names, joined, groups, kind))

    materialize(model, to_load=by_plain_name(model.state_dict()))
    own = model.state_dict()
    large, places = _flat(own)
    large = {key: item for key, item in large.items() if key not in small}
    large |= {key: _blank(*moment) for key, moment in moments.items() if key not in small}
    tree = state_dicts.unflatten(state | read(large), (index.planner_data or {}) | places)
    loaded = tree.get("model", {})
    own.update({name: loaded[plain_name(name)] for name in own if plain_name(name) in loaded})
    model.load_state_dict(own)  # Tensors are in place already, but hooks and extra state are not.
    if optimizer is not None:
        optimizer.load_state_dict({"state": {}} | tree["optimizer"])
    return extra


def _flat(model_state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    return state_dicts.flatten({"model": by_plain_name(model_state)})


def _own_moments(
    saved: dict[str, Any], index: Index, model: nn.Module
) -> dict[str, tuple[Any, Tensor | None]]:
    """The optimizer's stored state for this model, each with the parameter to lay it out like."""
    parameters = by_plain_name(dict(model.named_parameters()))
    found: dict[str, tuple[Any, Tensor | None]] = {}
    for key, stored in saved.items():
        _, _, name, field, *_ = index.planner_data[key]
        if name in parameters:  # Else it is another stage's.
            found[key] = stored, None if field == "step" else parameters[name]
    return found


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
        if odd := sorted(set(joined[i]["params"]) ^ set(map(plain_name, group["params"]))):
            raise CheckpointError(f"parameter group {i} differs in {job.some(odd)}")
        # Missing options alone prove nothing: torch adds new ones, and fills them in.
        if kind not in (None, type(optimizer).__name__) and optimizer.defaults.keys() - group:
            raise CheckpointError(f"it was saved with {kind}, not {type(optimizer).__name__}")
        group["params"][:] = names  # Torch pairs parameters by position.
