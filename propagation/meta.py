"""The shape, strides and dtype of an op's results. Torch's meta kernels know, with few gaps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tshard.propagation.schemas import Op, schema_of


def meta_kernel(op: Op) -> Callable[..., Any]:
    if op in _PRODUCT_DIMS:
        return partial(_product, op, _PRODUCT_DIMS[op])
    return _OWN.get(schema_of(op).name, op)


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Any = None, bias: object = None, out_dtype: Any = None
) -> Tensor:
    """Torch's takes only bf16, although the real kernels take other floats too."""
    if left.dtype != right.dtype or left.shape[-1] != right.shape[-2]:
        raise RuntimeError("the operands' dtypes or inner sizes differ")
    groups = [len(offs)] if left.ndim == right.ndim == 2 else []
    return left.new_empty(*groups, *left.shape[:-1], right.shape[-1], dtype=out_dtype)


def _product(op: Op, ndim: int, left: Tensor, right: Tensor) -> object:
    """Torch's is written in Python, and would take a fifth of the time that a plan does."""
    fits = left.ndim == right.ndim == ndim and left.dtype == right.dtype
    if not fits or (*left.shape[:-2], left.shape[-1]) != right.shape[:-1]:
        return op(left, right)
    return torch.empty((*left.shape[:-1], right.shape[-1]), dtype=left.dtype, device=left.device)


def _cpu_attention(query: Tensor, *args: object, **kwargs: object) -> object:
    """Torch 2.11's gives float32 statistics even for float64."""
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    result, statistics = op(query, *args, **kwargs)
    return result, statistics.to(torch.promote_types(query.dtype, torch.float32))


def _gru_cell(gates: Tensor, hidden_gates: Tensor, state: Tensor, *biases: object) -> object:
    return state.new_empty(state.shape), state.new_empty(len(state), 5 * state.shape[1])


def _gru_cell_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> object:
    samples, width = gradient.shape
    gates = gradient.new_empty(samples, 3 * width)
    bias = gradient.new_empty(3 * width) if has_bias else None
    return gates, gates, gradient.new_empty(samples, width), bias, bias


def _grid_sampler(image: Tensor, grid: Tensor) -> Tensor:
    return image.new_empty(*image.shape[:2], *grid.shape[1:3])


def _grid_sampler_backward(image: Tensor, grid: Tensor, gradient: Tensor) -> object:
    return image.new_empty(image.shape), grid.new_empty(grid.shape)


_OWN: dict[str, Callable[..., Any]] = {
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "cudnn_grid_sampler": _grid_sampler,
    "cudnn_grid_sampler_backward": _grid_sampler_backward,
    "_grouped_mm": _grouped_mm,
    "_scaled_dot_product_flash_attention_for_cpu": _cpu_attention,
}
_PRODUCT_DIMS = {torch.ops.aten.mm.default: 2, torch.ops.aten.bmm.default: 3}
