"""Loading safetensors files, of which each rank reads only what its shards cover."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tshard.checkpoint import huggingface, job
from tshard.checkpoint.chunks import chunks_to_fill, require_storable
from tshard.checkpoint.job import CheckpointError, StrPath
from tshard.checkpoint.materialize import materialize
from tshard.parallel.place_params import names_by_tensor
from tshard.propagation.spec import Shape

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
CONFIG_FILE, NAMED_WEIGHTS = "config.json", "transformers_weights"
_MAPPED_AT_ONCE = 16 << 20  # Bytes.
_COMPARED_AT_ONCE = 1 << 22  # Elements.


class Stored(NamedTuple):
    """A tensor in a file, as a box of the model's tensor. Stacking gives it a leading 1."""

    file: Path
    key: str
    is_float: bool
    shape: Shape
    start: Shape = ()
    is_stacked: bool = False


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_safetensors(path: StrPath, model: nn.Module, *, strict: bool = True) -> UnmatchedKeys:
    """Load a file, an index, or a folder as on the Hugging Face hub. Every rank calls this.

    Meta tensors are allocated, and initialised if the files lack them. Values take the model's
    dtypes. Unless `strict`, keys may be missing or left over.
    """
    place, doing = job.local_path(path), f"load {path}"
    sources, unmatched = job.on_every_rank(doing, lambda: _match(place, model, strict))
    materialize(model, to_load=sources)
    targets = {names[0]: tensor for tensor, names in names_by_tensor(model).items()}
    work = [(pieces, chunks_to_fill(targets[name])) for name, pieces in sources.items()]

    def read() -> None:
        reader = _Reader()
        copies = [(piece, chunks) for pieces, chunks in work for piece in pieces]
        for piece, chunks in sorted(copies, key=lambda copy: copy[0].file):
            _copy(reader, piece, chunks)

    job.on_every_rank(doing, read)
    return unmatched


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    if not file.is_file():
        raise CheckpointError(f"{file} does not exist")
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise CheckpointError(f"{file} is truncated, or is not safetensors ({error})") from None


