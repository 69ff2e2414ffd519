"""A pytest plugin that keeps only the first case of each test."""

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    first = {}
    for item in items:
        first.setdefault(item.nodeid.partition("[")[0], item)
    items[:] = first.values()
