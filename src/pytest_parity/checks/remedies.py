"""Changes to a whole comparison that make its outputs agree: a mask, or a setting."""

from __future__ import annotations

import itertools
import logging
import math
import re
from dataclasses import replace
from typing import Any

from .. import backends
from ..backends.protocol import Capability
from ..core.masks import Masks, select
from ..core.names import pattern
from ..core.relative_error import relative_error
from ..core.tensors import is_inexact
from ..core.thresholds import RELIEVED
from ..diagnose.settings import settings_to_try
from ..localize.search import Result
from ..results import Check, Finding
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side
from ..verdict.causes import Cause
from .batches import paddings
from .compare import Criteria, tensors_of
from .outputs import judge_runs

logger = logging.getLogger(__name__)

# Each is a run of the candidate.
MAX_SETTINGS = 6
MAX_MASKS = 4
_CAUSES: dict[str, Cause] = {r"rope_theta$|freq_base$": "rope", r"norm\w*_eps": "norm-epsilon"}


def in_padding_alone(
    check: Check, reference: Side, candidate: Side, criteria: Criteria
) -> Finding | None:
    failed = [row for row in check.rows if not row.ok]
    if criteria.mask is not None or not failed or not all(row.compared for row in failed):
        return None
    for real in itertools.islice(paddings(reference.inputs), MAX_MASKS):
        if any((row.shape or ())[:2] != real.shape for row in failed):
            continue
        masked = replace(criteria, mask={row.path: real for row in failed})
        if _repaired(check, check.cand, reference, candidate, criteria, masked):
            message = (
                f"only the {(~real).sum():,} padded positions differ; if they do not matter, give "
                "mask=, true at the real ones, as in mask=attention_mask"
            )
            return Finding(failed[0].path or None, failed[0].path or None, "padding", True, message)
    return None


def with_setting(
    reference: Side, candidate: Side, criteria: Criteria, check: Check, result: Result
) -> Check:
    """If one field of the candidate's config repairs the outputs, there is that one fault."""
    model, first = candidate.models[0], check.findings[:1]
    if not first or first[0].candidate is None or check.cand is None:
        return check
    config = model.config() if Capability.CONFIG in model.can else {}
    other = reference.models[0].config() if config and Capability.CONFIG in reference.can else {}
    explained = (diagnosis.explanation for _, diagnosis in result.faults[:1])
    tried = settings_to_try(first[0], next(explained, None), result.found.modules, config, other)

    def repairs(name: str, value: Any) -> bool:
        rebuilt = model.reconfigured(name, value)
        if rebuilt is None:
            return False
        side = candidate.with_model(rebuilt)
        try:
            output = side.run(RunSpec(f"with {name}={value!r}")).output
        except RunError:
            return False
        return _repaired(check, output, reference, side, criteria, criteria)

    for name, value in itertools.islice(tried, MAX_SETTINGS):
        if repairs(name, value):
            if repairs(name, config[name]):  # the fault was put in after the model was built
                break
            logger.debug("%s=%r repairs the outputs", name, value)
            alike = (
                f
                for f in check.findings
                if pattern(str(f.candidate)) == pattern(first[0].candidate)
            )
            findings = (_set(finding, name, config[name], value) for finding in alike)
            return replace(check, findings=tuple(findings))
    return check


def _set(finding: Finding, name: str, wrong: Any, right: Any) -> Finding:
    """The name of a setting that repairs the whole model may say more than one place does."""
    finding = replace(finding, setting=(name, right))
    cause = next((cause for words, cause in _CAUSES.items() if re.search(words, name)), None)
    if cause is None or (finding.confirmed and finding.cause == cause):
        return finding
    message = f"{name} is {wrong!r}, and the outputs agree with {right!r}"
    return replace(finding, cause=cause, confirmed=True, message=message, details=())


def _repaired(
    check: Check, output: Any, reference: Side, candidate: Side, before: Criteria, now: Criteria
) -> bool:
    """The noise is measured only if the error has fallen."""
    if not _error(check.ref, output, now) * RELIEVED < _error(check.ref, check.cand, before):
        return False
    return judge_runs(check.name, check.kind, reference, candidate, check.ref, output, now).ok


def _error(ref: Any, cand: Any, criteria: Criteria) -> float:
    masks, errors = Masks(criteria.mask, ref, [], backends.export), [0.0]
    for path, (a, b) in tensors_of(ref, cand, criteria.ignore).items():
        if a.shape != b.shape:
            return math.inf
        if is_inexact(a.dtype) and is_inexact(b.dtype):
            mask = masks.over(path, a.shape)
            errors.append(relative_error(select(a, mask), select(b, mask)).whole)
    return max(errors)
