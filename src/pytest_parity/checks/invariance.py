"""One model against itself: run to run, and each row alone against the same row in its batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from .. import backends
from ..core.leaves import matches
from ..core.trees import child_path, children, is_frame
from ..localize.first_divergence import first_divergence, first_nan
from ..phrases import listed
from ..results import Check, Finding
from ..sides.inputs import Inputs
from ..sides.models import as_model
from ..sides.proxy import remote_function
from ..sides.runs import STATEFUL, RunError, snapshot
from ..sides.side import Side, leaving_no_trace
from ..verdict.causes import RANDOM, Cause
from .batches import Batch
from .compare import Criteria, nothing_compared
from .outputs import judge_runs, raised

NAME = "invariance"
RERUN = "second run"


def running(model: Any, call: Any, inputs: Inputs) -> Side:
    """The model may also be a plain function, or a wrapper that `call` knows how to run."""
    if as_model(model):
        return Side.calling("model", model, call, inputs)
    function = model if call is None else partial(remote_function(call, model), model)
    return Side.of("model", function, inputs)


def invariance(side: Side, batch: Batch, criteria: Criteria) -> Check:
    with leaving_no_trace(side):
        try:
            first, second = side.run(STATEFUL).output, side.run(STATEFUL).output
            twice = _twice(side, first, second, criteria)
            if not twice or (batch.size < 2 and not batch.is_padded(0)):
                why = "there is no batch of several rows" if twice else "two runs already differ"
                return replace(twice, notes=(*twice.notes, f"no row was run alone, as {why}"))
            rows = _by_row(side, batch, first, criteria)
        except RunError as error:
            return raised(NAME, NAME, [error])
    return replace(rows, rows=twice.rows + rows.rows, notes=twice.notes + rows.notes)


def _twice(side: Side, first: Any, second: Any, criteria: Criteria) -> Check:
    check = judge_runs(NAME, NAME, side, side, first, second, criteria)

    def renamed(path: str | None) -> str:
        return f"{RERUN}, {path}" if path else RERUN

    findings = []
    for finding in check.findings:
        if finding.cause not in (*RANDOM, "non-finite", "structure"):
            remedy = _training(side) or "look for dropout, sampling, or state kept between calls"
            message = f"two runs on the same inputs differ; {remedy}"
            finding = replace(finding, cause="training-mode", confirmed=False, message=message)
        if finding.cause == "non-finite" and (layer := first_nan(side)):
            message = f"{finding.message}. The first NaN is made in {layer.path}, a {layer.type}"
            finding = replace(finding, message=message)
        place = renamed(finding.candidate or finding.reference)
        findings.append(replace(finding, reference=place, candidate=place))
    rows = tuple(replace(row, path=renamed(row.path)) for row in check.rows)
    return replace(check, rows=rows, findings=tuple(findings))


def _training(side: Side, kind: str | None = None) -> str | None:
    for layer in (layer for model in side.models for layer in model.layers()):
        if layer.training and kind in (None, layer.kind):
            return f"{layer.path or layer.type} is in training mode, so call .eval()"
    return None


def _by_row(side: Side, batch: Batch, whole: Any, criteria: Criteria) -> Check:
    def each_alone(*rows: Any) -> list[Any]:
        return [snapshot(side.function(*args, **kwargs)) for args, kwargs in rows]

    rows = Inputs(tuple((row.args, row.kwargs) for row in map(batch.alone, range(batch.size))))
    alone = (
        Side.of("model, on one row alone,", each_alone, rows, models=side.models)
        .run(STATEFUL)
        .output
    )
    skipped: dict[str, None] = {}

    def paired(singles: list[Any], together: Any, which: int) -> dict[str, Any]:
        found = {}
        for row, single in enumerate(singles):
            for path, pair in _parts(batch, row, single, together, "", criteria.ignore):
                if pair is None:
                    skipped[path or "the output"] = None
                else:
                    found[f"row {row}, {path}" if path else f"row {row}"] = pair[which]
        return found

    ref, cand = paired(alone, whole, 0), paired(alone, whole, 1)
    if not ref:
        why = "no output has an axis for the rows; return one value or more for each row in call="
        row, finding = nothing_compared(why)
        return Check(NAME, NAME, (row,), (finding,))
    lone = Side.of(
        "lone row", lambda *a: paired(each_alone(*a), whole, 0), rows, models=side.models
    )
    joint = Side.of(
        "batch",
        lambda *a, **k: paired(alone, side.function(*a, **k), 1),
        side.inputs,
        models=side.models,
    )
    check = judge_runs(NAME, NAME, lone, joint, ref, cand, replace(criteria, ignore=()))
    notes = [f"not compared by row: {listed(list(skipped))}"] * bool(skipped)
    notes += ["the padding is on the left"] * batch.left
    if not check:
        notes.append("the reference is the row alone, and the candidate that row in the batch")
        check = replace(check, findings=_explain(side, batch, check))
    return replace(check, notes=(*check.notes, *notes), ref=alone, cand=whole)


def _parts(
    batch: Batch, row: int, alone: Any, whole: Any, path: str, ignore: tuple[str, ...]
) -> Iterator[tuple[str, tuple[Any, Any] | None]]:
    """Each output of a row alone with its part of the batch's, or None if it has no rows."""
    if matches(path, ignore) or (alone is None and whole is None):
        return
    left, right = children(alone), children(whole)
    if backends.is_tensor(alone) and backends.is_tensor(whole):
        single = backends.export(alone)
        part = batch.part(backends.export(whole), single.shape, row)
        yield path, None if part is None else (single, part)
    elif is_frame(alone) and is_frame(whole) and (len(alone), len(whole)) == (1, batch.size):
        yield path, (alone.reset_index(drop=True), whole.iloc[[row]].reset_index(drop=True))
    elif isinstance(whole, list) and left and len(left) == 1 and len(whole) == batch.size > 1:
        yield path, (left[0], whole[row])
    elif left is None or right is None:
        yield path, None
    else:
        for key in {**left, **right}:
            inner = child_path(path, key)
            if key in left and key in right:
                yield from _parts(batch, row, left[key], right[key], inner, ignore)
            elif not matches(inner, ignore):
                yield inner, (left.get(key), right.get(key))


