"""Unmodified transformers models, with no annotations."""

import copy
import warnings

import pytest
import torch
import transformers

import tshard
from tests.planning import zoo
from tests.planning.support import assert_close, train, whole
from tshard import Shard, complete_plan, events, make_plan


def one_step(model, inputs):
    with events.watch() as seen:
        model(**inputs).loss.backward()
        for parameter in model.parameters():
            parameter.grad.square()  # Reading a gradient settles it.
    model.zero_grad()
    return len(seen), sum(each.nbytes for each in seen)


def some_slow(*quick):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n not in quick)) for n in zoo.NAMES]


@pytest.mark.distributed(2, timeout=600)
@pytest.mark.parametrize("name", some_slow("llama"))
def test_one_axis(mesh, name):
    check_against_megatron_and_one_process(mesh, name)


@pytest.mark.distributed((2, 2), timeout=600)
@pytest.mark.parametrize("name", some_slow("gpt2"))
def test_two_axes(mesh, name):
    check_against_megatron_and_one_process(mesh, name)


def check_against_megatron_and_one_process(mesh, name):
    model, inputs = zoo.build(name)
    layouts = zoo.megatron(name, model, mesh.ndim)
    budget = complete_plan(model, mesh, inputs, layouts).peak_memory
    assert budget < complete_plan(model, mesh, inputs, {}).peak_memory
    # Megatron's weights, with the best strategies that the search can find for them.
    megatron = make_plan(model, mesh, inputs, layouts, budget, time_limit=150)
    plan = make_plan(model, mesh, inputs, memory_budget=budget, time_limit=150)
    assert plan.peak_memory <= budget
    assert plan.step_time <= megatron.step_time * (1 + 1e-6)
    if name == "gpt2":
        assert Shard(1, groups=3) in plan["transformer.h.1.attn.c_attn.weight"]

    expected = train(model, inputs)
    lowered = plan.lower(zoo.build(name)[0])
    applied = tshard.shard_module(zoo.build(name)[0], mesh, plan)
    assert_close(train(lowered, inputs), expected)
    assert_close(train(applied, inputs), expected)
    count, sent = one_step(lowered, inputs)
    assert sent == lowered.bytes_sent
    eager_count, eager_sent = one_step(applied, inputs)
    assert eager_count <= 1.5 * count and eager_sent <= 1.5 * sent


@pytest.mark.distributed(2)
def test_an_applied_plan_splits_the_batch_and_takes_other_shapes(mesh):
    model, inputs = zoo.build("llama", layers=1, batch=64, length=32)
    plan = make_plan(model, mesh, inputs)
    expected = model(inputs["input_ids"][:3, :5]).logits
    tshard.shard_module(model, mesh, plan)
    assert model(**inputs).logits.placements == (Shard(0),)
    assert_close(whole(model(inputs["input_ids"][:3, :5]).logits), expected)


@pytest.mark.distributed(2)
@pytest.mark.parametrize("name", some_slow("gpt2"))
def test_no_plan_is_needed(mesh, name):
    (reference, inputs), model = zoo.build(name), zoo.build(name)[0]
    tshard.shard_module(model, mesh)
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    assert held < 0.6 * reference.num_parameters()
    assert one_step(model, inputs)[0] <= 2 * (2 + 2) + 5
    assert_close(train(model, inputs), train(reference, inputs))


@pytest.mark.distributed(2)
def test_the_default_plan_keeps_a_dear_patch_embedding_whole(mesh):
    """At this width the search would shard it, and eager mode then shards every activation."""
    config = transformers.ViTConfig(num_hidden_layers=2, intermediate_size=2048)
    model = tshard.shard_module(transformers.ViTForImageClassification(config), mesh)
    inputs = {"pixel_values": torch.randn(1, 3, 224, 224), "labels": torch.tensor([1])}
    assert one_step(model, inputs)[0] <= 2 * (2 + 2) + 5


@pytest.mark.distributed(2)
def test_a_mixture_of_experts_in_float32_needs_no_plan(mesh):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, num_local_experts=4)
    reference, ids = transformers.MixtralForCausalLM(config), torch.randint(50, (2, 5))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shard_module found no plan")
        model = tshard.shard_module(copy.deepcopy(reference), mesh)
    inputs = {"input_ids": ids, "labels": ids}
    assert_close(train(model, inputs), train(reference, inputs))


@pytest.mark.distributed(2)
def test_a_model_that_needs_unknown_inputs_is_sharded_by_rows(mesh):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))
    with pytest.warns(UserWarning, match="found no plan.*make_plan"):
        tshard.shard_module(model, mesh)
    assert model.text_projection.weight.placements == (Shard(0),)


@pytest.mark.distributed(2)
def test_without_a_plan_other_models_are_told_what_to_do(mesh):
    with pytest.raises(TypeError, match=r"pass example inputs to tshard\.make_plan"):
        tshard.shard_module(torch.nn.Linear(2, 2), mesh)


@pytest.mark.distributed(2)
def test_a_model_whose_ops_depend_on_data_is_still_sharded(mesh):
    model, inputs = zoo.build("llama", layers=1)
    model.lm_head.register_forward_hook(lambda _, args, out: out if out.max() > 0 else -out)
    expected = model(**inputs).loss
    with pytest.warns(UserWarning, match="depend on data"):
        tshard.shard_module(model, mesh)
    assert model.lm_head.weight.placements == (Shard(0),)
    assert_close(whole(model(**inputs).loss), expected)
