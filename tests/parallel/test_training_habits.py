"""What training scripts commonly add, under each kind of parallelism."""

import copy
from functools import partial

import pytest
import torch
import transformers

import tshard
from tests.models import (
    R,
    batches_for,
    compare,
    kinds,
    llama,
    on_device,
    sent,
    smollm,
    spread,
    train,
    twins,
    whole,
)
from tshard import Shard

pytestmark = pytest.mark.distributed(2)
every_role = pytest.mark.parametrize("role", ["tp", "dp", "fsdp"])
ONE_LAYER = {"num_hidden_layers": 1}

OPTIMIZERS = {
    "foreach": partial(torch.optim.AdamW, lr=1e-2, eps=1e-4, foreach=True),
    "fused": partial(torch.optim.AdamW, lr=1e-2, eps=1e-4, fused=True),
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "fused sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
}


@every_role
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_state_is_sharded_like_its_parameter(mesh, role, name):
    made = []

    def prepare(model):
        made.append(OPTIMIZERS[name](model.parameters()))
        return made[-1]

    traffic = compare(llama, mesh, [role], config=ONE_LAYER, prepare=prepare)
    assert len(traffic["update"]) <= 2  # Gradients of replicas, and the norm.
    assert len(made[-1].state) == 12
    for parameter, state in made[-1].state.items():
        moments = [tensor for key, tensor in state.items() if key != "step"]
        assert {tensor.placements for tensor in moments} == {parameter.placements}


@every_role
def test_autocast(mesh, role):
    traffic = compare(
        llama,
        mesh,
        [role],
        config=ONE_LAYER,
        context=partial(torch.autocast, mesh.device_type, torch.bfloat16),
        prepare=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        tolerance=1e-2,
    )
    plain = compare(llama, mesh, [role], config=ONE_LAYER)
    assert {p: kinds(t) for p, t in traffic.items()} == {p: kinds(t) for p, t in plain.items()}


@pytest.mark.parametrize("role", ["sp", "dp", "fsdp"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # Renamed within version 5.
def test_activation_checkpointing(mesh, role, reentrant):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    traffic = compare(llama, mesh, [role], config={"use_cache": False}, prepare=prepare)
    if role == "dp":
        assert not traffic["update"]
        assert sent(traffic["backward"]) == sum(p.nbytes for p in llama().parameters())


@every_role
def test_grad_scaler_skips_a_step_on_all_ranks_if_one_overflows(mesh, role):
    def run(model, place):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler, scales = torch.amp.GradScaler(mesh.device_type, growth_interval=1), []
        for step, batch in enumerate(batches_for(llama, 3)):
            scaler.scale(model(**place(batch)).loss).backward()
            if step == 1:
                model.lm_head.weight.grad[-1, -1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return scales, [whole(parameter) for parameter in model.parameters()]

    plain, model = twins(llama, mesh, [role], **ONE_LAYER)
    expected = run(plain, partial(on_device, mesh=mesh))
    assert expected[0] == [2**17, 2**16, 2**17]
    torch.testing.assert_close(run(model, partial(spread, mesh=mesh, roles=[role])), expected)


@pytest.mark.parametrize("role", ["tp", "fsdp"])
def test_casting_a_sharded_model(mesh, role):
    def prepare(model):
        model.to(torch.float64)

    traffic = compare(llama, mesh, [role], config=ONE_LAYER, prepare=prepare, tolerance=1e-5)
    plain = compare(llama, mesh, [role], config=ONE_LAYER)
    assert kinds(traffic["backward"]) == kinds(plain["backward"])


@every_role
@pytest.mark.parametrize("adapters_first", [True, False])
def test_lora(mesh, role, adapters_first):
    import peft

    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain, model = twins(llama, mesh, [role], **ONE_LAYER)
    plain = adapt(plain)
    if adapters_first:
        plan = {"*.[qkv]_proj*.weight": R}
        if role == "tp":
            plan = {
                "*.[kv]_proj.weight": Shard(0),
                "*.q_proj.base_layer.weight": Shard(0),
                "*.q_proj.lora_B.*": Shard(0),
                "*.o_proj.base_layer.weight": Shard(1),
                "*.o_proj.lora_A.*": Shard(1),
            }
        axis = 0 if role == "fsdp" else None
        model = tshard.shard_module(copy.deepcopy(plain), mesh, plan, fully_shard=axis)
    else:  # The adapters are plain tensors.
        model = adapt(model)
    batches = list(batches_for(llama))
    expected, _ = train(plain, [on_device(batch, mesh) for batch in batches])
    actual, _ = train(model, [spread(batch, mesh, [role]) for batch in batches])
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)
    merged = tshard.full_state_dict(model.merge_and_unload())
    expected = plain.merge_and_unload().cpu().state_dict()
    torch.testing.assert_close(merged, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.distributed(3)
def test_a_static_cache_is_sharded_by_head(mesh):
    plain, model = twins(smollm, mesh, ["tp"])
    prompt = next(batches_for(smollm))["input_ids"][:, :5].to(mesh.device_type)
    options = {"do_sample": False, "min_new_tokens": 3, "max_new_tokens": 3}
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)
    actual = model.eval().generate(prompt, past_key_values=cache, **options)
    assert torch.equal(whole(actual), plain.eval().generate(prompt, **options))
    assert {layer.values.placements for layer in cache.layers} == {(Shard(1),)}
