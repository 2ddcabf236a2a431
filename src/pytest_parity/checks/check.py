"""Every check that applies to two models, with inputs and calls that nobody had to write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..backends.conventions import as_compared
from ..errors import UsageError
from ..inputs.shipped import ShippedModel
from ..progress import Progress
from ..results import Check
from ..sides.recorded import recorded
from ..sides.side import Side
from .examining.decoding import with_decoding
from .examining.examination import Examination, Request, begin
from .examining.generating import with_generating
from .examining.long_inputs import with_long_inputs
from .examining.media import with_media
from .examining.normalising import normalised_alike
from .examining.optional_inputs import with_optional_inputs
from .examining.other_inputs import with_other_inputs
from .examining.other_uses import with_other_uses
from .examining.pair import Pair, pair_up
from .examining.spare_rows import without_spare_rows
from .inventory.account import with_inventory
from .inventory.settings import as_other_classes
from .judging.evidence import with_evidence
from .judging.setups import with_setups
from .probing.kept_probes import room_for_probes
from .wrappers import plain_sides

# Each runs the two models in a further way. Its name is for the progress line and for a gap.
STEPS: dict[str, Callable[[Examination], Examination]] = {
    "pictures and speech": with_media,
    "other inputs": with_other_inputs,
    "decoding": with_decoding,
    "optional inputs": with_optional_inputs,
    "long inputs": with_long_inputs,
    "generating": with_generating,
    "other uses": with_other_uses,
}
# Of a recording's budget, for the vocabulary, the settings and the weights' fingerprints.
SHARE_OF_THE_INVENTORY = 1 / 16
FLOAT32_BYTES = 4


def check(reference: Any, candidate: Any, given: Any, request: Request) -> list[Check]:
    """The search comes first in the list, as its report says most."""
    with Progress("checking", len(STEPS) + 3, logs=True) as bar:
        bar.advance(note="making inputs")
        models = _shipped("reference", reference), _shipped("candidate", candidate)
        try:
            pair = normalised_alike(without_spare_rows(pair_up(*models, given)))
        except UsageError:
            if (refutation := as_other_classes(models)) is None:
                raise
            return [refutation]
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
    return with_setups([with_evidence(search, *pair.sides), *others], *pair.sides)


def _shipped(label: str, model: Any) -> ShippedModel:
    return ShippedModel(label, as_compared(model))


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
