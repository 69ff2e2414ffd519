"""The steps of `tshard doctor --full`, each as a test."""

import pytest

from tshard.tools.techniques import TECHNIQUES


def case(technique):
    counts_tokens = "MoE" in technique.name  # It reads each expert's count from the device.
    return pytest.param(
        technique, id=technique.name, marks=[pytest.mark.reads_values] * counts_tokens
    )


@pytest.mark.distributed(2)
@pytest.mark.parametrize("technique", [case(technique) for technique in TECHNIQUES])
def test_a_step_equals_one_device(mesh, technique):
    technique.check(mesh)  # It raises on a mismatch.
