"""The pytest plugin. It loads in every run, so it imports nothing heavy until a test needs it."""

from .fixtures import candidate_model, parity, reference_model
from .options import pytest_addoption
from .recordings import pytest_collection_modifyitems_for_recordings
from .running import (
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_runtest_call,
    pytest_runtest_makereport,
)

__all__ = [
    "candidate_model",
    "parity",
    "pytest_addoption",
    "pytest_collection_modifyitems",
    "pytest_collection_modifyitems_for_recordings",
    "pytest_configure",
    "pytest_runtest_call",
    "pytest_runtest_makereport",
    "reference_model",
]
