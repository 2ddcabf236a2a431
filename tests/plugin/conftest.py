import importlib
import sys
from pathlib import Path

import numpy.random  # noqa: F401  (pytester unloads what a run imports, and numpy loads only once)
import pytest

import pytest_parity
from pytest_parity import backends


@pytest.fixture(scope="module", autouse=True)
def whole_package():
    """Were a part of it unloaded after a run, the next would have two copies of some classes."""
    root = Path(pytest_parity.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        in_a_worker = parts[:2] == ("backends", "gguf")
        if parts[-1] != "__main__" and not in_a_worker:
            importlib.import_module(".".join([root.name, *parts]).removesuffix(".__init__"))
    backends.declared()


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest on a test file, with no other plugin. Only xdist needs a process of its own."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a file may be edited within a second
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def run_pytest(source, *flags, xdist=False):
        pytester.makepyfile(test_port=source)
        # The plugin for unraisable exceptions collects garbage, which is slow beside a framework.
        off = ("-p", "no:cacheprovider", "-p", "no:unraisableexception")
        flags = ("-p", "pytest_parity.plugin", *off, *flags)
        if xdist:
            return pytester.runpytest_subprocess("-p", "xdist", "-n", "2", *flags)
        return pytester.runpytest_inprocess(*flags)

    return run_pytest
