"""Files use the whole, bare model's names, whatever wraps its layers or holds only some of them."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tshard

# Two ranks saved a compiled model with a checkpoint wrapper, when files kept the wrappers' names.
FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint-1-wrapped"


def build():
    return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))


def wrapped(mesh):
    with torch.device("meta"):
        model = build()
    model[0] = torch.compile(checkpoint_wrapper(model[0]))
    tshard.shard_module(model, mesh, {}, fully_shard=0)
    model[1] = checkpoint_wrapper(torch.compile(model[1]))
    model[2] = torch.compile(model[2])
    return torch.compile(model)


def stepped(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return optimizer


@pytest.mark.distributed(2)
def test_files_go_between_wrapped_and_bare_models(mesh, tmp_path):
    torch.manual_seed(0)
    plain = build()
    optimizer = stepped(plain)
    tshard.save_checkpoint(tmp_path / "bare", plain, optimizer)
    model = wrapped(mesh)
    tshard.load_checkpoint(
        tmp_path / "bare", model, resumed := torch.optim.AdamW(model.parameters())
    )
    full = tshard.full_state_dict(model)
    torch.testing.assert_close(full, plain.state_dict())
    assert full._metadata == plain.state_dict()._metadata

    tshard.save_checkpoint(tmp_path / "wrapped", model, resumed)
    other = build()
    tshard.load_checkpoint(
        tmp_path / "wrapped", other, last := torch.optim.AdamW(other.parameters())
    )
    torch.testing.assert_close(last.state_dict()["state"], optimizer.state_dict()["state"])

    tshard.save_safetensors(tmp_path, model)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(full))
    again = wrapped(mesh)
    assert tshard.load_safetensors(tmp_path, again) == ([], [])
    torch.testing.assert_close(tshard.full_state_dict(again), full)


@pytest.mark.distributed(2)
def test_wrappers_do_not_change_initial_values(mesh):
    with torch.device("meta"):
        bare = tshard.shard_module(build(), mesh, {}, fully_shard=0)
    states = []
    for model in (bare, wrapped(mesh)):
        torch.manual_seed(0)
        states.append(tshard.full_state_dict(tshard.init_parameters(model)))
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("wrap", [lambda model: model, checkpoint_wrapper])
def test_files_with_wrappers_names_still_load(tmp_path, wrap):
    model = nn.Sequential(wrap(nn.Linear(2, 6, bias=False)))
    optimizer = torch.optim.AdamW(model.parameters())
    assert tshard.load_checkpoint(FIXTURE, model, optimizer)["seen"].tolist() == [0, 1, 2]
    assert model[0].weight.flatten().tolist() == list(range(12))
    torch.testing.assert_close(optimizer.state[model[0].weight]["exp_avg"], torch.full((6, 2), 0.1))
    save_file({"0._orig_mod.weight": torch.ones(6, 2)}, tmp_path / "model.safetensors")
    tshard.load_safetensors(tmp_path, model)
    assert model[0].weight.eq(1).all()


@pytest.mark.distributed((2, 2), names=("pp", "dp"))
def test_an_export_holds_every_stage(mesh, tmp_path):
    torch.manual_seed(0)
    expected = tshard.full_state_dict(whole := build())
    stage = whole[:1] if mesh.get_local_rank("pp") == 0 else whole[1:]
    tshard.save_safetensors(tmp_path, tshard.shard_module(stage, mesh["dp"], {}, fully_shard=0))
    tshard.load_safetensors(tmp_path, loaded := build())
    torch.testing.assert_close(loaded.state_dict(), expected)

    torch.manual_seed(dist.get_rank())
    renumbered = tshard.shard_module(build(), mesh["dp"], {}, fully_shard=0)
    with pytest.raises(tshard.CheckpointError, match="names that they have in the whole model"):
        tshard.save_safetensors(tmp_path, renumbered)
