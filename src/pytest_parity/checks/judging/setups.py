"""The options and library versions in which two sides differ, which may be why they do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...backends import conventions
from ...backends.protocol import Model
from ...errors import UsageError, WorkerError
from ...results import Check, Setup
from ...sides.proxy import own_function
from ...sides.recordings.scopes import Unavailable, off_the_record
from ...sides.side import Side
from ...sides.specs import options_of

# These say what may be loaded, and change nothing that a model computes.
_OF_TRUST = ("use_safetensors", "trust_remote_code")


@dataclass
class _Known:
    """Of one side. Every value is text, as a report gives it."""

    given: dict[str, str] = field(default_factory=dict)  # to its loader
    seen: dict[str, str] = field(default_factory=dict)  # in the model itself
    versions: list[str] = field(default_factory=list)  # empty if it cannot be asked


def with_setups(checks: Sequence[Check], reference: Side, candidate: Side) -> list[Check]:
    """Only a check that differs gets them, so a pass asks nothing more of its models."""
    if not any(check.differs for check in checks):
        return list(checks)
    ref, cand = _known(reference), _known(candidate)
    both = _unlike(reference.label, ref, cand), _unlike(candidate.label, cand, ref)
    setups = tuple(setup for setup in both if setup.options or setup.versions)
    return [replace(check, setups=setups) if check.differs else check for check in checks]


def _known(side: Side) -> _Known:
    known = _Known()
    for model in side.models:
        known.given.update(options_of(model.native))
        try:
            with off_the_record():
                _ask(model, known)
        except (Unavailable, UsageError, WorkerError):
            continue  # it is a recording, or its interpreter has died
    return known


def _ask(model: Model, known: _Known) -> None:
    native = model.native
    if dtype := model.precision():
        known.seen["dtype"] = dtype
    known.seen.update(own_function(conventions.kernels, native)(native))
    known.versions += own_function(conventions.versions, native)(native)


def _unlike(label: str, side: _Known, other: _Known) -> Setup:
    """What only one side shows of itself is left out, since the other's may be the same."""
    shown_by_both = side.seen.keys() & other.seen.keys()
    options = {
        name: value
        for name, value in side.given.items()
        if name not in (*shown_by_both, *_OF_TRUST) and other.given.get(name) != value
    }
    for name in sorted(shown_by_both):
        if side.seen[name] != other.seen[name]:
            options[name] = side.seen[name]
    versions = []
    if other.versions:
        versions = [version for version in side.versions if version not in other.versions]
    return Setup(label, tuple(options.items()), tuple(dict.fromkeys(versions)))
