"""Programs that were written for FSDP2 and DDP, against one process."""

import copy
import io
import pickle
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as dcp

import tshard
from tests.oracle import assert_same, data
from tests.parallel.fsdp.own_batches import Layer, group_of
from tshard import Replicate, Shard, events
from tshard.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from tshard.parallel import (
    ColwiseParallel,
    DistributedDataParallel,
    RowwiseParallel,
    parallelize_module,
)

three = pytest.mark.distributed(3)
grid = pytest.mark.distributed((2, 2), names=("dp", "tp"))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.Sequential(*(Layer() for _ in range(3))), nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.layers(x))

    def score(self, x):
        return self.forward(x).logsumexp(-1)


def twins(mesh):
    plain = Net().to(mesh.device_type, torch.float64)
    return copy.deepcopy(plain), plain


def by_layer(model, mesh, **options):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def batch(mesh, group, step=0):
    return data(mesh, 2 + group, 5, seed=10 * step + group)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def trains_alike(mesh, model, plain, axes=0, run=lambda model, x: model(x), divisor=None):
    mine, groups = group_of(mesh, axes)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.5) for m in (model, plain)]
    for step in range(3):
        run(model, batch(mesh, mine, step)).square().mean().backward()
        for group in range(groups):
            (run(plain, batch(mesh, group, step)).square().mean() / (divisor or groups)).backward()
        assert_same(gradients(model), gradients(plain))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def gathers_in(function):
    with events.watch() as seen:
        function()
    return sum("block's parameters" in str(each.cause) for each in seen)


@three
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reshard_after_forward": False},
        {"offload_policy": CPUOffloadPolicy()},
        {"shard_placement_fn": lambda weight: Shard(-1)},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_call_for_each_layer(mesh, options):
    model, plain = twins(mesh)
    by_layer(model, mesh, **options)
    assert isinstance(model.layers[0], FSDPModule) and isinstance(model.layers[0], Layer)
    dim = 1 if "shard_placement_fn" in options else 0
    assert model.layers[0].second.weight.placements == (Shard(dim),)
    trains_alike(mesh, model, plain)


@three
def test_units_inside_units_are_gathered_and_freed_one_by_one(mesh):
    model, plain = twins(mesh)
    for layer in model.layers:
        fully_shard([layer.first], mesh=mesh)
        fully_shard(layer, mesh=mesh)
    fully_shard(model.layers, mesh=mesh)
    fully_shard(model, mesh=mesh)
    trains_alike(mesh, model, plain)
    outputs = []
    assert gathers_in(lambda: outputs.append(model(batch(mesh, 0)))) == 7
    assert gathers_in(outputs[0].sum().backward) == 6
    assert not isinstance(model.layers[:2], FSDPModule)


@grid
def test_hybrid_sharding(mesh):
    model, plain = twins(mesh)
    assert by_layer(model, mesh).head.weight.placements == (Replicate(), Shard(0))
    trains_alike(mesh, model, plain, (0, 1))


@grid
@pytest.mark.parametrize("front", ["fsdp", "ddp"])
def test_after_tensor_parallel(mesh, front):
    model, plain = twins(mesh)
    styles = {"first": ColwiseParallel(use_local_output=False), "second": RowwiseParallel()}
    for layer in model.layers[:2]:
        parallelize_module(layer, mesh["tp"], styles)
    if front == "fsdp":
        by_layer(model, mesh["dp"])
        assert model.layers[0].second.weight.placements == (Shard(0), Shard(1))
    else:
        model = DistributedDataParallel(model, device_mesh=mesh["dp"])
    trains_alike(mesh, model, plain)


@grid
@pytest.mark.parametrize("local", [("dp", "tp"), "dp"])
def test_a_weight_split_over_two_axes(mesh, local):
    model, plain = twins(mesh)
    tshard.shard_module(model, mesh, {}, local_batch=local, fully_shard=("dp", "tp"))
    assert model.layers[0].first.weight.to_local().numel() <= 10
    trains_alike(mesh, model, plain, local)


@three
def test_each_call_keeps_its_own_policy(mesh):
    model, plain = (each.float() for each in twins(mesh))
    narrow = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
    fully_shard(model.layers[1], mesh=mesh, mp_policy=narrow)
    fully_shard(model, mesh=mesh)
    x, (first, second, third) = batch(mesh, 0).float(), plain.layers
    expected = plain.head(third(second.bfloat16()(first(x).bfloat16()).float()))
    assert_same(model(x).detach(), expected.detach())


