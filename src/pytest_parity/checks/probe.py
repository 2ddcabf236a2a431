"""Tries other inputs than the given one, and bisects the smallest on which the sides differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..backends.protocol import Capability
from ..errors import UsageError
from ..inputs.fields import Given
from ..inputs.literals import as_arguments
from ..inputs.variations import Variation
from ..phrases import count
from ..results import Check
from ..sides.inputs import Inputs
from ..sides.recordings.archive import NO_ARCHIVE
from ..sides.recordings.scopes import Unavailable, off_the_record
from ..sides.sameness import sameness
from ..sides.side import Side, leaving_no_trace
from ..verdict.gaps import Gap
from ..verdict.kinds import GapKind
from .bisect import bisect
from .compare import Criteria
from .probing.attempts import GIVEN, NAME, ProbeAttempt, ProbeAttempts
from .probing.kept_probes import kept_probes, replayed_probes
from .probing.search import InputSearch
from .searching.unreached import settings_differ

AS_RECORDED = "the inputs are those that were recorded, with samples and sums of large outputs"
LESS_MEMORY = "free some, or start from a smaller input"


def probe(
    reference: Side,
    candidate: Side,
    criteria: Criteria,
    budget: int,
    is_wanted: Callable[[Variation], bool] = bool,
    padding_side: str | None = None,
) -> Check:
    """`is_wanted` may rule out a variation, by `padding_side` or by what a side declares."""
    given = Given.of(reference.inputs, criteria.mask)
    given.require_some()
    if Capability.RERUN not in reference.can & candidate.can:
        raise UsageError("a dump of tensors holds one input, so it cannot be probed; use bisect")
    attempts = ProbeAttempts(reference, candidate, criteria, given, budget)
    search, label = InputSearch(attempts), ("probes", padding_side)
    with leaving_no_trace(reference, candidate):
        attempts[None]  # the test's own input. What follows depends on the candidate
        with off_the_record():
            try:
                search.run(is_wanted)
            except Unavailable:
                return _on_kept_inputs(attempts, label)
            check = _passed_search(search) if search.agrees else _placed(search)
            reference.archive.keep(label, lambda: _as_plain_data(search))
    return check


def _passed_search(search: InputSearch) -> Check:
    return _passed(search.attempts, list(search.attempts.made.values()), search.gaps())


def _passed(attempts: ProbeAttempts, made: Sequence[ProbeAttempt], gaps: Sequence[Gap]) -> Check:
    """With a row for each input: that of its outputs which came closest to the limit."""
    checks, rows, longest = [], [], 0
    for attempt in made:
        if attempt.outcome != "agrees" or attempt.check is None:
            continue
        checks.append(attempt.check)
        closest = max(attempt.check.rows, key=lambda row: row.used or 0)
        rows.append(replace(closest, path=attempt.tried.input, masked=0))
        longest = max(longest, attempt.tokens)
    return replace(
        checks[0],
        kind=NAME,
        rows=tuple(rows),
        tried=tuple(attempt.tried for attempt in made),
        notes=(*checks[0].notes, *sameness(*attempts.sides)),
        _unjudged=(*gaps, *settings_differ(*attempts.sides), *_of_every_input(checks)),
        _longest=longest,
    )


def _of_every_input(checks: list[Check]) -> list[Gap]:
    """The first input's gaps, but that outputs are blank only if they are on every input."""
    blank = Gap(GapKind.BLANK)
    is_always_blank = all(blank in check._unjudged for check in checks)
    return [gap for gap in checks[0]._unjudged if is_always_blank or gap != blank]


def _placed(search: InputSearch) -> Check:
    attempts = search.attempts
    variation, trigger = search.smallest()
    attempt, inputs = attempts[variation], attempts.inputs(variation)
    if attempt.outcome == "out of memory" or attempt.check is None:
        raise UsageError(f"{attempt.tried.why} ran out of memory on {GIVEN}; {LESS_MEMORY}")
    reference, candidate = attempts.sides_on(variation)
    criteria = replace(attempts.criteria, mask=attempt.mask)
    with suppress(Unavailable):
        inside = bisect(reference.with_archive(NO_ARCHIVE), candidate, criteria, None)
        if not inside.ok:
            attempt = replace(attempt, check=inside)
    return _failed(attempt, inputs, trigger, list(attempts.made.values()))


def _failed(
    attempt: ProbeAttempt, inputs: Inputs, trigger: str, made: Sequence[ProbeAttempt]
) -> Check:
    assert attempt.check is not None
    has_no_mask = isinstance(attempt.mask, dict) and not attempt.mask
    mask = None if has_no_mask else attempt.mask
    is_given = attempt.tried.input == GIVEN
    return replace(
        attempt.check,
        name=NAME,
        kind=NAME,
        trigger=trigger,
        tried=tuple(attempt.tried for attempt in made),
        inputs=inputs.as_given(),
        mask=mask,
        keep="" if is_given else as_arguments(inputs, mask),
    )


def _as_plain_data(search: InputSearch) -> dict[str, Any] | None:
    """For a recording. None if the given input left nothing to be tried."""
    if not search.agrees:
        search.run_past_differences()
        if not search.planned:
            return None
    tried = [variation for variation in search.planned if variation in search.attempts.made]
    gaps = [gap.as_json() for gap in search.gaps()]
    return {"probes": kept_probes(search.attempts, tried), "gaps": gaps}


def _on_kept_inputs(attempts: ProbeAttempts, label: Any) -> Check:
    """The reference can be given no new input, so the candidate is given those that it was."""
    reference, candidate = attempts.unlimited
    made = [attempts[None]]
    if made[0].outcome != "agrees":
        return _failed(made[0], reference.inputs, f"differs on {GIVEN}", made)
    kept = None
    with suppress(Unavailable):
        kept = reference.archive.kept(label)
    if kept is None:
        return _passed(attempts, made, [Gap(GapKind.RECORDING, facts=("other inputs",))])
    left_out = 0
    for attempt, inputs in replayed_probes(reference, candidate, attempts.criteria, kept["probes"]):
        if inputs is None and attempt.was_judged:
            left_out += 1
            continue
        made.append(attempt)
        if inputs is not None and attempt.outcome == "differs":
            return _failed(attempt, inputs, f"differs with {attempt.tried.input}", made)
    gaps = [Gap.from_json(gap) for gap in kept["gaps"]]
    if left_out:
        lacking = f"{count(left_out, 'input')} that did not fit in parity_record_mb"
        gaps.append(Gap(GapKind.RECORDING, facts=(lacking,)))
    check = _passed(attempts, made, gaps)
    return replace(check, notes=(*check.notes, AS_RECORDED))
