"""Building on the meta device, and safetensors in both directions."""

import copy
import json
import os

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import tshard
from tests.models import (
    batches_for,
    bert,
    gpt2,
    llama,
    mixtral,
    on_device,
    resnet,
    shard,
    smollm,
    twins,
    whole,
)
from tshard import CheckpointError, Shard, events

INDEX = "model.safetensors.index.json"


def on_meta(build, mesh, roles):
    with torch.device("meta"):
        model = build()
    return shard(model, build, mesh, roles)


def published(model, folder, **options):
    """The model's files, as transformers puts them on the hub."""
    model.save_pretrained(folder, **options)  # It writes on the first rank only.
    dist.barrier()
    return folder


def assert_same_logits(model, plain, build, mesh):
    batch = on_device(next(batches_for(build)), mesh)
    expected = plain.to(mesh.device_type).eval()(**batch).logits
    torch.testing.assert_close(whole(model.eval()(**batch).logits), expected)


@pytest.mark.distributed(3)
@pytest.mark.parametrize("build", [smollm, gpt2, mixtral, bert, resnet])
@pytest.mark.parametrize(("role", "file_size"), [("tp", "20KB"), ("fsdp", "1GB")])
def test_hub_files_fill_a_meta_model(mesh, tmp_path, build, role, file_size):
    torch.manual_seed(0)
    plain = build()
    model = on_meta(build, mesh, [role])
    layouts = {name: parameter.placements for name, parameter in model.named_parameters()}
    folder = published(plain, tmp_path, max_shard_size=file_size)
    with events.watch() as traffic:
        assert tshard.load_safetensors(folder, model) == ([], [])
    assert not any(collective.steps for collective in traffic)
    assert layouts == {name: p.placements for name, p in model.named_parameters()}  # Ties too.
    torch.testing.assert_close(tshard.full_state_dict(model), plain.state_dict(), rtol=0, atol=0)
    buffers = [dict(each.named_buffers()) for each in (model, plain)]
    torch.testing.assert_close(*buffers, check_device=False)


@pytest.mark.distributed((2, 2))
def test_a_base_models_files_load_under_its_prefix_and_in_another_dtype(mesh, tmp_path):
    torch.manual_seed(0)
    plain = gpt2().bfloat16()
    model = on_meta(gpt2, mesh, ["fsdp", "tp"])
    tshard.load_safetensors(published(plain.transformer, tmp_path), model)
    assert_same_logits(model, plain.float(), gpt2, mesh)


@pytest.mark.distributed(2)
def test_without_strict_a_new_head_is_initialised(mesh, tmp_path):
    torch.manual_seed(0)
    plain = llama()
    with torch.device("meta"):
        model = hf.LlamaForSequenceClassification(plain.config)
    tshard.shard_module(model, mesh, {}, fully_shard=0)
    with pytest.raises(CheckpointError, match=r"lacks score.weight, and it has lm_head.weight"):
        tshard.load_safetensors(published(plain, tmp_path), model)
    unmatched = tshard.load_safetensors(tmp_path, model, strict=False)
    assert unmatched == (["score.weight"], ["lm_head.weight"])
    assert 0.01 < model.score.weight.std().item() < 0.03
    torch.testing.assert_close(tshard.full_state_dict(model.model), plain.model.state_dict())


@pytest.mark.distributed(3)
@pytest.mark.parametrize("build", [smollm, gpt2, mixtral, resnet])
def test_initial_values_do_not_depend_on_the_layout(mesh, build):
    models = []
    for role in ("dp", "tp", "fsdp"):
        torch.manual_seed(0)
        models.append(tshard.init_parameters(on_meta(build, mesh, [role])))
    first, *others = map(tshard.full_state_dict, models)
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)

    plain = build()
    assert len(list(models[1].parameters())) == len(list(plain.parameters()))
    buffers = [dict(each.named_buffers()) for each in (models[1], plain)]
    torch.testing.assert_close(*buffers, check_device=False)
    for name, parameter in plain.named_parameters():
        if parameter.numel() > 500 or parameter.std() == 0:
            moments = torch.std_mean(first[name]), torch.std_mean(parameter)
            torch.testing.assert_close(*moments, rtol=0, atol=0.2 * parameter.std().item())


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("steps", torch.arange(3), persistent=False)


@pytest.mark.distributed(2)
def test_what_nothing_initialises_is_named_and_real_values_are_kept(mesh):
    with torch.device("meta"):
        model = Custom()
    model.attention.out_proj.bias = nn.Parameter(torch.full((4,), 5.0))
    tshard.shard_module(model, mesh, {"gain": Shard(0), "*weight": Shard(0)})
    with pytest.raises(CheckpointError, match="nothing gives values to gain, steps;"):
        tshard.init_parameters(model)
    assert model.gain.is_meta

    def reset_parameters():
        model.gain.data.fill_(2)
        model.steps = torch.arange(3)

    model.reset_parameters = reset_parameters
    tshard.init_parameters(model)
    assert (model.gain.tolist(), model.steps.tolist()) == ([2], [0, 1, 2])
    assert model.attention.out_proj.bias.tolist() == [5] * 4
    assert 0 < model.attention.in_proj_weight.abs().max().item() < 1


@pytest.mark.distributed(2)
def test_to_empty_keeps_the_layout(mesh):
    with torch.device("meta"):
        model = tshard.shard_module(nn.Linear(2, 3), mesh, {"weight": Shard(0)})
    model.to_empty(device=mesh.device_type).reset_parameters()
    assert model.weight.placements == (Shard(0),)
    assert 0 < model.weight.abs().max().item() < 1


