"""What the plugin adds to a pytest run that does not use it."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from ._timing import best_times, verdict

MAX_EXTRA_MS = 20


def main():
    # Other plugins are left out, since they would import first what this one needs.
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_one.py").write_text("def test_one():\n    pass\n")
        run = partial(subprocess.run, cwd=folder, env=environment, check=True, capture_output=True)
        command = [sys.executable, "-m", "pytest", "-q"]
        with_plugin = partial(run, [*command, "-p", "pytest_parity.plugin"])
        ours, peer = best_times(with_plugin, partial(run, command), rounds=20)
    extra = (ours - peer) * 1e3
    print(
        f"pytest's start: {extra:+.0f} ms on {peer * 1e3:.0f} ms with the plugin unused "
        f"({ours / peer:.2f} times); target {MAX_EXTRA_MS} ms {verdict(extra <= MAX_EXTRA_MS)}"
    )


if __name__ == "__main__":
    main()
