import re
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# The entry point has this same name, so an installed tshard does not register the plugin twice.
pytest_plugins = ["tshard_pytest"]

# Ranks load this file too. They must all draw the same examples, however slow one of them is.
settings.register_profile(
    "tshard", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("tshard")


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text(encoding="utf-8").splitlines()
    slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


def pytest_addoption(parser):
    parser.addoption(
        "--collectives",
        choices=["late", "early"],
        help="run distributed tests with the unkind collectives of tests/unkind.py",
    )


@pytest.fixture(autouse=True)
def collectives_as_asked(request, monkeypatch):
    if mode := request.config.getoption("--collectives"):
        from tests.unkind import run_unkindly
        from tshard.tools import distributed_tests

        def run_on_mesh(test, *args, usual=distributed_tests.run_on_mesh, **kwargs):
            return usual(partial(run_unkindly, mode, test), *args, **kwargs)

        monkeypatch.setattr(distributed_tests, "run_on_mesh", run_on_mesh)
