"""A load runs no code from a file, unless it is told to trust it."""

import argparse
import os
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import tshard
from tshard import CheckpointError


class MakesFolder:
    """Unpickling it leaves a trace."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


class Stateful(nn.Linear):
    def __init__(self, note=None):
        super().__init__(2, 2)
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def test_an_index_runs_no_code(tmp_path):
    model = nn.Linear(2, 2)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "trace")))
    with pytest.raises(CheckpointError, match=r"os.makedirs.*weights_only=False"):
        tshard.load_checkpoint(tmp_path, model)
    tshard.save_checkpoint(tmp_path, model)  # It reads the index that it replaces.
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize("place", ["extra", "group", "moment", "module"])
def test_an_item_runs_code_only_when_trusted_and_its_save_says_so(tmp_path, place):
    items = {place: MakesFolder(tmp_path / "trace")}
    model = Stateful(items.get("module"))
    optimizer = torch.optim.SGD([{"params": model.parameters(), "note": items.get("group")}])
    optimizer.state[model.weight]["note"] = items.get("moment")
    with pytest.warns(UserWarning, match=r"will refuse.*os.makedirs"):
        tshard.save_checkpoint(tmp_path, model, optimizer, extra=items.get("extra"))

    other = Stateful()
    optimizer = torch.optim.SGD(other.parameters())
    with pytest.raises(CheckpointError, match=r"os.makedirs.*weights_only=False"):
        tshard.load_checkpoint(tmp_path, other, optimizer)
    assert not (tmp_path / "trace").exists() and not torch.equal(other.weight, model.weight)
    tshard.load_checkpoint(tmp_path, other, optimizer, weights_only=False)
    assert (tmp_path / "trace").exists() and torch.equal(other.weight, model.weight)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_checking_torchs_own_checkpoint_runs_no_code(tmp_path):
    model = Stateful({"calls": 3})
    state = {"model": model.state_dict(), "other": MakesFolder(tmp_path / "trace")}
    dcp.save(state, checkpoint_id=tmp_path)
    tshard.load_checkpoint(tmp_path, other := Stateful({"calls": 0}))
    assert other.note == {"calls": 3} and not (tmp_path / "trace").exists()


@pytest.mark.parametrize("allowed", [[], [np.dtype, np.ndarray]])
def test_ordinary_extra_needs_no_trust(tmp_path, allowed):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=np.float64(0.5))
    extra = {
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4]).state_dict(),
        "python": random.getstate(),
        "numpy": [np.random.get_state(), np.random.default_rng(0).bit_generator.state],
        "torch": torch.get_rng_state(),
        "arrays": [np.eye(2, 3).T, np.zeros((0, 2)), np.arange(3, dtype=">i2"), np.array(["ab"])],
        "scalars": [np.float32(0.5), np.True_, b"", {1}],
    }
    with warnings.catch_warnings(), torch.serialization.safe_globals(allowed):
        warnings.filterwarnings("error", "load_checkpoint")
        before = set(torch.serialization.get_safe_globals())
        tshard.save_checkpoint(tmp_path, model, optimizer, extra=extra)
        loaded = tshard.load_checkpoint(tmp_path, model, optimizer)
        assert before <= set(torch.serialization.get_safe_globals())
    assert repr(loaded) == repr(extra)
    assert torch.equal(loaded["torch"], extra["torch"])
    np.testing.assert_equal(loaded["numpy"], extra["numpy"])
    with pytest.raises(pickle.UnpicklingError):  # Torch's own list is as it was.
        torch.save(np.eye(2), tmp_path / "array.pt")
        torch.load(tmp_path / "array.pt")


@pytest.mark.filterwarnings("ignore:load_checkpoint will refuse")
def test_a_class_can_be_allowed_and_arrays_of_objects_are_refused(tmp_path):
    model, extra = nn.Linear(2, 2), argparse.Namespace(sizes=np.arange(2))
    tshard.save_checkpoint(tmp_path, model, extra=extra)
    with pytest.raises(CheckpointError, match=r"holds argparse.Namespace, .*add_safe_globals"):
        tshard.load_checkpoint(tmp_path, model)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert tshard.load_checkpoint(tmp_path, model).sizes.tolist() == [0, 1]
    tshard.save_checkpoint(tmp_path, model, extra=np.array([None]))
    with pytest.raises(CheckpointError, match="NumPy array of object"):
        tshard.load_checkpoint(tmp_path, model)
