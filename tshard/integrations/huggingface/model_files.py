"""Finding the files of a stored model, in a folder or on the Hugging Face hub."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tshard.checkpoint import job, weight_files
from tshard.checkpoint.job import CheckpointError
from tshard.checkpoint.weight_files import CONFIG_FILE, NAMED_WEIGHTS, Stored

GENERATION_FILE, _ADAPTER_FILE = "generation_config.json", "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_DOWNLOADS_AT_ONCE = 8

_Getter = Callable[[str], Path | None]


class ModelFiles(NamedTuple):
    folder: Path
    is_diffusers: bool
    tensors: dict[str, Stored]
    adapter: Path | None = None  # The folder of a peft adapter.


def fetch(
    name: job.StrPath, revision: str | None, subfolder: str, variant: str | None
) -> ModelFiles:
    """Find the config, one set of weights and any adapter. Nothing else is downloaded."""
    get = _getter(name, revision, subfolder)
    if (adapter_file := get(_ADAPTER_FILE)) is None:
        return _fetch_model(get, subfolder, variant)
    if not any(map(get, _ADAPTER_WEIGHTS)):
        raise CheckpointError(f"it has an {_ADAPTER_FILE}, but no {_ADAPTER_WEIGHTS[0]}")
    # As for transformers, only a local folder's own model goes before the one that it names.
    if not Path(name, subfolder, CONFIG_FILE).expanduser().is_file():
        config = weight_files.read_json(adapter_file)
        base = config.get("base_model_name_or_path") if isinstance(config, dict) else None
        if not base:
            raise CheckpointError(f"{adapter_file} names no base_model_name_or_path; add it there")
        get, subfolder = _getter(base, None, ""), ""
    return _fetch_model(get, subfolder, variant)._replace(adapter=adapter_file.parent)


def _fetch_model(get: _Getter, subfolder: str, variant: str | None) -> ModelFiles:
    if (config_file := get(CONFIG_FILE)) is None:
        hint = 'for a part of a pipeline, pass its subfolder, such as subfolder="unet"'
        raise CheckpointError(f"{Path(subfolder, CONFIG_FILE)} was not found there; {hint}")
    config = weight_files.read_json(config_file)
    if not isinstance(config, dict):
        raise CheckpointError(f"{config_file} must hold a JSON object")
    configs = [config, *(part for part in config.values() if isinstance(part, dict))]
    if any(part.get("quantization_config") for part in configs):
        # Its scales would pass for keys that are left over, and the weights would be wrong.
        raise CheckpointError(
            "it is quantised; load it with its own library and pass the model to shard_module"
        )
    is_diffusers = "_class_name" in config and "model_type" not in config
    stem = weight_files.DIFFUSERS_STEM if is_diffusers else weight_files.TRANSFORMERS_STEM
    names = weight_files.usual_names(stem, variant)
    if config.get(NAMED_WEIGHTS):
        names = [Path(config[NAMED_WEIGHTS]).name]
    weights = next(filter(None, map(get, names)), None)
    if weights is None and variant:
        raise CheckpointError(f"it has none of {job.some(names)}")
    weights = weights or weight_files.find_in(config_file.parent, stem)
    parts = [file.relative_to(weights.parent).as_posix() for file in weight_files.files_of(weights)]
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        list(threads.map(get, parts))
    if not is_diffusers:
        get(GENERATION_FILE)
    return ModelFiles(config_file.parent, is_diffusers, weight_files.survey(weights))


def _getter(name: job.StrPath, revision: str | None, subfolder: str) -> _Getter:
    """A function that gives the local path of one of the model's files, if it has that file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    local = Path(name).expanduser()
    if not local.is_dir() and (local.is_absolute() or local.exists()):
        raise CheckpointError(f"{name} is not a folder")

    def get(file: str) -> Path | None:
        if local.is_dir():
            return local / subfolder / file if (local / subfolder / file).is_file() else None
        try:
            return Path(hf_hub_download(str(name), file, subfolder=subfolder, revision=revision))
        except EntryNotFoundError as error:
            if file == CONFIG_FILE and isinstance(error, FileNotFoundError):
                raise  # The hub cannot be reached, and this error says so.
            return None

    return get
