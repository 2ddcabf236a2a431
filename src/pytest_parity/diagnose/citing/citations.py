"""Scores the source lines around one side's suspects, by how likely each holds the mistake.

A score of 1 is that of the line where the values first part. `python -m benchmarks.mutants` shows
what a change to these numbers does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import NoneType
from typing import Any, NamedTuple

from ...backends.programs import ListedOp, SourceLine, Stack
from ...backends.recording import is_stock
from ...core.modules import Inventory, ancestors
from ...verdict.causes import Cause
from ..calls import GIVEN
from ..diff import PairedSteps, does_arithmetic
from . import origins, statements

MAX_TRACED = 12  # the suspects whose numbers are traced back to a setting
MAX_BUILT = 6  # and those whose layers are traced to the line that built them
# Where both sides' values mostly lie alike, a move whose result does not stands out.
FEW_MOVES = 6
# More lines that only one side runs are another implementation, and no one branch.
FEW_LINES = 3
_OF_A_NUMBER = ("scale", "offset", "norm-epsilon", "wrong-op", "shift", "mask")


class Citation(NamedTuple):
    score: float
    frame: SourceLine


class ModelFiles:
    """Tells a model's own lines from those of an installed library, which other models share."""

    def __init__(self, model: Inventory) -> None:
        self._files = {(layer.source or "").rpartition(":")[0] for layer in model.layers}

    def has(self, frame: SourceLine) -> bool:
        return "-packages" not in frame.file or frame.file in self._files

    def frames(self, stack: Stack) -> Stack:
        """The model's own, or all if it has none."""
        return tuple(filter(self.has, stack)) or stack


