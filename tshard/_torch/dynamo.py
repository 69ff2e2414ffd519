"""torch.compile. Importing Dynamo takes seconds, so nothing here does that."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tshard._torch import compat

_F = TypeVar("_F", bound=Callable[..., Any])
_PHASE = "partitioner_tag"
# The only error that breaks the graph while Dynamo makes an input's stand-in.
UnsupportedInput = fake_tensor.UnsupportedFakeTensorException


def is_traced(tensor: Tensor) -> bool:
    """Whether a plain tensor only stands for one, while a graph is made."""
    return type(tensor) is not Tensor and fake_tensor.is_fake(tensor)


def fake_mode_of(tensors: Sequence[Tensor]) -> Any:
    return next(filter(None, map(fake_tensor.maybe_get_fake_mode, tensors)))


def untraced() -> AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


def example_of(number: object) -> Any:
    """A symbolic number's value in the example, without a guard. None if it depends on data."""
    return number.node.hint if hasattr(number, "node") else number


def track(size: Any) -> Any:
    """Tell the tracer how to compute a size that was derived while it was not looking.

    It would work that out on first use, but by then perhaps from a size derived from this one.
    """
    from torch.fx.experimental import proxy_tensor

    mode = proxy_tensor.get_proxy_mode()
    if mode is None or is_constant(size):
        return size

    def rebuilt(expression: Any) -> Any:
        """Torch does this too, but not for powers, nor for products of three."""
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return mode.tracer.sympy_expr_tracker[expression].value
        parts = [rebuilt(part) for part in expression.args]
        if expression.is_Pow or expression.is_Mul:
            return math.prod([parts[0]] * parts[1] if expression.is_Pow else parts)
        return (
            sum(parts)
            if expression.is_Add
            else proxy_tensor._sympy_handlers()[expression.func](*parts)
        )

    if size not in mode.tracer.symnode_tracker:
        with suppress(KeyError):  # Torch may yet find a way.
            same = rebuilt(size.node.expr)
            if isinstance(same, torch.SymInt):
                proxy_tensor.set_proxy_slot(
                    size, mode.tracer, proxy_tensor.get_proxy_slot(same, mode.tracer)
                )
    return size


def is_making_graph() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def prefer_symbolic(tensor: Tensor, dims: set[int]) -> None:
    """As `maybe_mark_dynamic`, but guards do not look for the mark."""
    wrappers = importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers")
    is_new = hasattr(wrappers, "mark_dynamo_propagated_dynamic_indices")
    name = f"_dynamo_{'propagated' if is_new else 'weak'}_dynamic_indices"
    setattr(tensor, name, getattr(tensor, name, set()) | dims)


def is_constant(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def real_object(item: object) -> Any:
    """Dynamo hands a DeviceMesh to a graph in a wrapper."""
    return getattr(item, "real_obj", item)


class _Unmerged(str):
    """A group's name that keeps the compiler from merging equal collectives.

    What it finds equal differs between ranks, which would hang. And a weight gathered for forward
    would stay alive until backward.
    """

    __hash__ = object.__hash__


def functional_collective(name: str, *args: object) -> Tensor:
    import torch.distributed._functional_collectives  # Tells the compiler about these ops.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    library, tags = torch.ops._c10d_functional, torch.fx.traceback.current_meta
    phase = tags.get(_PHASE)
    if phase == "is_backward":  # Else it may run in forward as well, if it needs no gradient.
        tags[_PHASE] = "must_be_in_backward"
    try:
        started = getattr(library, name).default(*args)
    finally:
        if phase == "is_backward":
            tags[_PHASE] = phase
    tracer: Any = getattr(get_proxy_mode(), "tracer", None)
    if tracer is not None:
        node = next(
            n for n in reversed(tracer.graph.nodes) if n.target is getattr(library, name).default
        )
        node.args = (*node.args[:-1], _Unmerged(node.args[-1]))
    result: Tensor = library.wait_tensor.default(started)
    return result


def start_collective(name: str, *args: object) -> Callable[[], Tensor]:
    """For code that Dynamo traces. The result waits, so other ops can lie between the two."""
    library = torch.ops._c10d_functional
    started = getattr(library, name).default(*args)
    return lambda: library.wait_tensor.default(started)


def keep_collectives_in_forward() -> None:
    """Call during backward, since torch retags all nodes when forward ends.

    The partitioner copies a collective into backward if the tensors that it saves happen to
    suffice for it, even if nothing reads the result. It may do so on just some ranks, which hangs.
    """
    if torch.fx.traceback.current_meta.get(_PHASE) != "is_backward":
        return
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    tracer: Any = getattr(get_proxy_mode(), "tracer", None)
    if tracer is None or vars(tracer).setdefault("tshard_tagged", False):
        return
    tracer.tshard_tagged = True
    for node in tracer.graph.nodes:
        is_collective = getattr(node.target, "namespace", None) == "_c10d_functional"
        if is_collective and "wait" not in node.name and node.meta.get(_PHASE) == "is_forward":
            is_checkpointed = "recompute" in node.meta
            node.meta[_PHASE] = "is_forward" if is_checkpointed else "must_be_in_forward"


def run_while_tracing(function: _F) -> _F:
    """As `torch.compiler.assume_constant_result`."""
    vars(function).update(_dynamo_marked_constant=True)
    return function


@run_while_tracing
def may_break_graph() -> bool:
    """False under `fullgraph=True`, or wherever else Dynamo must make one graph."""
    tracing = importlib.import_module("torch._dynamo.symbolic_convert")
    tracer = getattr(tracing.tls, "current_tx", None)
    return tracer is not None and not (tracer.one_graph or tracer.error_on_graph_break)


def never_compile_alone(function: Callable[..., object]) -> None:
    """When uncompiled code calls the function, Dynamo leaves it and its callees as they are."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def skip_own_frame(function: Callable[..., object]) -> None:
    """When uncompiled code calls the function, Dynamo leaves it, but still compiles its callees."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def current_compiler() -> object:
    """What compiles the frames that are called now, if anything. Its caller must be skipped."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback()


def call_under(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Activation checkpoints turn the compiler off. This turns it on again for one call."""
    frames = torch._C._dynamo.eval_frame
    earlier = frames.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        frames.set_eval_frame(earlier)


def break_graph_at(function: Callable[..., object]) -> None:
    """As `torch.compiler.disable(recursive=False)`: its callees are compiled, each by itself."""
    keep_from_dynamo(function)
    skip_own_frame(function)


def keep_from_dynamo(function: Callable[..., object]) -> None:
    """As `torch.compiler.disable`, but with no wrapper to slow the function down."""
    never_compile_alone(function)
    reason = "tshard runs this only outside graphs"
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)


