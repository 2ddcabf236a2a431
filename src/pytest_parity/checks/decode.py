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
from .decoding.stepper import Decoded, Stepper, by_step
from .decoding.steps import NAME, judge_steps
from .judging.outputs import raised
from .wrappers import plain_sides


def decode_exactly(
    ref_step: Callable[..., Any],
    cand_step: Callable[..., Any],
    prompt: Any,
    steps: int,
    criteria: Criteria,
) -> Check:
    """What quantising costs is measured on the prompt, by forks that leave each cache alone."""

    def on_the_prompt(label: str, step: Callable[..., Any]) -> Side:
        models, pristine = Side.of(label, step, Inputs()).models, fork(step)
        inputs = _like(prompt, _tokens(prompt))
        return Side.of(label, lambda tokens: fork(pristine)(tokens), inputs, models=models)

    sides = on_the_prompt("reference", ref_step), on_the_prompt("candidate", cand_step)
    with plain_sides(*sides, criteria) as plain:
        return plain.with_account(decode(ref_step, cand_step, prompt, steps, criteria, Decoded()))


def decode(
    ref_step: Callable[..., Any],
    cand_step: Callable[..., Any],
    prompt: Any,
    steps: int,
    criteria: Criteria,
    of_reference: Decoded,
) -> Check:
    """`of_reference` is filled in with what the reference gives, unless it has that already."""
    if not isinstance(steps, numbers.Integral) or isinstance(steps, bool) or steps < 1:
        raise UsageError(f"steps={steps!r} decodes nothing; give a whole number, 1 or more")
    rows = _tokens(prompt).shape[:-1]
    reference = Stepper("reference", ref_step, rows, of_reference)
    candidate = Stepper("candidate", cand_step, rows, Decoded())
    with leaving_no_trace(reference.side, candidate.side):
        error = None
        try:
            # The reference goes first and alone, so that its calls never depend on the candidate.
            _decode_greedily(reference, prompt, steps)
            if not criteria.tolerance.given:
                rehearse(reference.reruns(), by_step(reference.logits))
            for tokens in reference.fed:
                candidate.step(tokens)
        except RunError as caught:
            error = caught
        check = judge_steps(reference, candidate, criteria) if candidate.fed else Check(NAME, NAME)
    if error is None:
        return check
    stopped = candidate if error.label == "candidate" else reference
    return _with_failure(check, error, step=len(stopped.fed))


def _decode_greedily(stepper: Stepper, prompt: Any, steps: int) -> None:
    tokens = _tokens(prompt)
    for _ in range(steps):
        chosen = stepper.step(_like(prompt, tokens)).values().argmax(-1)
        tokens = np.concatenate([tokens, chosen[..., None].astype(tokens.dtype)], axis=-1)


def _with_failure(check: Check, error: RunError, step: int) -> Check:
    failure, path = raised(NAME, NAME, [error]), f"step {step}"
    finding = replace(failure.findings[0], reference=path, candidate=path, call=step)
    row = replace(failure.rows[0], path=path)
    return replace(check, rows=(*check.rows, row), findings=(*check.findings, finding))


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
