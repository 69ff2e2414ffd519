import copy
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn

import tshard
from tests.integrations import trainers as jobs
from tests.models import whole

assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=2e-5)
slow = partial(pytest.param, marks=pytest.mark.slow)


def run(job, shape, folder, **options):
    def on_rank(mesh):
        with jobs.as_under_torchrun(mesh):
            return job(mesh, folder, **options)

    if shape is None:
        return on_rank(None)
    first, *others = tshard.simulate(on_rank, shape, mesh_dim_names=("dp", "tp"))
    assert_close(others, [first] * len(others))
    return first


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 2), {}),
        ((2, 2), {"lora": "after"}),
        slow((2, 2), {"lora": "before"}),
        slow((2, 2), {"splits": False}),
        slow((2, 2), {"splits": "by position"}),
        slow((4, 1), {"lora": "after"}),
        slow((1, 2), {"lora": "after"}),
    ],
)
def test_trainer(shape, options, tmp_path):
    expected = run(jobs.with_trainer, None, tmp_path / "one", **options)
    assert_close(run(jobs.with_trainer, shape, tmp_path / "many", **options), expected)
    resumed = {"resume": tmp_path / "many" / "checkpoint-2"}
    assert_close(run(jobs.with_trainer, shape[::-1], tmp_path, **options | resumed), expected)
    if "lora" in options:
        import peft

        exported = peft.PeftModel.from_pretrained(jobs.build(), tmp_path / "export")
    else:
        exported = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    found = jobs.weights(exported)
    assert_close(found, {name: expected[name] for name in found})


@pytest.mark.parametrize("job", [jobs.with_sft, jobs.with_dpo])
@pytest.mark.parametrize("shape", [(2, 2), slow((2, 1)), slow((1, 2))])
def test_trl(job, shape, tmp_path):
    assert_close(run(job, shape, tmp_path / "many"), run(job, None, tmp_path / "one"))


@pytest.mark.parametrize("name", ["GRPO", slow("RLOO")])
@pytest.mark.parametrize(("shape", "without"), [((2, 2), (2, 1)), slow((1, 2), None)])
def test_tensor_parallel_changes_no_reward(name, shape, without, tmp_path):
    found, expected = (run(jobs.with_rewards, s, tmp_path, name=name) for s in (shape, without))
    assert_close(found, expected)


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
@pytest.mark.parametrize("splits", [True, False])
def test_accelerates_hooks_objects_and_splitting(mesh, tmp_path, splits):
    from accelerate import Accelerator
    from diffusers import EMAModel

    def prepared(splits):
        model = jobs.build()
        tshard.shard_module(model, mesh, {}, local_batch=0, fully_shard=0 if splits else None)
        accelerator = tshard.prepare(Accelerator(cpu=True), model)
        accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        accelerator.register_for_checkpointing(average := EMAModel(model.parameters()))
        return accelerator, model, average

    with jobs.as_under_torchrun(mesh):
        (accelerator, model, _), seen = prepared(splits), []
        expected = jobs.weights(model)
        with accelerator.split_between_processes([*range(5)]) as own:
            assert own == [[0, 1, 2], [3, 4]][mesh.get_local_rank("dp")]
        accelerator.register_save_state_pre_hook(lambda models, *_: seen.extend(models))
        if splits or accelerator.is_main_process:
            accelerator.save_state(tmp_path)
            assert seen == [model]
        accelerator.wait_for_everyone()
        accelerator, model, average = prepared(True)
        accelerator.register_load_state_pre_hook(lambda models, _: seen.extend(models))
        torch._foreach_zero_([*average.shadow_params, *(p.detach() for p in model.parameters())])
        accelerator.load_state(tmp_path)
    assert seen[-1] is model
    assert_close(jobs.weights(model), expected)
    assert_close([*map(whole, average.shadow_params)], [*expected.values()])


@pytest.mark.parametrize("job", [jobs.with_accelerate, jobs.with_fabric, jobs.with_lightning])
@pytest.mark.parametrize("shape", [(2, 2), slow((2, 1)), slow((1, 2))])
def test_loops(job, shape, tmp_path):
    expected = run(job, None, tmp_path / "one")
    assert_close(run(job, shape, tmp_path), expected)
    assert_close(run(job, shape, tmp_path / "again", resume=tmp_path / "checkpoint-2"), expected)


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
def test_what_cannot_work_names_the_fix(mesh, tmp_path):
    from torch.distributed.fsdp import fully_shard

    def trainer(model):
        settings = jobs.arguments(hf.TrainingArguments, mesh, tmp_path)
        return hf.Trainer(model, settings, jobs.collate, [{"input_ids": [3, 4]}] * 8)

    model = jobs.build()
    tensor_parallel = tshard.shard_module(copy.deepcopy(model), mesh["tp"], model.tp_plan)
    with jobs.as_under_torchrun(mesh):
        with pytest.raises(TypeError, match=r"local_batch.*tshard\.prepare\(trainer\)"):
            trainer(jobs.sharded(jobs.build(), mesh)).train()
        with pytest.raises(ValueError, match="local_batch='dp'"):
            tshard.prepare(trainer(tshard.shard_module(jobs.build(), mesh, {}, fully_shard="dp")))
        with pytest.raises(ValueError, match="all of them, with local_batch"):
            tshard.prepare(trainer(tensor_parallel))
    for wrap in (nn.parallel.DistributedDataParallel, partial(fully_shard, mesh=mesh["dp"])):
        with pytest.raises(TypeError, match="local_batch"):
            wrap(tensor_parallel)


def test_a_library_that_has_changed_is_refused(monkeypatch):
    from tshard.integrations.huggingface.trainer import prepare_trainer

    monkeypatch.setattr(hf.Trainer, "_save", lambda self, folder: None)
    with pytest.raises(RuntimeError, match=r"_save\(output_dir, state_dict\).*tested with 5"):
        prepare_trainer(None)


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
def test_from_pretrained(mesh, tmp_path):
    plain = jobs.build().to(mesh.device_type).eval()
    plain.generation_config.max_new_tokens = 3
    tshard.save_safetensors(tmp_path, plain)
    model = tshard.from_pretrained(tmp_path, mesh, fully_shard="dp", local_batch="dp")
    assert all(p.is_shard() for p in model.model.layers[0].mlp.up_proj.weight.placements)
    ids = torch.tensor([[5, 6 + mesh.get_local_rank("dp")]], device=mesh.device_type)
    assert torch.equal(whole(model.generate(ids)), plain.generate(ids))


@pytest.mark.distributed(2)
def test_adapters_follow_the_models_own_plan(mesh):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], use_dora=True)
    model = peft.get_peft_model(jobs.build(), config)
    tshard.shard_module(model, mesh, model.tp_plan)
    attention = model.base_model.model.model.layers[0].self_attn
    dims = {
        name: [dim for dim in range(p.ndim) if p.placements[0].is_shard(dim)]
        for name, p in attention.named_parameters()
        if name.startswith(("q", "o"))
    }
    assert {name.replace(".default", ""): dim for name, (*dim,) in dims.items() if dim} == {
        "q_proj.base_layer.weight": [0],
        "q_proj.lora_B.weight": [0],
        "q_proj.lora_magnitude_vector.weight": [0],
        "o_proj.base_layer.weight": [1],
        "o_proj.lora_A.weight": [1],
    }
