"""All that `make test-gpu`, `make bench`, the demo and the doctor run on GPUs, without values."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tshard.tools.techniques import TECHNIQUES

ROOT = Path(__file__).parents[2]
NO_VALUES = ROOT / "tests/cuda/no_values"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"

# Expert parallel sizes its buffers by token counts that it reads from the device, where the double
# has garbage. With this start-up file, every rank sends 4 tokens to every other.
WITH_TOKEN_COUNTS = f"""
import runpy, sys, torch

runpy.run_path({str(NO_VALUES / "sitecustomize.py")!r})
tolist = torch.Tensor.tolist

def counts_or_values(tensor):
    values = tolist(tensor)
    is_routing = sys._getframe(1).f_code.co_name == "route"
    return [[4] * len(row) for row in values] if is_routing else values

torch.Tensor.tolist = counts_or_values
"""


def run(*arguments, gpus, folder, is_brief=False, start_up=NO_VALUES):
    """In a folder of its own, so that no report of the double is taken for a GPU's."""
    for name in ("bench", "examples", "pyproject.toml", "tests"):
        (folder / name).symlink_to(ROOT / name)
    variables = {
        "DOUBLE_GPUS": str(gpus),
        "PYTHONPATH": str(start_up),
        "PYTEST_ADDOPTS": "-m 'not slow and not reads_values' -p no:benchmark",
    }
    if is_brief:
        variables["PYTEST_ADDOPTS"] += " -k 'not mesh3 and not mesh2x2' -p first_cases"
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout


@pytest.mark.parametrize(
    ("suite", "gpus", "is_brief"),
    [
        ("tests", 1, True),
        pytest.param("benchmarks", 2, True, marks=pytest.mark.slow),
        pytest.param("tests", 8, False, marks=pytest.mark.slow),
        pytest.param("benchmarks", 2, False, marks=pytest.mark.slow),
    ],
)
def test_every_part_runs(suite, gpus, is_brief, tmp_path):
    options = ["--patience", "10", *["--brief"] * is_brief]
    run("bench/run.py", suite, *options, gpus=gpus, folder=tmp_path, is_brief=is_brief)
    report = (tmp_path / "reports" / f"{suite}.md").read_text()
    verdicts = re.findall(r"^## \w+: (.*?)(?: after \d+ s)?$", report, re.MULTILINE)
    assert len(verdicts) >= 3 and set(verdicts) <= {"passed", "missed a target"}, report


@pytest.mark.parametrize(
    ("launch", "gpus", "ranks"),
    [
        ("", 1, "2 local ranks that share one GPU"),
        pytest.param(TORCHRUN, 2, "2 cuda ranks of torchrun", marks=pytest.mark.slow),
        pytest.param("", 4, "4 local cuda ranks", marks=pytest.mark.slow),
    ],
    ids=["one-gpu", "torchrun", "four-gpus"],
)
def test_the_full_doctor_leaves_nothing_out(launch, gpus, ranks, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITH_TOKEN_COUNTS)
    command = f"{launch} -m tshard doctor --full".split()
    output = run(*command, gpus=gpus, folder=tmp_path, start_up=tmp_path)
    assert output.endswith("All checks passed.\n"), output
    assert f"Techniques on {ranks}" in output and "NCCL_LAUNCH_ORDER_IMPLICIT" in output
    assert output.count("equals one device") == len(TECHNIQUES)
    assert output.count("of a copy's bandwidth") == output.count("equals its twin") == 19


def test_one_gpu_is_not_silently_swapped_for_the_cpu(tmp_path, capfd):
    run("bench/end_to_end.py", gpus=1, folder=tmp_path)
    assert "2 CUDA ranks need a GPU each" in capfd.readouterr().err


@pytest.mark.parametrize("options", [["--random"], pytest.param([], marks=pytest.mark.slow)])
def test_the_demo_runs_to_its_end(options, tmp_path):
    output = run(*TORCHRUN.split(), "examples/gpt2.py", *options, gpus=2, folder=tmp_path)
    assert "2 ranks on cuda" in output and re.search(r"per step: .*\d+ all_reduce", output)
