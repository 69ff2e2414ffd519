"""Triton decides at import whether it interprets, so the value tests run again in a child."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tshard.kernels import backend

HERE = Path(__file__).parent
QUICK = "test_selfcheck or test_move or test_attention or test_embedding"


@pytest.mark.skipif(not backend.has_triton(), reason="Triton has no wheel for this platform")
@pytest.mark.skipif(backend.interpreting(), reason="this process interprets already")
@pytest.mark.parametrize(
    "files", [QUICK, pytest.param(f"not ({QUICK})", marks=pytest.mark.slow)], ids=["some", "others"]
)
def test_the_kernels_pass_the_value_tests_in_the_interpreter(files):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, str(HERE), "-k", f"cpu-triton and not test_twin and ({files})"],
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
