"""Blocks on plain shards, and products in pieces, against one device."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tshard
from tests.models import VOCAB, llama, whole
from tests.oracle import assert_same, data
from tshard import Shard, events

two = pytest.mark.distributed(2, timeout=120)
PLAN = {"*.up.*": Shard(0), "*.gate.*": Shard(0), "*.down.weight": Shard(1)}


@two
@contextmanager
def link(mesh, is_slow=True):
    """On a slow one even a tiny product is worth cutting into pieces."""
    slow = tshard.Link(1e-9, 1e6)
    if is_slow:
        tshard.set_profile(mesh, tshard.CostProfile(slow, slow))
    try:
        yield
    finally:
        tshard.set_profile(mesh, "cpu" if mesh.device_type == "cpu" else "h100-nvlink")


def twins(mesh, build=llama, **options):
    plain = build().to(mesh.device_type, torch.float64)
    model = copy.deepcopy(plain)
    plan = options.pop("plan", None) or model.tp_plan
    return tshard.shard_module(model, mesh, plan, **options), plain


def tokens(mesh, length=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCAB, (2, length), generator=generator).to(mesh.device_type)


def ways_in(function):
    with tshard.explain() as report:
        function()
    return " ".join(report.blocks)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def steps_alike(mesh, model, plain, lengths=(8, 8, 12), **tolerances):
    for seed, length in enumerate(lengths):
        ids = tokens(mesh, length, seed)
        outputs = [side(input_ids=ids, labels=ids, use_cache=False) for side in (model, plain)]
        assert_same(outputs[0].logits.detach(), outputs[1].logits.detach(), **tolerances)
        for output in outputs:
            output.logits.square().mean().backward()
        assert_same(gradients(model), gradients(plain), **tolerances)


ROUGHLY = {"rtol": 1e-4, "atol": 1e-6}  # Llama's norms compute in float32.


@two
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize("how", ["plainly", "checkpointed", "reentrant", "compiled", "both"])
def test_training(mesh, sequence_parallel, is_slow, how):
    torch._dynamo.reset()
    graphs, is_compiled = [], how in ("compiled", "both")

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with link(mesh, is_slow):
        model, plain = twins(mesh, sequence_parallel=sequence_parallel)
        if how in ("checkpointed", "reentrant", "both"):
            model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        for layer in model.model.layers if is_compiled else ():
            layer.compile(backend=backend)
        steps_alike(mesh, model, plain, (8, 8) if is_compiled else (8, 8, 7), **ROUGHLY)
        assert any("attention" in graph.code for graph in graphs) == is_compiled
        ways = ways_in(lambda: model(tokens(mesh), use_cache=False))
    assert "plain shards" in ways and "engine" not in ways
    assert ("by position" in ways, "4 pieces" in ways) == (sequence_parallel, is_slow)


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_beside_fully_shard(mesh, sequence_parallel):
    with link(mesh):
        options = {"local_batch": "dp", "fully_shard": "dp", "sequence_parallel": sequence_parallel}
        model, plain = twins(mesh, **options)
        steps_alike(mesh, model, plain, **ROUGHLY)
        assert "engine" not in ways_in(lambda: model(tokens(mesh), use_cache=False))


@two
def test_the_cache_is_whole_for_the_user_and_the_engine(mesh):
    model, plain = (side.eval() for side in twins(mesh))
    with torch.no_grad():
        caches = [side(tokens(mesh, 5)).past_key_values for side in (model, plain)]
        for step in range(4):
            hook = model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
            if step != 2:
                hook.remove()
            ids = tokens(mesh, 1, step)
            with tshard.explain() as report:
                found = model(ids, past_key_values=caches[0]).logits
            hook.remove()
            assert ("a hook" in str(report)) == (step == 2)
            assert_same(found, plain(ids, past_key_values=caches[1]).logits, **ROUGHLY)
        for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
            assert_same([ours.keys, ours.values], [theirs.keys, theirs.values], **ROUGHLY)
        options = {"max_new_tokens": 3, "num_beams": 2}
        found, expected = (side.generate(tokens(mesh), **options) for side in (model, plain))
        assert torch.equal(whole(found), expected)


def hooked(layer):
    layer.mlp.up_proj.register_forward_hook(lambda _, args, y: y / y.abs().amax())


def replaced(layer):
    layer.mlp.act_fn = nn.Softmax(-1)


def rebound(layer):
    layer.mlp.act_fn.forward = lambda y: y.flip(-1)


def dropping(layer):
    layer.self_attn.attention_dropout = 0.3


@two
@pytest.mark.parametrize(
    ("change", "reason"),
    [(hooked, "a hook"), (replaced, "replaced"), (rebound, "replaced"), (dropping, "random")],
)
def test_a_change_after_many_calls_goes_back_to_the_engine(mesh, change, reason):
    model, plain = twins(mesh, lambda: llama(attn_implementation="eager"))
    steps_alike(mesh, model, plain, [8] * 4, **ROUGHLY)
    found = []
    for side in (model, plain):
        change(side.model.layers[1])
        torch.manual_seed(0)
        with tshard.explain() as report:
            found.append(side(tokens(mesh), use_cache=False).logits.detach())
        assert side is plain or reason in str(report)
    assert_same(*found, **ROUGHLY)


@pytest.mark.distributed(3)
def test_uneven_heads_stay_on_the_engine(mesh):
    model, plain = twins(mesh)
    steps_alike(mesh, model, plain, **ROUGHLY)
    assert "unevenly" in ways_in(lambda: model(tokens(mesh)))


@two
def test_copies_and_opting_out(mesh):
    model, plain = twins(mesh)
    steps_alike(mesh, model, plain, [8], **ROUGHLY)
    with tshard.pickle_shards():
        unpickled = pickle.loads(pickle.dumps(model))
    for twin in (copy.deepcopy(model), unpickled):
        twin.zero_grad(), plain.zero_grad()
        steps_alike(mesh, twin, plain, [8], **ROUGHLY)
        assert "plain shards" in ways_in(lambda twin=twin: twin(tokens(mesh)))
    tshard.shard_module(model, mesh, model.tp_plan, plain_blocks=False)
    assert not ways_in(lambda: model(tokens(mesh)))


class Mlp(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(6, 8), nn.Linear(6, 8), nn.Linear(8, 6)
        self.gain, self.mix = nn.Parameter(torch.tensor(1.5)), mix

    def forward(self, x):
        return self.mix(self, x)


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(6), Mlp(mix)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def gated(mlp, x):
    return mlp.down(mlp.up(x).tanh() * mlp.gate(x) * mlp.gain)


def needs_memory(mlp, x):
    if isinstance(mlp.gain, tshard.ShardedTensor):
        raise TypeError("a kernel would read a sharded tensor's address")
    return gated(mlp, x)


MIXES = {
    "gated": (gated, "plain shards"),
    "kernel": (needs_memory, "plain shards"),
    "across features": (lambda m, x: m.down(m.up(x).softmax(-1) * m.gain), "differ"),
    "gain on both sides": (lambda m, x: gated(m, x) * m.gain, "gradient goes around"),
    "around the columns": (lambda m, x: m.down(m.up(x) * x.sum() * m.gain), "gradient goes around"),
    "checkpoint": (lambda m, x: checkpoint(gated, m, x, use_reentrant=False), "checkpoint inside"),
    "keeps": (lambda m, x: setattr(m, "last", m.up(x)) or gated(m, x), "keeps a tensor"),
}


def own_twins(mesh, mix=gated, **options):
    return twins(mesh, lambda: nn.Sequential(Block(mix), Block(mix)), plan=PLAN, **options)


@two
@pytest.mark.parametrize("mix", MIXES)
def test_your_own_blocks(mesh, mix):
    with link(mesh, mix == "gated"):
        model, plain = own_twins(mesh, MIXES[mix][0], plain_blocks=[Block])
        x = data(mesh, 3, 4, 6)
        assert MIXES[mix][1] in ways_in(lambda: model(x).square().sum().backward())
    plain(x).square().sum().backward()
    pairs = [(p.grad, q.grad) for p, q in zip(model.parameters(), plain.parameters(), strict=True)]
    assert_same(*zip(*[pair for pair in pairs if pair[1] is not None], strict=True))


@two
@pytest.mark.parametrize("way", ["engine", "plain", "sequence"])
def test_gradients_are_complete_for_hooks_and_differentiable(mesh, way):
    options = {"plain_blocks": way != "engine" and [Block], "sequence_parallel": way == "sequence"}
    with link(mesh):
        sides, found = own_twins(mesh, **options), []
        sides[0][0].mlp.gate.weight.requires_grad_(False)
        sides[1][0].mlp.gate.weight.requires_grad_(False)
        for side in sides:
            x, seen = data(mesh, 3, 8, 6).requires_grad_(), []
            trained = [parameter for parameter in side.parameters() if parameter.requires_grad]
            hook = side[1].mlp.down.weight.register_hook(lambda g, s=seen: s.append(whole(g)))
            with events.watch() as sent:
                first = torch.autograd.grad(side(x).sin().sum(), [x, *trained])
            hook.remove()
            assert side is sides[1] or any("4 pieces" in str(each.cause) for each in sent)
            once = torch.autograd.grad(side(x).sin().sum(), [x, *trained], create_graph=True)
            twice = torch.autograd.grad(sum(g.square().sum() for g in once), [x, *trained])
            found.append([*first, *seen, *twice])
    assert_same(*found)


@two
@pytest.mark.parametrize("way", ["engine", "plain", "sequence"])
def test_autocast(mesh, way):
    options = {"plain_blocks": way != "engine" and [Block], "sequence_parallel": way == "sequence"}
    with link(mesh):
        model, plain = (side.float() for side in own_twins(mesh, **options))
        for side in (model, plain):
            with torch.autocast(mesh.device_type, torch.bfloat16):
                loss = side(data(mesh, 3, 8, 6).float()).square().mean()
            loss.backward()
    assert_same(gradients(model), gradients(plain), rtol=0.05, atol=0.02)


@two
def test_a_hook_on_one_rank_raises(mesh):
    model, _ = twins(mesh)
    for _ in range(2):
        model(tokens(mesh))
    if mesh.get_rank() == 0:
        model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
        with pytest.raises(tshard.RanksDisagree, match="plain_blocks=False"):
            model.model.layers[0](data(mesh, 2, 8, 32))
    torch.distributed.barrier()


@two
def test_a_write_before_backward_raises_and_inference_mode_works(mesh):
    (model, plain), x = own_twins(mesh, plain_blocks=[Block]), data(mesh, 3, 4, 6)
    loss = model(x).sum()
    with torch.no_grad():
        for side in (model, plain):
            side[1].mlp.down.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    with torch.inference_mode():
        assert "plain shards" in ways_in(lambda: assert_same(model(x), plain(x)))
