"""torch.func, forward mode, and the ops that take functions."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tshard
from tests.oracle import assert_same, data, place, with_gradients
from tshard import Partial, Replicate, Shard, ShardedTensor, events

pytestmark = [pytest.mark.distributed(3), pytest.mark.filterwarnings("ignore")]


def dual(function, x):
    with forward_ad.dual_level():
        return list(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


TRANSFORMS = {
    "dual": dual,
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: func.vmap(f, in_dims=1)(torch.stack([x, x * 2], 1)),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sum())(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_pass_through_every_crossing(mesh, name):
    def sharded(x):
        local = x.sin().redistribute(mesh, [Shard(1)]).to_local().square()
        y = ShardedTensor.from_local(local, mesh, [Shard(1)], shape=x.shape)
        assert y.placements == (Shard(1),) and not hasattr(local, "placements")
        terms = ShardedTensor.from_local(local.sum(1), mesh, [Partial("avg")])
        return (y * terms[:, None]).full_tensor()

    def plain(x):
        y = x.sin().square()
        return y * y.sum(1, keepdim=True) / 3

    x = data(mesh, 4, 2)
    assert_same(TRANSFORMS[name](sharded, place(x, mesh, [Shard(0)])), TRANSFORMS[name](plain, x))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_pass_through_pins(mesh, name):
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2)).to(data(mesh))
    expected = TRANSFORMS[name](model, data(mesh, 4, 2))
    pins = {"inputs": {"0": Shard(0)}, "outputs": {"2": Shard(0)}}
    tshard.shard_module(model, mesh, {"0.*": Shard(0), "2.weight": Shard(1)}, **pins)
    assert_same(TRANSFORMS[name](model, data(mesh, 4, 2)), expected)


def branches(x):
    y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos() + x.sum(0), (x,))
    return torch.cond(x.sum() < 0, lambda y: y.sin() * x, lambda y: y * x.sum(1, True), (y,))


def loop(x):
    def body(count, y):
        return count + 1, y * 2 + x.sum(0).abs()

    start = torch.zeros((), dtype=torch.long, device=x.device), x.abs()
    return list(torch.while_loop(lambda count, y: y.sum() < 500, body, start))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("program", [branches, loop])
def test_control_flow(mesh, program, compiled):
    torch._dynamo.reset()
    ours = torch.compile(program, backend="aot_eager", fullgraph=True) if compiled else program
    if program is branches:
        ours, program = with_gradients(ours), with_gradients(program)
    for x in (data(mesh, 4, 2), -data(mesh, 4, 2)):
        assert_same(ours(place(x, mesh, [Shard(0)])), program(x))


@pytest.mark.parametrize(
    ("layout", "key_heads", "compiled"),
    [(Shard(0), 3, False), (Shard(1), 3, True), (Shard(1), 1, False), (Shard(2), 3, False)],
)
def test_flex_attention_with_a_block_mask_and_grouped_heads(mesh, layout, key_heads, compiled):
    torch._dynamo.reset()
    slopes, windows = data(mesh, 6).float(), torch.arange(5, device=mesh.device_type) + 2

    def visible(b, h, q, k):
        return (k <= q) & (q - k < windows[b] + h)

    mask = create_block_mask(visible, 5, 6, 16, 16, mesh.device_type, BLOCK_SIZE=4)

    def attend(*operands):
        def sloped(score, b, h, q, k):
            return score + slopes[h] * (q - k) / (b + 1)

        return flex_attention(*operands, sloped, mask, enable_gqa=True)

    q, k, v = (
        data(mesh, 5, n, 16, 16, seed=i).float() for i, n in enumerate([6, *[key_heads] * 2])
    )
    shared = Replicate() if key_heads == 1 else layout
    operands = place(q, mesh, [layout]), place(k, mesh, [shared]), place(v, mesh, [shared])
    ours = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    with events.watch() as sent:
        result = ours(*operands)
    assert layout.dim == 2 or (not sent and result.placements == (layout,))
    assert_same(result, attend(q, k, v))
