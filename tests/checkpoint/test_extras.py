"""Each rank's own `extra`, on as many ranks as saved it and on another number."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tshard
from tshard import CheckpointError

# Two ranks saved it, each with its own "place", after one AdamW step with lr 0.
FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint-2"


@pytest.mark.distributed(2)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_each_rank_gets_its_own(mesh, tmp_path, asynchronous):
    model = tshard.shard_module(nn.Linear(2, 2), mesh, {})
    generator = torch.Generator().manual_seed(dist.get_rank())
    tshard.save_checkpoint(tmp_path, model, extra=generator.get_state(), asynchronous=asynchronous)
    assert torch.equal(tshard.load_checkpoint(tmp_path, model), generator.get_state())


@pytest.mark.distributed(1, 2, 3)
def test_format_2_loads_on_any_number_of_ranks(mesh):
    model = tshard.shard_module(nn.Sequential(nn.Linear(2, 6, bias=False)), mesh, {}, fully_shard=0)
    extra = tshard.load_checkpoint(FIXTURE, model, torch.optim.AdamW(model.parameters()))
    assert model[0].weight.flatten().tolist() == list(range(12))
    assert extra["step"] == 1 and extra["seen"].tolist() == [0, 1, 2]
    if dist.get_world_size() == 2:
        assert extra["place"] == 10 * dist.get_rank()
        return
    assert extra["place"].by_rank == [0, 10]
    for use in (bool, int, range, list, lambda place: place + 1, lambda place: place == 0):
        with pytest.raises(CheckpointError, match=r"extra\['place'\] differed.*by_rank"):
            use(extra["place"])


@pytest.mark.distributed(2)
def test_what_one_rank_cannot_pickle_fails_on_all(mesh, tmp_path):
    extra = (lambda: None) if dist.get_rank() else None
    with pytest.raises(CheckpointError, match="on rank 1"):
        tshard.save_checkpoint(tmp_path, nn.Linear(2, 2), extra=extra)
