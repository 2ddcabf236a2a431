"""Score `probe` on faults that a short, unpadded input hides."""

from __future__ import annotations

import argparse
import sys
import warnings
from fnmatch import fnmatchcase

import transformers

from benchmarks.hidden.case import probed, verify
from benchmarks.hidden.cases import CASES

ENOUGH = 0.9


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hidden", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], metavar="GLOB")
    parser.add_argument("--verbose", action="store_true", help="print each report")
    options = parser.parse_args()
    chosen = [name for name in CASES if any(fnmatchcase(name, glob) for glob in options.names)]
    if not chosen:
        parser.error(f"nothing matches; the cases are {', '.join(CASES)}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    found = alarms = 0
    for name in chosen:
        verify(case := CASES[name]())
        faulty, correct = probed(case, case.candidate), probed(case, case.correct)
        if not faulty.ok:
            found += 1
        if not correct.ok:
            alarms += 1
        alarm = "" if correct.ok else f"; FALSE ALARM: {correct.trigger}"
        print(f"{name:40}{faulty.trigger or 'MISSED'}{alarm}", flush=True)
        if options.verbose:
            print(f"\n{faulty}\n\n{correct}\n")
    print(f"\nfound {found} of {len(chosen)}, with {alarms} false alarms on the correct ports")
    return int(bool(alarms) or found < ENOUGH * len(chosen))


if __name__ == "__main__":
    sys.exit(main())
