"""Score `parity check` on every field of a model's files, changed in turn."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase

from benchmarks.fields import aside, catalogue, scoring, tables
from benchmarks.fields.changes import Change
from benchmarks.fields.scoring import Score


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fields", description=__doc__)
    add = parser.add_argument
    add("--model", action="append", metavar="NAME", help="only this model; may be repeated")
    add("--field", default="*", metavar="GLOB", help="of a field's name, its path or FILE:PATH")
    add("--sample", type=int, metavar="N", help="only this many of the changes")
    add("--seed", type=int, default=0, metavar="S", help="of the sample")
    add("--aside", action="store_true", help="score the models that are set aside, instead")
    add("--effects", action="store_true", help="list what each change does, and run no check")
    add("--jobs", type=int, default=1, metavar="N")
    return parser


def matches(change: Change, glob: str) -> bool:
    spellings = [change.name, change.field, f"{change.file}:{change.field}"]
    return any(fnmatchcase(spelling, glob) for spelling in spellings)


def chosen_changes(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Change]:
    models = aside.MODELS if options.aside else catalogue.MODELS
    known = [model.name for model in models]
    names = options.model or known
    if not set(names) <= set(known):
        parser.error(f"the models are {', '.join(known)}")
    changes = [change for name in dict.fromkeys(names) for change in scoring.changes(name)]
    changes = [change for change in changes if matches(change, options.field)]
    if options.sample is not None:
        changes = scoring.sampled(changes, options.sample, options.seed)
    if not changes:
        parser.error("no change is chosen")
    return changes


def for_each(function: Callable, changes: Sequence[Change], jobs: int) -> list:
    if jobs == 1:
        return [function(change) for change in changes]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, changes, chunksize=8))


def print_scores(scores: Sequence[Score]) -> None:
    print(tables.score_table(scores))
    print(f"\n{tables.told_line(scores)}")
    misses = {
        "Matters, yet not DIFFERENT with the field named": scoring.untold(scores),
        "Not harmless, yet exit 0": scoring.wrong_passes(scores),
        "Harmless, yet not exit 0": scoring.false_alarms(scores),
    }
    for heading, own in misses.items():
        print(f"\n{heading}: {len(own)}")
        for score in own:
            print(tables.miss_lines(score))


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    changes = chosen_changes(parser, options)
    answers = for_each(scoring.establish, changes, options.jobs)
    if options.effects:
        for change, answer in zip(changes, answers):
            print(tables.effect_line(change, answer))
        print(f"\n{tables.effect_table(changes, answers)}")
        return 0

    verdicts = for_each(scoring.check, changes, options.jobs)
    scores = list(map(Score, changes, answers, verdicts))
    print_scores(scores)
    return 0 if scoring.meets_its_marks(scores) else 1


if __name__ == "__main__":
    sys.exit(main())
