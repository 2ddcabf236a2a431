"""Each side generates by its own library and settings: greedily, by sampling and with beams.

Both are handed the same made-up logits to choose from, so their tokens must be equal and no tie can
part them. The logits that each model gave along the way are held to a measured limit.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...backends import conventions
from ...backends.generating import BEAMS, GENERATE, GREEDY, SAMPLING, Script
from ...core.deployed import generation_to_copy
from ...inputs.shipped import ShippedModel
from ...inputs.variations import FIRST_PLAIN_ID
from ...phrases import listed
from ...results import Check, Finding
from ...sides.recordings.scopes import Unavailable, off_the_record
from ...sides.side import Side, leaving_no_trace
from ...verdict.causes import Cause
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..decoding.steps import NOT_THE_CACHE
from ..judging.end_to_end import end_to_end
from .examination import Examination
from .pair import Pair
from .prompts import prompt_of
from .uses import UseRun, criteria_for_a_use, side_in_use

# Beams first change places after their second step, and the third reads that cache.
STEPS = {GREEDY: 3, SAMPLING: 3, BEAMS: 4}
FAVOURED = 48
# Greedy search that is steered to one token again and again, where a ban on repeats shows.
REPEATING, REPEATS = "repeating", 12
# A model may treat these tokens otherwise, as it puts a picture in the place of one.
_NAMES_A_TOKEN = re.compile(r"token_(ids?|index)$")
_OTHER_CHOICES = (
    "given the same logits, the two choose otherwise; look at what the candidate's generate does "
    "to the scores, and at its start, end, padding and forced tokens"
)
_BY_SEARCH = {
    GREEDY: "the forward pass agrees, but not as generate calls it; check the positions, the "
    "mask and the other inputs that it prepares for each step, also under padding on the left",
    BEAMS: "greedy search agrees, and beam search does not; check that all of the candidate's "
    "cache and state is reordered when the beams change places",
}


class _Way(NamedTuple):
    name: str
    search: str  # greedy, sampling or beams
    pair: Pair  # whose input is the prompt

    @property
    def title(self) -> str:
        return f"{GENERATE} ({self.name})"


def with_generating(examination: Examination) -> Examination:
    reference, candidate = examination.pair.models
    generates = _generates(candidate)
    try:
        if not _generates(reference):
            return _with_own_beams(examination) if generates else examination
        is_vouched_for = _is_vouched_for(examination)  # asked for any port, so that it is recorded
    except Unavailable:  # a recording from before this step
        if generates and not examination.same_code:
            raise
        return examination
    return _with_each_way(examination, is_needed=generates and not is_vouched_for)


def _generates(model: ShippedModel) -> bool:
    return GENERATE in model.uses


def _is_vouched_for(examination: Examination) -> bool:
    """A library's `generate` is no part of a model's code, so its release must be the same too."""
    reference, candidate = map(_versions, examination.pair.models)
    return examination.same_code and reference == candidate


def _versions(model: ShippedModel) -> list[str]:
    def of_its_libraries() -> list[str]:
        versions = model.function(conventions.versions)(model.model)
        return [version for version in versions if version.startswith(model.interface.library)]

    with off_the_record():
        return model.archive.recall("release that generates", of_its_libraries)


def _with_each_way(examination: Examination, is_needed: bool) -> Examination:
    agreeing, refused = [], []
    for way in _ways(examination):
        if not is_needed:
            _run_of(way, examination, partner=0).keep()
            continue
        check = _run_of(way, examination, partner=1).compared(way.title)
        if check is None:
            refused.append(way.name)
        elif refusal := _refusal_in(check):
            examination = examination.with_gaps(Gap(GapKind.GENERATING, way.name, facts=(refusal,)))
        elif check.differs:
            is_needed = False  # the next would repeat it
            examination = examination.with_check(_explained(check, way))
        else:
            agreeing.append(way.name)
            examination = examination.with_gaps(*check._unjudged)
    if agreeing:
        examination = examination.with_note(
            f"both generate alike: {listed(agreeing, len(agreeing))}"
        )
    if not refused:
        return examination
    if agreeing or examination.pair.has_one_program:
        return examination.with_note(f"the reference refuses to generate: {listed(refused)}")
    why = "the reference refuses our prompt, and the two sides' code differs"
    return examination.with_gaps(Gap(GapKind.GENERATING, GREEDY, facts=(why,)))


def _ways(examination: Examination) -> list[_Way]:
    ways = [_Way(search, search, examination.pair) for search in STEPS]
    ways.append(_Way(REPEATING, GREEDY, examination.pair))
    # A picture is for the first step alone, and may move the positions of all the others.
    further = examination.further
    if examination.pair.has_one_program and not examination.archive.is_writing:
        further = further[:1]  # the same functions hand on several as they do one
    for name, pair in further:
        ways.append(_Way(f"{GREEDY} with {name}", GREEDY, pair))
    return ways


def _refusal_in(check: Check) -> str:
    """That is no difference, since a `generate` of the port's own may take other options."""
    for finding in check.findings:
        if finding._raised:
            last_line = "".join(finding.details[-1:]).strip()
            return f"the {finding._raised[0]} raised {last_line}" if last_line else finding.message
    return ""


