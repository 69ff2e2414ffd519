"""Loading a model's files, of which each rank reads only what its shards cover."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tshard.checkpoint import huggingface, job
from tshard.checkpoint.chunks import chunks_to_fill, require_storable
from tshard.checkpoint.huggingface import Conversion
from tshard.checkpoint.job import CheckpointError, StrPath
from tshard.checkpoint.materialize import materialize
from tshard.checkpoint.weight_files import Reader, Stored, find_in, survey
from tshard.parallel.place_params import names_by_tensor
from tshard.parallel.wrappers import by_plain_name, plain_name, unwrapped
from tshard.propagation.spec import Shape

_COMPARED_AT_ONCE = 1 << 22  # Elements.
_Chunks = list[tuple[Shape, Tensor]]


class UnmatchedKeys(NamedTuple):
    """The model's tensors that the files lack, and the files' tensors that the model lacks."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _Source(NamedTuple):
    """Where one of the model's tensors comes from: pieces of files, or a conversion's result."""

    tensor: Tensor
    pieces: list[Stored]
    conversion: Conversion | None = None


def load_safetensors(path: StrPath, model: nn.Module, *, strict: bool = True) -> UnmatchedKeys:
    """Read each rank's slices of a model's files. Every rank calls this.

    Values take the model's dtypes. Meta tensors are allocated, and initialised if the files lack
    them. Keys are matched to the model's names without `torch.compile` and `checkpoint_wrapper`,
    and are renamed and converted as transformers and diffusers do for their models.

    Args:
        path: A local file, an index, or a folder as on the Hugging Face hub. `.bin` files are read
            too, with `weights_only=True`.
        model: A sharded or plain model, which may be on the meta device.
        strict: Whether keys that are missing or left over are an error.

    Returns:
        The lists `missing_keys` and `unexpected_keys`, as a named tuple.

    Raises:
        CheckpointError: A file is missing or damaged, or does not fit the model. The model has
            then not been changed.

    Example:
        ```py
        missing, unexpected = tshard.load_safetensors("export", classifier, strict=False)
        ```
    """
    place, doing = job.local_path(path), f"load {path}"
    stem = huggingface.weights_stem(unwrapped(model))
    stored = job.on_every_rank(
        doing, lambda: survey(find_in(place, stem) if place.is_dir() else place)
    )
    return load_stored(doing, stored, model, strict)


def load_stored(
    doing: str, stored: dict[str, Stored], model: nn.Module, strict: bool
) -> UnmatchedKeys:
    """`load_safetensors`, for files that have been surveyed."""
    model = unwrapped(model)
    sources, unmatched = job.on_every_rank(doing, lambda: _match(stored, model, strict))
    materialize(model, to_load=sources)
    chunks = {name: chunks_to_fill(source.tensor) for name, source in sources.items()}
    job.on_every_rank(doing, lambda: _read(stored, sources, chunks))
    return unmatched


def _read(
    stored: dict[str, Stored], sources: dict[str, _Source], chunks: dict[str, _Chunks]
) -> None:
    reader = Reader()
    copies = [(piece, chunks[name]) for name, source in sources.items() for piece in source.pieces]
    for piece, targets in sorted(copies, key=lambda copy: copy[0].file):
        _copy(reader, piece, targets)

    def whole(key: str, dtype: torch.dtype) -> Tensor:
        return reader.read(stored[key], ...).to(dtype)

    converted: dict[Conversion, list[str]] = {}
    for name, source in sources.items():
        if source.conversion is not None:
            converted.setdefault(source.conversion, []).append(name)
    for conversion, names in converted.items():
        made = conversion.run(partial(whole, dtype=sources[names[0]].tensor.dtype))
        for name in names:
            for start, view in chunks[name]:
                box = tuple(slice(at, at + n) for at, n in zip(start, view.shape, strict=True))
                view.copy_(made[name][box])


def _stored_tensors(model: nn.Module) -> dict[Tensor, list[str]]:
    """The plain names of each tensor, but for buffers that are computed and never stored."""
    own = by_plain_name(model.state_dict(keep_vars=True))
    named = {t: [*map(plain_name, names)] for t, names in names_by_tensor(model).items()}
    return {tensor: names for tensor, names in named.items() if any(name in own for name in names)}


