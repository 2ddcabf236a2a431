"""All that every attempt at a conversion shares, found by running both models once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from .. import backends
from ..backends.protocol import Capability
from ..checks.batching.batches import paddings
from ..checks.compare import tensors_of
from ..core.masks import Masks, select
from ..core.store import Store
from ..core.taps import Event
from ..core.tensors import HALF, coarsest, is_inexact, roundoff
from ..core.terms import Term
from ..core.trace import Capture
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side, parameters
from ..weights.models.weight_map import WeightMap
from .likeness import UNLIKE, distance
from .parts import LayerPart, source_parts, target_parts
from .sizes import Sizes
from .writer import Writer

# Two tensors match within so many roundings. A wrong choice is off by far more.
MATCHED_SINGLE, MATCHED_HALF = 400, 8
# A head that the outputs do not use runs among the last few layers.
LAST_TESTED = 3


@dataclass(frozen=True)
class Plan:
    target: Side
    spec: RunSpec
    writer: Writer
    sources: list[LayerPart]
    repeated: list[list[LayerPart]]  # the sources that are calls of one layer
    reserved: frozenset[LayerPart]  # the sources that the user's rules have taken
    fixed: frozenset[str]  # the target's weights that rules have settled
    at_entry: Mapping[str, list[LayerPart]]  # the target's parts, by the module that brings them
    enters_the_model: bool  # a run that calls one of its methods does not, but reads its weights
    unused: frozenset[LayerPart]  # they run, but no output depends on them
    sizes: Sizes
    limit: float
    padded: bool
    error_of: Callable[[Any], float]  # of the target's output
    # The runs add to this: by a part's pattern, those of its guesses that a later part needed.
    refuted: dict[Hashable, set[Hashable]] = field(default_factory=lambda: defaultdict(set))


def plan_for(
    ruled: WeightMap, source: Side, target: Side, writer: Writer, store: Store, mask: Any
) -> Plan:
    """`ruled` holds what the user's rules settle. `store` keeps the source's activations."""
    source_spec, target_spec, digits = _specs(source, target)
    capture = Capture(store, narrow=source_spec.upcast_from is not None)
    expected = source.watch(source_spec, capture).output
    survey = _TargetSurvey(target, target_spec, writer)
    sources = source_parts(ruled.source, capture.finish({}), ruled.target)
    masks = Masks(mask, expected, [], backends.export)
    padded = mask is not None or any(True for _ in paddings(source.inputs))
    taken = {weight.name for weight in ruled.paired_sources} | ruled.ruling.dropped
    at_entry, unused = survey.parts_by_module()
    return Plan(
        target=target,
        spec=target_spec,
        writer=writer,
        sources=sources,
        repeated=_repeated(sources),
        reserved=frozenset(part for part in sources if part.unit.main.weight.name in taken),
        fixed=frozenset(ruled.links.keys() | ruled.ruling.kept),
        at_entry=at_entry,
        enters_the_model=survey.enters_the_model,
        unused=unused,
        sizes=Sizes.of(ruled.source, ruled.target),
        limit=roundoff(digits) * (MATCHED_HALF if digits in HALF else MATCHED_SINGLE),
        padded=padded,
        error_of=partial(_output_error, expected, masks, padded),
    )


def _repeated(sources: list[LayerPart]) -> list[list[LayerPart]]:
    calls = defaultdict(list)
    for part in sources:
        if part.member is None:
            calls[part.unit].append(part)
    return [parts for parts in calls.values() if len(parts) > 1]


def _specs(source: Side, target: Side) -> tuple[RunSpec, RunSpec, str]:
    """How to run each side, and the coarsest dtype that either then computes in."""
    specs = []
    digits = "float32"
    for side in (source, target):
        # In 16 bits a wrong choice may be lost in the noise, so such a side runs in float64.
        if side.digits in HALF and Capability.FLOAT64 in side.can:
            specs.append(RunSpec("to convert its weights", upcast_from=side.precision))
        else:
            specs.append(RunSpec("to convert its weights"))
            digits = coarsest(digits, side.digits)
    source_spec, target_spec = specs
    # The target can hold only rounded weights, so the source is given the same.
    if target.precision in HALF and source.precision != target.precision:
        weights = tuple(parameters(source.models[0])), target.precision
        source_spec = replace(source_spec, round_weights=weights, round_inputs=target.precision)
    return source_spec, target_spec, digits


def _output_error(expected: Any, masks: Masks, padded: bool, output: Any) -> float:
    errors = []
    for path, (ref, cand) in tensors_of(expected, output).items():
        if is_inexact(ref.dtype) and ref.shape == cand.shape:
            mask = masks.over(path, ref.shape)
            errors.append(distance(select(ref, mask).values(), select(cand, mask).values(), padded))
    return max(errors, default=UNLIKE)


class _TargetSurvey:
    """Which of the target's layers a run calls, and which of its weights the outputs depend on."""

    def __init__(self, target: Side, spec: RunSpec, writer: Writer) -> None:
        self._target, self._spec, self._writer = target, spec, writer
        self._calls: Counter[str] = Counter()
        self._untouched = target.watch(spec, self._count, reading=set()).output

    def _count(self, event: Event) -> None:
        if event.edge == "in":
            self._calls[event.layer] += 1

    @property
    def enters_the_model(self) -> bool:
        return "" in self._calls

    def parts_by_module(self) -> tuple[dict[str, list[LayerPart]], frozenset[LayerPart]]:
        """The parts to decide as each module is entered, and those that reach no output."""
        parts = target_parts(self._writer.target, self._calls, self._writer.source)
        last_called = self._in_order_of_calls(parts)[-LAST_TESTED:]
        at_entry = defaultdict(list)
        unused = set()
        for siblings in _by_pattern(parts):
            is_called = any(not part.hidden for part in siblings)
            may_be_a_head = len(siblings) == 1 and siblings[0] in last_called
            is_used = (is_called and not may_be_a_head) or self._affects_outputs(siblings[0])
            if not is_used:
                unused.update(siblings)
            if is_called or is_used:
                for part in _as_entered(siblings, is_called):
                    at_entry[part.module].append(part)
        position = {part.name: index for index, part in enumerate(parts)}
        for entering in at_entry.values():
            entering.sort(key=lambda part: position[part.name])
        return dict(at_entry), frozenset(unused)

    def _in_order_of_calls(self, parts: list[LayerPart]) -> list[LayerPart]:
        order = {path: index for index, path in enumerate(self._calls)}
        called = [part for part in parts if not part.hidden]
        return sorted(called, key=lambda part: order.get(part.module, -1))

    def _affects_outputs(self, part: LayerPart) -> bool:
        """Whether they change when its weight is NaN."""
        writer = self._writer
        weight = writer.target.weights[part.unit.main.weight.name]
        if not is_inexact(weight.dtype) or not weight.persistent:
            return False
        if weight.tied_to or weight.name in writer.written:
            return True
        writer.put(weight.name, Term.full(weight.shape, np.nan))
        try:
            output = self._target.watch(self._spec, lambda event: None, reading=set()).output
            pairs = tensors_of(self._untouched, output).values()
            return not all(np.array_equal(before.data, after.data) for before, after in pairs)
        except RunError:
            return True
        finally:
            writer.restore(weight.name)


def _by_pattern(parts: list[LayerPart]) -> list[list[LayerPart]]:
    siblings = defaultdict(list)
    for part in parts:
        siblings[part.pattern].append(part)
    return list(siblings.values())


def _as_entered(siblings: list[LayerPart], is_called: bool) -> Iterator[LayerPart]:
    """If some are called, all wait for a call of their own.

    An expert that random weights did not choose may be chosen yet.
    """
    for part in siblings:
        yield replace(part, module=part.unit.layer.path) if is_called and part.hidden else part
