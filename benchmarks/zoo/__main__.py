"""Score `bisect` on every transformers architecture that can be shrunk."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import partial

import torch

from benchmarks.faults.tables import aligned
from benchmarks.zoo.architectures import LISTING, Architecture, kind_of, listed, model_types
from benchmarks.zoo.scoring import MIN_JUDGED, WRONG, Score, score_all
from benchmarks.zoo.variants import VARIANTS, main_output
from pytest_parity.files import write_atomically


def table(scores: Sequence[Score], by: str) -> str:
    rows = [(by, "models", "correct", "faulty", *WRONG, "placed", "median judged")]
    fit = [score for score in scores if score.verdict != "unfit"]
    for group in dict.fromkeys(getattr(score, by) for score in scores):
        rows.append(row(group, [score for score in fit if getattr(score, by) == group]))
    rows.append(row("all", fit))
    return aligned(rows, "<" + ">" * 8)


def row(name: str, scores: Sequence[Score]) -> tuple[str, ...]:
    faulty = [score for score in scores if VARIANTS[score.variant].fault]
    verdicts = Counter(score.verdict for score in scores)
    counts = [
        len({score.architecture for score in scores}),
        len(scores) - len(faulty),
        len(faulty),
        *(verdicts[verdict] for verdict in WRONG),
        sum(bool(score.placed) for score in faulty),
    ]
    judged = median_judged(scores)
    return (name, *map(str, counts), "-" if judged is None else f"{judged:.1%}")


def median_judged(scores: Sequence[Score]) -> float | None:
    """A model counts as its least judged correct port."""
    least: dict[str, float] = {}
    for score in (score for score in scores if score.judged is not None):
        least[score.architecture] = min(score.judged, least.get(score.architecture, 1.0))
    return statistics.median(least.values()) if least else None


def print_architecture(scores: Sequence[Score], verbose: bool) -> None:
    wrong = [f"{s.verdict.upper()} {s.variant}" for s in scores if s.verdict in WRONG]
    judged = median_judged(scores)
    share = "" if judged is None else f"{judged:.0%}"
    print(f"{scores[0].architecture:36}{share:>5}  {'; '.join(wrong)}".rstrip(), flush=True)
    if verbose:
        for score in scores:
            print(f"\n{score.id}: {score.verdict}\n{score.report}\n", flush=True)


def run(
    chosen: list[Architecture], variants: list[str], jobs: int, verbose: bool, probe: bool
) -> int:
    scores: list[Score] = []
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for of_model in pool.map(partial(score_all, variants=variants, probe=probe), chosen):
            scores += of_model
            print_architecture(of_model, verbose)
    print(f"\n{table(scores, 'variant')}\n\n{table(scores, 'kind')}")
    medians = median_judged(scores), median_judged([s for s in scores if s.kind == "experts"])
    too_little = any(median is not None and median < MIN_JUDGED for median in medians)
    return int(too_little or any(score.verdict in WRONG for score in scores))


def discover() -> int:
    lines = []
    for architecture in map(Architecture, model_types()):
        try:
            model = architecture.build()
            inputs = architecture.inputs(model)
            with torch.no_grad():
                main_output(model, **inputs)
        except Exception as error:
            print(f"{architecture.name}: {type(error).__name__}: {str(error)[:100]!r}", flush=True)
        else:
            lines.append(f"{architecture.name} {kind_of(model, inputs)}\n")
    write_atomically(LISTING, "".join(lines))
    print(f"\n{len(lines)} architectures are in {LISTING.name}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], metavar="GLOB", help="of model types, or of kinds")
    add("--variant", action="append", metavar="GLOB", help=f"of {', '.join(VARIANTS)}")
    add("--jobs", type=int, default=1)
    add("--verbose", action="store_true", help="print each report")
    add("--probe", action="store_true", help="run probe in place of bisect")
    add("--discover", action="store_true", help="list the architectures that shrink, instead")
    options = parser.parse_args()
    if options.discover:
        return discover()
    chosen = [
        each
        for each in listed()
        if any(fnmatchcase(each.name, glob) or each.kind == glob for glob in options.names)
    ]
    variants = [v for v in VARIANTS if any(fnmatchcase(v, g) for g in options.variant or ["*"])]
    if not chosen or not variants:
        parser.error(f"nothing matches; {LISTING.name} has the names, and --help the variants")
    return run(chosen, variants, options.jobs, options.verbose, options.probe)


if __name__ == "__main__":
    sys.exit(main())