class Citer:
    """A line may be cited many times, for several reasons. Its best score counts."""

    def __init__(
        self,
        side: PairedSteps,
        opposite: PairedSteps,
        model: Inventory,
        opposite_model: Inventory,
        cause: Cause,
    ) -> None:
        self._side, self._model, self._cause = side, model, cause
        self._is_candidate = side.label == "candidate"
        # With no steps to hold these against, every one is a suspect and none is the first.
        self._is_compared = bool(opposite.steps)
        self._files = ModelFiles(model)
        self._opposite_literals = set(map(repr, _numbers_of(opposite, opposite_model)))
        self._lines_run: set[tuple[str, int]] = set()
        for step in side.steps:
            self._lines_run.update(_lines_in(step.stack))
        self._opposite_lines = {line for step in opposite.steps for line in _lines_in(step.stack)}

    def citations(self, changed: list[ListedOp]) -> Iterator[Citation]:
        """`changed` are the steps that a confirmed repair changed."""
        side = self._side
        first = side.at(side.first) if self._is_compared else []
        moves = side.at(reversed(side.computed(side.weak)))
        arithmetic = [step for step in side.at(side.suspects) if does_arithmetic(step)]

        yield from self._in_turn(changed, score=1.15, decay=0.9)
        yield from self._in_turn(first, score=1.0, decay=0.8)
        yield from self._in_turn(moves, score=_score_of_moves(moves, first), decay=0.92)
        yield from self._own_lines(arithmetic, score=0.6, decay=0.88)
        if first and self._is_candidate and self._cause in ("missing-op", "mask"):
            yield from self._branches_not_taken(first[0])
        if self._is_candidate and self._cause in ("extra-op", "missing-op", "unknown"):
            for step in [*changed, *first][:1]:
                yield from self._conditions(step)
        yield from self._run_here_alone(side.at([*side.suspects, *side.weak]))
        yield from self._when_built(changed, first, arithmetic)
        # If there is nothing else, the side still shows where its result comes from.
        if side.steps:
            yield from (Citation(0.01, frame) for frame in side.steps[-1].stack)

    def concerned(self, changed: list[ListedOp]) -> Iterator[SourceLine]:
        """The lines that a cause is about: a step's own, and those that set its numbers."""
        steps = one_to_a_line(changed)
        if not steps and self._is_compared:  # the repair was to a tensor, and to no call
            steps = self._side.at(self._side.first)[:1]
        if self._cause in ("buffer-differs", "rope"):
            yield from (citation.frame for citation in self._tables())
        for step in steps:
            own_line = self._files.frames(step.stack)[:1]
            yield from own_line
            if self._own_literals(step):
                setters = [*self._settings(step), *self._built_at(step)]
                if own_line and not setters:  # the number is an argument, or was computed above
                    setters = [*_arguments_below(own_line[0]), *self._feeders(own_line[0], depth=1)]
                yield from (citation.frame for citation in setters)

    def _run_here_alone(self, steps: list[ListedOp]) -> Iterator[Citation]:
        """Of code that both sides run, the few lines under a condition that only this one met."""
        shared_files = {file for file, _ in self._opposite_lines}
        frames = {step.stack[0][:2] for step in steps if step.stack and step.name != GIVEN}
        alone = sorted(line for line in frames - self._opposite_lines if line[0] in shared_files)
        if len(alone) > FEW_LINES:
            return
        for file, number in alone:
            if condition := statements.condition_around(file, number):
                yield Citation(0.95, SourceLine(file, number))
                yield Citation(0.93, SourceLine(file, condition))

    def _when_built(
        self, changed: list[ListedOp], first: list[ListedOp], arithmetic: list[ListedOp]
    ) -> Iterator[Citation]:
        """The lines that set a table, a number or a layer's settings as the model was built."""
        yield from self._tables()
        whole_calls = [step for step in arithmetic if step.op is not None]
        for step in [*changed, *whole_calls[:MAX_TRACED]]:
            yield from self._settings(step)
        for step in [*changed, *first][:MAX_BUILT]:
            yield from self._built_at(step)

    def _in_turn(self, steps: list[ListedOp], score: float, decay: float) -> Iterator[Citation]:
        """The lines around each step and those that feed them. Each step scores less."""
        for rank, step in enumerate(one_to_a_line(steps)):
            # A number that only this side has may well have been computed just above.
            fed = 0.85 if self._own_literals(step) else 0.6
            for near in self._around(step):
                line_score = near.score * score * decay**rank
                yield Citation(line_score, near.frame)
                yield from _scaled(self._feeders(near.frame, depth=2), line_score * fed)

    def _own_lines(self, steps: list[ListedOp], score: float, decay: float) -> Iterator[Citation]:
        for rank, step in enumerate(one_to_a_line(steps)):
            if step.stack:
                yield Citation(score * decay**rank, self._files.frames(step.stack)[0])

    def _around(self, step: ListedOp) -> Iterator[Citation]:
        stack = self._files.frames(step.stack)
        producers = [self._files.frames(producer) for producer in self._producers(step)]
        if stack:
            yield Citation(0.55, step.stack[0])  # even if that is a library's line
            yield from _arguments_below(stack[0])
        yield from _callers(stack, producers)
        yield from self._last_to_agree(stack, producers)

    def _last_to_agree(self, stack: Stack, producers: list[Stack]) -> Iterator[Citation]:
        """A statement that was left out lies between the line that agrees last and this one."""
        left_out = self._is_candidate and self._cause == "missing-op"
        score = 0.98 if left_out else 0.75
        for rank, producer in enumerate(producers):
            # Its own line, and its line in the innermost function that both stacks are in.
            shared = len(producer) - len(stack) + _parting_depth(stack, producer)
            frames = [producer[0], *producer[max(shared, 0) : shared + 1]]
            for frame in frames:
                if not is_stock(frame.file):
                    yield Citation(score * 0.95**rank, frame)

    def _producers(self, step: ListedOp) -> list[Stack]:
        """The stacks of the calls on other lines whose results it reads."""
        stacks: dict[Stack, None] = {}
        own_lines = _lines_in(step.stack)
        waiting = list(step.inputs)
        for index in waiting:  # which grows meanwhile
            earlier = self._side.steps[index]
            if _lines_in(earlier.stack) == own_lines:
                waiting += [source for source in earlier.inputs if source not in waiting]
            elif earlier.stack:
                stacks[earlier.stack] = None
        return list(stacks)

    def _feeders(self, frame: SourceLine, depth: int) -> Iterator[Citation]:
        """The statements that compute no tensor, and set a name that this one reads."""
        if depth == 0 or not _is_python(frame):
            return
        for number in statements.feeders(frame.file, frame.number):
            if not self._ran(frame.file, statements.span_of(frame.file, number)):
                feeder = SourceLine(frame.file, number)
                # A second name for a tensor, such as a residual, is wrong if it is taken too late.
                yield Citation(1.3 if statements.is_alias(frame.file, number) else 1, feeder)
                yield from _scaled(self._feeders(feeder, depth - 1), 0.8)

    def _branches_not_taken(self, step: ListedOp) -> Iterator[Citation]:
        """What is left out may be there, behind a condition that came after the step's inputs."""
        producers = self._producers(step)
        depth = 1 if self._cause == "mask" else 3  # `clues.py` follows a mask further out
        for frame in filter(_is_python, self._files.frames(step.stack)[:depth]):
            made_at = _latest_line_before(frame, producers)
            for branch in statements.branches(frame.file, frame.number):
                if branch.start > made_at and not self._ran(frame.file, branch):
                    yield Citation(0.9, SourceLine(frame.file, branch.start))
                    break

    def _conditions(self, step: ListedOp) -> Iterator[Citation]:
        """A step that only this side takes may be behind a condition that should have failed."""
        for frame in filter(_is_python, self._files.frames(step.stack)[:1]):
            if condition := statements.condition_around(frame.file, frame.number):
                yield Citation(0.9, SourceLine(frame.file, condition))

    def _tables(self) -> Iterator[Citation]:
        """Where a buffer that only this side has was set."""
        if not self._is_compared:
            return
        weights = (weight for layer in self._model.layers for weight in layer.weights)
        buffers = {weight.name for weight in weights if weight.buffer}
        for step in self._side.at(self._side.suspects):
            if step.weight is not None and step.weight in buffers:
                path, _, name = step.weight.rpartition(".")
                yield from self._setters(path, name, 1.1)
                yield from (Citation(1, line) for line in origins.fillers(self._model, path, name))

    def _settings(self, step: ListedOp) -> Iterator[Citation]:
        """Where a number that only this side has was set, as by `self.rate = 1.1`."""
        literals = self._own_literals(step)
        attributes: set[str] = set()
        for frame in step.stack:
            attributes |= statements.attributes_in(frame.file, frame.number)
        paths = [path for path in ancestors(step.layer) if path in self._model.by_path]
        for path in paths[:2]:
            for name, value in self._model.by_path[path].settings.items():
                if name in attributes and _is_among(value, literals):
                    yield from self._setters(path, name, self._score_of_setting(value))
                elif (
                    self._cause == "mask"
                    and type(value) is bool
                    and step.literals.get(name) is value
                ):
                    yield from self._setters(path, name, 0.95)  # such as `is_causal`

    def _score_of_setting(self, value: Any) -> float:
        if type(value) is float:  # two floats are hardly equal by chance, as two sizes may be
            return 1.05
        return 0.95 if self._cause in _OF_A_NUMBER else 0.5

    def _built_at(self, step: ListedOp) -> Iterator[Citation]:
        """A stock layer has its settings from the line that built it, as `nn.Softmax(-2)`."""
        layer = self._model.by_path.get(step.layer)
        if layer is None or not is_stock(layer.source or "") or self._cause.startswith("weight-"):
            return
        score = 0.95 if self._own_literals(step) else 0.5
        _, lines = origins.builders(self._model, step.layer)
        for rank, line in enumerate(lines):
            yield Citation(score * 0.9**rank, line)
            yield from _scaled(_arguments_below(line), score * 0.9**rank)

    def _setters(self, path: str, name: str, score: float) -> Iterator[Citation]:
        for rank, line in enumerate(origins.choosers(self._model, path, name)):
            yield Citation(score * 0.9**rank, line)

    def _own_literals(self, step: ListedOp) -> list[Any]:
        """Its arguments that no call of the other side has. Flags are too common to count."""
        literals = [v for v in step.literals.values() if type(v) not in (bool, NoneType)]
        if "dropout" in step.name or "attention" in step.name:  # a rate of 0 does nothing
            literals = [value for value in literals if value != 0]
        return [value for value in literals if repr(value) not in self._opposite_literals]

    def _ran(self, file: str, numbers: Iterable[int]) -> bool:
        """Whether any of these lines made a call of the segment."""
        return any((file, number) in self._lines_run for number in numbers)


