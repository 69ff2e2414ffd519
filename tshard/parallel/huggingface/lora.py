"""peft's names for a model's parts, and the layouts in which its adapters cost least."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tshard.propagation.placements import REPLICATE, Layout, Shard

_WRAPPERS = re.compile(
    r"^base_model\.model\.|(?:^|(?<=\.))"
    r"(?:base_layer|original_module|modules_to_save\.\w+|_orig_mod|_checkpoint_wrapped_module)\."
)


def name_before_wrapping(name: str) -> str:
    return _WRAPPERS.sub("", name)


def is_adapters(name: str) -> bool:
    return ".lora_" in name


def following(model: nn.Module, layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    """A LoRA layer's second matrix is split like the outputs, and its first like the inputs."""
    found: dict[str, Layout] = {}
    for path, module in model.named_modules():
        base = layouts.get(f"{path}.base_layer.weight")
        if base is None or not len(getattr(module, "lora_A", ())):
            continue
        outputs = 1 if getattr(module, "fan_in_fan_out", False) else 0
        for name, parameter in module.named_parameters(prefix=path):
            kind = name.removeprefix(f"{path}.").partition(".")[0]
            if is_adapters(f".{kind}") and parameter.ndim in (1, 2):
                theirs, own = (1 - outputs, 1) if kind == "lora_A" else (outputs, 0)
                found[name] = tuple(
                    Shard(own, p.groups, p.unit)
                    if isinstance(p, Shard) and p.dim == theirs
                    else REPLICATE
                    for p in base
                )
    return found


def adapted_parameters(model: nn.Module) -> set[Tensor]:
    """Those to which peft adds a whole update in each forward, as it does for experts."""
    wrappers: list[Any] = [m for m in model.modules() if hasattr(m, "parameter_name")]
    bases = [each.get_base_layer() for each in wrappers if hasattr(each, "get_base_layer")]
    return {parameter for base in bases for parameter in base.parameters(recurse=False)}
