"""Saves that are killed at each step that reaches the disk, and files with a flipped byte."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import tshard
from tests.models import llama

pytestmark = pytest.mark.filterwarnings("ignore")
FIXTURES = Path(__file__).parent / "fixtures"
slow = pytest.mark.slow


def is_killed(save, survived):
    """Run `save` in a child that dies after so many changes to the disk."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def counted(function):
            def step(*args, **kwargs):
                if next(steps) == survived:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return step

        for name in ("fsync", "link", "rename", "replace", "rmdir", "unlink"):
            setattr(os, name, counted(getattr(os, name)))
        try:
            torch.set_num_threads(1)
            save()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def filled(value):
    model = nn.Linear(2, 6, bias=False)
    nn.init.constant_(model.weight, value)
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=slow)])
def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path, asynchronous, stride):
    def save():
        pending = tshard.save_checkpoint(tmp_path, *filled(7), extra=7, asynchronous=asynchronous)
        return pending and pending.wait()

    found = []
    for survived in itertools.count(0, stride):
        tshard.save_checkpoint(tmp_path, *filled(1), extra=1)
        assert len(list(tmp_path.iterdir())) == 2
        killed, (model, optimizer) = is_killed(save, survived), filled(0)
        found.append(tshard.load_checkpoint(tmp_path, model, optimizer))
        assert model.weight.eq(found[-1]).all()
        if not killed:
            break
    assert found == sorted(found) and found.count(1) > 1 and found[-1] == 7


@pytest.mark.parametrize(
    ("old_bytes", "new_bytes", "stride"),
    [
        (40_000, 40_000, 5),
        *(
            pytest.param(*sizes, 1, marks=slow)
            for sizes in itertools.product([40_000, 1 << 30], repeat=2)
        ),
    ],
)
def test_a_killed_export_leaves_the_old_one_or_the_new(tmp_path, old_bytes, new_bytes, stride):
    models = {width: llama(intermediate_size=width) for width in (64, 60)}

    def save(width=60, size=new_bytes):
        tshard.save_safetensors(tmp_path, models[width], max_file_bytes=size)

    found = []
    for survived in itertools.count(0, stride):
        save(64, old_bytes)
        assert not list(tmp_path.glob("interim*"))
        killed = is_killed(save, survived)
        loaded = type(models[64]).from_pretrained(tmp_path)
        found.append(loaded.config.intermediate_size)
        for _ in range(2):
            torch.testing.assert_close(loaded.state_dict(), models[found[-1]].state_dict())
            tshard.load_safetensors(tmp_path, loaded)
        if not killed:
            break
    assert found == sorted(found, reverse=True) and set(found) == {64, 60}


@pytest.mark.parametrize("stride", [401, pytest.param(3, marks=slow)])
@pytest.mark.parametrize(
    ("fixture", "pattern"),
    [
        ("checkpoint-1-checksums", ".metadata"),
        ("checkpoint-1-checksums", "*/*"),
        ("checkpoint-1", "*/*"),
    ],
)
def test_a_flipped_byte_is_harmless_or_changes_nothing(tmp_path, fixture, pattern, stride):
    def load():
        model, optimizer = filled(-1)
        try:
            extra = tshard.load_checkpoint(tmp_path, model, optimizer)
        except tshard.CheckpointError:
            assert model.weight.eq(-1).all() and not optimizer.state
            return None
        state = optimizer.state_dict()
        return repr((extra, model.weight.tolist(), state["state"], state["param_groups"]))

    shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    expected, found = load(), set()
    for file in tmp_path.glob(pattern):
        content = file.read_bytes()
        for at in range(0, len(content), stride):
            file.write_bytes(content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :])
            found.add(load())
        file.write_bytes(content)
    assert "[10.0, 11.0]" in expected and found | {expected} == {expected, None}


def test_a_record_that_claims_to_be_a_folder_is_refused(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint-1", tmp_path, dirs_exist_ok=True)
    file = max(tmp_path.glob("*/*.distcp"), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[content.rindex(b"archive/data/0") - 8] ^= 0x10  # In the zip directory's attributes.
    file.write_bytes(content)
    with pytest.raises(tshard.CheckpointError, match="data/0 is not a plain file"):
        tshard.load_checkpoint(tmp_path, *filled(0))
