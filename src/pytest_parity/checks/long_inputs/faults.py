"""From a far length at which two sides differ to the first one, and the setting at fault."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace

from ...backends.protocol import Capability
from ...core.settings import (
    Length,
    SettingDifference,
    counterparts,
    differences,
    lone_fields,
    thresholds,
)
from ...inputs.shrinking import boundary, size_between
from ...phrases import listed
from ...results import Check, Finding
from ...sides.recordings.scopes import Unavailable
from ...verdict.causes import Cause
from ..examining.examination import Examination
from .far_runs import FarRun, judged_at
from .ways import Way

_OF_A_ROPE = re.compile(r"rope|rotary|max_position")
_OF_A_WINDOW = re.compile(r"window|attention_chunk|layer_types")
# Each is a run of the candidate.
MAX_REPAIRS = 3


def placed(
    examination: Examination, way: Way, named: list[Length], good: int, run: FarRun, check: Check
) -> Check:
    """`good` is a length at which the two agree, and `run` a longer one whose `check` differs."""
    good, bad = _narrowed(examination, way, named, good, run.length)
    crossed = _crossed(named, good, bad)
    trigger = _trigger(good, bad, crossed)
    findings = check.findings
    if not any(finding._raised for finding in findings):
        findings = (_explained(findings[0], examination, run, crossed), *findings[1:])
    note = f"the figures are for {way.described(run.length)}"
    return replace(
        check, kind="probe", trigger=trigger, findings=findings, notes=(*check.notes, note)
    )


def _crossed(named: list[Length], good: int, bad: int) -> Length | None:
    between = [length for length in named if good <= length.value <= bad]
    # A dynamic rope changes by degrees, so just past its length rounding may hide that.
    ropes = [length for length in named if not length.window and bad / 2 <= length.value <= bad]
    return next(iter(between + ropes), None)


def _trigger(good: int, bad: int, crossed: Length | None) -> str:
    where = ""
    if crossed:
        good = min(good, crossed.value)
        where = f", where {crossed.name} is {crossed.value:,}"
    if bad == good + 1:
        return boundary(good, bad, "token") + where
    return f"agrees at {good:,} tokens, differs at {bad:,}{where}"


def _narrowed(
    examination: Examination, way: Way, named: list[Length], good: int, bad: int
) -> tuple[int, int]:
    while bad - good > 1:
        length = size_between(good, bad, named)
        judged = judged_at(examination, way, length, is_kept=False)
        if judged is None:  # as on a replay
            break
        _, check = judged
        if check.differs:
            bad = length
        else:
            good = length
    return good, bad


def _explained(
    finding: Finding, examination: Examination, run: FarRun, crossed: Length | None
) -> Finding:
    differing = _differing_settings(examination)
    likely = [setting for setting in differing if _cause(setting.name) != "setting"]
    others = [setting for setting in differing if setting not in likely]
    for suspect in (likely + others)[:MAX_REPAIRS]:
        if setting := _repair(suspect, examination, run):
            message = (
                f"{setting[0]} is {suspect.cand!r}, and the outputs agree with {suspect.ref!r}"
            )
            cause = _cause(suspect.name)
            return replace(finding, cause=cause, confirmed=True, message=message, setting=setting)
    if likely:
        message = f"the configs differ in {listed([str(setting) for setting in likely], 3)}"
        return replace(finding, cause=_cause(likely[0].name), confirmed=False, message=message)
    if crossed:
        message = _not_alike(crossed, examination)
        cause = "mask" if crossed.window else "rope"
        return replace(finding, cause=cause, confirmed=False, message=message)
    return finding


def _differing_settings(examination: Examination) -> list[SettingDifference]:
    """Two libraries have other fields, so there one that a side lacks says nothing."""
    ref, cand = (model.interface for model in examination.pair.models)
    differing = differences(ref.settings, cand.settings)
    if ref.library == cand.library:
        differing += lone_fields(ref.settings, cand.settings)
    return differing


def _not_alike(crossed: Length, examination: Examination) -> str:
    setting = f"{crossed.name}={crossed.value:,}"
    stating = [
        model.label
        for model in examination.pair.models
        if crossed.value in (length.value for length in thresholds(model.interface.settings, ()))
    ]
    if len(stating) == 1:
        return f"only the {stating[0]} states a change at {setting}"
    return f"one side does not act on {setting} as the other does"


def _cause(setting_name: str) -> Cause:
    if _OF_A_WINDOW.search(setting_name):
        return "mask"
    return "rope" if _OF_A_ROPE.search(setting_name) else "setting"


def _repair(
    suspect: SettingDifference, examination: Examination, run: FarRun
) -> tuple[str, object] | None:
    """The candidate's field and the reference's value, if that makes the two agree."""
    ref, cand = (model.interface.settings for model in examination.pair.models)
    name = counterparts(ref, cand).get(suspect.name, suspect.name)
    candidate = run.sides[1]
    if name not in cand or Capability.CONFIG not in candidate.can:
        return None
    rebuilt = candidate.models[0].reconfigured(name, suspect.ref)
    with suppress(Unavailable):
        if rebuilt is not None and run.agrees_with(candidate.with_model(rebuilt)):
            return name, suspect.ref
    return None
