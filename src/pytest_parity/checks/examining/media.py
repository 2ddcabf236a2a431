"""The step of `parity check` that gives pictures and speech to two models that also take text."""

from __future__ import annotations

import io
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...core.tensors import Array
from ...errors import UsageError
from ...inputs.prompts import OCCASIONS, Occasion, Prompt, media_of, prompts_for
from ...results import Check
from ...sides.recordings.scopes import off_the_record
from ...sides.runs import RunError
from ...sides.side import leaving_no_trace
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..compare import Criteria
from ..judging.end_to_end import end_to_end
from .examination import Examination, begin
from .further_run import FurtherRun
from .pair import Pair, mask_of


class KeptPrompt(NamedTuple):
    """Stored data."""

    arrays: Array  # the bytes of a compressed .npz file
    others: dict[str, Any]  # the inputs that are no arrays
    origin: str
    mask: Any


def with_media(examination: Examination) -> Examination:
    reference, candidate = examination.pair.models
    if not reference.takes("tokens"):  # its first input was a picture or speech already
        return examination
    shared = set(media_of(reference)) & set(media_of(candidate))
    for occasion in OCCASIONS:
        if occasion.medium not in shared:
            continue
        if occasion.is_first or (examination.request.budget and not _is_vouched_for(examination)):
            examination = examination.after(partial(_on_occasion, occasion), occasion.name)
    return examination


def _is_vouched_for(examination: Examination) -> bool:
    """The same code with the same settings treats a further picture as it did the first."""
    if examination.archive.is_writing:  # for a later port, which may have other code
        return False
    return examination.same_code and not examination.pair.other_settings


def _on_occasion(occasion: Occasion, examination: Examination) -> Examination:
    try:
        pair = _pair_for(occasion, examination)
    except RunError:  # only for want of memory
        return examination.with_gaps(Gap(GapKind.MEMORY, facts=(occasion.words,)))
    if isinstance(pair, str):  # a tower that no run reached is a gap of the inventory's
        is_told = occasion.is_first and bool(pair)
        note = f"the reference refuses {occasion.words}: {pair}"
        return examination.with_note(note) if is_told else examination
    # As where the model would not take text alone, or one input served two towers.
    if any(pair.first.origin == earlier.first.origin for earlier in examination.pairs):
        return examination
    criteria = replace(examination.request.criteria, mask=pair.mask)
    run = FurtherRun(examination, ("run", occasion.name), pair.sides, criteria)
    check = run.judged(occasion.name, partial(_compared, occasion, pair, examination, criteria))
    if check is None:
        return examination
    check = _as_told(check, occasion, pair)
    return examination.with_further_input(occasion.name, pair, check)


def _as_told(check: Check, occasion: Occasion, pair: Pair) -> Check:
    """A pass needs only a line, since the first search has said what holds of any input."""
    if check.differs:
        # A search has the note on its inputs already, and a verdict on outputs alone does not.
        notes = tuple(dict.fromkeys([pair.notes[0], *check.notes]))
    else:
        notes = (f"inputs {pair.first.origin}",)
    return replace(
        check,
        name=occasion.name,
        notes=notes,
        inputs=pair.first.inputs,
        _unjudged=tuple(gap for gap in check._unjudged if gap.kind is not GapKind.NARROW_INPUT),
        _occasion=occasion.words,
    )


def _compared(
    occasion: Occasion, pair: Pair, examination: Examination, criteria: Criteria
) -> Check:
    """The first input is searched for a fault too faint for the outputs, others only if need be."""
    if not occasion.is_first:
        check = end_to_end(occasion.name, "bisect", *pair.sides, criteria)
        if not check.differs:
            return check
    return begin(pair, examination.request).search


def _pair_for(occasion: Occasion, examination: Examination) -> Pair | str:
    """On the first prompt that the reference takes, or else its first refusal, if it made any.

    A replay has the prompt that was recorded.
    """
    pair = examination.pair
    accepted = examination.archive.recall(
        ("prompt", occasion.name), partial(_accepted, occasion, examination), _packed
    )
    if isinstance(accepted, (Pair, str)):
        return accepted
    kept = KeptPrompt(*accepted)
    try:
        return replace(pair.given_instead(_unpacked(kept)), mask=kept.mask)
    except UsageError:  # the port no longer takes one of them
        return ""


def _accepted(occasion: Occasion, examination: Examination) -> Pair | str:
    refusals = []
    with off_the_record():
        prompts = prompts_for(occasion, examination.pair.models, examination.request.padding_side)
        for prompt in prompts:
            try:
                pair = examination.pair.given_instead(prompt)
                with leaving_no_trace(pair.sides[0]):
                    output = pair.sides[0].run().output
            except UsageError:
                continue
            except RunError as error:
                if error.out_of_memory:
                    raise
                refusals.append(str(error).splitlines()[-1].strip())
                continue
            return replace(pair, mask=mask_of(prompt.inputs, output))
    return next(iter(refusals), "")


def _packed(pair: Pair | str) -> Any:
    """A few tiles in float32 would take all of a recording's budget."""
    if isinstance(pair, str):
        return pair
    inputs = pair.first.inputs
    arrays: dict[str, Any] = {
        name: value for name, value in inputs.items() if isinstance(value, np.ndarray)
    }
    others = {name: value for name, value in inputs.items() if name not in arrays}
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    packed = np.frombuffer(file.getvalue(), np.uint8)
    return KeptPrompt(packed, others, pair.first.origin, pair.mask)


def _unpacked(kept: KeptPrompt) -> Prompt:
    with np.load(io.BytesIO(np.asarray(kept.arrays).tobytes())) as arrays:
        return Prompt({**arrays, **kept.others}, kept.origin)
