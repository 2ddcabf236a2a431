"""Score a seeded sample of every benchmark of verdicts, and fail if a case is worse than stored."""

from __future__ import annotations

import argparse
import os
import sys
from fnmatch import fnmatchcase

from benchmarks.score import expectations, parts, running, summary
from benchmarks.score.draw import Draw
from benchmarks.score.summary import Scored


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.score", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", action="extend", choices=parts.NAMES, help="run these parts alone")
    add("--seed", type=int, default=0, help="of the sample; the outcomes of 0 are stored")
    add("--full", action="store_true", help="run every case, which takes hours")
    add("--case", default="*", metavar="GLOB", help="of the cases in the sample, or with --full")
    add("--jobs", type=int, default=1, metavar="N")
    add("--verbose", action="store_true", help="print each case with its report")
    add("--update", action="store_true", help="store the outcomes of this run")
    return parser


def chosen_cases(part: str, options: argparse.Namespace) -> dict[str, list[str]]:
    chosen = {}
    for model, names in parts.named(part).cases(Draw(options.seed, options.full)).items():
        matching = [name for name in names if matches(f"{model}/{name}", options.case)]
        if matching:
            chosen[model] = matching
    return chosen


def matches(case: str, glob: str) -> bool:
    # The name of a changed field may hold brackets, which a glob reads as a set of letters.
    return case == glob or fnmatchcase(case, glob)


def run_part(part: str, options: argparse.Namespace) -> list[Scored]:
    stored = expectations.read(part)
    scores = []
    for case, outcome in running.score_part(part, chosen_cases(part, options), options.jobs):
        score = Scored(part, case, stored.get(case), outcome)
        scores.append(score)
        if options.verbose or score.trend.fails:
            print(f"{score}\n\n{outcome.report}\n", flush=True)
    if options.update and scores:
        expectations.update(part, {score.case: score.now for score in scores})
    return scores


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    os.environ.update(running.ENVIRONMENT)

    scores: list[Scored] = []
    cpu_seconds = {}
    for part in dict.fromkeys(options.only or parts.NAMES):
        start = running.cpu_seconds()
        of_part = run_part(part, options)
        if of_part:
            scores += of_part
            cpu_seconds[part] = running.cpu_seconds() - start
            print(summary.progress(part, of_part, cpu_seconds[part]), flush=True)
    if not scores:
        parser.error(f"no case matches {options.case!r}; --full adds those outside the sample")

    print(f"\n{summary.report(scores, cpu_seconds)}")
    failed = sum(score.trend.fails for score in scores)
    if options.update:
        print(f"\nstored the outcomes of {len(scores)} cases; read the diff before you commit it")
        return 0
    if failed:
        print(f"\nFAILED: {failed} of {len(scores)} cases are worse, or have changed")
        return 1
    print(f"\nnone of {len(scores)} cases is worse")
    return 0


if __name__ == "__main__":
    sys.exit(main())
