"""Whole tensors, for programs that know nothing of sharding."""

from __future__ import annotations

import json
import re
import shutil
import uuid
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from tshard._torch import state_dicts
from tshard.checkpoint import huggingface, job, stages
from tshard.checkpoint.job import CheckpointError, StrPath
from tshard.checkpoint.materialize import meta_names
from tshard.checkpoint.weight_files import CONFIG_FILE, NAMED_WEIGHTS
from tshard.comm.meetings import meet
from tshard.comm.mesh import mesh_in
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel.wrappers import by_plain_name, unwrapped
from tshard.propagation.call import leaves, map_leaves


class _Part(NamedTuple):
    """One file of an export: the rank that writes it, and the bytes of each of its tensors."""

    writer: int
    sizes: dict[str, int]


def full_state_dict(source: nn.Module | Optimizer, *, rank: int | None = None) -> dict[str, Any]:
    """Copy a state dict as plain CPU tensors, gathered one at a time. Every rank calls this.

    Args:
        source: A model or an optimizer.
        rank: The only rank that keeps the copy. By default all do.

    Returns:
        The state dict, or `{}` on a rank that keeps nothing. Tied tensors stay tied, and names are
        those of the model without `torch.compile` and `checkpoint_wrapper`.

    Raises:
        ValueError: `rank` is not a rank of the job.

    Example:
        ```py
        if state := tshard.full_state_dict(model, rank=0):
            torch.save(state, "model.pt")
        ```
    """
    if rank is not None and rank not in range(job.size()):
        raise ValueError(f"full_state_dict: rank must be in range({job.size()}), not {rank!r}")
    if isinstance(source, Optimizer):
        return whole_state(source.state_dict(), rank)
    state = unwrapped(source).state_dict(keep_vars=True)
    whole = whole_state(state, rank)
    _refill(state, whole)  # Unlike a new dict, this one carries the modules' versions.
    _refill(versions := state_dicts.module_versions(state), versions)
    return state if whole else {}


def _refill(table: dict[str, Any], items: dict[str, Any]) -> None:
    plain = by_plain_name(items)
    table.clear()
    table.update(plain)


def whole_state(state: dict[str, Any], rank: int | None) -> dict[str, Any]:
    keeps = rank in (None, job.rank())
    specs = [spec_of(tensor) for tensor in leaves(state, ShardedTensor)]
    for mesh in dict.fromkeys(mesh_in(spec) for spec in specs):
        axes = {a for s in specs if s.mesh is mesh for a in (*s.shard_axes, *s.partial_axes)}
        meet(mesh, tuple(sorted(axes)), "whole weights", "gathering the weights")
    copies: dict[Tensor, Tensor | None] = {}  # So tied tensors stay tied.

    def gather(tensor: Tensor) -> Tensor | None:
        if tensor not in copies:
            whole = _whole(tensor.detach())
            copies[tensor] = whole.to("cpu", copy=True) if keeps else None
        return copies[tensor]

    gathered: dict[str, Any] = map_leaves(gather, state, Tensor)
    return gathered if keeps else {}


