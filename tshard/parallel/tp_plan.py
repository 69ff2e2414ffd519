"""What the styles in a transformers model's `tp_plan` mean as placements."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from tshard import events
from tshard.propagation.placements import REPLICATE, Placement, Shard

# Styles that only add hooks, or communication that tshard works out by itself.
_WHOLE_STYLES = """
    all_reduce ep_dispatch_experts ep_router gather local local_params mla_kv_a_proj
    moe_identity_expert moe_tp_experts replicate replicated_with_grad_allreduce sequence_parallel
"""


def placement_for(style: str, model: nn.Module, name: str, ranks: int) -> Placement:
    """What a style from a `tp_plan` means for the parameter `name`."""
    words, parameter = style.split("_"), model.get_parameter(name)
    path = name.rpartition(".")[0]
    owner = model.get_submodule(path)
    if style == "grouped_gemm":
        return Shard(0)
    if "colwise" not in words and "rowwise" not in words:
        if style not in _WHOLE_STYLES.split():
            message = f"unknown tp_plan style '{style}': replicating its parameters"
            warnings.warn(message, stacklevel=events.user_frame()[1])
        return REPLICATE
    splits_outputs = "colwise" in words
    if name.endswith("bias") or parameter.ndim < 2:
        if not (splits_outputs and parameter.ndim):
            return REPLICATE
        dim = parameter.ndim - 1
    else:
        outputs_last = "embedding" in words or isinstance(owner, nn.Embedding)
        outputs_last |= type(owner).__name__ == "Conv1D" or getattr(owner, "is_transposed", False)
        dim = parameter.ndim - (1 if splits_outputs == outputs_last else 2)
    if "packed" in words:
        return Shard(dim, groups=2)
    parent = model.get_submodule(path.removesuffix(".base_layer").rpartition(".")[0])
    return Shard(dim, unit=_head_unit(parent, parameter.shape[dim], ranks))


def _head_unit(attention: Any, size: int, ranks: int) -> int:
    """Keep each key/value head with its query heads, even if the ranks do not divide them."""
    width, config = getattr(attention, "head_dim", None), getattr(attention, "config", None)
    heads = getattr(config, "num_key_value_heads", None)
    heads = heads or getattr(config, "num_attention_heads", None)
    if not (isinstance(width, int) and isinstance(heads, int)) or size % (heads * width):
        return 1
    return size // heads if heads >= ranks else width
