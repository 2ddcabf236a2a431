"""Hypotheses about why a tensor is wrong, one family to a file, and the order of trying them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import (
    activation,
    epsilon,
    layout,
    masks,
    modes,
    operations,
    precision,
    rope,
    scale,
    shift,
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
    weights.other_weights,
    activation.other_activation,
    shift.other_indices,
    scale.constant,
    shift.shifted,
    layout.other_order,
    precision.coarser_grid,
    scale.attention_scale,
    masks.other_mask,
    layout.inner_order,
    shift.uneven_padding,
    operations.skipped_layer,
    scale.one_plus_gain,
    scale.by_channel,
    operations.one_sided_activation,
    operations.missing_term,
    operations.extra_call,
    scale.inner_factor,
    weights.unmatched_weights,
    masks.only_padded_rows,
    masks.from_one_index,
)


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
        if best[1] is modes.non_finite:  # no other trial can be judged
            break
    return Diagnosis(*best, tuple(notes))


def failure(what: str, error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    return f"not tried: {what.replace('_', ' ')}, which raised {type(error).__name__}: {reason}"
