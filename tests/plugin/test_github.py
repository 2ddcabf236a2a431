import re
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

SUITE = """
import numpy as np

def test_port(parity):
    parity.compare("same", np.ones(2), np.ones(2))
    parity.compare(NAME, np.ones(2), np.zeros(2))

NAME = {!r}
"""
HOSTILE = "::warning::x, 100%0A | <img src=x> [a](b) **c** ```\n# d ##[error]"


@pytest.fixture
def summary(run, pytester, monkeypatch):
    path = pytester.makefile(".md", summary="earlier")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(path))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(pytester.path.parent))
    return path


def commands(lines):
    """Those that the runner would obey."""
    resume = None
    for line in map(str.strip, lines):
        if resume:
            resume = None if line == resume else resume
        elif line.startswith("::stop-commands::"):
            resume = f"::{line.removeprefix('::stop-commands::')}::"
        elif line.startswith("::") or "##[" in line:
            yield line


def test_the_failing_line_is_annotated_and_the_summary_added_to(run, summary, pytester):
    result = run(SUITE.format("encoder"))
    (line,) = commands(result.outlines)
    assert line.startswith(f"::error file={pytester.path.name}/test_port.py,line=5,title=parity%3A")
    assert "%0Aencoder: float64 (2,)" in line
    result.stdout.no_fnmatch_line("::stop-commands*")
    text = summary.read_text()
    assert text.startswith("earlier\n## Parity: 1 of 1 parity test failed")
    assert re.search(r"<code>encoder</code>.*\*\*diverged\*\*", text)


def test_names_stay_text(run, summary):
    (line,) = commands(run(SUITE.format(HOSTILE)).outlines)
    _, head, message = line.split("::", 2)
    assert [part.partition("=")[0] for part in head.split(",")] == ["error file", "line", "title"]
    assert "100%250A" in message
    page = MarkdownIt().enable("table").render(summary.read_text())
    plain = "p h2 h3 code table thead tbody tr th td strong pre"
    assert set(re.findall(r"<(\w+)", page)) == set(plain.split())
    assert (page.count("<td>"), page.count("<strong>"), page.count("<pre>")) == (10, 1, 1)


def test_a_run_with_no_parity_test_says_nothing(run, summary):
    assert not list(commands(run("def test_other():\n    assert False").outlines))
    assert summary.read_text() == "earlier"


@pytest.mark.slow
def test_the_guides_workflow_passes_actionlint(program, tmp_path):
    guide = (Path(__file__).parents[2] / "docs/ci.md").read_text()
    (workflow,) = re.findall(r"```yaml\n(.*?)```", guide, re.DOTALL)
    path = tmp_path / "parity.yml"
    for text, code in ((workflow, 0), (workflow.replace("runs-on", "runs_on"), 1)):
        path.write_text(text)
        done = subprocess.run([program("tools", "actionlint"), path], capture_output=True)
        assert done.returncode == code, done.stdout
