"""Compares a port's weights with the prints that a recording has of the reference's.

A weight that is as it was when the recording was made keeps the result that it then had, by
value. One that has changed since is held to a checksum, and a sample tells how much of it differs.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...backends.protocol import Model
from ...core.modules import Weight
from ...core.tensors import Array, Tensor, coarsest, kind_of, roundoff
from ...core.thresholds import FACTOR
from ...limits.precision import take_inventory
from ...results import Check, Finding, Row
from ...verdict.causes import Cause
from ...weights.layers.equal_weights import equal_weights, stacks
from ..examining.pair import Pair
from ..judging.rows import EXACT

SAMPLE = 64
NO_VALUES = "the recording has only its fingerprint, so run with --parity-live to see how"


class Print(NamedTuple):
    """Stored data. Unlike the search's fingerprint, this changes when two rows change places."""

    shape: tuple[int, ...]
    checksum: int
    sample: Array


class WeightResult(NamedTuple):
    """Stored data. A weight that only one side has lacks the other's name."""

    reference: str | None
    candidate: str | None
    cause: Cause | None = None  # None if the two are equal
    message: str = ""
    compared: int = 0
    over: int = 0  # of those elements, how many differ


class KeptWeights(NamedTuple):
    """Stored data."""

    dtype: str  # to which both sides' floats are rounded
    reference: Mapping[str, Print]
    candidate: Mapping[str, Print]  # as it was then
    results: list[WeightResult]


def print_of(model: Model, name: str, dtype: str) -> Print:
    tensor = model.read(name)
    if kind_of(tensor.dtype) == "float":
        tensor = tensor.astype(dtype)
    elif kind_of(tensor.dtype) == "integer":  # whose width each framework chooses
        tensor = Tensor.of(tensor.data.astype(np.int64))
    flat = np.ascontiguousarray(tensor.data).reshape(-1)
    # A prime step, so that the sample does not fall into a few columns.
    indices = (
        np.arange(flat.size) if flat.size <= SAMPLE else np.arange(SAMPLE) * 1_000_003 % flat.size
    )
    sample = Tensor(flat[indices], tensor.dtype).values()
    return Print(tensor.shape, zlib.crc32(flat.view(np.uint8).data), sample)


def kept_weights(pair: Pair, by_value: Check) -> KeptWeights:
    reference, candidate = (side.models[0] for side in pair.sides)
    dtype = coarsest(*(side.precision or "float32" for side in pair.sides))
    ref_prints, cand_prints = (
        {name: print_of(model, name, dtype) for name in _weights_of(model)}
        for model in (reference, candidate)
    )
    equals = _equal_fingerprints(reference, candidate, dtype)
    findings, results = iter(by_value.findings), []
    for row in by_value.rows:
        if row.ok:
            sources = [*_namesakes(row.path, ref_prints), *equals.get(row.path, ())]
            results.append(
                WeightResult(next(iter(sources), row.path), row.path, compared=row.compared)
            )
        else:
            finding = next(findings)
            names = finding.reference, finding.candidate
            results.append(
                WeightResult(*names, finding.cause, finding.message, row.compared, row.over)
            )
    return KeptWeights(dtype, ref_prints, cand_prints, results)


def compared_by_prints(pair: Pair, stored: Any) -> Check:
    dtype, ref_prints, cand_prints, results = stored
    kept = KeptWeights(
        dtype,
        {name: Print(*fields) for name, fields in ref_prints.items()},
        {name: Print(*fields) for name, fields in cand_prints.items()},
        [WeightResult(*fields) for fields in results],
    )
    reference, candidate = (side.models[0] for side in pair.sides)
    equals = _equal_fingerprints(reference, candidate, dtype)
    computed = pair.models[1].shipment.computed_weights
    weights = _weights_of(candidate)
    rows, findings = [], []
    for result in _Rematch(kept, candidate, equals, computed).results():
        rows.append(_row(result, weights.get(result.candidate or "")))
        if result.cause:
            is_paired = None not in (result.reference, result.candidate)
            names = result.reference, result.candidate
            findings.append(Finding(*names, result.cause, is_paired, result.message))
    return Check("weights", "weights", tuple(rows), tuple(findings))


