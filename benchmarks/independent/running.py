"""Scores or verifies the cases of one pair, and prints a line for each."""

from __future__ import annotations

import argparse
import time
import traceback
import warnings
from collections import Counter
from fnmatch import fnmatchcase

from benchmarks.independent import catalogue, transferring
from benchmarks.independent.scoring import bisected, flaws_of, tally
from benchmarks.independent.verify import problems


def score_case(name: str, build, options: argparse.Namespace) -> Counter[str]:
    case = build()
    start = time.process_time()
    check = bisected(case)
    seconds = time.process_time() - start
    counts = tally(case, check)
    flaws = Counter(flaws_of(counts))
    said = ", ".join(flaw if times == 1 else f"{times} {flaw}" for flaw, times in flaws.items())
    lines = [f"{name:52}{seconds:5.1f} s  {said or 'right'}"]
    if options.verbose:
        lines += ["", str(check), ""]
    print("\n".join(lines), flush=True)
    return counts


def verify_case(name: str, build, options: argparse.Namespace) -> Counter[str]:
    unsound = list(problems(name.rpartition("/")[2], build))
    print(f"{name:52}{'; '.join(unsound) or 'sound'}", flush=True)
    return Counter(unsound=len(unsound))


def run_pair(pair: str, options: argparse.Namespace) -> Counter[str]:
    catalogue.use_libraries()
    warnings.simplefilter("ignore")
    run = verify_case if options.verify else score_case
    cases = chosen_cases(pair, options.names)
    if options.transfer:
        run = transferring.transfer_case
        cases = {f"{pair}/{transferring.CASE}": catalogue.builders(pair)[transferring.CASE]}
    total: Counter[str] = Counter()
    for name, build in cases.items():
        try:
            total += run(name, build, options)
        except Exception:
            print(f"{name:52}crash\n{traceback.format_exc()}", flush=True)
            total["crashes"] += 1
    return total


def chosen_cases(pair: str, globs: list[str]) -> dict:
    cases = {f"{pair}/{name}": build for name, build in catalogue.builders(pair).items()}
    return {
        name: build
        for name, build in cases.items()
        if any(fnmatchcase(name, f"*{glob}*") for glob in globs)
    }
