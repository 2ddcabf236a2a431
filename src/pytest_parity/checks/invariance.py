"""One model against itself: run to run, and each row alone against the same row in its batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..core.tensors import Tensor
from ..localize.first_divergence import first_divergence, first_nan
from ..phrases import listed
from ..results import Check, Finding
from ..sides.inputs import Inputs
from ..sides.models import as_model
from ..sides.proxy import remote_function
from ..sides.runs import STATEFUL, RunError, snapshot
from ..sides.side import Side, leaving_no_trace
from ..verdict.causes import RANDOM, Cause
from .batching.batches import Batch
from .batching.outputs import OutputsByRow, is_of_row
from .compare import Criteria, nothing_compared
from .judging.outputs import judge_runs, raised

NAME = "invariance"
SECOND_RUN = "second run"


def running(model: Any, call: Any, inputs: Inputs) -> Side:
    """The model may also be a plain function, or a wrapper that `call` knows how to run."""
    if as_model(model):
        return Side.calling("model", model, call, inputs)
    if call is None:
        return Side.of("model", model, inputs)
    return Side.of("model", partial(remote_function(call, model), model), inputs)


def invariance(side: Side, batch: Batch, criteria: Criteria) -> Check:
    with leaving_no_trace(side):
        try:
            return _by_run_and_by_row(side, batch, criteria)
        except RunError as error:
            return raised(NAME, NAME, [error])


def _by_run_and_by_row(side: Side, batch: Batch, criteria: Criteria) -> Check:
    first = side.run(STATEFUL).output
    second = side.run(STATEFUL).output
    by_run = _compare_runs(side, first, second, criteria)
    if not by_run.ok:
        return _with_notes(by_run, "no row was run alone, as two runs already differ")
    if batch.size < 2 and not batch.is_padded(0):
        return _with_notes(by_run, "no row was run alone, as there is no batch of several rows")
    by_row = _compare_rows(side, batch, first, criteria)
    return replace(by_row, rows=by_run.rows + by_row.rows, notes=by_run.notes + by_row.notes)


def _with_notes(check: Check, *notes: str) -> Check:
    return replace(check, notes=(*check.notes, *notes))


def _compare_runs(side: Side, first: Any, second: Any, criteria: Criteria) -> Check:
    check = judge_runs(NAME, NAME, side, side, first, second, criteria)
    findings = []
    for finding in check.findings:
        place = _in_the_second_run(finding.candidate or finding.reference)
        explained = _explain_runs(side, finding)
        findings.append(replace(explained, reference=place, candidate=place))
    rows = [replace(row, path=_in_the_second_run(row.path)) for row in check.rows]
    return replace(check, rows=tuple(rows), findings=tuple(findings))


def _in_the_second_run(path: str | None) -> str:
    return f"{SECOND_RUN}, {path}" if path else SECOND_RUN


def _explain_runs(side: Side, finding: Finding) -> Finding:
    if finding.cause == "non-finite":
        return _with_the_first_nan(side, finding)
    if finding.cause in (*RANDOM, "structure"):
        return finding
    remedy = _training_remedy(side) or "look for dropout, sampling, or state kept between calls"
    message = f"two runs on the same inputs differ; {remedy}"
    return replace(finding, cause="training-mode", confirmed=False, message=message)


def _with_the_first_nan(side: Side, finding: Finding) -> Finding:
    layer = first_nan(side)
    if layer is None:
        return finding
    message = f"{finding.message}. The first NaN is made in {layer.path}, a {layer.type}"
    return replace(finding, message=message)


def _training_remedy(side: Side, kind: str | None = None) -> str | None:
    """For the first layer that is in training mode, or the first of this kind."""
    for model in side.models:
        for layer in model.layers():
            if layer.training and kind in (None, layer.kind):
                return f"{layer.path or layer.type} is in training mode, so call .eval()"
    return None


def _compare_rows(side: Side, batch: Batch, batch_output: Any, criteria: Criteria) -> Check:
    def run_alone(*rows: Any) -> list[Any]:
        return [snapshot(side.function(*args, **kwargs)) for args, kwargs in rows]

    rows = [batch.alone(row) for row in range(batch.size)]
    row_inputs = Inputs(tuple((row.args, row.kwargs) for row in rows))
    one_by_one = Side.of("model, on one row alone,", run_alone, row_inputs, models=side.models)
    row_outputs = one_by_one.run(STATEFUL).output
    outputs = OutputsByRow(batch, row_outputs, batch_output, criteria.ignore)
    if not outputs.alone:
        why = "no output has an axis for the rows; return one value or more for each row in call="
        row, finding = nothing_compared(why)
        return Check(NAME, NAME, (row,), (finding,))

    # To measure a limit, each side is run again, and must then name its outputs in the same way.
    def rerun_alone(*rows: Any) -> dict[str, Any]:
        return OutputsByRow(batch, run_alone(*rows), batch_output, criteria.ignore).alone

    def rerun_batch(*args: Any, **kwargs: Any) -> dict[str, Any]:
        output = side.function(*args, **kwargs)
        return OutputsByRow(batch, row_outputs, output, criteria.ignore).in_batch

    reference = Side.of("lone row", rerun_alone, row_inputs, models=side.models)
    candidate = Side.of("batch", rerun_batch, side.inputs, models=side.models)
    unfiltered = replace(criteria, ignore=())  # what is ignored has been left out already
    check = judge_runs(
        NAME, NAME, reference, candidate, outputs.alone, outputs.in_batch, unfiltered
    )
    check = _with_notes(check, *_notes_on_rows(batch, outputs, check))
    if not check.ok:
        check = replace(check, findings=_explain_rows(side, batch, check))
    return replace(check, ref=row_outputs, cand=batch_output)


def _notes_on_rows(batch: Batch, outputs: OutputsByRow, check: Check) -> Iterator[str]:
    if outputs.without_rows:
        yield f"not compared by row: {listed(outputs.without_rows)}"
    if batch.pads_on_the_left:
        yield "the padding is on the left"
    if not check.ok:
        yield "the reference is the row alone, and the candidate that row in the batch"


def _explain_rows(side: Side, batch: Batch, check: Check) -> tuple[Finding, ...]:
    """One finding at the first layer that differs, or else one for each output that does."""
    if any(finding.cause in ("precision", *RANDOM, "structure") for finding in check.findings):
        return check.findings
    wrong_rows = _rows_that_differ(batch, check)
    cause, message = _why_rows_differ(side, batch, wrong_rows)
    row = _most_padded(batch, wrong_rows)

    def part_of_the_row(whole: Tensor, shape_alone: tuple[int, ...]) -> Tensor | None:
        return batch.part(whole, shape_alone, row)

    alone = Side.of(side.label, side.function, batch.alone(row), models=side.models)
    divergence = first_divergence(alone, side, part_of_the_row)
    if divergence is None:
        return tuple(_with_cause(finding, cause, message) for finding in check.findings)
    layer, error = divergence
    message += f". Row {row} first differs at the output of this {layer.type}, by {error:.1e}"
    finding = Finding(
        layer.path, layer.path, cause, message=message, error=error, source=layer.source
    )
    return (finding,)


def _rows_that_differ(batch: Batch, check: Check) -> list[int]:
    failed = [output.path for output in check.rows if not output.ok]
    return [row for row in range(batch.size) if any(is_of_row(path, row) for path in failed)]


def _most_padded(batch: Batch, rows: list[int]) -> int:
    if not batch.lengths:
        return min(rows)
    return min(rows, key=lambda row: batch.lengths[row])


def _why_rows_differ(side: Side, batch: Batch, wrong_rows: list[int]) -> tuple[Cause, str]:
    if all(batch.is_padded(row) for row in wrong_rows):
        return "padding", "only padded rows differ, so the padding reaches real positions"
    remedy = _training_remedy(side, "batch-norm")
    if remedy:
        return "training-mode", f"a row depends on the other rows; {remedy}"
    message = (
        "a row with no padding depends on the other rows; look for statistics over the "
        "batch, or a reshape that mixes rows"
    )
    if not batch.lengths:
        message += ". If the rows are padded, give lengths="
    return "unknown", message


def _with_cause(finding: Finding, cause: Cause, message: str) -> Finding:
    if finding.cause == "non-finite":
        return finding
    return replace(finding, cause=cause, confirmed=False, message=message)
