"""Context parallel: a sharded sequence against one process."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import tshard
from tests.models import SIZES, TOKENS, VOCAB, bert, gpt2, llama
from tests.oracle import assert_same, data, place, with_gradients
from tshard import Replicate, Shard, events
from tshard.parallel.context import attention
from tshard.propagation import Spec, Topology
from tshard.propagation.context import ContextParallelMethod, attention_strategies, choose_strategy


def random_case(mesh, seed):
    pick = random.Random(seed)
    shared, sharing = pick.choice([(1, 1), (1, 2), (2, 1), (3, 2), (4, 1)])
    queries, kind = (
        pick.choice([2, 7, 12, 23]),
        pick.choice(["causal", "causal", "none", "bool", "float"]),
    )
    keys = queries if kind == "causal" and pick.random() < 0.9 else pick.choice([1, 5, 12])
    batch, width = pick.randint(1, 2), pick.choice([4, 4, 6])
    shapes = [(shared * sharing, queries, 4), (shared, keys, 4), (shared, keys, width)]
    tensors = [data(mesh, batch, *shape, seed=i) for i, shape in enumerate(shapes)]
    options = {"is_causal": kind == "causal", "enable_gqa": True, "scale": pick.choice([None, 0.3])}
    if kind in ("bool", "float"):
        shape = pick.choice([(batch, 1, queries, keys), (batch, 1, 1, keys), (queries, keys)])
        mask = data(mesh, *shape, seed=seed)
        lowest = pick.choice([-math.inf, torch.finfo(mask.dtype).min])
        options["attn_mask"] = (
            mask > 0.5 if kind == "bool" else mask.masked_fill(mask < 0.5, lowest)
        )
    others = [
        pick.choice([Shard(0), Shard(1), Shard(2), Replicate()]) for _ in range(mesh.ndim - 1)
    ]
    of_keys = pick.choice([Shard(2), Shard(2), Shard(2), Replicate()])
    return tensors, [[Shard(2), *others], *[[of_keys, *others]] * 2], options


def check_random_cases(mesh, monkeypatch, method, seeds, run=lambda program: program):
    methods = set()

    def choose(*args):
        options = attention_strategies(*args)
        found = next(
            (
                each
                for each in options
                if (each.method is ContextParallelMethod.ULYSSES)
                == (method is ContextParallelMethod.ULYSSES)
            ),
            None,
        )
        methods.add(found and found.method)
        return found

    monkeypatch.setattr(attention, "choose_strategy", choose)
    for seed in seeds:
        tensors, layouts, options = random_case(mesh, seed)

        def attend(*tensors, options=options):
            return F.scaled_dot_product_attention(*tensors, **options)

        sharded = [place(t, mesh, layout) for t, layout in zip(tensors, layouts, strict=True)]
        actual, expected = with_gradients(run(attend))(*sharded), with_gradients(attend)(*tensors)
        mask = options.get("attn_mask")
        # Torch's own kernels disagree on the gradient of a row that a finite mask swallows.
        count = 1 if mask is not None and (mask.double().amax(-1) < -1e300).any() else None
        assert_same(actual[:count], expected[:count], (seed, layouts))
    assert method in methods


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize(
    "method", [ContextParallelMethod.ULYSSES, ContextParallelMethod.CHUNKED_ALL_GATHER]
)
def test_random_attention(mesh, monkeypatch, method):
    check_random_cases(mesh, monkeypatch, method, range(14))


@pytest.mark.slow
@pytest.mark.distributed(2, 4, 5, (2, 2), timeout=900)
@pytest.mark.parametrize(
    "method", [ContextParallelMethod.ULYSSES, ContextParallelMethod.CHUNKED_ALL_GATHER]
)
def test_much_random_attention(mesh, monkeypatch, method):
    check_random_cases(mesh, monkeypatch, method, range(100, 300))


def compiled(program):
    torch.compiler.reset()
    return torch.compile(program, backend="aot_eager", fullgraph=True)


@pytest.mark.distributed(3, timeout=900)
@pytest.mark.parametrize(
    "method", [ContextParallelMethod.ULYSSES, ContextParallelMethod.CHUNKED_ALL_GATHER]
)
@pytest.mark.parametrize("seeds", [[0], pytest.param(range(14), marks=pytest.mark.slow)])
def test_random_attention_compiled(mesh, monkeypatch, method, seeds):
    check_random_cases(mesh, monkeypatch, method, seeds, compiled)


@pytest.mark.parametrize(
    ("heads", "shared", "method"),
    [(32, 8, ContextParallelMethod.ULYSSES), (4, 1, ContextParallelMethod.CHUNKED_ALL_GATHER)],
)
def test_the_cost_model_picks_ulysses_only_for_heads_that_divide(heads, shared, method):
    query, key = (
        Spec(Topology(8), (1, n, 65536, 128), [Shard(2)], torch.bfloat16) for n in (heads, shared)
    )
    assert choose_strategy((query, key, key), True, True).method is method


def mistral():
    return hf.MistralForCausalLM(
        hf.MistralConfig(**SIZES | TOKENS, num_key_value_heads=1, sliding_window=5)
    )


def one_head():
    return llama(num_attention_heads=1, num_key_value_heads=1)


def inputs(kind, length=19):
    ids = torch.randint(3, VOCAB, (2, length), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    if kind == "padded":
        batch["attention_mask"] = (torch.arange(length) >= torch.tensor([[0], [8]])).long()
    elif kind == "packed":
        batch["position_ids"] = torch.cat([torch.arange(4), torch.arange(length - 4)]).expand(2, -1)
    return batch


def compare(mesh, build, kind, layout, prepare=lambda model: {}):
    torch.manual_seed(0)
    plain = build().to(mesh.device_type)
    plain.config.use_cache = False
    batch = {name: tensor.to(mesh.device_type) for name, tensor in inputs(kind).items()}
    model = copy.deepcopy(plain)
    tshard.shard_module(model, mesh, prepare(model))
    with events.watch() as traffic:
        output = model(**{name: place(t.contiguous(), mesh, layout) for name, t in batch.items()})
        output.loss.backward()
    expected = plain(**batch).loss
    expected.backward()
    found, wanted = ([p.grad for p in each.parameters()] for each in (model, plain))
    assert_same([output.loss, *found], [expected, *wanted], atol=1e-5, rtol=1e-4)
    assert output.logits.placements[layout.index(Shard(1))] == Shard(1)
    return traffic


@pytest.mark.distributed(3)
@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (llama, "packed"),
        (one_head, "plain"),
        (one_head, "padded"),
        (mistral, "plain"),
        (gpt2, "plain"),
        (bert, "padded"),
    ],
)
def test_unmodified_models(mesh, build, kind):
    traffic = compare(mesh, build, kind, [Shard(1)])
    steps = [step for each in traffic if each.collective == "all_gather" for step in each.steps]
    assert not [s for s in steps if s.source.ndim == 3 and s.source.dtype.is_floating_point]


@pytest.mark.slow
@pytest.mark.distributed(2, timeout=600)
@pytest.mark.parametrize("build", [llama, one_head])
def test_compiled_and_checkpointed_layers(mesh, build):
    def prepare(model):
        model.gradient_checkpointing_enable()
        for layer in model.model.layers:
            layer.compile(fullgraph=False)
        return {}

    compare(mesh, build, "plain", [Shard(1)], prepare)


@pytest.mark.slow
@pytest.mark.distributed((2, 2, 2), timeout=600)
@pytest.mark.parametrize("shared", [2, 4])
def test_data_context_and_tensor_parallel(mesh, shared):
    def build():
        return llama(num_key_value_heads=shared)

    traffic = compare(mesh, build, "padded", [Shard(0), Shard(1), Replicate()], lambda m: m.tp_plan)
    assert all(each.axes == (1,) for each in traffic if "attention" in str(each.cause))
