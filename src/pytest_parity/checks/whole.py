"""Every check that applies to two models, with inputs and calls that nobody had to write."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .. import backends
from ..backends import conventions
from ..backends.conventions import Routes
from ..core.settings import differences, lengths_named
from ..inputs.fields import FLOATS, Given
from ..inputs.first import Side
from ..inputs.variations import FIRST_PLAIN_ID, Variation
from ..progress import Progress
from ..results import Check
from ..runners.runner import Runner
from .batches import require_side
from .bisect import bisect
from .compare import Criteria, judge, nothing_compared
from .decode import decode
from .evidence import with_evidence
from .pair import Pair
from .probe import probe
from .quantised import all_exactly
from .tokenizers import tokenizers
from .unreached import in_words
from .weights_in_use import weights_in_use

STEPS, PROMPT = 6, 8
# Decoding is made to cross the end of a window up to this long.
MAX_WINDOW = 512
STAGES = 6
RECORDED = "the reference is recorded, so only one input was checked; --parity-live checks the rest"


def whole(
    reference: Any, candidate: Any, given: Any, criteria: Criteria, budget: int, side: str | None
) -> list[Check]:
    """The search comes first in the list, as its report says most. `side` is that of padding."""
    require_side(side)
    with Progress("checking", STAGES, logs=True) as bar:
        bar.advance(note="making inputs")
        pair = Pair(Side("reference", reference), Side("candidate", candidate), given)
        criteria = replace(criteria, mask=pair.mask)

        def checks(reference: Runner, candidate: Runner) -> list[Check]:
            pair.exact = not candidate.quantised
            return _checks(pair, criteria, budget, side, bar)

        first, *rest = all_exactly(pair.runners(), criteria, checks)
    return [with_evidence(first, *pair.runners()), *rest]


def _checks(
    pair: Pair, criteria: Criteria, budget: int, side: str | None, bar: Progress
) -> list[Check]:
    bar.advance(note="bisect")
    search = bisect(*pair.runners(), criteria, None)
    if any(row.cause == "sampling" for row in search.rows):
        pair.seed = 0
        search = bisect(*pair.runners(), criteria, None)
    if pair.recorded:  # what else is asked of the reference depends on the candidate
        pair.caveats.insert(0, RECORDED)
        return _annotated(pair, search, [])
    bar.advance(note="weights")
    weights = weights_in_use(*pair.runners(), search)
    pair.notes += [weights] if isinstance(weights, str) else []
    bar.advance(note="tokenizers")
    beside = [*([] if isinstance(weights, str) else [weights]), *_preprocessing(pair)]
    bar.advance(note="probe")
    runs = [*_probed(pair, criteria, budget, side)] if search.ok else []
    bar.advance(note="decode")
    runs += _decoded(pair, replace(criteria, mask=None)) if search.ok and all(runs) else ()
    return [*_annotated(pair, search, runs), *beside]


def _annotated(pair: Pair, search: Check, runs: list[Check]) -> list[Check]:
    """All that is said of the pair is said once, under the search."""
    probed = any(check.tried for check in runs)
    notes = [
        *pair.notes,
        *(note for note in search.notes if not probed or note != search._unreached),
    ]
    notes += ["both sides sample from one seed"] * (pair.seed is not None)
    settings = in_words(differences(*(side.interface.settings for side in pair.sides)))
    own = [each for each in search.caveats if not (settings and each == search._settings)]
    caveats = [*settings, *pair.caveats, *own]
    said = {*caveats, *search.caveats}
    first = replace(search, inputs=pair.first.inputs, notes=tuple(notes), caveats=tuple(caveats))
    if not search.ok:
        first = replace(first, notes=(*settings, *notes))
    rest = (replace(c, caveats=tuple(each for each in c.caveats if each not in said)) for c in runs)
    return [first, *rest]


def _preprocessing(pair: Pair) -> Iterator[Check]:
    ref, cand = (side.tokenizers for side in pair.sides)
    for name in sorted(ref.keys() & cand.keys()):
        check = tokenizers(ref[name], cand[name], None)
        check = check if check.ok or name != "tokenizer" else _as_stored(pair, check)
        yield check if name == "tokenizer" else replace(check, name=name)
    working = {"tokenizer": [bool(ref), bool(cand)]}
    for slot in [s for s in pair.sides[0].interface.slots if s.required and s.role in FLOATS][:1]:
        ref, cand = (side.preprocess(slot) for side in pair.sides)
        working["processor"] = [bool(ref), bool(cand)]
        if ref and cand:
            yield judge("processor", "compare", ref, cand, Criteria())
    for what, works in working.items():
        broken = [side.broken[what] for side in pair.sides if what in side.broken]
        if works[0] and broken:
            row, finding = nothing_compared(broken[0])
            yield Check(what, "compare", (row,), (finding,))
        elif broken:
            pair.caveats += broken[:1]
        elif works[0] != works[1]:
            pair.notes.append(f"only the {pair.sides[works[1]].label} has a {what}")


def _as_stored(pair: Pair, failed: Check) -> Check:
    """A library may depart from its own file, which a port to another library then follows."""
    reference, candidate = pair.sides
    if reference.interface.library == candidate.interface.library:
        return failed
    stored = reference.function(conventions.stored_tokenizer)(reference.model)
    if stored is None or not (check := tokenizers(stored, candidate.tokenizers["tokenizer"], None)):
        return failed
    caveat = (
        f"{reference.interface.library} departs from the reference's tokenizer.json, which the "
        f"candidate follows: {failed.findings[0].message}"
    )
    return replace(check, caveats=(caveat,))


def _probed(pair: Pair, criteria: Criteria, budget: int, side: str | None) -> Iterator[Check]:
    """A graph for images is often made for one size, and says so."""
    reference, candidate = pair.runners()
    face = pair.sides[1].interface
    fixed = face.rigid and any(s.role == "image" and all(s.shape[1:]) for s in face.slots)
    # Without a mask, the padding's id is only a token, which one side may know to hide.
    unmasked = not all(each.takes("mask") for each in pair.sides)

    def wanted(variation: Variation) -> bool:
        if variation.padding and (unmasked or side not in (None, variation.padding.side)):
            return False
        return not (fixed and any(axis.main.role == "image" for axis, _ in variation.sizes))

    if budget and Given.of(reference.inputs).axes:
        pair.notes += ["the candidate declares one size of image, so no other was tried"] * fixed
        check = probe(reference, candidate, criteria, budget, wanted)
        yield replace(check, notes=tuple(n for n in check.notes if n != check._unreached))


def _decoded(pair: Pair, criteria: Criteria) -> Iterator[Check]:
    faces, inputs, takes = [s.interface for s in pair.sides], pair.first.inputs, pair.first.routes
    roles = {slot.role: takes[0][slot.name][0] for slot in faces[0].slots if slot.name in takes[0]}
    name = roles.get("target") or roles.get("tokens")
    given = {route[0] for gives in pair.gives for route in (gives or {}).values()}
    can = any(face.decodes for face in faces) and all(
        face.decodes or not face.task for face in faces
    )
    if not (name and can and "logits" in given):
        return
    others = {key: each for key, each in inputs.items() if key != name and "target" in roles}
    pads = [face.ids["pad"] for face in faces if "pad" in face.ids]

    def stepper(side: Side, routes: Routes) -> Any:
        function, model, state = side.function(conventions.step), side.model, dict[str, Any]()

        def step(tokens: Any) -> Any:
            # A model may choose the padding's id, which only some libraries hide.
            ids = backends.export(tokens).values().copy()
            ids[:, 1:][np.isin(ids[:, 1:], pads)] = FIRST_PLAIN_ID
            return function(model, {**others, name: ids}, routes, name, state)

        return step

    tokens = backends.export(inputs[name]).values()
    length = 1 if "target" in roles else _prompt_length(faces)
    prompt = tokens[:, np.arange(length) % max(tokens.shape[1] - 1, 1)]
    reference, candidate = map(stepper, pair.sides, takes)
    check = decode(reference, candidate, prompt, STEPS, criteria)
    if failure := next((f for f in check.findings if "reference" in f._raised), None):
        pair.caveats.append(f"decoding was not checked, as {failure.message}")
    else:
        yield check


def _prompt_length(faces: list[conventions.Interface]) -> int:
    named = (each for face in faces for each in lengths_named(face.settings, ()))
    windows = [each.value for each in named if each.window and each.value <= MAX_WINDOW]
    limits = [face.longest - STEPS - 2 for face in faces if face.longest]
    return max(1, min([max(PROMPT, min(windows, default=0) - STEPS // 2), *limits]))
