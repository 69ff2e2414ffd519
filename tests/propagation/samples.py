"""Arguments for every op that has a rule: the ATen calls that torch's own operator samples make."""

import collections
import contextlib
import functools
import itertools
import warnings

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.registry import find_rule
from tshard.propagation.schemas import composite_kernel

aten = torch.ops.aten
MOST_ELEMENTS = 5000


class Recorder(TorchDispatchMode):
    """Keeps a copy of the arguments of each distinct call of an op that has a rule."""

    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = list(leaves((args, kwargs), torch.Tensor))
        if not (tensors and runs_by_rule(op) and all(map(_is_ordinary, tensors))):
            return op(*args, **kwargs)
        key = repr(map_leaves(lambda t: (t.shape, t.dtype), (args, kwargs), torch.Tensor))
        if key in self.calls[op]:
            return op(*args, **kwargs)
        saved = map_leaves(_copy, (args, kwargs), torch.Tensor)
        result = op(*args, **kwargs)
        self.calls[op][key] = saved
        return result


@functools.cache
def runs_by_rule(op):
    """Composite ops unfold first, and in-place views run as their functional forms."""
    return bool(find_rule(op)) and not (composite_kernel(op) or torch.Tag.inplace_view in op.tags)


def _is_ordinary(tensor):
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.numel() <= MOST_ELEMENTS


def _copy(tensor):
    return tensor.detach().clone()


def run_both_ways(function, args, kwargs):
    """Call a function, and then its backward pass with random gradients."""
    results = [t for t in leaves(function(*args, **kwargs), torch.Tensor) if t.requires_grad]
    inputs = [t for t in leaves((args, kwargs), torch.Tensor) if t.requires_grad]
    if results and inputs:
        torch.autograd.grad(
            results, inputs, map_leaves(torch.randn_like, results, torch.Tensor), allow_unused=True
        )


def _torch_samples(per_function):
    from torch.testing._internal import common_methods_invocations as db

    lists = (db.foreach_unary_op_db, db.foreach_binary_op_db, db.foreach_pointwise_op_db)
    lists += (db.foreach_reduce_op_db, db.foreach_other_op_db)
    for info in itertools.chain(db.op_db, *lists):
        supported = info.supported_dtypes("cpu")
        dtype = next(
            (d for d in (torch.float32, torch.int64, torch.complex64) if d in supported), None
        )
        if dtype is None:
            continue
        tracks = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        # `info.sample_inputs` would inspect the call stack for each sample, which is slow.
        made = info.sample_inputs_func(info, "cpu", dtype, tracks)
        for sample in itertools.islice(made, per_function):
            args = (sample.input, *sample.args)
            yield info.op or info.method_variant, args, sample.kwargs
            if info.inplace_variant:
                yield info.inplace_variant, map_leaves(_copy, args, torch.Tensor), sample.kwargs


def _record(samples, may_fail):
    recorder = Recorder()
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        for function, args, kwargs in samples:
            with contextlib.suppress(*[Exception] * may_fail), recorder:
                run_both_ways(function, args, kwargs)
    return {op: list(calls.values()) for op, calls in recorder.calls.items() if calls}


@functools.cache
def from_torch(per_function):
    """For each op, its calls as (args, kwargs). Some of torch's samples are meant to fail."""
    return _record(_torch_samples(per_function), may_fail=True)


@functools.cache
def our_own():
    """Calls that torch's first samples lack: rare ops, and sizes that take other branches."""
    return _record(((function, args, {}) for function, *args in _our_samples()), may_fail=False)


