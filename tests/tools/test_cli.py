import os
import subprocess
import sys

import pytest
import torch.distributed as dist

from tshard import CostProfile, Link, events
from tshard.comm import mesh as meshes
from tshard.kernels.selfcheck import Result
from tshard.tools import calibrate, doctor, doctor_ranks
from tshard.tools.cli import main


def test_doctor_passes_here(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "equals the plain one" in out and "matmul.scattered_matmul" in out
    assert out.endswith("All checks passed.\n")


def test_doctor_says_what_to_do_about_each_failure(capsys, monkeypatch):
    def no_ranks(*args, **kwargs):
        raise RuntimeError("Connection refused")

    results = [
        Result("good", True, "fine"),
        Result("wrong", False, "AssertionError: Tensor-likes are not close!"),
        Result("unbuilt", False, "RuntimeError: Failed to find C compiler."),
    ]
    monkeypatch.setattr(doctor, "check_all", lambda device: results)
    monkeypatch.setattr(doctor_ranks, "simulate", no_ranks)
    monkeypatch.setenv("TSHARD_PROFILE", "typo")
    monkeypatch.setenv("TSHARD_KERNELS", "fast")
    assert main(["doctor", "--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    advice = {line.split()[1]: lines[i + 1] for i, line in enumerate(lines) if "FAIL" in line}
    expected = {
        "TSHARD_KERNELS": "'triton' or 'torch'",
        "TSHARD_PROFILE": "tshard calibrate",
        "gloo": "loopback",
        "wrong": "TSHARD_KERNELS=torch",
        "unbuilt": "install gcc",
    }
    assert advice.keys() == expected.keys()
    assert all(words in advice[name] for name, words in expected.items())


@pytest.mark.parametrize(
    "argv", [[], ["doctor", "--device", "cuda:99"], ["doctor", "--device", "cuda:x"]]
)
def test_bad_arguments_give_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: tshard" in capsys.readouterr().err


def test_calibrate_needs_torchrun(capsys):
    assert main(["calibrate"]) == 2
    assert "torchrun --nproc-per-node 2 -m tshard calibrate" in capsys.readouterr().err


def test_the_fit_finds_the_link_and_stays_positive():
    link = Link(20e-6, 50e9, {"all_gather": 20e-6, "all_reduce": 150e-6})
    volumes = [1e3, 1e5, 1e7, 1e9]
    timed = [(kind, 0, v, link.seconds(v, kind)) for kind in link.latencies for v in volumes]
    found = calibrate.fit([calibrate.Sample(*each) for each in timed])
    assert found.latencies == pytest.approx(link.latencies)
    assert found.bandwidth == pytest.approx(50e9)
    noise = [calibrate.Sample("all_gather", 0, v, 1 / (9 + i)) for i, v in enumerate(volumes)]
    assert calibrate.fit(noise).seconds(1e9) == pytest.approx(0.1, rel=0.1)


def test_calibrate_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    output = tmp_path / "my cluster.json"
    done = subprocess.run(
        [*torchrun, "-m", "tshard", "calibrate", "--device=cpu", "--largest-mib=1", "-o", output],
        env=os.environ | {"TSHARD_PROFILE": str(output)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("all_reduce") == 4 and "Across hosts: not measured" in done.stdout
    profile = CostProfile.load(output)
    assert f"bandwidth {profile.within_host.bandwidth / 1e9:.3g} GB/s" in done.stdout
    assert profile.across_hosts.latency >= profile.within_host.latency


@pytest.mark.distributed(4)
@pytest.mark.parametrize(
    ("hosts", "groups"), [("abab", {0: [0, 1], 1: [0, 2]}), ("abbb", {0: [0, 1]})]
)
def test_calibrate_times_links_where_the_ranks_are(mesh, hosts, groups, tmp_path, monkeypatch):
    cards = [{"host": host} for host in hosts]
    monkeypatch.setattr(meshes, "_cards_of", lambda ranks: [cards[rank] for rank in ranks])
    monkeypatch.setattr(calibrate, "_TRIALS", 1)
    seen = {}

    def note(traffic):
        if traffic.steps:
            group = traffic.mesh.group(traffic.axes)
            seen[traffic.axes[0]] = dist.get_process_group_ranks(group)

    monkeypatch.setattr(events, "observers", [note])
    assert calibrate.calibrate(mesh.device_type, 1 << 14, tmp_path / "p.json") == 0
    assert dist.get_rank() > 0 or seen == groups
    assert CostProfile.load(tmp_path / "p.json").across_hosts != meshes.CPU.across_hosts
    assert calibrate.calibrate(mesh.device_type, 1 << 14, tmp_path / "no" / "p.json") == 2
    meshes.current_world().meshes.clear()  # They remember the pretended hosts.
