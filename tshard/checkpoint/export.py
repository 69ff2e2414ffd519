"""Whole tensors, for programs that know nothing of sharding."""

from __future__ import annotations

import json
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from tshard.checkpoint import huggingface, job
from tshard.checkpoint.job import CheckpointError, StrPath
from tshard.checkpoint.materialize import meta_names
from tshard.checkpoint.reading import INDEX_FILE, SINGLE_FILE
from tshard.core.tensor import ShardedTensor
from tshard.propagation.call import map_leaves

_PART_FILE = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def full_state_dict(source: nn.Module | Optimizer, *, rank: int | None = None) -> dict[str, Any]:
    """A copy of the state dict as plain CPU tensors. Every rank calls this.

    Tensors are gathered one at a time. With `rank`, the other ranks keep nothing and get `{}`.
    """
    if isinstance(source, Optimizer):
        return _whole(source.state_dict(), rank)
    state = source.state_dict(keep_vars=True)
    whole = _whole(state, rank)
    state.update(whole)  # Unlike a new dict, this one carries the modules' versions.
    return state if whole else {}


def _whole(state: dict[str, Any], rank: int | None) -> dict[str, Any]:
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
    for name, part in files.items():
        job.on_first_rank(doing, partial(_write, draft / name, _whole(part, 0)))
    job.on_first_rank(doing, partial(_publish, draft, files, model))


def _start(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)


def _write(file: Path, tensors: dict[str, Tensor]) -> None:
    from safetensors.torch import save_file

    save_file({name: t.contiguous() for name, t in tensors.items()}, file, {"format": "pt"})
    job.flush(file)


def _publish(draft: Path, files: dict[str, dict[str, Tensor]], model: nn.Module) -> None:
    """Until its index arrives a set of files cannot be opened, so old and new never mix."""
    folder = draft.parent
    huggingface.save_config(model, draft)
    if SINGLE_FILE not in files:
        total = sum(tensor.nbytes for part in files.values() for tensor in part.values())
        places = {key: name for name, part in files.items() for key in part}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (draft / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
        (folder / INDEX_FILE).unlink(missing_ok=True)
    new = sorted(draft.iterdir(), key=lambda file: file.name == INDEX_FILE)
    for file in new:
        file.replace(folder / file.name)
    draft.rmdir()
    for file in list(folder.iterdir()):
        is_weights = file.name in (SINGLE_FILE, INDEX_FILE) or _PART_FILE.fullmatch(file.name)
        if is_weights and draft / file.name not in new:
            file.unlink()
