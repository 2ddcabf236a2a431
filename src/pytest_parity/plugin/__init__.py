"""The pytest plugin. It loads in every run, so it imports nothing heavy until a test needs it."""

import pytest

from .fixtures import candidate_model, parity, reference_model
from .options import MARKER, pytest_addoption
from .recordings import pytest_collection_modifyitems_for_recordings
from .running import (
    pytest_runtest_call,
    pytest_runtest_makereport_for_unittest,
    pytest_runtest_setup,
    pytest_runtest_teardown,
)
from .selection import pytest_collection_modifyitems
from .sending import pytest_runtest_makereport
from .subtests import pytest_runtest_makereport_for_subtests
from .summary import Summary
from .tracebacks import pytest_runtest_makereport_for_tracebacks

__all__ = [
    "candidate_model",
    "parity",
    "pytest_addoption",
    "pytest_collection_modifyitems",
    "pytest_collection_modifyitems_for_recordings",
    "pytest_configure",
    "pytest_runtest_call",
    "pytest_runtest_makereport",
    "pytest_runtest_makereport_for_subtests",
    "pytest_runtest_makereport_for_tracebacks",
    "pytest_runtest_makereport_for_unittest",
    "pytest_runtest_setup",
    "pytest_runtest_teardown",
    "reference_model",
]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", MARKER)
    if not hasattr(config, "workerinput"):  # under xdist, only the controller reports
        summary = Summary(config)
        config.pluginmanager.register(summary, "parity-summary")
        config.pluginmanager.register(summary.reports, "parity-reports")
