"""`tshard doctor --full` on CPU ranks, and what the doctor says about torch and NCCL."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tshard.comm.collectives import Channel
from tshard.tools import bandwidth, doctor, doctor_ranks, techniques
from tshard.tools.cli import main

BY_NAME = {technique.name: technique for technique in techniques.TECHNIQUES}
FULL = ["doctor", "--full", "--device", "cpu"]


def marked(output, mark):
    """The details of the rows that have this mark, by name."""
    return dict(re.findall(rf"^  {mark:4}  (\S.*?)  +(.*)$", output, re.MULTILINE))


def test_every_technique_passes_or_says_that_it_did_not_run(capsys):
    assert main(FULL) == 0
    output = capsys.readouterr().out
    passed = {name for name, detail in marked(output, "").items() if "equals one device" in detail}
    assert passed == BY_NAME.keys() - {"captured (CUDA graph)"}
    skipped = marked(output, "SKIP")
    gpu_only = {"captured (CUDA graph)", "offload's streams", "share of a copy's bandwidth"}
    assert skipped.keys() >= gpu_only and all("not run" in text for text in skipped.values())
    assert "% of a copy" not in output and "All checks passed" not in output


def with_a_fault(technique, collective):
    """The technique on a machine where this collective loses half of what rank 1 sends."""

    def step(mesh):
        real = getattr(Channel, collective)

        def faulty(channel, *buffers):
            sent = buffers[0] if collective == "all_reduce" else buffers[1]
            if mesh.get_rank() == 1 and sent.is_floating_point():
                sent.view(-1)[sent.numel() // 2 :] = 0
            return real(channel, *buffers)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Channel, collective, faulty)
            return technique.step(mesh)

    return technique._replace(step=step)


@pytest.mark.parametrize(
    ("name", "collective"),
    [
        ("data parallel (DDP)", "all_reduce"),
        ("fully sharded, 16 bits", "all_gather"),
        ("expert parallel (MoE)", "all_to_all"),
        ("context parallel (all-gather)", "all_to_all"),
    ],
)
def test_a_faulty_collective_is_caught(name, collective, capsys, monkeypatch):
    steps = [with_a_fault(BY_NAME[name], collective), BY_NAME["tensor parallel"]]
    monkeypatch.setattr(doctor, "TECHNIQUES", steps)
    assert main(FULL) == 1
    output = capsys.readouterr().out
    failed = marked(output, "FAIL")
    assert failed.keys() == {name} and "differs from one device's" in failed[name]
    assert "equals one device" in marked(output, "")["tensor parallel"]


@pytest.mark.parametrize("wrong", [float("nan"), 1.01])
def test_one_wrong_value_is_a_mismatch(wrong):
    pairs = {"the loss": (torch.tensor([0.0, wrong]), torch.tensor([0.0, 1.0]))}
    with pytest.raises(AssertionError, match="the loss differs"):
        techniques.Technique("any", lambda mesh: pairs).check(None)


def test_nothing_runs_on_ranks_that_cannot_communicate(capsys, monkeypatch):
    def no_ranks(*args, **kwargs):
        raise RuntimeError("Connection refused")

    monkeypatch.setattr(doctor_ranks, "simulate", no_ranks)
    assert main(FULL) == 1
    output = capsys.readouterr().out
    assert marked(output, "FAIL").keys() == {"gloo"} and "every technique" in marked(output, "SKIP")


def test_the_interpreter_is_not_timed(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert bandwidth.shares_of_a_copy(torch.device("cuda")) == {}


def test_full_refuses_a_gpu_index(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert main(["doctor", "--full", "--device", "cuda:1"]) == 2
    assert "CUDA_VISIBLE_DEVICES" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("version", "words", "fails"),
    [
        ("2.9.1+cu128", "older than", True),
        ("2.11.0", "in", False),
        ("2.16.3+cpu", "in", False),
        ("2.17.0.dev20270101", "newer than", False),
        ("3.0.0a0+git1234", "newer than", False),
    ],
)
def test_torch_is_placed_against_the_tested_range(version, words, fails, monkeypatch):
    monkeypatch.setattr(doctor, "TESTED_TORCH", ("2.11", "2.16"))
    finding = doctor._torch_version(version)
    assert f"{version}, {words} the tested range, 2.11 to 2.16" in finding.detail
    assert bool(finding.remedy) == fails


def test_the_tested_range_starts_at_the_torch_that_the_wheel_asks_for():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'"torch>={doctor.TESTED_TORCH[0]}"' in project


@pytest.mark.parametrize("name", ["NCCL_LAUNCH_ORDER_IMPLICIT", "TSHARD_ONE_GROUP"])
def test_nccl_shows_the_communicator_settings(name, monkeypatch):
    def shown(device_type):
        return [each.detail for each in doctor._settings(device_type) if each.name == name]

    monkeypatch.delenv(name, raising=False)
    assert shown("cpu") == [] and shown("cuda")[0].startswith("not set: ")
    monkeypatch.setenv(name, "1")
    assert [detail[:3] for detail in shown("cuda")] == ["1: "]


def torchrun(*arguments, ranks=2, **variables):
    launch = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    )
    return subprocess.run(
        [sys.executable, *launch.split(), *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.slow
def test_three_ranks_of_torchrun():
    done = torchrun("-m", "tshard", *FULL, ranks=3)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("equals one device") == len(BY_NAME) - 1


@pytest.mark.slow
def test_kernels_in_the_interpreter_are_labelled():
    interpreter = {"TRITON_INTERPRET": "1", "TSHARD_KERNELS": "triton"}
    done = torchrun("-m", "tshard", "doctor", "--device", "cpu", ranks=1, **interpreter)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("equals its twin, in the interpreter") == 19


# Only rank 1 gathers wrong weights. The script exits with 0, or torchrun would stop the other rank.
ONE_BAD_RANK = """
import os, sys
import tshard
from tshard.tools import cli, doctor

doctor.TECHNIQUES = doctor.TECHNIQUES[1:2]
rank, gather = os.environ["RANK"], tshard.ShardedTensor.full_tensor


def faulty_gather(x):
    whole = gather(x)
    return whole.flip(0) if rank == "1" and x.ndim == 1 else whole


tshard.ShardedTensor.full_tensor = faulty_gather
status = cli.main(sys.argv[1:])
os.write(1, f"rank {rank} returns {status}\\n".encode())
"""


@pytest.mark.slow
def test_a_mismatch_on_one_rank_fails_every_rank(tmp_path):
    (tmp_path / "faulty.py").write_text(ONE_BAD_RANK)
    output = torchrun(tmp_path / "faulty.py", *FULL).stdout
    assert marked(output, "FAIL")["fully sharded (FSDP)"].startswith("on rank 1, AssertionError")
    assert "rank 0 returns 1" in output and "rank 1 returns 1" in output
    assert output.count("Checks that failed: 1.") == 1
