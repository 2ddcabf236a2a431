"""Settings and fixtures for every suite in the repository."""

import gc
import os
from pathlib import Path

import pytest

ENVIRONMENTS = Path(__file__).parent / ".envs"

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Four frameworks leave millions of objects, and each full collection goes through them all.
gc.set_threshold(20_000, 20, 50)


@pytest.fixture(scope="session")
def program():
    """Finds a program in an environment that the Makefile builds: `program("py38", "python")`."""

    def find(environment, name="python"):
        path = ENVIRONMENTS / environment / "bin" / name
        if not path.exists():
            pytest.fail(f"{path} is missing; build it with `make install`", pytrace=False)
        return str(path)

    return find