def allow_as_constant(kind: Any, as_code: Callable[[Any], object], members: Sequence[str]) -> None:
    """Let graphs hold instances of an interned class."""
    registry = importlib.import_module("torch._library.opaque_object")
    options = {"members": dict.fromkeys(members, registry.MemberType.USE_REAL)}
    kind.__fx_repr__ = as_code
    # Torch insists on an `__eq__`. The default one is right for interned objects, and quicker.
    kind.__eq__ = lambda one, other: one is other
    if hasattr(registry, "register_custom_class"):
        registry.register_custom_class(kind, typ="constant", **options)
    else:
        # Torch 2.11 asks for a metaclass that slows `isinstance`, and that constants do not need.
        with mock.patch.object(registry, "OpaqueBaseMeta", type):
            registry.register_opaque_type(kind, typ="value", **options)
    del kind.__eq__


def keep_across_graph_breaks(kind: type) -> None:
    """A constant made in a graph would come out of it in a fake wrapper. Load it directly."""
    names = "codegen", "bytecode_transformation"
    modules: Any = [importlib.import_module(f"torch._dynamo.{name}") for name in names]
    is_safe = modules[0].is_safe_constant
    for module in modules:
        module.is_safe_constant = lambda item: isinstance(item, kind) or is_safe(item)


def allow_in_loops(kind: type) -> None:
    """`torch.while_loop` looks for aliases by storage, and would refuse any subclass."""
    module: Any = importlib.import_module("torch._dynamo.variables.higher_order_ops")
    usual = getattr(module, "get_tensor_storages", None)
    module.get_tensor_storages = lambda tensor: (
        {StorageWeakRef(tensor._typed_storage())} if isinstance(tensor, kind) else usual(tensor)  # type: ignore[attr-defined, misc]
    )


def bind_inner_sizes_first(kind: type, name: str) -> None:
    """Dynamo binds one new symbol for each size or stride, and none from a multiple like `2 * s`.

    An outer stride may hold two, unless the inner tensor's sizes come first.
    """
    graphs: Any = importlib.import_module("torch._dynamo.output_graph")
    usual = graphs.SubgraphTracer._lift_basic_symbols

    def bind(tracer: object, example: object, source: object) -> None:
        if isinstance(example, kind):
            usual(tracer, getattr(example, name), source and graphs.AttrSource(source, name))
        usual(tracer, example, source)

    graphs.SubgraphTracer._lift_basic_symbols = bind


def is_recording() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def plain_if_constant(sizes: Iterable[Any]) -> tuple[object, ...]:
    return tuple(int(size) if is_constant(size) else size for size in sizes)


def guard_as_recording_would(tensor: Tensor) -> None:
    """Recording asks whether a tensor is contiguous, which can make a symbolic size constant."""
    from torch.fx.passes.shape_prop import _extract_tensor_metadata

    if not (is_recording() or all(map(is_constant, (*tensor.shape, *tensor.stride())))):
        _extract_tensor_metadata(tensor)


def allow_meshes_in_graphs() -> None:
    if compat.GRAPHS_HOLD_MESHES:
        torch.distributed.device_mesh._register_distributed_opaque_types()


def mark_static_address(tensor: Tensor) -> None:
    """Tell the compiler that CUDA graphs may write to this input where it lies."""
    torch._dynamo.mark_static_address(tensor)


skip_own_frame(current_compiler)
skip_own_frame(call_under)
