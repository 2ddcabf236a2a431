"""Chooses the few lines of each side's source that a finding cites."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import islice
from types import NoneType
from typing import Any, NamedTuple

from ..backends.programs import Frame, Stack, Step
from ..backends.recording import is_stock
from ..core.modules import Inventory, ancestors
from ..results import Line
from ..verdict.causes import Cause
from . import statements
from .diff import MOVES, Diff, Side
from .site import Site

MAX_LINES = 6
# The suspects whose numbers are traced back to a setting.
MAX_TRACED = 12
OF_THE_REFERENCE = 0.75  # it is the candidate that will be changed
OF_A_LIBRARY = 0.55
LEAST_WEIGHT = 0.3  # a line that is less likely would only fill the list


class Cited(NamedTuple):
    weight: float  # how likely it is to hold the mistake; 1 where the values first part
    frame: Frame


def lines_of(site: Site, diff: Diff, repaired: Collection[int], cause: Cause) -> tuple[Line, ...]:
    """The reference's and then the candidate's, each side's likeliest first.

    `repaired` are the operations, by their index, that a confirmed repair changed.
    """
    ranked: list[tuple[float, str, Frame]] = []
    for side, model in ((diff.cand, site.modules.cand), (diff.ref, site.modules.ref)):
        changed = [s for s in side.steps if side is diff.cand and s.op in repaired and s.inputs]
        cited = [*_Citing(side, diff, model, cause).cited(changed)]
        share = 1 if side is diff.cand else OF_THE_REFERENCE
        ranked += [(weight * share, side.label, frame) for weight, frame in cited]
    ranked.sort(key=lambda each: -each[0])
    lines: dict[Line, float] = {}
    for weight, label, (file, number, _, text) in ranked:
        line = Line(label, file, number, text or statements.text_of(file, number))
        if line not in lines and "*args" not in line.text:  # or it is a decorator's
            # One of each side comes first. After that, the same code twice says nothing new.
            is_first = all(each.side != label for each in lines)
            again = any(each.text == line.text and each.side != label for each in lines)
            lines[line] = weight + 2 if is_first else weight / 4 if again else weight
    likely = (line for line in lines if lines[line] >= LEAST_WEIGHT)
    chosen = sorted(likely, key=lambda line: -lines[line])[:MAX_LINES]
    return tuple(sorted(chosen, key=lambda line: line.side != "reference"))


class _Citing:
    def __init__(self, side: Side, diff: Diff, model: Inventory, cause: Cause) -> None:
        self._side, self._model, self._cause = side, model, cause
        self._files = {(layer.source or "").rpartition(":")[0] for layer in model.layers}
        self._other = diff.ref if side is diff.cand else diff.cand
        self._literals = {repr(v) for step in self._other.steps for v in step.literals.values()}
        self._ran = {frame[:2] for step in side.steps for frame in step.stack}

    def cited(self, changed: list[Step]) -> Iterator[Cited]:
        side = self._side
        first = [side.steps[index] for index in side.first if self._other.steps]
        moves = [index for index in side.weak if side.steps[index].inputs]
        # Where both sides' values mostly lie alike, one that does not stands out.
        few = 1.0 if not first else 0.85 if len(moves) <= 6 else 0.5
        moves.sort(
            key=lambda i: (few > 0.5 and not set(moves).isdisjoint(side.steps[i].inputs), -i)
        )
        later = [
            side.steps[i] for i in side.suspects if side.steps[i].name not in (*MOVES, "given")
        ]
        for steps, weight, decay in (
            (changed, 1.15, 0.9),
            (first, 1.0, 0.8),
            ([side.steps[index] for index in moves], few, 0.92),
        ):
            for rank, step in enumerate(_one_to_a_line(steps)):
                for own, frame in self._around(step):
                    yield Cited(own := own * weight * decay**rank, frame)
                    share = own * (0.85 if self._own_literals(step) else 0.6)
                    yield from (Cited(share * w, f) for w, f in _feeders(frame, self._ran, 2))
        for rank, step in enumerate(_one_to_a_line(later)):
            yield from (Cited(0.6 * 0.88**rank, frame) for frame in self._own(step.stack)[:1])
        if self._cause in ("missing-op", "mask") and side.label == "candidate":
            yield from (cited for step in first[:1] for cited in self._not_taken(step))
        yield from self._tables()
        for step in [*changed, *[s for s in later if s.op is not None][:MAX_TRACED]]:
            yield from self._settings(step)
        for step in [*changed, *first][:MAX_LINES]:
            yield from self._made_at(step)
        yield from (Cited(0.01, frame) for step in side.steps[-1:] for frame in step.stack)

    def _around(self, step: Step) -> Iterator[Cited]:
        """Its own line, and the calls that were begun since its inputs were made."""
        stack, made = self._own(step.stack), [*map(self._own, self._producers(step))]
        yield from (Cited(OF_A_LIBRARY, frame) for frame in step.stack[:1])
        for frame in (each for each in stack[:1] if not each.text):
            numbers = statements.arguments_below(frame.file, frame.number)
            yield from (Cited(0.95 / len(numbers) ** 0.5, Frame(frame.file, n)) for n in numbers)
        depths = [_parting(stack, each) for each in made]
        for depth, frame in enumerate(stack):
            yield Cited(1 if not depth else 0.9 if depth <= max(depths, default=1) else 0.35, frame)
        # A statement that was left out lies between the line that agrees last and this one.
        weight = 0.98 if self._cause == "missing-op" and self._side.label == "candidate" else 0.75
        for rank, (each, depth) in enumerate(zip(made, depths)):
            at = len(each) - len(stack) + depth
            for frame in (each[0], *each[max(at, 0) : at + 1]):
                if not is_stock(frame.file):
                    yield Cited(weight * 0.95**rank, frame)

    def _not_taken(self, step: Step) -> Iterator[Cited]:
        """What is left out may be there, behind a condition."""
        for frame in (each for each in self._own(step.stack)[:3] if not each.text):
            idle = (
                n
                for n, lines in statements.branches(*frame[:2])
                if self._ran.isdisjoint((frame.file, each) for each in lines)
            )
            yield from (Cited(0.74, Frame(frame.file, number)) for number in islice(idle, 1))

    def _producers(self, step: Step) -> list[Stack]:
        """Of the calls on other lines whose results it reads."""
        found: dict[Stack, None] = {}
        waiting, line = [*step.inputs], [frame[:2] for frame in step.stack]
        for index in waiting:
            earlier = self._side.steps[index]
            if [frame[:2] for frame in earlier.stack] == line:
                waiting += [each for each in earlier.inputs if each not in waiting]
            elif earlier.stack:
                found[earlier.stack] = None
        return [*found]

    def _own(self, stack: Stack) -> Stack:
        """Without the frames of an installed library, which other models share."""
        return (
            tuple(f for f in stack if "-packages" not in f.file or f.file in self._files) or stack
        )

    def _tables(self) -> Iterator[Cited]:
        """Where a buffer that only this side has was set."""
        buffers = {weight.name for weight in self._model.weights if weight.buffer}
        for step in (self._side.steps[index] for index in self._side.suspects):
            if step.weight in buffers and self._other.steps:
                path, _, name = (step.weight or "").rpartition(".")
                yield from self._setters(path, name, 1.1)

    def _own_literals(self, step: Step) -> list[Any]:
        literals = (
            value for value in step.literals.values() if type(value) not in (bool, NoneType)
        )
        return [value for value in literals if repr(value) not in self._literals]

    def _settings(self, step: Step) -> Iterator[Cited]:
        """Where a number that only this side has was set."""
        own = self._own_literals(step)
        numeric = self._cause in ("scale", "offset", "norm-epsilon", "wrong-op", "shift", "mask")
        named = {name for f in step.stack for name in statements.attributes_in(f.file, f.number)}
        for path in [each for each in ancestors(step.layer) if each in self._model.by_path][:2]:
            for name, value in self._model.by_path[path].settings.items():
                if name in named and any(type(v) is type(value) and v == value for v in own):
                    # Two floats are hardly equal by chance, as two sizes may be.
                    weight = 1.05 if type(value) is float else 0.95 if numeric else 0.5
                    yield from self._setters(path, name, weight)

    def _made_at(self, step: Step) -> Iterator[Cited]:
        """A framework's own layer has its settings from the line that built it."""
        layer = self._model.by_path.get(step.layer)
        if layer and is_stock(layer.source or "") and not self._cause.startswith("weight-"):
            places = (each.rpartition(".") for each in ancestors(step.layer))
            for path, _, name in islice((each for each in places if each[2].isidentifier()), 1):
                yield from self._setters(path, name, 0.95 if self._own_literals(step) else 0.5)

    def _setters(self, path: str, name: str, weight: float) -> Iterator[Cited]:
        layer = self._model.by_path.get(path)
        file, _, number = (layer.source or "" if layer else "").rpartition(":")
        lines = (
            statements.setters(file, int(number), name)
            if number.isdigit() and not is_stock(file)
            else []
        )
        for rank, line in enumerate(reversed(lines)):
            yield Cited(weight * 0.9**rank, Frame(file, line))


def _one_to_a_line(steps: list[Step]) -> list[Step]:
    first: dict[object, Step] = {}
    for step in steps:
        first.setdefault(tuple(frame[:2] for frame in step.stack[:2]), step)
    return [*first.values()]


def _parting(stack: Stack, earlier: Stack) -> int:
    """The depth of the outermost frame that has moved on."""
    shared = 0
    for now, then in zip(stack[::-1], earlier[::-1]):
        if now != then:
            break
        shared += 1
    return max(0, len(stack) - shared - 1)


def _feeders(frame: Frame, ran: set[tuple[str, int]], depth: int) -> Iterator[Cited]:
    """The statements that compute no tensor, and set a name that this one reads."""
    for number in statements.feeders(frame.file, frame.number) if depth and not frame.text else ():
        if ran.isdisjoint((frame.file, n) for n in statements.span_of(frame.file, number)):
            yield Cited(1, feeder := Frame(frame.file, number))
            yield from (Cited(0.8 * w, f) for w, f in _feeders(feeder, ran, depth - 1))
