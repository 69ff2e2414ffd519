"""The scheduler under errors, interrupts, and ranks that take their own paths."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import tshard
from tests.oracle import assert_same, data
from tests.parallel.fsdp.own_batches import Layer, compare, samples
from tshard import RanksDisagree, ShardedTensor, events

pytestmark = pytest.mark.distributed(3)
both_ways = pytest.mark.parametrize("split", [None, 0], ids=["replicated", "fully-sharded"])


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(5, 5), nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x, path=(0, 1, 2)):
        x = self.first(x)
        for index in path:
            x = self.layers[index](x)
        return x


def twins(mesh, model, split):
    plain = model.to(mesh.device_type, torch.float64)
    return plain, tshard.shard_module(copy.deepcopy(plain), mesh, local_batch=0, fully_shard=split)


@both_ways
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
def test_training_goes_on_after_an_error(mesh, split, error, register):
    def fail(*_):
        raise error

    sides, x = twins(mesh, Stack(), split), data(mesh, 2, 5)
    for side in sides:
        side(x).sum().backward()
        with getattr(side.layers[1].second, register)(fail), pytest.raises(error):
            side(x).sum().backward()
        optimizer = torch.optim.SGD(side.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            side(x).sum().backward()
            optimizer.step()
    plain, model = sides
    assert all(type(parameter) is ShardedTensor for parameter in model.parameters())
    assert_same(tshard.full_state_dict(model), plain.cpu().state_dict())


def test_ranks_call_any_part_through_any_method(mesh):
    def loss(model, rank, step):
        x = samples(model, rank, step)
        calls = [
            lambda: model.forward(x, (2,)),
            lambda: model.layers[0](model.layers[0](x)),
            lambda: model(x, (1, 0)) + model(x, ()),
        ]
        return calls[(rank + step) % 3]().square().mean()

    compare(mesh, Stack(), loss)


class Exits(Stack):
    def forward(self, x):
        return SimpleNamespace(exits=[layer(self.first(x)) for layer in self.layers])


@both_ways
def test_ranks_use_other_parts_of_an_output_object(mesh, split):
    def loss(model, rank, step):
        return model(samples(model, rank, step)).exits[rank].square().mean()

    compare(mesh, Exits(), loss, fully_shard=split)


def test_paths_that_differ_raise_though_all_ranks_know_them(mesh):
    (plain, model), x = twins(mesh, Stack(), 0), data(mesh, 2, 5)
    for path in (0, 1, 2), (0,), (0, 1, 2):
        model(x, path)
    with pytest.raises(RanksDisagree, match="same blocks"):
        model(x, (0,) if mesh.get_rank() == 1 else (0, 1, 2))
    assert_same(model(x), plain(x))


def test_a_kept_loss_keeps_no_gathered_weight(mesh):
    model, gathered, total = Stack().to(mesh.device_type, torch.float64), [], 0
    model.first.requires_grad_(False)
    tshard.shard_module(model, mesh, local_batch=0, fully_shard=0)
    model.first.register_forward_hook(
        lambda layer, *_: gathered.append(StorageWeakRef(layer.weight.untyped_storage()))
    )
    for _ in range(4):
        loss = model(data(mesh, 2, 5)).sum()
        loss.backward()
        total += loss
    gc.collect()
    assert sum(not storage.expired() for storage in gathered) <= 1


@both_ways
def test_all_ranks_get_the_first_ones_buffers(mesh, split):
    plain, model = twins(mesh, nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)), split)
    plain(data(mesh, 4, 5))
    model(data(mesh, 4, 5, seed=mesh.get_rank())).sum().backward()
    assert_same([*model.buffers()], [*plain.buffers()])


@both_ways
@pytest.mark.parametrize("order", [1, 2])
def test_functional_call_with_computed_weights(mesh, split, order):
    """As in meta-learning: a step on one batch, and then the gradient of the loss on another."""

    def adapt_and_test(model, loss_of):
        names, weights = zip(*model.named_parameters(), strict=True)
        gradients = torch.autograd.grad(loss_of(model, 0), weights, create_graph=order == 2)
        adapted = {n: w - 0.1 * g for n, w, g in zip(names, weights, gradients, strict=True)}
        loss_of(lambda x: torch.func.functional_call(model, adapted, (x,)), 1).backward()
        return [weight.grad for weight in weights]

    plain, model = twins(mesh, Stack(), split)
    batches, rank = data(mesh, 2, mesh.size(), 2, 5), mesh.get_rank()
    expected = adapt_and_test(plain, lambda run, i: run(batches[i]).sin().mean())
    assert_same(adapt_and_test(model, lambda run, i: run(batches[i, rank]).sin().mean()), expected)


@pytest.mark.parametrize("local_batch", [None, 0])
def test_a_block_that_is_compiled_alone_is_still_gathered_at_once(mesh, local_batch):
    plain, x = Stack().to(mesh.device_type, torch.float64), data(mesh, 3, 5)
    model = tshard.shard_module(
        copy.deepcopy(plain), mesh, {}, local_batch=local_batch, fully_shard=0
    )

    def gathers():
        with events.watch() as sent:
            assert_same(model(x), plain(x))
        return [each.nbytes for each in sent if each.cause == "gathering a block's parameters"]

    in_eager_mode = gathers()
    torch.compiler.reset()
    for layer in model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    assert gathers() == in_eager_mode and len(in_eager_mode) == 4
