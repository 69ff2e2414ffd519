"""`from_pretrained`: build a stored model empty, shard it, and read each rank's slices.

transformers and diffusers are imported only when one of their models is loaded.
"""

from __future__ import annotations

import copy
import importlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tshard.checkpoint import huggingface, job, reading, weight_files
from tshard.checkpoint.job import CheckpointError
from tshard.checkpoint.weight_files import CONFIG_FILE, Stored
from tshard.comm.mesh import mesh_of
from tshard.integrations.huggingface.model_files import GENERATION_FILE, ModelFiles, fetch
from tshard.model_sharding import shard_module
from tshard.parallel.place_params import names_by_tensor, replace_tensor


def from_pretrained(
    name: job.StrPath,
    mesh: DeviceMesh,
    plan: Any = None,
    *,
    model_class: Any = None,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    config: Any = None,
    subfolder: str = "",
    variant: str | None = None,
    output_loading_info: bool = False,
    **options: Any,
) -> Any:
    """Load a model of transformers or diffusers, sharded. Every rank calls this.

    Each rank reads just its slices of the safetensors or `.bin` files, and no code in them is run.
    Weights that the files lack are initialised. The first rank logs those, and the keys left over.

    Args:
        name: A repository on the Hugging Face hub, or a folder. If it holds a peft adapter, that is
            added to its base model, frozen, as transformers does.
        mesh: The mesh to shard over.
        plan: As for `shard_module`. By default, a mesh axis that is not the data's takes the
            model's own `tp_plan`.
        model_class: A model class or an auto class. By default it is the one in the config or, if
            transformers does not know that, its class for this config that fits the weights best.
        dtype: The weights' dtype. The default is the library's: the stored one for transformers,
            and float32 for diffusers. Modules that the library keeps in float32 stay so.
        revision: A branch, tag or commit on the hub.
        config: A config to use instead of the stored one.
        subfolder: The model's folder within `name`, such as a pipeline's "unet".
        variant: The files' variant, such as "fp16".
        output_loading_info: Also return what was not loaded.
        **options: Passed to `shard_module`.

    Returns:
        The model in eval mode. With `output_loading_info`, a pair of the model and a dict with
        `missing_keys` and `unexpected_keys`.

    Raises:
        CheckpointError: The files are missing, damaged or quantised, or do not fit the model.
        ValueError: The mesh needs a plan, and the model has none.

    Example:
        ```py
        mesh = tshard.init_device_mesh("cuda", (4, 2), mesh_dim_names=("dp", "tp"))
        model = tshard.from_pretrained("Qwen/Qwen3-8B", mesh, local_batch="dp", fully_shard="dp")
        ```
    """
    doing = f"load {name}"
    files = job.on_every_rank(doing, lambda: fetch(name, revision, subfolder, variant))
    build = _build_diffusers if files.is_diffusers else _build_transformers
    model = job.on_every_rank(doing, lambda: build(files, model_class, config, _dtype_of(dtype)))
    for buffer, names in names_by_tensor(model).items():
        if not buffer.is_meta:
            replace_tensor(model, names, buffer.to(mesh_of(mesh).device))
    shard_module(
        model, mesh, _default_plan(model, mesh, options) if plan is None else plan, **options
    )
    unmatched = reading.load_stored(doing, files.tensors, model, strict=False)
    if files.is_diffusers:
        model.register_to_config(_name_or_path=str(name))
        info = _report_as_diffusers(model, str(name), unmatched)
    else:
        model.name_or_path = model.config.name_or_path = str(name)
        info = _report_as_transformers(model, str(name), unmatched)
    if files.adapter is not None:
        adapter_info = job.on_every_rank(doing, lambda: model.load_adapter(str(files.adapter)))
        info = dict(adapter_info.to_dict())
    model.eval()
    return (model, info) if output_loading_info else model


def _dtype_of(given: torch.dtype | str | None) -> torch.dtype | None:
    if given is None or given == "auto":
        return None
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise CheckpointError(f'dtype must be a floating dtype, its name or "auto", not {given!r}')
    return dtype


def _default_plan(model: nn.Module, mesh: DeviceMesh, options: dict[str, Any]) -> Any:
    live = mesh_of(mesh)
    named = [options[key] for key in ("local_batch", "fully_shard") if options.get(key) is not None]
    data_axes = {axis for given in named for axis in live.axes_named("from_pretrained", given)}
    if live.count(list(data_axes)) == live.size:
        return {}
    plan = getattr(model, "tp_plan", None) or None
    if plan is None and data_axes:
        raise ValueError(f"from_pretrained: a {type(model).__name__} has no tp_plan; pass a plan")
    return plan


def _build_transformers(
    files: ModelFiles, kind: Any, config: Any, dtype: torch.dtype | None
) -> Any:
    import transformers

    config = copy.deepcopy(config) or transformers.AutoConfig.from_pretrained(files.folder)
    stored_dtypes = (stored.float_dtype for stored in files.tensors.values())
    dtype = dtype or config.dtype or next(filter(None, stored_dtypes), torch.get_default_dtype())
    kind = kind or _stored_class(config, files.tensors)
    model = _empty_model(kind, config, dtype)
    _keep_in_float32(model, dtype)
    _untie_what_differs(model, files.tensors)
    if model.can_generate() and (files.folder / GENERATION_FILE).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(files.folder)
    return model


