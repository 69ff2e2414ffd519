"""Every private torch API that the runtime uses."""

from __future__ import annotations

import hashlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _python_dispatch, _pytree

from tshard.propagation.schemas import Op, schema_of

pytree = _pytree
make_wrapper = Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
increment_version = torch._C._increment_version
backward_pass_id = torch._C._current_graph_task_id
running_node = torch._C._current_autograd_node
profiler = torch.autograd.profiler  # Its `_is_profiler_enabled` is a plain bool.
DispatchMode = _python_dispatch.TorchDispatchMode
FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
DEPENDS_ON_DATA = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
fused_attention = torch._scaled_dot_product_flash_attention_for_cpu
MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__
BACKWARD_CODE = torch.autograd.graph._engine_run_backward.__code__

# Newer versions renamed these methods.
all_gather_into, reduce_scatter_into, all_to_all_into = (
    getattr(dist.ProcessGroup, new, None) or getattr(dist.ProcessGroup, old)
    for new, old in [
        ("all_gather_single", "_allgather_base"),
        ("reduce_scatter_single", "_reduce_scatter_base"),
        ("all_to_all_single", "alltoall_base"),
    ]
)


# Common ops whose Python bindings take the schema's arguments, and take half the time to call.
_BOUND = """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data add addcdiv addcmul
    addmm bmm cat clone cos div exp expand gelu lerp mean mm mul native_layer_norm neg permute pow
    relu rsqrt select sigmoid silu sin sqrt stack sub sum t tanh transpose unsqueeze
""".split()  # noqa: SIM905


@cache
def kernel_of(op: Op) -> Callable[..., Any]:
    """The quickest way to call an op on plain tensors."""
    name, overload = op._schema.name.removeprefix("aten::"), op._overloadname
    if name.removesuffix("_") in _BOUND and overload != "Scalar" and not schema_of(op).outs:
        homes = [torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase]
        return next(getattr(home, name) for home in homes if hasattr(home, name))  # type: ignore[no-any-return]
    return op._op


_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack


def is_intercepted() -> bool:
    """Whether a mode, a tracer or forward-mode differentiation wants to see every op."""
    return (
        torch.compiler.is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or bool(_dispatch_modes() or _function_modes())
    )


def allow_in_foreach(cls: type[Tensor]) -> None:
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    for types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        types.append(cls)


def copy_metadata(wrapper: Tensor, other: Tensor) -> None:
    """Give a wrapper another's shape, strides, dtype and device, keeping its autograd state."""
    torch._C.TensorBase.data.__set__(wrapper, other)  # type: ignore[attr-defined]


def has_hook(tensor: Tensor, hook: Callable[..., Any]) -> bool:
    return hook in (tensor._backward_hooks or {}).values()


def leaves_of_running_node() -> list[Tensor | None]:
    """During backward, the leaf that each of the running node's gradients goes straight to."""
    node = torch._C._current_autograd_node()
    return [getattr(after, "variable", None) for after, _ in node.next_functions] if node else []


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


