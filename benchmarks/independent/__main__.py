"""Score `bisect` on ports in which both sides are other people's code."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.independent import catalogue, transferring
from benchmarks.independent.running import chosen_cases, run_pair
from benchmarks.independent.scoring import summary
from benchmarks.score.running import ENVIRONMENT


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.independent", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], metavar="GLOB", help="a part of SET/PAIR/CASE")
    add("--aside", action="store_true", help="take the pairs that are set aside, instead")
    add("--verify", action="store_true", help="check the known answers, without the product")
    add("--transfer", action="store_true", help="score `transfer` on each pair's plainest port")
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
    if options.transfer:
        for name, counts in totals.items():
            print(f"{name}: {transferring.summary(counts)}")
        return int(transferring.falls_short(total))
    if options.verify:
        return int(total.total() > 0)
    for name, counts in totals.items():
        print(f"{name}: {summary(counts)}")
    return int(bool(total["alarms"] or total["crashes"] or total["seen"] < total["faulty"]))


if __name__ == "__main__":
    sys.exit(main())
