"""All that `make test-gpu`, `make bench` and `make demo` run on a GPU host, without the values."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*arguments, gpus, folder, is_brief=False):
    """In a folder of its own, so that no report of the double is taken for a GPU's."""
    for name in ("bench", "examples", "pyproject.toml", "tests"):
        (folder / name).symlink_to(ROOT / name)
    variables = {
        "DOUBLE_GPUS": str(gpus),
        "PYTHONPATH": str(ROOT / "tests/cuda/no_values"),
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
        ("benchmarks", 2, True),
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


def test_one_gpu_is_not_silently_swapped_for_the_cpu(tmp_path, capfd):
    run("bench/end_to_end.py", gpus=1, folder=tmp_path)
    assert "2 CUDA ranks need a GPU each" in capfd.readouterr().err


@pytest.mark.parametrize("options", [["--random"], pytest.param([], marks=pytest.mark.slow)])
def test_the_demo_runs_to_its_end(options, tmp_path):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    output = run(*launch.split(), "examples/gpt2.py", *options, gpus=2, folder=tmp_path)
    assert "2 ranks on cuda" in output and re.search(r"per step: .*\d+ all_reduce", output)
