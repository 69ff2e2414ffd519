"""What the styles in a transformers model's `tp_plan` mean as placements."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from tshard import events
from tshard.comm.mesh import Mesh
from tshard.core.tensor import ShardedTensor
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.huggingface.lora import name_before_wrapping
from tshard.propagation.placements import REPLICATE, Placement, Shard
from tshard.propagation.topology import Topology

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
    groups = (style.endswith("gather_output") and _parts(model, path)) or 1
    if groups > 1:
        return Shard(dim, groups, _head_unit(parent, parameter.shape[dim] // groups, ranks))
    return Shard(dim, unit=_head_unit(parent, parameter.shape[dim], ranks))


def _parts(model: Any, path: str) -> int | None:
    """How many inputs of the last linear layer beside this one its output is worth.

    None if that is no whole number of equal parts, so that the output cannot stay split.
    """
    path = path.removesuffix(".base_layer")
    owner, parent = model.get_submodule(path), model.get_submodule(path.rpartition(".")[0])
    layers = [child for child in parent.children() if hasattr(child, "in_features")]
    if owner not in layers or owner is getattr(model, "get_output_embeddings", lambda: None)():
        return 1
    config = getattr(parent, "config", None) if hasattr(parent, "head_dim") else None
    heads = getattr(config, "num_attention_heads", None)
    has_groups = getattr(config, "num_key_value_heads", None) not in (None, heads)
    made, taken = int(owner.out_features), int(layers[-1].in_features)
    if owner is layers[-1] or (made > taken and (has_groups or made % taken)):
        return None
    return max(made // taken, 1)


def styled_modules(model: nn.Module, plan: Mapping[str, object]) -> dict[str, str]:
    styles = {pattern: style for pattern, style in plan.items() if isinstance(style, str)}
    return {
        path: style
        for path, _ in model.named_modules()
        for pattern, style in styles.items()
        if fnmatchcase(path, pattern) or fnmatchcase(name_before_wrapping(path), pattern)
    }


def add_gathers(
    hooks: ModelHooks, model: nn.Module, mesh: Mesh, plan: Mapping[str, object]
) -> None:
    """Gather once where a plan says so and a fused output cannot stay split, not for each part.

    All up to the next layer then runs on whole tensors, so its gradient is gathered once too.
    """
    styles, axis = styled_modules(model, plan), axis_in(mesh)
    gathering = [path for path, style in styles.items() if style.endswith("gather_output")]
    parents = {path.rpartition(".")[0] for path in gathering if _parts(model, path) is None}
    for path, style in styles.items() if axis in mesh.inner_axes else ():
        module, inner = model.get_submodule(path), mesh.inner_axes.index(axis)
        if path.rpartition(".")[0] in parents and path in gathering:
            hooks.after(module, partial(_whole_output, inner))
        elif path.rpartition(".")[0] in parents and style.endswith("split_input"):
            hooks.before(module, partial(_whole_input, inner))


def axis_in(mesh: Topology) -> int:
    names: tuple[str, ...] = getattr(mesh, "names", ())
    return names.index("tp") if "tp" in names else mesh.ndim - 1


def _whole(axis: int, tensor: Tensor) -> Tensor:
    """Backward brings the gradient to the layout that the tensor had."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    layout = list(tensor.placements)
    layout[axis] = REPLICATE
    return tensor.redistribute(None, layout)


def _whole_output(axis: int, module: nn.Module, args: object, output: Tensor) -> Tensor:
    return _whole(axis, output)


def _whole_input(axis: int, module: nn.Module, args: tuple[Tensor, ...], kwargs: object) -> object:
    return (_whole(axis, args[0]), *args[1:]), kwargs


def _head_unit(attention: object, size: int, ranks: int) -> int:
    """Keep each key/value head with its query heads, even if the ranks do not divide them."""
    width, config = getattr(attention, "head_dim", None), getattr(attention, "config", None)
    heads = getattr(config, "num_key_value_heads", None)
    heads = heads or getattr(config, "num_attention_heads", None)
    if not (isinstance(width, int) and isinstance(heads, int)) or size % (heads * width):
        return 1
    return size // heads if heads >= ranks else width
