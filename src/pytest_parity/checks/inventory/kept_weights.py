"""Compares a port's weights with the prints that a recording has of the reference's.

A weight that is as it was when the recording was made keeps the result that it then had, by
value. One that has changed since is held to its print, whose sample tells how much of it differs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ...core.modules import Weight
from ...core.names import are_namesakes
from ...core.tensors import Tensor
from ...core.thresholds import SAME_WEIGHT, WIDESPREAD
from ...limits.precision import take_inventory
from ...results import Check, Finding, Row
from ...verdict.causes import Cause
from ...weights.layers.equal_weights import equal_or_stacked
from ..judging.rows import EXACT
from ..weights import rows_with_findings
from .reach import Reach, Reaches
from .tables import as_compared, printed_dtype
from .weight_prints import Print, TablePrinter, as_printed, print_of

NO_VALUES = "the recording has only its fingerprint, so run with --parity-live to see how"


class ComparedWeights(NamedTuple):
    check: Check
    # The candidate's tables that differ by so little that another machine's rounding might do it.
    doubtful: frozenset[str] = frozenset()
    is_by_value: bool = True  # or else a row's count of differing elements is an estimate


class WeightResult(NamedTuple):
    """Stored data. A weight that only one side has lacks the other's name."""

    reference: str | None
    candidate: str | None
    cause: Cause | None = None  # None if the two are equal
    message: str = ""
    compared: int = 0
    over: int = 0  # of those elements, how many differ
    is_doubtful: bool = False


class KeptWeights(NamedTuple):
    """Stored data."""

    dtype: str  # of the coarser model, in which fingerprints are taken
    reference: Mapping[str, Print]
    candidate: Mapping[str, Print]  # as it was then
    results: list[WeightResult]


def kept_weights(reaches: Reaches, by_value: Check) -> KeptWeights:
    dtype = printed_dtype(reaches)
    results = list(_results_of(by_value, reaches[0], _equal_fingerprints(reaches, dtype)))
    ref_dtypes, cand_dtypes = _dtypes_compared_in(results, reaches)
    printer = TablePrinter.within(reaches[0].shipped.archive.budget)
    ref_prints = _prints_of(reaches[0], ref_dtypes, dtype, printer)
    cand_prints = _prints_of(reaches[1], cand_dtypes, dtype, printer)
    return KeptWeights(dtype, ref_prints, cand_prints, results)


def _results_of(
    by_value: Check, reference: Reach, equals: Mapping[str, list[str]]
) -> Iterator[WeightResult]:
    for row, finding in rows_with_findings(by_value):
        if finding is None:
            sources = [*_namesakes(row.path, reference.weights), *equals.get(row.path, ())]
            yield WeightResult(next(iter(sources), row.path), row.path, compared=row.compared)
        else:
            names = finding.reference, finding.candidate
            yield WeightResult(*names, finding.cause, finding.message, row.compared, row.over)


def _dtypes_compared_in(
    results: list[WeightResult], reaches: Reaches
) -> tuple[dict[str, str], dict[str, str]]:
    """By the names of each side's weights that have a counterpart."""
    ref_weights, cand_weights = reaches[0].weights, reaches[1].weights
    of_reference, of_candidate = {}, {}
    for ref_name, cand_name, *_ in results:
        if ref_name in ref_weights and cand_name in cand_weights:
            ref, _ = as_compared(reaches, ref_name, cand_name)
            of_reference[ref_name] = of_candidate[cand_name] = ref.dtype
    return of_reference, of_candidate


def _prints_of(
    reach: Reach, dtypes: Mapping[str, str], usual_dtype: str, printer: TablePrinter
) -> dict[str, Print]:
    # An exporter computes a graph's constants, perhaps again on another machine.
    may_round = reach.computed_tables | reach.constants
    prints = {}
    for name in reach.weights:
        tensor = as_printed(reach.model.read(name), dtypes.get(name, usual_dtype))
        prints[name] = printer.print_of(tensor) if name in may_round else print_of(tensor)
    return prints


def compared_by_prints(reaches: Reaches, stored: Any) -> ComparedWeights:
    dtype, ref_prints, cand_prints, earlier = stored
    kept = KeptWeights(
        dtype,
        {name: Print.restored(fields) for name, fields in ref_prints.items()},
        {name: Print.restored(fields) for name, fields in cand_prints.items()},
        [WeightResult(*fields) for fields in earlier],
    )
    results = _Rematch(kept, *reaches, _equal_fingerprints(reaches, dtype)).results()
    weights = reaches[1].weights
    rows, findings = [], []
    for result in results:
        rows.append(_row(result, weights.get(result.candidate or "")))
        if result.cause:
            is_paired = None not in (result.reference, result.candidate)
            names = result.reference, result.candidate
            findings.append(Finding(*names, result.cause, is_paired, result.message))
    doubtful = frozenset(row.path for row, result in zip(rows, results) if result.is_doubtful)
    check = Check("weights", "weights", tuple(rows), tuple(findings))
    return ComparedWeights(check, doubtful, is_by_value=False)


class _Standard(NamedTuple):
    """What a weight of the candidate should equal."""

    source: str  # the reference's name for it
    expected: Print


