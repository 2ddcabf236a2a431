"""Score `bisect` on ports in which both sides are other people's code."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import partial

from benchmarks.independent import catalogue
from benchmarks.independent.scoring import bisected, flaws_of, summary, tally
from benchmarks.independent.verify import problems
from benchmarks.score.running import ENVIRONMENT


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
    total: Counter[str] = Counter()
    for name, build in chosen_cases(pair, options.names).items():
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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.independent", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], metavar="GLOB", help="a part of SET/PAIR/CASE")
    add("--aside", action="store_true", help="take the pairs that are set aside, instead")
    add("--verify", action="store_true", help="check the known answers, without the product")
    add("--jobs", type=int, default=1)
    add("--verbose", action="store_true", help="print each report")
    options = parser.parse_args()
    sets = ("aside",) if options.aside else ("wild", "further")
    pairs = [pair for pair in catalogue.pairs(sets) if chosen_cases(pair, options.names)]
    if not pairs:
        parser.error("no case matches; it may be among those that --aside chooses")

    os.environ.update(ENVIRONMENT)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    # A process to a pair, since some libraries change the state of their framework for good.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawn, max_tasks_per_child=1) as pool:
        for pair, counts in zip(pairs, pool.map(partial(run_pair, options=options), pairs)):
            totals[pair.partition("/")[0]] += counts

    total = sum(totals.values(), Counter())
    if options.verify:
        return int(total.total() > 0)
    for name, counts in totals.items():
        print(f"{name}: {summary(counts)}")
    return int(bool(total["alarms"] or total["crashes"] or total["seen"] < total["faulty"]))


if __name__ == "__main__":
    sys.exit(main())
