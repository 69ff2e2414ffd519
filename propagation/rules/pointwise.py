"""Ops that work element by element, and factories that copy a tensor's shape."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from functools import cache

import torch

from tshard.propagation.call import Call
from tshard.propagation.placements import REDUCE_OPS
from tshard.propagation.registry import by_name, family, rule
from tshard.propagation.rule import ADDITIVE, Linear, Rule
from tshard.propagation.rules.dims import broadcast, is_exact_cast, letters
from tshard.propagation.schemas import Op, schema_of
from tshard.propagation.spec import Spec

# Pointwise, although torch does not tag every overload so.
_UNTAGGED = """
    __and__ __iand__ __ilshift__ __ior__ __irshift__ __ixor__ __lshift__ __or__ __rshift__ __xor__
    _conj_physical _prelu_kernel _prelu_kernel_backward _to_copy complex copy elu_backward fill
    floor_divide gelu gelu_backward hardshrink_backward hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward leaky_relu leaky_relu_backward log_sigmoid_backward
    masked_fill mish_backward native_dropout_backward polar rsub softplus_backward
    softshrink_backward zero
"""
RANDOM_FILLS = """
    bernoulli cauchy exponential geometric log_normal normal random uniform
    native_dropout rand_like randint_like randn_like
"""
_NOT_POINTWISE = ("equal", "rrelu_with_noise")


@cache
def is_pointwise(op: Op) -> bool:
    name = schema_of(op).name
    if name in by_name:
        return by_name[name] is pointwise
    return torch.Tag.pointwise in op.tags and name not in _NOT_POINTWISE


def elementwise(
    operands: Sequence[Spec], results: Sequence[Spec], linear: Sequence[Linear] = ()
) -> Rule:
    """The rule in which every dim of the result is a factor, and a broadcast dim stays whole."""
    shape = (results or operands)[0].shape
    dims = letters(len(shape))
    inputs = [broadcast(spec.shape, dims, shape) for spec in operands]
    return Rule(inputs, [dims] * len(results), linear=linear)


@family(is_pointwise)
@rule(_UNTAGGED)
def pointwise(call: Call) -> Rule:
    return elementwise(call.operands, call.results, _linearity(call))


def _linearity(call: Call) -> list[Linear]:
    """Which pending reductions pass through: any through an exact copy, sums through additions."""
    name, operands, dtype = call.schema.name, call.operands, call.results[0].dtype
    everything = tuple(range(len(operands)))
    unchanged = all(spec.dtype == dtype for spec in operands)
    if name in ("clone", "_to_copy", "copy"):
        if all(is_exact_cast(spec.dtype, dtype) for spec in operands):
            return [Linear(everything, REDUCE_OPS)]
    elif unchanged and dtype != torch.bool and _is_additive(call):
        return [Linear(everything)]
    return []


def _is_additive(call: Call) -> bool:
    """Whether the op of a sum is the sum of the op of its terms, in floating point too."""
    name, count = call.schema.name, len(call.operands)
    # A term can be far larger than its sum, and fp16 has no room to scale it.
    may_scale = all(spec.shard_dtype != torch.float16 for spec in call.operands)
    if name in ("add", "sub", "rsub"):
        return (
            count == 2 and cmath.isfinite(call.alpha) and (may_scale or "alpha" not in call.given)
        )
    if name in ("mul", "div") and count == 1 and call.get("rounding_mode") is None:
        # Terms of both signs times infinity would sum to NaN.
        factor = call.other
        is_number = not isinstance(factor, Spec) and cmath.isfinite(factor)
        return may_scale and is_number and (name == "mul" or factor != 0)
    return name in ("neg", "zero")


@rule("log_sigmoid_forward")
def log_sigmoid(call: Call) -> Rule | None:
    """On CUDA the second result is empty, so it is left to the decomposition."""
    return pointwise(call) if call.mesh.device_type == "cpu" else None


@rule("empty_like full_like ones_like zeros_like")
def like(call: Call) -> Rule:
    """The new tensor is laid out like the old one, whose values are never read."""
    dims = letters(call.self.ndim)
    return Rule([dims], [dims], unread=[0])


@rule("new_empty new_empty_strided new_full new_ones new_zeros")
def new(call: Call) -> Rule:
    """A new tensor of the same shape is laid out like the old; any other is replicated."""
    shape = call.results[0].shape
    if shape != call.self.shape:
        return Rule([[""] * call.self.ndim], [[""] * len(shape)], unread=[0])
    # Autograd copies a gradient into such a buffer, which should not force its reduction.
    keeps_sums = call.schema.name == "new_empty_strided" and call.get("dtype") in (
        None,
        call.self.dtype,
    )
    dims = letters(len(shape))
    return Rule([dims], [dims], unread=[0], linear=[Linear((0,), ADDITIVE)] * keeps_sums)


@cache
def is_random_fill(op: Op) -> bool:
    """Whether the op draws a number per element, from a distribution that no tensor describes."""
    schema = schema_of(op)
    if schema.name not in RANDOM_FILLS.split() or schema.tensors != schema.arguments[:1]:
        return False
    return bool(schema.written) or schema.name.endswith(("_like", "_dropout"))


@family(is_random_fill)
def random_fill(call: Call) -> Rule:
    dims = letters(call.operands[0].ndim)
    unread = [0] * call.schema.name.endswith("_like")
    return Rule([dims], [dims] * len(call.results), unread=unread)
