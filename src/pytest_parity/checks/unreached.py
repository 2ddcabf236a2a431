"""What a passing search did not reach with its input, and what it saw to differ all the same."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..core.modules import Inventory, is_matrix
from ..core.settings import differences, lengths_named
from ..inputs.clues import config_of
from ..inputs.fields import IDS, MASKS, Given
from ..localize.comparison import Comparison
from ..phrases import count, listed
from ..results import Check
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side
from ..verdict.gaps import Gap, GapKind
from ..weights.module_map import is_default
from .batches import paddings

# A few biases that are zero say nothing. So many are a model that was never trained.
DEFAULT_SHARE = 0.5


def with_unreached(check: Check, reference: Side, candidate: Side, found: Comparison) -> Check:
    if check.differs:
        return check
    gaps = [*settings_differ(reference, candidate), *_weights_differ(found)]
    if lacks := list(_of_the_input(reference, candidate, found)):
        gaps.append(Gap(GapKind.NARROW_INPUT, facts=(listed(lacks),)))
    gaps += _experts(candidate, found)
    notes = (*check.notes, *_defaults(found.modules.cand))
    return replace(check, notes=notes, _unjudged=(*check._unjudged, *gaps))


def settings_differ(reference: Side, candidate: Side) -> list[Gap]:
    configs = (config_of(side.models[0]) for side in (reference, candidate))
    return [each.as_gap() for each in differences(*configs)]


def _weights_differ(found: Comparison) -> Iterator[Gap]:
    """Tables that agree in the rows that were looked up, and namesakes that no run has judged."""
    modules, names = found.modules, []
    for match in found.errors:
        layer = modules.cand.by_path[match.tap.module]
        looked_up = layer.kind == "embedding" and match.tap.edge == "out"
        exact = looked_up and not any(each.whole for each in found.errors[match])
        if (
            exact
            and match.ref_module is not None
            and modules.weights_differ(layer, match.ref_module)
        ):
            names.append(layer.path)
    theirs = {weight.name: weight.shape for weight in modules.ref.weights}
    for layer in modules.cand.layers:
        for weight in (w for w in layer.weights if theirs.get(w.name) == w.shape and not w.buffer):
            unjudged = layer.path not in found.seen.ran or (
                is_matrix(weight) and layer.kind == "other" and len(weight.shape) > 2
            )
            prints = (side.fingerprints.get(weight.name) for side in (modules.ref, modules.cand))
            if unjudged and len(set(prints)) > 1 and weight.name not in modules.equals:
                names.append(weight.name)
    if names:
        where = listed(list(dict.fromkeys(name or "the model" for name in names)), 3)
        yield Gap(GapKind.UNREACHED_VALUES, facts=(where,))


def _of_the_input(reference: Side, candidate: Side, found: Comparison) -> Iterator[str]:
    given = Given.of(reference.inputs)
    sequences = [a for a in given.axes if a.main.role in IDS or a.having(*MASKS)]
    padded = any(a.real is not None for a in sequences) or any(map(np.any, paddings(given.inputs)))
    if sequences and not padded:
        yield "no padding"
    if given.rows == 1:
        yield "one row"
    inventories = found.modules.ref, found.modules.cand
    configs = (config_of(side.models[0]) for side in (reference, candidate))
    named = [n for c, each in zip(configs, inventories) for n in lengths_named(c, each.layers)]
    for axis in sorted((a for a in sequences if a.main.role in IDS), key=lambda a: -a.size)[:1]:
        windows = (f"{n.name}={n.value:,}" for n in named if n.window and n.value >= axis.size)
        if window := next(windows, None):
            yield f"only {count(axis.size, axis.unit)}, so it is shorter than the window ({window})"


def _experts(candidate: Side, found: Comparison) -> Iterator[Gap]:
    """A router is known by its top-k, among as many as some weight has along an axis."""
    if not any(re.search("expert|moe", layer.path) for layer in found.modules.cand.layers):
        return
    if not candidate.arithmetic.routes:
        with suppress(RunError):
            candidate.following([], 0.0).run(RunSpec("to see which experts it chooses"))
    sizes = {size for weight in found.modules.cand.weights for size in weight.shape}
    routes = [r for r in candidate.arithmetic.routes if r.chosen.shape[-1] < r.width in sizes]
    if unchosen := sum(route.width - len(np.unique(route.chosen.data)) for route in routes):
        every = count(sum(route.width for route in routes), "expert")
        yield Gap(GapKind.UNCHOSEN, facts=(f"{unchosen:,}", every))


def _defaults(model: Inventory) -> list[str]:
    vectors = [w for w in model.weights if not is_matrix(w) and not w.buffer and not w.tied_to]
    plain = [w.name for w in vectors if is_default(w, model.fingerprints[w.name])]
    if len(plain) <= DEFAULT_SHARE * len(vectors):
        return []
    return [
        f"{count(len(plain), 'weight')} left at the default of 0 or 1, such as {plain[0]}, would "
        "hide a mix-up among them"
    ]