@contextmanager
def before_functional_collectives(
    names: Iterable[str], observer: Callable[..., None]
) -> Iterator[None]:
    """Call `observer(name, *args)` whenever one of these ops runs on real tensors.

    It passes the call on by redispatching, which releases the GIL. Starting a collective with the
    GIL held can deadlock with a gloo thread that is freeing the tensors of the one before.
    """
    inside = threading.local()  # Some are written in terms of others.
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def watched(name: str) -> Callable[..., Any]:
        op = getattr(torch.ops._c10d_functional, name).default

        def run(keys: Any, sent: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_nested, inside.is_set = getattr(inside, "is_set", False), True
            try:
                if not (is_nested or sent.is_meta or is_traced(sent)):
                    observer(name, sent, *args)
                return op.redispatch(keys & below, sent, *args, **kwargs)
            finally:
                inside.is_set = is_nested

        keep_from_dynamo(run)
        return run

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for name in (name for name in names if hasattr(torch.ops._c10d_functional, name)):
            library.impl(name, watched(name), "BackendSelect", with_keyset=True)
        yield


def remembered_by(node: Any) -> Any:
    return node.metadata.get("traceback_")


def init_fake_group(rank: int, size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)


def root_of(device_mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced from, or itself."""
    return device_mesh._get_root_mesh()


def current_mesh() -> DeviceMesh:
    from torch.distributed.device_mesh import _mesh_resources

    return _mesh_resources.get_current_mesh()


def default_store() -> Any:
    return c10d._get_default_store()


def new_group_among(ranks: Sequence[int], like: dist.ProcessGroup, device: str) -> Any:
    """A process group of `ranks`, in that order, which only they need to ask for.

    `new_group` sorts the ranks, and names the group by how many the caller has made before.
    """
    world = c10d._get_default_group()
    name = "tshard-" + device + "-" + hashlib.sha1(repr(list(ranks)).encode()).hexdigest()
    for group, known in c10d._world.pg_names.items():
        if known == name:
            return group
    backend = dist.get_backend(like)
    options = getattr(like._get_backend(torch.device(device)), "options", None)
    timeout = getattr(options, "_timeout", None) or c10d._get_default_timeout(backend)
    # With a bound device NCCL would split the world's communicator, which takes every rank.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            list(ranks).index(dist.get_rank()),
            list(ranks),
            backend,
            default_store(),
            name,  # type: ignore[arg-type]
            timeout=timeout,
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
    return group


def flatten(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A nested state dict by the keys that a checkpoint gives it, and each key's path."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    return flatten_state_dict(state)


def unflatten(flat: dict[str, Any], paths: dict[str, Any]) -> dict[str, Any]:
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict(flat, paths)


def reset_parameters(module: torch.nn.Module) -> None:
    """Torch's attention and transformer modules hide this method."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is not None:
        reset()


def strided_shard(dim: int, groups: int) -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=groups)


def split_factor(placement: Any) -> int | None:
    """The groups of one of DTensor's strided shards."""
    return getattr(placement, "split_factor", None)


# The rest serves torch.compile. Importing Dynamo takes seconds, so nothing here does that.

_F = TypeVar("_F", bound=Callable[..., Any])
_PHASE = "partitioner_tag"
# In torch 2.11 a DeviceMesh cannot be an argument of a node.
GRAPHS_HOLD_MESHES = hasattr(torch.distributed.device_mesh, "_register_distributed_opaque_types")
assert_later = torch._assert_async


def is_traced(tensor: Tensor) -> bool:
    """Whether a plain tensor only stands for one, while a graph is made."""
    return type(tensor) is not Tensor and fake_tensor.is_fake(tensor)


def fake_mode_of(tensors: Sequence[Tensor]) -> Any:
    return next(filter(None, map(fake_tensor.maybe_get_fake_mode, tensors)))


def untraced() -> AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


def example_of(number: Any) -> Any:
    """A symbolic number's value in the example, without a guard. None if it depends on data."""
    return number.node.hint


def track(size: Any) -> Any:
    """Tell the tracer how to compute a size that was derived while it was not looking.

    It would work that out on first use, but by then perhaps from a size derived from this one.
    """
    from torch.fx.experimental import proxy_tensor

    mode = proxy_tensor.get_proxy_mode()
    if mode is not None and isinstance(size, torch.SymInt) and not is_constant(size):
        proxy = proxy_tensor.get_proxy_slot(size, mode.tracer, None)
        if proxy is not None:
            proxy_tensor.set_proxy_slot(size, mode.tracer, proxy)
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
    return bool(size.node.expr.is_number)


def real_object(item: Any) -> Any:
    """Dynamo hands a DeviceMesh to a graph in a wrapper."""
    return getattr(item, "real_obj", item)


def functional_collective(name: str, *args: Any) -> Tensor:
    import torch.distributed._functional_collectives  # Tells the compiler about these ops.

    library, tags = torch.ops._c10d_functional, torch.fx.traceback.current_meta
    phase = tags.get(_PHASE)
    if phase == "is_backward":  # Else it may run in forward as well, if it needs no gradient.
        tags[_PHASE] = "must_be_in_backward"
    try:
        started = getattr(library, name).default(*args)
    finally:
        if phase == "is_backward":
            tags[_PHASE] = phase
    return library.wait_tensor.default(started)  # type: ignore[no-any-return]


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


def next_node() -> Any:
    """During backward, the node that the running one's first gradient goes to."""
    node = torch._C._current_autograd_node()
    return node.next_functions[0][0] if node else None


def run_while_tracing(function: _F) -> _F:
    """As `torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile_alone(function: Callable[..., Any]) -> None:
    """When uncompiled code calls the function, Dynamo leaves it and its callees as they are."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def keep_from_dynamo(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, but with no wrapper to slow the function down."""
    never_compile_alone(function)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = "tshard runs this only outside graphs"  # type: ignore[attr-defined]


def allow_as_constant(kind: Any, as_code: Callable[[Any], Any], members: Sequence[str]) -> None:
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


def allow_meshes_in_graphs() -> None:
    if GRAPHS_HOLD_MESHES:
        torch.distributed.device_mesh._register_distributed_opaque_types()


class HiddenFromModuleTo:
    """A static method that `Module.to` does not find.

    It would swap the parameters of a traceable subclass for new ones, which drops their hooks, and
    fails while a graph refers to them. Without the method it sets `.data`, as for plain tensors.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., Any]:
        asker = sys._getframe(1)
        while asker.f_globals is vars(torch.utils._python_dispatch) and asker.f_back:
            asker = asker.f_back
        if asker.f_code is torch.nn.Module._apply.__code__:
            raise AttributeError(self.function.__name__)
        return self.function