class _Reader:
    """Opening a file parses its whole header, but only closing it gives back the mapped pages."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._opened: Any = None
        self._mapped = 0

    def read(self, piece: Stored, index: object) -> Tensor:
        if piece.file != self._file or self._mapped > _MAPPED_AT_ONCE:
            self._file, self._opened, self._mapped = piece.file, _open(piece.file), 0
        values: Tensor = self._opened.get_slice(piece.key)[index]
        self._mapped += math.prod(piece.shape) * values.itemsize
        return values


def _files(path: Path) -> dict[Path, list[str] | None]:
    """The keys to take from each file. None takes all."""
    if path.is_dir():
        names = _named_by_config(path) or (SINGLE_FILE, INDEX_FILE)
        found = [path / name for name in names if (path / name).exists()]
        found = found[:1] or list(path.glob("*.safetensors.index.json"))
        found = found or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            others = f"; name one of {job.some([file.name for file in found])}" * bool(found)
            raise CheckpointError(f"it has no {SINGLE_FILE} and no {INDEX_FILE}{others}")
        path = found[0]
    if path.suffix.lower() != ".json":
        return {path: None}
    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON ({error})") from None
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(places, dict) and all(isinstance(name, str) for name in places.values())):
        raise CheckpointError(f'{path} needs a "weight_map" from keys to file names')
    files: dict[Path, Any] = {}
    for key, name in places.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{path} puts {key} in {name}, which is outside its folder")
        files.setdefault(path.parent / name, []).append(key)
    return files


def _named_by_config(folder: Path) -> tuple[str, ...]:
    """As for `from_pretrained`, a config may say which file in its folder has the weights."""
    try:
        return (Path(json.loads((folder / CONFIG_FILE).read_bytes())[NAMED_WEIGHTS]).name,)
    except (OSError, ValueError, KeyError, TypeError):  # The weights do not need a config.
        return ()


def _survey(path: Path) -> dict[str, Stored]:
    found = {}
    for file, listed in _files(path).items():
        with _open(file) as opened:
            present = opened.keys()
            if absent := sorted(set(listed or ()) - set(present)):
                raise CheckpointError(f"{file} lacks {job.some(absent)}, which the index lists")
            for key in listed or present:
                part = opened.get_slice(key)
                is_float = part.get_dtype().startswith(("F", "BF", "C"))
                found[key] = Stored(file, key, is_float, tuple(part.get_shape()))
    return found


def _match(
    path: Path, model: nn.Module, strict: bool
) -> tuple[dict[str, list[Stored]], UnmatchedKeys]:
    """The pieces of each tensor, under its first name. Nothing is read until all is checked."""
    stored, own, reader = _survey(path), model.state_dict(keep_vars=True), _Reader()
    require_storable(own)
    recipes = huggingface.recipes(model, list(stored))
    sources, missing, used = {}, [], set[str]()
    for tensor, names in names_by_tensor(model).items():
        given = [recipes[name] for name in names if name in recipes]
        used.update(key for recipe in given for keys in recipe.keys for key in keys)
        if not any(name in own for name in names):
            continue  # A buffer that is computed, never stored.
        if given:
            sources[names[0]] = _pieces(names[0], tensor, given[0], stored)
            for other in given[1:]:
                _require_equal(reader, stored[given[0].keys[0][0]], stored[other.keys[0][0]])
        else:
            missing.append(names[0])
    left = [key for key in stored if key not in used and not huggingface.is_obsolete(model, key)]
    if (missing or left) and (strict or not sources):
        faults = [f"it lacks {job.some(missing)}"] * bool(missing)
        faults += [f"it has {job.some(left)}, which the model lacks"] * bool(left)
        hint = "; pass strict=False if that is intended" * bool(sources)
        raise CheckpointError(", and ".join(faults) + hint)
    return sources, UnmatchedKeys(missing, left)


def _require_equal(reader: _Reader, first: Stored, second: Stored) -> None:
    """Files may store a tied tensor under each name. If they differ, one would be lost."""
    step = max(1, _COMPARED_AT_ONCE // max(1, math.prod(first.shape[1:])))
    blocks = [slice(i, i + step) for i in range(0, first.shape[0], step)] if first.shape else [()]
    if first.shape != second.shape or not all(
        torch.equal(reader.read(first, rows), reader.read(second, rows)) for rows in blocks
    ):
        raise CheckpointError(
            f"{first.key} and {second.key} differ, but the model ties them; build it untied"
        )


def _pieces(
    name: str, tensor: Tensor, recipe: huggingface.Recipe, stored: dict[str, Stored]
) -> list[Stored]:
    groups = [[stored[key] for key in keys] for keys in recipe.keys]
    first = groups[0][0]
    if recipe.unsupported:
        raise CheckpointError(
            f"{first.key} needs transformers' {recipe.unsupported} to become {name}; load the "
            "model once with from_pretrained and write it with save_safetensors"
        )

    def blank(piece: Stored) -> Tensor:
        return torch.empty(piece.shape, device="meta")

    parts = [torch.stack([*map(blank, g)]) if recipe.stacks else blank(g[0]) for g in groups]
    shape = (torch.cat(parts, recipe.dim) if len(parts) > 1 else parts[0]).shape
    if shape != tensor.shape:
        raise CheckpointError(
            f"{first.key} in {first.file.name} gives {name} the shape {list(shape)}, "
            f"but the model has {list(tensor.shape)}"
        )
    if first.is_float != (tensor.is_floating_point() or tensor.is_complex()):
        raise CheckpointError(f"{first.key} cannot become {tensor.dtype}; is it quantised?")
    pieces, start = [], [0] * tensor.ndim
    for group, part in zip(groups, parts, strict=True):
        for i, piece in enumerate(group):
            piece = piece._replace(start=tuple(start))
            if recipe.stacks:
                place = (start[0] + i, *start[1:])
                piece = piece._replace(shape=(1, *piece.shape), start=place, is_stacked=True)
            pieces.append(piece)
        if start:
            start[recipe.dim] += part.shape[recipe.dim]
    return pieces


def _copy(reader: _Reader, piece: Stored, chunks: list[tuple[Shape, Tensor]]) -> None:
    for start, view in chunks:
        read, written = [], []
        for at, size, to, room in zip(piece.start, piece.shape, start, view.shape, strict=True):
            low, high = max(at, to), min(at + size, to + room)
            read.append(slice(low - at, high - at))
            written.append(slice(low - to, high - to))
        if all(part.start < part.stop for part in read):
            view[tuple(written)].copy_(reader.read(piece, tuple(read[piece.is_stacked :])))
