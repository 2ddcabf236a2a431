"""Scores the candidate's lines that made no suspect operation, and may yet hold the mistake.

An argument that is lost on its way, or a layer that is passed over, shows only where it is missed.
The scores are on the scale of `citations.py`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np

from ...backends.programs import ListedOp, SourceLine, Stack
from ...core.modules import ancestors
from ...core.trace import Activation, Call
from ...verdict.causes import Cause
from ...weights.layers.module_map import ModuleMap
from ..calls import GIVEN, MOVES, RESHAPES
from ..diff import Diff
from ..site import Site
from . import arguments, layer_calls, mask_clues, origins, statements, variables
from .citations import Citation, ModelFiles, one_to_a_line

# A clue with this score is direct evidence, which a short report shows beside a confirmed cause.
TELLING = 1.0
MAX_STEPS = 3  # whose stacks are read
MAX_MISSED = 2  # of the reference's tensors that the candidate should have read
NEAR_CALLS = 12  # of weighted layers, among which those are sought
_OF_A_WRONG_TENSOR = ("missing-op", "unknown")


class Clues:
    """`changed` are the steps that a confirmed repair changed."""

    def __init__(
        self, modules: ModuleMap, diff: Diff, changed: list[ListedOp], cause: Cause
    ) -> None:
        self._modules, self._diff, self._cause = modules, diff, cause
        self._side = side = diff.cand
        self._files = ModelFiles(modules.cand)
        first = side.at(side.first) if diff.has_both_sides else []
        self._steps = one_to_a_line([*changed, *first])[:MAX_STEPS] or side.steps[-1:]

    def citations(self, site: Site | None) -> Iterator[Citation]:
        if self._cause.startswith("weight-"):  # which no line of the model's code explains
            return
        clues: list[Citation] = []
        for step in self._steps:
            clues += self._odd_arguments(step.stack)
            clues += self._on_the_way_to(step.stack)
            clues += self._on_the_way_back(step)
            clues += self._numbers_from_afar(step)
        clues += self._lost_transposes()
        if self._cause == "missing-op":
            clues += self._where_the_reference_goes_on()
        if self._cause == "mask":
            clues += mask_clues.making_masks(self._side, self._files)
            for step in self._steps[:1]:
                clues += mask_clues.losing_masks(step.stack, self._side, self._files)
        if site:
            clues += self._never_called(site)
            clues += self._called_again(site)
            clues += self._passed_over(site)
            clues += self._receiving_call(site)
        yield from (clue for clue in clues if self._files.has(clue.frame))

    # What the source alone shows, in the functions that were running.

    def _odd_arguments(self, stack: Stack) -> Iterator[Citation]:
        calls = [call for call in arguments.calls_on(stack) if self._files.has(call.line)]
        for depth, call in enumerate(calls):
            yield from _all_at(1.3, arguments.passing_over_a_value(call))
            yield from _all_at(0.95, arguments.shadowing(call))
            # Correct code has such names too, so they count only near the fault.
            yield from _all_at(1.1 * 0.6**depth, arguments.misnamed(call))

    def _on_the_way_to(self, stack: Stack) -> Iterator[Citation]:
        """In the code that has run so far."""
        for frame, function in self._functions_on(stack):
            wastes = _wastes_in(frame.file, function)
            yield from (clue for clue in wastes if clue.frame.number <= frame.number)

    def _on_the_way_back(self, step: ListedOp) -> Iterator[Citation]:
        """A function that has ended may have returned an early tensor for its result."""
        if self._cause not in _OF_A_WRONG_TENSOR:
            return
        # If the wrong tensor was only handed on, what came after its own line is all in question.
        sources, stack = (self._side.at(step.inputs), step.stack) if step.inputs else ([step], ())
        running = [function for _, function in self._functions_on(stack)]
        for source in sources:
            for frame, function in self._functions_on(source.stack):
                if function not in running:
                    wastes = _wastes_in(frame.file, function)
                    yield from (clue for clue in wastes if clue.frame.number > frame.number)

    def _functions_on(self, stack: Stack) -> Iterator[tuple[SourceLine, ast.FunctionDef]]:
        for frame in filter(self._files.has, arguments.without_wrappers(stack)):
            if function := statements.function_at(frame.file, frame.number):
                yield frame, function

    def _numbers_from_afar(self, step: ListedOp) -> Iterator[Citation]:
        """Where a number that a call was given is written, if that is in another statement."""
        # Zero is what most code has for "none", and so is written in too many places.
        numbers = [value for value in step.literals.values() if _is_number(value) and value]
        if not numbers or step.name in MOVES:
            return
        names = _names_at(step.stack, variables.names_read)
        for origin in origins.up_the_stack(step.stack, names, origins.plain_names):
            if any(number in numbers for number in _numbers_in(origin.expression)):
                yield Citation(1.05, origin.line)

    def _lost_transposes(self) -> Iterator[Citation]:
        """A reshape that exchanges two lengths was written for a tensor that is transposed."""
        for step in self._side.at(self._side.computed(self._side.weak)):
            source = self._side.steps[step.inputs[0]]
            if step.name in RESHAPES and _exchanges_lengths(source, step):
                yield from _all_at(1.05, self._files.frames(step.stack)[:1])
                yield from _all_at(1.04, islice(_moves_before(step.stack), 1))
                return

    # What the reference's run shows of the layers around the fault.

    def _where_the_reference_goes_on(self) -> list[Citation]:
        """The line that made the last tensor in common, however far that is then handed on."""
        ref = self._diff.ref
        in_common = [i for i in ref.read_by(ref.first[:1]) if i in ref.data and i in ref.partners]
        if len(in_common) != 1:
            return []
        made = self._side.steps[min(ref.partners[in_common[0]])]
        return _all_at(0.99, self._files.frames(made.stack)[:1])

    def _never_called(self, site: Site) -> Iterator[Citation]:
        """For the first layer whose weights the reference reads here, and the candidate never."""
        ref = self._diff.ref
        layers = dict.fromkeys(step.layer for step in ref.at(ref.suspects))
        for module in filter(self._modules.held.get, layers):
            if lines := layer_calls.why_never_called(module, self._modules, site.calls):
                yield from _in_turn(1.2, 0.97, lines)
                return

    def _called_again(self, site: Site) -> list[Citation]:
        if self._cause != "extra-op":
            return []
        return _in_turn(1.1, 0.8, layer_calls.repeated_calls(site.owner, self._modules, site.calls))

    def _passed_over(self, site: Site) -> Iterator[Citation]:
        """Where the candidate has a tensor that it should have read here, as a residual."""
        ref = self._diff.ref
        given = [step for step in ref.at(ref.suspects) if step.name == GIVEN and not step.weight]
        missed = [step for step in given if step.stack][-MAX_MISSED:]
        for step in missed:
            makers, readers = _calls_around(step, site)
            yield from _all_at(1.05, self._calls_of(makers, site))
            for line in self._calls_of(readers, site):
                yield Citation(1.0, line)
                if before := statements.statement_before(line.file, line.number):
                    yield Citation(0.9, SourceLine(line.file, before))

    def _receiving_call(self, site: Site) -> Iterator[Citation]:
        """A layer may have been handed a sound tensor, and the wrong one."""
        tap = site.match.tap
        if self._cause in _OF_A_WRONG_TENSOR and tap.edge == "in" and tap != site.match.origin.tap:
            uses = layer_calls.uses_of(tap.module, self._modules.cand)
            yield from _all_at(0.9, (use.line for use in islice(uses, 1)))

    def _calls_of(self, ref_calls: list[Call], site: Site) -> list[SourceLine]:
        """The candidate's line for the first of these layers that it has, in the faulty code."""
        around_the_fault = set(ancestors(site.owner))
        for call in ref_calls:
            for port in layer_calls.ports_of(call.layer, self._modules)[:1]:
                uses = layer_calls.uses_of(port, self._modules.cand)
                return [use.line for use in uses if use.holder in around_the_fault][:1]
        return []


