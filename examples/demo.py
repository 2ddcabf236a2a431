"""Runs the README's test on the correct port, then on the same port with one faint fault."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FAULTY_PLACE = "encoder.layers.5.layer_norm"


def run(title, fault):
    """pytest's exit code, and the check that the test made."""
    print(f"\n>>> {title}\n>>> pytest --parity examples/quickstart\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = ["-m", "pytest", "-q", "-rN", f"--parity-json={report}", "examples/quickstart"]
        ran = subprocess.run(
            [sys.executable, *command], cwd=ROOT, env=os.environ | {"PLANT": fault}
        )
        tests = json.loads(report.read_text())["tests"] if report.exists() else []
    if not tests or not tests[0]["checks"]:
        sys.exit("demo: the test made no check")
    return ran.returncode, tests[0]["checks"][0]


def main():
    code, _ = run("wav2vec2-base, fairseq against transformers", "")
    if code != 0:
        sys.exit("demo: the correct port should have passed")

    code, check = run("The same port, with epsilon 1e-6 for 1e-5 in one LayerNorm", "epsilon")
    found = [(finding["candidate"], finding["cause"]) for finding in check["findings"]]
    if code != 1 or found != [(FAULTY_PLACE, "norm-epsilon")]:
        sys.exit(f"demo: expected one wrong epsilon at {FAULTY_PLACE}, and got {found}")
    print(
        "\n>>> As expected: the correct port passed, and the fault was placed and named."
        f"\n>>> It moves the output by only {check['rows'][0]['max']:.1e}."
    )


if __name__ == "__main__":
    main()
