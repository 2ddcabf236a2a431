import shutil
from xml.etree import ElementTree

SUITE = """
import numpy as np, pytest
pytestmark = pytest.mark.parity(reference="py:test_port:build")

def build():
    return lambda x: np.tanh(x)

@pytest.mark.parametrize("scale", [1, 1.5, 1.0, 2])
def test_port(parity, reference_model, scale):
    x = np.linspace(0, 1, 80_000).reshape(200, -1)
    parity.stage("tanh", reference_model, lambda x: scale * np.tanh(x), inputs=x)

def test_broken(parity):
    raise KeyError("no input")
"""


def test_the_summary_reports_and_recordings_are_those_of_one_process(run, pytester, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "out.md")
    reports = "--parity-json=out.json", "--parity-html=out.html", "--junitxml=junit.xml"

    def results(flag, xdist):
        (pytester.path / "out.md").unlink(missing_ok=True)
        result = run(SUITE, flag, *reports, xdist=xdist)
        result.assert_outcomes(passed=2, failed=3)
        printed = result.stdout.str().partition("= parity =")[2].partition("= short test")[0]
        files = [*pytester.path.glob("out.*"), *pytester.path.glob("__parity__/*/*")]
        cases = ElementTree.parse(pytester.path / "junit.xml").iter("testcase")
        return {
            "summary": [line for line in printed.splitlines() if "generated xml" not in line],
            "annotations": [line for line in result.outlines if line.startswith("::error")],
            "junit": {c.get("name"): [p.attrib for p in c.iter("property")] for c in cases},
            **{file.name: file.read_bytes() for file in files},
        }

    alone = results("--parity-record", xdist=False)
    assert sum(name.endswith(".safetensors") for name in alone) == 2  # a run, and one rerun
    shutil.rmtree(pytester.path / "__parity__")
    assert results("--parity-record", xdist=True) == alone

    kept = next(pytester.path.glob("__parity__/test_port/*"))
    shutil.copy(kept, kept.with_name("test_gone.json"))
    replayed = results("--parity", xdist=False)
    assert results("--parity", xdist=True) == replayed
    assert "  __parity__/test_port/test_gone.json" in replayed["summary"]
    for told in ("summary", "annotations", "junit", "out.json", "out.html", "out.md"):
        assert "recording" in str(replayed[told])