def _wastes_in(file: str, function: ast.FunctionDef) -> Iterator[Citation]:
    """Where a value is computed for nothing, the statement for it is missing or reads another."""
    for number in variables.wasted_results(file, function):
        yield Citation(0.99, SourceLine(file, number))
    for call in arguments.calls_by_keyword(file, function):
        yield from _all_at(1.1, arguments.passing_over_a_value(call))


def _calls_around(step: ListedOp, site: Site) -> tuple[list[Call], list[Call]]:
    """The reference's calls of weighted layers that returned a tensor, and those that took it."""
    weighted = [call for layer in site.modules.held for call in site.trace.calls.get(layer, ())]
    earlier = [call for call in weighted if call.time <= site.activation.index]
    earlier.sort(key=lambda call: call.time)
    near = earlier[-NEAR_CALLS:]
    makers = [call for call in near if _holds(call.main("out"), step)]
    readers = [call for call in near if _holds(call.main("in"), step)]
    return makers, readers


def _holds(activation: Activation | None, step: ListedOp) -> bool:
    if activation is None or step.value is None or activation.size != step.value.size:
        return False
    values, kept = step.value.values().ravel(), activation.kept.get().ravel()
    nonzero = values != 0  # its padding may have been zeroed
    return bool(nonzero.any() and np.allclose(values[nonzero], kept[nonzero], 1e-3, 1e-6))


def _exchanges_lengths(source: ListedOp, reshaped: ListedOp) -> bool:
    if source.value is None or reshaped.value is None:
        return False
    before, after = source.value.shape[:2], reshaped.value.shape[:2]
    return before != after and before == after[::-1] and 1 not in before


def _moves_before(stack: Stack) -> Iterator[SourceLine]:
    """The statements that rearranged the tensor of a line on its way there, the nearest first."""
    names = _names_at(stack, origins.main_operands)
    for origin in origins.up_the_stack(stack, names, origins.main_operands):
        if _only_moves(origin.expression):
            yield origin.line


def _only_moves(expression: ast.expr) -> bool:
    """As `x.transpose(0, 1)` does, where `self.layer(x).transpose(0, 1)` computes too."""
    calls = [node for node in ast.walk(expression) if isinstance(node, ast.Call)]
    return bool(calls) and all(getattr(call.func, "attr", "") in MOVES for call in calls)


def _names_at(stack: Stack, names_in: Callable[[ast.expr], list[str]]) -> list[str]:
    """Those in the innermost statement."""
    frames = arguments.without_wrappers(stack)
    statement = statements.statement_at(frames[0].file, frames[0].number) if frames else None
    return names_in(statement.value) if statement and statement.value else []


def _numbers_in(expression: ast.expr) -> list[object]:
    constants = (part for part in origins.plain_parts(expression) if isinstance(part, ast.Constant))
    return [constant.value for constant in constants if _is_number(constant.value)]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _all_at(score: float, lines: Iterable[SourceLine]) -> list[Citation]:
    return [Citation(score, line) for line in lines]


def _in_turn(score: float, decay: float, lines: Iterable[SourceLine]) -> list[Citation]:
    return [Citation(score * decay**rank, line) for rank, line in enumerate(lines)]
