"""The pytest plugin for the `distributed` marker, which runs a test on local ranks.

Pytest loads it in every project, so it lies outside the package, and imports tshard and torch only
once a test has the marker.
"""

from __future__ import annotations

from types import ModuleType

import pytest

USAGE = "distributed(*mesh_shapes, names=None, env=None, timeout=180)"


def _runner() -> ModuleType:
    from tshard.tools import distributed_tests

    return distributed_tests


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tshard")
    group.addoption(
        "--tshard-device",
        choices=["cpu", "cuda"],
        help="device of distributed tests (default: cuda if every rank gets a GPU)",
    )
    group.addoption(
        "--tshard-share-gpu", action="store_true", help="let several ranks use one GPU (untried)"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{USAGE}: run on local ranks, once per mesh shape.")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("distributed"):
        _runner().parametrize(metafunc, USAGE)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("distributed"):
        _runner().require_function(item)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    if not pyfuncitem.get_closest_marker("distributed"):
        return None
    has_run: bool | None = _runner().call_on_ranks(pyfuncitem)
    return has_run
