"""Score `bisect`, `probe` or `check` on every transformers architecture that can be shrunk."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import torch

from benchmarks.faults.tables import aligned
from benchmarks.score.draw import Draw
from benchmarks.zoo.architectures import LISTING, Architecture, model_types
from benchmarks.zoo.checking import check_all, is_a_pair, is_good_enough, tables
from benchmarks.zoo.scoring import MIN_JUDGED, WRONG, Score, score_all
from benchmarks.zoo.towers import LEFT_OUT, TOWERS, TowerArchitecture, tower_types, whole_zoo
from benchmarks.zoo.variants import VARIANTS, main_output, variants_of
from pytest_parity.files import write_atomically

Cases = list[tuple[Architecture, list[str]]]  # each with the variants to run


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


def results_of(work: Callable[..., list[Any]], cases: Cases, jobs: int) -> Iterator[list[Any]]:
    """For each architecture in turn."""
    if jobs == 1:
        yield from starmap(work, cases)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(work, *zip(*cases))


def run(cases: Cases, jobs: int, verbose: bool, probe: bool) -> int:
    scores: list[Score] = []
    for of_model in results_of(partial(score_all, probe=probe), cases, jobs):
        scores += of_model
        print_architecture(of_model, verbose)
    print(f"\n{table(scores, 'variant')}\n\n{table(scores, 'kind')}")
    experts = [score for score in scores if score.kind == "experts"]
    towers = [score for score in scores if score.kind.endswith("language")]
    medians = map(median_judged, (scores, experts, towers))
    too_little = any(median is not None and median < MIN_JUDGED for median in medians)
    return int(too_little or any(score.verdict in WRONG for score in scores))


def run_check(cases: Cases, jobs: int, verbose: bool, budget: int | None) -> int:
    results = []
    for result in chain.from_iterable(results_of(partial(check_all, budget=budget), cases, jobs)):
        results.append(result)
        case = f"{result.architecture}/{result.variant}"
        print(f"{case:56}{result.verdict}", *result.gaps, flush=True)
        if verbose and not result.is_right:
            print(f"\n{result.report}\n", flush=True)
    print(f"\n{tables(results)}")
    return int(not is_good_enough(results))


def discover(architectures: Iterable[Architecture], listing: Path) -> None:
    lines = []
    for architecture in architectures:
        try:
            model = architecture.build()
            inputs = architecture.inputs(model)
            with torch.no_grad():
                main_output(model, **inputs)
        except Exception as error:
            print(f"{architecture.name}: {type(error).__name__}: {str(error)[:100]!r}", flush=True)
        else:
            lines.append(f"{architecture.name} {architecture.kind_by(model, inputs)}\n")
    write_atomically(listing, "".join(lines))
    print(f"\n{len(lines)} architectures are in {listing.name}")


def discover_towers() -> None:
    discover((TowerArchitecture(name) for name in tower_types() if name not in LEFT_OUT), TOWERS)


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def chosen_variants(globs: list[str] | None, for_check: bool) -> list[str]:
    names = list(filter(is_a_pair, VARIANTS)) if for_check else list(VARIANTS)
    if globs:
        return [name for name in names if matches(name, globs)]
    return [name for name in names if not (for_check and VARIANTS[name].fault)]


def cases_of(options: argparse.Namespace) -> Cases:
    variants, zoo = chosen_variants(options.variant, options.check), whole_zoo()
    ids = [
        f"{name}/{variant}"
        for name, model in zoo.items()
        if matches(name, options.names) or matches(model.kind, options.names)
        for variant in variants_of(model)
        if variant in variants
    ]
    by_model = defaultdict(list)
    for case in Draw(options.seed).sample(ids, options.sample or len(ids)):
        name, variant = case.split("/")
        by_model[name].append(variant)
    return [(zoo[name], chosen) for name, chosen in by_model.items()]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], metavar="GLOB", help="of model types, or of kinds")
    add("--variant", action="append", metavar="GLOB", help=f"of {', '.join(VARIANTS)}")
    add("--sample", type=int, metavar="N", help="run only so many of the cases")
    add("--seed", type=int, default=0, help="of that sample")
    add("--jobs", type=int, default=1)
    add("--verbose", action="store_true", help="print the reports")
    add("--probe", action="store_true", help="run probe in place of bisect")
    add("--check", action="store_true", help="run check, by default on the correct pairs")
    add("--budget", type=int, help="for check, in place of its default")
    add("--discover", action="store_true", help="list the architectures that shrink, instead")
    options = parser.parse_args()
    if options.discover:
        discover(map(Architecture, model_types()), LISTING)
        discover_towers()
        return 0
    cases = cases_of(options)
    if not cases:
        parser.error(f"nothing matches; {LISTING.name} has the names, and --help the variants")
    if options.check:
        return run_check(cases, options.jobs, options.verbose, options.budget)
    return run(cases, options.jobs, options.verbose, options.probe)


if __name__ == "__main__":
    sys.exit(main())
