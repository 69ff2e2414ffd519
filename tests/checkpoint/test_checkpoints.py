import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import tensor as dtensor

import tshard
from tests.models import (
    R,
    batches_for,
    gpt2,
    llama,
    on_device,
    shard,
    smollm,
    spread,
    train,
    twins,
    whole,
)
from tshard import CheckpointError, Partial, Shard, ShardedTensor, distribute_tensor, simulate
from tshard.checkpoint import training

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint-1"
LAYOUTS = {
    1: [[R], [Shard(0)], [Shard(1)], [Shard(1, groups=3)], [Shard(1, unit=9)], [Partial()]],
    2: [
        [Shard(0), Shard(0)],
        [Shard(1, groups=3), Shard(0)],
        [Shard(1, groups=2), Shard(1, unit=9)],
        [Partial(), Shard(1)],
    ],
}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def alone(function):
    """Change files on one rank, while no other looks."""
    dist.barrier()
    if dist.get_rank() == 0:
        function()
    dist.barrier()


@pytest.mark.distributed(3, (2, 2))
def test_torchs_checkpoints_go_between_any_layouts_dtensors_and_plain_tensors(mesh, tmp_path):
    layouts = dict(enumerate(LAYOUTS[mesh.ndim]))
    data = torch.arange(2 * 18.0, device=mesh.device_type).view(2, 18)
    expected = {str(i): data + i for i in layouts} | {"scalar": data[1, 1], "empty": data[:0]}

    def laid_out(values, shift):
        chosen = {str(i): layouts[(i + shift) % len(layouts)] for i in layouts}
        chosen |= {"scalar": None, "empty": layouts[1]}
        return {k: distribute_tensor(v, mesh, chosen[k]) for k, v in values.items()}

    zeros = {key: torch.zeros_like(value) for key, value in expected.items()}
    dcp.save(laid_out(expected, 0), checkpoint_id=tmp_path / "ours")
    for shift in layouts:
        state = laid_out(zeros, shift)
        dcp.load(state, checkpoint_id=tmp_path / "ours")
        torch.testing.assert_close({k: whole(v) for k, v in state.items()}, expected)

    columns = [dtensor.Shard(1)] * mesh.ndim
    theirs = {str(i): dtensor.distribute_tensor(data * 0, mesh, columns) for i in layouts}
    dcp.load(theirs, checkpoint_id=tmp_path / "ours")
    dcp.save(theirs, checkpoint_id=tmp_path / "theirs")
    back = {key: value for key, value in laid_out(zeros, 0).items() if key in theirs}
    dcp.load(back, checkpoint_id=tmp_path / "theirs")
    for key in theirs:
        assert torch.equal(theirs[key].full_tensor(), expected[key])
        assert torch.equal(whole(back[key]), expected[key])

    dcp.load(zeros, checkpoint_id=tmp_path / "ours")
    torch.testing.assert_close(zeros, expected)


@pytest.mark.distributed(2)
def test_a_load_reaches_views_and_refuses_those_it_cannot_write_through(mesh, tmp_path):
    data = torch.arange(7.0, device=mesh.device_type)
    dcp.save({"x": data, "y": data[1:]}, checkpoint_id=tmp_path)
    x = distribute_tensor(data * 0, mesh, [Shard(0)])
    view = x[1:]
    dcp.load({"x": x}, checkpoint_id=tmp_path)
    assert view.tolist() == data[1:].tolist()
    with pytest.raises(dcp.CheckpointException, match="a view that needed communication"):
        dcp.load({"y": view}, checkpoint_id=tmp_path)


@pytest.mark.distributed(2)
def test_torchs_state_dict_helpers_and_async_save(mesh, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    _, model = twins(gpt2, mesh, ["tp"])
    optimizer = adamw(model)
    train(model, [on_device(batch, mesh) for batch in batches_for(gpt2, 1)], optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    group = dist.new_group(backend="gloo")
    dcp.async_save(state, checkpoint_id=tmp_path, process_group=group).result()

    for by_torch in (True, False):
        other = shard(gpt2(), gpt2, mesh, ["fsdp"])
        resumed = adamw(other)
        if by_torch:
            weights, moments = get_state_dict(other, resumed)
            dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path)
            set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=moments)
        else:
            assert tshard.load_checkpoint(tmp_path, other, resumed) is None
        torch.testing.assert_close(tshard.full_state_dict(other), tshard.full_state_dict(model))
        states = [tshard.full_state_dict(each)["state"] for each in (resumed, optimizer)]
        torch.testing.assert_close(*states)


