"""Tensor subclasses, dispatch modes and fake tensors."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

from tshard.propagation.schemas import Op, schema_of

pytree = _pytree
make_wrapper = Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
get_data = vars(torch._C.TensorBase)["data"].__get__
_set_data = vars(torch._C.TensorBase)["data"].__set__
_KEYS: Any = torch._C.DispatchKey
_PYTHON_AND_AUTOGRAD = (
    torch._C.DispatchKeySet(_KEYS.Python)
    .add(_KEYS.PythonTLSSnapshot)
    .add(_KEYS.AutogradFunctionality)
)
get_gradient = vars(torch._C.TensorBase)["grad"].__get__
set_gradient = vars(torch._C.TensorBase)["grad"].__set__
increment_version = torch._C._increment_version
profiler = torch.autograd.profiler  # Its `_is_profiler_enabled` is a plain bool.
DispatchMode = _python_dispatch.TorchDispatchMode
FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
DEPENDS_ON_DATA = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
fused_attention = torch._scaled_dot_product_flash_attention_for_cpu
_HOPS = {"flex_attention": "flex_attention", "cond": "cond_op", "while_loop": "while_loop_op"}

# Common ops whose Python bindings take the schema's arguments, and take half the time to call.
_BOUND = """
    _log_softmax _softmax _softmax_backward_data add addcdiv addcmul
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
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_autocasting = torch._C._is_any_autocast_enabled
_is_transforming = torch._C._are_functorch_transforms_active


def is_intercepted() -> bool:
    """Whether a mode, a tracer or forward-mode differentiation wants to see every op."""
    return (
        _is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or bool(_dispatch_modes() or _function_modes())
    )


def changes_products() -> bool:
    """Whether autocast or one of torch.func's transforms has a say in a product."""
    return _is_autocasting() or _is_transforming()


def allow_in_foreach(cls: type[Tensor]) -> None:
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    for types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        types.append(cls)


def around_higher_order_op(name: str, around: Callable[..., object]) -> None:
    """Have calls of the op become `around(usual, *args)`, before autograd or any mode sees them."""
    kind = type(getattr(importlib.import_module(f"torch._higher_order_ops.{name}"), _HOPS[name]))
    usual = kind.__call__

    @wraps(usual)
    def call(op: object, *args: object, **kwargs: object) -> object:
        return around(partial(usual, op), *args, **kwargs)

    kind.__call__ = call


_library = cache(lambda: torch.library.Library("aten", "IMPL"))
_FIRST_KEY = "PythonTLSSnapshot"  # Only subclasses and modes have it, so plain tensors pay nothing.


def catch_for_subclasses(op: Op, around: Callable[..., object]) -> None:
    """Have calls of the op become `around(usual, *args)`, before autocast and autograd see them."""
    usual = torch.library.get_kernel(op, _FIRST_KEY).call_boxed

    def kernel(keys: Any, *args: object, **kwargs: object) -> object:
        return around(partial(usual, keys), *args, **kwargs)

    _library().impl(op, kernel, _FIRST_KEY, with_keyset=True)


def add_to_tensor(name: str, method: Callable[..., object]) -> None:
    setattr(Tensor, name, method)


def copy_metadata(wrapper: Tensor, other: Tensor) -> None:
    """Give a wrapper another's shape, strides, dtype and device, keeping its autograd state."""
    _set_data(wrapper, other)


def alias_counted_with(shard: Tensor, wrapper: Tensor) -> Tensor:
    """An alias that shares the wrapper's version, so autograd sees writes to either in both."""
    is_usual = type(shard) is Tensor and not (shard.is_meta or torch.is_inference_mode_enabled())
    if not is_usual or shard.is_inference() or wrapper.is_inference():
        return shard.detach()
    with torch._C._ExcludeDispatchKeyGuard(_PYTHON_AND_AUTOGRAD):
        alias = Tensor.detach(wrapper)
        _set_data(alias, shard)
    return alias


@contextmanager
def without_cudnn_and_mkldnn() -> Iterator[None]:
    """The public `flags` would reset these libraries' other settings as well."""
    cudnn, mkldnn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(mkldnn)


without_autocast = torch._C._DisableAutocast
assert_later = torch._assert_async


class HiddenFromModuleTo:
    """A class method that `Module.to` does not find.

    It would swap the parameters of a traceable subclass for new ones, which drops their hooks, and
    fails while a graph refers to them. Without the method it sets `.data`, as for plain tensors.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function

    def __get__(self, instance: object, owner: object = None) -> Callable[..., Any]:
        asker = sys._getframe(1)
        while asker.f_globals is vars(torch.utils._python_dispatch) and asker.f_back:
            asker = asker.f_back
        if asker.f_code is torch.nn.Module._apply.__code__:
            raise AttributeError(self.function.__name__)
        return partial(self.function, owner)


def keep_upsampling_whole(cls: type[Tensor]) -> None:
    """While it traces, torch turns upsampling into indexing before any subclass sees it."""

    def kernel(op: Op, key: Any, usual: Any, image: Tensor, *args: object, **kwargs: object) -> Any:
        is_ours = isinstance(image, cls)
        is_built_in = is_ours and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
        return (partial(op._op_dk, key) if is_built_in else usual)(image, *args, **kwargs)

    keys = torch._C.DispatchKey
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(("aten::upsample_", "aten::_upsample_")):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            for key in {keys.Autograd, keys.CompositeImplicitAutograd} & op.py_kernels.keys():
                op.py_kernels[key] = partial(kernel, op, key, op.py_kernels[key])
            op._dispatch_cache.clear()


# Inside it no subclass's `__torch_function__` runs.
without_torch_function = torch._C.DisableTorchFunctionSubclass
