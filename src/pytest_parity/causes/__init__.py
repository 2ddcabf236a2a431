"""Hypotheses about why a tensor is wrong, one family to a file, and the order of trying them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import (
    activation,
    affine,
    epsilon,
    heads,
    inventory,
    layout,
    masks,
    modes,
    norms,
    operations,
    options,
    pooling,
    precision,
    rebuilt,
    resizing,
    rope,
    routing,
    scale,
    shift,
    unloaded,
    weights,
)
from .evidence import Evidence, Explanation, Hypothesis

# The narrowest first: a wrong bias is also an offset, and a wrong rotation also a wrong table.
HYPOTHESES: tuple[Hypothesis, ...] = (
    weights.reordered_channels,
    modes.non_finite,
    modes.training_mode,
    modes.dropped_out,
    precision.narrowing_cast,
    epsilon.other_epsilon,
    rope.other_rotation,
    inventory.other_size,
    inventory.out_of_turn,
    weights.other_weights,
    unloaded.nearby_weights,
    activation.other_activation,
    shift.other_indices,
    affine.constant,
    shift.shifted,
    layout.other_order,
    precision.coarser_grid,
    scale.attention_scale,
    masks.other_mask,
    routing.inner_order,
    routing.exchanged_inputs,
    options.other_margins,
    shift.uneven_padding,
    options.other_window,
    pooling.other_pooling,
    operations.skipped_layer,
    scale.one_plus_gain,
    affine.by_channel,
    affine.normalised_again,
    operations.one_sided_activation,
    operations.one_sided_ending,
    operations.missing_term,
    norms.other_norm,
    operations.extra_call,
    activation.other_place,
    heads.other_count,
    routing.other_time_axis,
    routing.missing_transpose,
    options.other_option,
    resizing.other_target,
    rope.other_channels,
    rebuilt.other_attention,
    scale.inner_factor,
    scale.term_factor,
    operations.extra_steps,
    heads.stated_counts,
    weights.unmatched_weights,
    masks.only_padded_rows,
    masks.from_one_index,
)
# Where one of these fits, the right value is no guide, so no other trial can be judged.
OVERRIDING: tuple[Hypothesis, ...] = (modes.non_finite, inventory.out_of_turn)


@dataclass(frozen=True)
class Diagnosis:
    explanation: Explanation | None
    by: Hypothesis | None
    notes: tuple[str, ...]


def diagnose(evidence: Evidence, hypotheses: Sequence[Hypothesis] = HYPOTHESES) -> Diagnosis:
    """The first confirmed explanation, or else the first likely one."""
    best: tuple[Explanation | None, Hypothesis | None] = None, None
    notes: list[str] = []
    for hypothesis in hypotheses:
        try:
            with np.errstate(all="ignore"):
                for found in hypothesis(evidence):
                    if found.confirmed:
                        return Diagnosis(found, hypothesis, tuple(notes))
                    best = best if best[0] else (found, hypothesis)
        except Exception as error:  # a finding must never be lost for want of its cause
            notes.append(failure(getattr(hypothesis, "__name__", "a hypothesis"), error))
        if best[1] in OVERRIDING:
            break
    if best[0] is None:
        notes += resizing.resizes_in_words(evidence)
    return Diagnosis(*best, tuple(notes))


def failure(what: str, error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    return f"not tried: {what.replace('_', ' ')}, which raised {type(error).__name__}: {reason}"