def _empty_model(kind: Any, config: Any, dtype: torch.dtype | None = None) -> Any:
    with torch.device("meta"):
        return (getattr(kind, "from_config", None) or kind._from_config)(config, dtype=dtype)


def _stored_class(config: Any, stored: dict[str, Stored]) -> Any:
    """The class that the config names. Wrappers and subclasses leave names that nobody knows."""
    import transformers
    from transformers.models.auto import modeling_auto

    named = (config.architectures or ["AutoModel"])[0]
    if hasattr(transformers, named):
        return getattr(transformers, named)
    candidates: set[str] = set()
    for title, table in vars(modeling_auto).items():
        if title.startswith("MODEL_") and title.endswith("MAPPING_NAMES"):
            listed = table.get(config.model_type, ())
            candidates.update([listed] if isinstance(listed, str) else listed)

    def misfit(candidate: str) -> tuple[int, float]:
        model = _empty_model(getattr(transformers, candidate), copy.deepcopy(config))
        missing, left = reading.unmatched_keys(stored, model, huggingface.recipes(model, stored))
        # A tied head has no key of its own, so the name decides between classes that fit equally.
        return len(missing) + len(left), -SequenceMatcher(None, named, candidate).ratio()

    fitting = [
        c for c in sorted(candidates) if getattr(transformers, c).config_class is type(config)
    ]
    return getattr(transformers, min(fitting, key=misfit, default="AutoModel"))


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    from transformers.core_model_loading import build_glob_alternation

    if patterns := list(model._get_dtype_plan(dtype)):
        pattern, *_ = build_glob_alternation(patterns)
        _cast_stored(model, lambda name: torch.float32 if pattern.search(name) else None)


def _cast_stored(model: nn.Module, dtype_for: Callable[[str], torch.dtype | None]) -> None:
    """Change the dtypes of the floats that files hold. Computed buffers keep theirs."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_float = isinstance(tensor, Tensor) and tensor.is_floating_point()
        if is_float and (dtype := dtype_for(name)):
            tensor.data = tensor.data.to(dtype)


def _untie_what_differs(model: Any, stored: dict[str, Stored]) -> None:
    """As transformers does, trust the files over a config that ties two different weights."""
    for first, second in reading.broken_ties(stored, model, huggingface.recipes(model, stored)):
        replace_tensor(model, [second], copy.deepcopy(model.get_parameter_or_buffer(second)))
        model.all_tied_weights_keys.pop(second, None)
        if job.rank() == 0:
            logging.getLogger("transformers").warning(
                "The config ties %s to %s, but the files hold different values, so they are left "
                "untied. Set tie_word_embeddings=False in the config.",
                second,
                first,
            )


def _report_as_transformers(
    model: Any, name: str, unmatched: reading.UnmatchedKeys
) -> dict[str, Any]:
    from transformers.utils.loading_report import LoadStateDictInfo, log_state_dict_report

    info = LoadStateDictInfo(
        missing_keys=set(unmatched.missing_keys),
        unexpected_keys=set(unmatched.unexpected_keys),
        mismatched_keys=set(),
        error_msgs=[],
        conversion_errors={},
        skipped_pp_keys=set(),
    )
    model._adjust_missing_and_unexpected_keys(info)
    if job.rank() == 0:
        log_state_dict_report(model, name, ignore_mismatched_sizes=False, loading_info=info)
    return dict(info.to_dict())


def _build_diffusers(files: ModelFiles, kind: Any, config: Any, dtype: torch.dtype | None) -> Any:
    diffusers = importlib.import_module("diffusers")
    config = config or weight_files.read_json(files.folder / CONFIG_FILE)
    if kind is None or kind is diffusers.AutoModel:
        named = config["_class_name"].removeprefix("FSDP")  # As torch's `fully_shard` renames it.
        if (kind := getattr(diffusers, named, None)) is None:
            raise CheckpointError(f"diffusers has no {named}; pass the class as model_class")
    with _parameters_on_meta(dtype or torch.get_default_dtype()):
        model = kind.from_config(config)
    if dtype is not None:
        kept = model._keep_in_fp32_modules or []
        wide = {kept} if isinstance(kept, str) else set(kept)
        _cast_stored(model, lambda name: torch.float32 if wide & {*name.split(".")} else dtype)
    return model


@contextmanager
def _parameters_on_meta(dtype: torch.dtype) -> Iterator[None]:
    """Build with real buffers: diffusers computes them in `__init__`, and files lack them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # It is being tied.
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    usual = torch.get_default_dtype()
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(usual)


def _report_as_diffusers(model: Any, name: str, unmatched: reading.UnmatchedKeys) -> dict[str, Any]:
    log, kind = logging.getLogger("diffusers"), type(model).__name__
    if job.rank() == 0 and unmatched.unexpected_keys:
        log.warning("%s did not use these weights of %s: %s", kind, name, unmatched.unexpected_keys)
    if job.rank() == 0 and unmatched.missing_keys:
        log.warning(
            "%s lacks these weights, which are newly initialised: %s", name, unmatched.missing_keys
        )
    return unmatched._asdict() | {"mismatched_keys": [], "error_msgs": []}