def _numbers_of(side: PairedSteps, model: Inventory) -> Iterator[Any]:
    """The literals of a side that may do the work of a suspect's on the other."""
    for index, step in enumerate(side.steps):
        # A layer that agrees has used its floats up, and they are often round by default.
        is_settled = index in side.partners and any(s.weight for s in side.at(step.inputs))
        yield from (v for v in step.literals.values() if not is_settled or type(v) is not float)
    # A fused call applies a scale that it is never given, but that its layer states.
    for path in {step.layer for step in side.steps} & model.by_path.keys():
        settings = model.by_path[path].settings.values()
        yield from (value for value in settings if type(value) is float and 0 < value < 1)


def _score_of_moves(moves: list[ListedOp], first: list[ListedOp]) -> float:
    if not first:  # no value is wrong, so an order must be
        return 1.0
    return 0.85 if len(moves) <= FEW_MOVES else 0.5


def _arguments_below(frame: SourceLine) -> Iterator[Citation]:
    """A call is known by its first line, and the wrong argument may be on a later one."""
    if _is_python(frame):
        numbers = statements.arguments_below(frame.file, frame.number)
        for number in numbers:
            yield Citation(0.95 / len(numbers) ** 0.5, SourceLine(frame.file, number))


def _callers(stack: Stack, producers: list[Stack]) -> Iterator[Citation]:
    """Its own line, then the calls that were begun since its inputs were made, then the rest."""
    begun_since = max((_parting_depth(stack, producer) for producer in producers), default=1)
    for depth, frame in enumerate(stack):
        if depth == 0:
            yield Citation(1, frame)
        elif depth <= begun_since:
            yield Citation(0.9, frame)
        else:
            yield Citation(0.35, frame)


