"""What the plugin adds to a pytest run that does not use it."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from ._timing import verdict

MAX_EXTRA_MS = 20
# One start varies by more than the target, so the figure is the median of many paired differences.
ROUNDS = 200


def main():
    # Other plugins are left out, since they would import first what this one needs.
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_one.py").write_text("def test_one():\n    pass\n")
        # `-p` has a cost of its own, a scan of the installed packages, so the peer pays it too.
        Path(folder, "empty.py").touch()

        def seconds(plugin):
            command = [sys.executable, "-m", "pytest", "-q", "-p", plugin]
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
            return time.perf_counter() - start

        pairs = [(seconds("pytest_parity.plugin"), seconds("empty")) for _ in range(ROUNDS)]
    extra = median(ours - theirs for ours, theirs in pairs) * 1e3
    peer = median(theirs for _, theirs in pairs) * 1e3
    print(
        f"pytest's start: {extra:+.0f} ms on {peer:.0f} ms with the plugin unused "
        f"({1 + extra / peer:.2f} times); target {MAX_EXTRA_MS} ms {verdict(extra <= MAX_EXTRA_MS)}"
    )


if __name__ == "__main__":
    main()
