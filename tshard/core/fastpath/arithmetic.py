"""Arithmetic methods that skip torch's dispatcher when nothing in it would act.

The trip to C++ and back is about half the cost of a small op. Optimizers and decoding do little
but such arithmetic, with no gradient to record.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from tshard._torch import dynamo, subclass
from tshard.comm.agreement import CHECKS_EVERY_OP
from tshard.core import captures
from tshard.core.dispatch.eager import run
from tshard.core.tensor import ShardedTensor
from tshard.propagation.schemas import Op, schema_of

aten = torch.ops.aten

# Each takes as many positional arguments as its schema. Autocast leaves all but `pow` alone.
_METHODS = {
    aten.add.Tensor: "add __add__",
    aten.add_.Tensor: "add_ __iadd__",
    aten.addcdiv_.default: "addcdiv_",
    aten.addcmul_.default: "addcmul_",
    aten.div.Tensor: "__truediv__",
    aten.lerp_.Scalar: "lerp_",
    aten.mul.Tensor: "mul __mul__",
    aten.mul_.Tensor: "mul_ __imul__",
    aten.neg.default: "neg __neg__",
    aten.pow.Tensor_Scalar: "pow",
    aten.sqrt.default: "sqrt",
    aten.sub.Tensor: "sub __sub__",
}


def are_off() -> bool:
    """Whether something wants to see every op."""
    return subclass.is_intercepted() or CHECKS_EVERY_OP or captures.state.current is not None


def _shortcut(op: Op, usual: Callable[..., Any]) -> Callable[..., object]:
    schema = schema_of(op)
    options = {name for name in schema.arguments if name in schema.defaults}
    kinds = [
        # Only `other` may be a number where the schema has a tensor.
        {ShardedTensor} if name in schema.tensors and name != "other"
        else {ShardedTensor, Tensor, int, float} if name == "other"
        else {int, float}
        for name in schema.arguments
        if name not in options
    ]  # fmt: skip
    count, writes, may_be_cast = len(kinds), bool(schema.written), schema.name == "pow"

    @wraps(usual)
    def method(*args: Any, **kwargs: Any) -> object:
        records = is_grad_enabled()
        if len(args) != count or (records and args[0].requires_grad) or are_off():
            return usual(*args, **kwargs)
        for item, allowed in zip(args, kinds):  # noqa: B905
            if type(item) not in allowed or (records and getattr(item, "requires_grad", False)):
                return usual(*args, **kwargs)
        for name, item in kwargs.items():
            if name not in options or type(item) not in (int, float):
                return usual(*args, **kwargs)
        if may_be_cast and subclass.changes_products():
            return usual(*args, **kwargs)
        if not writes:
            return run(op, args, kwargs, None, True)
        if args[0].is_inference():  # Torch has rules of its own for these.
            return usual(*args, **kwargs)
        result = run(op, args, kwargs, None, True)
        subclass.increment_version(args[:1])
        return result

    return method


def _along_one_dim(op: Op, usual: Callable[..., object]) -> Callable[..., object]:
    @wraps(usual)
    def method(*args: object, **kwargs: object) -> object:
        keeps = kwargs.get("keepdim", False)
        is_simple = len(args) == 2 and len(kwargs) == ("keepdim" in kwargs) and type(keeps) is bool
        if not is_simple or type(args[0]) is not ShardedTensor or type(args[1]) is not int:
            return usual(*args, **kwargs)
        records = args[0].requires_grad and is_grad_enabled()
        if records or are_off() or subclass.changes_products():
            return usual(*args, **kwargs)
        return run(op, (args[0], [args[1]], keeps), {})

    return method


METHODS = {
    name: _shortcut(op, getattr(Tensor, name))
    for op, names in _METHODS.items()
    for name in names.split()
}
METHODS["mean"] = _along_one_dim(aten.mean.dim, Tensor.mean)
METHODS["sum"] = _along_one_dim(aten.sum.dim_IntList, Tensor.sum)
# Shortcuts share their code objects, and Dynamo would reuse the first one's graph for the others.
for _method in METHODS.values():
    dynamo.never_compile_alone(_method)
