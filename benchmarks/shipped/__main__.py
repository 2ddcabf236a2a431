"""`python -m benchmarks.shipped [NAME...]`: each pair through the command, as a user runs it."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.shipped import exports, folders

PAIRS = exports.PAIRS | folders.PAIRS
KEPT = Path(__file__).parents[2] / ".cache" / "shipped"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PAIRS)}")
    parser.add_argument("--kept", type=Path, default=KEPT, help="where the candidates are made")
    parser.add_argument("--only", choices=("correct", "faulty"))
    parser.add_argument("--reports", action="store_true", help="print each, not only wrong ones")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in PAIRS]:
        parser.error(f"there is no pair {unknown[0]!r}; choose from {', '.join(PAIRS)}")
    are_right = [is_right for name in args.names or PAIRS for is_right in run_pair(name, args)]
    print(f"{sum(are_right)} of {len(are_right)} are right")
    return 0 if all(are_right) else 1


def run_pair(name, args):
    """Yields for each case whether it got the right verdict and place."""
    pair = PAIRS[name]
    kept = args.kept.absolute() / name
    candidate = pair.candidate(kept)
    if callable(pair.reference):
        pair = pair._replace(reference=pair.reference(kept))
    if args.only != "faulty":
        yield run_case(f"{name}, correct", pair, candidate, None, args.reports)
    for fault in pair.faults if args.only != "correct" else ():
        with tempfile.TemporaryDirectory() as scratch:
            copy = linked_copy(candidate, Path(scratch, name))
            fault.plant(copy)
            yield run_case(f"{name}, {fault.name}", pair, str(copy), fault.place, args.reports)


def linked_copy(candidate, folder):
    if not os.path.isdir(candidate):
        from huggingface_hub import snapshot_download

        candidate = snapshot_download(candidate)
    return shutil.copytree(candidate, folder, copy_function=os.symlink)


def run_case(title, pair, candidate, wanted_place, prints_report):
    started, cpu_before = time.perf_counter(), cpu_seconds()
    verdict, place, report = checked(pair.reference, candidate, *pair.options)
    seconds, cpu = time.perf_counter() - started, cpu_seconds() - cpu_before
    if wanted_place is None:
        is_right = verdict == "same"
    else:
        is_right = verdict == "different" and wanted_place in place
    mark = "ok" if is_right else "WRONG"
    print(f"{mark:<5} {title}: {verdict.upper()} {place}  {seconds:.0f} s, {cpu:.0f} s of CPU")
    if prints_report or not is_right:
        print(report)
    sys.stdout.flush()
    return is_right


def checked(*arguments):
    """The verdict, the candidate's first faulty place, and all that the command printed."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "report.json")
        command = [sys.executable, "-m", "pytest_parity", "check", *arguments, f"--json={path}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if not path.exists():
            return "refused", "", done.stderr
        report = json.loads(path.read_text())
    checks = report["tests"][0]["checks"]
    places = [finding["candidate"] or "" for check in checks for finding in check["findings"]]
    return report["verdict"], next(iter(places), ""), done.stdout


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    sys.exit(main())