def unmatched_keys(
    stored: dict[str, Stored], model: nn.Module, recipes: dict[str, huggingface.Recipe]
) -> UnmatchedKeys:
    missing, used = [], set[str]()
    for names in names_by_tensor(model).values():
        given = [recipes[name] for name in map(plain_name, names) if name in recipes]
        used.update(key for recipe in given for keys in recipe.keys for key in keys)
    for names in _stored_tensors(model).values():
        if not any(name in recipes for name in names):
            missing.append(names[0])
    left = [key for key in stored if key not in used and not huggingface.is_obsolete(model, key)]
    return UnmatchedKeys(missing, left)


def broken_ties(
    stored: dict[str, Stored], model: nn.Module, recipes: dict[str, huggingface.Recipe]
) -> list[tuple[str, str]]:
    """Pairs of names that the model ties, but under which the files hold different values."""
    found = []
    for names in _stored_tensors(model).values():
        pieces = {name: stored[recipes[name].keys[0][0]] for name in names if name in recipes}
        given = list(pieces)
        found += [(given[0], n) for n in given[1:] if not _is_equal(pieces[given[0]], pieces[n])]
    return found


def _is_equal(first: Stored, second: Stored) -> bool:
    step = max(1, _COMPARED_AT_ONCE // max(1, math.prod(first.shape[1:])))
    blocks = [slice(i, i + step) for i in range(0, first.shape[0], step)] if first.shape else [()]
    one = Reader()
    other = one if first.file == second.file else Reader()
    return first.shape == second.shape and all(
        torch.equal(one.read(first, rows), other.read(second, rows)) for rows in blocks
    )


def _match(
    stored: dict[str, Stored], model: nn.Module, strict: bool
) -> tuple[dict[str, _Source], UnmatchedKeys]:
    """The source of each tensor, under one of its names. Nothing is read until all is checked."""
    require_storable(model.state_dict(keep_vars=True))
    recipes = huggingface.recipes(model, stored)
    sources = {}
    for tensor, names in _stored_tensors(model).items():
        if name := next((name for name in names if name in recipes), None):
            pieces = _pieces(name, tensor, recipes[name], stored)
            sources[name] = _Source(tensor, pieces, recipes[name].conversion)
    if broken := broken_ties(stored, model, recipes):  # One of two values would be lost.
        first, second = broken[0]
        raise CheckpointError(
            f"{first} and {second} differ, but the model ties them; build it untied"
        )
    missing, left = unmatched = unmatched_keys(stored, model, recipes)
    if (missing or left) and (strict or not sources):
        faults = [f"it lacks {job.some(missing)}"] * bool(missing)
        faults += [f"it has {job.some(left)}, which the model lacks"] * bool(left)
        hint = "; pass strict=False if that is intended" * bool(sources)
        raise CheckpointError(", and ".join(faults) + hint)
    return sources, unmatched


def _pieces(
    name: str, tensor: Tensor, recipe: huggingface.Recipe, stored: dict[str, Stored]
) -> list[Stored]:
    """The boxes of the tensor that files hold as they are. One that is converted has none."""
    groups = [[stored[key] for key in keys] for keys in recipe.keys if keys]
    first = groups[0][0]

    def blank(piece: Stored) -> Tensor:
        return torch.empty(piece.shape, device="meta")

    if recipe.conversion is None:
        parts = [torch.stack([*map(blank, g)]) if recipe.stacks else blank(g[0]) for g in groups]
        shape = tuple((torch.cat(parts, recipe.dim) if len(parts) > 1 else parts[0]).shape)
    else:
        groups, parts, shape = [], [], recipe.shape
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


def _copy(reader: Reader, piece: Stored, chunks: _Chunks) -> None:
    for start, view in chunks:
        read, written = [], []
        for at, size, to, room in zip(piece.start, piece.shape, start, view.shape, strict=True):
            low, high = max(at, to), min(at + size, to + room)
            read.append(slice(low - at, high - at))
            written.append(slice(low - to, high - to))
        if all(part.start < part.stop for part in read):
            view[tuple(written)].copy_(reader.read(piece, tuple(read[piece.is_stacked :])))
