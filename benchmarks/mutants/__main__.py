"""Score the lines that `bisect` cites for seeded edits to real model code."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase

from benchmarks.faults.tables import aligned
from benchmarks.mutants.edits import KINDS
from benchmarks.mutants.pairs import names
from benchmarks.mutants.scoring import ACROSS, OF_THE_ZOO, Score, score_all

COLUMNS = {
    "seen": "seen",
    "line cited": "on_line",
    "statement cited": "in_statement",
    "one fault": "one_fault",
    "confirmed": "confirmed",
    "elsewhere": "elsewhere",
    "of a weight": "wrongly",
}


def table(scores: Sequence[Score]) -> str:
    groups = {kind: [s for s in scores if s.kind == kind] for kind in KINDS}
    groups["another kernel"] = [s for s in scores if "/" not in s.model]
    groups["another library"] = [s for s in scores if "/" in s.model]
    rows = [
        (name, str(len(own)), *(str(sum(getattr(s, c) for s in own)) for c in COLUMNS.values()))
        for name, own in groups.items()
    ]
    return aligned([("", "mutants", *COLUMNS), *rows], "<" + ">" * (len(COLUMNS) + 1))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutants", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], metavar="GLOB", help="of model types, or fairseq/KIND")
    add("--aside", action="store_true", help="score the half that is set aside, instead")
    add("--jobs", type=int, default=1)
    add("--verbose", action="store_true", help="print each edit with its report")
    options = parser.parse_args()
    counts = {
        name: count
        for across, count in ((True, ACROSS), (False, OF_THE_ZOO))
        for name in names(across, options.aside)
        if any(fnmatchcase(name, glob) for glob in options.names)
    }
    if not counts:
        parser.error("nothing matches; the model may be in the other half, which --aside chooses")
    scores: list[Score] = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for score in (s for own in pool.map(score_all, counts, counts.values()) for s in own):
            scores.append(score)
            flaws = {"UNSEEN": not score.seen, "missed": not score.in_statement}
            flaws |= {"confirmed elsewhere": score.elsewhere, "CONFIRMED WRONGLY": score.wrongly}
            said = ", ".join(filter(flaws.get, flaws))
            print(f"{score.model:36}{score.kind:10}{said}".rstrip(), flush=True)
            if options.verbose:
                print(f"{score.report}\n", flush=True)
    print(f"\n{table(scores)}")
    return int(not all(score.seen and not score.wrongly for score in scores))


if __name__ == "__main__":
    sys.exit(main())
