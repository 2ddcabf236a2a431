"""Every check that applies to two models, with inputs and calls that nobody had to write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..backends.conventions import as_compared
from ..inputs.shipped import ShippedModel
from ..progress import Progress
from ..results import Check
from ..sides.recorded import recorded
from ..sides.side import Side
from .examining.decoding import with_decoding
from .examining.examination import Examination, Request, begin
from .examining.media import with_media
from .examining.normalising import normalised_alike
from .examining.optional_inputs import with_optional_inputs
from .examining.other_inputs import with_other_inputs
from .examining.pair import Pair, pair_up
from .examining.spare_rows import without_spare_rows
from .inventory.account import with_inventory
from .judging.evidence import with_evidence
from .probing.kept_probes import room_for_probes
from .wrappers import plain_sides

# Each runs the two models in a further way. Its name is for the progress line and for a gap.
STEPS: dict[str, Callable[[Examination], Examination]] = {
    "pictures and speech": with_media,
    "other inputs": with_other_inputs,
    "decoding": with_decoding,
    "optional inputs": with_optional_inputs,
}
# Of a recording's budget, for the vocabulary, the settings and the weights' fingerprints.
SHARE_OF_THE_INVENTORY = 1 / 16
FLOAT32_BYTES = 4


def check(reference: Any, candidate: Any, given: Any, request: Request) -> list[Check]:
    """The search comes first in the list, as its report says most."""
    with Progress("checking", len(STEPS) + 3, logs=True) as bar:
        bar.advance(note="making inputs")
        reference, candidate = as_compared(reference), as_compared(candidate)
        models = ShippedModel("reference", reference), ShippedModel("candidate", candidate)
        pair = normalised_alike(without_spare_rows(pair_up(*models, given)))
        with plain_sides(*_sides_of(pair), replace(request.criteria, mask=pair.mask)) as plain:
            bar.advance(note="bisect")
            examination = begin(replace(pair, sides=plain.sides), request)
            for name, step in STEPS.items():
                bar.advance(note=name)
                examination = examination.after(step, name)
            for later in examination.later:
                plain.vet(later)
            bar.advance(note="weights, settings and files")
            search, *others = with_inventory(examination)
            search = plain.with_account(search)
    return [with_evidence(search, *pair.sides), *others]


def _sides_of(pair: Pair) -> tuple[Side, Side]:
    reference, candidate = pair.sides
    if reference.quantised and not candidate.quantised:
        # The port is then meant to hold the floats that the reference's weights stand for.
        reference = replace(reference, dequantised=True)
    return recorded(reference, leaving=partial(_bytes_of_the_rest, reference)), candidate


def _bytes_of_the_rest(reference: Side, budget: int) -> int:
    """What a recording holds beside the search, which must leave room for it."""
    outputs = reference.run().elements * FLOAT32_BYTES
    decoding = outputs  # it has fewer positions, but is kept in float64 as well
    inventory = int(budget * SHARE_OF_THE_INVENTORY)
    return outputs + decoding + room_for_probes(budget, reference.inputs) + inventory
