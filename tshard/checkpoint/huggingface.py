"""What tshard knows about transformers: its initialisers and names in stored files.

transformers is imported only once one of its models is at hand.
"""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

INITIALISED = "_is_hf_initialized"  # Its initialisers pass over tensors with this attribute.


def is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def initialise(pretrained: Any, module: nn.Module) -> None:
    pretrained._init_weights(module)


class Recipe(NamedTuple):
    """How stored tensors make one of the model's: each list is stacked, then all are joined."""

    keys: list[list[str]]
    stacks: bool = False
    dim: int = 0
    unsupported: str = ""


def recipes(model: Any, keys: list[str]) -> dict[str, Recipe]:
    """By the model's own names. Files on the hub keep older names, and experts one by one."""
    if not is_pretrained(model):
        return {key: Recipe([[key]]) for key in keys}
    from transformers import conversion_mapping, core_model_loading

    own = model.state_dict()
    changes = conversion_mapping.get_model_conversion_mapping(model)
    converters = [c for c in changes if isinstance(c, core_model_loading.WeightConverter)]
    renamings = [c for c in changes if isinstance(c, core_model_loading.WeightRenaming)]

    def rename(key: str, *changes: list[Any]) -> Any:
        return core_model_loading.rename_source_key(key, *changes, model.base_model_prefix, own)

    found: dict[str, Recipe] = {}
    for key in sorted(keys, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key)):
        name, pattern = rename(key, renamings, converters)
        if name not in own:
            name, pattern = rename(key, [], [])
        if pattern is None:
            found[name] = Recipe([[key]])
            continue
        converter = next(c for c in converters if pattern in c.source_patterns)
        recipe = found.setdefault(name, _recipe(converter))
        recipe.keys[converter.source_patterns.index(pattern)].append(key)
    return {name: recipe for name, recipe in found.items() if all(recipe.keys)}


def _recipe(converter: Any) -> Recipe:
    steps = [(type(step).__name__, getattr(step, "dim", 0)) for step in converter.operations]
    stacks = steps[0] == ("MergeModulelist", 0)
    keys: list[list[str]] = [[] for _ in converter.source_patterns]
    match steps[stacks:]:
        case []:
            return Recipe(keys, stacks)
        case [("Concatenate", dim)] if stacks or not any(
            "*" in p for p in converter.source_patterns
        ):
            return Recipe(keys, stacks, dim)
    return Recipe(keys, unsupported=" and ".join(name for name, _ in steps))


def is_obsolete(model: Any, key: str) -> bool:
    """Whether `from_pretrained` would pass over a stored key without a word."""
    if not is_pretrained(model):
        return False
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$"]
    return any(re.search(pattern, key) for pattern in patterns)


def save_config(model: Any, folder: Path) -> None:
    if is_pretrained(model):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
