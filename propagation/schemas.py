"""What torch's operator schemas and tables say. The only private torch APIs of this layer."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import CustomOpDef as CustomOp
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket as OpPacket

__all__ = ["CustomOp", "Op", "OpPacket", "Schema", "composite_kernel", "decomposition", "schema_of"]

# Writes and aliases that the schemas leave out.
_HIDDEN_WRITES = dict.fromkeys(
    ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"),
    ("running_mean", "running_var"),
)
_HIDDEN_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")

# Views that are given their new shape.
SHAPED_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)

# Decomposed although torch's core set keeps them whole.
_ALSO_DECOMPOSED = """
    _batch_norm_no_update _batch_norm_with_update _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training aminmax
    batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward dist miopen_batch_norm_backward
    native_batch_norm native_batch_norm_backward nll_loss2d_backward nll_loss2d_forward norm
"""


class Schema(NamedTuple):
    name: str  # Without the overload, and without the underscore of an in-place op.
    arguments: tuple[str, ...]
    tensors: tuple[str, ...]  # Those of the arguments that take tensors.
    defaults: dict[str, Any]
    written: tuple[str, ...]  # Arguments that the op changes.
    outs: tuple[str, ...]  # Those of them that are `out=` arguments.
    returned: tuple[str | None, ...]  # For each return value, the written argument that it is.
    is_view: bool


@cache
def schema_of(op: Op) -> Schema:
    """What the op's schema says about its arguments, its writes and its aliases."""
    schema = op._schema
    name = schema.name.removeprefix("aten::")
    written = {
        argument.name: argument.alias_info.before_set
        for argument in schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    }
    aliases = [result.alias_info for result in schema.returns]
    return Schema(
        name=name[:-1] if name.endswith("_") and not name.endswith("__") else name,
        arguments=tuple(argument.name for argument in schema.arguments),
        tensors=tuple(a.name for a in schema.arguments if "Tensor" in str(a.type)),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        written=(*written, *_HIDDEN_WRITES.get(name, ())),
        outs=tuple(a.name for a in schema.arguments if a.kwarg_only and a.name in written),
        returned=tuple(
            next((n for n, names in written.items() if alias and names == alias.before_set), None)
            for alias in aliases
        ),
        is_view=name in _HIDDEN_VIEWS or any(alias and not alias.is_write for alias in aliases),
    )


def signature_of(op: Op) -> str:
    """The op's arguments and results, as `torch.library` writes them."""
    text = str(op._schema)
    return text[text.index("(") :]


@cache
def functional_form(op: Op) -> Op | None:
    """The overload that returns what an in-place or `out=` overload writes."""
    schema = schema_of(op)
    packet = getattr(getattr(torch.ops, op.namespace), schema.name.rpartition("::")[2], None)

    def signature(overload: Op) -> list[str]:
        outs = schema_of(overload).outs
        return [str(a.type) for a in overload._schema.arguments if a.name not in outs]

    for name in packet.overloads() if packet else ():
        other: Op = getattr(packet, name)
        if not schema_of(other).written and signature(other) == signature(op):
            return other
    return None


def composite_kernel(op: Op) -> Callable[..., object] | None:
    """The kernel of an op that is only ever written in terms of other ops, such as `linear`."""
    keys = torch.DispatchKey
    composite = keys.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    kernels = [composite, keys.CPU, keys.CUDA]
    has = [torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in kernels]
    if has != [True, False, False]:
        return None
    return lambda *args, **kwargs: op._op_dk(composite, *args, **kwargs)


def decomposition(op: Op) -> Callable[..., Any] | None:
    """Torch's way to write the op as simpler ops, if it has one."""
    return _decompositions().get(op)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

    names = [name for name in _ALSO_DECOMPOSED.split() if hasattr(torch.ops.aten, name)]
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in names])
    return _core_aten_decompositions_post_autograd() | extra
