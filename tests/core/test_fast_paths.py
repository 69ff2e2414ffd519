"""A fast path changes nothing: with it and without, the values and the traffic are the same."""

import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.oracle import assert_same, data, place
from tests.programs import run_eagerly
from tshard import Partial, Replicate, Shard, ShardedTensor, events
from tshard.core.fastpath import linear

R = Replicate()


class Watching(TorchDispatchMode):
    """Under any mode, every op takes the usual way."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return NotImplemented if ShardedTensor in types else op(*args, **kwargs or {})


def with_and_without(program):
    found = []
    for mode in (nullcontext(), Watching()):
        with events.watch() as traffic, mode:
            result = program()
        found.append((result, [(each.collective, each.axes, each.nbytes) for each in traffic]))
    assert found[0] == found[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.distributed(2, timeout=900)
@pytest.mark.parametrize("count", [40, pytest.param(1500, marks=pytest.mark.slow)])
def test_random_programs(mesh, count):
    for seed in range(count):
        with_and_without(lambda seed=seed: run_eagerly(seed, mesh))


def operands(mesh, layouts, leading=(2, 4), dtype=torch.float64):
    shapes = [(*leading, 8), (12, 8), (12,)]
    plain = [data(mesh, *shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes)]
    sharded = [place(t, mesh, layout) for t, layout in zip(plain, layouts, strict=False)]
    return [[t.requires_grad_() for t in side[: len(layouts)]] for side in (sharded, plain)]


@pytest.mark.distributed(2, (2, 2))
@pytest.mark.parametrize("leading", [(4,), (2, 4)])
def test_linear_in_every_layout(mesh, leading):
    options = [R, Shard(0), Shard(-1), Partial()]
    taken = 0
    for case in itertools.product(options, options[:3], [None, R, Shard(0)], options):
        x, weight, bias, gradient = case
        outer = [[Shard(len(leading) - 1)], [R], [R]] if mesh.ndim > 1 else [[]] * 3
        layouts = [[*o, p] for o, p in zip(outer, (x, weight, bias), strict=True) if p]

        def step(layouts=layouts, gradient=(*outer[0], gradient), case=case):
            nonlocal taken
            sharded, plain = operands(mesh, layouts, leading)
            ours, theirs, seed = F.linear(*sharded), F.linear(*plain), data(mesh, *leading, 12)
            taken += type(ours.grad_fn).__name__ == "_LinearBackward"
            found = ours, *torch.autograd.grad(ours, sharded, place(seed, mesh, gradient))
            placements = [t.placements for t in found]
            assert_same(found, (theirs, *torch.autograd.grad(theirs, plain, seed)), case)
            return placements

        with_and_without(step)
    assert taken >= 20


def twice_differentiated(x, weight):
    (slope,) = torch.autograd.grad(F.linear(x, weight).sin().sum(), x, create_graph=True)
    return slope


def under_autocast(x, weight):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(x, weight)


def recomputed(x, weight):
    return checkpoint(F.linear, x, weight, use_reentrant=False)


def mapped(x, weight):
    return torch.func.vmap(lambda scale: F.linear(x, weight) * scale)(torch.ones(2).to(x.device))


def written_afterwards(x, weight):
    return F.linear(x, weight).relu_()


@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    "program", [twice_differentiated, under_autocast, recomputed, mapped, written_afterwards]
)
def test_linear_beside_torchs_other_features(mesh, program):
    found = []
    for tensors in operands(mesh, [[R], [Shard(0)]], dtype=torch.float32):
        result = program(*tensors)
        with FlopCounterMode(display=False) if mesh.get_rank() else nullcontext():
            result.sum().backward()
        found.append([result, *(t.grad for t in tensors)])
    slack = 0.1 if program is under_autocast else 1e-5
    assert_same(*found, atol=slack, rtol=slack)


@pytest.mark.distributed(2)
def test_linear_notices_a_write_and_computes_only_the_gradients_that_are_asked_for(
    mesh, monkeypatch
):
    (x, weight), _ = operands(mesh, [[R], [Shard(0)]])
    result, made, usual = F.linear(x, weight), [], linear.wrap
    monkeypatch.setattr(linear, "wrap", lambda value: made.append(value.shape) or usual(value))
    result.backward(torch.ones_like(result), inputs=[x], retain_graph=True)
    assert made == [x.shape]
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


METHOD_CALLS = [
    *("x.pow(2)", "x.abs().pow(0.5)", "x.pow(x.abs().round())", "x.long().pow(2)"),
    *("x.sum(1)", "x.sum(-2, keepdim=True)", "x.sum(0, True)", "x.sum(1, dtype=torch.float64)"),
    *("x.mean(0)", "x.mean(1, keepdim=True)", "x.mean(dim=1)", "(x > 0).sum(0)", "x.sum().sum(0)"),
]


@pytest.mark.distributed(3)
@pytest.mark.parametrize("autocasts", [False, True])
def test_powers_and_reductions_as_methods(mesh, autocasts):
    plain = data(mesh, 4, 5, dtype=torch.bfloat16)

    def program(call, layout):
        tensors = place(plain, mesh, layout), plain
        with torch.autocast(mesh.device_type, torch.bfloat16, autocasts):
            found, expected = (eval(call, {"x": x, "torch": torch}) for x in tensors)
        placements = found.placements
        assert_same(found, expected, call, atol=0.02, rtol=0.02)
        return placements

    for call, placement in itertools.product(METHOD_CALLS, [R, Shard(0), Shard(1)]):
        with_and_without(lambda call=call, placement=placement: program(call, [placement]))
    with pytest.raises(IndexError):
        place(plain, mesh, [Shard(0)]).mean(2)