@dataclass(frozen=True)
class _Rematch:
    """The candidate as it is now, against what the recording has."""

    kept: KeptWeights
    candidate: Model
    equals: Mapping[str, list[str]]  # the reference's weights with the values of each of its own
    computed: tuple[str, ...]  # the parameters that its code fills

    def results(self) -> list[WeightResult]:
        weights = _weights_of(self.candidate)
        earlier = {result.candidate: result for result in self.kept.results}
        changed, anew = set(), []
        for name, weight in weights.items():
            now = print_of(self.candidate, name, self.kept.dtype)
            if self._is_as_it_was(weight, now):
                continue
            changed.add(name)
            if name in earlier or not _is_optional(weight):
                anew.append(self._judged(name, now, earlier.get(name)))
        taken = {result.reference for result in anew}
        for name in weights:
            taken.update(self.equals.get(name, ()))
        gone = self.kept.candidate.keys() - weights.keys()
        return [*self._still_standing(changed, gone, taken), *anew]

    def _still_standing(
        self, changed: Set[str], gone: Set[str], taken: Set[str | None]
    ) -> Iterator[WeightResult]:
        """The earlier results. `taken` are the reference's weights that have a partner now."""
        for result in self.kept.results:
            if result.candidate is None or result.candidate in gone:
                if result.reference is not None and result.reference not in taken:
                    yield _lone(result.reference, None)
            elif result.candidate not in changed:
                yield result

    def _is_as_it_was(self, weight: Weight, now: Print) -> bool:
        then = self.kept.candidate.get(weight.name)
        if then is None or then.shape != now.shape:
            return False
        if then.checksum == now.checksum:
            return True
        # A table that the code computes, such as a rotary one, may round otherwise on this machine.
        is_computed = not weight.persistent or weight.name in self.computed
        limit = FACTOR * roundoff(self.kept.dtype)
        return is_computed and np.allclose(now.sample, then.sample, limit, limit, equal_nan=True)

    def _judged(self, name: str, now: Print, earlier: WeightResult | None) -> WeightResult:
        size = int(np.prod(now.shape))
        standards = self._standards(name, now, earlier)
        for source, standard in standards:
            if standard.checksum == now.checksum:
                return WeightResult(source, name, compared=size)
        if standards:
            source, standard = standards[0]
            over = max(1, round(size * float(np.mean(standard.sample != now.sample))))
            message = f"it has other values than the reference's {source}; {NO_VALUES}"
            return WeightResult(source, name, "weight-differs", message, size, over)
        if sources := self.equals.get(name):  # it is now fused, split or transposed
            return WeightResult(sources[0], name, compared=size)
        if namesakes := _namesakes(name, self.kept.reference):  # such as a table that was padded
            shapes = (
                f"{now.shape} against the reference's {self.kept.reference[namesakes[0]].shape}"
            )
            return WeightResult(namesakes[0], name, "shape", f"its shape is {shapes}")
        return _lone(None, name)

    def _standards(
        self, name: str, now: Print, earlier: WeightResult | None
    ) -> list[tuple[str, Print]]:
        """What a weight should equal, in its own shape, each with the reference's name for it."""
        standards = []
        sources = _namesakes(name, self.kept.reference)
        if earlier and earlier.reference:
            sources.insert(0, earlier.reference)
            if earlier.cause is None and name in self.kept.candidate:  # in the port's own layout
                standards.append((earlier.reference, self.kept.candidate[name]))
        # Equal values elsewhere do not excuse one that has a counterpart: two may be exchanged.
        for source in sources or self.equals.get(name, []):
            if source in self.kept.reference:
                standards.append((source, self.kept.reference[source]))
        return [(source, standard) for source, standard in standards if standard.shape == now.shape]


def _weights_of(model: Model) -> dict[str, Weight]:
    return {weight.name: weight for layer in model.layers() for weight in layer.weights}


def _is_optional(weight: Weight) -> bool:
    """A buffer that the comparison by value passed over, or would have."""
    return weight.buffer and (not weight.persistent or weight.size == 1)


def _namesakes(name: str, others: Mapping[str, Print]) -> list[str]:
    """One model may hold the other, under a prefix."""
    if name in others:
        return [name]
    return [other for other in others if other.endswith(f".{name}") or name.endswith(f".{other}")]


def _equal_fingerprints(reference: Model, candidate: Model, dtype: str) -> dict[str, list[str]]:
    inventories = take_inventory(reference, dtype), take_inventory(candidate, dtype)
    equals = {name: sorted(sources) for name, sources in equal_weights(*inventories).items()}
    for stack in stacks(*inventories):
        for name in stack.cand:
            equals.setdefault(name, list(stack.ref))
    return equals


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
