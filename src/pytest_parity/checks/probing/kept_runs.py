"""The reference's outputs on one input, made small enough for a recording to keep dozens.

The logits of 1,000 tokens fill 200 MB, so a large tensor is kept as a sketch: see `sketches.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ... import backends
from ...core.leaves import pair_leaves
from ...core.masks import Masks, select
from ...core.tensors import Tensor
from ...results import Check
from ...sides.recorded import RunTable, with_table
from ...sides.runs import RunError
from ...sides.side import Side, leaving_no_trace
from ..compare import Criteria, tensors_of
from ..judging.end_to_end import end_to_end
from .sketches import fold_of, sample_of

MIN_SAMPLE = 256
# An element is kept in float32 and in float64, and a small sample in three further runs.
BYTES_PER_ELEMENT = 12
BYTES_PER_ELEMENT_IF_SMALL = 24
SMALL_SAMPLE = 20_000
# Of the budget, for the samples of about so many inputs.
SHARE_OF_SAMPLES, USUAL_INPUTS = 1 / 4, 48
SAMPLED = "the recording has only samples and sums of these outputs; --parity-live places the fault"
# In the keys of a sample, which recordings hold.
UNNAMED, SHAPE_OF, SUMS_OF = "output", "shape of ", "sums of "
_PLAIN = (bool, int, float, str, bytes)


class KeptRun(NamedTuple):
    """Stored data."""

    elements: int  # of all the outputs together
    masks: dict[str, Tensor]  # by an output's path
    table: RunTable


def sample_for(size: float, inputs: int) -> int:
    """The elements that each of so many inputs may keep, in so many bytes."""
    elements = int(size / (inputs * BYTES_PER_ELEMENT))
    if elements < SMALL_SAMPLE:
        elements = int(size / (inputs * BYTES_PER_ELEMENT_IF_SMALL))
    return max(elements, MIN_SAMPLE)


def usual_sample(budget: int) -> int:
    return sample_for(budget * SHARE_OF_SAMPLES, USUAL_INPUTS)


def kept_run(
    reference: Side,
    candidate: Side,
    criteria: Criteria,
    like: Any,
    elements: int,
    known_to_agree: bool = False,
) -> KeptRun | None:
    """`like` is the reference's output on the first input.

    None if the reference raises, or if the sketches would raise a false alarm.
    """
    try:
        with leaving_no_trace(reference):
            output = reference.run().output
    except RunError:
        return None
    kept = KeptRun(elements, _masks_by_path(output, criteria), {})
    # Judging it makes the reruns that a replay will ask for, and those fill the table.
    check = judge_kept_run("probe", reference, candidate, criteria, kept, like)
    return None if known_to_agree and check.differs else kept


def judge_kept_run(
    name: str, reference: Side, candidate: Side, criteria: Criteria, stored: Any, like: Any
) -> Check:
    kept = KeptRun(*stored)
    sample = partial(_sample, kept, criteria.ignore)
    sampled_ref = with_table(reference.seen_through(lambda ref: sample(ref, ref)), kept.table)
    # The candidate's outputs take their paths from the reference's, as in any comparison.
    sampled_cand = candidate.seen_through(lambda cand: sample(like, cand))
    of_samples = replace(criteria, mask=None, ignore=())
    with leaving_no_trace(reference, candidate):
        check = end_to_end(name, "bisect", sampled_ref, sampled_cand, of_samples)
    return _as_of_whole_outputs(check)


def _as_of_whole_outputs(check: Check) -> Check:
    """Without what only the sample has: its indices, its shapes' rows and a lone output's name."""
    rows = []
    failing = {row.path for row in check.rows if not row.ok}
    # The sums say nothing new of an output whose sample differs.
    repeated = {SUMS_OF + path for path in failing}
    for row in check.rows:
        if row.path in repeated or (row.ok and row.path.startswith(SHAPE_OF)):
            continue
        if row.max:
            row = replace(row, worst=(), heat=None)
        rows.append(replace(row, path="") if row.path == UNNAMED else row)
    findings = tuple(
        replace(finding, reference=None, candidate=None)
        if finding.candidate == UNNAMED
        else finding
        for finding in check.findings
        if finding.candidate not in repeated
    )
    notes = (*check.notes, SAMPLED) if check.differs else check.notes
    return replace(check, rows=tuple(rows), findings=findings, notes=notes, ref=None, cand=None)


def _masks_by_path(output: Any, criteria: Criteria) -> dict[str, Tensor]:
    masks = Masks(criteria.mask, output, [], backends.export)
    by_path = {}
    for path, (tensor, _) in tensors_of(output, output, criteria.ignore).items():
        mask = masks.over(path, tensor.shape)
        if mask is not None:
            by_path[path] = Tensor.of(mask)
    return by_path


def _sample(kept: KeptRun, ignore: tuple[str, ...], like: Any, output: Any) -> Mapping[str, Any]:
    leaves = pair_leaves(like, output, backends.is_tensor, ignore).pairs
    tensors = sum(backends.is_tensor(leaf.cand) for leaf in leaves)
    sample: dict[str, Any] = {}
    for leaf in leaves:
        name = leaf.path or UNNAMED
        if backends.is_tensor(leaf.cand):
            tensor, mask = backends.export(leaf.cand), kept.masks.get(leaf.path)
            sample |= _sketched(name, tensor, mask, kept.elements // tensors)
        elif isinstance(leaf.cand, _PLAIN):
            sample[name] = leaf.cand
    return sample


def _sketched(name: str, tensor: Tensor, mask: Tensor | None, elements: int) -> dict[str, Any]:
    """With its shape, which the sketch no longer shows."""
    sketch: dict[str, Any] = {SHAPE_OF + name: str(tensor.shape)}
    if mask is not None and mask.shape == tensor.shape[: len(mask.shape)]:
        tensor = select(tensor, mask.data)
    if tensor.size <= max(elements, MIN_SAMPLE):
        sketch[name] = tensor.copy()
    else:
        sketch[name] = sample_of(tensor, elements // 2)
        sketch[SUMS_OF + name] = fold_of(tensor, elements // 2)
    return sketch