def _latest_line_before(frame: SourceLine, stacks: list[Stack]) -> int:
    """Among these stacks' lines in the same file, or else 0."""
    numbers = [line.number for stack in stacks for line in stack if line.file == frame.file]
    return max((number for number in numbers if number < frame.number), default=0)


def _parting_depth(stack: Stack, earlier: Stack) -> int:
    """The depth of the outermost frame that has moved on."""
    shared = 0
    for now, then in zip(stack[::-1], earlier[::-1]):
        if now != then:
            break
        shared += 1
    return max(0, len(stack) - shared - 1)


def one_to_a_line(steps: list[ListedOp]) -> list[ListedOp]:
    """The first step of each line, as that is reached from one caller."""
    first: dict[object, ListedOp] = {}
    for step in steps:
        first.setdefault(_lines_in(step.stack[:2]), step)
    return list(first.values())


def _lines_in(stack: Stack) -> tuple[tuple[str, int], ...]:
    return tuple((frame.file, frame.number) for frame in stack)


def _is_python(frame: SourceLine) -> bool:
    """A node of a graph brings its own text, and has no statements around it."""
    return not frame.text


def _is_among(value: Any, literals: list[Any]) -> bool:
    return any(type(literal) is type(value) and literal == value for literal in literals)


def _scaled(citations: Iterable[Citation], share: float) -> Iterator[Citation]:
    return (Citation(share * score, frame) for score, frame in citations)
