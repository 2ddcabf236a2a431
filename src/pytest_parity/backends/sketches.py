"""A whole run of a model, played again call by call, and a small sample of each result.

The sample is a result's largest magnitudes. No layout changes those, a fused tensor shares them
with its parts, and they lie so far apart that even in float32 two are hardly equal by chance.
A result is dropped after its last use, so a replay takes no more memory than the run did.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ..core.tensors import Array, Tensor, is_inexact
from ..core.thresholds import SENTINEL
from .programs import ListedOp, Natives, Op, add_parts, called, map_nested

KEPT = 512
# So many times as many are looked at, since a tensor may hold each value several times.
REPEATS = 8

Weights = Mapping[str, Array]  # other values, by name


def largest_magnitudes(values: Array) -> Array:
    """Ascending and each once, without zeros and the fills of masks."""
    magnitudes = _magnitudes(values)
    surplus = magnitudes.size - KEPT * REPEATS
    if surplus > 0:
        magnitudes = np.partition(magnitudes, surplus)[surplus:]
    distinct = np.unique(magnitudes)
    return np.asarray(distinct[distinct > 0][-KEPT:], np.float64)


def energy_of(values: Array) -> float:
    """The sum of the squares. No layout changes it, and it feels a fault in small values."""
    magnitudes = _magnitudes(values).astype(np.float64, copy=False)
    return float(magnitudes @ magnitudes)


def _magnitudes(values: Array) -> Array:
    """Flat, and without the fills of masks, which each side may choose for itself."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag])
    magnitudes: Array = np.abs(values).reshape(-1)
    if magnitudes.max(initial=0) < SENTINEL:
        return magnitudes
    return np.asarray(magnitudes[magnitudes < SENTINEL])


class Excerpt(NamedTuple):
    """Some calls of a whole run, from which to make a `Program`."""

    calls: dict[int, Op]  # by their numbers in the whole run
    natives: Natives


class WholeRun:
    """The calls that lead to one result, each known by its number. A replay changes no model."""

    def __init__(self, result: Op, natives: Natives) -> None:
        self._natives = natives
        self._ops = _ancestry([result], _sources)

    def sketch(self, weights: Weights | None = None) -> list[ListedOp]:
        """Every step, with its sample. A fused call is also listed by its parts."""
        steps: list[ListedOp] = []
        positions: dict[Op, int] = {}  # in `steps`
        with self._natives.running(), np.errstate(all="ignore"):
            for number, (op, native) in enumerate(self._replay(self._ops, {}, weights or {})):
                last_parts = self._add_parts(op, native, steps, positions)
                inputs = tuple(last_parts or [positions[source] for source in _sources(op)])
                # A weight can be read from its model, where it is needed.
                sample, energy = None, 0.0
                if op.shape is not None and not op.weight:
                    result = self._natives.export(native(op))
                    sample = _sample_of(result)
                    energy = 0.0 if sample is None else energy_of(result.values())
                positions[op] = len(steps)
                step = ListedOp(
                    op.name, inputs, sample, op.stack, op.layer, op.weight, op.literals(), number
                )
                steps.append(step._replace(shape=op.shape, taps=op.taps, energy=energy))
        return steps

    def window(
        self, numbers: Collection[int], sampled: Collection[int], weights: Weights
    ) -> Callable[[Weights], list[Array]]:
        """A function that runs these calls alone, with further changes to the weights.

        It gives the samples of the `sampled` calls, in the order in which those ran.
        """
        ops = [self._ops[number] for number in sorted(numbers)]
        wanted = {self._ops[number] for number in sampled}
        known = self._read_by(ops, weights)

        def samples(changes: Weights) -> list[Array]:
            with self._natives.running(), np.errstate(all="ignore"):
                return [
                    largest_magnitudes(self._natives.export(native(op)).values())
                    for op, native in self._replay(ops, known, {**weights, **changes})
                    if op in wanted
                ]

        return samples

    def excerpt(self, numbers: Collection[int]) -> Excerpt:
        """Copies of these calls, which are given all that they read of the others."""
        ops = [self._ops[number] for number in sorted(numbers)]
        copies = {}
        for op, native in self._read_by(ops, {}).items():
            copies[op] = replace(op, name="given", function=None, arguments={}, native=native)

        def copy_of(value: Any) -> Any:
            return copies[value] if isinstance(value, Op) else value

        for op in ops:
            arguments = {key: map_nested(copy_of, value) for key, value in op.arguments.items()}
            copies[op] = replace(op, arguments=arguments)
        return Excerpt({number: copies[self._ops[number]] for number in numbers}, self._natives)

    def _read_by(self, ops: list[Op], weights: Weights) -> dict[Op, Any]:
        """The results that these calls read, of all other calls."""
        outside = {source for op in ops for source in op.inputs}.difference(ops)
        before = _ancestry(outside, lambda op: op.inputs)
        with self._natives.running(), np.errstate(all="ignore"):
            replay = self._replay(before, {}, weights)
            return {op: native(op) for op, native in replay if op in outside}

    def _add_parts(
        self, op: Op, native: Callable[[Any], Any], steps: list[ListedOp], positions: dict[Op, int]
    ) -> list[int]:
        parts = self._natives.finer_parts(op, lambda: called(op, op.arguments, native))
        sources = {id(native(source)): positions[source] for source in op.inputs}
        return add_parts(op, parts, sources, steps, self._listed)

    def _listed(self, native: Any) -> tuple[Tensor | None, tuple[int, ...]]:
        tensor = self._natives.export(native)
        return _sample_of(tensor), tensor.shape

    def _replay(
        self, ops: list[Op], known: dict[Op, Any], weights: Weights
    ) -> Iterator[tuple[Op, Callable[[Any], Any]]]:
        """Each call once it has run, with a function that gives its result and its inputs."""
        results = dict(known)
        uses_left = Counter(source for op in ops for source in op.inputs)

        def native(value: Any) -> Any:
            return results[value] if isinstance(value, Op) else value

        for op in ops:
            if op.weight is not None and op.weight in weights:
                results[op] = self._natives.like(weights[op.weight], op.native)
            else:
                results[op] = called(op, op.arguments, native)
            yield op, native
            uses_left.subtract(op.inputs)
            for done in {op, *op.inputs}:
                if not uses_left[done]:
                    del results[done]


def _sample_of(result: Tensor) -> Tensor | None:
    return Tensor.of(largest_magnitudes(result.values())) if is_inexact(result.dtype) else None


def _sources(op: Op) -> Sequence[Op]:
    return () if op.weight else (*op.inputs, *op.after)


def _ancestry(ends: Collection[Op], sources: Callable[[Op], Sequence[Op]]) -> list[Op]:
    """In the order in which they ran."""
    ancestors, waiting = set(ends), list(ends)
    while waiting:
        fresh = set(sources(waiting.pop())) - ancestors
        ancestors |= fresh
        waiting += fresh
    return sorted(ancestors, key=lambda op: op.time)
