"""`tshard.from_pretrained` against the libraries' own."""

import argparse
import json
import logging
import pickle

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file, save_file

import tshard
from tests.models import llama, smollm
from tshard import CheckpointError

slow = pytest.mark.slow
SPLIT = {"local_batch": 0, "fully_shard": 0}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 20}


def publish(model, folder, change=lambda folder: None, **options):
    if dist.get_rank() == 0:
        model.save_pretrained(folder, **options)
        change(folder)
    dist.barrier()


def config_with(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return change


def weights_with(edit, file="model.safetensors"):
    return lambda folder: save_file(edit(load_file(folder / file)), folder / file, {"format": "pt"})


def as_bin(parts=1, more=None, **options):
    def change(folder):
        state = load_file(folder / "model.safetensors") | (more or {})
        (folder / "model.safetensors").unlink()
        names = [f"part-{i}.bin" for i in range(parts)] if parts > 1 else ["pytorch_model.bin"]
        places = {key: names[i % parts] for i, key in enumerate(state)}
        for name in names:
            torch.save({k: state[k] for k in state if places[k] == name}, folder / name, **options)
        if parts > 1:
            index = {"metadata": {}, "weight_map": places}
            (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))

    return change


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) and not ours.training
    torch.testing.assert_close(tshard.full_state_dict(ours), theirs.state_dict(), rtol=0, atol=0)
    buffers = [dict(each.named_buffers()) for each in (ours, theirs)]
    torch.testing.assert_close(*buffers, check_device=False)
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))


def own_head(state):
    return state | {"lm_head.weight": state["model.embed_tokens.weight"] + 1}


FOLDERS = {
    "bin": as_bin(),
    "sharded bin": as_bin(3),
    "key left over": weights_with(lambda state: state | {"v_head.weight": torch.ones(2)}),
    "unknown class": config_with(architectures=["FSDPLlamaForCausalLM"]),
    "no dtype": config_with(dtype=None),
    "tied weights that differ": weights_with(own_head),
}


@pytest.mark.distributed(2)
@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_opens_as_in_transformers(mesh, tmp_path, kind):
    publish(smollm().bfloat16(), tmp_path, FOLDERS[kind])
    theirs, expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    ours, info = tshard.from_pretrained(tmp_path, mesh, output_loading_info=True)
    assert_same(ours, theirs)
    assert info == expected


@pytest.mark.distributed(2)
def test_a_bin_from_before_torch_1_6_opens_if_torch_finds_it_safe(mesh, tmp_path):
    publish(smollm(), tmp_path, as_bin(_use_new_zipfile_serialization=False))
    try:
        theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    except pickle.UnpicklingError:  # The newest releases of torch refuse the format.
        with pytest.raises(tshard.CheckpointError, match=r"before torch 1\.6"):
            tshard.from_pretrained(tmp_path, mesh)
    else:
        assert_same(tshard.from_pretrained(tmp_path, mesh), theirs)


@pytest.mark.distributed(2)
def test_what_is_not_loaded_is_logged_once(mesh, tmp_path):
    publish(llama(), tmp_path)
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    hf.logging.add_handler(handler)
    try:
        kind = hf.AutoModelForSequenceClassification
        tshard.from_pretrained(tmp_path, mesh, model_class=kind, **SPLIT)
    finally:
        hf.logging.remove_handler(handler)
    reports = [text for text in said if "score.weight" in text and "lm_head.weight" in text]
    assert len(reports) == (dist.get_rank() == 0)


@pytest.mark.distributed(2)
def test_modules_that_transformers_keeps_in_float32(mesh, tmp_path):
    config = hf.T5Config(d_model=8, d_ff=12, d_kv=4, num_heads=2, num_layers=1, vocab_size=20)
    publish(hf.T5ForConditionalGeneration(config), tmp_path)
    theirs = hf.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float16)
    assert {p.dtype for p in theirs.parameters()} == {torch.float16, torch.float32}
    assert_same(tshard.from_pretrained(tmp_path, mesh, dtype=torch.float16, **SPLIT), theirs)


