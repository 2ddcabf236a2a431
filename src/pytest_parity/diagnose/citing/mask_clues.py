"""Scores the lines behind a wrong mask, which shows in an attention and was made long before."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...backends.programs import ListedOp, SourceLine, Stack
from ..calls import GIVEN, MOVES
from ..diff import PairedSteps
from . import arguments, origins, statements, variables
from .citations import Citation, ModelFiles


def making_masks(side: PairedSteps, files: ModelFiles) -> Iterator[Citation]:
    """The calls that applied or made a mask that the reference does not have, the last first."""
    masks = {index for index in range(len(side.steps)) if _may_be_a_wrong_mask(side, index)}
    by_line: dict[SourceLine, ListedOp] = {}
    for index, step in reversed(list(enumerate(side.steps))):
        if _makes_values(step) and not masks.isdisjoint((index, *step.inputs)):
            by_line.setdefault(files.frames(step.stack)[0]._replace(offset=0), step)
    for rank, (line, step) in enumerate(by_line.items()):
        score = 1.12 * 0.97**rank
        yield Citation(score, line)
        is_written_here = files.has(step.stack[0]) and not line.text
        if is_written_here:
            for below in statements.constants_below(line.file, line.number):
                yield Citation(0.95 * score, SourceLine(line.file, below))


def losing_masks(stack: Stack, side: PairedSteps, files: ModelFiles) -> Iterator[Citation]:
    """The statements that should have made or applied a mask, and left no operation."""
    stack = arguments.without_wrappers(stack)
    if not stack:
        return
    yield from (Citation(1.1, line) for line in _unapplied_masks(stack[0]))
    ran = {(frame.file, frame.number) for step in side.steps for frame in step.stack}
    unused = [line for line in _mask_makers(stack) if (line.file, line.number) not in ran]
    # With no mask at all, the line that should have made one is the best that there is.
    best = 0.93 if side.masks else 1.03
    for rank, line in enumerate(filter(files.has, unused)):
        score = best * 0.95**rank
        yield Citation(score, line)
        if condition := statements.condition_around(line.file, line.number):
            yield Citation(0.98 * score, SourceLine(line.file, condition))


def _may_be_a_wrong_mask(side: PairedSteps, index: int) -> bool:
    step = side.steps[index]
    if index in side.data or step.weight or step.value is None or step.value.size < 2:
        return False
    # One that is filled with a number has the sorted values of any other, and so pairs by chance.
    is_filled = not step.inputs and step.name != GIVEN
    return is_filled or index not in side.partners


def _makes_values(step: ListedOp) -> bool:
    return bool(step.stack) and step.name != GIVEN and step.name not in MOVES


def _unapplied_masks(frame: SourceLine) -> Iterator[SourceLine]:
    """Where a function asks whether it has a mask, and then does nothing with it."""
    function = statements.function_at(frame.file, frame.number)
    if function is None:
        return
    for condition in (node for node in ast.walk(function) if isinstance(node, ast.If)):
        masks = _masks_in(condition.test)
        if any(variables.is_wasted(frame.file, condition.lineno, mask) for mask in masks):
            yield SourceLine(frame.file, condition.body[0].lineno)
            yield SourceLine(frame.file, condition.lineno)


def _mask_makers(stack: Stack) -> list[SourceLine]:
    """The calls whose results are handed down as the first frame's masks, the nearest first."""
    masks = filter(_is_a_mask, variables.known_at(stack[0].file, stack[0].number))
    lines = (
        origin.line
        for origin in origins.up_the_stack(stack, masks, _masks_in)
        if not origin.is_argument and isinstance(origin.expression, ast.Call)
    )
    return list(dict.fromkeys(lines))


def _masks_in(expression: ast.expr) -> list[str]:
    return list(filter(_is_a_mask, variables.names_read(expression)))


def _is_a_mask(name: str) -> bool:
    """One that was lost is None, so only its name tells."""
    return "mask" in name.lower()
