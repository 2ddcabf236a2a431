"""Which tests are parity tests, and which of them run."""

from __future__ import annotations

import pytest

from .attempt import ATTEMPT
from .options import enabled

SKIPPED = "a parity test: run it with --parity"


def is_parity_test(item: pytest.Item) -> bool:
    if item.get_closest_marker("parity") or ATTEMPT in item.stash:
        return True
    # The name alone will not do: a serial port's tests have a parameter or fixture called parity.
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    homes = [getattr(each.func, "__module__", "") for each in fixtures.get("parity", ())]
    return bool(homes) and homes[-1] == f"{__package__}.fixtures"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not enabled(config):
        for item in items:
            if item.get_closest_marker("parity"):
                item.add_marker(pytest.mark.skip(reason=SKIPPED))
    elif config.getoption("parity_only"):
        config.hook.pytest_deselected(items=[i for i in items if not is_parity_test(i)])
        items[:] = filter(is_parity_test, items)