def run_steps(mesh, build, roles, steps, folder):
    torch.manual_seed(steps.start)  # A resumed model starts from other weights.
    model = shard(build().to(mesh.device_type), build, mesh, roles)
    optimizer = adamw(model)
    if steps.start:
        assert tshard.load_checkpoint(folder, model, optimizer) == {"step": 2, 3: {}}
    batches = [spread(b, mesh, roles) for b in batches_for(build, 4)][steps.start : steps.stop]
    values, _ = train(model, batches, optimizer)
    tshard.save_checkpoint(folder, model, optimizer, extra={"step": steps.stop, 3: {}})
    for parameter, state in optimizer.state.items():
        assert state["exp_avg"].placements == parameter.placements
        assert not isinstance(state["step"], ShardedTensor)
    return values["loss 1.0"].cpu()


@pytest.mark.parametrize("build", [gpt2, smollm])
def test_a_run_resumes_on_another_mesh_and_in_one_process(build, tmp_path):
    torch.manual_seed(0)
    plain = build()
    expected, _ = train(plain, list(batches_for(build, 4)))
    simulate(lambda mesh: run_steps(mesh, build, ["tp"], range(2), tmp_path), 2)
    losses = simulate(lambda mesh: run_steps(mesh, build, ["fsdp"], range(2, 4), tmp_path), 3)
    torch.testing.assert_close(losses, [expected["loss 3.0"]] * 3, rtol=1e-4, atol=1e-4)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == [".metadata", "tshard-data-2"]

    loaded = build()
    assert tshard.load_checkpoint(tmp_path, loaded)["step"] == 4
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=2e-4, atol=2e-4)


def small(mesh=None, width=3):
    model = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))
    return model if mesh is None else tshard.shard_module(model, mesh, {"0.*": Shard(0)})


@pytest.mark.distributed(2)
def test_a_save_that_fails_at_any_point_leaves_the_last_one_whole(mesh, tmp_path, monkeypatch):
    model = small(mesh)
    tshard.save_checkpoint(tmp_path, model, extra="first")
    expected = tshard.full_state_dict(model)

    def fail(*args, **kwargs):
        raise OSError("no space left")

    for rank, owner, name in [(1, os, "fsync"), (0, os, "fsync"), (0, Path, "replace")]:
        nn.init.zeros_(model[0].weight)
        with monkeypatch.context() as patch:
            if dist.get_rank() == rank:
                patch.setattr(owner, name, fail)
            with pytest.raises(CheckpointError, match=f"on rank {rank}.*no space left"):
                tshard.save_checkpoint(tmp_path, model, extra="second")
        assert tshard.load_checkpoint(tmp_path, model) == "first"
        torch.testing.assert_close(tshard.full_state_dict(model), expected)
        assert len(list(tmp_path.iterdir())) == 2  # Else retries on a full disk could not recover.


@pytest.mark.distributed(2)
def test_training_goes_on_during_an_asynchronous_save(mesh, tmp_path, monkeypatch):
    model, may_write = small(mesh), threading.Event()
    expected, extra = tshard.full_state_dict(model), {"step": 1}
    monkeypatch.setattr(os, "fsync", lambda descriptor: may_write.wait())
    pending = tshard.save_checkpoint(tmp_path, model, extra=extra, asynchronous=True)
    extra["step"] = nn.init.zeros_(model[0].weight).sum().item()
    may_write.set()
    pending.wait()
    assert tshard.load_checkpoint(tmp_path, model) == {"step": 1}
    torch.testing.assert_close(tshard.full_state_dict(model), expected)

    if dist.get_rank() == 1:
        monkeypatch.setattr(os, "fsync", lambda descriptor: 1 / 0)
    with pytest.raises(CheckpointError, match=r"on rank 1: .*division"):
        tshard.save_checkpoint(tmp_path, model, asynchronous=True).wait()
    tshard.save_checkpoint(tmp_path, model, asynchronous=True)
    with pytest.raises(CheckpointError, match=r"on rank 1: .*division"):
        tshard.save_checkpoint(tmp_path / "next", model)
    assert tshard.load_checkpoint(tmp_path, model) == {"step": 1}


@pytest.mark.distributed(2)
def test_mismatches_are_named_and_change_nothing(mesh, tmp_path):
    saved = small(mesh)
    tshard.save_checkpoint(tmp_path / "bare", saved)
    tshard.save_checkpoint(tmp_path / "full", saved, adamw(saved))

    def refused(message, folder, model, optimizer=None):
        before = tshard.full_state_dict(model)
        with pytest.raises(CheckpointError, match=message):
            tshard.load_checkpoint(tmp_path / folder, model, optimizer)
        torch.testing.assert_close(tshard.full_state_dict(model), before)

    model = small(mesh)
    refused("absent/.metadata does not exist", "absent", model)
    refused(r"model.0.weight is .*\[3, 2\].*\[4, 2\]", "bare", small(mesh, 4))
    refused("lacks model.2.weight", "bare", small(mesh).append(nn.Linear(1, 1)))
    refused("has model.1.*which the model lacks", "bare", model[:1])
    refused("without an optimizer", "bare", model, adamw(model))
    refused("group 0 differs in 1.bias, 1.weight", "full", model, adamw(model[0]))
    refused("saved with AdamW, not SGD", "full", model, torch.optim.SGD(model.parameters()))
    refused("not the model's", "full", model, adamw(small()))
    with pytest.raises(CheckpointError, match="is a URL"):
        tshard.save_checkpoint("memory://run", model)
    with pytest.raises(CheckpointError, match="holds a ShardedTensor"):
        tshard.save_checkpoint(tmp_path, model, extra=[model[0].weight])