@three
def test_accumulating_keeping_weights_and_dividing(mesh):
    model, plain = twins(mesh)
    by_layer(model, mesh, reshard_after_forward=False)
    for module in (*model.layers, model):
        module.set_gradient_divide_factor(2.0)
    for step in range(3):
        model.set_requires_gradient_sync(step == 2)
        model.set_reshard_after_backward(step == 2)
        with events.watch() as seen:
            model(batch(mesh, mesh.get_rank(), step)).sum().backward()
        causes = {str(each.cause) for each in seen}
        assert any("block's parameters" in cause for cause in causes) == (step == 0)
        assert any("block's gradients" in cause for cause in causes) == (step == 2)
    sum(plain(batch(mesh, g, s)).sum() / 2 for g in range(3) for s in range(3)).backward()
    assert_same(gradients(model), gradients(plain))


@three
def test_prefetching_by_hand(mesh):
    model, plain = twins(mesh)
    first, second, third = by_layer(model, mesh).layers
    first.set_modules_to_forward_prefetch([second, third])
    third.set_modules_to_backward_prefetch([second, first])

    def run(side, x):
        if side is model:
            side.unshard()
        return side(x)

    trains_alike(mesh, model, plain, run=run)
    with events.watch() as seen:
        sent = []
        with second.register_forward_pre_hook(lambda *_: sent.append(len(seen)), prepend=True):
            loss = model(batch(mesh, 0)).sum()
    assert sent == [4] and gathers_in(loss.backward) == 3
    model.zero_grad()
    trains_alike(mesh, model, plain)
    skipping = partial(nn.Sequential.forward, [first, third])
    with pytest.raises(tshard.RanksDisagree), patch.dict(vars(model.layers)):
        vars(model.layers).update({} if mesh.get_rank() else {"forward": skipping})
        model(batch(mesh, 0))
    trains_alike(mesh, model, plain)


@three
def test_unsharding_by_hand_keeps_writes_and_gradients(mesh):
    model, plain = twins(mesh)
    by_layer(model, mesh).unshard(async_op=True).wait()
    assert type(model.head.weight) is torch.Tensor
    with torch.no_grad():
        model.head.weight.mul_(2), plain.head.weight.mul_(2)
    model.reshard()
    assert_same(model.head.weight.detach(), plain.head.weight.detach())
    model.unshard()
    for side in (model, plain):
        side.head.weight.square().sum().backward()
    assert_same(model.head.weight.grad, plain.head.weight.grad)


@three
def test_another_forward_method_and_copies(mesh):
    model, plain = twins(mesh)
    register_fsdp_forward_method(by_layer(model, mesh), "score")
    with tshard.pickle_shards():
        unpickled = pickle.load(io.BytesIO(pickle.dumps(model)))
    for twin in (copy.deepcopy(model), unpickled, model):
        assert isinstance(twin, FSDPModule)
        trains_alike(mesh, twin, copy.deepcopy(plain), run=lambda side, x: side.score(x))


@pytest.mark.distributed(2)
def test_what_cannot_be_honoured_raises_by_name(mesh):
    model, _ = twins(mesh)
    with pytest.raises(NotImplementedError, match="ignored_params"):
        fully_shard(model, mesh=mesh, ignored_params={model.head.weight})
    with pytest.raises(NotImplementedError, match="mixed_precision"):
        DistributedDataParallel(model, mixed_precision=object())
    with pytest.raises(NotImplementedError, match="set_all_reduce_hook"):
        fully_shard(model, mesh=mesh).set_all_reduce_hook(print)
    with pytest.raises(ValueError, match="inner modules first"):
        fully_shard(model.layers[0], mesh=mesh)
    with pytest.raises(NotImplementedError, match="register_comm_hook"):
        DistributedDataParallel(twins(mesh)[0]).register_comm_hook(None, print)


@three
def test_the_ddp_wrapper(mesh, tmp_path):
    inner, plain = twins(mesh)
    model = DistributedDataParallel(inner, find_unused_parameters=True).train()
    with model.no_sync(), events.watch() as seen:
        model(batch(mesh, mesh.get_rank(), 0)).sum().backward()
    assert not seen
    model(batch(mesh, mesh.get_rank(), 1)).sum().backward()
    sum(plain(batch(mesh, g, s)).sum() / 3 for g in range(3) for s in range(2)).backward()
    assert_same(gradients(model.module), gradients(plain))
    model.zero_grad(), plain.zero_grad()
    trains_alike(mesh, copy.deepcopy(model), copy.deepcopy(plain))
    assert [*model.state_dict()] == [f"module.{name}" for name in plain.state_dict()]
    assert [*dcp.get_model_state_dict(model)] == [*plain.state_dict()]
    tshard.save_checkpoint(tmp_path, model)
    tshard.load_checkpoint(tmp_path, loaded := by_layer(twins(mesh)[0], mesh))
    assert_same([*loaded.parameters()], [*plain.parameters()])


