"""A model's files as the Hugging Face hub has them: finding them, and reading slices of them."""

from __future__ import annotations

import json
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tshard.checkpoint import job
from tshard.checkpoint.job import CheckpointError
from tshard.propagation.spec import Shape

CONFIG_FILE, NAMED_WEIGHTS = "config.json", "transformers_weights"
TRANSFORMERS_STEM, DIFFUSERS_STEM = "model", "diffusion_pytorch_model"
_MAPPED_AT_ONCE = 16 << 20  # Bytes.
_WIDE_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.half,
    "BF16": torch.bfloat16,
}


class Stored(NamedTuple):
    """A tensor in a file, as a box of the model's tensor. Stacking gives it a leading 1."""

    file: Path
    key: str
    is_float: bool
    shape: Shape
    float_dtype: torch.dtype | None  # Set only for the dtypes that a model can be built in.
    start: Shape = ()
    is_stacked: bool = False


def usual_names(stem: str, variant: str | None = None) -> list[str]:
    """The names of a model's weights, in the order in which its library looks for them."""
    tag = f".{variant}" if variant else ""
    pickled = "pytorch_model" if stem == TRANSFORMERS_STEM else stem
    names = []
    for base, suffix in ((stem, "safetensors"), (pickled, "bin")):
        single, index = f"{base}{tag}.{suffix}", f"{base}.{suffix}.index{tag}.json"
        names += [single, index] if stem == TRANSFORMERS_STEM else [index, single]
    return names


def find_in(folder: Path, stem: str) -> Path:
    """The file or index with the weights. Any safetensors come before a `.bin` file."""
    names = _named_by_config(folder) or [*usual_names(stem), *usual_names(TRANSFORMERS_STEM)]
    usual = [folder / name for name in names if (folder / name).exists()]
    found = [file for file in usual if ".safetensors" in file.name][:1]
    found = found or list(folder.glob("*.safetensors.index.json"))
    found = found or sorted(folder.glob("*.safetensors")) or usual[:1]
    if len(found) != 1:
        others = f"; name one of {job.some([file.name for file in found])}" * bool(found)
        raise CheckpointError(f"it has no {' and no '.join(usual_names(stem)[:2])}{others}")
    return found[0]


def _named_by_config(folder: Path) -> list[str]:
    """As for `from_pretrained`, a config may say which file in its folder has the weights."""
    try:
        return [Path(json.loads((folder / CONFIG_FILE).read_bytes())[NAMED_WEIGHTS]).name]
    except (OSError, ValueError, KeyError, TypeError):  # The weights do not need a config.
        return []


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON ({error})") from None


def files_of(path: Path) -> dict[Path, list[str] | None]:
    """The keys to take from each file of an index. None takes all, as from a single file."""
    if path.suffix.lower() != ".json":
        return {path: None}
    index = read_json(path)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(places, dict) and all(isinstance(name, str) for name in places.values())):
        raise CheckpointError(f'{path} needs a "weight_map" from keys to file names')
    files: dict[Path, Any] = {}
    for key, name in places.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{path} puts {key} in {name}, which is outside its folder")
        files.setdefault(path.parent / name, []).append(key)
    return files


def survey(path: Path) -> dict[str, Stored]:
    """Every tensor of a file or an index, by its key."""
    found: dict[str, Stored] = {}
    for file, listed in files_of(path).items():
        opened = _open(file)
        present = opened.keys()
        if absent := sorted(set(listed or ()) - set(present)):
            raise CheckpointError(f"{file} lacks {job.some(absent)}, which the index lists")
        found |= {key: opened.describe(key) for key in listed or present}
    return found


class _Safetensors:
    is_mapped = True

    def __init__(self, file: Path) -> None:
        from safetensors import SafetensorError, safe_open

        self._file = file
        try:
            self._opened: Any = safe_open(file, "pt")
        except SafetensorError as error:
            raise CheckpointError(f"{file} is truncated, or is not safetensors ({error})") from None

    def keys(self) -> list[str]:
        return list(self._opened.keys())

    def describe(self, key: str) -> Stored:
        part = self._opened.get_slice(key)
        code, shape = part.get_dtype(), tuple(part.get_shape())
        is_float = code.startswith(("F", "BF", "C"))
        return Stored(self._file, key, is_float, shape, _WIDE_FLOATS.get(code))

    def read(self, key: str, index: Any) -> Tensor:
        values: Tensor = self._opened.get_slice(key)[index]
        return values


class _Pickled:
    """What `torch.save` wrote. Its format from before torch 1.6 can only be read whole."""

    def __init__(self, file: Path) -> None:
        self._file, self.is_mapped = file, zipfile.is_zipfile(file)
        try:
            state = torch.load(file, "cpu", weights_only=True, mmap=self.is_mapped)
        except pickle.UnpicklingError as error:  # Torch wraps the cause in long advice.
            cause = "is damaged, or holds more than weights"
            if not self.is_mapped:
                cause += ", or has the format from before torch 1.6, which this torch may refuse"
            raise CheckpointError(f"{file} {cause} ({error.__context__ or error})") from None
        except Exception as error:  # Unpickling can raise anything.
            raise CheckpointError(f"{file} is truncated or damaged ({error!r})") from error
        if not isinstance(state, dict):
            raise CheckpointError(f"{file} holds a {type(state).__name__}, not a state dict")
        self._tensors = {key: item for key, item in state.items() if isinstance(item, Tensor)}

    def keys(self) -> list[str]:
        return list(self._tensors)

    def describe(self, key: str) -> Stored:
        tensor = self._tensors[key]
        is_float = tensor.is_floating_point() or tensor.is_complex()
        dtype = tensor.dtype if tensor.dtype in _WIDE_FLOATS.values() else None
        return Stored(self._file, key, is_float, tuple(tensor.shape), dtype)

    def read(self, key: str, index: Any) -> Tensor:
        return self._tensors[key].detach()[index]


def _open(file: Path) -> _Safetensors | _Pickled:
    if not file.is_file():
        raise CheckpointError(f"{file} does not exist")
    return _Pickled(file) if file.suffix == ".bin" else _Safetensors(file)


class Reader:
    """Opening a file parses its whole header, but only closing it gives back the mapped pages."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._opened: Any = None
        self._mapped = 0

    def read(self, piece: Stored, index: object) -> Tensor:
        if piece.file != self._file or self._mapped > _MAPPED_AT_ONCE:
            self._opened = None  # So that two files are never held at once.
            self._file, self._opened, self._mapped = piece.file, _open(piece.file), 0
        values: Tensor = self._opened.read(piece.key, index)
        if self._opened.is_mapped:
            self._mapped += math.prod(piece.shape) * values.itemsize
        return values