@dataclass(frozen=True)
class _Rematch:
    """The candidate as it is now, against what the recording has."""

    kept: KeptWeights
    reference: Reach
    candidate: Reach
    equals: Mapping[str, list[str]]  # the reference's weights with the values of each of its own

    def results(self) -> list[WeightResult]:
        changed, anew = set(), []
        for name, weight in self.candidate.weights.items():
            tensor = self.candidate.model.read(name)
            if self._is_as_it_was(name, tensor):
                continue
            changed.add(name)
            standards = self._standards(name, tensor)
            if not self._is_passed_over(weight, standards):
                anew.append(self._judged(name, tensor, standards))
        taken = {result.reference for result in anew}
        for name in self.candidate.weights:
            taken.update(self.equals.get(name, ()))
        return [*self._still_standing(changed, taken), *anew]

    @cached_property
    def _earlier(self) -> dict[str | None, WeightResult]:
        return {result.candidate: result for result in self.kept.results}

    @cached_property
    def _gone(self) -> list[str]:
        return [name for name in self.kept.candidate if name not in self.candidate.weights]

    def _still_standing(self, changed: Set[str], taken: Set[str | None]) -> Iterator[WeightResult]:
        """The earlier results. `taken` are the reference's weights that have a partner now."""
        gone = set(self._gone)
        for result in self.kept.results:
            if result.candidate is None or result.candidate in gone:
                if result.reference is not None and result.reference not in taken:
                    yield _lone(result.reference, None)
            elif result.candidate not in changed:
                yield result

    def _is_as_it_was(self, name: str, tensor: Tensor) -> bool:
        then = self.kept.candidate.get(name)
        return then is not None and then.likeness(tensor) == "same"

    def _is_passed_over(self, weight: Weight, standards: list[_Standard]) -> bool:
        """A port need not have such a buffer, so it counts only where it has a counterpart."""
        is_optional = weight.buffer and (not weight.persistent or weight.size == 1)
        if not is_optional or weight.name in self._earlier:
            return False
        had_no_counterpart = weight.name in self.kept.candidate
        return had_no_counterpart or not standards

    def _judged(self, name: str, tensor: Tensor, standards: list[_Standard]) -> WeightResult:
        if standards:
            return self._held_to(standards, name, tensor)
        if sources := self.equals.get(name):  # it is now fused, split or transposed
            return WeightResult(sources[0], name, compared=tensor.size)
        if namesakes := _namesakes(name, self.kept.reference):  # such as a table that was padded
            ref_shape = self.kept.reference[namesakes[0]].shape
            if ref_shape == tensor.shape:  # but it has fewer digits than were printed
                return WeightResult(namesakes[0], name, "weight-differs", NO_VALUES)
            message = f"its shape is {tensor.shape} against the reference's {ref_shape}"
            return WeightResult(namesakes[0], name, "shape", message)
        return _lone(None, name)

    def _standards(self, name: str, tensor: Tensor) -> list[_Standard]:
        """The likeliest first."""
        standards = [*self._as_paired_before(name)]
        standards += self._of_the_reference(_namesakes(name, self.kept.reference))
        # Equal values elsewhere do not excuse one that has a counterpart: two may be exchanged.
        if not standards:
            standards = self._of_the_reference(self.equals.get(name, []))
        if not standards:
            standards = [*self._under_a_former_name(tensor)]
        return [standard for standard in standards if standard.expected.can_judge(tensor)]

    def _as_paired_before(self, name: str) -> Iterator[_Standard]:
        earlier = self._earlier.get(name)
        if earlier is None or earlier.reference is None:
            return
        if earlier.cause is None and name in self.kept.candidate:  # in the port's own layout
            yield _Standard(earlier.reference, self.kept.candidate[name])
        yield from self._of_the_reference([earlier.reference])

    def _of_the_reference(self, names: list[str]) -> list[_Standard]:
        prints = self.kept.reference
        return [_Standard(name, prints[name]) for name in names if name in prints]

    def _under_a_former_name(self, tensor: Tensor) -> Iterator[_Standard]:
        """A weight that was both renamed and damaged still has most of its values."""
        for name in self._gone:
            then = self.kept.candidate[name]
            if then.shape != tensor.shape:
                continue
            if then.share_changed(tensor, beyond_rounding=True) <= SAME_WEIGHT:
                yield from self._as_paired_before(name)

    def _held_to(self, standards: list[_Standard], name: str, tensor: Tensor) -> WeightResult:
        likenesses = [standard.expected.likeness(tensor) for standard in standards]
        if "same" in likenesses:
            source = standards[likenesses.index("same")].source
            return WeightResult(source, name, compared=tensor.size)
        is_near = "near" in likenesses
        source, expected = standards[likenesses.index("near")] if is_near else standards[0]
        # Rounding in most of a table must not make damage in one row look like a rewriting.
        share = expected.share_changed(tensor, beyond_rounding=not is_near)
        is_wholly_near = is_near and expected.grids is not None
        if is_wholly_near and share >= WIDESPREAD and source in self.reference.computed_tables:
            return WeightResult(source, name, compared=tensor.size)  # as by value: it is rounding
        over = max(1, round(tensor.size * share))
        message = f"it has other values than the reference's {source}; {NO_VALUES}"
        return WeightResult(source, name, "weight-differs", message, tensor.size, over, is_near)


def _namesakes(name: str, others: Collection[str]) -> list[str]:
    if name in others:
        return [name]
    return [other for other in others if are_namesakes(name, other)]


def _equal_fingerprints(reaches: Reaches, dtype: str) -> dict[str, list[str]]:
    reference, candidate = (take_inventory(reach.model, dtype) for reach in reaches)
    equals = equal_or_stacked(reference, candidate)
    return {name: sorted(sources) for name, sources in equals.items()}


def _lone(reference: str | None, candidate: str | None) -> WeightResult:
    label = "reference" if reference else "candidate"
    return WeightResult(reference, candidate, "structure", f"only the {label} has it")


def _row(result: WeightResult, weight: Weight | None) -> Row:
    return Row(
        result.candidate or result.reference or "",
        ok=result.cause is None,
        shape=weight.shape if weight else None,
        dtype=weight.dtype if weight else None,
        compared=result.compared,
        over=result.over,
        allowed=EXACT,
        cause=result.cause,
        detail=result.message,
    )
