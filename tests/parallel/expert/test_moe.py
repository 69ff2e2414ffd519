"""Expert parallel: mixtures whose experts, tokens or both are sharded, against one process."""

import copy

import pytest
import torch
import transformers as hf

import tshard
from tests.models import SIZES, TOKENS, VOCAB, mixtral
from tests.oracle import assert_same, place
from tshard import Replicate, Shard, events

R, COMMON = Replicate(), SIZES | TOKENS | {"num_key_value_heads": 4, "num_experts_per_tok": 2}
BY_EXPERT = {"*.experts.*": Shard(0)}


def qwen(**changes):
    sizes = {"num_experts": 5, "moe_intermediate_size": 16, "output_router_logits": True}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**COMMON | sizes | changes))


def deepseek():
    experts = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16}
    heads = dict.fromkeys(
        ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 8
    )
    config = hf.DeepseekV3Config(**COMMON | experts | heads, v_head_dim=8, first_k_dense_replace=1)
    return hf.DeepseekV3ForCausalLM(config)


def gpt_oss():
    return hf.GptOssForCausalLM(hf.GptOssConfig(**COMMON, num_local_experts=4, head_dim=8))


def two_experts():
    """On three ranks one holds none."""
    return mixtral(num_local_experts=2, experts_implementation="eager")


def twins(mesh, build, plan, **options):
    torch.manual_seed(0)
    plain = build().to(mesh.device_type)
    plain.config.use_cache = False
    return plain, tshard.shard_module(copy.deepcopy(plain), mesh, plan, **options)


def tokens(mesh, samples=4, length=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCAB, (samples, length), generator=generator).to(mesh.device_type)


def assert_same_gradients(model, plain):
    found, wanted = ([p.grad for p in each.parameters()] for each in (model, plain))
    assert_same(found, wanted, atol=1e-5, rtol=1e-4)


def compare(mesh, build, plan, layout, prepare=lambda model: None, **options):
    (plain, model), ids = twins(mesh, build, plan, **options), tokens(mesh)
    prepare(model)
    sharded = place(ids, mesh, layout)
    with events.watch() as traffic:
        loss = model(input_ids=sharded, labels=sharded).loss
        loss.backward()
    expected = plain(input_ids=ids, labels=ids).loss
    expected.backward()
    assert_same(loss, expected)
    assert_same_gradients(model, plain)
    return traffic


def moves_experts(traffic):
    steps = [step for each in traffic if each.collective == "all_gather" for step in each.steps]
    return any(step.source.ndim == 3 and step.source.is_parameter for step in steps)


def routes(traffic):
    return [each for each in traffic if each.cause == "sending tokens to their experts"]


@pytest.mark.distributed(3)
@pytest.mark.parametrize("build", [two_experts, qwen, deepseek, gpt_oss])
@pytest.mark.parametrize("batch", [Shard(0), R])
def test_sharded_experts(mesh, build, batch):
    """The last rank has no sample."""
    traffic = compare(mesh, build, BY_EXPERT, [batch])
    assert bool(routes(traffic)) == batch.is_shard() and not moves_experts(traffic)


@pytest.mark.distributed(2)
def test_replicated_experts_send_no_tokens(mesh):
    traffic = compare(mesh, mixtral, {}, [Shard(0)])
    assert not routes(traffic) and max(each.nbytes for each in traffic) < 100


@pytest.mark.distributed(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_and_fully_sharded(mesh, reentrant):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    assert routes(compare(mesh, mixtral, BY_EXPERT, [Shard(0)], prepare, fully_shard=0))


@pytest.mark.slow
@pytest.mark.distributed(2, timeout=600)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_layers(mesh, fullgraph):
    def build():
        return mixtral(experts_implementation="batched_mm")

    def prepare(model):
        torch.compiler.reset()
        for layer in model.model.layers:
            layer.compile(backend="aot_eager", fullgraph=fullgraph)

    assert bool(routes(compare(mesh, build, BY_EXPERT, [Shard(0)], prepare))) != fullgraph


def beside_tensor_parallel(first):
    return {"*.gate_up_proj": [first, Shard(1, groups=2)], "*.down_proj": [first, Shard(2)]}


@pytest.mark.distributed((2, 2))
@pytest.mark.parametrize(
    ("plan", "layout"),
    [
        (beside_tensor_parallel(Shard(0)), [Shard(0), R]),
        (beside_tensor_parallel(R), [Shard(0), R]),
        ({"*.experts.*": [Shard(0), Shard(0)]}, [R, Shard(1)]),
    ],
)
def test_two_axes(mesh, plan, layout):
    assert not moves_experts(compare(mesh, mixtral, plan, layout))


def check_local_batches(mesh, plan, axes, **options):
    plain, model = twins(mesh, mixtral, plan, local_batch=axes, **options)
    count, own = 1, 0
    for axis in axes:
        count, own = count * mesh.size(axis), own * mesh.size(axis) + mesh.get_local_rank(axis)
    batches = [tokens(mesh, 1 + i % 2, 2 + i, seed=i) for i in range(count)]
    for _ in range(2):
        with events.watch() as traffic:
            model(input_ids=batches[own], labels=batches[own]).loss.backward()
        sum(plain(input_ids=ids, labels=ids).loss / count for ids in batches).backward()
    assert_same_gradients(model, plain)
    assert routes(traffic)


@pytest.mark.distributed(3)
@pytest.mark.parametrize("fully_shard", [None, 0])
def test_local_batches(mesh, fully_shard):
    check_local_batches(mesh, BY_EXPERT, [0], fully_shard=fully_shard)


@pytest.mark.distributed((2, 2))
@pytest.mark.parametrize(
    "plan", [beside_tensor_parallel(Shard(0)), {"*.experts.*": [Shard(0)] * 2}]
)
def test_local_batches_beside_another_axis(mesh, plan):
    check_local_batches(mesh, plan, [0], fully_shard=0)


@pytest.mark.slow
@pytest.mark.distributed((2, 4), timeout=600)
def test_data_and_expert_parallel(mesh):
    plan = {"*.experts.*": [R, Shard(0)]}
    check_local_batches(mesh, plan, [0, 1], fully_shard=0)
    assert all(each.axes == (1,) for each in routes(compare(mesh, qwen, plan, [Shard(0)] * 2)))