def _explain(side: Side, batch: Batch, check: Check) -> tuple[Finding, ...]:
    failed = [row.path for row in check.rows if not row.ok]
    bad = [
        row
        for row in range(batch.size)
        if any(matches(path.partition(",")[0], [f"row {row}"]) for path in failed)
    ]
    if any(f.cause in ("precision", *RANDOM, "structure") for f in check.findings):
        return check.findings
    cause: Cause
    if all(map(batch.is_padded, bad)):
        cause, message = "padding", "only padded rows differ, so the padding reaches real positions"
    elif remedy := _training(side, "batch-norm"):
        cause, message = "training-mode", f"a row depends on the other rows; {remedy}"
    else:
        cause = "unknown"
        message = (
            "a row with no padding depends on the other rows; look for statistics over the "
            "batch, or a reshape that mixes rows"
        )
        message += "" if batch.lengths else ". If the rows are padded, give lengths="
    shortest = min(bad, key=lambda row: batch.lengths[row] if batch.lengths else 0)
    lone = Side.of(side.label, side.function, batch.alone(shortest), models=side.models)
    divergence = first_divergence(lone, side, lambda whole, like: batch.part(whole, like, shortest))
    if divergence is None:
        return tuple(
            f
            if f.cause == "non-finite"
            else replace(f, cause=cause, confirmed=False, message=message)
            for f in check.findings
        )
    layer, error = divergence
    message += f". Row {shortest} first differs at the output of this {layer.type}, by {error:.1e}"
    return (Finding(layer.path, layer.path, cause, False, message, error, source=layer.source),)
