"""Every check that applies to two models, with inputs and calls that nobody had to write."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..errors import UsageError
from ..inputs.fields import Given
from ..inputs.shipped import ShippedModel
from ..inputs.variations import Variation
from ..phrases import listed
from ..progress import Progress
from ..results import Check
from ..sides.recordings.recorder import behind_the_recorder
from ..sides.side import Side
from ..verdict.gaps import Gap, GapKind
from .batches import require_side
from .bisect import bisect
from .compare import Criteria
from .decoding_pair import decoded
from .evidence import with_evidence
from .inventory.account import with_inventory
from .inventory.runs import Runs
from .optional_inputs import optional_inputs
from .pair import Pair
from .probe import probe
from .quantised import all_exactly

STAGES = 5


def whole(
    reference: Any, candidate: Any, given: Any, criteria: Criteria, budget: int, side: str | None
) -> list[Check]:
    """The search comes first in the list, as its report says most. `side` is that of padding."""
    require_side(side)
    checks = _whole(reference, candidate, given, criteria, budget, side)
    live = behind_the_recorder(reference)
    if live is None:
        return checks
    # A recording keeps only the search. While the reference is at hand, it is asked everything.
    return _whole(live, candidate, given, criteria, budget, side)


def _whole(
    reference: Any, candidate: Any, given: Any, criteria: Criteria, budget: int, side: str | None
) -> list[Check]:
    with Progress("checking", STAGES, logs=True) as bar:
        bar.advance(note="making inputs")
        pair = Pair(
            ShippedModel("reference", reference), ShippedModel("candidate", candidate), given
        )
        criteria = replace(criteria, mask=pair.mask)

        def checks(reference: Side, candidate: Side) -> list[Check]:
            pair.exact = not candidate.quantised
            return _checks(pair, criteria, budget, side, bar)

        first, *rest = all_exactly(pair.runners(), criteria, checks)
    return [with_evidence(first, *pair.runners()), *rest]


def _checks(
    pair: Pair, criteria: Criteria, budget: int, side: str | None, bar: Progress
) -> list[Check]:
    bar.advance(note="bisect")
    search = searched(pair, criteria)
    if pair.recorded:  # what else is asked of the reference depends on the candidate
        return [replace(search, _unjudged=(Gap(GapKind.RECORDING), *search._unjudged))]
    bar.advance(note="probe")
    runs = _with_probing(Runs(pair, search), criteria, budget, side)
    bar.advance(note="decode")
    for step in (_with_decoding, _with_optional_inputs):
        if not runs.differ:
            runs = step(runs, criteria)
    bar.advance(note="weights, settings and files")
    return with_inventory(runs)


def _with_probing(runs: Runs, criteria: Criteria, budget: int, side: str | None) -> Runs:
    if runs.differ:
        return runs
    if not budget:
        return runs.with_gaps(Gap(GapKind.BUDGET, facts=("0 runs", "every other input")))
    probing = probed(runs.pair, criteria, budget, side)
    return runs if probing is None else runs.then(probing)


def _with_decoding(runs: Runs, criteria: Criteria) -> Runs:
    decoding = decoded(runs.pair, replace(criteria, mask=None))
    if isinstance(decoding, Gap):
        unjudged = decoding, *runs.search._unjudged
        return replace(runs, search=replace(runs.search, _unjudged=unjudged))
    return runs if decoding is None else runs.then(decoding)


def _with_optional_inputs(runs: Runs, criteria: Criteria) -> Runs:
    optional = optional_inputs(runs.pair)
    if not optional:
        return runs
    runs = replace(runs, also_made=tuple(optional))
    further = _searched_with(optional, runs.pair, criteria)
    if further is None:
        return runs.with_gaps(*(Gap(GapKind.UNTRIED, name) for name in optional))
    if further.differs:
        return runs.then(further)
    notes = *runs.search.notes, f"also tried: {listed(list(optional))}"
    return replace(runs, search=replace(runs.search, notes=notes))


def _searched_with(more: dict[str, Any], pair: Pair, criteria: Criteria) -> Check | None:
    """None if a side refuses those inputs, since we may have made them in the wrong form."""
    try:
        wider = Pair(*pair.sides, {**pair.first.inputs, **more})
    except UsageError:
        return None
    wider.exact = pair.exact
    search = searched(wider, criteria)
    return None if any(finding._raised for finding in search.findings) else search


def searched(pair: Pair, criteria: Criteria) -> Check:
    """With all that is to be said of the pair and its first input."""
    search = bisect(*pair.runners(), criteria, None)
    if any(row.cause == "sampling" for row in search.rows):
        pair.seed = 0
        search = bisect(*pair.runners(), criteria, None)
    notes = [*pair.notes, *search.notes]
    if pair.seed is not None:
        notes.append("both sides sample from one seed")
    gaps = (*pair.gaps, *search._unjudged)
    return replace(search, inputs=pair.first.inputs, notes=tuple(notes), _unjudged=gaps)


def probed(pair: Pair, criteria: Criteria, budget: int, side: str | None) -> Check | None:
    """A graph for images is often made for one size, and says so."""
    reference, candidate = pair.runners()
    if not budget or not Given.of(reference.inputs).axes:
        return None
    face = pair.sides[1].interface
    fixed = face.rigid and any(s.role == "image" and all(s.shape[1:]) for s in face.slots)
    # Without a mask, the padding's id is only a token, which one side may know to hide.
    unmasked = not all(each.takes("mask") for each in pair.sides)

    def wanted(variation: Variation) -> bool:
        if variation.padding and (unmasked or side not in (None, variation.padding.side)):
            return False
        return not (fixed and any(axis.main.role == "image" for axis, _ in variation.sizes))

    check = probe(reference, candidate, criteria, budget, wanted)
    if not fixed:
        return check
    note = "the candidate declares one size of image, so no other was tried"
    return replace(check, notes=(*check.notes, note))
