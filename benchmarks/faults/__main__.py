"""Score `bisect` on ports with known answers, beside the tools that it replaces."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict

from benchmarks.faults import Case, cases, family_names, golden
from benchmarks.faults.peers import score_peers
from benchmarks.faults.scoring import score_port
from benchmarks.faults.tables import confusion, summary
from benchmarks.faults.verify import verify


def run(chosen: list[Case], verbose: bool, accept: bool) -> int:
    tools = defaultdict(list)
    width = max(len(case.id) for case in chosen)
    for case in chosen:
        with case.build() as port:
            # Peers go first, so that a framework's first-call costs are not charged to one case.
            peers = score_peers(case, port)
            ours = score_port(case, port)
        for tool, score in {"bisect": ours, **peers}.items():
            tools[tool].append(score)
        verdict = "; ".join(ours.problems) or "right"
        print(f"{case.id:{width}} {ours.seconds:5.1f} s  {verdict}", flush=True)
        if verbose:
            print(f"\n{ours.report}\n", flush=True)
    print(f"\n{summary(tools)}\n\n{confusion(tools['bisect'])}")
    scores = tools["bisect"]
    if accept:
        golden.write(golden.read() | {score.case.id: golden.answer(score) for score in scores})
    changes = golden.changes(scores, golden.read())
    if changes:
        print(f"\nchanged since {golden.PATH.name}; if for the better, run with --accept:")
        print(*changes, sep="\n")
    return int(bool(changes) or any(score.ok is not (not score.case.faults) for score in scores))


def run_verify(chosen: list[Case]) -> int:
    wrong = 0
    width = max(len(case.id) for case in chosen)
    for case in chosen:
        figures, problems = verify(case)
        wrong += bool(problems)
        print(f"{case.id:{width}}  {figures}", *(f" WRONG: {p}" for p in problems), flush=True)
    faulty = [case for case in chosen if case.faults]
    print(
        f"\n{len(chosen) - len(faulty)} correct ports; {sum(len(c.faults) for c in faulty)} faults "
        f"in {len(faulty)} ports; {wrong} with a wrong answer"
    )
    return int(wrong > 0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    add = parser.add_argument
    add("--family", action="append", default=[], choices=family_names(), help="may be repeated")
    add("--case", default="*", metavar="GLOB", help="matches NAME or FAMILY/NAME")
    add("--quick", action="store_true", help="only the cases that are marked quick")
    add("--verbose", action="store_true", help="print each report")
    add("--verify", action="store_true", help="check the known answers instead, without bisect")
    add("--accept", action="store_true", help="write these answers to the golden file")
    options = parser.parse_args()
    chosen = cases(options.family, options.case, options.quick)
    if not chosen:
        parser.error(f"no case matches {options.case!r}; try a pattern such as '*epsilon*'")
    return run_verify(chosen) if options.verify else run(chosen, options.verbose, options.accept)


if __name__ == "__main__":
    sys.exit(main())