def _our_samples():
    def x(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    def data(*shape):
        return torch.rand(shape)

    def ints(high, *shape):
        return torch.randint(high, shape)

    def lists(count):
        return [[data(4, 5), data(6)] for _ in range(count)]

    yield torch.bucketize, data(5, 4), data(6).sort().values

    # Views, whose rules depend most on the sizes.
    for old, new in [((4, 6), (24,)), ((24,), (4, 6)), ((4, 6, 2), (8, 6)), ((4, 2, 3), (4, 3, 2))]:
        yield torch.Tensor.view, x(*old), new
    yield lambda t: t.permute(2, 0, 1).view(6, 20), x(4, 5, 6)
    yield lambda t: t.view(torch.int16), data(4, 6)
    yield lambda t: t.view(torch.float64), data(4, 6)
    yield lambda t: t[:, 4:8], x(5, 12)
    yield lambda t: t[:, 1:8:2], x(5, 12)
    yield torch.split, x(5, 12), 4, 1
    yield torch.split, x(5, 16), [8, 4, 4], -1
    yield aten.unsafe_split_with_sizes, x(5, 12), [8, 4], 1
    yield torch.cat, [x(5, 4), x(5, 8)], -1
    yield torch.cat, [x(5, 4), x(3, 4), x(0)], 0
    yield torch.stack, [x(5, 4), x(5, 4)], 1
    yield torch.Tensor.repeat, x(4, 5), (2, 3, 1)
    yield torch.Tensor.expand, x(4, 1), (5, 4, 6)
    yield torch.slice_scatter, x(4, 6), x(4, 2), 1, 2, 4
    yield torch.squeeze, x(2, 1, 3)

    # Everything that lets a pending reduction through.
    for function in (torch.add, torch.sub, torch.rsub, torch.Tensor.add_, torch.Tensor.copy_):
        yield function, data(4, 5), data(5)
    for function in (torch.mul, torch.div, torch.add, aten.mul.Scalar, aten.div.Scalar):
        yield function, data(4, 5), -3.0
    yield torch.Tensor.double, data(4, 5)
    yield torch.Tensor.bfloat16, data(4, 5)

    # Reductions, of ties and of other dtypes too.
    for name in ("sum", "prod", "amax", "amin", "any", "all", "argmax", "argmin", "max", "min"):
        yield getattr(torch, name), ints(3, 4, 5) - 1, 1
    for name in ("sum", "amax", "any", "all", "max", "min", "count_nonzero"):
        yield getattr(torch, name), ints(2, 4, 5).bool()
    for name in ("mean", "var", "std_mean", "logsumexp", "softmax", "log_softmax", "nansum"):
        yield getattr(torch, name), x(5, 4), 1
    for order in (0, 1, 2, 3.5, torch.inf, -torch.inf, -1):
        yield torch.linalg.vector_norm, x(4, 5), order
        yield torch._foreach_norm, *lists(1), order
    yield torch.topk, x(4, 12), 2
    yield torch.topk, x(9, 2), 2, 0, False

    # Networks.
    yield F.embedding, ints(12, 4, 5), x(12, 4), 3
    yield F.layer_norm, x(5, 4, 6), (4, 6), x(4, 6), x(4, 6)
    yield F.group_norm, x(2, 8, 3), 4, x(8), x(8)
    for reduction in ("none", "mean", "sum"):
        loss = functools.partial(F.nll_loss, ignore_index=1, reduction=reduction)
        yield loss, x(5, 4), torch.tensor([1, 1, 3, 0, 2]), data(4)
        yield functools.partial(F.mse_loss, reduction=reduction), x(5, 4), x(5, 4)
    for groups in (1, 4):
        convolve = functools.partial(F.conv2d, groups=groups)
        yield convolve, x(2, 4, 4, 3), x(8, 4 // groups, 2, 2), x(8)
        transposed = functools.partial(F.conv_transpose1d, groups=groups)
        yield transposed, x(2, 4, 3), x(4, 2, 2), x(2 * groups)
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    yield attend, x(2, 8, 3, 4), x(2, 4, 5, 4), x(2, 4, 5, 4)
    yield attend, x(2, 4, 3, 4), x(2, 1, 5, 4), x(2, 1, 5, 4)
    yield attend, x(2, 4, 3, 4), x(2, 4, 5, 4), x(2, 4, 5, 4), data(2, 1, 3, 5)
    yield torch.native_dropout, x(4, 5), 0.5, True
    yield torch.addmm, x(6), x(5, 4), x(4, 6)
    yield torch._addmm_activation, data(6), data(5, 4), data(4, 6)
    yield torch._weight_norm, x(5, 4), x(5, 1), 0
    fp8 = data(5, 32).to(torch.float8_e4m3fn), data(48, 32).to(torch.float8_e4m3fn).t()
    scaled = functools.partial(torch._scaled_mm, out_dtype=torch.float32)
    yield scaled, *fp8, data(1), data(1), data(48)
    if torch.__version__ >= "2.13":  # Older ones scale by row only on a GPU.
        yield scaled, *fp8, data(5, 1), data(1, 48)
    yield torch._int_mm, ints(9, 5, 4).char(), ints(9, 4, 6).char()
    offsets = torch.tensor([4, 12], dtype=torch.int32)
    yield torch._grouped_mm, data(12, 16), data(2, 16, 8), offsets
    yield torch._grouped_mm, data(8, 12), data(12, 16), offsets
    yield torch._grouped_mm, data(2, 8, 16), data(2, 16, 8)

    for dims in (2, 3):
        image = (2, 4, *[3] * dims)
        for mode in ("reflect", "replicate"):
            yield F.pad, x(*image), [1] * 2 * dims, mode
        for mode in ("nearest", "nearest-exact"):
            yield F.interpolate, x(*image), 4, None, mode
    smooth = functools.partial(F.interpolate, antialias=True)
    yield smooth, x(2, 4, 3, 3), 4, None, "bicubic"

    # Optimizers.
    steps = [torch.tensor(1.0), torch.tensor(2.0)]
    common = {"lr": 0.1, "weight_decay": 0.1, "maximize": False}
    adam = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False, **common}
    sgd = {"momentum": 0.9, "dampening": 0, "nesterov": False, "is_first_step": False, **common}
    yield functools.partial(torch._fused_adam_, **adam), *lists(4), [], steps
    yield functools.partial(torch._fused_adamw_, **adam), *lists(4), [], steps
    yield functools.partial(torch._fused_sgd_, **sgd), *lists(3)
    yield (
        functools.partial(torch._fused_adagrad_, lr_decay=0.1, eps=1e-8, **common),
        *lists(3),
        steps,
    )
    overflowed = [data(4, 5), torch.tensor([1, 2, 3, torch.inf])]
    yield torch._amp_foreach_non_finite_check_and_unscale_, overflowed, torch.zeros(1), data(1)

    for name in ("__ilshift__", "__irshift__", "__lshift__", "__rshift__"):
        yield getattr(aten, name), ints(99, 4, 5), ints(3, 5)
    yield aten._unsafe_index, data(4, 5), [None, ints(5, 6)]
    yield aten._unsafe_index_put, data(4, 5), [None, ints(5, 6)], data(4, 6), True
    yield aten._index_put_impl_, data(4, 5), [ints(4, 6)], data(6, 5), True
    yield torch.rand_like, data(4, 5)
    yield torch.Tensor.random_, data(4, 5), 9

    # Only in newer versions of torch.
    if hasattr(aten, "linalg__powsum"):
        yield aten.linalg__powsum, data(4, 5), 3, [1]
        yield aten._foreach_powsum, *lists(1), 3
    if hasattr(aten, "_upsample_lanczos2d_aa"):
        yield smooth, x(2, 4, 3, 3), 4, None, "lanczos"
