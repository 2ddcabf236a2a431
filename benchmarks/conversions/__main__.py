"""Score `transfer` with inputs, and no rules, on pairs of different libraries' code."""

from __future__ import annotations

import argparse
import sys
import time
import warnings
from collections import Counter
from fnmatch import fnmatchcase

from benchmarks.conversions.pair import converted
from benchmarks.conversions.pairs import PAIRS

ENOUGH = 0.8


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversions", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], metavar="GLOB")
    parser.add_argument("--verbose", action="store_true", help="print each table or refusal")
    options = parser.parse_args()
    chosen = [name for name in PAIRS if any(fnmatchcase(name, glob) for glob in options.names)]
    if not chosen:
        parser.error(f"nothing matches; the pairs are {', '.join(PAIRS)}")
    warnings.simplefilter("ignore")
    verdicts: Counter[str] = Counter()
    for name in chosen:
        pair, start = PAIRS[name](), time.perf_counter()
        verdict, said = converted(pair)
        verdicts[verdict] += 1
        print(f"{name:44}{verdict:10}{time.perf_counter() - start:4.0f} s", flush=True)
        if options.verbose:
            print(f"\n{said}\n")
    print(f"\nconverted {verdicts['converted']} of {len(chosen)}, and {verdicts['WRONG']} wrongly")
    return int(bool(verdicts["WRONG"]) or verdicts["converted"] < ENOUGH * len(chosen))


if __name__ == "__main__":
    sys.exit(main())
