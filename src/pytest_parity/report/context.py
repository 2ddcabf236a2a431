"""What follows a failure in its report: how the two sides were set up, and what agrees."""

from __future__ import annotations

from collections.abc import Sequence

from ..results import Check, Setup
from .gaps import with_accepted
from .words import joined, printable, wrap

NAMES_SHOWN = 6
# By the name of a check: what agrees if it passes.
_COMPARED = {
    "weights": "weights",
    "tokenizers": "tokenizers",
    "special tokens": "special tokens",
    "processor": "processors",
    "settings": "settings",
    "gradients": "gradients",
}


def setups(checks: Sequence[Check]) -> list[str]:
    """A line for each side's options and versions, where the other side's differ."""
    lines = []
    for setup in dict.fromkeys(setup for check in checks for setup in check.setups):
        lines += wrap(f"  the {setup.side} runs with ", described(setup), "    ")
    return lines


def described(setup: Setup) -> str:
    return ", ".join([*(f"{name}={value}" for name, value in setup.options), *setup.versions])


def what_agrees(checks: Sequence[Check]) -> list[str]:
    """The checks that passed beside a failure, in one sentence."""
    passed = [check for check in checks if check.ok]
    not_passed = {check.name for check in checks if not check.ok}
    things, others = [], []
    for check in passed:
        is_the_users = check.kind in ("stage", "compare")
        name = f"'{printable(check.name)}'" if is_the_users or " " in check.name else check.name
        if check.name in not_passed:
            others.append(f"another {name}")
        elif check.name in _COMPARED and not is_the_users:
            things.append(_COMPARED[check.name])
        else:
            others.append(name)

    clauses = []
    if things:
        clauses.append(f"{joined(list(dict.fromkeys(things)))} agree")
    if others:
        names = list(dict.fromkeys(others))
        if len(names) > NAMES_SHOWN:
            names[NAMES_SHOWN - 1 :] = [f"{len(names) - NAMES_SHOWN + 1} more"]
        clauses.append(f"{joined(names)} {'passes' if len(names) == 1 else 'pass'}")
    accepted = with_accepted([gap for check in passed for gap in check.gaps])
    return wrap("  ", "; ".join(clauses) + accepted, "    ")
