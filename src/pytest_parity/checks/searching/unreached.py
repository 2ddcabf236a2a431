"""What a passing search did not reach with its input, and what it saw to differ all the same."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...core.modules import Inventory, Layer, Weight, is_matrix
from ...core.settings import Length, differences, lengths_named
from ...inputs.clues import config_of
from ...inputs.fields import IDS, MASKS, Axis, Given
from ...localize.comparison import Comparison
from ...phrases import count, listed
from ...results import Check
from ...sides.runs import RunError, RunSpec
from ...sides.side import Side
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ...weights.layers.module_map import ModuleMap, is_default
from ..batching.batches import paddings

# A few biases that are zero say nothing. So many are a model that was never trained.
DEFAULT_SHARE = 0.5


def with_unreached(check: Check, reference: Side, candidate: Side, comparison: Comparison) -> Check:
    if check.differs:
        return check
    gaps = (
        *settings_differ(reference, candidate),
        *_weights_differ(comparison),
        *_narrow_input(reference, candidate, comparison.modules),
        *_unchosen_experts(candidate, comparison.modules.cand),
    )
    notes = (*check.notes, *_note_on_defaults(comparison.modules.cand))
    return replace(check, notes=notes, _unjudged=(*check._unjudged, *gaps))


def settings_differ(reference: Side, candidate: Side) -> list[Gap]:
    ref_config, cand_config = config_of(reference.models[0]), config_of(candidate.models[0])
    return [difference.as_gap() for difference in differences(ref_config, cand_config)]


def _weights_differ(comparison: Comparison) -> Iterator[Gap]:
    names = [*_tables_that_differ(comparison), *_unjudged_weights_that_differ(comparison)]
    if names:
        unique = dict.fromkeys(name or "the model" for name in names)
        yield Gap(GapKind.UNREACHED_VALUES, facts=(listed(list(unique), 3),))


def _tables_that_differ(comparison: Comparison) -> Iterator[str]:
    """Embeddings that are equal in the rows that were looked up, and not in all the others."""
    modules = comparison.modules
    for match, errors in comparison.errors.items():
        layer = modules.cand.by_path[match.tap.module]
        if layer.kind != "embedding" or match.tap.edge != "out" or match.ref_module is None:
            continue
        is_exact = not any(error.whole for error in errors)
        if is_exact and modules.weights_differ(layer, match.ref_module):
            yield layer.path


def _unjudged_weights_that_differ(comparison: Comparison) -> Iterator[str]:
    """Parameters that no run judged whole, and that the reference has with other values."""
    ref, cand = comparison.modules.ref, comparison.modules.cand
    ref_shapes = {weight.name: weight.shape for weight in ref.weights}
    for layer in cand.layers:
        for weight in layer.weights:
            name = weight.name
            if weight.buffer or ref_shapes.get(name) != weight.shape:
                continue
            if layer.path in comparison.seen.ran and not _is_a_stack(weight, layer):
                continue
            differs = ref.fingerprints.get(name) != cand.fingerprints.get(name)
            if differs and name not in comparison.modules.equals:
                yield name


def _is_a_stack(weight: Weight, layer: Layer) -> bool:
    """Of matrices, such as those of all the experts. A run reads only those that it chooses."""
    return is_matrix(weight) and layer.kind == "other" and len(weight.shape) > 2


def _narrow_input(reference: Side, candidate: Side, modules: ModuleMap) -> Iterator[Gap]:
    given = Given.of(reference.inputs)
    sequences = [axis for axis in given.axes if axis.main.role in IDS or axis.having(*MASKS)]
    lacks = []
    if sequences and not _is_padded(sequences, given):
        lacks.append("no padding")
    if given.rows == 1:
        lacks.append("one row")
    windows = [*_windows(reference, modules.ref), *_windows(candidate, modules.cand)]
    if too_short := _shorter_than_a_window(sequences, windows):
        lacks.append(too_short)
    if lacks:
        yield Gap(GapKind.NARROW_INPUT, facts=(listed(lacks),))


def _is_padded(sequences: list[Axis], given: Given) -> bool:
    """As a mask shows, or else ids whose rows end in a run of one value."""
    if any(axis.real is not None for axis in sequences):
        return True
    return any(real.any() for real in paddings(given.inputs))


def _windows(side: Side, model: Inventory) -> list[Length]:
    lengths = lengths_named(config_of(side.models[0]), model.layers)
    return [length for length in lengths if length.window]


def _shorter_than_a_window(sequences: list[Axis], windows: list[Length]) -> str | None:
    """In words. A sliding window hides nothing until the ids are longer than it."""
    ids = [axis for axis in sequences if axis.main.role in IDS]
    if not ids:
        return None
    longest = max(ids, key=lambda axis: axis.size)
    for window in windows:
        if window.value >= longest.size:
            length, setting = count(longest.size, longest.unit), f"{window.name}={window.value:,}"
            return f"only {length}, so it is shorter than the window ({setting})"
    return None


def _unchosen_experts(candidate: Side, model: Inventory) -> Iterator[Gap]:
    if not any(re.search("expert|moe", layer.path) for layer in model.layers):
        return
    if not candidate.arithmetic.routes:
        with suppress(RunError):
            candidate.following([], 0.0).run(RunSpec("to see which experts it chooses"))
    axis_lengths = {length for weight in model.weights for length in weight.shape}
    experts = chosen = 0
    for route in candidate.arithmetic.routes:
        # A router takes some of as many choices as a weight has along an axis. A sort takes all.
        if route.chosen.shape[-1] < route.width and route.width in axis_lengths:
            experts += route.width
            chosen += len(np.unique(route.chosen.data))
    if chosen != experts:
        yield Gap(GapKind.UNCHOSEN, facts=(f"{experts - chosen:,}", count(experts, "expert")))


def _note_on_defaults(model: Inventory) -> Iterator[str]:
    vectors = [
        weight
        for weight in model.weights
        if not (is_matrix(weight) or weight.buffer or weight.tied_to)
    ]
    defaults = [weight for weight in vectors if is_default(weight, model.fingerprints[weight.name])]
    if len(defaults) > DEFAULT_SHARE * len(vectors):
        yield (
            f"{count(len(defaults), 'weight')} left at the default of 0 or 1, such as "
            f"{defaults[0].name}, would hide a mix-up among them"
        )
