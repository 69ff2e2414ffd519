"""Random programs give what plain torch does: eagerly, compiled and lowered."""

import pytest

from tests.programs import run_compiled, run_eagerly, run_lowered

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = {run_eagerly: 60, run_compiled: 5, run_lowered: 12}
LONG = {run_eagerly: 700, run_compiled: 60, run_lowered: 200}


def run_programs(run, mesh, first, count):
    compared = [run(seed * 100 + mesh.size(), mesh) for seed in range(first, first + count)]
    assert sum(compared) > 0.6 * count


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize("run", QUICK, ids=lambda run: run.__name__)
def test_random_programs_agree(mesh, run):
    run_programs(run, mesh, 0, QUICK[run])


@pytest.mark.slow
@pytest.mark.distributed(2, 3, (2, 2), timeout=1800)
@pytest.mark.parametrize("run", LONG, ids=lambda run: run.__name__)
@pytest.mark.parametrize("batch", range(1, 6))
def test_many_random_programs_agree(mesh, run, batch):
    run_programs(run, mesh, 1000 * batch, LONG[run])
