"""One side's whole run, as steps with a sample of each result, and what each depends on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..backends.programs import ListedOp
from ..core.modules import Inventory
from ..core.taps import Tap
from ..core.tensors import Array
from ..core.thresholds import BESIDE_PADDING
from ..diagnose.calls import GIVEN, MOVES
from .pool import MAX_PARTS, Pool, loops_among

# These read only a shape.
_NO_VALUES = frozenset({"shape", "size", "rank", "zeroslike", "oneslike"})
# These read their first tensor for its values, and any other for its shape or its dtype.
_FIRST_ALONE = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
# These also leave every magnitude as it is.
_NO_ARITHMETIC = MOVES | {"neg", "abs", "pad", "dropout", "unsafe_view", "repeat", "tile"}


class Counted(NamedTuple):
    """Of a result's values, those that the outputs depend on."""

    sample: Array
    size: int
    energy: float


class Sketch:
    """One side's steps, each known by its index, and what each depends on."""

    def __init__(self, label: str, steps: list[ListedOp], model: Inventory) -> None:
        self.label, self.steps, self.model = label, steps, model
        self.inputs = [_read_for_values(step) for step in steps]
        # For each step that no input of the model reaches: the weights that it is made of.
        self.weights: dict[int, frozenset[str]] = {}
        self.data: set[int] = set()  # those that an input reaches, through a weight or as floats
        self.landmarks: set[int] = set()  # those that apply a weight to what an input has reached
        self.counted: dict[int, Counted] = {}  # for the results with padding
        self.knows_its_padding = False  # whether `counted` has all such results between layers
        self.verified: set[int] = set()  # the steps whose whole result is known to be right
        self._trace_weights_and_data()

    def _trace_weights_and_data(self) -> None:
        buffers = {w.name for layer in self.model.layers for w in layer.weights if w.buffer}
        for index, step in enumerate(self.steps):
            sources = self.inputs[index]
            constant = [self.weights[source] for source in sources if source in self.weights]
            names = frozenset[str]().union(*constant)
            is_an_input = step.name == GIVEN and not step.weight and not sources
            if step.weight:
                self.weights[index] = frozenset({step.weight})
            elif len(constant) == len(sources) and not is_an_input:
                self.weights[index] = names
            elif names - buffers and step.name != GIVEN:
                self.landmarks.add(index)
                self.data.add(index)
            elif not self.data.isdisjoint(sources) or (is_an_input and step.value is not None):
                self.data.add(index)

    def sample(self, index: int) -> Array | None:
        value = self.steps[index].value
        return None if value is None else value.data

    def size(self, index: int) -> int:
        """-1 for a result that is not one tensor."""
        shape = self.steps[index].shape
        return -1 if shape is None else math.prod(shape)

    def without_padding(self, index: int) -> Counted | None:
        """None if it is not known which of its values are padding."""
        if index in self.counted:
            return self.counted[index]
        if index in self.padded or index not in self.pooled:
            return None
        return Counted(self.pooled[index], self.size(index), self.steps[index].energy)

    def call_of(self, index: int) -> int:
        """The number of its call. The parts of a fused call are listed just before it."""
        return next(step.op for step in self.steps[index:] if step.op is not None)

    def ends_a_call(self, index: int) -> bool:
        """Whether it is a whole call's result, or one of several, and no part of a fused call."""
        return self.steps[index].op is not None

    def computes(self, index: int) -> bool:
        """Whether it makes new numbers. A tensor from code that was not seen does."""
        step = self.steps[index]
        if step.name == GIVEN:
            return bool(self.inputs[index])
        return step.name not in _NO_ARITHMETIC and index not in self._idle

    @cached_property
    def _idle(self) -> set[int]:
        """The steps that have just their one operand's sample, whatever a framework calls them."""
        idle = set()
        for index in self.data - self.landmarks:
            operands, sample = self.operands(index), self.sample(index)
            before = self.sample(operands[0]) if len(operands) == 1 else None
            if sample is not None and before is not None and np.array_equal(sample, before):
                idle.add(index)
        return idle

    def joins(self, index: int) -> bool:
        """Whether it sets a few results side by side, and not the many of a loop."""
        return not self.computes(index) and 1 < len(self.operands(index)) <= MAX_PARTS

    def keeps_its_values(self, index: int) -> bool:
        """Whether most of its largest values were given to the step that made it, as to a ReLU."""
        maker = self.source_of(index)
        # A call with several results, such as a maximum with its indices, has no sample itself.
        sample = self.sample(maker if maker in self.pooled else index)
        given = [self.sample(operand) for operand in self.operands(maker)]
        known = [values for values in given if values is not None and len(values)]
        if sample is None or not known:
            return False
        # Below its least number, a sample says nothing.
        largest = sample[sample >= max(values[0] for values in known)]
        return bool(np.isin(largest, np.concatenate(known)).sum() >= BESIDE_PADDING * len(largest))

    def mixes(self, index: int) -> bool:
        """Whether it gives other magnitudes if an operand's values are in another order or sign."""
        is_a_sum = self.steps[index].name in ("add", "sub") and len(self.operands(index)) > 1
        return is_a_sum and self.computes(index)

    def ancestry(self, ends: Iterable[int]) -> set[int]:
        ancestors = set(ends)
        for index in range(max(ancestors, default=0), -1, -1):
            if index in ancestors:
                ancestors.update(self.inputs[index])
        return ancestors

    def descendants(self, starts: Iterable[int]) -> set[int]:
        """With the starts themselves."""
        reached = set(starts)
        for index in range(min(reached, default=0), len(self.steps)):
            if not reached.isdisjoint(self.inputs[index]):
                reached.add(index)
        return reached

    def rest_of_layer(self, index: int) -> Iterator[int]:
        """This step, and those that its layer goes on to compute from it, such as a bias's sum."""
        reached = {index}
        yield index
        for later in range(index + 1, len(self.steps)):
            if self.steps[later].layer != self.steps[index].layer:
                if later in self.data:
                    return
            elif not reached.isdisjoint(self.inputs[later]):
                reached.add(later)
                yield later

    def end_of_layer(self, landmark: int) -> int:
        """The sum with a bias, if that is a call of its own. Otherwise the landmark."""
        for index in self.rest_of_layer(landmark):
            if index != landmark and self.computes(index):
                return index if self.adds_a_bias(index) else landmark
        return landmark

    def adds_a_bias(self, index: int) -> bool:
        return index in self.landmarks and self.steps[index].name == "add"

    def weights_of(self, index: int) -> list[str]:
        """Those that this step applies."""
        sources = (self.weights.get(source, ()) for source in self.inputs[index])
        return sorted(frozenset[str]().union(*sources))

    def source_of(self, index: int) -> int:
        """The step that made these values, before any were moved."""
        while not self.computes(index) and len(self.operands(index)) == 1:
            (index,) = self.operands(index)
        return index

    def whole_of(self, index: int) -> int:
        """The same, as long as no value was left out or repeated."""
        while index in self.data and index not in self.pooled and len(self.operands(index)) == 1:
            (index,) = self.operands(index)
        return index

    def operands(self, index: int) -> list[int]:
        """Its inputs without the axes, the shapes and the indices."""
        return [source for source in self.inputs[index] if source in self.data]

    @cached_property
    def pooled(self) -> dict[int, Array]:
        """The samples of the data, but for those that a move has only handed on."""
        samples = {}
        for index in sorted(self.data):
            sample, sources = self.sample(index), self.operands(index)
            is_whole = len(sources) == 1 and self.size(sources[0]) == self.size(index)
            if sample is not None and (self.computes(index) or not is_whole):
                samples[index] = sample
        return samples

    @cached_property
    def loops(self) -> list[tuple[int, ...]]:
        """The calls that one line of one layer makes, as for each item or each time step.

        A line may also serve every layer of a scan. So first come the calls that have as many
        weights behind them, and then all together.
        """
        steps = {index: self.steps[index] for index in self.pooled}
        lines = {index: (step.name, step.stack, step.layer) for index, step in steps.items()}
        one_caller = self._side_by_side(frames=None)
        return list(dict.fromkeys([*one_caller, *self.pieces, *loops_among(lines)]))

    @cached_property
    def pieces(self) -> list[tuple[int, ...]]:
        """The calls that make one quantity, whoever calls: a prompt's, say, and each token's."""
        return self._side_by_side(frames=1)

    def _side_by_side(self, frames: int | None) -> list[tuple[int, ...]]:
        """The calls that share so many inner frames, and have as many weights behind them."""
        depths: list[int] = []
        for index, sources in enumerate(self.inputs):
            deepest = max((depths[source] for source in sources), default=0)
            depths.append(deepest + (index in self.landmarks))
        keys = {}
        for index in self.pooled:
            step = self.steps[index]
            part = repr(step.literals.get("index"))  # Q, K or V
            keys[index] = step.name, step.stack[:frames], step.layer, depths[index], part
        return loops_among(keys)

    @cached_property
    def energies(self) -> Array:
        """Those of its results, with and without their padding, and of each loop's together."""
        of_steps = [self.steps[index].energy for index in self.data]
        of_loops = [sum(self.steps[index].energy for index in loop) for loop in self.loops]
        return np.array([*of_steps, *of_loops, *(part.energy for part in self.counted.values())])

    @cached_property
    def read(self) -> set[str]:
        """The weights and the buffers that the output depends on."""
        return {step.weight for step in self.steps if step.weight}

    @cached_property
    def by_tap(self) -> dict[Tap, int]:
        """The step of each tensor that passed between layers, if it leads to the output."""
        return {tap: index for index, step in enumerate(self.steps) for tap in step.taps}

    @cached_property
    def padded(self) -> set[int]:
        """The steps whose samples may hold padding, since no mask is known between two layers."""
        reached = set(self.counted)
        for index in range(min(reached, default=0), len(self.steps)):
            if index not in self.between_layers and not reached.isdisjoint(self.inputs[index]):
                reached.add(index)
        return reached - self.counted.keys()

    @cached_property
    def wholly_counted(self) -> set[int]:
        """The steps whose samples are known to hold nothing but what the outputs depend on."""
        return self.between_layers if self.knows_its_padding else set()

    @cached_property
    def between_layers(self) -> set[int]:
        return set(map(self.whole_of, self.by_tap.values()))

    def pool(self, tolerance: float) -> Pool:
        return Pool(self.pooled, self.loops, tolerance)


def _read_for_values(step: ListedOp) -> tuple[int, ...]:
    if step.name in _NO_VALUES or step.name.endswith("_like") or step.name.startswith("new_"):
        return ()
    return step.inputs[:1] if step.name in _FIRST_ALONE else step.inputs
