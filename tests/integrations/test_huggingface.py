"""The methods of transformers and peft that users call on a sharded model."""

import peft
import pytest
import torch

import tshard
from tests.models import llama, smollm
from tests.oracle import assert_same

pytestmark = [pytest.mark.distributed(2), pytest.mark.filterwarnings("ignore::UserWarning")]
TABLES = {"*.embed_tokens.weight": tshard.Shard(0), "lm_head.weight": tshard.Shard(0)}


def pair(build, mesh):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(build().to(mesh.device_type).eval())
    return models[0], tshard.shard_module(models[1], mesh, models[1].tp_plan | TABLES)


def logits(model):
    return model(torch.arange(8, device=model.device)[None] * 11).logits


@pytest.mark.parametrize("build", [llama, smollm])
def test_resizing_and_saving(mesh, tmp_path, build):
    from safetensors.torch import load_file

    plain, model = pair(build, mesh)
    for each in (plain, model):
        torch.manual_seed(1)
        each.resize_token_embeddings(101, mean_resizing=False)
    assert model.lm_head.weight.placements == (tshard.Shard(0),)
    assert model.get_input_embeddings().weight.placements == (tshard.Shard(0),)
    model.save_pretrained(tmp_path)
    assert ("lm_head.weight" in load_file(tmp_path / "model.safetensors")) == (build is llama)
    assert_same(logits(type(model).from_pretrained(tmp_path).to(plain.device)), logits(plain))


@pytest.mark.parametrize("start", [False, "pissa", "olora"])
def test_adapters_that_are_added_after_sharding_save_whole(mesh, tmp_path, start):
    def adapted(model):
        torch.manual_seed(1)
        targets = {"target_modules": ["q_proj", "o_proj"], "modules_to_save": ["lm_head"]}
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=start, **targets))

    plain, model = map(adapted, pair(llama, mesh))
    assert_same(logits(model), logits(plain))
    weight = model.get_base_model().model.layers[0].self_attn.q_proj.weight
    assert weight.placements == (tshard.Shard(0),)
    model.save_pretrained(tmp_path)
    saved = peft.load_peft_weights(tmp_path, device=mesh.device_type)
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(plain))