@pytest.mark.distributed(2)
def test_stored_tensors_that_transformers_splits(mesh, tmp_path):
    publish(hf.NomicBertModel(hf.NomicBertConfig(**SIZES, num_attention_heads=2)), tmp_path)
    assert any("Wqkv" in key for key in load_file(tmp_path / "model.safetensors"))
    theirs = hf.NomicBertModel.from_pretrained(tmp_path)
    assert_same(tshard.from_pretrained(tmp_path, mesh, **SPLIT), theirs)


FAULTS = {
    "holds more than weights.*argparse.Namespace": as_bin(more={"args": argparse.Namespace()}),
    "it is quantised": config_with(quantization_config={"quant_method": "fp8"}),
    "gives .* the shape": config_with(intermediate_size=8),
    "pass its subfolder": lambda folder: (folder / "config.json").unlink(),
    "adapter_config.json": lambda folder: (folder / "adapter_config.json").write_text("{}"),
}


@pytest.mark.distributed(2)
@pytest.mark.parametrize("message", FAULTS)
def test_a_folder_that_would_load_wrongly_is_refused(mesh, tmp_path, message):
    publish(llama(), tmp_path, FAULTS[message])
    with pytest.raises(CheckpointError, match=message):
        tshard.from_pretrained(tmp_path, mesh, **SPLIT)


@pytest.mark.distributed(2)
@pytest.mark.parametrize("options", [{}, SPLIT], ids=["tensor", "fully sharded"])
@pytest.mark.parametrize("whole_modules", [[], ["lm_head"]])
def test_an_adapter_is_added_to_its_base_model(mesh, tmp_path, options, whole_modules):
    import peft

    def add_adapter(folder):
        config = peft.LoraConfig(
            target_modules=["q_proj", "down_proj"],
            modules_to_save=whole_modules,
            init_lora_weights=False,
        )
        tuned = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(folder), config)
        for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
            torch.nn.init.normal_(parameter, std=0.1)
        tuned.save_pretrained(folder / "tuned")

    publish(llama(), tmp_path, add_adapter)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").to(mesh.device_type)
    ours = tshard.from_pretrained(tmp_path / "tuned", mesh, **options)
    ids = torch.arange(6, device=mesh.device_type)[None]
    torch.testing.assert_close(torch.tensor(ours(ids).logits.tolist()), theirs(ids).logits.cpu())


@pytest.mark.distributed(2)
def test_from_the_hub_only_one_set_of_weights_is_fetched(mesh, tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    publish(llama(), tmp_path, as_bin(2))
    (tmp_path / "training_args.bin").touch()
    fetched = set()

    def download(repository, file, subfolder, revision):
        assert (repository, revision) == ("someone/llama", "v1")
        if not (tmp_path / file).exists():
            raise EntryNotFoundError(file)
        fetched.add(file)
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    ours = tshard.from_pretrained("someone/llama", mesh, revision="v1")
    assert_same(ours, hf.LlamaForCausalLM.from_pretrained(tmp_path))
    assert {file.name for file in tmp_path.iterdir()} - fetched == {"training_args.bin"}


def unet(diffusers):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(
        8, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks
    )


def dit(diffusers):
    """It computes a buffer that no file holds."""
    return diffusers.DiTTransformer2DModel(2, 4, num_layers=1, sample_size=4, num_embeds_ada_norm=4)


def wan(diffusers):
    """It keeps some modules in float32."""
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=8, ffn_dim=8, num_layers=1
    )


@slow
@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    ("build", "stored", "options"),
    [
        (unet, {"safe_serialization": False}, {}),
        (dit, {"max_shard_size": "4KB", "variant": "ema"}, {"variant": "ema"}),
        (wan, {}, {"dtype": torch.bfloat16}),
    ],
)
def test_diffusers_models_load_and_export(mesh, tmp_path, build, stored, options):
    import diffusers  # It takes seconds, and few tests need it.

    plain = build(diffusers)
    publish(plain, tmp_path / "part", **stored)
    theirs = type(plain).from_pretrained(tmp_path, subfolder="part", **options)
    ours = tshard.from_pretrained(tmp_path, mesh, subfolder="part", **options, **SPLIT)
    assert_same(ours, theirs)
    for size in (4000, 1 << 30):
        tshard.save_safetensors(tmp_path, ours, max_file_bytes=size)
        assert_same(ours, type(plain).from_pretrained(tmp_path, dtype=options.get("dtype")))
        dist.barrier()