@pytest.mark.distributed(2)
def test_damaged_files_are_named(mesh, tmp_path, monkeypatch):
    model = small(mesh)
    tshard.save_checkpoint(tmp_path, model)
    file = tmp_path / "tshard-data-1" / "__1_0.distcp"
    for damage, message in [
        (lambda: file.write_bytes(bytes(file.stat().st_size)), "__1_0.distcp"),
        (lambda: os.truncate(file, 100), "__1_0.distcp is truncated: 100 of"),
        (file.unlink, "__1_0.distcp is missing"),
        (lambda: os.truncate(tmp_path / ".metadata", 100), ".metadata is damaged"),
    ]:
        alone(damage)
        with pytest.raises(CheckpointError, match=message):
            tshard.load_checkpoint(tmp_path, model)

    with monkeypatch.context() as patch:
        patch.setattr(training, "VERSION", 3)
        tshard.save_checkpoint(tmp_path, model)
    with pytest.raises(CheckpointError, match="format 3; upgrade"):
        tshard.load_checkpoint(tmp_path, model)


@pytest.mark.distributed(2)
def test_ranks_that_see_different_folders_are_told(mesh, tmp_path):
    with pytest.raises(CheckpointError, match="all ranks must see one folder"):
        tshard.save_checkpoint(tmp_path / str(dist.get_rank()), small(mesh))


@pytest.mark.distributed(3)
def test_format_1_still_loads(mesh, tmp_path):
    """Two ranks saved it, after one AdamW step on gradients of ones, with lr and weight decay 0."""
    alone(lambda: shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True))
    model = tshard.shard_module(nn.Linear(2, 6, bias=False), mesh, {"weight": Shard(1)})
    optimizer = adamw(model)
    assert tshard.load_checkpoint(tmp_path, model, optimizer) == {"step": 1}
    assert model.weight.flatten().tolist() == list(range(12))
    assert optimizer.param_groups[0]["lr"] == 0
    state = optimizer.state[model.weight]
    assert state["step"] == 1
    torch.testing.assert_close(whole(state["exp_avg"]).cpu(), torch.full((6, 2), 0.1))


@pytest.mark.distributed(2)
def test_a_checkpoint_fills_a_meta_model(mesh, tmp_path):
    plain, model = twins(smollm, mesh, ["tp"])
    tshard.save_checkpoint(tmp_path, model, adamw(model))
    with torch.device("meta"):
        empty = smollm()
    shard(empty, smollm, mesh, ["fsdp"])
    with pytest.raises(CheckpointError, match="no values yet"):
        tshard.save_checkpoint(tmp_path, empty)
    tshard.load_checkpoint(tmp_path, empty, adamw(empty))
    batch = on_device(next(batches_for(smollm)), mesh)
    torch.testing.assert_close(whole(empty(**batch).logits), plain(**batch).logits)


@pytest.mark.distributed(2)
def test_full_state_dicts_are_plain_copies_that_load_back(mesh):
    plain, model = twins(smollm, mesh, ["tp"])
    full = tshard.full_state_dict(model)
    assert {type(tensor) for tensor in full.values()} == {torch.Tensor}
    assert full["lm_head.weight"] is full["model.embed_tokens.weight"]
    assert bool(tshard.full_state_dict(model, rank=1)) == (dist.get_rank() == 1)
    layouts = [parameter.placements for parameter in model.parameters()]
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    torch.testing.assert_close(full, plain.state_dict(), check_device=False)

    model.load_state_dict(full)
    assert layouts == [parameter.placements for parameter in model.parameters()]
    other = smollm().to(mesh.device_type)
    other.load_state_dict(model.state_dict())
    torch.testing.assert_close(other.state_dict(), plain.state_dict())


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
def test_a_model_on_a_slice_of_the_mesh(mesh, tmp_path):
    plain, model = twins(llama, mesh["tp"], ["tp"], num_hidden_layers=1)
    tshard.save_checkpoint(tmp_path, model)
    other = shard(llama(num_hidden_layers=1), llama, mesh, ["fsdp", "tp"])
    tshard.load_checkpoint(tmp_path, other)
    torch.testing.assert_close(tshard.full_state_dict(other), plain.cpu().state_dict())