@pytest.mark.distributed(2)
def test_ddp_may_leave_buffers_alone(mesh):
    norm = nn.BatchNorm1d(5).to(mesh.device_type, torch.float64)
    own, x = copy.deepcopy(norm), batch(mesh, mesh.get_rank())
    DistributedDataParallel(norm, broadcast_buffers=False)(x).sum().backward()
    own(x)
    assert_same(norm.running_mean, own.running_mean)


@three
@pytest.mark.parametrize("source", [0, 1])
def test_values_on_one_rank_only(mesh, source):
    model, plain = twins(mesh)
    model.register_buffer("table", data(mesh, 3), persistent=False)
    model = model if dist.get_rank() == source else model.to("meta")
    with pytest.raises(tshard.RanksDisagree, match="src_data_rank"):
        tshard.shard_module(model, mesh, local_batch=0, src_data_rank=2)
    tshard.shard_module(model, mesh, local_batch=0, fully_shard=0, src_data_rank=source)
    assert_same(model.table, data(mesh, 3))
    trains_alike(mesh, model, plain)


@pytest.mark.distributed(2, timeout=120)
@pytest.mark.parametrize("order", ["kcs", "cks", "skc", "sck", "ksc", "kms", "skm", "kcf", "fkc"])
def test_wrappers_in_any_order(mesh, order):
    """k checkpoints, c compiles and m calls `compile()`. s and f shard, in the two ways."""
    torch._dynamo.reset()
    (model, plain), products = twins(mesh), []

    def backend(graph, inputs):
        products.extend(g for g in graph.modules() if "linear" in getattr(g, "code", ""))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for step in order:
        for index, layer in enumerate(model.layers):
            if step == "k":
                model.layers[index] = checkpoint_wrapper(layer)
            elif step == "c":
                model.layers[index] = torch.compile(layer, backend=backend)
            elif step == "m":
                layer.compile(backend=backend)
        if step == "s":
            tshard.shard_module(model, mesh, local_batch=0, fully_shard=0)
        elif step == "f":
            by_layer(model, mesh)
    trains_alike(mesh, model, plain)
    assert products
    assert gathers_in(lambda: model(batch(mesh, 0)).sum().backward()) == 7
    assert [*tshard.full_state_dict(model)] == [*plain.state_dict()]


@pytest.mark.distributed(2)
def test_a_plan_names_wrapped_layers_plainly(mesh):
    model, _ = twins(mesh)
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    tshard.shard_module(model, mesh, {"layers.?.first.weight": Shard(0)})
    assert [layer.first.weight.placements for layer in model.layers] == [(Shard(0),)] * 3


@three
def test_a_rollout_gathers_once_and_sees_every_change(mesh):
    model, plain = twins(mesh)
    tshard.shard_module(model, mesh, local_batch=0, fully_shard=0, reshard_after_forward=False)
    x = batch(mesh, mesh.get_rank())
    with torch.no_grad():
        assert [gathers_in(lambda: model(x)) for _ in range(3)] == [4, 0, 0]
        model.head.weight.mul_(2), model.layers[1].first.weight.to_local().mul_(3)
        plain.head.weight.mul_(2), plain.layers[1].first.weight.mul_(3)
        assert_same(model(x), plain(x))
    with torch.inference_mode():
        model(x)
    trains_alike(mesh, model, plain)


@three
def test_a_sparse_table_keeps_sparse_gradients(mesh):
    plain = nn.Embedding(12, 4, sparse=True).to(mesh.device_type, torch.float64)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, local_batch=0)
    optimizers = [torch.optim.SparseAdam(side.parameters(), 0.1) for side in (model, plain)]
    for step in range(2):
        rows = [torch.arange(step, step + 2 * g, device=mesh.device_type) for g in range(3)]
        sum(plain(ids).square().sum() * 2 / 3 for ids in rows).backward()
        for _ in range(2):
            model(rows[mesh.get_rank()]).square().sum().backward()
        assert_same(model.weight.grad.to_dense(), plain.weight.grad.to_dense())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model.weight.detach(), plain.weight.detach())