@pytest.mark.distributed(2)
@pytest.mark.parametrize("build", [smollm, gpt2, mixtral, bert])
def test_an_export_opens_in_plain_transformers_and_replaces_the_last(mesh, tmp_path, build):
    plain, model = twins(build, mesh, ["tp"])
    stale = build()
    for sizes in [(1 << 30, 20_000), (10_000, 20_000), (20_000, 1 << 30)]:
        for source, size in zip((stale, model), sizes, strict=True):
            tshard.save_safetensors(tmp_path, source, max_file_bytes=size)
        loaded, report = type(plain).from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), check_device=False)
        dist.barrier()
    weights = {name for name in os.listdir(tmp_path) if not name.endswith("config.json")}
    assert weights == {"model.safetensors"}
    again = on_meta(build, mesh, ["fsdp"])
    tshard.load_safetensors(tmp_path, again)
    assert_same_logits(again, plain, build, mesh)


@pytest.fixture
def files(tmp_path):
    """A layer's weight and bias, in two files with an index."""
    save_file({"weight": torch.arange(6.0).view(3, 2)}, tmp_path / "a.safetensors")
    save_file({"bias": torch.ones(3)}, tmp_path / "b.safetensors")
    index = {"weight_map": {"weight": "a.safetensors", "bias": "b.safetensors"}}
    (tmp_path / INDEX).write_text(json.dumps(index))
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_in_any_json_encoding(files, encoding):
    (files / INDEX).write_text((files / INDEX).read_text(), encoding=encoding)
    model = nn.Linear(2, 3, device="meta")
    tshard.load_safetensors(files, model)
    assert model.weight.flatten().tolist() == list(range(6))


def index_of(**places):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def bias_of(tensor):
    return lambda folder: save_file({"bias": tensor}, folder / "b.safetensors")


FAULTS = {
    "b.safetensors is truncated": lambda folder: os.truncate(folder / "b.safetensors", 70),
    "b.safetensors does not exist": lambda folder: (folder / "b.safetensors").unlink(),
    "name one of a.safetensors, b.safetensors": lambda folder: (folder / INDEX).unlink(),
    "index.json is not valid JSON.*line 1": lambda folder: (folder / INDEX).write_text("{,"),
    'needs a "weight_map"': index_of(weight=1),
    "outside its folder": index_of(weight="../a.safetensors"),
    "a.safetensors lacks bias": index_of(weight="a.safetensors", bias="a.safetensors"),
    "it lacks bias; pass strict=False": index_of(weight="a.safetensors"),
    r"bias in b.safetensors .* \[4\], but the model has \[3\]": bias_of(torch.ones(4)),
    "bias cannot become torch.float32": bias_of(torch.ones(3, dtype=torch.int8)),
}


@pytest.mark.distributed(2)
@pytest.mark.parametrize("message", FAULTS)
def test_bad_files_are_named_on_every_rank_and_change_nothing(mesh, files, message):
    if dist.get_rank() == 0:
        FAULTS[message](files)
    model = tshard.shard_module(nn.Linear(2, 3), mesh, {"*": Shard(0)})
    before = tshard.full_state_dict(model)
    with pytest.raises(CheckpointError, match=message):
        tshard.load_safetensors(files, model)
    torch.testing.assert_close(tshard.full_state_dict(model), before)


@pytest.mark.distributed(2)
def test_a_folder_that_one_rank_lacks_fails_on_all(mesh, files):
    model = tshard.shard_module(nn.Linear(2, 3), mesh, {"*": Shard(0)})
    with pytest.raises(CheckpointError, match=r"on rank 1: .*elsewhere does not exist"):
        tshard.load_safetensors(files / "elsewhere" if dist.get_rank() else files, model)


def test_tied_tensors_that_are_stored_twice_must_agree(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(2, 3, bias=False))
    tshard.save_safetensors(tmp_path / "different", model)
    model[1].load_state_dict(model[0].state_dict())
    tshard.save_safetensors(tmp_path / "equal", model)
    model[1].weight = model[0].weight
    assert tshard.load_safetensors(tmp_path / "equal", model) == ([], [])
    with pytest.raises(CheckpointError, match=r"0.weight and 1.weight differ"):
        tshard.load_safetensors(tmp_path / "different", model)


def test_scalars_empty_tensors_and_integers_make_the_round_trip(tmp_path):
    def build():
        model = nn.BatchNorm1d(2)
        model.register_buffer("nothing", torch.zeros(0, 3))
        model.register_buffer("flags", torch.rand(3, 50).t() > 0.5)
        return model

    model, other = build(), build().to("meta")
    model(torch.randn(4, 2))
    tshard.save_safetensors(tmp_path, model)
    tshard.load_safetensors(tmp_path, other)
    torch.testing.assert_close(other.state_dict(), model.state_dict())
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


@pytest.mark.slow
@pytest.mark.distributed(2)
def test_weights_quantised_after_sharding_are_gathered(mesh):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(32, 8)).to(mesh.device_type)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, {"0.weight": Shard(0)})
    for each in (plain, model):
        quantize_(each, Int8WeightOnlyConfig(version=2))
    codes = tshard.full_state_dict(model)["0.weight"].qdata
    assert type(codes) is torch.Tensor and torch.equal(codes, plain[0].weight.qdata.cpu())
