"""Sharding a tensor in place, so that optimizers, hooks and ties that refer to it still hold."""

from __future__ import annotations

from functools import cache

from torch import Tensor, nn

from tshard._torch import objects
from tshard.core.autograd import leaf_hooks
from tshard.core.interop.quantised import QuantisedTensor
from tshard.core.redistribution import laid_out_like
from tshard.core.tensor import ShardedTensor, spec_of, value_of


class _ShardedParameter(ShardedTensor, nn.Parameter):
    """Goes between a user's subclass of Parameter and Parameter itself."""


@cache
def _sharded_class(kind: type[nn.Parameter]) -> type[Tensor]:
    return type(kind.__name__, (kind, _ShardedParameter), {"__module__": kind.__module__})


def take_over(tensor: Tensor, source: Tensor) -> None:
    """Make a leaf an alias of `source`. All else stays: its class's members, hooks and gradient."""
    kind, is_parameter, gradient = type(tensor), isinstance(tensor, nn.Parameter), tensor.grad
    if isinstance(source, QuantisedTensor):
        kind = QuantisedTensor
        vars(tensor).clear()  # These are the whole's codes.
    elif isinstance(source, ShardedTensor) and not isinstance(tensor, ShardedTensor):
        is_users = issubclass(kind, nn.Parameter) and kind is not nn.Parameter
        kind = _sharded_class(kind) if is_users else ShardedTensor
    objects.move_into(tensor, source.data, kind)
    if isinstance(tensor, ShardedTensor) and isinstance(source, ShardedTensor):
        tensor._value = source._value
        objects.remove_hook(tensor, leaf_hooks.make_plain)
        mark_parameter(tensor, is_parameter)
        if gradient is not None:
            gradient = laid_out_like(gradient, spec_of(tensor))
    if gradient is not None and not gradient.is_meta and gradient.shape == tensor.shape:
        tensor.grad = gradient.to(tensor.device, tensor.grad_dtype)


class _ParametersMade:
    """`to_empty` and some libraries put new parameters on a module without running any hook."""

    count = 0


parameters_made = _ParametersMade()


def install() -> None:
    objects.intercept_data(ShardedTensor, take_over)


def mark_parameter(tensor: ShardedTensor, flag: bool) -> None:
    """`nn.Parameter` sets `_is_param` on subclasses, and `isinstance` reads it."""
    value = value_of(tensor)
    if value.spec.is_parameter != flag and not value.is_traced:
        tensor._value = value.view(value.spec.replace(is_parameter=flag), value.local, value.offset)
    tensor._is_marked_parameter = flag
    parameters_made.count += not value.is_traced
    leaf_hooks.watch_leaf(tensor)
