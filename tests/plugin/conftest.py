import numpy.random  # noqa: F401  (pytester unloads what a run imports, and numpy loads only once)
import pytest


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest on a test file, with no other plugin. Only xdist needs a process of its own."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def run_pytest(source, *flags, xdist=False):
        pytester.makepyfile(test_port=source)
        flags = ("-p", "pytest_parity.plugin", "-p", "no:cacheprovider", *flags)
        if xdist:
            return pytester.runpytest_subprocess("-p", "xdist.plugin", "-n", "2", *flags)
        return pytester.runpytest_inprocess(*flags)

    return run_pytest
