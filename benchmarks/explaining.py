"""The time that naming causes adds to a failing bisect. The target is at most one half."""

import argparse
import statistics
import time
from unittest.mock import patch

from benchmarks._timing import verdict
from benchmarks.faults import cases, family_names
from benchmarks.faults.scoring import score_port
from pytest_parity.localize import search

TARGET = 0.5


def share(case):
    """The time spent explaining, over that of the rest of the same run."""
    explain, spent = search.diagnose_each, []

    def timed(*args):
        start = time.perf_counter()
        findings = list(explain(*args))
        spent.append(time.perf_counter() - start)
        return findings

    with case.build() as port, patch.object(search, "diagnose_each", timed):
        seconds = score_port(case, port).seconds
    return sum(spent) / (seconds - sum(spent))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", action="append", choices=family_names())
    parser.add_argument("--quick", action="store_true", help="only the subset that the tests run")
    options = parser.parse_args()
    print(f"{'family':12}{'ports':>6}{'median':>8}{'worst':>8}")
    for family in options.family or family_names():
        shares = {c.name: share(c) for c in cases([family], "*", options.quick) if c.faults}
        if not shares:
            continue
        worst = max(shares, key=shares.get)
        print(
            f"{family:12}{len(shares):6}{statistics.median(shares.values()):8.0%}"
            f"{shares[worst]:8.0%}  {verdict(shares[worst] <= TARGET)} ({worst})",
            flush=True,
        )


if __name__ == "__main__":
    main()
