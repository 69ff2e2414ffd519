"""Unmodified transformers models, with only their parameters placed, in one graph."""

import copy

import pytest
import torch
import transformers

from tests.compiling.graphs import Compiled, eager_collectives
from tests.oracle import assert_same
from tshard import Replicate, Shard, distribute_tensor, shard_module

VOCABULARY = 51
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **COMMON, **sizes, num_attention_heads=4, num_key_value_heads=2
    )
    rows = ("*.[qkv]_proj.*", "*.gate_proj.*", "*.up_proj.*", "*.embed_tokens.*", "lm_head.*")
    plan = dict.fromkeys(rows, Shard(0)) | dict.fromkeys(("*.o_proj.*", "*.down_proj.*"), Shard(1))
    return transformers.LlamaForCausalLM(config), plan


def gpt2():
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**COMMON, **dropouts, n_embd=32, n_head=4, n_layer=1)
    plan = dict.fromkeys(("*.wte.weight", "*.c_fc.bias", "*.c_proj.weight"), Shard(0))
    plan |= {"*.c_attn.weight": Shard(1, groups=3), "*.c_attn.bias": Shard(0, groups=3)}
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Else transformers logs a warning, which breaks the graph.
    return model, plan | {"*.c_fc.weight": Shard(1)}


def train(build, mesh, parallelism, compile_, lengths):
    """Compare with one process. Return the compiled model, and eager mode's collectives."""
    model, plan = build()
    reference = copy.deepcopy(model.to(mesh.device_type))
    layouts = {
        "tensor": {name: [at] for name, at in plan.items()},
        "data": {},
        "both": {name: [Replicate(), at] for name, at in plan.items()},
    }
    compiled = compile_(shard_module(model, mesh, layouts[parallelism]))
    for length in lengths:
        ids = given = torch.randint(VOCABULARY, (4, length)).to(mesh.device_type)
        if parallelism != "tensor":
            given = distribute_tensor(ids, mesh, [Shard(0), Replicate()][: mesh.ndim])
        if len(lengths) > 1:
            torch._dynamo.mark_dynamic(given, 1)
        results = []
        for run, owner, tokens in [(compiled, model, given), (reference, reference, ids)]:
            owner.zero_grad()
            output = run(tokens, labels=tokens)
            output.loss.backward()
            results.append([output.loss, output.logits, *(p.grad for p in owner.parameters())])
        assert_same(*results)
    model.zero_grad()
    return compiled, eager_collectives(lambda: model(given, labels=given).loss.backward())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.distributed(2, timeout=600)
@pytest.mark.parametrize(
    ("build", "parallelism", "lengths"),
    [
        (llama, "tensor", [10, 7]),
        slow(llama, "tensor", [10, 7, 13]),
        (gpt2, "data", [10]),
        slow(gpt2, "data", [10, 7]),
        slow(gpt2, "tensor", [10, 7]),
        slow(llama, "data", [10, 7]),
    ],
)
def test_one_graph_with_no_more_collectives_than_eager_mode(mesh, build, parallelism, lengths):
    compiled, in_eager_mode = train(
        build, mesh, parallelism, lambda model: Compiled(model, dynamic=None), lengths
    )
    assert compiled.compilations == 1
    assert len(compiled.collectives) <= in_eager_mode


@pytest.mark.slow
@pytest.mark.distributed((2, 2), timeout=900)
def test_data_and_tensor_parallelism_together(mesh):
    compiled, in_eager_mode = train(llama, mesh, "both", Compiled, [10])
    assert len(compiled.collectives) <= in_eager_mode


@pytest.mark.distributed(2, timeout=1200)
@pytest.mark.parametrize(
    ("build", "parallelism", "lengths"),
    [slow(gpt2, "tensor", [10, 7]), slow(llama, "tensor", [10, 7]), slow(llama, "data", [10])],
)
def test_inductor(mesh, build, parallelism, lengths):
    torch.compiler.reset()
    train(build, mesh, parallelism, lambda model: torch.compile(model, fullgraph=True), lengths)
