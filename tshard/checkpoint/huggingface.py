"""What tshard knows about transformers and diffusers: initialisers, and names in stored files.

Each library is imported only once one of its models is at hand.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tshard.checkpoint.weight_files import DIFFUSERS_STEM, TRANSFORMERS_STEM, Stored
from tshard.parallel.wrappers import by_plain_name, plain_name

INITIALISED = "_is_hf_initialized"  # Its initialisers pass over tensors with this attribute.


def is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def is_from_diffusers(module: nn.Module) -> bool:
    return any(
        kind.__name__ == "ModelMixin" and kind.__module__.startswith("diffusers.")
        for kind in type(module).__mro__
    )


def weights_stem(model: nn.Module) -> str:
    return DIFFUSERS_STEM if is_from_diffusers(model) else TRANSFORMERS_STEM


def initialise(pretrained: Any, module: nn.Module) -> None:
    pretrained._init_weights(module)


class Conversion:
    """A change of stored tensors that cannot be made by slices, such as a split or a permutation.

    transformers' own converter makes it, on the whole of just the tensors that it concerns.
    """

    def __init__(self, model: Any, converter: Any, first_name: str, keys: list[list[str]]) -> None:
        self._model, self._converter, self._first_name = model, converter, first_name
        self._keys = keys

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The model's tensors that result, by their names."""
        converter = copy.deepcopy(self._converter)
        for pattern, keys in zip(converter.source_patterns, self._keys, strict=True):
            for key in keys:
                converter.add_tensor(self._first_name, key, pattern, partial(read, key))
        made = converter.convert(self._first_name, model=self._model, config=self._model.config)
        return {name: item[0] if isinstance(item, list) else item for name, item in made.items()}


class Recipe(NamedTuple):
    """How stored tensors make one of the model's: each list is stacked, then all are joined.

    If there is a `conversion`, that makes it instead, with the given `shape`.
    """

    keys: list[list[str]]
    stacks: bool = False
    dim: int = 0
    conversion: Conversion | None = None
    shape: tuple[int, ...] = ()


def recipes(model: Any, stored: dict[str, Stored]) -> dict[str, Recipe]:
    """By the model's plain names. Files on the hub keep older names, and experts one by one."""
    keys = {plain_name(key): key for key in stored}
    if is_pretrained(model):
        return _transformers_recipes(model, keys, stored)
    if is_from_diffusers(model):
        model._fix_state_dict_keys_on_load(keys)
    return {name: Recipe([[key]]) for name, key in keys.items()}


def _transformers_recipes(
    model: Any, keys: dict[str, str], stored: dict[str, Stored]
) -> dict[str, Recipe]:
    from transformers import conversion_mapping, core_model_loading

    own = by_plain_name(model.state_dict())
    changes = conversion_mapping.get_model_conversion_mapping(model)
    converters = [c for c in changes if isinstance(c, core_model_loading.WeightConverter)]
    renamings = [c for c in changes if isinstance(c, core_model_loading.WeightRenaming)]

    def rename(key: str, *changes: list[Any]) -> Any:
        return core_model_loading.rename_source_key(key, *changes, model.base_model_prefix, own)

    found: dict[str, Recipe] = {}
    converted: dict[str, tuple[Any, list[list[str]]]] = {}
    for key in sorted(keys, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key)):
        name, pattern = rename(key, renamings, converters)
        if name not in own:
            name, pattern = rename(key, [], [])
        if pattern is None:
            found[name] = Recipe([[keys[key]]])
            continue
        converter = next(c for c in converters if pattern in c.source_patterns)
        _, sources = converted.setdefault(
            name, (converter, [[] for _ in converter.source_patterns])
        )
        sources[converter.source_patterns.index(pattern)].append(keys[key])

    def blank(key: str) -> Tensor:
        return torch.empty(stored[key].shape, device="meta")

    for name, (converter, sources) in converted.items():
        if recipe := _by_slices(converter, sources):
            found |= {name: recipe} if all(sources) else {}
            continue
        conversion = Conversion(model, converter, name, sources)
        for made, tensor in conversion.run(blank).items():
            found[made] = Recipe(sources, conversion=conversion, shape=tuple(tensor.shape))
    return found


def _by_slices(converter: Any, keys: list[list[str]]) -> Recipe | None:
    """The converter as a stack and a join, if it is no more than that."""
    steps = [(type(step).__name__, getattr(step, "dim", 0)) for step in converter.operations]
    stacks = steps[0] == ("MergeModulelist", 0)
    match steps[stacks:]:
        case []:
            return Recipe(keys, stacks)
        case [("Concatenate", dim)] if stacks or not any(
            "*" in p for p in converter.source_patterns
        ):
            return Recipe(keys, stacks, dim)
    return None


def is_obsolete(model: Any, key: str) -> bool:
    """Whether `from_pretrained` would pass over a stored key without a word."""
    patterns = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    patterns += [r"rotary_emb\.inv_freq$"] * is_pretrained(model)
    return any(re.search(pattern, key) for pattern in patterns)


def save_config(model: Any, folder: Path) -> None:
    if is_pretrained(model):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    elif is_from_diffusers(model):
        model.save_config(folder)
