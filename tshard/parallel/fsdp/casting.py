"""Mixed precision that changes only the weights.

With `param_dtype` a model computes as if its weights had been converted. Its inputs keep their
dtype, since timesteps and angles need their precision. A float of another dtype is cast where it
first meets a weight in an op that takes only one dtype, such as a product.

Weights find such ops through `__torch_function__`, at the price of a call into Python for each use.
So they get that class only once the model has been seen to hold or take floats of another dtype.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tshard._torch import objects, subclass
from tshard.core.tensor import ShardedTensor
from tshard.parallel.wrappers import plain_name
from tshard.propagation.call import leaves, map_leaves

_PRODUCTS = "matmul mm bmm mv dot inner addmm addbmm baddbmm addmv einsum tensordot _grouped_mm"
_LAYERS = (
    "linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "layer_norm group_norm rms_norm prelu embedding_bag scaled_dot_product_attention "
    "multi_head_attention_forward lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
)
# The ops that refuse floats of different dtypes. All others promote, as on one device.
_ONE_DTYPE = frozenset(
    getattr(owner, name)
    for owner in (torch, Tensor, nn.functional)
    for name in (*_PRODUCTS.split(), *_LAYERS.split(), "__matmul__", "__rmatmul__")
    if hasattr(owner, name)
)


class CastingWeight(Tensor):
    """A gathered weight that brings the other operands of a product to its own dtype."""

    # Older releases of torch run a compiled graph on a subclass only if it counts as a parameter.
    _is_param = True

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with subclass.without_torch_function():
            tensors = [*leaves((args, kwargs), Tensor)]
            weights = [tensor for tensor in tensors if isinstance(tensor, CastingWeight)]
            if weights and func in _ONE_DTYPE:
                args, kwargs = cast_floats((args, kwargs), weights[0].dtype)
            result = func(*args, **kwargs or {})
            if len(weights) < len(tensors) or not isinstance(result, (Tensor, tuple)):
                return result
            is_nest = type(result) is tuple
            return tuple(map(_as_weight, result)) if is_nest else _as_weight(result)


class CastingShards(CastingWeight, ShardedTensor):  # type: ignore[misc]
    """The same for a weight that tensor parallel keeps sharded."""

    _is_param = False


_CASTING: dict[type, type] = {Tensor: CastingWeight, ShardedTensor: CastingShards}
_USUAL = {casting: usual for usual, casting in _CASTING.items()}


def _as_weight(result: Any) -> Any:
    """A matrix that was made from weights alone, such as a transpose, counts as a weight too."""
    if type(result) not in _CASTING or result.ndim < 2 or not result.is_floating_point():
        return result
    if type(result) is Tensor:
        return result.as_subclass(CastingWeight)
    if not torch.compiler.is_compiling():
        start_casting([result])
    return result


def start_casting(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if type(weight) in _CASTING and weight.is_floating_point():
            weight.__class__ = _CASTING[type(weight)]


def stop_casting(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if type(weight) in _USUAL:
            weight.__class__ = _USUAL[type(weight)]


def usual_type(tensor: Tensor) -> type:
    return _USUAL.get(type(tensor), type(tensor))


def cast_floats(tree: object, dtype: torch.dtype) -> Any:
    return map_leaves(lambda t: t.to(dtype) if t.is_floating_point() else t, tree, Tensor)


def has_other_floats(tensors: Iterable[Tensor], dtype: torch.dtype) -> bool:
    return any(tensor.dtype is not dtype and tensor.is_floating_point() for tensor in tensors)


def before_recurrent_layer(layer: nn.RNNBase, args: object, kwargs: object) -> object:
    """A hook. Torch compares the dtypes itself, before any op."""
    return objects.cast_inputs((args, kwargs), next(layer.parameters()).dtype)


def kept_wide(model: nn.Module, dtype: torch.dtype) -> set[Tensor]:
    """The parameters that keep their own dtype where the others are cast to `dtype`."""
    kept: set[Tensor] = set()
    for module in model.modules():
        if objects.has_running_statistics(module):  # Its op takes them in the statistics' dtype.
            kept.update(module.parameters(recurse=False))
        elif pattern := _float32_pattern(module, dtype):
            named = module.named_parameters(remove_duplicate=False)
            kept.update(p for name, p in named if re.search(pattern, plain_name(name)))
    return kept


def _float32_pattern(module: nn.Module, dtype: torch.dtype) -> str:
    """Matches what the module's own library would keep in float32, if it loaded it in `dtype`."""
    if plan_for := getattr(type(module), "_get_dtype_plan", None):  # It is transformers'.
        return "|".join(glob.replace("*", ".*") for glob in plan_for(module, dtype))
    names = getattr(type(module), "_keep_in_fp32_modules", None) or ()  # It may be diffusers'.
    names = [names] if isinstance(names, str) else names
    return "|".join(rf"(^|\.){re.escape(name)}(\.|$)" for name in names if dtype.itemsize < 4)
