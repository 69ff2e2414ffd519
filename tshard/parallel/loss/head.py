"""`fused_loss=True`: a transformers model's head returns logits that are not computed yet.

They know their operands, and any scale or cap that the model then applies. The model's loss takes
those to `fused.scored`. Anything else that reads them computes them, from the weight as it was.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tshard._torch import autograd, subclass
from tshard._torch.autograd import Context, Function
from tshard.core.lazy import LazyTensor
from tshard.kernels.loss import Scoring
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.loss.fused import scored
from tshard.propagation.schemas import Op

aten = torch.ops.aten
_SCALINGS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}


@dataclass
class _Operands:
    tensors: tuple[Tensor, Tensor, Tensor | None] | None  # With their graph, until the loss.


class LazyLogits(LazyTensor):
    operands: _Operands
    scoring: Scoring
    compute: Callable[[], Tensor]  # Unlike `values`, it gives new ones, which nobody has written.

    def deferring(self, op: Op, args: Any, kwargs: Any) -> Tensor | None:
        """Aliases, widening casts, and `cap * tanh(scale * logits)` in any number of steps."""
        scoring, dtype = self.scoring, kwargs.get("dtype") or self.dtype
        if op is aten.detach.default:
            alias = _lazy(self.compute, self.shape, dtype, self.device, self.operands, scoring)
            alias.values = self.values
            return alias
        if op in _SCALINGS and type(args[1]) in (int, float) and args[1]:
            factor, (scale, cap, *_) = args[1] ** _SCALINGS[op], scoring
            scoring = Scoring(scale * factor) if cap is None else Scoring(scale, cap * factor)
        elif op is aten.tanh.default and scoring.cap is None:
            scoring = Scoring(scoring.scale, 1.0)
        elif not (op is aten._to_copy.default and self._is_widened(dtype, kwargs.get("device"))):
            return None
        compute = partial(_after, self.compute, op, args[1:], kwargs)
        return _lazy(compute, self.shape, dtype, self.device, self.operands, scoring)

    def _is_widened(self, dtype: torch.dtype, device: object) -> bool:
        is_wider = dtype.is_floating_point and dtype.itemsize >= self.itemsize
        return is_wider and device in (None, self.device)


def _after(earlier: Callable[[], Tensor], op: Op, args: Any, kwargs: Any) -> Any:
    return op(earlier(), *args, **kwargs)


def _lazy(
    compute: Callable[[], Tensor],
    shape: Any,
    dtype: torch.dtype,
    device: torch.device,
    operands: _Operands,
    scoring: Scoring,
) -> LazyLogits:
    logits: LazyLogits = LazyLogits(compute, shape, dtype, device)
    logits.compute, logits.operands, logits.scoring = compute, operands, scoring
    return logits


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with subclass.without_autocast():
        return linear(hidden, weight, bias)


class _Head(Function):
    """Its backward runs only if something other than the loss has read the logits."""

    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, bias: Any, operands: Any) -> Tensor:
        # A copy, since the optimizer may have changed the weight by the time they are read.
        copies: list[Any] = [
            None if each is None else each.detach().clone() for each in (weight, bias)
        ]
        compute = partial(_product, hidden.detach().clone(), *copies)
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        shape = (*hidden.shape[:-1], len(weight))
        logits: Tensor = _lazy(compute, shape, weight.dtype, hidden.device, operands, Scoring())
        return logits

    @staticmethod
    def backward(ctx: Context, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        (hidden, weight), rows, wanted = (
            ctx.saved_tensors,
            gradient.flatten(0, 1),
            ctx.needs_input_grad,
        )
        return (
            gradient @ weight if wanted[0] else None,
            rows.t() @ hidden.flatten(0, 1) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
        )


def _head(module: nn.Linear, input: Tensor) -> Tensor:
    is_usual = torch.compiler.is_compiling() or autograd.is_transforming()
    if is_usual or input.ndim != 3 or input.shape[1] == 1:  # Decoding reads its logits at once.
        return nn.Linear.forward(module, input)
    device, dtype = input.device.type, module.weight.dtype
    if device != "meta" and torch.is_autocast_enabled(device) and dtype.itemsize < 8:
        dtype = torch.get_autocast_dtype(device)
    bias = None if module.bias is None else module.bias.to(dtype)
    tensors = input.to(dtype), module.weight.to(dtype), bias
    logits: Tensor = _Head.apply(*tensors, _Operands(tensors))
    return logits


def _loss(
    usual: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    """It takes the arguments of transformers' `ForCausalLMLoss`."""
    is_lazy = isinstance(logits, LazyLogits) and not logits.is_computed
    if not (isinstance(logits, LazyLogits) and is_lazy and logits.operands.tensors):
        options = num_items_in_batch, ignore_index, shift_labels
        return usual(logits, labels, vocab_size, *options, **kwargs)
    (hidden, weight, bias), logits.operands.tensors = logits.operands.tensors, None
    if shift_labels is None:
        assert labels is not None
        shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    target = shift_labels.to(hidden.device).reshape(hidden.shape[:-1])
    total = scored(hidden, weight, bias, target, logits.scoring, ignore_index, per_token=False)
    count = (target != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total.float() / (count.to(total.device) if isinstance(count, Tensor) else count)


def _own_loss(model: Any) -> object:
    """An earlier `shard_module` may have fused it."""
    function = model.loss_function
    return (
        function.args[0] if isinstance(function, partial) and function.func is _loss else function
    )


def find_heads(model: nn.Module) -> dict[Any, nn.Linear]:
    """The transformers models in `model` whose loss can be fused, with their heads."""
    modeling: Any = sys.modules.get("transformers.modeling_utils")
    losses: Any = sys.modules.get("transformers.loss.loss_utils")
    found = {}
    for module in model.modules() if modeling else ():
        if isinstance(module, modeling.PreTrainedModel):
            head = module.get_output_embeddings()
            if type(head) is nn.Linear and _own_loss(module) is losses.ForCausalLMLoss:
                found[module] = head
    if not found:
        raise ValueError(
            "shard_module: fused_loss needs a transformers model with its usual causal loss, whose "
            "head is a plain Linear. In any other model, call tshard.linear_cross_entropy"
        )
    return found


def fuse(heads: dict[Any, nn.Linear], hooks: ModelHooks) -> None:
    for model, head in heads.items():
        hooks.set(head, "forward", partial(_head, head))
        hooks.set(model, "_loss_function", partial(_loss, model.loss_function))
