"""Whole tensors, for programs that know nothing of sharding."""

from __future__ import annotations

import json
import re
import shutil
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from tshard.checkpoint import huggingface, job
from tshard.checkpoint.job import CheckpointError, StrPath
from tshard.checkpoint.materialize import meta_names
from tshard.checkpoint.reading import CONFIG_FILE, INDEX_FILE, NAMED_WEIGHTS, SINGLE_FILE
from tshard.core.tensor import ShardedTensor
from tshard.propagation.call import map_leaves

_WEIGHTS = re.compile(r"(interim-\w+\.)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def full_state_dict(source: nn.Module | Optimizer, *, rank: int | None = None) -> dict[str, Any]:
    """A copy of the state dict as plain CPU tensors. Every rank calls this.

    Tensors are gathered one at a time. With `rank`, the other ranks keep nothing and get `{}`.
    """
    if isinstance(source, Optimizer):
        return whole_state(source.state_dict(), rank)
    state = source.state_dict(keep_vars=True)
    whole = whole_state(state, rank)
    state.update(whole)  # Unlike a new dict, this one carries the modules' versions.
    return state if whole else {}


def whole_state(state: dict[str, Any], rank: int | None) -> dict[str, Any]:
    keeps = rank in (None, job.rank())
    copies: dict[Tensor, Tensor | None] = {}  # So tied tensors stay tied.

    def gather(tensor: Tensor) -> Tensor | None:
        if tensor not in copies:
            whole = tensor.detach()
            whole = whole.full_tensor() if isinstance(whole, ShardedTensor) else whole
            copies[tensor] = whole.to("cpu", copy=True) if keeps else None
        return copies[tensor]

    gathered: dict[str, Any] = map_leaves(gather, state, Tensor)
    return gathered if keeps else {}


def save_safetensors(folder: StrPath, model: nn.Module, *, max_file_bytes: int = 2 << 30) -> None:
    """Write the weights as the Hugging Face hub stores them, with the model's config if it has one.

    Every rank calls this. The first one writes, and holds one file's tensors at a time.
    """
    path, doing = job.local_path(folder), f"write {folder}"
    state = model.state_dict(keep_vars=True)
    if unset := meta_names(model):
        raise CheckpointError(f"cannot {doing}: {job.some(unset)} have no values yet")
    if others := [name for name, item in state.items() if not isinstance(item, Tensor)]:
        raise CheckpointError(f"cannot {doing}: {job.some(others)} are not tensors")

    parts: list[dict[str, Tensor]] = [{}]
    seen: set[Tensor] = set()
    filled = 0
    for name, tensor in state.items():
        if tensor not in seen:  # Of tied tensors, only the first name is stored.
            seen.add(tensor)
            if filled and filled + tensor.nbytes > max_file_bytes:
                parts.append({})
                filled = 0
            parts[-1][name] = tensor
            filled += tensor.nbytes
    names = [f"model-{i + 1:05}-of-{len(parts):05}.safetensors" for i in range(len(parts))]
    files = dict(zip(names if len(parts) > 1 else [SINGLE_FILE], parts, strict=True))

    draft = path / ".tshard-export"
    job.on_first_rank(doing, partial(_start, draft))
    try:
        for name, part in files.items():
            job.on_first_rank(doing, partial(_write, draft / name, whole_state(part, 0)))
        job.on_first_rank(doing, partial(_publish, draft, files, model))
    except CheckpointError:
        if job.rank() == 0:
            shutil.rmtree(draft, ignore_errors=True)
        raise


def _start(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)


def _write(file: Path, tensors: dict[str, Tensor]) -> None:
    from safetensors.torch import save_file

    save_file({name: t.contiguous() for name, t in tensors.items()}, file, {"format": "pt"})
    job.flush(file)


def _publish(draft: Path, files: dict[str, dict[str, Tensor]], model: nn.Module) -> None:
    """After every step, the folder opens as the old export or as the new one."""
    folder = draft.parent
    huggingface.save_config(model, draft)
    if any(_WEIGHTS.fullmatch(file.name) for file in folder.iterdir()):
        _switch_to_interim_names(draft, files)
    for name in files:
        (draft / name).replace(folder / name)
    kept = set(files)
    if SINGLE_FILE not in files:
        _put(draft, INDEX_FILE, _index(files))
        kept.add(INDEX_FILE)
    for file in list(draft.iterdir()):
        job.flush(file)
        file.replace(folder / file.name)
    job.flush(folder)
    draft.rmdir()
    for file in sorted(folder.iterdir(), key=lambda file: file.name != INDEX_FILE):
        if _WEIGHTS.fullmatch(file.name) and file.name not in kept:
            file.unlink()


def _switch_to_interim_names(draft: Path, files: dict[str, dict[str, Tensor]]) -> None:
    """Make the new export the one that opens, under names that leave the usual ones free."""
    folder, prefix = draft.parent, f"interim-{uuid.uuid4().hex[:8]}."
    for name in files:
        try:
            (folder / (prefix + name)).hardlink_to(draft / name)
        except OSError:  # Mounts of object stores have no links.
            shutil.copyfile(draft / name, folder / (prefix + name))
    index = _index({prefix + name: part for name, part in files.items()})
    if (draft / CONFIG_FILE).exists():  # One file can change the config and the weights at once.
        _put(draft, prefix + INDEX_FILE, index)
        config = json.loads((draft / CONFIG_FILE).read_bytes())
        _put(draft, CONFIG_FILE, config | {NAMED_WEIGHTS: prefix + INDEX_FILE})
    _put(draft, INDEX_FILE, index)
    (folder / SINGLE_FILE).unlink(missing_ok=True)


def _index(files: dict[str, dict[str, Tensor]]) -> dict[str, object]:
    total = sum(tensor.nbytes for part in files.values() for tensor in part.values())
    places = {key: name for name, part in files.items() for key in part}
    return {"metadata": {"total_size": total}, "weight_map": places}


def _put(draft: Path, name: str, document: object) -> None:
    """Replace a JSON file of the export in one step, once all earlier steps are on the disk."""
    (draft / "next").write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    job.flush(draft / "next")
    job.flush(draft.parent)
    (draft / "next").replace(draft.parent / name)
