"""Which tests are parity tests, and which of them run."""

from __future__ import annotations

import pytest

from .fixture_checks import FIXTURE_CHECKS
from .options import enabled

SKIPPED = "a parity test: run it with --parity"


def is_parity_test(item: pytest.Item) -> bool:
    if item.get_closest_marker("parity") or FIXTURE_CHECKS in item.stash:
        return True
    # The name alone will not do: a serial port's tests have a parameter or fixture called parity.
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    definitions = fixtures.get("parity")
    if not definitions:
        return False
    nearest = definitions[-1].func
    return getattr(nearest, "__module__", "") == f"{__package__}.fixtures"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not enabled(config):
        for item in items:
            if item.get_closest_marker("parity"):
                item.add_marker(pytest.mark.skip(reason=SKIPPED))
    elif config.getoption("parity_only"):
        config.hook.pytest_deselected(items=[item for item in items if not is_parity_test(item)])
        items[:] = filter(is_parity_test, items)
