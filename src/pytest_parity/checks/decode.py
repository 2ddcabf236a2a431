"""Compares the logits of every decoding step, with both sides fed the reference's tokens."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .. import backends
from ..core.tensors import Array, Tensor, option_values
from ..errors import UsageError
from ..limits.rehearsal import rehearse
from ..results import Check
from ..sides.forks import fork
from ..sides.inputs import Inputs
from ..sides.runs import RunError
from ..sides.side import Side, leaving_no_trace
from .compare import Criteria
from .outputs import raised
from .quantised import exactly
from .stepper import Stepper, by_step
from .steps import NAME, judge_steps


def decode_exactly(
    ref_step: Callable[..., Any],
    cand_step: Callable[..., Any],
    prompt: Any,
    steps: int,
    criteria: Criteria,
) -> Check:
    """What quantising costs is measured on the prompt, by forks that leave each cache alone."""

    def side(label: str, step: Callable[..., Any]) -> Side:
        models, pristine = Side.of(label, step, Inputs()).models, fork(step)
        inputs = _like(prompt, _tokens(prompt))
        return Side.of(label, lambda tokens: fork(pristine)(tokens), inputs, models=models)

    sides = side("reference", ref_step), side("candidate", cand_step)
    return exactly(sides, criteria, lambda *_: decode(ref_step, cand_step, prompt, steps, criteria))


def decode(
    ref_step: Callable[..., Any],
    cand_step: Callable[..., Any],
    prompt: Any,
    steps: int,
    criteria: Criteria,
) -> Check:
    if not isinstance(steps, numbers.Integral) or isinstance(steps, bool) or steps < 1:
        raise UsageError(f"steps={steps!r} decodes nothing; give a whole number, 1 or more")
    tokens = _tokens(prompt)
    rows = tokens.shape[:-1]
    reference, candidate = (
        Stepper("reference", ref_step, rows),
        Stepper("candidate", cand_step, rows),
    )
    with leaving_no_trace(reference.side, candidate.side):
        error = None
        try:
            # The reference goes first and alone, so that its calls never depend on the candidate.
            for _ in range(steps):
                chosen = reference.step(_like(prompt, tokens)).values().argmax(-1)
                tokens = np.concatenate([tokens, chosen[..., None].astype(tokens.dtype)], axis=-1)
            if not criteria.tolerance.given:
                rehearse(reference.reruns(), by_step(reference.logits))
            for fed in reference.fed:
                candidate.step(fed)
        except RunError as caught:
            error = caught
        done = len(candidate.logits)
        check = judge_steps(reference, candidate, criteria) if done else Check(NAME, NAME)
    if error:
        at = done if error.label == "candidate" else len(reference.logits)
        failure, path = raised(NAME, NAME, [error]), f"step {at}"
        finding = replace(failure.findings[0], reference=path, candidate=path, call=at)
        row = replace(failure.rows[0], path=path)
        return replace(check, rows=(*check.rows, row), findings=(*check.findings, finding))
    return check


def _tokens(prompt: Any) -> Array:
    tokens = option_values(prompt, backends.export)
    if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2) or not tokens.size:
        raise UsageError(
            "the prompt must be token ids, of shape (tokens,) or (rows, tokens), and not empty; "
            "from a tokenizer, pass its input_ids"
        )
    return tokens


def _like(prompt: Any, tokens: Array) -> Inputs:
    own = backends.of_tensor(prompt)
    return Inputs((own.adopt(Tensor.of(tokens), prompt) if own else tokens.tolist(),))
