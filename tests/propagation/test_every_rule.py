"""Every strategy of every built-in rule, on real numbers, against the op on whole tensors."""

import collections
import functools

import pytest
import torch

from tests.propagation import samples
from tshard.propagation import Call, Shard, Spec, Topology, op_strategy, registry
from tshard.propagation.call import InvalidCall, leaves, map_leaves
from tshard.propagation.schemas import schema_of
from tshard.testing import check_rule

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Torch's, of its own samples.

FUNCTIONS = {
    f"{function.__module__.rpartition('.')[2]}.{function.__name__}": function
    for function in [*registry.by_name.values(), *(function for _, function in registry.families)]
}
del FUNCTIONS["networks.recurrent_cell"]  # Only CUDA has these ops; tests/gpu checks them.
# Its op has no CPU kernel either; tests/parallel/context/test_real_data.py lends it one.
del FUNCTIONS["products.variable_length_attention"]
GPU_ATTENTION = [f"_scaled_dot_product_{x}_attention" for x in ("cudnn", "efficient", "flash")]
NO_CPU_KERNEL = {
    *GPU_ATTENTION,
    *(name + "_backward" for name in GPU_ATTENTION),
    "_fused_rms_norm",  # CUDA builds have a kernel; test_call_sites.py runs both.
    "_fused_rms_norm_backward",
    "_scaled_mm_v2",
    *("_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward"),
    *("_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"),
    *("cudnn_grid_sampler", "cudnn_grid_sampler_backward"),
    "max_pool2d_backward",
}


def planned(op, args, kwargs, shape=1):
    mesh = Topology(shape)
    mesh.device_type = "cpu"
    specs = map_leaves(
        lambda t: Spec(mesh, t.shape, None, t.dtype, t.stride()), (args, kwargs), torch.Tensor
    )
    return Call(op, *specs)


def rules_of(op, call):
    """Calls that the rule or the meta kernel declines are gathered, and so have no strategies."""
    try:
        return [part.rule for part in registry.parts_of(planned(op, *call)) or ()]
    except (InvalidCall, NotImplementedError):
        return []


def richness(call):
    shapes = [tensor.shape for tensor in leaves(call, torch.Tensor)]
    return sum(min(sum(size > 1 for size in shape), 3) for shape in shapes[:3])


def telling(op, calls, count):
    """The calls with the most to shard, and one for each different rule."""
    chosen = {}
    for call in sorted(calls, key=richness, reverse=True):
        if rules := rules_of(op, call):
            chosen.setdefault(tuple(map(str, rules)), call)
        if len(chosen) == count:
            break
    return list(chosen.values())


@functools.cache
def quick_samples():
    calls = collections.defaultdict(list)
    for source, count in ((samples.our_own(), 8), (samples.from_torch(3), 1)):
        for op, own in source.items():
            calls[op] += telling(op, own, count)
    return {op: own for op, own in calls.items() if own}


def ops_of(name, calls):
    return [op for op in calls if registry.find_rule(op) is FUNCTIONS[name]]


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_every_strategy(name):
    calls = [(op, *call) for op in ops_of(name, quick_samples()) for call in quick_samples()[op]]
    assert calls, f"{name} has no sample; add one to samples.py"
    # Three ranks make most shards uneven or empty. Two axes square the number of strategies.
    strategies = [strategy for call in calls for strategy in check_rule(*call, mesh=3)]
    assert any(spec.shard_axes for strategy in strategies for spec in strategy.input_specs)
    check_rule(*calls[0], mesh=(2, 2))


def test_every_op_with_a_rule_has_a_sample():
    names = [
        name[6:].partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    ]
    ops = [getattr(getattr(aten, name), overload or "default") for name, _, overload in names]
    ruled = {schema_of(op).name for op in ops if samples.runs_by_rule(op)}
    sampled = {schema_of(op).name for op in quick_samples()}
    assert ruled - sampled - NO_CPU_KERNEL == set()


@pytest.mark.distributed(3)
def test_statistics_are_exchanged_between_real_ranks(mesh):
    checked = set()
    for op, calls in samples.our_own().items():
        for call in [c for c in calls if any(rule.exchanged for rule in rules_of(op, c))][:1]:
            assert any(strategy.exchange_axes for strategy in check_rule(op, *call, mesh=mesh))
            checked.add(schema_of(op).name)
    assert {"_softmax", "argmax", "native_layer_norm", "nll_loss_forward", "topk"} <= checked


@pytest.mark.distributed((2, 2))
def test_statistics_are_exchanged_over_two_real_axes(mesh):
    strategies = check_rule(aten._log_softmax.default, (torch.randn(3, 5), 1, False), mesh=mesh)
    assert {strategy.exchange_axes for strategy in strategies} == {(), (0,), (1,), (0, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_every_strategy_on_many_samples(name):
    for source, mesh in ((samples.our_own(), None), (samples.from_torch(40), 3)):
        for op in ops_of(name, source):
            for call in source[op][:40]:
                if rules_of(op, call):
                    check_rule(op, *call, mesh=mesh)


def gpu_attention_calls(name):
    def meta(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    qkv = [meta(6, 4, 32, 8), meta(6, 4, 64, 8), meta(6, 4, 64, 8)]
    forward, backward = getattr(aten, name).default, getattr(aten, name + "_backward").default
    bias = meta(6, 4, 32, 64)
    args = qkv if "flash" in name else [*qkv, bias, True]
    out, logsumexp, *rest = forward(*args)
    if "efficient" in name:
        more = [bias, out, logsumexp, *rest, 0.0, [True] * 4]
    elif "flash" in name:
        more = [out, logsumexp, *rest[:4], 0.0, False, *rest[4:6]]
    else:
        more = [out, logsumexp, *rest[4:6], bias, *rest[:4], 0.0, False]
    return [(forward, args), (backward, [out, *qkv, *more])]


@pytest.mark.parametrize("name", GPU_ATTENTION)
def test_layouts_of_gpu_attention_on_meta(name):
    """On each rank's shards the op gives results of the shapes that the strategy promises."""
    for op, args in gpu_attention_calls(name):
        strategies = op_strategy(op, *planned(op, args, {}, 3).args).alternatives
        assert {Shard(0), Shard(1)} <= {s.output_specs[0].placements[0] for s in strategies}
        for strategy in strategies:
            assert not any(spec.partial_axes for spec in strategy.output_specs)
            for here in [(0,), (1,)]:
                specs = iter(strategy.input_specs)
                shards = map_leaves(
                    lambda t, specs=specs, here=here: t.new_empty(next(specs).local_shape(here)),
                    args,
                    torch.Tensor,
                )
                shapes = [tuple(t.shape) for t in leaves(op(*shards), torch.Tensor)]
                assert shapes == [spec.local_shape(here) for spec in strategy.output_specs]