def _whole(tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensor.full_tensor()
    inner = state_dicts.inner_tensors(tensor)  # Quantising a sharded weight puts the shards inside.
    wholes = {name: _whole(part) for name, part in inner.items()}
    if all(wholes[name] is part for name, part in inner.items()):
        return tensor
    return state_dicts.maker_like(tensor)(wholes)


def save_safetensors(folder: StrPath, model: nn.Module, *, max_file_bytes: int = 2 << 30) -> None:
    """Write the weights as the Hugging Face hub stores them. Every rank calls this.

    A model of transformers or diffusers gets its config too, so that their `from_pretrained` opens
    the folder. Names are those of the model without `torch.compile` and `checkpoint_wrapper`.

    Args:
        folder: Where to write. An earlier export there is replaced.
        model: A sharded or plain model, or this rank's pipeline stage. The first rank of each
            stage writes its weights.
        max_file_bytes: The size at which a new file starts. A rank holds one file at a time.

    Raises:
        CheckpointError: The folder cannot be written, or the state is not all tensors with values.

    Example:
        ```py
        tshard.save_safetensors("export", model)
        plain = transformers.AutoModelForCausalLM.from_pretrained("export")
        ```
    """
    path, doing = job.local_path(folder), f"write {folder}"
    state = by_plain_name(unwrapped(model).state_dict(keep_vars=True))

    def sizes() -> dict[str, int]:
        if unset := meta_names(model):
            raise CheckpointError(f"{job.some(unset)} have no values yet")
        if others := [name for name, item in state.items() if not isinstance(item, Tensor)]:
            raise CheckpointError(f"{job.some(others)} are not tensors")
        first_names: dict[Tensor, str] = {}  # Of tied tensors, only the first name is stored.
        for name, tensor in state.items():
            first_names.setdefault(tensor, name)
        return {name: tensor.nbytes for tensor, name in first_names.items()}

    parts = _divide(job.gathered(job.on_every_rank(doing, sizes)), max_file_bytes)
    stages.require_one_meaning(doing, state)
    stem = huggingface.weights_stem(unwrapped(model))
    names = [f"{stem}-{i + 1:05}-of-{len(parts):05}.safetensors" for i in range(len(parts))]
    files = dict(zip(names if len(parts) > 1 else [f"{stem}.safetensors"], parts, strict=True))

    draft = path / ".tshard-export"
    job.on_first_rank(doing, partial(_start, draft))
    try:
        for name, part in files.items():
            own = {key: state[key] for key in part.sizes if key in state}
            write = partial(_write, draft / name, whole_state(own, part.writer), part.writer)
            job.on_every_rank(doing, write)
            del write  # It holds a whole file's tensors.
        job.on_first_rank(doing, partial(_publish, draft, files, unwrapped(model), stem))
    except CheckpointError:
        if job.rank() == 0:
            shutil.rmtree(draft, ignore_errors=True)
        raise


def _divide(sizes_by_rank: list[dict[str, int]], max_file_bytes: int) -> list[_Part]:
    """Each tensor is written by the first rank that has it."""
    parts: list[_Part] = []
    seen: set[str] = set()
    filled = 0
    for rank, sizes in enumerate(sizes_by_rank):
        for name, size in sizes.items():
            if name in seen:
                continue
            if not parts or parts[-1].writer != rank or (filled and filled + size > max_file_bytes):
                parts.append(_Part(rank, {}))
                filled = 0
            seen.add(name)
            parts[-1].sizes[name] = size
            filled += size
    return parts or [_Part(0, {})]


def _start(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)


def _write(file: Path, tensors: dict[str, Tensor], writer: int) -> None:
    from safetensors.torch import save_file

    if job.rank() != writer:
        return
    if not file.parent.is_dir():
        raise CheckpointError(f"{file.parent} is missing; all stages must see one folder")
    save_file({name: t.contiguous() for name, t in tensors.items()}, file, {"format": "pt"})
    job.flush(file)


def _publish(draft: Path, files: dict[str, _Part], model: nn.Module, stem: str) -> None:
    """After every step, the folder opens as the old export or as the new one."""
    folder, single, index = draft.parent, f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    weights = re.compile(
        rf"(interim-\w+\.)?{stem}(-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?"
    )
    huggingface.save_config(model, draft)
    if any(weights.fullmatch(file.name) for file in folder.iterdir()):
        _switch_to_interim_names(draft, files, index, huggingface.is_pretrained(model))
        (folder / single).unlink(missing_ok=True)
    for name in files:
        (draft / name).replace(folder / name)
    kept = set(files)
    if single not in files:
        _put(draft, index, _index(files))
        kept.add(index)
    for file in list(draft.iterdir()):
        job.flush(file)
        file.replace(folder / file.name)
    job.flush(folder)
    draft.rmdir()
    for file in sorted(folder.iterdir(), key=lambda file: file.name != index):
        if weights.fullmatch(file.name) and file.name not in kept:
            file.unlink()


def _switch_to_interim_names(
    draft: Path, files: dict[str, _Part], index_name: str, config_names_weights: bool
) -> None:
    """Make the new export the one that opens, under names that leave the usual ones free."""
    folder, prefix = draft.parent, f"interim-{uuid.uuid4().hex[:8]}."
    for name in files:
        try:
            (folder / (prefix + name)).hardlink_to(draft / name)
        except OSError:  # Mounts of object stores have no links.
            shutil.copyfile(draft / name, folder / (prefix + name))
    index = _index({prefix + name: part for name, part in files.items()})
    if config_names_weights:  # One file can change the config and the weights at once.
        _put(draft, prefix + index_name, index)
        config = json.loads((draft / CONFIG_FILE).read_bytes())
        _put(draft, CONFIG_FILE, config | {NAMED_WEIGHTS: prefix + index_name})
    _put(draft, index_name, index)


def _index(files: dict[str, _Part]) -> dict[str, object]:
    total = sum(size for part in files.values() for size in part.sizes.values())
    places = {key: name for name, part in files.items() for key in part.sizes}
    return {"metadata": {"total_size": total}, "weight_map": places}


def _put(draft: Path, name: str, document: object) -> None:
    """Replace a JSON file of the export in one step, once all earlier steps are on the disk."""
    (draft / "next").write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    job.flush(draft / "next")
    job.flush(draft.parent)
    (draft / "next").replace(draft.parent / name)
