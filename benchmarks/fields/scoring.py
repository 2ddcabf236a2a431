"""Gives each change to the oracle and to `parity check`, and tells where the two disagree."""

from __future__ import annotations

import contextlib
import functools
import io
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.fields import aside, catalogue
from benchmarks.fields.cache import Workspace
from benchmarks.fields.changes import Change, changed_copy, changes_of
from benchmarks.fields.oracle.effects import Answer, Effect
from benchmarks.fields.quiet import quiet

SAME, DIFFERENT, UNSURE = 0, 1, 2
INTERRUPTED = 130
# What the command says when it exits 2 for an exception of its own.
UNEXPECTED = "stopped by the unexpected error"
HARMLESS_TO_PASS = 0.95
MATTERING_TO_BE_TOLD = 0.95
MODELS = {model.name: model for model in [*catalogue.MODELS, *aside.MODELS]}


@dataclass(frozen=True)
class Verdict:
    code: int
    report: str
    crashed: bool = False


@dataclass(frozen=True)
class Score:
    change: Change
    answer: Answer
    verdict: Verdict

    @property
    def is_harmless(self) -> bool:
        return self.answer.effect is Effect.HARMLESS

    @property
    def is_miss(self) -> bool:
        if self.is_harmless:
            return self.verdict.code != SAME
        return self.verdict.code == SAME

    @property
    def names_the_field(self) -> bool:
        # In prose, chat_template is "chat template".
        name = re.escape(self.change.name).replace("_", "[_ ]")
        return re.search(rf"(?<!\w){name}(?!\w)", self.verdict.report) is not None

    @property
    def is_told(self) -> bool:
        """The verdict is DIFFERENT, and the report names the field."""
        is_different = self.verdict.code == DIFFERENT and not self.verdict.crashed
        return is_different and self.names_the_field


def mattering(scores: Sequence[Score]) -> list[Score]:
    return [score for score in scores if score.answer.effect is Effect.MATTERS]


def untold(scores: Sequence[Score]) -> list[Score]:
    return [score for score in mattering(scores) if not score.is_told]


def enough_are_told(scores: Sequence[Score]) -> bool:
    total = len(mattering(scores))
    return total - len(untold(scores)) >= MATTERING_TO_BE_TOLD * total


def wrong_passes(scores: Sequence[Score]) -> list[Score]:
    return [score for score in scores if score.is_miss and not score.is_harmless]


def false_alarms(scores: Sequence[Score]) -> list[Score]:
    return [score for score in scores if score.is_miss and score.is_harmless]


def enough_harmless_pass(scores: Sequence[Score]) -> bool:
    harmless = [score for score in scores if score.is_harmless]
    passed = [score for score in harmless if not score.is_miss]
    return len(passed) >= HARMLESS_TO_PASS * len(harmless)


def meets_its_marks(scores: Sequence[Score]) -> bool:
    return not wrong_passes(scores) and enough_harmless_pass(scores) and enough_are_told(scores)


@functools.cache
def workspace(name: str) -> Workspace:
    with quiet():
        return Workspace(MODELS[name])


def changes(name: str) -> list[Change]:
    return changes_of(MODELS[name], workspace(name).folder)


def sampled(population: Sequence[Change], count: int, seed: int) -> list[Change]:
    """A seeded sample, in the order given."""
    chosen = random.Random(seed).sample(range(len(population)), min(count, len(population)))
    return [population[index] for index in sorted(chosen)]


def establish(change: Change) -> Answer:
    with quiet():
        return workspace(change.model).answer(change)


def check(change: Change) -> Verdict:
    # Imported late, so that the oracle has run before anything of the product's has.
    from pytest_parity.cli import main

    original = workspace(change.model).folder
    report, errors = io.StringIO(), io.StringIO()
    with changed_copy(original, change) as changed, quiet():
        try:
            with contextlib.redirect_stdout(report), contextlib.redirect_stderr(errors):
                code = main(["check", str(original), str(changed)])
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # such as a panic in Rust, on which Python exits 1
            return Verdict(1, f"crashed: {error!r}", crashed=True)
    if code == INTERRUPTED:
        raise KeyboardInterrupt
    if UNEXPECTED in errors.getvalue():
        return Verdict(code, errors.getvalue(), crashed=True)
    return Verdict(code, report.getvalue() or _refusal(errors.getvalue()))


def _refusal(errors: str) -> str:
    """Without the libraries' warnings that come before it."""
    _, command, words = errors.rpartition("parity check: ")
    return command + words
