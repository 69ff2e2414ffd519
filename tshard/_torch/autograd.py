"""The autograd engine: its passes, nodes and hooks."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tshard._torch.dynamo import keep_from_dynamo

Context = Any  # What an autograd Function keeps for backward, in attributes of its own choice.

backward_pass_id = torch._C._current_graph_task_id
outside_transforms = torch._C._DisableFuncTorch
running_node = torch._C._current_autograd_node
MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__
BACKWARD_CODE = torch.autograd.graph._engine_run_backward.__code__


def has_hook(tensor: Tensor, hook: Callable[..., object]) -> bool:
    return hook in (tensor._backward_hooks or {}).values()


def is_transforming() -> bool:
    """Whether forward-mode differentiation or one of torch.func's transforms is running."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def unwrapped(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """What torch.func's wrappers hold, and which of its dims they show."""
    functorch = torch._C._functorch
    if not functorch.is_functorch_wrapped_tensor(tensor):
        return tensor, list(range(tensor.ndim))
    inner, dims = unwrapped(functorch.get_unwrapped(tensor))
    if functorch.is_batchedtensor(tensor):
        del dims[functorch.maybe_get_bdim(tensor)]
    return inner, dims


def is_inside_function() -> bool:
    """Whether a custom Function's forward is running, as that of a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def keep_backward_on_this_thread() -> None:
    """Have this thread's backward passes run all their nodes on it, from now on.

    Autograd otherwise runs a GPU's nodes on another thread, beside those of host tensors.
    """
    torch.autograd.set_multithreading_enabled(False)


def is_running_on_several_threads() -> bool:
    return running_node() is not None and torch._C._is_multithreading_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def nodes_remembering(describe: Callable[[], list[str]]) -> Iterator[None]:
    """Store `describe()` on each new autograd node.

    Anomaly mode does that with the whole formatted stack, which is slow and names no module.
    """
    stacks: Any = importlib.import_module("torch.fx.traceback")
    original = stacks.format_stack
    was_on, checked = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()

    def format_stack() -> list[str]:
        if stacks.should_preserve_node_meta:  # The compiler is tracing, and reads these itself.
            return original()  # type: ignore[no-any-return]
        stack = describe()
        if was_on:
            stack[:] = original()
        return stack

    keep_from_dynamo(format_stack)
    stacks.format_stack = format_stack
    torch.set_anomaly_enabled(True, was_on and checked)
    try:
        yield
    finally:
        stacks.format_stack = original
        torch.set_anomaly_enabled(was_on, checked)


def remembered_by(node: Any) -> object:
    return node.metadata.get("traceback_")


def next_node() -> Any:
    """During backward, the node that the running one's first gradient goes to."""
    node = torch._C._current_autograd_node()
    return node.next_functions[0][0] if node else None


def leave_note(tensor: Tensor, note: object) -> None:
    """Leave something on the node that a tensor's gradient goes to."""
    node: Any = tensor.grad_fn
    node.metadata["tshard"] = note


def note_on(node: Any) -> Any:
    return node.metadata.get("tshard") if node else None


class Function(torch.autograd.Function):
    """Torch's, with a type for `apply`."""

    if TYPE_CHECKING:

        @classmethod
        def apply(cls, *args: object) -> Any: ...


def current_pack_hook() -> object:
    """That of the innermost `saved_tensors_hooks`, if there is one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_in_checkpoint() -> bool:
    """Whether a non-reentrant activation checkpoint is running, in forward or again in backward."""
    return getattr(current_pack_hook(), "__module__", None) == "torch.utils.checkpoint"


def will_accumulate(leaf: Tensor) -> bool:
    """Whether the running backward pass adds to the leaf's `.grad`."""
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)
    except RuntimeError:  # This is `autograd.grad`.
        return False


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def wanted_gradients(node: Any) -> list[bool]:
    """For each tensor that a running Function was given, whether this pass needs its gradient."""
    wanted = []
    for later, _ in node.next_functions:
        try:
            wanted.append(later is not None and torch._C._will_engine_execute_node(later))
        except RuntimeError:  # It is a leaf that `autograd.grad` asks for.
            wanted.append(True)
    return wanted
