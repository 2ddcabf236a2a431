"""What the plugin adds to a pytest run that does not use it."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from ._timing import all_times, verdict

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
        run = partial(subprocess.run, cwd=folder, env=environment, check=True, capture_output=True)
        command = [sys.executable, "-m", "pytest", "-q", "-p"]
        starts = [partial(run, [*command, plugin]) for plugin in ("pytest_parity.plugin", "empty")]
        ours, theirs = all_times(*starts, rounds=ROUNDS)
    extra = median(a - b for a, b in zip(ours, theirs, strict=True)) * 1e3
    peer = median(theirs) * 1e3
    print(
        f"pytest's start: {extra:+.0f} ms on {peer:.0f} ms with the plugin unused "
        f"({1 + extra / peer:.2f} times); target {MAX_EXTRA_MS} ms {verdict(extra <= MAX_EXTRA_MS)}"
    )


if __name__ == "__main__":
    main()