def _run_of(way: _Way, examination: Examination, partner: int) -> UseRun:
    """The reference is its own partner where a run is only to be kept in a recording."""
    ref, cand = examination.pair.models
    # The inventory reports the settings that differ, and the user may accept them.
    settings = generation_to_copy(ref.shipment.deployed, cand.shipment.deployed) if partner else {}
    script, may_pad = _script(way, ref), _may_pad(examination)
    sides = _side(way, 0, script, {}, may_pad), _side(way, partner, script, settings, may_pad)
    label = GENERATE, way.name, may_pad
    return UseRun(examination, label, sides, criteria_for_a_use(examination))


def _script(way: _Way, model: ShippedModel) -> Script:
    named = set()
    for name, value in model.interface.settings.items():
        if _NAMES_A_TOKEN.search(name):
            named.update(_as_ids(value))
    stated = model.shipment.deployed.get("generation", {})
    ends = _as_ids(stated.get("generation_config.eos_token_id"))
    plain = range(FIRST_PLAIN_ID, FIRST_PLAIN_ID + FAVOURED)
    favoured = [token for token in plain if token not in named and token not in ends]
    if way.name == REPEATING:
        return Script(way.search, REPEATS, favoured[:1], [])
    # What a model gives after a row's end is of no use, so rows end only where that is not judged.
    first_and_last = [ends[0], ends[-1]] if ends and way.search == SAMPLING else []
    return Script(way.search, STEPS[way.search], favoured, first_and_last)


def _as_ids(value: Any) -> list[int]:
    values = value if isinstance(value, (list, tuple)) else [value]
    return [token for token in values if type(token) is int and token >= 0]


def _may_pad(examination: Examination) -> bool:
    """A batch for `generate` is padded on the left."""
    return examination.request.padding_side != "right"


def _side(
    way: _Way, index: int, script: Script, settings: Mapping[str, Any], may_pad: bool
) -> Side:
    def judged_outputs(outputs: dict[str, Any]) -> dict[str, Any]:
        # A side may have spare rows, which are left out of its logits.
        outputs["scores"] = outputs["scores"][..., : outputs["logits"].shape[-1]]
        # These call the model just as greedy search does, and so need no reruns for noise.
        if way.name in (SAMPLING, REPEATING):
            del outputs["logits"]
        return outputs

    prompt = prompt_of(way.pair, script.steps, may_pad)
    return side_in_use(way.pair, index, GENERATE, prompt, script, settings, finish=judged_outputs)


def _with_own_beams(examination: Examination) -> Examination:
    """The reference has no beams. Its forward pass is the candidate's, which then stands for it."""
    greedy, beams = (_Way(search, search, examination.pair) for search in (GREEDY, BEAMS))
    with_beams = _cached_against_uncached(beams, examination)
    if not with_beams.differs or _refusal_in(with_beams):
        return examination
    if _cached_against_uncached(greedy, examination).differs:  # so the beams are not to blame
        return examination
    note = "the reference has no generate, so the candidate with no cache stood in for it"
    return examination.with_check(replace(_explained(with_beams, beams), notes=(note,)))


def _cached_against_uncached(way: _Way, examination: Examination) -> Check:
    script = _script(way, way.pair.models[1])
    uncached, cached = (
        replace(_side(way, 1, script, settings, _may_pad(examination)), dequantised=True)
        for settings in ({"use_cache": False}, {})
    )
    sides = replace(uncached, label="reference"), cached
    with off_the_record(), leaving_no_trace(*sides):
        return end_to_end(way.title, "stage", *sides, criteria_for_a_use(examination))


def _explained(check: Check, way: _Way) -> Check:
    """By the first output that differs, since other tokens bring other logits with them."""
    first = next(row for row in check.rows if not row.ok)
    cause: Cause = "unknown"
    if not first.path.endswith("logits"):
        message = _OTHER_CHOICES
    elif check.findings and check.findings[0].cause in NOT_THE_CACHE:
        return check
    else:
        cause, message = "cache", _BY_SEARCH[way.search]
    return replace(check, findings=(Finding(first.path, first.path, cause, message=message),))
